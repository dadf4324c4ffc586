"""Block FP8, as DeepSeek-V3 is published: each weight is an e4m3 number times the float32 scale of its block.

A packed row is its codes, one byte each, and then the scales of the blocks that it crosses, so rows can be cut apart.

I inputs, O outputs, B blocks in a row, V values in a block.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.quant.format import QuantFormat, decode_fp8, in_blocks, read_after

WIDEST = 128
_LARGEST = 448.0


@dataclass(frozen=True)
class BlockFp8(QuantFormat):
    width: int  # of a block

    summary = "block FP8 weights"

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        codes = self._padded(shape[-1])
        return torch.empty(*shape[:-1], codes + 4 * codes // self.width, dtype=torch.uint8, device="meta")

    def quantize(self, weight_OI: Tensor) -> Tensor:
        values_OBV = in_blocks(weight_OI, self.width)
        scales_OB1 = values_OBV.abs().amax(dim=-1, keepdim=True) / _LARGEST
        codes_OBV = (values_OBV / scales_OB1).nan_to_num_().to(torch.float8_e4m3fn)
        return self.join(codes_OBV.flatten(-2), scales_OB1.squeeze(-1))

    def dequantize(self, packed: Tensor, inputs: int, dtype: torch.dtype, after: Tensor | None = None) -> Tensor:
        length = self._padded(inputs)
        codes_OI = read_after(packed.view(torch.int8), after)[..., :length]
        scales_OB1 = packed.view(torch.float32)[..., length // 4 :, None]
        values_OBV = decode_fp8(codes_OI).unflatten(-1, (-1, self.width))
        return values_OBV.mul_(scales_OB1 * 256).flatten(-2)[..., :inputs].to(dtype)

    def join(self, codes_OI: Tensor, scales_OB: Tensor) -> Tensor:
        """Packs a checkpoint's codes and scales."""
        codes_OI, length = codes_OI.view(torch.uint8), self._padded(codes_OI.shape[-1])
        has_nan_O1 = (codes_OI | 0x80).amax(dim=-1, keepdim=True) == 0xFF  # which `decode_fp8` takes for a number
        scales_OB = F.pad(scales_OB.float(), (0, length // self.width - scales_OB.shape[-1]))
        scales_OB = scales_OB.masked_fill(has_nan_O1, torch.nan).contiguous()
        return torch.cat([F.pad(codes_OI, (0, length - codes_OI.shape[-1])), scales_OB.view(torch.uint8)], dim=-1)

    def _padded(self, inputs: int) -> int:
        """Rounds a row's length up to whole blocks, after which the scales must be aligned."""
        return inputs + -inputs % max(self.width, 4)


def name(width: int) -> str:
    return f"block-fp8-{width}"


FORMATS = {name(2**power): BlockFp8(2**power) for power in range(WIDEST.bit_length())}
