"""Computes on the CPU what only a GPU has kernels for: Triton's, and a few of torch's own.

B rows, H query heads, T queries, U keys, S head size; R rows, I inputs, O outputs, E experts.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from torch._decomp import get_decompositions
from torch.utils._pytree import tree_leaves
from triton.language.extra import libdevice
from triton.runtime import interpreter

aten = torch.ops.aten


def _chances(
    q: Tensor, k: Tensor, bias: Tensor | None, diagonal: int | None, scale: float | None
) -> tuple[Tensor, float]:
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores_BHTU = q.float() @ _for_each_head(k, q).mT * scale + (0 if bias is None else bias)
    if diagonal is not None:
        scores_BHTU.masked_fill_(torch.ones(scores_BHTU.shape[-2:], dtype=torch.bool).triu(diagonal + 1), -torch.inf)
    return scores_BHTU.softmax(dim=-1).nan_to_num(), scale


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def _attend(q: Tensor, k: Tensor, v: Tensor, *how: Any) -> Tensor:
    return _chances(q, k, *how)[0] @ _for_each_head(v, q)


def _attend_backward(dy: Tensor, q: Tensor, k: Tensor, v: Tensor, *how: Any) -> list[Tensor]:
    (chances_BHTU, scale), dy = _chances(q, k, *how), dy.float()
    weighted_BHTU = dy @ _for_each_head(v, q).mT * chances_BHTU
    d_scores_BHTU = (weighted_BHTU - chances_BHTU * weighted_BHTU.sum(dim=-1, keepdim=True)) * scale
    shared = (x.unflatten(1, (k.shape[1], -1)).sum(dim=2) for x in (d_scores_BHTU.mT @ q.float(), chances_BHTU.mT @ dy))
    return [d_scores_BHTU @ _for_each_head(k, q), *shared]


# The flash kernel aligns a causal mask with the last key, and the memory-efficient one with the first.
def _flash(
    q: Tensor, k: Tensor, v: Tensor, _: float = 0, causal: bool = False, *, scale: float | None = None
) -> Tensor:
    return _attend(q, k, v, None, k.shape[2] - q.shape[2] if causal else None, scale)


def _flash_backward(dy: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, scale: float | None = None) -> Any:
    return _attend_backward(dy, q, k, v, None, k.shape[2] - q.shape[2] if rest[7] else None, scale)


def _efficient(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *rest: Any, scale: float | None = None) -> Tensor:
    if k.shape[1] > 1 and not (k.stride(1) and v.stride(1)):
        raise RuntimeError("With a head stride of 0, this kernel can misread its mask (pytorch#191937).")
    return _attend(q, k, v, bias, 0 if any(rest[2:]) else None, scale)


def _efficient_backward(dy: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, scale: float | None = None) -> Any:
    return _attend_backward(dy, q, k, v, rest[0], 0 if any(rest[7:]) else None, scale)


def _scaled_mm(
    left_RI: Tensor, right_IO: Tensor, scale_R: Tensor, scale_O: Tensor, *_: Any, out: Tensor | None = None
) -> Tensor:
    product_RO = left_RI.float() @ right_IO.float() * scale_R.view(-1, 1) * scale_O.view(1, -1)
    return product_RO if out is None else out.copy_(product_RO)


def _scaled_grouped_mm(
    left_RI: Tensor, right_EIO: Tensor, scale_R: Tensor, scale_EO: Tensor, ends_E: Tensor, *_: Any
) -> Tensor:
    product_RO = torch.full((len(left_RI), right_EIO.shape[-1]), torch.nan)  # rows past the last end are not written
    for expert, (start, stop) in enumerate(pairwise([0, *ends_E.tolist()])):
        product_RO[start:stop] = _scaled_mm(
            left_RI[start:stop], right_EIO[expert], scale_R[start:stop], scale_EO[expert]
        )
    return product_RO


def _wide_mm(left: Tensor, right: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    return torch.matmul(left.to(dtype), right.to(dtype), out=out)


def _first_result(operator: Any, *args: Any) -> Tensor:
    return operator(*args)[0]


CUDA_ONLY: dict[Any, Callable[..., Any]] = {
    **get_decompositions([aten._fused_rms_norm, aten._fused_rms_norm_backward]),
    **dict.fromkeys([aten.mm.dtype, aten.mm.dtype_out, aten.bmm.dtype, aten.bmm.dtype_out], _wide_mm),
    **dict.fromkeys([aten._scaled_mm.default, aten._scaled_mm.out], _scaled_mm),
    aten._scaled_grouped_mm.default: _scaled_grouped_mm,
    aten._scaled_dot_product_flash_attention.default: _flash,
    aten._scaled_dot_product_flash_attention_backward.default: _flash_backward,
    aten._scaled_dot_product_efficient_attention.default: _efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: _efficient_backward,
    aten._softmax.default: lambda x, dim, widens: x.softmax(dim, torch.float32 if widens else None),
    aten._log_softmax.default: lambda x, dim, widens: x.log_softmax(dim, torch.float32 if widens else None),
    aten.log_sigmoid_backward.default: lambda dy, x, _: dy * (-x).sigmoid(),  # only the CPU has a buffer for it
    # Their other results serve backward, and differ by device.
    aten._embedding_bag.default: partial(_first_result, aten._embedding_bag),
    aten._embedding_bag_forward_only.default: partial(_first_result, aten._embedding_bag_forward_only),
}


def _enlarge_blocks(executor: Any, constants: dict[str, Any]) -> None:
    """Inductor may tune XBLOCK freely, and the interpreter takes as long for a block of one row as for many."""
    if "znumel" in executor.arg_names:  # a batched GEMM, whose grid does not start with x
        return
    if "xnumel" in executor.arg_names and "XBLOCK" in constants and not hasattr(executor, "block"):
        most = 4096 if {"ynumel", "r0_numel"}.isdisjoint(executor.arg_names) else 128
        times = max(1, min(most // constants["XBLOCK"], 1 << (executor.grid[0] - 1).bit_length()))
        executor.block, executor.grid = constants["XBLOCK"] * times, (-(-executor.grid[0] // times), *executor.grid[1:])
    if hasattr(executor, "block"):  # a CUDA graph launches it again
        constants["XBLOCK"] = executor.block


def _reduce_in_pairs(reduction: Any, inputs: Any) -> list[Any]:
    """Combines whole blocks, where the interpreter would take an element at a time. Each side is a power of two."""
    axis, dtypes = reduction.axis or 0, [x.dtype for x in inputs]
    arrays = [x.handle.data.flatten() if reduction.axis is None else x.handle.data for x in inputs]
    while (size := arrays[0].shape[axis]) > 1:
        halves = (x.take(range(first, size, 2), axis) for first in (0, 1) for x in arrays)
        combined = reduction.combine_fn.fn(*map(reduction.to_tensor, halves, 2 * dtypes))
        arrays = [x.handle.data for x in tree_leaves(combined)]
    if not reduction.keep_dims:
        arrays = [x.squeeze(axis) for x in arrays]
    return list(map(reduction.to_tensor, arrays, dtypes))


def interpret_triton(launch: Callable[[Any, Callable[..., Any], Any, dict[str, Any]], None]) -> None:
    """Has `launch` start each kernel, and completes Triton's interpreter.

    That lacks libdevice, takes bfloat16 for integers in arithmetic, and truncates where a GPU rounds.
    """
    builder, run = interpreter.InterpreterBuilder, interpreter.GridExecutor.__call__
    dot, cast = builder.create_dot, builder.cast_impl
    floats = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn}

    def widened(x: Any) -> Any:
        if x.dtype.scalar not in floats:
            return x
        return interpreter.TensorHandle(torch.tensor(x.data).view(floats[x.dtype.scalar]).float().numpy(), tl.float32)

    def rounding_cast(self: Any, x: Any, dtype: Any, *_: Any) -> Any:
        if dtype.scalar not in floats:
            return cast(self, widened(x), dtype)
        narrow = torch.tensor(widened(x).data).to(floats[dtype.scalar])
        return interpreter.TensorHandle(
            narrow.view(torch.uint16 if narrow.itemsize == 2 else torch.uint8).numpy(), dtype.scalar
        )

    def elementwise(function: Callable[..., Any], *inputs: Any) -> Any:
        arrays = (torch.tensor(x.handle.data) if isinstance(x, tl.tensor) else x for x in inputs)
        values, like = (
            function(*arrays).numpy(),
            next(x for x in inputs if (isinstance(x, tl.tensor) and x.shape) or x is inputs[-1]),
        )
        scalar = tl.int1 if values.dtype == np.bool_ else like.dtype
        return tl.tensor(
            interpreter.TensorHandle(values, scalar),
            tl.block_type(scalar, list(values.shape)) if like.shape else scalar,
        )

    def quietly(executor: Any, *args: Any, **kwargs: Any) -> None:
        patch_language.cache_clear()
        _enlarge_blocks(executor, kwargs)
        with np.errstate(all="ignore"):  # masked lanes overflow and divide by zero
            run(executor, *args, **kwargs)

    for name in ["exp", "exp2", "expm1", "log", "log1p", "log2", "rsqrt", "sqrt", "sin", "cos", "tanh", "erf", "pow"]:
        setattr(libdevice, name, partial(elementwise, getattr(torch, name)))
    for name, same in {"nearbyint": "round", "isnan": "isnan", "isinf": "isinf"}.items():
        setattr(libdevice, name, partial(elementwise, getattr(torch, same)))
    # For speed: it would patch the language again in each nested call, and repeat each integer sum in 64 bits.
    interpreter._patch_lang = patch_language = cache(interpreter._patch_lang)
    interpreter.interpreter_builder.options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    interpreter.ReduceOps.generic_reduce = _reduce_in_pairs
    builder.create_dot = lambda self, a, b, *others: dot(self, widened(a), widened(b), *others)
    builder.cast_impl = builder.create_fp_to_fp = rounding_cast
    interpreter.GridExecutor.__call__ = lambda self, *args, **kwargs: launch(self, partial(quietly, self), args, kwargs)
