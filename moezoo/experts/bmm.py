"""One `bmm` at a capacity common to all experts, and plain GEMMs for the overflow of the busy ones.

For GPUs on which `grouped_mm` would loop. Rows move into S slots: `capacity` for each expert, then the overflow.
The other shapes are those of `rows`.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from moezoo.experts import rows as maths
from moezoo.experts.rows import Rows, Stack
from moezoo.experts.strategy import opaque
from moezoo.ops.gemm import gemm_dtype

MOST_WORK = 1.25  # slots for each real row


def _capacity(counts_E: Tensor) -> int:
    """Returns the largest of the counts that, as the capacity, keeps the idle slots within `MOST_WORK`."""
    slots_E = torch.maximum(counts_E[:, None], counts_E).sum(dim=1)
    return int(counts_E[slots_E <= MOST_WORK * counts_E.sum()].max())


class _Slots:
    def __init__(self, counts_E: Tensor, device: torch.device) -> None:
        self.experts, self.capacity = len(counts_E), _capacity(counts_E)
        self.overflow = (counts_E - self.capacity).clamp(min=0).tolist()
        self.batched = self.experts * self.capacity
        expert_R = torch.repeat_interleave(counts_E)
        row_R = torch.arange(len(expert_R))
        place_R = row_R - (counts_E.cumsum(dim=0) - counts_E)[expert_R]
        spills_R = place_R >= self.capacity
        slot_R = torch.where(spills_R, self.batched + spills_R.cumsum(dim=0) - 1, expert_R * self.capacity + place_R)
        row_S = torch.full((self.batched + sum(self.overflow),), -1).index_put_((slot_R,), row_R)
        self.slot_R, self.row_S = slot_R.to(device, non_blocking=True), row_S.to(device, non_blocking=True)

    def fill(self, by_row: Sequence[Tensor | None]) -> list[Any]:
        """Moves rows into their slots. An idle slot repeats the last row."""
        return [None if x is None else x[self.row_S] for x in by_row]

    def _batch(self, x_SI: Tensor) -> Tensor:
        return x_SI[: self.batched].unflatten(0, (self.experts, self.capacity))

    def _spills(self, *by_slot: Tensor) -> Iterator[tuple[int, list[Tensor]]]:
        start = self.batched
        for expert, count in enumerate(self.overflow):
            if count:
                yield expert, [x[start : start + count] for x in by_slot]
                start += count

    def matmul(self, x_SI: Tensor, weight_EIO: Tensor, onto_SO: Tensor | None = None) -> Tensor:
        dtype = gemm_dtype(x_SI.dtype, x_SI.device.type)
        wide_SI, weight_EIO = x_SI.to(dtype), weight_EIO.to(dtype)
        y_SO = wide_SI.new_empty(len(x_SI), weight_EIO.shape[-1])
        torch.bmm(self._batch(wide_SI), weight_EIO, out=self._batch(y_SO))
        for expert, (x, y) in self._spills(wide_SI, y_SO):
            torch.mm(x, weight_EIO[expert], out=y)
        return y_SO.to(x_SI.dtype) if onto_SO is None else onto_SO.add_(y_SO)

    def outer(self, dy_SO: Tensor, x_SI: Tensor) -> Tensor:
        dtype = gemm_dtype(x_SI.dtype, x_SI.device.type)
        dy_SO, x_SI = dy_SO.to(dtype), x_SI.to(dtype)
        grad_EOI = torch.bmm(self._batch(dy_SO).mT, self._batch(x_SI))
        for expert, (dy, x) in self._spills(dy_SO, x_SI):
            grad_EOI[expert].addmm_(dy.T, x)
        return grad_EOI


def _forward(x_TD: Tensor, rows: Rows, stack: Stack, counts_E: Tensor) -> list[Tensor]:
    slots = _Slots(counts_E, x_TD.device)
    return [x[slots.slot_R] for x in maths.forward(slots, x_TD, Rows(*slots.fill(rows)), stack)]


def _backward(
    x_TD: Tensor, rows: Rows, stack: Stack, counts_E: Tensor, dy_TD: Tensor, saved: list[Tensor], trained: list[bool]
) -> list[Tensor]:
    slots = _Slots(counts_E, x_TD.device)
    filled = Rows(*slots.fill(rows))
    dy_SD = dy_TD[filled.token_R].masked_fill_(slots.row_S[:, None] < 0, 0)
    dx_SD, d_weight_S1, *grads = maths.backward(slots, x_TD, dy_SD, filled, stack, slots.fill(saved), trained)
    dtypes = [weight.dtype for weight, wanted in zip(stack.tensors(), trained, strict=True) if wanted]
    return [dx_SD[slots.slot_R], d_weight_S1[slots.slot_R], *map(Tensor.to, grads, dtypes)]


BMM = opaque("bmm_experts", _forward, _backward)
