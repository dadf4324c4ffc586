"""Block FP8, as DeepSeek-V3 is published: each weight is an e4m3 number times the float32 scale of its block.

A held row is its codes, one byte each, and then the scales of the blocks that it crosses. So rows can be cut anywhere.

T tokens, I inputs, O outputs, B blocks in a row, V values in a block.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.kernels.gemm import gemm_dtype
from moezoo.quant import dequantize

WIDEST = 128
_LARGEST = 448.0


@dataclass(frozen=True)
class BlockFp8:
    width: int  # of a block

    SUMMARY = "block FP8 weights"

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        codes = self._padded(shape[-1])
        return torch.empty(*shape[:-1], codes + 4 * codes // self.width, dtype=torch.uint8, device="meta")

    def join(self, codes_OI: Tensor, scales_OB: Tensor) -> Tensor:
        """Returns the held form of a checkpoint's codes and scales."""
        codes_OI, length = codes_OI.view(torch.uint8), self._padded(codes_OI.shape[-1])
        has_nan_O1 = (codes_OI | 0x80).amax(dim=-1, keepdim=True) == 0xFF  # which `widen` would take for a number
        scales_OB = F.pad(scales_OB.float(), (0, length // self.width - scales_OB.shape[-1]))
        scales_OB = scales_OB.masked_fill(has_nan_O1, torch.nan).contiguous()
        return torch.cat([F.pad(codes_OI, (0, length - codes_OI.shape[-1])), scales_OB.view(torch.uint8)], dim=-1)

    @torch.no_grad()
    def store(self, place: Tensor, weight: Tensor) -> None:
        values_OBV = F.pad(weight.float(), (0, -weight.shape[-1] % self.width)).unflatten(-1, (-1, self.width))
        scales_OB1 = values_OBV.abs().amax(dim=-1, keepdim=True) / _LARGEST
        codes_OBV = (values_OBV / scales_OB1).nan_to_num_().to(torch.float8_e4m3fn)
        place.copy_(self.join(codes_OBV.flatten(-2), scales_OB1.squeeze(-1)))

    def widen(self, held: Tensor, inputs: int, dtype: torch.dtype, after: Tensor | None = None) -> Tensor:
        length = self._padded(inputs)
        codes_OI = dequantize.read_after(held.view(torch.int8), after)[..., :length]
        scales_OB1 = held.view(torch.float32)[..., length // 4 :, None]
        # Moved into a float16, the bits mean a 256th of the value. A CPU's own conversion is several times slower,
        # and GPUs before Ada have none.
        values_OI = codes_OI.short().mul_(128).bitwise_and_(~0x4000).view(torch.float16).float()
        return values_OI.unflatten(-1, (-1, self.width)).mul_(scales_OB1 * 256).flatten(-2)[..., :inputs].to(dtype)

    def unpack(self, held: Tensor, x_TI: Tensor, after: Tensor | None = None) -> Tensor:
        return self.widen(held, x_TI.shape[-1], gemm_dtype(x_TI.dtype, x_TI.device.type), after)

    def linear(self, x_TI: Tensor, held: Tensor) -> Tensor:
        return dequantize.linear(x_TI, held, self.widen)

    def _padded(self, inputs: int) -> int:
        """Rounds a row's length up to whole blocks, after which the scales must be aligned."""
        return inputs + -inputs % max(self.width, 4)


def name(width: int) -> str:
    return f"block-fp8-{width}"


FORMATS = {name(2**power): BlockFp8(2**power) for power in range(WIDEST.bit_length())}
