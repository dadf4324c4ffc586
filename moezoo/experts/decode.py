"""Routed experts for the few tokens of decoding, whose time goes into reading the weights. It has no backward pass.

The shapes are those of `rows`, with T tokens, K experts per token, N experts that are read, and S slots.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.experts import rows as maths
from moezoo.experts.bmm import SHORT_SIDE
from moezoo.experts.rows import Projection, Rows, Stack
from moezoo.kernels.activations import inputs_of
from moezoo.kernels.gemm import FEW_ROWS_STEP, few_rows, matmul
from moezoo.quant import DENSE
from moezoo.quant.format import IS_DEQUANTIZE_COMPILED, dequantize_compiled

MAX_ON_CPU, MAX_ON_GPU = 64, 256  # tokens
_CALL_IN_EXPERTS = 4  # one more call costs about as much as this many more experts in a small `bmm`


def suits(x_TD: Tensor, stack: Stack, backend: str) -> bool:
    """Tells whether to take this path in place of a backend.

    On a CPU, `fused` already dequantizes only the chosen experts. On a GPU, `grouped` already reads only those, unless
    they must be dequantized, and the other backends wait for the host.
    """
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    if x_TD.is_cpu:
        return 0 < len(x_TD) <= MAX_ON_CPU and backend == "fused" and not stack.format.is_packed
    return 0 < len(x_TD) <= MAX_ON_GPU and not (backend == "grouped" and stack.format.has_grouped_gemm(x_TD.device))


def routed_experts(x_TD: Tensor, weights_TK: Tensor, experts_TK: Tensor, stack: Stack) -> Tensor:
    return (one_at_a_time if x_TD.is_cpu else with_static_shapes)(x_TD, weights_TK.to(x_TD.dtype), experts_TK, stack)


def one_at_a_time(x_TD: Tensor, weights_TK: Tensor, experts_TK: Tensor, stack: Stack) -> Tensor:
    experts_R, order_R = experts_TK.flatten().sort()
    rows = Rows(order_R // experts_TK.shape[1], weights_TK.flatten()[order_R, None], None, None)
    y_RD = maths.forward(_Chosen(experts_R), x_TD, rows, stack)[0]
    return F.embedding_bag(order_R.argsort().view(experts_TK.shape), y_RD, mode="sum")


def with_static_shapes(x_TD: Tensor, weights_TK: Tensor, experts_TK: Tensor, stack: Stack) -> Tensor:
    """Gathers an expert for each choice. With more choices than experts, it gives every expert all tokens instead."""
    (tokens, top_k), experts = experts_TK.shape, len(stack.down.weight_EOI)
    if tokens * top_k < experts:
        experts_R, weights_NT = experts_TK.T.flatten(), weights_TK.T
    else:
        experts_R, weights_NT = None, weights_TK.new_zeros(tokens, experts).scatter_(1, experts_TK, weights_TK).T
    stack = _chosen(stack, experts_R, x_TD)
    token_R = torch.arange(tokens, device=x_TD.device).repeat(len(weights_NT))
    y_RD = maths.forward(_Batched(), x_TD, Rows(token_R, weights_NT.reshape(-1, 1), None, None), stack)[0]
    return y_RD.unflatten(0, (-1, tokens)).sum(dim=0)


def _chosen(stack: Stack, experts_N: Tensor | None, x_TD: Tensor) -> Stack:
    """Gathers some experts, or keeps all. Where dequantizing is compiled, the same kernel does the gathering."""
    dequantizes = stack.format.is_packed and IS_DEQUANTIZE_COMPILED.get()

    def gather(x: Tensor | None) -> Any:
        return x if x is None or experts_N is None else x[experts_N]

    def projection(of: Projection, inputs: int) -> Projection:
        if not dequantizes:
            return Projection(*map(gather, of))
        weight = dequantize_compiled(stack.format, of.weight_EOI, experts_N, inputs, x_TD.dtype)
        return Projection(weight, *map(gather, of[1:]))

    width = stack.gate_up.weight_EOI.shape[1] // inputs_of(stack.activation)
    gate_up, down = projection(stack.gate_up, x_TD.shape[1]), projection(stack.down, width)
    return Stack(gate_up, down, stack.activation, DENSE if dequantizes else stack.storage)


class _Chosen:
    """Multiplies sorted rows, one expert at a time. LoRA's factors take one `bmm` for all the experts."""

    counts_E = None

    def __init__(self, experts_R: Tensor) -> None:
        experts_N, counts_N = experts_R.unique_consecutive(return_counts=True)
        starts_N, self._capacity = counts_N.cumsum(dim=0) - counts_N, int(counts_N.max())
        self._groups = torch.stack([experts_N, starts_N, counts_N], dim=1).tolist()
        self._slot_R = experts_R * self._capacity + torch.arange(len(experts_R)) - starts_N.repeat_interleave(counts_N)

    def matmul(self, x_RI: Tensor, weight_EIO: Tensor, onto_RO: Tensor | None = None) -> Tensor:
        is_small = min(weight_EIO.shape[1:]) <= SHORT_SIDE and len(self._groups) * _CALL_IN_EXPERTS >= len(weight_EIO)
        y_RO = (self._at_capacity if is_small else self._in_turn)(x_RI, weight_EIO)
        return y_RO if onto_RO is None else onto_RO.add_(y_RO)

    def _in_turn(self, x_RI: Tensor, weight_EIO: Tensor) -> Tensor:
        x_RI, weight_EOI = F.pad(x_RI, (0, 0, 0, FEW_ROWS_STEP)).contiguous(), weight_EIO.mT
        return torch.cat([few_rows(x_RI[start:], count, weight_EOI[expert]) for expert, start, count in self._groups])

    def _at_capacity(self, x_RI: Tensor, weight_EIO: Tensor) -> Tensor:
        x_SI = x_RI.new_zeros(len(weight_EIO) * self._capacity, x_RI.shape[1]).index_copy_(0, self._slot_R, x_RI)
        return _Batched().matmul(x_SI, weight_EIO).index_select(0, self._slot_R)


class _Batched:
    """Multiplies the same number of rows for each expert, in one launch."""

    counts_E = None

    def matmul(self, x_RI: Tensor, weight_NIO: Tensor, onto_RO: Tensor | None = None) -> Tensor:
        y_RO = matmul(x_RI.unflatten(0, (len(weight_NIO), -1)), weight_NIO).flatten(0, 1)
        return y_RO if onto_RO is None else onto_RO.add_(y_RO)
