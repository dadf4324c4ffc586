"""One `grouped_mm` launch for all experts, with offsets that stay on the device. For Hopper and Blackwell.

The shapes are those of `rows`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.experts.rows import filled, traced
from moezoo.kernels.compile import IS_OUTPUT_WANTED
from moezoo.kernels.gemm import gemm_dtype


def _aligned(x: Tensor, dtype: torch.dtype, dims: int) -> Tensor:
    """Pads the last `dims` sizes to the 16-byte strides that the kernel needs. Published models need no padding."""
    padding = [amount for size in reversed(x.shape[-dims:]) for amount in (0, -size % 8)]
    return F.pad(x.to(dtype), padding).contiguous() if any(padding) else x.to(dtype)


class _Grouped:
    def __init__(self, counts_E: Tensor, is_output: bool) -> None:
        self.counts_E, self._is_output = counts_E, is_output
        self.ends_E = counts_E.cumsum(dim=0).int()

    def matmul(self, x_RI: Tensor, weight_EIO: Tensor, onto_RO: Tensor | None = None) -> Tensor:
        dtype = gemm_dtype(x_RI.dtype, x_RI.device.type)
        operands = _aligned(x_RI, dtype, 1), _aligned(weight_EIO, dtype, 2)
        y_RO = _if_wanted(*operands, self.ends_E) if self._is_output else F.grouped_mm(*operands, offs=self.ends_E)
        y_RO = y_RO[:, : weight_EIO.shape[-1]].to(x_RI.dtype)
        return y_RO if onto_RO is None else y_RO + onto_RO

    def folded(self, x_RJ: Tensor, lora_RA: Tensor, weight_EIO: Tensor, factor_EAO: Tensor) -> Tensor:
        return _folded(x_RJ, lora_RA, weight_EIO, factor_EAO, self.ends_E, self._is_output)

    def outer(self, dy_RO: Tensor, x_RI: Tensor) -> Tensor:
        dtype = gemm_dtype(x_RI.dtype, x_RI.device.type)
        grad_EOI = F.grouped_mm(_aligned(dy_RO, dtype, 1).T, _aligned(x_RI, dtype, 1), offs=self.ends_E)
        # Some devices leave an empty group's result uninitialised.
        return torch.where(self.counts_E[:, None, None] > 0, grad_EOI[:, : dy_RO.shape[1], : x_RI.shape[1]], 0)


@torch.library.custom_op("moezoo::grouped_output", mutates_args=())
def _if_wanted(x_RI: Tensor, weight_EIO: Tensor, ends_E: Tensor) -> Tensor:
    if IS_OUTPUT_WANTED.get():
        return F.grouped_mm(x_RI, weight_EIO, offs=ends_E)
    return _undefined(x_RI, weight_EIO, ends_E)


@torch.library.custom_op("moezoo::grouped_folded", mutates_args=())
def _folded(
    x_RJ: Tensor, lora_RA: Tensor, weight_EIO: Tensor, factor_EAO: Tensor, ends_E: Tensor, is_output: bool
) -> Tensor:
    if is_output and not IS_OUTPUT_WANTED.get():
        return _undefined(x_RJ, weight_EIO, ends_E)
    return F.grouped_mm(*filled(x_RJ, lora_RA, weight_EIO, factor_EAO), offs=ends_E)


def _undefined(x_RI: Tensor, weight_EIO: Tensor, ends_E: Tensor) -> Tensor:
    return x_RI.new_empty(x_RI.shape[0], weight_EIO.shape[-1])


_if_wanted.register_fake(_undefined)
_folded.register_fake(lambda x, lora, weight, factor, ends, is_output: _undefined(x, weight, ends))

GROUPED = traced(_Grouped, reads_counts=False)
