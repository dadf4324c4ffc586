"""A strategy is a forward and a backward pass over sorted rows, given the number of rows of each expert.

The shapes are those of `rows`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moezoo.experts.rows import Rows, Stack, stack_of

_INPUTS = "Tensor x, Tensor?[] rows, Tensor?[] stack, str activation, str storage, Tensor counts"
_FORWARD = f"({_INPUTS}) -> Tensor[]"
_BACKWARD = f"({_INPUTS}, Tensor dy, Tensor[] saved, bool[] trained) -> Tensor[]"

Pass = Callable[..., list[Tensor]]


class Strategy(NamedTuple):
    forward: Pass  # (x, rows, stack, counts)
    backward: Pass  # (x, rows, stack, counts, dy, saved, trained)
    reads_counts: bool  # on the host


def empty_outputs(x_TD: Tensor, rows: Rows, stack: Stack, *_: Any) -> list[Tensor]:
    """Returns uninitialised tensors in the shapes of the forward pass's results."""
    ranks = [0 if each.a_EAI is None else each.a_EAI.shape[1] for each in (stack.gate_up, stack.down)]
    widths = x_TD.shape[1], stack.gate_up.weight_EOI.shape[1], *ranks
    return [x_TD.new_empty(rows.token_R.shape[0], width) for width in widths]


def empty_grads(x_TD: Tensor, rows: Rows, stack: Stack, trained: Sequence[bool]) -> list[Tensor]:
    """Returns uninitialised tensors in the shapes of the backward pass's results."""
    by_row = [x_TD.new_empty(rows.token_R.shape[0], width) for width in (x_TD.shape[1], 1)]
    return by_row + [x.new_empty(x.shape) for x, wanted in zip(stack.tensors(), trained, strict=True) if wanted]


def opaque(name: str, forward: Pass, backward: Pass) -> Strategy:
    """Wraps a strategy whose shapes depend on the counts in custom operators, which the compiler does not enter."""
    return Strategy(
        _operator(f"{name}_forward", _FORWARD, forward, empty_outputs),
        _operator(
            f"{name}_backward", _BACKWARD, backward, lambda x, rows, stack, *rest: empty_grads(x, rows, stack, rest[-1])
        ),
        reads_counts=True,
    )


def _operator(name: str, schema: str, function: Pass, shapes: Pass) -> Pass:
    """A custom operator takes no named tuples, so the rows and the stack cross it as lists."""

    def from_lists(inner: Pass) -> Pass:
        return lambda x, rows, tensors, activation, storage, *others: inner(
            x, Rows(*rows), stack_of(tensors, activation, storage), *others
        )

    operator = torch.library.custom_op(f"moezoo::{name}", from_lists(function), mutates_args=(), schema=schema)
    operator.register_fake(from_lists(shapes))
    return lambda x, rows, stack, *others: operator(
        x, list(rows), stack.tensors(), stack.activation, stack.storage, *others
    )
