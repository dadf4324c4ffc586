"""One `grouped_mm` launch for all experts, with offsets that stay on the device. For Hopper and Blackwell.

The shapes are those of `rows`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.experts import rows as maths
from moezoo.experts.rows import Projection, Rows, Stack
from moezoo.experts.strategy import Strategy
from moezoo.ops.compiled import not_before
from moezoo.ops.gemm import gemm_dtype
from moezoo.storage import DENSE


def _aligned(x: Tensor, dtype: torch.dtype, dims: int) -> Tensor:
    """Pads the last `dims` sizes to the 16-byte strides that the kernel needs. Published models need no padding."""
    padding = [amount for size in reversed(x.shape[-dims:]) for amount in (0, -size % 8)]
    return F.pad(x.to(dtype), padding).contiguous() if any(padding) else x.to(dtype)


class _Grouped:
    def __init__(self, counts_E: Tensor) -> None:
        self.counts_E = counts_E
        self.ends_E = counts_E.cumsum(dim=0).int()

    def matmul(self, x_RI: Tensor, weight_EIO: Tensor, onto_RO: Tensor | None = None) -> Tensor:
        dtype = gemm_dtype(x_RI.dtype, x_RI.device.type)
        y_RO = F.grouped_mm(_aligned(x_RI, dtype, 1), _aligned(weight_EIO, dtype, 2), offs=self.ends_E)
        y_RO = y_RO[:, : weight_EIO.shape[-1]].to(x_RI.dtype)
        return y_RO if onto_RO is None else y_RO + onto_RO

    def outer(self, dy_RO: Tensor, x_RI: Tensor) -> Tensor:
        dtype = gemm_dtype(x_RI.dtype, x_RI.device.type)
        grad_EOI = F.grouped_mm(_aligned(dy_RO, dtype, 1).T, _aligned(x_RI, dtype, 1), offs=self.ends_E)
        # Some devices leave an empty group's result uninitialised.
        return torch.where(self.counts_E[:, None, None] > 0, grad_EOI[:, : dy_RO.shape[1], : x_RI.shape[1]], 0)


def _forward(x_TD: Tensor, rows: Rows, stack: Stack, counts_E: Tensor) -> list[Tensor]:
    return maths.forward(_Grouped(counts_E), x_TD, rows, stack)


def _backward(
    x_TD: Tensor, rows: Rows, stack: Stack, counts_E: Tensor, dy_TD: Tensor, saved: list[Tensor], trained: list[bool]
) -> list[Tensor]:
    # The copies make the compiler recompute the gather, the activation and any unpacking, instead of saving them.
    rows = Rows(not_before(rows.token_R, dy_TD), not_before(rows.weight_R1, dy_TD), rows.keep_RD, rows.keep_RF)
    if stack.storage != DENSE:
        gate_up, down = (Projection(not_before(each[0], dy_TD), *each[1:]) for each in (stack.gate_up, stack.down))
        stack = Stack(gate_up, down, stack.activation, stack.storage)
    dy_RD = dy_TD.index_select(0, rows.token_R)
    return maths.backward(_Grouped(counts_E), x_TD, dy_RD, rows, stack, saved, trained)


GROUPED = Strategy(_forward, _backward, reads_counts=False)
