"""NVFP4: each weight is a 4-bit float, times the e4m3 scale of its block of 16, times one float32 for the matrix.

A packed row is its codes, its blocks' scales, and a copy of that float32, as each expert and projection has its own.

I inputs, O outputs, B blocks in a row, V values in a block.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from moezoo.quant.block_fp8 import E4M3
from moezoo.quant.format import decode_fp8, in_blocks, read_after
from moezoo.quant.mxfp4 import Fp4
from moezoo.quant.scheme import (
    FLOATS,
    Part,
    Row,
    Scheme,
    Settings,
    Shape,
    Take,
    Target,
    blocks_in,
    compressed_config,
    power_above,
    require,
)

_BLOCK = 16
_TOPS = (6, 4)  # the levels that a block's largest weight may take. Between them is the widest step


@dataclass(frozen=True)
class Nvfp4(Fp4):
    divides: bool  # by the matrix's float32. Holding its reciprocal would not give its bits back

    summary = "NVFP4 weights"

    @property
    def name(self) -> str:
        return "nvfp4-divided" if self.divides else "nvfp4"

    def block(self, inputs: int) -> int:
        return _BLOCK

    def row(self, inputs: int) -> Row:
        blocks = blocks_in(inputs, _BLOCK)
        return Row([(blocks * _BLOCK // 2, torch.uint8), (blocks, torch.int8), (1, torch.float32)])

    def fit(self, weight_OI: Tensor) -> Tensor:
        return self.fit_under(weight_OI, self.global_scale(weight_OI.abs().amax(dim=1, keepdim=True)))

    def global_scale(self, largest: Tensor) -> Tensor:
        """Takes a power of two, under which MXFP4's values are NVFP4's too."""
        scale = power_above(largest / (E4M3.highest * min(_TOPS))).clamp(min=2**-24)
        return 1 / scale if self.divides else scale

    def fit_under(self, weight_OI: Tensor, global_O1: Tensor) -> Tensor:
        values_OBV = in_blocks((weight_OI * global_O1 if self.divides else weight_OI / global_O1).abs(), _BLOCK)
        largest_OB1 = values_OBV.amax(dim=-1, keepdim=True)

        def error(scales_OB1: Tensor) -> Tensor:
            return self.GRID.nearest(values_OBV / scales_OB1).mul_(scales_OB1).sub_(values_OBV).norm(dim=-1)

        one, other = (E4M3.nearest(largest_OB1 / top).clamp_(min=E4M3.finest) for top in _TOPS)
        scales_OB = one[..., 0].where(error(one) <= error(other), other[..., 0])
        return self.row(weight_OI.shape[1]).join(None, scales_OB.to(torch.float8_e4m3fn).view(torch.int8), global_O1)

    def scales(self, packed: Tensor, inputs: int, after: Tensor | None = None) -> Tensor:
        row = self.row(inputs)
        scales_OB, global_O1 = decode_fp8(read_after(row.run(packed, 1), after)).mul_(256), row.run(packed, 2)
        return (scales_OB / global_O1 if self.divides else scales_OB * global_O1)[..., None]

    def dequantize(self, packed: Tensor, inputs: int, dtype: torch.dtype, after: Tensor | None = None) -> Tensor:
        levels_OBV = self.levels(packed, inputs, dtype, after)
        return levels_OBV.mul_(self.scales(packed, inputs, after)).flatten(-2)[..., :inputs]


FORMATS = Nvfp4(divides=False), Nvfp4(divides=True)


class ModelOptNvfp4(Scheme):
    KIND, format = "nvfp4", Nvfp4(divides=False)
    SUFFIXES: ClassVar = "", "_scale", "_scale_2"

    @classmethod
    def from_config(cls, settings: Settings) -> list[Scheme]:
        require(settings, quant_algo=["NVFP4"], group_size=[_BLOCK, None])
        return [cls()]

    def shape(self, codes: Shape) -> Shape:
        return codes[0], 2 * codes[1]

    def parts(self, shape: Shape) -> dict[str, Part]:
        (outputs, inputs), (codes, scales, global_scale) = shape, self.SUFFIXES
        return {
            codes: Part((outputs, inputs // 2), (torch.uint8,)),
            scales: Part((outputs, blocks_in(inputs, _BLOCK)), (torch.float8_e4m3fn,)),
            global_scale: Part((1,), FLOATS),
        }

    def read(self, take: Take, shape: Shape, rows: slice) -> Tensor:
        scales_OB = take(1, rows).view(torch.int8)
        has_nan_O1 = (scales_OB & 0x7F).amax(dim=-1, keepdim=True) == 0x7F  # which `decode_fp8` takes for a number
        global_O1 = take(2).view(1, 1).float().masked_fill(has_nan_O1, torch.nan)
        return self.format.row(shape[1]).join(take(0, rows), scales_OB, global_O1)

    def write(self, packed: Tensor, inputs: int) -> list[Tensor]:
        codes, scales_OB, global_O1 = (self.format.row(inputs).run(packed, number) for number in range(3))
        return [codes[:, : inputs // 2], scales_OB.view(torch.float8_e4m3fn), global_O1[0]]

    def fit(self, weight_OI: Tensor, largest: Callable[[], float]) -> Tensor:
        """Gives the matrices that vLLM joins one global scale, as it would use one of theirs for all."""
        return self.format.fit_under(weight_OI, self.format.global_scale(torch.tensor([[largest()]])))

    def refit(self, weight_OI: Tensor, packed: Tensor) -> Tensor:
        return self.format.fit_under(weight_OI, self.format.row(weight_OI.shape[1]).run(packed, 2))


class CompressedNvfp4(ModelOptNvfp4, Target):
    format = Nvfp4(divides=True)
    SUFFIXES: ClassVar = "_packed", "_scale", "_global_scale"

    @classmethod
    def from_config(cls, settings: Settings) -> list[Scheme]:
        require(settings, num_bits=[4], type=["float"], group_size=[_BLOCK], symmetric=[True, None])
        return [cls()]

    def config(self, spared: list[str]) -> dict[str, Any]:
        weights = {"strategy": "tensor_group", "group_size": _BLOCK, "scale_dtype": "torch.float8_e4m3fn"}
        return compressed_config("nvfp4-pack-quantized", spared, type="float", **weights)
