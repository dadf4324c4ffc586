"""Products of int8 or FP8 codes, before their scales, at any size and on any device.

R rows, I inputs, O outputs, E experts. With `counts`, the rows are sorted by expert and the matrix is a stack.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.ops.cards import card_of
from moezoo.ops.gemm import padded_count
from moezoo.ops.recomputing import IS_OUTPUT_WANTED

INT8, FP8 = torch.int8, torch.float8_e4m3fn
ALIGNMENT = 16  # of I and O, for CUDA's kernels
_FEWEST_ROWS = 32  # CUDA's int8 GEMM needs more than 16


@cache
def has_gemm(dtype: torch.dtype, device: torch.device) -> bool:
    """Tells whether a device multiplies these codes in hardware. Without VNNI, `_int_mm` is 50 times slower."""
    if card := card_of(device):
        return card.has_int8 if dtype == INT8 else card.has_fp8
    has_vnni = torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx512_vnni"))
    return device.type == "cpu" and dtype == INT8 and has_vnni


def gains(dtype: torch.dtype, device: torch.device, is_stack: bool) -> bool:
    """Tells whether to multiply in these codes. A loop over the experts cannot beat bfloat16's grouped GEMM."""
    groups_bfloat16 = (card := card_of(device)) and card.has_grouped_gemm
    return has_gemm(dtype, device) and (not (is_stack and groups_bfloat16) or has_grouped(dtype, device))


def has_grouped(dtype: torch.dtype, device: torch.device) -> bool:
    return dtype == FP8 and (card := card_of(device)) is not None and card.has_grouped_fp8


def _sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.int32 if dtype == INT8 else torch.bfloat16


# As an operator, it reads the counts and pads the rows out of the compiler's sight, so one graph serves any length.
@torch.library.custom_op("moezoo::matmul8", mutates_args=())
def matmul8(left_RI: Tensor, right_EIO: Tensor, counts_E: Tensor | None, is_output: bool) -> Tensor:
    """Returns `left @ right`, whose bytes are read in the dtype of `left`. On a GPU, `right` must be column-major."""
    if is_output and not IS_OUTPUT_WANTED.get():
        return _empty_sums(left_RI, right_EIO)
    right_EIO = right_EIO.view(left_RI.dtype)
    if counts_E is not None and len(left_RI) and has_grouped(left_RI.dtype, left_RI.device):
        return _grouped(left_RI, right_EIO, counts_E)
    rows, start = len(left_RI), 0
    sums_RO = _empty_sums(left_RI, right_EIO)
    groups = [(right_EIO, rows)] if counts_E is None else zip(right_EIO, counts_E.tolist(), strict=True)
    for right_IO, count in groups:
        # Rows computed as padding belong to the next experts, which overwrite them.
        stop = start + (padded_count(count) if left_RI.is_cpu else max(count, _FEWEST_ROWS))
        if count and stop <= rows:
            _multiply(left_RI[start:stop], right_IO, sums_RO[start:stop])
        elif count:
            padded_RI = F.pad(left_RI[start:].view(INT8), (0, 0, 0, stop - rows)).view(left_RI.dtype)
            padded_RO = _multiply(padded_RI, right_IO, _empty_sums(padded_RI, right_IO))
            sums_RO[start:] = padded_RO[: rows - start]
        start += count
    return sums_RO


def _empty_sums(left_RI: Tensor, right_EIO: Tensor, *_: object) -> Tensor:
    return left_RI.new_empty(left_RI.shape[0], right_EIO.shape[-1], dtype=_sum_dtype(left_RI.dtype))


matmul8.register_fake(_empty_sums)


def _multiply(left_RI: Tensor, right_IO: Tensor, out_RO: Tensor) -> Tensor:
    if not has_gemm(left_RI.dtype, left_RI.device):  # as when a model is moved after it is loaded
        return out_RO.copy_(left_RI.float() @ right_IO.float())
    if left_RI.dtype == INT8:
        return torch._int_mm(left_RI, right_IO, out=out_RO)
    one = _ones(left_RI.device)
    return torch._scaled_mm(left_RI, right_IO, one, one, out_dtype=out_RO.dtype, out=out_RO)


@cache
def _ones(device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float32, device=device)


def _grouped(left_RI: Tensor, right_EIO: Tensor, counts_E: Tensor) -> Tensor:
    experts, _, outputs = right_EIO.shape
    ones = torch.ones(max(len(left_RI), experts * outputs), dtype=torch.float32, device=left_RI.device)
    scales = ones[: len(left_RI)], ones[: experts * outputs].view(experts, outputs)
    ends_E = counts_E.to(left_RI.device, non_blocking=True).cumsum(dim=0, dtype=torch.int32)
    return torch._scaled_grouped_mm(left_RI, right_EIO, *scales, offs=ends_E, out_dtype=torch.bfloat16)
