"""The product with a weight that is unpacked for each GEMM, and again in backward.  T tokens, I inputs, O outputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moezoo.ops.compiled import not_before
from moezoo.ops.gemm import gemm_dtype, matmul

Unpack = Callable[[Tensor, int, torch.dtype, Tensor | None], Tensor]  # (packed, inputs, dtype, after)


def linear(x_TI: Tensor, packed: Tensor, unpack: Unpack) -> Tensor:
    """Returns `x @ weight.T`. In backward, `unpack` gets the gradient as `after`, to pass to `read_after`."""
    return _Linear.apply(x_TI, packed, unpack)


def read_after(codes: Tensor, after: Tensor | None) -> Tensor:
    """Does the work of `not_before` for integers without copying them, as the sum fuses into whatever reads it."""
    if after is None or not torch.compiler.is_compiling():
        return codes
    return codes + not_before(codes.new_zeros(1), after)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_TI: Tensor, packed: Tensor, unpack: Unpack) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.unpack, ctx.inputs = unpack, x_TI.shape[-1]
        return matmul(x_TI, unpack(packed, ctx.inputs, gemm_dtype(x_TI.dtype, x_TI.device.type), None).T)

    @staticmethod
    def backward(ctx: Any, dy_TO: Tensor) -> tuple[Tensor, None, None]:
        dtype = gemm_dtype(dy_TO.dtype, dy_TO.device.type)
        return matmul(dy_TO, ctx.unpack(ctx.saved_tensors[0], ctx.inputs, dtype, dy_TO)), None, None
