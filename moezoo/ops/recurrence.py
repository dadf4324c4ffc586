"""Carries a recurrent mixer's state from chunk to chunk, forward and backward.

A CPU takes one chunk at a time, which stays in its cache. A GPU takes them all at once: it finds how each chunk's last
state depends on its first, carries the states on with one product for each run of chunks, and then finds all outputs.
Both keep one state a chunk for backward.

N chunks, C tokens in a chunk, G key heads, R value heads for each, K key size, V value size.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.ops.chunk_maths import Inputs, Maths
from moezoo.ops.chunks import Chunks
from moezoo.ops.tree import ROOT

Kept = Sequence[Any]  # first states and inverses, in turns
Gradients = tuple[Tensor, ...]


class Kernels(NamedTuple):
    """The functions that compile. Those of one chunk take lists, so that none of their sizes is taken to vary."""

    forward_one: Callable[..., Any]
    backward_one: Callable[..., Any]
    forward_links: Callable[..., Any]
    forward_all: Callable[..., Any]
    backward_links: Callable[..., Any]
    backward_all: Callable[..., Any]


def recur(x: Inputs, is_delta: bool, chunks: Chunks, kernels: Kernels) -> Tensor:
    """Returns the outputs, shaped like the values. Each document starts from a state of zeros."""
    return _Recurrence.apply(is_delta, chunks, kernels, *x)


def extend(x: Inputs, is_delta: bool, chunks: Chunks, state_1GRVK: Tensor) -> Tensor:
    """Returns the outputs of one document that continues a state, which is updated in place."""
    y, last, _ = (_in_turn if chunks.runs is None else _at_once)(x, is_delta, chunks, EAGER, state_1GRVK)
    state_1GRVK.copy_(last)
    return y


def step(x: Inputs, is_delta: bool, state_NGRVK: Tensor) -> Tensor:
    """Returns the outputs of chunks of one token, each of which continues its own state, which is updated in place."""
    q, k, v = (each.float() for each in x[:3])

    def read(key: Tensor) -> Tensor:
        return (state_NGRVK.flatten(2, 3) @ key.mT).view_as(v)

    state_NGRVK.mul_(x.decay_NGRC.exp()[..., None])
    state_NGRVK.addcmul_(x.beta_NGRC[..., None] * (v - read(k) if is_delta else v), k[:, :, None])
    return read(q).to(x.v_NGRVC.dtype)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, is_delta: bool, chunks: Chunks, kernels: Kernels, *tensors: Tensor) -> Tensor:
        x = Inputs(*(each.detach() for each in tensors))
        y, _, kept = (_in_turn if chunks.runs is None else _at_once)(x, is_delta, chunks, kernels, None)
        ctx.save_for_backward(*x, *kept)
        ctx.settings = is_delta, chunks, kernels
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved, count, (is_delta, chunks, kernels) = ctx.saved_tensors, len(Inputs._fields), ctx.settings
        back = _back_in_turn if chunks.runs is None else _back_at_once
        gradients = back(Inputs(*saved[:count]), is_delta, chunks, kernels, saved[count:], dy.contiguous())
        return None, None, None, *gradients, None


def _in_turn(
    x: Inputs, is_delta: bool, chunks: Chunks, kernels: Kernels, first: Tensor | None
) -> tuple[Tensor, Tensor, Kept]:
    states = {ROOT: _zero_state(x) if first is None else first}
    last_child = {parent: n for n, parent in enumerate(chunks.parents)}
    y, kept = torch.empty_like(x.v_NGRVC), []
    for n, parent in enumerate(chunks.parents):
        state = states.pop(parent) if last_child[parent] == n else states[parent]
        y[n : n + 1], last, *for_backward = kernels.forward_one([*(each[n : n + 1] for each in x), state], is_delta)
        kept += for_backward
        if n in last_child:
            states[n] = last
    return y, last, kept


def _back_in_turn(x: Inputs, is_delta: bool, chunks: Chunks, kernels: Kernels, kept: Kept, dy: Tensor) -> Gradients:
    gradients, zero = tuple(map(torch.empty_like, x[:-1])), _zero_state(x)
    d_states: dict[int, Tensor] = {}
    for n, parent in reversed(list(enumerate(chunks.parents))):
        tensors = [*(each[n : n + 1] for each in (*x, dy)), *kept[2 * n : 2 * n + 2], d_states.pop(n, zero)]
        parts, d_state = kernels.backward_one(tensors, is_delta)
        for gradient, part in zip(gradients, parts, strict=True):
            gradient[n : n + 1] = part
        if parent != ROOT:
            d_states[parent] = d_states[parent] + d_state if parent in d_states else d_state
    return gradients


def _at_once(
    x: Inputs, is_delta: bool, chunks: Chunks, kernels: Kernels, first: Tensor | None
) -> tuple[Tensor, Tensor, Kept]:
    inverse, transitions, states = kernels.forward_links(x, is_delta)
    if first is not None:
        states[ROOT] = first[0]
        _carry(states[:1], first, transitions[:1])
    for start, parent, length in chunks.runs or ():
        run = slice(start, start + length)
        _carry(states[run], states[parent : parent + length], transitions[run])
    y, firsts = kernels.forward_all(x, is_delta, inverse, states, chunks.parents_N)
    return y, states[-2:-1], (firsts, inverse)


def _back_at_once(x: Inputs, is_delta: bool, chunks: Chunks, kernels: Kernels, kept: Kept, dy: Tensor) -> Gradients:
    firsts, inverse = kept
    transitions, d_states = kernels.backward_links(x, is_delta, inverse, dy, chunks.parents_N)
    for start, parent, length in reversed(chunks.runs or ()):
        run = slice(start, start + length)
        _carry(d_states[parent : parent + length], d_states[run], transitions[run].mT)
    return kernels.backward_all(x, is_delta, inverse, firsts, dy, d_states[:-1])


def _carry(onto_NGRVK: Tensor, state_NGRVK: Tensor, transition: Tensor) -> None:
    if transition.shape[-1] == 1:
        onto_NGRVK.addcmul_(state_NGRVK, transition)
    else:
        onto_NGRVK.view(-1, *onto_NGRVK.shape[3:]).baddbmm_(state_NGRVK.flatten(0, 2), transition.flatten(0, 2))


def _zero_state(x: Inputs) -> Tensor:
    return x.decay_NGRC.new_zeros(1, *x.v_NGRVC.shape[1:-1], x.k_NGCK.shape[-1])


def _forward_one(tensors: list[Tensor], is_delta: bool) -> tuple[Tensor | None, ...]:
    *x, state = tensors
    maths = Maths(Inputs(*x), is_delta)
    return *maths.forward(state), state.to(maths.q.dtype), maths.inverse


def _backward_one(tensors: list[Tensor], is_delta: bool) -> tuple[Gradients, Tensor]:
    *x, dy, state, inverse, d_last = tensors
    return Maths(Inputs(*x), is_delta, inverse).backward(state, dy, d_last)


def _forward_links(x: Inputs, is_delta: bool) -> tuple[Tensor | None, ...]:
    """The states have one more at their end, for the chunks with no parent."""
    maths = Maths(x, is_delta)
    return maths.inverse, maths.transition(), F.pad(maths.last_from_values(), (0, 0) * 4 + (0, 1))


def _forward_all(x: Inputs, is_delta: bool, inverse: Tensor, states: Tensor, parents_N: Tensor) -> Gradients:
    firsts = states[parents_N].to(x.q_NGCK.dtype)
    return Maths(x, is_delta, inverse).forward(firsts)[0], firsts


def _backward_links(x: Inputs, is_delta: bool, inverse: Tensor, dy: Tensor, parents_N: Tensor) -> Gradients:
    maths = Maths(x, is_delta, inverse)
    d_firsts = maths.first_from_outputs(dy)
    d_states = d_firsts.new_zeros(len(d_firsts) + 1, *d_firsts.shape[1:])
    return maths.transition(), d_states.index_put_((parents_N,), d_firsts, accumulate=True)


def _backward_all(x: Inputs, is_delta: bool, inverse: Tensor, firsts: Tensor, dy: Tensor, d_lasts: Tensor) -> Gradients:
    return Maths(x, is_delta, inverse).backward(firsts, dy, d_lasts)[0]


EAGER = Kernels(_forward_one, _backward_one, _forward_links, _forward_all, _backward_links, _backward_all)
