"""The scan of a recurrent mixer: its chunks, and the state that is carried between them.

A chunk starts from one state and leaves one. Documents follow each other inside it, but a branch starts a new chunk,
from the state that its parent left.

T tokens, N chunks, C tokens in a chunk, U those with the ones before them that a convolution sees, G key heads,
R value heads for each, K key size, V value size, W channels, X states that are given or left.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moezoo.kernels.compile import force_save, not_before
from moezoo.kernels.recurrence import Inputs, maths_of
from moezoo.kernels.tree import ROOT, Tokens
from moezoo.spec import chunk_size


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
    runs_N3: Tensor | None  # on the host, and then empty ones. None if the chunks are taken one at a time, in order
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

    order_N, runs_N3 = np.arange(len(starts_N)), None
    if at_once:  # the state that a chunk leaves owes nothing to its parent's if a document starts inside it
        order_N, runs_N3 = _in_runs(np.where(positions_NC[:, -1] >= size, parents_N, ROOT).tolist())
    rank_N = order_N.argsort()
    places_T = rank_N[chunk_T[earlier:]] * size + own_T - starts_N[chunk_T[earlier:]]
    parents_N = np.where(parents_N == ROOT, ROOT, rank_N[parents_N])[order_N]

    def sent(x: np.ndarray) -> Tensor:
        return torch.from_numpy(x).to(device, non_blocking=True)

    tokens, positions = sent(tokens_NU[order_N]), sent(positions_NC[order_N])
    given, left = (rank_N[chunk_T[each]].tolist() for each in (given_X, leaving_X))
    return Chunks(
        tokens, positions, sent(places_T), parents_N.tolist(), sent(parents_N), runs_N3, given, left, starts_N[order_N]
    )


def _in_runs(parents: list[int]) -> tuple[np.ndarray, Tensor]:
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
    return order_N, torch.from_numpy(np.array(runs + [Run(0, 0, 0)] * (len(parents) - len(runs))))


def into_chunks(x_TW: Tensor, chunks: Chunks) -> Tensor:
    """Returns each chunk's tokens, after those that its convolution looks back on."""
    if torch.compiler.is_compiling():
        return _IntoChunks.apply(x_TW, chunks.tokens_NU, chunks.places_T, chunks.positions_NC.shape[1])
    return x_TW.index_select(0, chunks.tokens_NU.flatten()).unflatten(0, chunks.tokens_NU.shape)


def out_of_chunks(y: Tensor, chunks: Chunks) -> Tensor:
    """Returns the tokens' rows, from those of all the places in the chunks."""
    if torch.compiler.is_compiling():
        return _OutOfChunks.apply(force_save(y), chunks.places_T)
    return y.index_select(0, chunks.places_T)


# Compiled, autograd's backward of these two would fill, copy and scatter. Gathers fuse into the kernels around them.


class _IntoChunks(torch.autograd.Function):
    """Takes a row with no earlier tokens, and padding with no gradient. B places come before the chunks' own."""

    @staticmethod
    def forward(ctx: Any, x_TW: Tensor, tokens_NU: Tensor, places_T: Tensor, size: int) -> Tensor:
        ctx.save_for_backward(tokens_NU, places_T)
        ctx.size = size
        return x_TW[tokens_NU]

    @staticmethod
    def backward(ctx: Any, d_NUW: Tensor) -> tuple[Tensor | None, ...]:
        (tokens_NU, places_T), before = ctx.saved_tensors, d_NUW.shape[1] - ctx.size
        tokens_B, d_BW = tokens_NU[:, :before].flatten(), d_NUW[:, :before].flatten(0, 1).float()
        slots_T = _places_of(tokens_B, places_T.shape[0]) + 1  # any one of a token's, or 0
        sums_BW = d_BW.new_zeros(d_BW.shape[0] + 1, d_BW.shape[1]).index_add(0, slots_T[tokens_B], d_BW)
        d_TW = d_NUW[places_T // ctx.size, before + places_T % ctx.size] + sums_BW[slots_T]
        return d_TW.to(d_NUW.dtype), None, None, None


class _OutOfChunks(torch.autograd.Function):
    """Writes out the side that the scan transposes, as a kernel that did both would read scattered values."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, places_T: Tensor) -> Tensor:
        ctx.save_for_backward(places_T, y)
        return y[places_T]

    @staticmethod
    def backward(ctx: Any, dy_THV: Tensor) -> tuple[Tensor, None]:
        places_T, y = ctx.saved_tensors
        tokens = _places_of(places_T, y.shape[0])
        return force_save(dy_THV[tokens].masked_fill(tokens[:, None, None] < 0, 0)), None


def _places_of(index: Tensor, count: int) -> Tensor:
    """Returns where in `index` each number below `count` stands, or -1."""
    return index.new_full((count,), -1).index_put((index,), torch.arange(index.shape[0], device=index.device))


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
    if torch.compiler.is_compiling() and given_XGRVK is None and not chunks.left:
        return _InOneGraph.apply(is_delta, chunks.parents_N, chunks.runs_N3, *x), _zero_state(x, 0)
    return _Recurrence.apply(is_delta, chunks, kernels, given_XGRVK, *x)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, is_delta: bool, chunks: Chunks, kernels: Kernels, given_XGRVK: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        x = Inputs(*(each.detach() for each in tensors))
        given = _by_chunk(chunks.given, given_XGRVK)
        y, left, kept = (_in_turn if chunks.runs_N3 is None else _at_once)(x, is_delta, chunks, kernels, given)
        ctx.save_for_backward(*x, *kept)
        ctx.settings = is_delta, chunks, kernels
        return y, torch.cat([left[n] for n in chunks.left]) if chunks.left else _zero_state(x, 0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor, d_left_XGRVK: Tensor) -> tuple[Tensor | None, ...]:
        saved, count, (is_delta, chunks, kernels) = ctx.saved_tensors, len(Inputs._fields), ctx.settings
        back = _back_in_turn if chunks.runs_N3 is None else _back_at_once
        d_states = _by_chunk(chunks.left, d_left_XGRVK)
        gradients = back(Inputs(*saved[:count]), is_delta, chunks, kernels, saved[count:], dy.contiguous(), d_states)
        d_given = torch.cat([d_states[n] for n in chunks.given]) if chunks.given else None
        return None, None, None, d_given, *gradients, None


class _InOneGraph(torch.autograd.Function):
    """Takes all chunks at once inside a larger graph, where the passes before and after the carry share their work."""

    @staticmethod
    def forward(ctx: Any, is_delta: bool, parents_N: Tensor, runs_N3: Tensor, *tensors: Tensor) -> Tensor:
        inverse, transitions, states = _forward_links(x := Inputs(*tensors), is_delta)
        _carry(states, transitions, runs_N3, False)
        y, firsts = _forward_all(x, is_delta, inverse, states, parents_N)
        ctx.save_for_backward(parents_N, runs_N3, firsts, inverse, transitions, *tensors)
        ctx.is_delta = is_delta
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """Writes out all that it takes or gives transposed, so that its many kernels do not each transpose it again."""
        parents_N, runs_N3, firsts, inverse, transitions, *qkv, decay, beta, positions = ctx.saved_tensors
        dy = force_save(dy.contiguous())
        zero = not_before(dy.new_zeros(1), dy)  # or the products that forward has too would all be saved
        q, k, v = (force_save(each + zero) for each in qkv)
        x = Inputs(q, k, v, not_before(decay, dy), beta, positions)
        _, d_lasts = _backward_links(x, ctx.is_delta, inverse, dy, parents_N)
        _carry(d_lasts, transitions, runs_N3, True)
        dq, dk, dv, d_decay, d_beta = _backward_all(x, ctx.is_delta, inverse, firsts, dy, d_lasts[:-1])
        return None, None, None, force_save(dq), force_save(dk), force_save(dv), d_decay, d_beta, None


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
    _carry(states, transitions, chunks.runs_N3, False)
    y, firsts = kernels.forward_all(x, is_delta, inverse, states, chunks.parents_N)
    return y, {n: states[n, None] for n in chunks.left}, (firsts, inverse)


def _back_at_once(
    x: Inputs, is_delta: bool, chunks: Chunks, kernels: Kernels, kept: Kept, dy: Tensor, d_states: States
) -> Gradients:
    firsts, inverse = kept
    transitions, d_lasts = kernels.backward_links(x, is_delta, inverse, dy, chunks.parents_N)
    for n, d_state in d_states.items():
        d_lasts[n] += d_state[0]
    _carry(d_lasts, transitions, chunks.runs_N3, True)
    d_states |= {n: d_lasts[n, None] for n in chunks.given}
    return kernels.backward_all(x, is_delta, inverse, firsts, dy, d_lasts[:-1])


@torch.library.custom_op("moezoo::carry_states", mutates_args=["states_NGRVK"])
def _carry(states_NGRVK: Tensor, transitions: Tensor, runs_N3: Tensor, is_backward: bool) -> None:
    """Adds to each chunk's last state what is left of its parent's, or to a parent's gradient that of its children."""
    runs = [each for each in map(Run._make, runs_N3.tolist()) if each.length]
    for start, parent, length in reversed(runs) if is_backward else runs:
        onto, source = states_NGRVK[start : start + length], states_NGRVK[parent : parent + length]
        transition = transitions[start : start + length]
        if is_backward:
            onto, source, transition = source, onto, transition.mT
        if transition.shape[-1] == 1:
            onto.addcmul_(source, transition)
        else:
            onto.view(-1, *onto.shape[3:]).baddbmm_(source.flatten(0, 2), transition.flatten(0, 2))


def _zero_state(x: Inputs, count: int = 1) -> Tensor:
    return x.decay_NGRC.new_zeros(count, *x.v_NGRVC.shape[1:-1], x.k_NGCK.shape[-1])


def _forward_one(tensors: list[Tensor], is_delta: bool) -> tuple[Tensor | None, ...]:
    *x, state = tensors
    maths = maths_of(Inputs(*x), is_delta)
    return *maths.forward(state), state.to(maths.q.dtype), maths.inverse


def _backward_one(tensors: list[Tensor], is_delta: bool) -> tuple[Gradients, Tensor]:
    *x, dy, state, inverse, d_last = tensors
    return maths_of(Inputs(*x), is_delta, inverse).backward(state, dy, d_last)


def _forward_links(x: Inputs, is_delta: bool) -> tuple[Tensor | None, Tensor, Tensor]:
    maths = maths_of(x, is_delta)
    return maths.inverse, maths.transition(), maths.last_from_values()


def _forward_all(x: Inputs, is_delta: bool, inverse: Tensor | None, states: Tensor, parents_N: Tensor) -> Gradients:
    firsts = states[parents_N].to(x.q_NGCK.dtype).masked_fill_(parents_N.view(-1, 1, 1, 1, 1) == ROOT, 0)
    return maths_of(x, is_delta, inverse).forward(firsts)[0], firsts


def _backward_links(x: Inputs, is_delta: bool, inverse: Tensor, dy: Tensor, parents_N: Tensor) -> Gradients:
    maths = maths_of(x, is_delta, inverse)
    d_firsts = maths.first_from_outputs(dy)
    d_states = d_firsts.new_zeros(len(d_firsts) + 1, *d_firsts.shape[1:])
    return maths.transition(), d_states.index_put_((parents_N,), d_firsts, accumulate=True)


def _backward_all(x: Inputs, is_delta: bool, inverse: Tensor, firsts: Tensor, dy: Tensor, d_lasts: Tensor) -> Gradients:
    return maths_of(x, is_delta, inverse).backward(firsts, dy, d_lasts)[0]


EAGER = Kernels(_forward_one, _backward_one, _forward_links, _forward_all, _backward_links, _backward_all)
