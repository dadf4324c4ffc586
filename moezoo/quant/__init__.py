"""The formats in which frozen weights are packed. A format is a `QuantFormat` and a line in `FORMATS`.

Modules and custom operators refer to a format by its name there. `recipe.Quantize` lists those that a user may ask for.
"""

from functools import cache

import torch

from moezoo.console import say
from moezoo.kernels.gemm import card_of
from moezoo.quant import block_fp8
from moezoo.quant.eight_bit import FP8, INT8, EightBit, gains
from moezoo.quant.format import Dense
from moezoo.quant.format import QuantFormat as QuantFormat
from moezoo.quant.mxfp4 import Mxfp4
from moezoo.quant.nf4 import Nf4

DENSE = "none"
FORMATS: dict[str, QuantFormat] = {
    DENSE: Dense(),
    "nf4": Nf4(),
    "mxfp4": Mxfp4(),
    "int8": EightBit(INT8, has_own_gemm=True),
    "int8-memory": EightBit(INT8, has_own_gemm=False),
    "fp8": EightBit(FP8, has_own_gemm=True),
    "fp8-memory": EightBit(FP8, has_own_gemm=False),
    **block_fp8.FORMATS,
}


def storage_for(quantize: str, device: torch.device, is_stack: bool) -> str:
    """Returns the format in which a value of `model.quantize` packs a projection or a stack on a device."""
    storage = FORMATS[name := quantize.removesuffix("-all")]
    if isinstance(storage, EightBit) and not gains(storage.dtype, device, is_stack):
        if (card := card_of(device)) and card.has_fp8 and not card.has_int8 and storage.dtype == INT8:
            _suggest_fp8()
        return f"{name}-memory"
    return name


def packs_mixers(quantize: str) -> bool:
    """Tells whether a value of `model.quantize` packs an MoE's mixers: few of its weights, and most of nf4's error."""
    return quantize != "nf4"


@cache
def _suggest_fp8() -> None:
    say("This GPU has no fast int8 GEMMs, so int8 only saves memory. It multiplies model.quantize=fp8 in 8 bits.")
