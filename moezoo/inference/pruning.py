"""Scores routed experts by REAP (Lasby et al. 2025), chooses those to keep, and runs a model without the others.

L MoE layers, T tokens, D hidden size, E experts, K experts per token, R = T * K rows, N kept experts, G groups,
V vocab.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moezoo.data.batching import in_passes
from moezoo.data.examples import Examples
from moezoo.distributed.context import team_of, teams
from moezoo.distributed.world import World
from moezoo.errors import DivergenceError
from moezoo.hf.pruned import rerouted
from moezoo.inference.evaluate import Evaluation, evaluating
from moezoo.nn.decoder import Decoder
from moezoo.nn.experts import Experts, Run
from moezoo.nn.moe import Router
from moezoo.recipe import Share
from moezoo.spec import RouterSpec
from moezoo.stream.experts import GroupDispatcher, Groups

_Record = Callable[[Tensor, Tensor], None]  # takes the experts of some tokens, and the norms of their weighted outputs


class Scores(NamedTuple):
    """Holds what one pass over some data says of each expert, and the loss on that data."""

    saliency_LE: Tensor  # the mean, over the tokens that chose it, of its routing weight times its output's norm
    tokens_LE: Tensor  # that chose it
    evaluation: Evaluation


def score_experts(
    model: Decoder, examples: Examples, world: World, micro_batch_tokens: int, share: Share = "auto"
) -> Scores:
    """Measures the experts on all the examples' tokens, on all ranks. A shared prefix counts once for each example."""
    moes, takers = list(model.moes.values()), teams(model, world)
    sums_L2E = torch.zeros(len(moes), 2, moes[0].spec.router.experts, dtype=torch.float64, device=world.device)
    loss, seen = sums_L2E.new_zeros(()), [list[tuple[Tensor, Tensor]]() for _ in moes]
    with evaluating(model), ExitStack() as stack:
        for moe, tiles in zip(moes, seen, strict=True):
            measured = partial(_measured, moe.make_dispatcher, lambda *both, tiles=tiles: tiles.append(both))
            stack.enter_context(_replaced(moe, "make_dispatcher", measured))
        for batch in in_passes(examples, micro_batch_tokens, takers.rank, takers.size, "scoring", share):
            copies_T = torch.ones(batch.tokens) if batch.sharing is None else batch.sharing.copies_T
            copies_T = copies_T[: batch.computed_tokens][team_of(model).rows(batch)].to(sums_L2E)
            loss += model.loss_sums(batch.to(world.device))[0]
            for sums_2E, tiles in zip(sums_L2E, seen, strict=True):
                experts_TK, norms_TK = (torch.cat(each)[: len(copies_T)] for each in zip(*tiles, strict=True))
                for sums_E, values_TK in zip(sums_2E, (norms_TK, torch.ones_like(norms_TK)), strict=True):
                    zeros_TE = values_TK.new_zeros(len(copies_T), len(sums_E))
                    sums_E += copies_T @ zeros_TE.scatter_add_(1, experts_TK, values_TK).double()
                tiles.clear()
    norms_LE, tokens_LE = world.sum(sums_L2E).cpu().unbind(dim=1)
    if not (takers.sum(loss).isfinite() and norms_LE.isfinite().all()):
        raise DivergenceError("The loss or the experts' outputs are not finite. The model's weights may be damaged.")
    evaluation = Evaluation(loss.item() / examples.label_tokens, examples.label_tokens)
    return Scores(norms_LE / tokens_LE.clamp(min=1), tokens_LE, evaluation)


def _measured(make_dispatcher: Callable[[Tensor], Any] | None, record: _Record, experts_TK: Tensor) -> Any:
    """Makes a dispatcher that gives the usual output, and records the norm of each expert's part in it."""
    if isinstance(make_dispatcher, Groups):
        return _MeasuredGroups(make_dispatcher, experts_TK, record)

    def each_choice_apart(
        x_TD: Tensor, weights_TK: Tensor, experts: Experts, backend: str, run: Run, meanwhile: Callable[[], Any]
    ) -> tuple[Tensor, Any]:
        x_RD, weights_R1 = x_TD.repeat_interleave(experts_TK.shape[1], dim=0), weights_TK.reshape(-1, 1)
        if make_dispatcher is None:
            y_RD, result = experts(x_RD, weights_R1, experts_TK.reshape(-1, 1), backend, run), meanwhile()
        else:
            dispatcher = make_dispatcher(experts_TK.reshape(-1, 1))
            y_RD, result = dispatcher(x_RD, weights_R1, experts, backend, run, meanwhile)
        del x_RD
        record(experts_TK, _norms(y_RD).view(experts_TK.shape))
        return y_RD.unflatten(0, experts_TK.shape).sum(dim=1), result

    return each_choice_apart


class _MeasuredGroups(GroupDispatcher):
    """Measures experts that stream in groups. These take a whole sweep, of which K copies would not fit."""

    def __init__(self, groups: Groups, experts_TK: Tensor, record: _Record) -> None:
        super().__init__(groups, experts_TK)
        self._norms_TK = torch.zeros(experts_TK.shape, device=experts_TK.device)
        record(experts_TK, self._norms_TK)

    def _each_tile(self, x_TD: Tensor, weights_TK: Tensor, use: Callable[..., None]) -> None:
        def measure(choices_R: Tensor, y_RD: Tensor, *rest: Tensor) -> None:
            self._norms_TK.view(-1).index_copy_(0, choices_R, _norms(y_RD))
            use(choices_R, y_RD, *rest)

        super()._each_tile(x_TD, weights_TK, measure)


def _norms(y_RD: Tensor) -> Tensor:
    return torch.linalg.vector_norm(y_RD, dim=1, dtype=torch.float32)


def possible_counts(router: RouterSpec) -> list[int]:
    """Lists the numbers of experts that a router can be cut to."""

    def is_possible(count: int) -> bool:
        try:
            replace(router, experts=count)
        except ValueError:
            return False
        return count >= router.groups * (1 + router.sigmoid)  # transformers always takes the best two of each group

    return list(filter(is_possible, range(1, router.experts + 1)))


def best_experts(model: Decoder, scores_LE: Tensor, count: int) -> dict[int, list[int]]:
    """Returns each layer's best experts in their old order, equally many from each group. A tie keeps the first."""
    kept = {}
    for (layer, moe), scores_E in zip(model.moes.items(), scores_LE, strict=True):
        groups = moe.spec.router.groups
        ranks_GE = scores_E.view(groups, -1).argsort(descending=True, stable=True).argsort()
        kept[layer] = (ranks_GE.flatten() < count // groups).nonzero().flatten().tolist()
    return kept


@contextmanager
def only_experts(model: Decoder, kept: dict[int, list[int]]) -> Iterator[None]:
    """Has a model compute what it would once pruned to these experts."""
    with ExitStack() as stack:
        for layer, moe in model.moes.items():
            router, kept_N = moe.router, torch.tensor(kept[layer])
            is_dropped_E = torch.ones(router.spec.experts, dtype=torch.bool).index_fill(0, kept_N, False)
            is_dropped_E = is_dropped_E.to(model.device)
            stack.enter_context(_replaced(router, "logits", partial(_masked_logits, router, is_dropped_E)))
            if router.bias is not None:
                stack.enter_context(_replaced(router, "bias", router.bias.masked_fill(is_dropped_E, -torch.inf)))
            if router.tid2eid is not None:
                table_VK = kept_N[rerouted(router.tid2eid.cpu(), kept[layer])]
                stack.enter_context(_replaced(router, "tid2eid", table_VK.to(model.device)))
        yield


def _masked_logits(router: Router, is_dropped_E: Tensor, x_TD: Tensor) -> Tensor:
    return Router.logits(router, x_TD).masked_fill(is_dropped_E, -torch.inf)


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    usual = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, usual)
