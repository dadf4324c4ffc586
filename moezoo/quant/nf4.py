"""4-bit NormalFloat (Dettmers et al. 2023): a block of weights is its largest magnitude times some of 16 levels.

Each block of a packed row is 17 16-bit words: 16 of four codes each, and then its bfloat16 scale.

I inputs, O outputs, B blocks in a row, W words of codes in a block, V values in a block.
"""

from functools import cache

import torch
from torch import Tensor

from moezoo.quant.format import QuantFormat, decode_4_bits, in_blocks, read_after

BLOCK = 64
_WORDS = BLOCK // 4
_NEGATIVE = (-1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500)
LEVELS = (*_NEGATIVE, 0.0, 0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1.0)
_GRID = 2**12  # steps from 0 to 1. Looking up the level nearest to a step is several times faster than a search


class Nf4(QuantFormat):
    summary, word = "4-bit weights", torch.int16

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(*shape[:-1], -(-shape[-1] // BLOCK) * 2 * (_WORDS + 1), dtype=torch.uint8, device="meta")

    def quantize(self, weight_OI: Tensor) -> Tensor:
        values_OBV = in_blocks(weight_OI, BLOCK)
        scales_OB1 = values_OBV.abs().amax(dim=-1, keepdim=True).bfloat16()
        steps_OBV = (values_OBV / scales_OB1.float()).nan_to_num_().clamp_(-1, 1).mul_(_GRID).add_(_GRID + 0.5).int()
        codes = _nearest_codes(weight_OI.device).index_select(0, steps_OBV.flatten()).view(*scales_OB1.shape[:2], -1, 2)
        pairs = (codes[..., 0] + 16 * codes[..., 1]).to(torch.uint8)
        return torch.cat([pairs, scales_OB1.view(torch.uint8)], dim=-1).flatten(1)

    def dequantize(self, packed: Tensor, inputs: int, dtype: torch.dtype, after: Tensor | None = None) -> Tensor:
        words = read_after(packed.view(torch.int16), after).unflatten(-1, (-1, _WORDS + 1))
        codes_OBW, scales_OB1 = words[..., :_WORDS].int() & 0xFFFF, words[..., _WORDS:].view(torch.bfloat16)
        levels_OBV = decode_4_bits(codes_OBW, LEVELS, dtype).view(*scales_OB1.shape[:-1], BLOCK)
        return levels_OBV.mul_(scales_OB1.to(dtype)).flatten(-2)[..., :inputs]


@cache
def _nearest_codes(device: torch.device) -> Tensor:
    steps = torch.linspace(-1, 1, 2 * _GRID + 1, device=device)
    return (steps[:, None] - torch.tensor(LEVELS, device=device)).abs().argmin(dim=1).float()
