"""The scan of a recurrent mixer: its chunks, the maths within each, and the state between them.

A chunk starts from one state and leaves one. Documents follow each other inside it, but a branch starts a new chunk,
from the state that its parent left.

T tokens, N chunks, C tokens in a chunk, U those with the ones before them that a convolution sees, G key heads,
R value heads for each, K key size, V value size, X states that are given or left.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.kernels.gemm import gemm_dtype, wide_matmul
from moezoo.kernels.tree import ROOT, Tokens
from moezoo.spec import STEEPEST_DECAY, chunk_size

FORGOTTEN = -30.0  # a log decay that counts as total. Smaller factors would end as denormals, which are slow
RUN = 16  # tokens whose decays by channel are taken from one point. Half as many of the steepest must fit float32


class Run(NamedTuple):
    """Consecutive chunks whose parents are consecutive too, so that one product carries all their states on."""

    start: int
    parent: int
    length: int


class Chunks(NamedTuple):
    tokens_NU: Tensor  # where there is no such token, any other
    positions_NC: Tensor  # padding continues the chunk's last document
    places_T: Tensor  # among the N * C
    parents: list[int]  # the chunk whose state each one starts from, or ROOT
    parents_N: Tensor
    runs: list[Run] | None  # None if the chunks are taken one at a time, in the order of their tokens
    given: list[int]  # the chunks whose last state comes from earlier tokens
    left: list[int]  # and those whose last state is returned
    starts_N: np.ndarray  # each one's first token


def takes_all_at_once(device: torch.device) -> bool:
    return device.type != "cpu"


def cut_into_chunks(row: Tokens, kernel_size: int, device: torch.device, leaves: Iterable[int] = ()) -> Chunks:
    """Cuts the tokens after the earlier ones. `leaves` are those of them after which the state is wanted.

    Each earlier token that some follow gets a chunk of padding, whose last state is given.
    """
    at_once = takes_all_at_once(device)
    size, (positions_T, _, before_T, earlier), end = chunk_size(at_once), row, len(row.depths_T)
    own_T, leaving_X = np.arange(earlier, end), earlier + np.fromiter(leaves, np.int64)
    children = own_T[before_T[earlier:] != ROOT]
    branches, given_X = children[before_T[children] != children - 1], np.unique(before_T[children])
    given_X = given_X[given_X < earlier]
    cuts = np.unique(np.concatenate([[earlier, end], branches, before_T[branches] + 1, leaving_X + 1]).clip(earlier))
    starts_N = np.concatenate([np.arange(start, stop, size) for start, stop in pairwise(cuts)])
    counts_N = np.concatenate([np.ones_like(given_X), np.diff(starts_N, append=end)])
    starts_N, chunk_T = np.concatenate([given_X, starts_N]), np.zeros(end, np.int64)
    chunk_T[np.concatenate([given_X, own_T])] = np.arange(len(starts_N)).repeat(counts_N)
    parents_N = np.where((positions_T[starts_N] > 0) & (starts_N >= earlier), chunk_T[before_T[starts_N]], ROOT)

    offsets_NC = np.minimum(np.arange(size), counts_N[:, None] - 1)
    tokens_NU = starts_N[:, None] + offsets_NC
    positions_NC = positions_T[tokens_NU] + np.arange(size) - offsets_NC
    for _ in range(kernel_size - 1):
        tokens_NU = np.hstack([before_T[tokens_NU[:, :1]].clip(min=0), tokens_NU])

    order_N, runs = np.arange(len(starts_N)), None
    if at_once:  # the state that a chunk leaves owes nothing to its parent's if a document starts inside it
        order_N, runs = _in_runs(np.where(positions_NC[:, -1] >= size, parents_N, ROOT).tolist())
    rank_N = order_N.argsort()
    places_T = rank_N[chunk_T[earlier:]] * size + own_T - starts_N[chunk_T[earlier:]]
    parents_N = np.where(parents_N == ROOT, ROOT, rank_N[parents_N])[order_N]

    def sent(x: np.ndarray) -> Tensor:
        return torch.from_numpy(x).to(device, non_blocking=True)

    tokens, positions = sent(tokens_NU[order_N]), sent(positions_NC[order_N])
    given, left = (rank_N[chunk_T[each]].tolist() for each in (given_X, leaving_X))
    return Chunks(
        tokens, positions, sent(places_T), parents_N.tolist(), sent(parents_N), runs, given, left, starts_N[order_N]
    )


def _in_runs(parents: list[int]) -> tuple[np.ndarray, list[Run]]:
    """Orders chunks by depth, and then the longest documents first, so that each depth of them is a single run."""
    depths, heights = [0] * len(parents), [0] * len(parents)
    children = [(child, parent) for child, parent in enumerate(parents) if parent != ROOT]
    for child, parent in children:
        depths[child] = depths[parent] + 1
    for child, parent in reversed(children):
        heights[parent] = max(heights[parent], heights[child] + 1)
    order_N = np.lexsort((np.negative(heights), np.array(depths)))
    ranks = order_N.argsort().tolist()
    runs: list[Run] = []
    for start, parent in sorted((ranks[child], ranks[parent]) for child, parent in children):
        if runs and parent == runs[-1].parent + runs[-1].length and parent < runs[-1].start:
            runs[-1] = runs[-1]._replace(length=runs[-1].length + 1)
        else:
            runs.append(Run(start, parent, 1))
    return order_N, runs


class Inputs(NamedTuple):
    q_NGCK: Tensor
    k_NGCK: Tensor
    v_NGRVC: Tensor
    decay_NGRC: Tensor  # the log of the decay since the chunk's start, in float32. [N, G, 1, C, K] if by channel
    beta_NGRC: Tensor  # in float32, and 0 for padding
    positions_NC: Tensor


class Maths:
    """The gated delta rule and Mamba-2 within chunks, forward and backward, given the states at their ends.

    At each token a head's state S decays, gains `outer(u, k)`, and gives `S q`. In Mamba-2, u is `beta * v`. The delta
    rule takes `S k` from v first, so a chunk's u solve a triangular system, whose inverse is kept for backward.

    A [C, C] matrix has the earlier token in its rows. Values have their tokens last, so that the heads that share a key
    are rows of one matrix. Products take their operands in the compute dtype, and all else is in float32.
    """

    def __init__(self, x: Inputs, is_delta: bool, inverse: Tensor | None = None) -> None:
        self.q, self.k, self.v = x.q_NGCK, x.k_NGCK, x.v_NGRVC
        self.dtype, self.beta = gemm_dtype(self.q.dtype, self.q.device.type), x.beta_NGRC[..., None, :]
        index_C = torch.arange(x.positions_NC.shape[1], device=self.q.device)
        self.distance_CC, positions = index_C - index_C[:, None], x.positions_NC[:, None, None, None]
        visible = (self.distance_CC >= 0) & (self.distance_CC <= positions)
        decay = x.decay_NGRC[..., None, :]
        # What is left of one token at another, of the first state at a token, and of a token in the last state.
        self.between = _exp(decay - decay.mT, visible)
        self.since = _exp(decay, index_C <= positions)
        self.until = _exp(decay[..., -1:] - decay, visible[..., -1:].mT)
        self.scores = self._pairs(self.q) * self.between
        self.inverse = self._invert() if is_delta and inverse is None else inverse

    def forward(self, state_NGRVK: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the outputs and the last state."""
        state = state_NGRVK.to(self.dtype)
        u = self._solve(self.beta * self._residual(state))
        y = self.since * self._shared(state, self.q.mT) + self._mm(u, self.scores)
        return y.to(self.v.dtype), self.since[..., -1:] * state_NGRVK + self._shared(u * self.until, self.k)

    def backward(self, state: Tensor, dy: Tensor, d_last_NGRVK: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
        """Returns the gradients of the first five inputs, and that of the first state."""
        d_last, residual = d_last_NGRVK.to(self.dtype), self._residual(state)
        u = self._solve(self.beta * residual)
        d_kept = self.until * self._shared(d_last, self.k.mT)
        d_written = self._solve(self._mm(dy, self.scores.mT) + d_kept, transposed=True)
        dv, d_beta = self.beta * d_written, (d_written * residual.float()).sum(dim=-2)

        d_read, d_scores = (self.since * dy).to(self.dtype), self._mm(u.mT, dy)
        d_pairs = (d_scores * self.between).sum(dim=2)
        dq = self._summed(d_read, state).float() + self._mm(d_pairs.mT, self.k)
        dk = self._summed(u * self.until, d_last).float() + self._mm(d_pairs, self.q)
        d_first = self.since[..., -1:] * d_last_NGRVK + self._shared(d_read, self.q)
        # These three are gradients of the logs of the decays.
        d_between = d_scores * self.scores
        d_since = (self.since * dy * self._shared(state, self.q.mT)).sum(dim=-2)
        d_until = (d_kept * u).sum(dim=-2)

        if self.inverse is not None:
            d_erased = (-self.since * dv).to(self.dtype)
            d_system = -self._mm(u.mT, d_written) * self.between * (self.distance_CC > 0)
            d_pairs = (d_system * self.beta).sum(dim=2)
            dk = dk + self._summed(d_erased, state) + self._mm(d_pairs + d_pairs.mT, self.k)
            d_first = d_first + self._shared(d_erased, self.k)
            d_system = d_system * self._pairs(self.k)
            d_beta = d_beta + d_system.sum(dim=-2)
            d_between = d_between + d_system * self.beta
            d_since = d_since + (dv * (residual - self.v)).sum(dim=-2)

        d_whole = d_until.sum(dim=-1) + self.since[..., 0, -1] * (d_last_NGRVK * state).sum(dim=(-2, -1))
        d_decay = d_between.sum(dim=-2) - d_between.sum(dim=-1) + d_since - d_until
        d_decay = d_decay + d_whole[..., None] * (self.distance_CC[-1] == 0)
        return (*(x.to(self.v.dtype) for x in (dq, dk, dv)), d_decay, d_beta), d_first

    def transition(self) -> Tensor:
        """Returns the matrix that multiplies the first state in the last, which for Mamba-2 is one number."""
        if self.inverse is None:
            return self.since[..., -1:].contiguous()
        erased = self._mm((self.k[:, :, None] * (self.since * self.beta).mT).mT, self._spread(self.inverse))
        return self.since[..., -1:] * torch.eye(self.k.shape[-1], device=self.k.device) - erased

    def last_from_values(self) -> Tensor:
        """Returns the last state if the first is zero."""
        if self.inverse is None:
            return self._shared(self.v * self.beta * self.until, self.k).float()
        return self._mm(self.v * self.beta, self._spread(self.inverse)).float()

    def first_from_outputs(self, dy: Tensor) -> Tensor:
        """Returns the gradient of the first state if that of the last is zero."""
        d_first = self._shared(self.since * dy, self.q).float()
        if self.inverse is None:
            return d_first
        d_written = self._solve(self._mm(dy, self.scores.mT), transposed=True)
        return d_first - self._shared(self.since * self.beta * d_written, self.k)

    def _invert(self) -> Tensor:
        """Decay only scales the entries of the inverse, so the system is solved without it."""
        return (_inverse(self._pairs(self.k) * self.beta) * self.between).to(self.q.dtype)

    def _residual(self, state: Tensor) -> Tensor:
        return self.v if self.inverse is None else self.v - self.since * self._shared(state, self.k.mT)

    def _solve(self, x: Tensor, transposed: bool = False) -> Tensor:
        return x if self.inverse is None else self._mm(x, self.inverse.mT if transposed else self.inverse)

    def _spread(self, inverse: Tensor) -> Tensor:
        """Returns the key under which what each token writes ends up in the last state."""
        return self._shared(self.until * inverse, self.k)

    def _pairs(self, x_NGCK: Tensor) -> Tensor:
        return self._mm(self.k, x_NGCK.mT)[:, :, None]

    def _mm(self, left: Tensor, right: Tensor) -> Tensor:
        return left.to(self.dtype) @ right.to(self.dtype)

    def _shared(self, left: Tensor, right: Tensor) -> Tensor:
        """Multiplies each value head's matrix by its key head's."""
        return self._mm(left.flatten(2, 3), right).unflatten(2, left.shape[2:4])

    def _summed(self, left_NGRVC: Tensor, right_NGRVK: Tensor) -> Tensor:
        """Sums the products over the values of all the heads that share a key."""
        return self._mm(left_NGRVC.flatten(2, 3).mT, right_NGRVK.flatten(2, 3))


class ChannelMaths:
    """The delta rule in which each channel of the state decays by itself, with one value head to a key head.

    What is left of token j at token i, `exp(decay_i - decay_j)`, now lies inside the sum over a key's channels. Split
    into a factor for each token it would overflow, so it is split anew for each of A runs of tokens i, at its middle.
    """

    def __init__(self, x: Inputs, inverse: Tensor | None = None) -> None:
        self.q, self.k, self.v = x.q_NGCK[:, :, None], x.k_NGCK[:, :, None], x.v_NGRVC
        self.dtype, self.beta = gemm_dtype(self.q.dtype, self.q.device.type), x.beta_NGRC[..., None, :]
        decay, size = x.decay_NGRC, x.positions_NC.shape[1]
        index_C, self.run = torch.arange(size, device=self.q.device), min(RUN, size)
        self.distance_CC, positions = index_C - index_C[:, None], x.positions_NC[:, None, None, None]
        self.visible = (self.distance_CC >= 0) & (self.distance_CC <= positions)
        self.since = _exp(decay, (index_C <= positions).mT)
        self.until = _exp(decay[..., -1:, :] - decay, self.visible[..., -1:])
        self.whole, self.erasing, self.writing = self.since[..., -1:, :], self.k * self.since, self.k * self.until
        middles = decay[..., self.run // 2 :: self.run, None, :]
        self.later = (self._by_run(decay) - middles).exp()  # [..., A, run, K]
        is_earlier_AC1 = index_C[:, None] < index_C[:: self.run, None, None] + self.run
        shift = -STEEPEST_DECAY * self.run / 2  # the most that a later token's factor can make up for
        logs = middles - decay[..., None, :, :]
        self.earlier = torch.where(is_earlier_AC1 & (logs > FORGOTTEN - shift), logs, -torch.inf).exp()
        self.keys = (self.k[..., None, :, :] * self.earlier).to(self.dtype)  # [..., A, C, K]
        self.scores = self._pairs(self.q)
        self.inverse = (
            _inverse(self._pairs(self.k).float() * self.beta).to(self.q.dtype) if inverse is None else inverse
        )

    def forward(self, state_NGRVK: Tensor) -> tuple[Tensor, Tensor]:
        u = self._mm(self.beta * self._residual(state_NGRVK), self.inverse)
        y = self._mm(state_NGRVK, (self.q * self.since).mT) + self._mm(u, self.scores)
        return y.to(self.v.dtype), self.whole * state_NGRVK + self._mm(u, self.writing)

    def backward(self, state: Tensor, dy: Tensor, d_last_NGRVK: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
        residual = self._residual(state)
        u = self._mm(self.beta * residual, self.inverse)
        d_written = self._mm(self._mm(dy, self.scores.mT) + self._mm(d_last_NGRVK, self.writing.mT), self.inverse.mT)
        dv, d_system = self.beta * d_written, -self._mm(u.mT, d_written) * (self.visible & (self.distance_CC > 0))
        d_beta = (d_written * residual.float()).sum(dim=-2) + (d_system.float() * self._pairs(self.k)).sum(dim=-2)
        dq, dk_scored, d_scored = self._pairs_backward(self._mm(u.mT, dy) * self.visible, self.q)
        dk_later, dk_earlier, d_solved = self._pairs_backward(d_system * self.beta, self.k)
        dq_read, dk_erased = self.since * self._mm(dy.mT, state), -self.since * self._mm(dv.mT, state)
        dk_kept = self.until * self._mm(u.mT, d_last_NGRVK)
        dq, dk = dq + dq_read, dk_scored + dk_later + dk_earlier + dk_erased + dk_kept
        d_whole = (self.k * dk_kept).sum(dim=-2) + (self.whole * d_last_NGRVK * state).sum(dim=-2)
        d_decay = d_scored + d_solved + self.q * dq_read + self.k * (dk_erased - dk_kept)
        d_decay = d_decay + d_whole[..., None, :] * (self.distance_CC[:, -1:] == 0)
        d_first = self.whole * d_last_NGRVK + self._mm(dy, self.q * self.since) - self._mm(dv, self.erasing)
        return (
            *(x.to(self.v.dtype) for x in (dq[:, :, 0], dk[:, :, 0], dv)),
            d_decay,
            d_beta,
        ), d_first

    def transition(self) -> Tensor:
        erased = self._mm(self.erasing.mT * self.beta, self._mm(self.inverse, self.writing))
        return self.whole * torch.eye(self.k.shape[-1], device=self.k.device) - erased

    def last_from_values(self) -> Tensor:
        return self._mm(self.v * self.beta, self._mm(self.inverse, self.writing)).float()

    def first_from_outputs(self, dy: Tensor) -> Tensor:
        d_written = self._mm(self._mm(dy, self.scores.mT), self.inverse.mT)
        return self._mm(dy, self.q * self.since).float() - self._mm(self.beta * d_written, self.erasing)

    def _residual(self, state: Tensor) -> Tensor:
        return self.v - self._mm(state, self.erasing.mT)

    def _pairs(self, x: Tensor) -> Tensor:
        """Returns the product of each decayed key with each later token of `x`. A hidden pair may have overflowed."""
        return self._mm(self._by_run(x) * self.later, self.keys.mT).flatten(-3, -2).mT.where(self.visible, 0)

    def _pairs_backward(self, d_pairs: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the gradients of `x`, of the keys and of the decays.

        A pair adds to the decay of its later token what it takes from the earlier one's. So that the two cancel
        outside the pair, both are float32 sums of the same rounded factors.
        """
        d_by_run, x_by_run = self._by_run(d_pairs.mT).to(self.dtype), (self._by_run(x) * self.later).to(self.dtype)
        dx, dk = wide_matmul(d_by_run, self.keys), wide_matmul(d_by_run.mT, x_by_run)
        d_decay = (x_by_run * dx).flatten(-3, -2) - (self.keys * dk).sum(dim=-3)
        return (self.later * dx).flatten(-3, -2), (self.earlier * dk).sum(dim=-3), d_decay

    def _by_run(self, x: Tensor) -> Tensor:
        return x.unflatten(-2, (-1, self.run))

    def _mm(self, left: Tensor, right: Tensor) -> Tensor:
        return left.to(self.dtype) @ right.to(self.dtype)


def _maths(x: Inputs, is_delta: bool, inverse: Tensor | None = None) -> Maths | ChannelMaths:
    return ChannelMaths(x, inverse) if x.decay_NGRC.ndim > x.beta_NGRC.ndim else Maths(x, is_delta, inverse)


def _inverse(system: Tensor) -> Tensor:
    """Inverts the identity plus the part of a matrix above its diagonal."""
    identity = torch.eye(system.shape[-1], device=system.device)
    # LAPACK stores by columns, so the transposed system needs no copy, and gives the inverse by rows.
    return torch.linalg.solve_triangular(system.mT, identity, upper=False, unitriangular=True).mT


def _exp(log: Tensor, where: Tensor) -> Tensor:
    return torch.where(where & (log > FORGOTTEN), log, -torch.inf).exp()


# The state is carried from chunk to chunk, forward and backward.
# A CPU takes one chunk at a time, which stays in its cache. A GPU takes them all at once: it finds how each chunk's
# last state depends on its first, carries the states on with one product for each run of chunks, and then finds all
# outputs. Both keep one state a chunk for backward.


Kept = Sequence[Any]  # what backward needs: each chunk's first state, then its inverse
Gradients = tuple[Tensor, ...]
States = dict[int, Tensor]  # the last state of some chunks


class Kernels(NamedTuple):
    """The functions that compile. Those of one chunk take lists, so that none of their sizes is taken to vary."""

    forward_one: Callable[..., Any]
    backward_one: Callable[..., Any]
    forward_links: Callable[..., Any]
    forward_all: Callable[..., Any]
    backward_links: Callable[..., Any]
    backward_all: Callable[..., Any]


Recur = Callable[[Inputs, bool, Chunks, Kernels, Tensor | None], tuple[Tensor, Tensor]]


def recur(
    x: Inputs, is_delta: bool, chunks: Chunks, kernels: Kernels, given_XGRVK: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the outputs, shaped like the values, and the states that are left. A document starts from zeros."""
    return _Recurrence.apply(is_delta, chunks, kernels, given_XGRVK, *x)


def step(x: Inputs, is_delta: bool, state_NGRVK: Tensor) -> Tensor:
    """Returns the outputs of chunks of one token, each of which continues its own state, which is updated in place."""
    q, k, v = (each.float() for each in x[:3])

    def read(key: Tensor) -> Tensor:
        return (state_NGRVK.flatten(2, 3) @ key.mT).view_as(v)

    state_NGRVK.mul_(x.decay_NGRC.exp().view(*v.shape[:3], 1, -1))
    state_NGRVK.addcmul_(x.beta_NGRC[..., None] * (v - read(k) if is_delta else v), k[:, :, None])
    return read(q).to(x.v_NGRVC.dtype)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, is_delta: bool, chunks: Chunks, kernels: Kernels, given_XGRVK: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        x = Inputs(*(each.detach() for each in tensors))
        given = _by_chunk(chunks.given, given_XGRVK)
        y, left, kept = (_in_turn if chunks.runs is None else _at_once)(x, is_delta, chunks, kernels, given)
        ctx.save_for_backward(*x, *kept)
        ctx.settings = is_delta, chunks, kernels
        return y, torch.cat([left[n] for n in chunks.left]) if chunks.left else _zero_state(x, 0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor, d_left_XGRVK: Tensor) -> tuple[Tensor | None, ...]:
        saved, count, (is_delta, chunks, kernels) = ctx.saved_tensors, len(Inputs._fields), ctx.settings
        back, d_states = _back_in_turn if chunks.runs is None else _back_at_once, _by_chunk(chunks.left, d_left_XGRVK)
        gradients = back(Inputs(*saved[:count]), is_delta, chunks, kernels, saved[count:], dy.contiguous(), d_states)
        d_given = torch.cat([d_states[n] for n in chunks.given]) if chunks.given else None
        return None, None, None, d_given, *gradients, None


def _by_chunk(chunks: list[int], states_XGRVK: Tensor | None) -> States:
    return {} if states_XGRVK is None else {n: states_XGRVK[index, None].detach() for index, n in enumerate(chunks)}


def _in_turn(x: Inputs, is_delta: bool, chunks: Chunks, kernels: Kernels, given: States) -> tuple[Tensor, States, Kept]:
    states, left = {ROOT: _zero_state(x)}, {}
    last_child = {parent: n for n, parent in enumerate(chunks.parents)}
    y, kept = torch.empty_like(x.v_NGRVC), []
    for n, parent in enumerate(chunks.parents):
        state = states.pop(parent) if last_child[parent] == n else states[parent]
        y[n : n + 1], last, *for_backward = kernels.forward_one([*(each[n : n + 1] for each in x), state], is_delta)
        kept += for_backward
        if n in last_child:
            states[n] = given.get(n, last)
        if n in chunks.left:
            left[n] = last
    return y, left, kept


def _back_in_turn(
    x: Inputs, is_delta: bool, chunks: Chunks, kernels: Kernels, kept: Kept, dy: Tensor, d_states: States
) -> Gradients:
    """`d_states` starts as the gradients of the states that were left, and ends with those of the given ones."""
    gradients, zero = tuple(map(torch.empty_like, x[:-1])), _zero_state(x)
    for n, parent in reversed(list(enumerate(chunks.parents))):
        d_last = d_states[n] if n in chunks.given else d_states.pop(n, zero)
        tensors = [*(each[n : n + 1] for each in (*x, dy)), *kept[2 * n : 2 * n + 2], d_last]
        parts, d_state = kernels.backward_one(tensors, is_delta)
        for gradient, part in zip(gradients, parts, strict=True):
            gradient[n : n + 1] = part
        if parent != ROOT:
            d_states[parent] = d_states[parent] + d_state if parent in d_states else d_state
    return gradients


def _at_once(x: Inputs, is_delta: bool, chunks: Chunks, kernels: Kernels, given: States) -> tuple[Tensor, States, Kept]:
    inverse, transitions, states = kernels.forward_links(x, is_delta)
    for n, state in given.items():
        states[n] = state[0]
    for start, parent, length in chunks.runs or ():
        run = slice(start, start + length)
        _carry(states[run], states[parent : parent + length], transitions[run])
    y, firsts = kernels.forward_all(x, is_delta, inverse, states, chunks.parents_N)
    return y, {n: states[n, None] for n in chunks.left}, (firsts, inverse)


def _back_at_once(
    x: Inputs, is_delta: bool, chunks: Chunks, kernels: Kernels, kept: Kept, dy: Tensor, d_states: States
) -> Gradients:
    firsts, inverse = kept
    transitions, d_lasts = kernels.backward_links(x, is_delta, inverse, dy, chunks.parents_N)
    for n, d_state in d_states.items():
        d_lasts[n] += d_state[0]
    for start, parent, length in reversed(chunks.runs or ()):
        run = slice(start, start + length)
        _carry(d_lasts[parent : parent + length], d_lasts[run], transitions[run].mT)
    d_states |= {n: d_lasts[n, None] for n in chunks.given}
    return kernels.backward_all(x, is_delta, inverse, firsts, dy, d_lasts[:-1])


def _carry(onto_NGRVK: Tensor, state_NGRVK: Tensor, transition: Tensor) -> None:
    if transition.shape[-1] == 1:
        onto_NGRVK.addcmul_(state_NGRVK, transition)
    else:
        onto_NGRVK.view(-1, *onto_NGRVK.shape[3:]).baddbmm_(state_NGRVK.flatten(0, 2), transition.flatten(0, 2))


def _zero_state(x: Inputs, count: int = 1) -> Tensor:
    return x.decay_NGRC.new_zeros(count, *x.v_NGRVC.shape[1:-1], x.k_NGCK.shape[-1])


def _forward_one(tensors: list[Tensor], is_delta: bool) -> tuple[Tensor | None, ...]:
    *x, state = tensors
    maths = _maths(Inputs(*x), is_delta)
    return *maths.forward(state), state.to(maths.q.dtype), maths.inverse


def _backward_one(tensors: list[Tensor], is_delta: bool) -> tuple[Gradients, Tensor]:
    *x, dy, state, inverse, d_last = tensors
    return _maths(Inputs(*x), is_delta, inverse).backward(state, dy, d_last)


def _forward_links(x: Inputs, is_delta: bool) -> tuple[Tensor | None, ...]:
    """Returns the inverses, the transitions and the last states, with one of zeros added for chunks with no parent."""
    maths = _maths(x, is_delta)
    return maths.inverse, maths.transition(), F.pad(maths.last_from_values(), (0, 0) * 4 + (0, 1))


def _forward_all(x: Inputs, is_delta: bool, inverse: Tensor, states: Tensor, parents_N: Tensor) -> Gradients:
    firsts = states[parents_N].to(x.q_NGCK.dtype)
    return _maths(x, is_delta, inverse).forward(firsts)[0], firsts


def _backward_links(x: Inputs, is_delta: bool, inverse: Tensor, dy: Tensor, parents_N: Tensor) -> Gradients:
    maths = _maths(x, is_delta, inverse)
    d_firsts = maths.first_from_outputs(dy)
    d_states = d_firsts.new_zeros(len(d_firsts) + 1, *d_firsts.shape[1:])
    return maths.transition(), d_states.index_put_((parents_N,), d_firsts, accumulate=True)


def _backward_all(x: Inputs, is_delta: bool, inverse: Tensor, firsts: Tensor, dy: Tensor, d_lasts: Tensor) -> Gradients:
    return _maths(x, is_delta, inverse).backward(firsts, dy, d_lasts)[0]


EAGER = Kernels(_forward_one, _backward_one, _forward_links, _forward_all, _backward_links, _backward_all)
