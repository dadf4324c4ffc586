"""The two ways in which checkpoints are published quantized. In both, a weight is a tensor of codes and one of scales.

O outputs, B blocks in a row.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, ClassVar

import torch
from torch import Tensor

from moezoo.errors import ModelError
from moezoo.nn.roles import Role
from moezoo.storage import block_fp8, mxfp4
from moezoo.weights.nesting import text_settings

KEY = "quantization_config"
STORED = "stored"  # the value of model.quantize that keeps these weights packed

Shape = tuple[int, ...]


@dataclass(frozen=True)
class BlockFp8:
    rows: int  # of a block
    columns: int
    spared: tuple[str, ...]  # patterns for the modules that are not quantized

    SUFFIXES: ClassVar = ("", "_scale_inv")  # of the keys of the codes and the scales
    DTYPES: ClassVar = (("F8_E4M3",), ("F32", "BF16", "F16"))
    IS_EXACT_IN_16_BITS: ClassVar = False
    IS_TRANSPOSED: ClassVar = False  # whether the codes' rows are the columns of the unquantized tensor

    @property
    def storage(self) -> str:
        return block_fp8.name(self._width)

    @property
    def _width(self) -> int:
        return math.gcd(self.columns, block_fp8.WIDEST)

    def is_expected(self, key: str, role: Role) -> bool:
        """Tells whether the config has this tensor quantized. The files have the last word."""
        return role.is_quantizable and not any(fnmatchcase(f".{key}.", f"*.{each}.*") for each in self.spared)

    def shape(self, codes: Shape, scales: Shape) -> Shape | None:
        """Returns the shape of the unquantized tensor, or None if the scales do not fit the codes."""
        fits = len(codes) >= 2 and scales == (*codes[:-2], -(-codes[-2] // self.rows), -(-codes[-1] // self.columns))
        return codes if fits else None

    def held(self, codes: Any, scales: Any, shape: Shape, rows: slice) -> Tensor:
        """Reads some of a tensor's first dimension, in the form of its storage and the tensor's own orientation."""
        if len(shape) == 2:
            scales_OB = scales[:][torch.arange(rows.start, rows.stop) // self.rows]
        else:
            scales_OB = scales[rows][..., torch.arange(shape[-2]) // self.rows, :]
        scales_OB = scales_OB[..., torch.arange(0, shape[-1], self._width) // self.columns]
        return block_fp8.FORMATS[self.storage].join(codes[rows], scales_OB)

    def widen(self, held: Tensor, shape: Shape) -> Tensor:
        return block_fp8.FORMATS[self.storage].widen(held, shape[-1], torch.float32)


@dataclass(frozen=True)
class Mxfp4:
    SUFFIXES: ClassVar = ("_blocks", "_scales")
    DTYPES: ClassVar = (("U8",), ("U8",))
    IS_EXACT_IN_16_BITS: ClassVar = True
    IS_TRANSPOSED: ClassVar = True
    storage: ClassVar = "mxfp4"

    def is_expected(self, key: str, role: Role) -> bool:
        return role is Role.EXPERT

    def shape(self, codes: Shape, scales: Shape) -> Shape | None:
        fits = len(scales) == 3 and codes == (*scales, mxfp4.BLOCK // 2)
        return (scales[0], scales[2] * mxfp4.BLOCK, scales[1]) if fits else None

    def held(self, codes: Any, scales: Any, shape: Shape, rows: slice) -> Tensor:
        return mxfp4.join(codes[rows], scales[rows]).mT

    def widen(self, held: Tensor, shape: Shape) -> Tensor:
        return mxfp4.widen(held.mT, shape[1], torch.float32).mT


Quantization = BlockFp8 | Mxfp4


def read_quantization(config: Mapping[str, Any], name: str) -> Quantization | None:
    """Returns how a model's config.json says that it is quantized, and refuses a way that cannot be read."""
    if not (given := config.get(KEY) or text_settings(config).get(KEY)):
        return None
    match given:
        case {"quant_method": "mxfp4"}:
            return Mxfp4()
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            spared = given.get("modules_to_not_convert") or given.get("ignored_layers")
            return BlockFp8(rows, columns, tuple(map(str, spared)) if isinstance(spared, list) else ())
        case {"quant_method": "fp8"}:
            method = f"fp8 with weight_block_size = {given.get('weight_block_size')}"
        case {"quant_method": method}:
            pass
        case _:
            method = "no quant_method"
    raise ModelError(
        f"{name} is quantized (its {KEY} names {method}), and only block FP8 and MXFP4 are read. "
        "Use the model's bfloat16 weights. To save memory with those, set model.quantize."
    )


def unquantized(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config of the same model with its weights widened."""
    return {key: unquantized(each) if isinstance(each, dict) else each for key, each in config.items() if key != KEY}
