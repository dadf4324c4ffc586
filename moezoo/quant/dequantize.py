"""The product with a weight that is unpacked for each GEMM, and again in backward.  T tokens, I inputs, O outputs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor

from moezoo.console import warn
from moezoo.kernels.compile import Compiler, cause_of, not_before
from moezoo.kernels.gemm import gemm_dtype, matmul

Unpack = Callable[[Tensor, int, torch.dtype, Tensor | None], Tensor]  # (packed, inputs, dtype, after)
_IS_COMPILED = ContextVar("is_compiled", default=False)


def linear(x_TI: Tensor, packed: Tensor, unpack: Unpack) -> Tensor:
    """Returns `x @ weight.T`. In backward, `unpack` gets the gradient as `after`, to pass to `read_after`."""
    if not torch.compiler.is_compiling() and is_compiled():
        return matmul(x_TI, in_one_kernel(unpack, packed, None, x_TI.shape[-1], x_TI.dtype).T)
    return _Linear.apply(x_TI, packed, unpack)


@contextmanager
def compiled(is_on: bool) -> Iterator[None]:
    """Has a GPU's decoding step unpack each weight in one kernel, where eager code would write it several times."""
    before = _IS_COMPILED.set(is_on)
    try:
        yield
    finally:
        _IS_COMPILED.reset(before)


def is_compiled() -> bool:
    return _IS_COMPILED.get()


def in_one_kernel(unpack: Unpack, packed: Tensor, chosen_N: Tensor | None, inputs: int, dtype: torch.dtype) -> Tensor:
    """Unpacks the chosen experts of a stack, or all of it."""
    return _kernel(unpack, packed.shape[1:], inputs, chosen_N is None, dtype)(unpack, packed, chosen_N, inputs, dtype)


def _unpack_chosen(unpack: Unpack, packed: Tensor, chosen_N: Tensor | None, inputs: int, dtype: torch.dtype) -> Tensor:
    return unpack(packed if chosen_N is None else packed[chosen_N], inputs, dtype, None)


def _on_failure(error: Exception) -> None:
    warn(f"torch.compile failed ({cause_of(error)}), so decoding goes on eagerly.", any_rank=True)


_COMPILER = Compiler(_on_failure)


@cache
def _kernel(*kind: object) -> Callable[..., Tensor]:
    """Gives each format and width its own cache of graphs, in which only the number of rows or experts varies."""
    return _COMPILER.for_any_length(_unpack_chosen)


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
