"""A weight held as it is. This is the only format that can be trained."""

import torch
from torch import Tensor

from moezoo.kernels.gemm import linear as linear

SUMMARY = "unquantized weights"


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


@torch.no_grad()
def store(place: Tensor, weight: Tensor) -> None:
    place.copy_(weight)


def widen(held: Tensor, inputs: int, dtype: torch.dtype, after: Tensor | None) -> Tensor:
    return held.to(dtype)


def unpack(held: Tensor, x_TI: Tensor, after: Tensor | None = None) -> Tensor:
    return held
