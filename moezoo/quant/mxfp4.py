"""MXFP4, as gpt-oss is published: each weight is a 4-bit float times the power of two of its block of 32.

A packed row is its codes, two in a byte with the low one first, and then one byte for each block's exponent.

I inputs, O outputs, B blocks in a row, V values in a block.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moezoo.quant.format import decode_4_bits, in_blocks, read_after
from moezoo.quant.scheme import (
    Grid,
    Part,
    Row,
    Scaled,
    Scheme,
    Settings,
    Shape,
    Take,
    Target,
    blocks_in,
    compressed_config,
    pack_nibbles,
    power_above,
    require,
)

_BLOCK = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_LEVELS = (*_MAGNITUDES, *(-each for each in _MAGNITUDES))


class Fp4(Scaled):
    """Has e2m1 levels. Moved into a float16, a code's bits mean its level times 2^-14."""

    GRID = Grid(-6, 6, finest=0.5, mantissa_bits=1)

    @abstractmethod
    def row(self, inputs: int) -> Row: ...

    def empty(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        return self.row(shape[-1]).empty(shape[:-1])

    def codes(self, levels_OI: Tensor) -> Tensor:
        bits_OI = (levels_OI * 2**-14).half().view(torch.int16)
        return pack_nibbles(bits_OI >> 12 & 8 | bits_OI >> 9 & 7)

    def levels(self, packed: Tensor, inputs: int, dtype: torch.dtype, after: Tensor | None) -> Tensor:
        pairs = read_after(self.row(inputs).run(packed, 0), after)
        if torch.compiler.is_compiling():
            codes = pairs[..., None].short() >> torch.arange(0, 8, 4, device=pairs.device, dtype=torch.int16)
            levels = (((codes & 8) << 12 | (codes & 7) << 9).view(torch.float16).float() * 2**14).to(dtype)
        else:
            levels = decode_4_bits(pairs.view(torch.uint16).int(), _LEVELS, dtype)
        return levels.view(*pairs.shape[:-1], blocks_in(inputs, self.block(inputs)), self.block(inputs))


@dataclass(frozen=True)
class Mxfp4(Fp4):
    summary, name = "MXFP4 weights", "mxfp4"

    def block(self, inputs: int) -> int:
        return _BLOCK

    def row(self, inputs: int) -> Row:
        blocks = blocks_in(inputs, _BLOCK)
        return Row([(blocks * _BLOCK // 2, torch.uint8), (blocks, torch.uint8)])

    def fit(self, weight_OI: Tensor) -> Tensor:
        scales_OB = power_above(in_blocks(weight_OI, _BLOCK).abs().amax(dim=-1) / self.GRID.highest)
        return self.row(weight_OI.shape[1]).join(None, scales_OB.view(torch.int32) >> 23)

    def scales(self, packed: Tensor, inputs: int) -> Tensor:
        # The byte is a float32's exponent field. Only 2^-127 is subnormal, and so has a bit of the mantissa instead.
        return (self.row(inputs).run(packed, 1)[..., None].int() << 23).clamp(min=1 << 22).view(torch.float32)

    def dequantize(self, packed: Tensor, inputs: int, dtype: torch.dtype, after: Tensor | None = None) -> Tensor:
        levels_OBV = self.levels(packed, inputs, dtype, after)
        return levels_OBV.mul_(self.scales(packed, inputs).to(dtype)).flatten(-2)[..., :inputs]


class _Mxfp4Scheme(Scheme):
    """Stores the two runs of a packed row as two tensors."""

    KIND, IS_EXACT_IN_16_BITS, format = "mxfp4", True, Mxfp4()

    def shape(self, codes: Shape) -> Shape:
        return (*codes[:-1], 2 * codes[-1])

    def read(self, take: Take, shape: Shape, rows: slice) -> Tensor:
        codes, exponents = (take(part, rows).view(torch.uint8) for part in range(2))
        return self.format.row(shape[-1]).join(codes.flatten(len(shape) - 1), exponents)

    def write(self, packed: Tensor, inputs: int) -> list[Tensor]:
        row = self.format.row(inputs)
        return [row.run(packed, 0)[..., : inputs // 2], row.run(packed, 1)]

    def _parts(self, shape: Shape, codes: torch.dtype, exponents: torch.dtype) -> tuple[Part, Part]:
        *rows, inputs = shape
        return Part((*rows, inputs // 2), (codes,)), Part((*rows, blocks_in(inputs, _BLOCK)), (exponents,))


class GptOssMxfp4(_Mxfp4Scheme, Target):
    MAY_BE_STACKED, IS_TRANSPOSED, PACKS = True, True, ("experts",)

    @classmethod
    def from_config(cls, settings: Settings) -> list[Scheme]:
        return [cls()]

    def shape(self, codes: Shape) -> Shape:
        return (*codes[:-2], codes[-2] * _BLOCK)

    def parts(self, shape: Shape) -> dict[str, Part]:
        scales = self._parts(shape, torch.uint8, torch.uint8)[1]
        return {"_blocks": Part((*scales.shape, _BLOCK // 2), (torch.uint8,)), "_scales": scales}

    def config(self, spared: list[str]) -> dict[str, Any]:
        return {"quant_method": "mxfp4", "modules_to_not_convert": spared}


class CompressedMxfp4(_Mxfp4Scheme, Target):
    @classmethod
    def from_config(cls, settings: Settings) -> list[Scheme]:
        require(settings, num_bits=[4], type=["float"], group_size=[_BLOCK], symmetric=[True, None])
        return [cls()]

    def parts(self, shape: Shape) -> dict[str, Part]:
        return dict(zip(("_packed", "_scale"), self._parts(shape, torch.uint8, torch.uint8), strict=True))

    def config(self, spared: list[str]) -> dict[str, Any]:
        weights = {"type": "float", "strategy": "group", "group_size": _BLOCK, "scale_dtype": "torch.uint8"}
        return compressed_config("mxfp4-pack-quantized", spared, **weights)


@dataclass(frozen=True)
class Fp4Experts(_Mxfp4Scheme):
    """Stores DeepSeek-V4's routed experts, under the keys that block FP8 has."""

    scales_suffix: str

    PACKS = ("experts",)

    @classmethod
    def from_config(cls, settings: Settings) -> list[Scheme]:
        return [cls(suffix) for suffix in ("_scale_inv", ".scale") if settings.get("expert_dtype") == "fp4"]

    def parts(self, shape: Shape) -> dict[str, Part]:
        return dict(zip(("", self.scales_suffix), self._parts(shape, torch.int8, torch.float8_e8m0fnu), strict=True))

    def write(self, packed: Tensor, inputs: int) -> list[Tensor]:
        codes, exponents = super().write(packed, inputs)
        return [codes.view(torch.int8), exponents.view(torch.float8_e8m0fnu)]
