"""MXFP4, as gpt-oss is published: each weight is a 4-bit float times the power of two of its block of 32.

A packed row is its codes, two in a byte with the low one first, and then one byte for each block's exponent.

I inputs, O outputs, B blocks in a row, V values in a block, C bytes of codes in a block.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.quant.format import QuantFormat, decode_4_bits, in_blocks, read_after

BLOCK = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_LEVELS = (*_MAGNITUDES, *(-each for each in _MAGNITUDES))
_BIAS = 127


class Mxfp4(QuantFormat):
    summary = "MXFP4 weights"

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        blocks = -(-shape[-1] // BLOCK)
        return torch.empty(*shape[:-1], blocks * (BLOCK // 2 + 1) + blocks % 2, dtype=torch.uint8, device="meta")

    def quantize(self, weight_OI: Tensor) -> Tensor:
        values_OBV, magnitudes = in_blocks(weight_OI, BLOCK), weight_OI.new_tensor(_MAGNITUDES)
        powers_OB1 = (values_OBV.abs().amax(dim=-1, keepdim=True) / _MAGNITUDES[-1]).log2().ceil().clamp(min=1 - _BIAS)
        codes_OBV = torch.bucketize(values_OBV.abs() / powers_OB1.exp2(), (magnitudes[1:] + magnitudes[:-1]) / 2)
        codes_OBV += 8 * values_OBV.signbit()
        return join((codes_OBV[..., ::2] + 16 * codes_OBV[..., 1::2]).byte(), (powers_OB1[..., 0] + _BIAS).byte())

    def dequantize(self, packed: Tensor, inputs: int, dtype: torch.dtype, after: Tensor | None = None) -> Tensor:
        blocks = -(-inputs // BLOCK)
        length = blocks * BLOCK // 2
        if torch.compiler.is_compiling():  # moved into a float16, a code's bits mean its level times 2^-14
            pairs = read_after(packed, after)[..., :length]
            codes = pairs[..., None].short() >> torch.arange(0, 8, 4, device=pairs.device, dtype=torch.int16)
            levels = (((codes & 8) << 12 | (codes & 7) << 9).view(torch.float16).float() * 2**14).to(dtype)
        else:
            levels = decode_4_bits(packed.view(torch.uint16)[..., : length // 2].int(), _LEVELS, dtype)
        # The byte is a float32's exponent field. Only 2^-127 is subnormal, and so has a bit of the mantissa instead.
        scales_OB1 = (packed[..., length : length + blocks, None].int() << 23).clamp(min=1 << 22).view(torch.float32)
        return levels.view(*scales_OB1.shape[:-1], BLOCK).mul_(scales_OB1.to(dtype)).flatten(-2)[..., :inputs]


def join(codes_OBC: Tensor, exponents_OB: Tensor) -> Tensor:
    """Packs a checkpoint's codes and scales. A row has an even length, to be read in words."""
    return torch.cat([codes_OBC.flatten(-2), F.pad(exponents_OB, (0, exponents_OB.shape[-1] % 2))], dim=-1)
