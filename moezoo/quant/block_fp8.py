"""Block FP8, as DeepSeek-V3 is published: each weight is an e4m3 number times the float32 scale of its block.

A packed row is its codes, one byte each, and then the scales of the blocks that it crosses, so rows can be cut apart.

I inputs, O outputs, B blocks in a row, V values in a block.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from moezoo.quant.format import decode_fp8, in_blocks, read_after
from moezoo.quant.mxfp4 import Fp4Experts
from moezoo.quant.scheme import (
    FLOATS,
    Grid,
    Part,
    Scaled,
    Scheme,
    Settings,
    Shape,
    Take,
    Target,
    UnsupportedError,
    blocks_in,
    padded_to,
    power_above,
    require,
)

E4M3 = Grid(-448, 448, finest=2**-9, mantissa_bits=3)
_WIDTHS = (128, 64, 32, 16, 8, 4, 2, 1)


@dataclass(frozen=True)
class BlockFp8(Scaled):
    width: int  # of a block

    summary, GRID = "block FP8 weights", E4M3

    @property
    def name(self) -> str:
        return f"block-fp8-{self.width}"

    def block(self, inputs: int) -> int:
        return self.width

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        codes = self._padded(shape[-1])
        return torch.empty(*shape[:-1], codes + 4 * codes // self.width, dtype=torch.uint8, device="meta")

    def fit(self, weight_OI: Tensor) -> Tensor:
        scales_OB = in_blocks(weight_OI, self.width).abs().amax(dim=-1) / E4M3.highest
        return self.join(torch.zeros_like(weight_OI, dtype=torch.uint8), scales_OB)

    def scales(self, packed: Tensor, inputs: int) -> Tensor:
        return packed.view(torch.float32)[..., self._padded(inputs) // 4 :][..., : blocks_in(inputs, self.width), None]

    def codes(self, levels_OI: Tensor) -> Tensor:
        return levels_OI.to(torch.float8_e4m3fn).view(torch.uint8)

    def dequantize(self, packed: Tensor, inputs: int, dtype: torch.dtype, after: Tensor | None = None) -> Tensor:
        scales_OB1 = self.scales(packed, inputs)
        codes_OI = read_after(packed.view(torch.int8), after)[..., : scales_OB1.shape[-2] * self.width]
        values_OBV = decode_fp8(codes_OI).unflatten(-1, (-1, self.width))
        return values_OBV.mul_(scales_OB1 * 256).flatten(-2)[..., :inputs].to(dtype)

    def join(self, codes_OI: Tensor, scales_OB: Tensor) -> Tensor:
        """Packs a checkpoint's codes and scales."""
        codes_OI, length = codes_OI.view(torch.uint8), self._padded(codes_OI.shape[-1])
        has_nan_O1 = (codes_OI | 0x80).amax(dim=-1, keepdim=True) == 0xFF  # which `decode_fp8` takes for a number
        scales_OB = padded_to(scales_OB.float(), length // self.width)
        scales_OB = scales_OB.masked_fill(has_nan_O1, torch.nan).contiguous()
        return torch.cat([padded_to(codes_OI, length), scales_OB.view(torch.uint8)], dim=-1)

    def _padded(self, inputs: int) -> int:
        """Rounds a row's length up to whole blocks, after which the scales must be aligned."""
        return inputs + -inputs % max(self.width, 4)


FORMATS = tuple(map(BlockFp8, _WIDTHS))


@dataclass(frozen=True)
class Fp8Blocks(Target):
    """Stores the codes under the weight's own key, and one scale for each block of rows by columns."""

    rows: int
    columns: int
    scales_suffix: str = "_scale_inv"

    KIND, MAY_BE_STACKED = "fp8", True

    @property
    def format(self) -> BlockFp8:
        return BlockFp8(math.gcd(self.columns, _WIDTHS[0]))

    @classmethod
    def from_config(cls, settings: Settings) -> list[Scheme]:
        """Also reads DeepSeek-V4, which has other keys for its scales, and routed experts in MXFP4."""
        require(settings, expert_dtype=(None, "fp8", "fp4"))
        match settings.get("weight_block_size"):
            case [int(rows), int(columns)] if min(rows, columns) > 0:
                return [*Fp4Experts.from_config(settings), cls(rows, columns), cls(rows, columns, ".scale")]
            case size:
                raise UnsupportedError(f"weight_block_size = {size}")

    def shape(self, codes: Shape) -> Shape:
        return codes

    def parts(self, shape: Shape) -> dict[str, Part]:
        blocks = (*shape[:-2], blocks_in(shape[-2], self.rows), blocks_in(shape[-1], self.columns))
        return {
            "": Part(shape, (torch.float8_e4m3fn,)),
            self.scales_suffix: Part(blocks, (*FLOATS, torch.float8_e8m0fnu)),
        }

    def read(self, take: Take, shape: Shape, rows: slice) -> Tensor:
        if len(shape) == 2:
            return self._join(take(0, rows), take(1), rows.start)
        return self._join(take(0, rows), take(1, rows))

    def write(self, packed: Tensor, inputs: int) -> list[Tensor]:
        scales = self.format.scales(packed, inputs)[..., :: self.rows, :: self.columns // self.format.width, 0]
        return [packed[..., :inputs].view(torch.float8_e4m3fn), scales]

    @property
    def rows_together(self) -> int:
        return self.rows

    def fit(self, weight_OI: Tensor, largest: Callable[[], float]) -> Tensor:
        """Takes powers of two, which cost a float no precision, fit any dtype, and are what some kernels need."""
        scales = in_blocks(in_blocks(weight_OI.abs(), self.columns).amax(dim=-1).T, self.rows).amax(dim=-1).T
        return self._join(torch.zeros_like(weight_OI, dtype=torch.uint8), power_above(scales / E4M3.highest))

    def _join(self, codes_OI: Tensor, scales: Tensor, first_row: int = 0) -> Tensor:
        outputs, inputs = codes_OI.shape[-2:]
        scales_OB = scales.float()[..., torch.arange(first_row, first_row + outputs) // self.rows, :]
        return self.format.join(codes_OI, scales_OB[..., torch.arange(0, inputs, self.format.width) // self.columns])

    @classmethod
    def sized_for(cls, shapes: Sequence[Shape], dtype: torch.dtype) -> Self:
        return next(scheme for width in _WIDTHS if all(map((scheme := cls(width, width)).divides, shapes)))

    def divides(self, shape: Shape) -> bool:
        """Leaves no block partly filled beside others, as transformers infers their size from their number."""
        return all(size % self.rows == 0 or size < self.rows for size in shape[-2:])

    def config(self, spared: list[str]) -> dict[str, Any]:
        config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
        return config | {"weight_block_size": [self.rows, self.columns], "modules_to_not_convert": spared}
