"""Context parallelism: a team of neighbouring ranks takes one micro-batch, and each computes a part of its row.

Only the mixers look beyond a part. One that sees a whole document trades its part of the tokens for a share of the
heads, which loads the ranks evenly. Any other, such as a window or a convolution, fetches the rows that it looks back
on. The losses come out whole on every rank of a team, and each rank takes their gradient through its own part.

T tokens in a part, U those with the ones before them, W tokens in the row, N labels or chunks, C tokens in a chunk,
D hidden size, G key heads, R heads that share each, H = G * R, S head size, V value size.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, zip_longest
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from moezoo.distributed.experts import LinearMap
from moezoo.distributed.world import World, own_process_group
from moezoo.kernels.attention import Attend
from moezoo.kernels.loss import Balance
from moezoo.kernels.recurrence import Inputs
from moezoo.kernels.scan import Chunks, Kernels, Recur, cut_into_chunks, recur
from moezoo.kernels.tree import Tokens
from moezoo.nn.attention import Attention, AttentionInputs, GroupedQueryAttention
from moezoo.nn.batch import Batch, Context
from moezoo.nn.decoder import Decoder, Trace
from moezoo.nn.latent import LatentAttention
from moezoo.nn.moe import Routing

Value = TypeVar("Value")
Index = tuple[slice | Tensor, ...]  # of which only the first may be a tensor, and that has no number twice


@dataclass(frozen=True)
class Team:
    """The ranks that divide each micro-batch. A rank that takes its own is a team of one."""

    group: dist.ProcessGroup | None = None
    rank: int = 0
    size: int = 1

    def parts(self, batch: Batch) -> list[slice]:
        return _evenly(len(batch.input_ids_T), self.size)

    def rows(self, batch: Batch) -> slice:
        return self.parts(batch)[self.rank]

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def sum(self, share: Tensor) -> Tensor:
        """Adds up the ranks' shares. All go on alike from the sum, so its gradient is already that of each share."""
        if self.size == 1:
            return share

        def summed(x: Tensor) -> Tensor:
            dist.all_reduce(x := x.clone(), group=self.group)
            return x

        return LinearMap.apply(share, summed, lambda gradient: gradient)

    def send(self, x: Tensor, taken: Sequence[Index], shape: Sequence[int], put: Sequence[Index]) -> Tensor:
        """Sends `x[taken[r]]` to each rank r, and adds what r sends to the place `put[r]` of a new tensor."""
        there = partial(self._send, taken, shape, put)
        return LinearMap.apply(x, there, partial(self._send, put, x.shape, taken))

    def _send(self, taken: Sequence[Index], shape: Sequence[int], put: Sequence[Index], x: Tensor) -> Tensor:
        sent, sent_sizes, pieces = _buffer(x, x.shape, taken)
        for index in reversed(taken):
            pieces.pop().copy_(x[index])
        received, received_sizes, pieces = _buffer(x, shape, put)
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, self.group)
        del sent
        y = x.new_zeros(shape)
        for index, piece in zip(put, pieces, strict=True):  # in turn, as atomics would not add in a repeatable order
            y[index] += piece
        return y


def _evenly(count: int, parts: int) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise(count * part // parts for part in range(parts + 1))]


def _shape_of(shape: Sequence[int], index: Index) -> list[int]:
    pairs = zip_longest(map(range, shape), index)
    return [len(each if isinstance(each, Tensor) else whole[each or slice(None)]) for whole, each in pairs]


def _buffer(like: Tensor, shape: Sequence[int], indices: Sequence[Index]) -> tuple[Tensor, list[int], list[Tensor]]:
    """Returns flat room for these pieces of a tensor of this shape, their sizes, and a view of each."""
    shapes = [_shape_of(shape, index) for index in indices]
    flat = like.new_empty(sum(sizes := list(map(math.prod, shapes))))
    return flat, sizes, [piece.view(each) for piece, each in zip(flat.split(sizes), shapes, strict=True)]


@dataclass(frozen=True)
class Teams(World):
    """The ranks as the data sees them: each team counts as one."""

    degree: int = 1

    def sum(self, tensor: Tensor) -> Tensor:
        """Sums over the teams, in place. All the ranks of one give its value."""
        if self.degree == 1:
            return super().sum(tensor)
        dist.all_reduce(tensor)
        return tensor.div_(self.degree)


def team_of(model: Decoder) -> Team:
    return vars(model).get("team", Team())


def teams(model: Decoder, world: World) -> Teams:
    degree = team_of(model).size
    return Teams(world.device, world.rank // degree, world.size // degree, degree=degree)


def divide_tokens(model: Decoder, degree: int) -> None:
    """Has teams of `degree` ranks divide the passes that train and measure a model. Decoding stays undivided."""
    groups = np.arange(dist.get_world_size()).reshape(-1, degree).tolist()
    vars(model)["team"] = Team(own_process_group(groups), dist.get_rank() % degree, degree)
    methods: list[Callable[..., Any]] = [_apply_loss, _routings, _summed_loss, _label_losses]
    vars(model).update({each.__name__.removeprefix("_"): partial(each, model) for each in methods})
    for layer in model.sublayers.values():
        if isinstance(layer, Attention) and divides_heads(layer, degree):
            vars(layer)["prepare"] = partial(_prepare_by_heads, layer)


def divides_heads(layer: Attention, degree: int) -> bool:
    """Whether a layer sees whole documents, and has a head for each rank. Any other fetches its earlier keys."""
    is_plain = type(layer) in (GroupedQueryAttention, LatentAttention)
    return is_plain and layer.spec.window is None and degree <= layer.spec.heads


def head_shares(groups: int, repeats: int, ranks: int) -> list[tuple[slice, slice]]:
    """Gives each rank some key heads, and which of the heads that share them."""
    if ranks <= groups:
        return [(each, slice(0, repeats)) for each in _evenly(groups, ranks)]
    takers = (each.stop - each.start for each in _evenly(ranks, groups))
    return [(slice(n, n + 1), each) for n, count in enumerate(takers) for each in _evenly(repeats, count)]


def _apply_loss(model: Decoder, batch: Batch, loss: Callable[[Tensor], Value]) -> tuple[Value, Balance | None]:
    part, trace = RankPart(team_of(model), batch), Trace(None, [])
    hidden_TD, _ = model.hidden_states(batch, trace=trace, part=part)
    if (sums := model.balance(trace.routings, batch, part.rows.start, part.team.sum)) is not None:
        sums = Balance(sums.counts_LE, part.team.sum(sums.scores_LE), part.team.sum(sums.by_document))
    return loss(hidden_TD), sums


def _routings(model: Decoder, batch: Batch) -> list[Routing]:
    model.hidden_states(batch, trace=(trace := Trace(None, [])), part=RankPart(team_of(model), batch))
    return trace.routings


def _summed_loss(model: Decoder, batch: Batch, hidden_TD: Tensor) -> Tensor:
    own, _ = own_labels(batch, team_of(model).rows(batch))
    return team_of(model).sum(Decoder.summed_loss(model, own, hidden_TD))


def _label_losses(model: Decoder, batch: Batch, hidden_TD: Tensor, temperature: float = 1.0) -> Tensor:
    own, labels = own_labels(batch, team_of(model).rows(batch))
    losses = Decoder.label_losses(model, replace(own, sharing=None), hidden_TD, temperature)
    losses_N = team_of(model).sum(F.pad(losses, (labels.start, len(batch.targets_N) - labels.stop)))
    return losses_N if batch.sharing is None else losses_N.index_select(0, batch.sharing.labels_M)


def own_labels(batch: Batch, rows: slice) -> tuple[Batch, slice]:
    """Returns a batch with only the labels that these rows predict, and their place among all."""
    labels = slice(*np.searchsorted(batch.predictors_on_host, [rows.start, rows.stop]).tolist())
    sharing = None if batch.sharing is None else replace(batch.sharing, weights_N=batch.sharing.weights_N[labels])
    predictors_N, targets_N = batch.predictors_N[labels] - rows.start, batch.targets_N[labels]
    return replace(batch, predictors_N=predictors_N, targets_N=targets_N, sharing=sharing), labels


def _prepare_by_heads(layer: Attention, context: Context) -> AttentionInputs:
    if not isinstance(part := context.tile, RankPart):
        return Attention.prepare(layer, context)

    def over_the_row() -> AttentionInputs:
        inputs = Attention.prepare(layer, replace(context, tile=None, _cached={}))
        return AttentionInputs(tuple(x[part.rows].clone() for x in inputs.rope), partial(part.attend, inputs.attend))

    return context.cached((RankPart, layer.spec), over_the_row)


class RankPart:
    """This rank's `Part` of one micro-batch. Its methods are collectives, but for `tokens` and `scan`."""

    def __init__(self, team: Team, batch: Batch) -> None:
        self.team, self._parts, self.rows = team, team.parts(batch), team.rows(batch)
        self._row, self._device = batch.tree.tokens(), batch.input_ids_T.device
        self._reaches: dict[int | None, tuple[NDArray[np.int64], list[Index], list[Index]]] = {}

    def tokens(self, window: int | None) -> Tokens:
        return self._row.stretch(self.rows, self._reach(window)[0])

    def with_earlier(self, key: Hashable, window: int | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        earlier, taken, put = self._reach(window)
        return tuple(self.team.send(x, taken, (len(earlier) + len(x), *x.shape[1:]), put) for x in tensors)

    def attend(
        self, attend: Attend, q_THS: Tensor, k_TGS: Tensor, v_TGV: Tensor, scale: float, sinks_H: Tensor | None = None
    ) -> Tensor:
        """Runs attention over the whole row, for this rank's heads."""
        by_group = k_TGS.shape[1], q_THS.shape[1] // k_TGS.shape[1]
        heads = _Heads(self.team, self._parts, len(self._row.depths_T), *by_group)
        q_WGRS = heads.there(q_THS.unflatten(1, by_group))
        k_WGS, v_WGV = (heads.there(x, is_shared=True) for x in (k_TGS, v_TGV))
        sinks_H = None if sinks_H is None else sinks_H.view(by_group)[heads.shares[self.team.rank]].flatten()
        out_WHV = attend(q_WGRS.flatten(1, 2), k_WGS, v_WGV, scale, sinks_H)
        return heads.back(out_WHV.unflatten(1, q_WGRS.shape[1:3])).flatten(1, 2)

    def scan(self, kernel_size: int) -> tuple[Chunks, Recur]:
        """The whole row is cut into chunks, none of which spans two parts. This rank's heads recur over them all."""
        stops = [each.stop for each in self._parts]
        row = cut_into_chunks(self._row, kernel_size, self._device, [stop - 1 for stop in stops])._replace(left=[])
        ranks_N = np.searchsorted(stops, row.starts_N, side="right")
        owned = [self._sent(np.flatnonzero(ranks_N == rank)) for rank in range(self.team.size)]
        own_N, size, places_T = owned[self.team.rank], row.positions_NC.shape[1], row.places_T[self.rows]
        places_U = self._sent(np.r_[self._reach(kernel_size)[0], self.rows])
        own = row._replace(
            tokens_NU=torch.searchsorted(places_U, row.tokens_NU[own_N]),
            positions_NC=row.positions_NC[own_N],
            places_T=torch.searchsorted(own_N, places_T // size) * size + places_T % size,
        )

        def by_heads(x: Inputs, is_delta: bool, _: Chunks, kernels: Kernels, given: Any) -> tuple[Tensor, Tensor]:
            heads = _Heads(self.team, owned, len(ranks_N), *x.v_NGRVC.shape[1:3])
            inputs = [*(heads.there(each, is_shared=True) for each in x[:2]), *map(heads.there, x[2:-1])]
            y_NGRVC, left = recur(Inputs._make([*inputs, row.positions_NC]), is_delta, row, kernels)
            return heads.back(y_NGRVC), left

        return own, by_heads

    def _reach(self, window: int | None) -> tuple[NDArray[np.int64], list[Index], list[Index]]:
        """Returns the earlier tokens that this part looks back on, and the rows that go to and come from each rank."""
        if window not in self._reaches:
            seen, rows, rank = [self._row.looked_back_on(p, window) for p in self._parts], self.rows, self.team.rank
            wanted = (each[(rows.start <= each) & (each < rows.stop)] - rows.start for each in seen)
            taken: list[Index] = [() if n == rank else (self._sent(each),) for n, each in enumerate(wanted)]
            bounds = np.r_[seen[rank], rows].searchsorted([0, *(each.stop for each in self._parts)]).tolist()
            self._reaches[window] = seen[rank], taken, [(slice(*each),) for each in pairwise(bounds)]
        return self._reaches[window]

    def _sent(self, places: NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(places).to(self._device, non_blocking=True)


class _Heads:
    """Trades this rank's rows of all the heads, [rows, G, R, ...], for all `count` rows of its own heads, and back."""

    def __init__(self, team: Team, rows: Sequence[slice | Tensor], count: int, groups: int, repeats: int) -> None:
        self._team, self._rows, self._sizes = team, [(each,) for each in rows], (count, groups, repeats)
        self.shares = head_shares(groups, repeats, team.size)

    def there(self, x: Tensor, is_shared: bool = False) -> Tensor:
        """A tensor that the heads of a group share has no R."""
        taken = [(slice(None), *each[: 2 - is_shared]) for each in self.shares]
        shape = _shape_of((self._sizes[0], *x.shape[1:]), taken[self._team.rank])
        return self._team.send(x, taken, shape, self._rows)

    def back(self, y: Tensor) -> Tensor:
        shape = _shape_of((*self._sizes, *y.shape[3:]), self._rows[self._team.rank])
        return self._team.send(y, self._rows, shape, [(slice(None), *each) for each in self.shares])
