"""Computes a start that several micro-batches have in common, such as a system prompt, once for them all.

That trunk is a tile whose graph stays while the rest of each micro-batch, as a second tile, goes forward and back.
Its own backward pass comes last, with the summed gradients of all that they read from it.

P tokens in the trunk, T in a micro-batch with the trunk's, D hidden size.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise, starmap
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from moezoo.data.batching import LENGTH_MULTIPLE
from moezoo.kernels.loss import Balance
from moezoo.nn.batch import Batch
from moezoo.nn.decoder import Decoder, Trace
from moezoo.nn.moe import Routing
from moezoo.nn.tiles import Carry, Tile, Tiles

Loss = TypeVar("Loss")

PASS_TOKENS = 512  # a trunk must save more, as its own pass reads all the weights once again


class Group(NamedTuple):
    batches: list[Batch]
    trunk_tokens: int = 0

    @property
    def saved_tokens(self) -> int:
        return self.trunk_tokens * (len(self.batches) - 1)


def by_trunk(batches: Sequence[Batch]) -> list[Group]:
    """Groups the micro-batches that gain by a trunk. The others come first, in their order."""
    ordered = sorted(batches, key=lambda each: each.input_ids_T[: _root(each)].tolist())
    groups = _most_saving(ordered, list(starmap(_common, pairwise(ordered))))
    taken = {id(batch) for group in groups for batch in group.batches}
    return [Group([batch for batch in batches if id(batch) not in taken]), *groups]


def _most_saving(batches: list[Batch], common: list[int]) -> list[Group]:
    """Takes one trunk for all these, or divides them where neighbours have the least in common."""
    if not common:
        return []
    least = min(common)
    cuts = [0, *(index for index, tokens in enumerate(common, 1) if tokens == least), len(batches)]
    parts = (_most_saving(batches[start:stop], common[start : stop - 1]) for start, stop in pairwise(cuts))
    apart = [group for part in parts for group in part]
    return max(apart, [Group(batches, least)], key=lambda groups: sum(g.saved_tokens - PASS_TOKENS for g in groups))


def _root(batch: Batch) -> int:
    """Counts the tokens that all of a micro-batch's documents start with, and go on from."""
    shared = batch.sharing.shared[1:] if batch.sharing else [0] * (len(batch.lengths) - 1)
    return max(0, min([*shared, min(batch.lengths, default=0) - 1]))


def _common(first: Batch, second: Batch) -> int:
    rows = slice(min(_root(first), _root(second)))
    is_same_P = first.input_ids_T[rows] == second.input_ids_T[rows]
    if first.experts_LTK is not None and second.experts_LTK is not None:
        is_same_P &= (first.experts_LTK[:, rows] == second.experts_LTK[:, rows]).all(dim=(0, 2))
    return int(is_same_P.cumprod(dim=0).sum()) // LENGTH_MULTIPLE * LENGTH_MULTIPLE


class Trunk:
    """Stands in for the model in a group's passes. Each `apply_loss` needs its `backward`, and the last a `finish`."""

    def __init__(self, model: Decoder, group: Group) -> None:
        self._model, self._tokens, self._carry = model, group.trunk_tokens, Carry()
        self._tile, hidden_PD, self._routings = self._run(group.batches[0].to(model.device), 0)
        self._outputs = [hidden_PD, *(each.scores_TE for each in self._routings)]
        # The micro-batches read these in place of the outputs, and so their backward passes stop here.
        self._leaves = [each.detach().float().requires_grad_(each.requires_grad) for each in self._outputs]

    def apply_loss(self, batch: Batch, loss: Callable[[Tensor], Loss]) -> tuple[Loss, Balance | None]:
        self._branches, rest_TD, routings = self._run(batch, 1)
        hidden_PD, *scores = self._leaves
        whole = [
            rest._replace(
                scores_TE=torch.cat([scores_PE, rest.scores_TE]),
                experts_TK=torch.cat([own.experts_TK, rest.experts_TK]),
            )
            for scores_PE, own, rest in zip(scores, self._routings, routings, strict=True)
        ]
        return loss(torch.cat([hidden_PD.to(rest_TD.dtype), rest_TD])), self._model.balance(whole, batch)

    def backward(self, loss: Tensor) -> None:
        self._branches.backward([loss], [torch.ones_like(loss)])
        del self._branches

    def finish(self) -> None:
        pairs = zip(self._outputs, self._leaves, strict=True)
        gradients = {output: leaf.grad.to(output.dtype) for output, leaf in pairs if leaf.grad is not None}
        self._tile.backward(list(gradients), list(gradients.values()))

    def _run(self, batch: Batch, number: int) -> tuple[Tile, Tensor, list[Routing]]:
        tiles, trace = Tiles(batch.tree, self._tokens, self._model.device, most=2), Trace(None, [])
        tile = Tile(tiles, tiles.rows[number], self._carry)
        return tile, self._model.hidden_states(batch, trace=trace, part=tile)[0], trace.routings
