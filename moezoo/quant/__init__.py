"""The formats in which frozen weights are packed. A format is a `QuantFormat` and a line in `FORMATS`.

Modules and custom operators refer to a format by its name there. `recipe.Quantize` lists those that a user may ask for.
A checkpoint is read by a `Scheme`, which is in its format's file and has a line in `SCHEMES`.
"""

from functools import cache

import torch

from moezoo.console import say
from moezoo.kernels.gemm import card_of
from moezoo.quant import block_fp8, int4, mxfp4, nvfp4
from moezoo.quant.eight_bit import FP8, INT8, EightBit, gains
from moezoo.quant.format import Dense
from moezoo.quant.format import QuantFormat as QuantFormat
from moezoo.quant.nf4 import Nf4
from moezoo.quant.scheme import Scheme

DENSE = "none"
FORMATS: dict[str, QuantFormat] = {
    DENSE: Dense(),
    "nf4": Nf4(),
    "int8": EightBit(INT8, has_own_gemm=True),
    "int8-memory": EightBit(INT8, has_own_gemm=False),
    "fp8": EightBit(FP8, has_own_gemm=True),
    "fp8-memory": EightBit(FP8, has_own_gemm=False),
    **{each.name: each for each in (*block_fp8.FORMATS, mxfp4.Mxfp4(), *nvfp4.FORMATS, *int4.FORMATS)},
}
SCHEMES: dict[str, type[Scheme]] = {  # by a config's quant_method, or for compressed-tensors by its format
    "fp8": block_fp8.Fp8Blocks,
    "mxfp4-pack-quantized": mxfp4.CompressedMxfp4,
    "mxfp4": mxfp4.GptOssMxfp4,
    "nvfp4-pack-quantized": nvfp4.CompressedNvfp4,
    "modelopt": nvfp4.ModelOptNvfp4,
    "pack-quantized": int4.CompressedInt4,
    "gptq": int4.Gptq,
    "awq": int4.Awq,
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
