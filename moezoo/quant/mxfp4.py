"""MXFP4, as gpt-oss is published: each weight is a 4-bit float times the power of two of its block of 32.

A held row is its codes, two in a byte with the low one first, and then one byte for each block's exponent.

T tokens, I inputs, O outputs, B blocks in a row, V values in a block, C bytes of codes in a block.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.kernels.gemm import gemm_dtype
from moezoo.quant import dequantize

SUMMARY = "MXFP4 weights"
BLOCK = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_BIAS = 127


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    blocks = -(-shape[-1] // BLOCK)
    return torch.empty(*shape[:-1], blocks * (BLOCK // 2 + 1) + blocks % 2, dtype=torch.uint8, device="meta")


def join(codes_OBC: Tensor, exponents_OB: Tensor) -> Tensor:
    """Returns the held form of a checkpoint's codes and scales. A row has an even length, to be read in words."""
    return torch.cat([codes_OBC.flatten(-2), F.pad(exponents_OB, (0, exponents_OB.shape[-1] % 2))], dim=-1)


@torch.no_grad()
def store(place: Tensor, weight: Tensor) -> None:
    values_OBV = F.pad(weight.float(), (0, -weight.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))
    powers_OB1 = (values_OBV.abs().amax(dim=-1, keepdim=True) / _MAGNITUDES[-1]).log2().ceil().clamp(min=1 - _BIAS)
    magnitudes = values_OBV.new_tensor(_MAGNITUDES)
    codes_OBV = torch.bucketize(values_OBV.abs() / powers_OB1.exp2(), (magnitudes[1:] + magnitudes[:-1]) / 2)
    codes_OBV += 8 * values_OBV.signbit()
    place.copy_(join((codes_OBV[..., ::2] + 16 * codes_OBV[..., 1::2]).byte(), (powers_OB1[..., 0] + _BIAS).byte()))


def widen(held: Tensor, inputs: int, dtype: torch.dtype, after: Tensor | None = None) -> Tensor:
    blocks = -(-inputs // BLOCK)
    length = blocks * BLOCK // 2
    if torch.compiler.is_compiling():
        levels = _levels_of(dequantize.read_after(held, after)[..., :length], dtype)
    else:
        words = held.view(torch.uint16)[..., : length // 2].int()
        levels = _levels_by_word(held.device, dtype).index_select(0, words.flatten()).view(dtype)
    # The byte is a float32's exponent field. Only 2^-127 is subnormal, and so has a bit of the mantissa instead.
    scales_OB1 = (held[..., length : length + blocks, None].int() << 23).clamp(min=1 << 22).view(torch.float32)
    return levels.view(*scales_OB1.shape[:-1], BLOCK).mul_(scales_OB1.to(dtype)).flatten(-2)[..., :inputs]


def _levels_of(pairs: Tensor, dtype: torch.dtype) -> Tensor:
    """Moved into a float16, a code's bits mean its level times 2^-14."""
    codes = pairs[..., None].short() >> torch.arange(0, 8, 4, device=pairs.device, dtype=torch.int16)
    return (((codes & 8) << 12 | (codes & 7) << 9).view(torch.float16).float() * 2**14).to(dtype)


@cache
def _levels_by_word(device: torch.device, dtype: torch.dtype) -> Tensor:
    """A word's four levels are viewed as one wide number, so that a single lookup moves them all."""
    levels = _levels_of(torch.arange(2**16, device=device).short().view(torch.uint8), dtype)
    return levels.flatten().view(torch.complex128 if dtype.itemsize == 4 else torch.int64)


def unpack(held: Tensor, x_TI: Tensor, after: Tensor | None = None) -> Tensor:
    return widen(held, x_TI.shape[-1], gemm_dtype(x_TI.dtype, x_TI.device.type), after)


def linear(x_TI: Tensor, held: Tensor) -> Tensor:
    return dequantize.linear(x_TI, held, widen)
