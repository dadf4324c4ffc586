"""int8 and FP8 weights with one scale a row. Where the hardware gains by it, activations are rounded to 8 bits too.

A few activations are huge, and would leave the others of their token too few of int8's even steps. So each block of 64
inputs is first rotated by a Hadamard matrix, which spreads them. The weight is stored rotated, to match.
Backward folds the weight's scales into the gradient before rounding it, so that one copy serves both directions.

A packed row is its codes, padded to whole blocks, and then 16 bytes that begin with its float32 scale.

R rows, I inputs, O outputs, E experts, V values in a block. With `counts`, the rows are sorted by expert.
"""

from collections.abc import Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.kernels.compile import IS_OUTPUT_WANTED
from moezoo.kernels.gemm import card_of, matmul, padded_count
from moezoo.quant.format import Matmul, QuantFormat, decode_fp8, read_after

INT8, FP8 = torch.int8, torch.float8_e4m3fn
BLOCK = 64
ALIGNMENT = 16  # of I and O, for CUDA's kernels
_LARGEST = {INT8: 127.0, FP8: 448.0}
_MIN_ROWS = 32  # CUDA's int8 GEMM needs more than 16
_DEQUANTIZED_AT_ONCE = 2**25  # values of a stack, outside compiled code, where each step writes a copy


class EightBit(QuantFormat):
    def __init__(self, dtype: torch.dtype, *, has_own_gemm: bool) -> None:
        self.dtype, self.has_own_gemm, self.is_fallback = dtype, has_own_gemm, not has_own_gemm
        name = "int8" if dtype == INT8 else "fp8"
        self.summary = f"{name} weights and GEMMs" if has_own_gemm else f"{name} weights that only save memory here"

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(*shape[:-1], shape[-1] + -shape[-1] % BLOCK + ALIGNMENT, dtype=INT8, device="meta")

    def quantize(self, weight_OI: Tensor) -> Tensor:
        codes_OI, scales_O1 = self._rounded(self._rotated(_padded(weight_OI, BLOCK)))
        return torch.cat([codes_OI.view(INT8), F.pad(scales_O1.view(INT8), (0, ALIGNMENT - 4))], dim=1)

    def dequantize(self, packed: Tensor, inputs: int, dtype: torch.dtype, after: Tensor | None = None) -> Tensor:
        codes_EOI, scales_EO1 = read_after(packed[..., :-ALIGNMENT], after), _scales(packed)[..., None]
        values_EOI = codes_EOI.float() if self.dtype == INT8 else decode_fp8(codes_EOI).mul_(256)
        return self._rotated(values_EOI.mul_(scales_EO1).to(dtype))[..., :inputs]

    def operand(self, packed: Tensor, inputs: int, dtype: torch.dtype, after: Tensor | None = None) -> Tensor:
        if torch.compiler.is_compiling() or packed.ndim == 2 or packed.numel() <= _DEQUANTIZED_AT_ONCE:
            return self.dequantize(packed, inputs, dtype, after)
        weight_EOI = packed.new_empty(*packed.shape[:2], inputs, dtype=dtype)
        experts = max(1, _DEQUANTIZED_AT_ONCE // packed[0].numel())
        for part, source in zip(weight_EOI.split(experts), packed.split(experts), strict=True):
            part.copy_(self.dequantize(source, inputs, dtype))
        return weight_EOI

    def encode(self, x_RI: Tensor) -> Sequence[Tensor]:
        return self._rounded(self._rotated(_padded(x_RI, BLOCK))) if self.has_own_gemm else ()

    def matmul(
        self, gemm: Matmul, x_RI: Tensor, packed: Tensor, encoded: Sequence[Tensor] = (), is_output: bool = False
    ) -> Tensor:
        if not self._multiplies_codes(gemm, packed):
            return super().matmul(gemm, x_RI, packed)
        (codes_RI, scales_R1), counts_E = encoded if len(encoded) > 0 else self.encode(x_RI), gemm.counts_E
        sums_RO = matmul8(codes_RI, _padded(packed[..., :-ALIGNMENT], ALIGNMENT, dim=-2).mT, counts_E, is_output)
        scales_RO = _by_row(_scales(packed), counts_E, codes_RI)
        return sums_RO[:, : packed.shape[-2]].float().mul_(scales_R1).mul_(scales_RO).to(x_RI.dtype)

    def input_grad(self, gemm: Matmul, dy_RO: Tensor, packed: Tensor, inputs: int) -> Tensor:
        if not self._multiplies_codes(gemm, packed):
            return super().input_grad(gemm, dy_RO, packed, inputs)
        scales_RO = _by_row(_scales(packed), gemm.counts_E, dy_RO)
        codes_RO, scales_R1 = self._rounded(_padded(dy_RO * scales_RO, ALIGNMENT))
        codes_EOI = _padded(packed[..., :-ALIGNMENT], ALIGNMENT, dim=-2)
        if not packed.is_cpu:  # a GPU's kernels need both operands to be contiguous along the sum
            codes_EOI = read_after(codes_EOI, scales_R1).mT.contiguous().mT  # to wait for `dy` would write it out
        rotated_RI = matmul8(codes_RO, codes_EOI, gemm.counts_E, False).float().mul_(scales_R1).to(dy_RO.dtype)
        return self._rotated(rotated_RI)[:, :inputs]

    def has_grouped_gemm(self, device: torch.device) -> bool:
        return self.has_own_gemm and has_grouped(self.dtype, device)

    def _multiplies_codes(self, gemm: Matmul, packed: Tensor) -> bool:
        return self.has_own_gemm and (packed.ndim == 2 or gemm.counts_E is not None)

    def _rounded(self, x_RI: Tensor) -> tuple[Tensor, Tensor]:
        scales_R1 = (x_RI.abs().amax(dim=-1, keepdim=True).float() / _LARGEST[self.dtype]).clamp(min=1e-36)
        steps_RI = x_RI * scales_R1.reciprocal()
        return (steps_RI.round_() if self.dtype == INT8 else steps_RI).to(self.dtype), scales_R1

    def _rotated(self, x_RI: Tensor) -> Tensor:
        """Rotates each block, or rotates it back: the matrix is its own inverse."""
        if not (self.has_own_gemm and self.dtype == INT8):
            return x_RI
        hadamard_VV = (_hadamard if torch.compiler.is_compiling() else _cached_hadamard)(x_RI.device, x_RI.dtype)
        return matmul(x_RI.reshape(-1, BLOCK), hadamard_VV).view(x_RI.shape)


def _hadamard(device: torch.device, dtype: torch.dtype) -> Tensor:
    index_V, shifts = torch.arange(BLOCK, device=device), torch.arange(BLOCK.bit_length() - 1, device=device)
    common_bits_VV = (((index_V[:, None] & index_V)[..., None] >> shifts) & 1).sum(dim=-1)
    return (1 - 2 * (common_bits_VV & 1)).to(dtype) * BLOCK**-0.5


_cached_hadamard = cache(_hadamard)


def _scales(packed: Tensor) -> Tensor:
    is_saved = packed.is_cuda and packed.ndim == 3 and torch.compiler.is_compiling()
    return (_copy_scales_once if is_saved else _copy_scales)(packed)


def _copy_scales(packed: Tensor) -> Tensor:
    return packed[..., -ALIGNMENT : 4 - ALIGNMENT].contiguous().view(torch.float32)[..., 0]


# The compiler saves an operator's result, where it would have backward pick a stack's scales out again.
_copy_scales_once = torch.library.custom_op("moezoo::copy_scales", _copy_scales, mutates_args=())
_copy_scales_once.register_fake(lambda packed: packed.new_empty(packed.shape[:-1], dtype=torch.float32))


def _by_row(scales_EO: Tensor, counts_E: Tensor | None, rows: Tensor) -> Tensor:
    if counts_E is None:
        return scales_EO
    ends_E = counts_E.to(rows.device, non_blocking=True).cumsum(dim=0)
    # Any rows past the last expert's are padding.
    return scales_EO[(torch.arange(rows.shape[0], device=rows.device)[:, None] >= ends_E[:-1]).sum(dim=1)]


def _padded(x: Tensor, multiple: int, dim: int = -1) -> Tensor:
    missing = -x.shape[dim] % multiple
    return F.pad(x, (0, 0) * (-1 - dim) + (0, missing)) if missing else x


# GEMMs of the codes themselves, before their scales, at any size and on any device.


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
        stop = start + (padded_count(count) if left_RI.is_cpu else max(count, _MIN_ROWS))
        if count and stop <= rows:
            _multiply(left_RI[start:stop], right_IO, sums_RO[start:stop])
        elif count:
            padded_RI = F.pad(left_RI[start:].view(INT8), (0, 0, 0, stop - rows)).view(left_RI.dtype)
            padded_RO = _multiply(padded_RI, right_IO, _empty_sums(padded_RI, right_IO))
            sums_RO[start:] = padded_RO[: rows - start]
        start += count
    return sums_RO


def _empty_sums(left_RI: Tensor, right_EIO: Tensor, *_: object) -> Tensor:
    dtype = torch.int32 if left_RI.dtype == INT8 else torch.bfloat16
    return left_RI.new_empty(left_RI.shape[0], right_EIO.shape[-1], dtype=dtype)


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
