"""Rotary position embeddings.  T tokens, H heads, S rotated size, P = S / 2 pairs."""

import math

import torch
from torch import Tensor

from moezoo.spec import RotarySpec


def frequencies(spec: RotarySpec, device: torch.device) -> Tensor:
    index_P = torch.arange(spec.size // 2, dtype=torch.float32, device=device)
    base_P = 1.0 / spec.theta ** (2 * index_P / spec.size)
    if spec.turning is not None:
        base_P = base_P * (index_P < spec.turning)
    ramp = spec.ramp
    if ramp is None:
        return base_P / spec.factor
    if ramp.kind == "llama3":
        slowed_P = (ramp.fast - base_P * ramp.context / math.tau) / (ramp.fast - ramp.slow)
    else:
        first, last = (
            spec.size / 2 * math.log(ramp.context / (turns * math.tau), spec.theta) for turns in (ramp.fast, ramp.slow)
        )
        if ramp.whole_indices:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, spec.size - 1)
        slowed_P = (index_P - first) / (last - first or 0.001)
    return base_P.lerp(base_P / spec.factor, slowed_P.clamp(0, 1))


def tables(spec: RotarySpec, positions_T: Tensor) -> tuple[Tensor, Tensor]:
    """Returns cosine and sine, [T, 1, P] in float32. They are no buffers, so no cast of the model can spoil them."""
    angles_T1P = positions_T[:, None, None] * frequencies(spec, positions_T.device)
    return angles_T1P.cos() * spec.amplitude, angles_T1P.sin() * spec.amplitude


def rotate(x_THS: Tensor, cos_T1P: Tensor, sin_T1P: Tensor, *, adjacent: bool = False) -> Tensor:
    """Turns pairs (i, i + P), or adjacent ones, at the start of each head.

    The result is in halves either way, which no dot product notices.
    """
    size, rest = 2 * cos_T1P.shape[-1], []
    if size < x_THS.shape[-1]:
        x_THS, *rest = x_THS.split([size, x_THS.shape[-1] - size], dim=-1)
    first_THP, second_THP = (x_THS[..., 0::2], x_THS[..., 1::2]) if adjacent else x_THS.chunk(2, dim=-1)
    turned = (first_THP * cos_T1P - second_THP * sin_T1P, second_THP * cos_T1P + first_THP * sin_T1P)
    return torch.cat([half.to(x_THS.dtype) for half in turned] + rest, dim=-1)
