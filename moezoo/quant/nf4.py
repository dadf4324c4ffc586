"""4-bit NormalFloat (Dettmers et al. 2023): a block of weights is its largest magnitude times some of 16 levels.

A packed matrix is one uint8 tensor with the same rows, so it is sliced, stacked and sharded as the weight would be.
Each block of a row is 17 16-bit words: 16 of four codes each, and then its bfloat16 scale.

T tokens, I inputs, O outputs, B blocks in a row, W words of codes in a block, V values in a block.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.kernels.gemm import gemm_dtype
from moezoo.quant import dequantize

SUMMARY = "4-bit weights"
BLOCK = 64
_WORDS = BLOCK // 4
_NEGATIVE = (-1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500)
LEVELS = (*_NEGATIVE, 0.0, 0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1.0)
_GRID = 2**12  # steps from 0 to 1. Looking up the level nearest to a step is several times faster than a search
_PACKED_AT_ONCE = {"cpu": 2**18, "cuda": 2**24}


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(*shape[:-1], -(-shape[-1] // BLOCK) * 2 * (_WORDS + 1), dtype=torch.uint8, device="meta")


@torch.no_grad()
def store(place: Tensor, weight: Tensor) -> None:
    if weight.ndim > 2:
        for each in zip(place, weight, strict=True):
            store(*each)
    else:
        rows = max(1, _PACKED_AT_ONCE.get(place.device.type, 2**24) // weight.shape[1])
        for part, values in zip(place.split(rows), weight.split(rows), strict=True):
            part.copy_(_pack(values.to(place.device)))


def _pack(weight_OI: Tensor) -> Tensor:
    values_OBV = F.pad(weight_OI.float(), (0, -weight_OI.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    scales_OB1 = values_OBV.abs().amax(dim=-1, keepdim=True).bfloat16()
    steps_OBV = (values_OBV / scales_OB1.float()).nan_to_num_().clamp_(-1, 1).mul_(_GRID).add_(_GRID + 0.5).int()
    codes = _nearest_codes(weight_OI.device).index_select(0, steps_OBV.flatten()).view(*scales_OB1.shape[:2], -1, 2)
    pairs = (codes[..., 0] + 16 * codes[..., 1]).to(torch.uint8)
    return torch.cat([pairs, scales_OB1.view(torch.uint8)], dim=-1).flatten(1)


def unpack(packed: Tensor, x_TI: Tensor, after: Tensor | None = None) -> Tensor:
    return widen(packed, x_TI.shape[-1], gemm_dtype(x_TI.dtype, x_TI.device.type), after)


def widen(packed: Tensor, inputs: int, dtype: torch.dtype, after: Tensor | None) -> Tensor:
    words = dequantize.read_after(packed.view(torch.int16), after).unflatten(-1, (-1, _WORDS + 1))
    codes_OBW, scales_OB1 = words[..., :_WORDS].int() & 0xFFFF, words[..., _WORDS:].view(torch.bfloat16)
    if torch.compiler.is_compiling():
        levels = _levels_of(codes_OBW, dtype)
    else:
        levels = _levels_by_word(packed.device, dtype).index_select(0, codes_OBW.flatten()).view(dtype)
    return levels.view(*scales_OB1.shape[:-1], BLOCK).mul_(scales_OB1.to(dtype)).flatten(-2)[..., :inputs]


def _levels_of(words: Tensor, dtype: torch.dtype) -> Tensor:
    shifts = torch.arange(0, 16, 4, device=words.device, dtype=torch.int32)
    return torch.tensor(LEVELS, device=words.device, dtype=dtype)[(words[..., None] >> shifts) & 15]


@cache
def _levels_by_word(device: torch.device, dtype: torch.dtype) -> Tensor:
    """A word's four levels are viewed as one wide number, so that a single lookup moves them all."""
    levels = _levels_of(torch.arange(2**16, device=device, dtype=torch.int32), dtype)
    return levels.flatten().view(torch.complex128 if dtype.itemsize == 4 else torch.int64)


@cache
def _nearest_codes(device: torch.device) -> Tensor:
    steps = torch.linspace(-1, 1, 2 * _GRID + 1, device=device)
    return (steps[:, None] - torch.tensor(LEVELS, device=device)).abs().argmin(dim=1).float()


def linear(x_TI: Tensor, packed: Tensor) -> Tensor:
    return dequantize.linear(x_TI, packed, widen)
