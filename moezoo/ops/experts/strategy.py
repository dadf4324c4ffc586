"""What a strategy is: a forward and a backward pass over sorted rows, given the number of rows of each expert.

`Rows` and `Stack` travel as plain lists, which is all that a custom operator takes. The shapes are those of `rows`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_FORWARD = "(Tensor x, Tensor?[] rows, Tensor?[] stack, Tensor counts) -> Tensor[]"
_BACKWARD = (
    "(Tensor x, Tensor dy, Tensor?[] rows, Tensor?[] stack, Tensor counts, Tensor[] saved, bool[] trained) -> Tensor[]"
)

Tensors = Sequence[Any]  # of tensors and Nones


class Strategy(NamedTuple):
    forward: Callable[..., list[Tensor]]
    backward: Callable[..., list[Tensor]]
    reads_counts: bool  # on the host


def empty_outputs(x_TD: Tensor, rows: Tensors, stack: Tensors, *_: Any) -> list[Tensor]:
    """Uninitialised tensors in the shapes of the forward pass's results."""
    ranks = [0 if a is None else a.shape[1] for a in (stack[1], stack[4])]
    return [x_TD.new_empty(rows[0].shape[0], width) for width in (x_TD.shape[1], stack[0].shape[1], *ranks)]


def empty_grads(x_TD: Tensor, rows: Tensors, stack: Tensors, trained: Sequence[bool]) -> list[Tensor]:
    """Uninitialised tensors in the shapes of the backward pass's results."""
    by_row = [x_TD.new_empty(rows[0].shape[0], width) for width in (x_TD.shape[1], 1)]
    return by_row + [weight.new_empty(weight.shape) for weight, wanted in zip(stack, trained, strict=True) if wanted]


def opaque(name: str, forward: Callable[..., list[Tensor]], backward: Callable[..., list[Tensor]]) -> Strategy:
    """A strategy whose shapes depend on the counts, wrapped in custom operators that the compiler does not enter."""
    forward_op = torch.library.custom_op(f"moezoo::{name}_forward", forward, mutates_args=(), schema=_FORWARD)
    backward_op = torch.library.custom_op(f"moezoo::{name}_backward", backward, mutates_args=(), schema=_BACKWARD)
    forward_op.register_fake(empty_outputs)
    backward_op.register_fake(lambda x, dy, rows, stack, counts, saved, trained: empty_grads(x, rows, stack, trained))
    return Strategy(forward_op, backward_op, reads_counts=True)
