"""How a frozen matrix is held and multiplied. A format is a module with the functions of `QuantFormat`."""

from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from moezoo.console import say
from moezoo.kernels.gemm import card_of
from moezoo.quant import block_fp8, dense, mxfp4, nf4
from moezoo.quant.eight_bit import FP8, INT8, EightBit, gains


class QuantFormat(Protocol):
    """A held tensor has the rows of its matrix, or stack of matrices, so it is sliced and sharded the same way."""

    SUMMARY: str  # in a run's summary, and in messages

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, /) -> Tensor:
        """Returns the meta tensor that holds a weight of this shape and dtype."""

    def store(self, place: Tensor, weight: Tensor, /) -> None:
        """Writes a weight, or some of its rows, to the same rows of the held tensor."""

    def widen(self, held: Tensor, inputs: int, dtype: torch.dtype, after: Tensor | None, /) -> Tensor:
        """Returns the weight, with this many columns and in this dtype."""

    def unpack(self, held: Tensor, x_TI: Tensor, /, after: Tensor | None = None) -> Tensor:
        """Returns the weight, ready to multiply these inputs. A backward pass gives its gradient as `after`."""

    def linear(self, x_TI: Tensor, held: Tensor, /) -> Tensor:
        """Returns `x @ weight.T`, and keeps no unpacked copy for backward."""


DENSE = "none"
_CODES = {"int8": INT8, "fp8": FP8}
MULTIPLIED = {name: EightBit(name, dtype, multiplies=True) for name, dtype in _CODES.items()}
MEMORY_ONLY = {f"{name}-memory": EightBit(name, dtype, multiplies=False) for name, dtype in _CODES.items()}
FORMATS: dict[str, QuantFormat] = {DENSE: dense, "nf4": nf4}  # `MetaModel.formats` chooses among them
FORMATS |= {"mxfp4": mxfp4, **block_fp8.FORMATS, **MULTIPLIED, **MEMORY_ONLY}


def storage_for(quantize: str, device: torch.device, is_stack: bool) -> str:
    """Returns the format in which a value of `model.quantize` packs a projection or a stack on a device."""
    if quantize in _CODES and not gains(_CODES[quantize], device, is_stack):
        if (card := card_of(device)) and card.has_fp8 and not card.has_int8 and quantize == "int8":
            _suggest_fp8()
        return f"{quantize}-memory"
    return quantize.removesuffix("-all")


@cache
def _suggest_fp8() -> None:
    say("This GPU has no fast int8 GEMMs, so int8 only saves memory. It multiplies model.quantize=fp8 in 8 bits.")
