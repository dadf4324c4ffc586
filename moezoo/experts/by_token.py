"""LoRA's gate/up A and down B, applied to the tokens as two dense GEMMs that cover all the experts.

On the sorted rows, each of these products reads or writes K copies of every token, for very few FLOPs. On the tokens,
they take E / K times the FLOPs and no copies.

T tokens, K experts per token, R rows, D hidden size, E experts, A LoRA's rank, C = T * E cells.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moezoo.experts.rows import Projection, Stack
from moezoo.kernels.gemm import linear

# The most multiply-adds to spend for each value that is not moved, by the dtype's size: about an A100's balance.
MAX_PRODUCTS = {2: 256, 4: 16}


def pays(experts: int, rank: int, top_k: int, itemsize: int) -> bool:
    return experts * rank <= top_k * MAX_PRODUCTS.get(itemsize, 0)


def room_beside(experts: int, up_rank: int, down_rank: int, top_k: int, itemsize: int) -> list[tuple[int, int]]:
    """Returns the spare rows and columns that each of the two stacks needs, for the factors that stay on the rows."""
    if pays(experts, up_rank, top_k, itemsize):
        return [(0, up_rank), (down_rank, 0)]
    return [(up_rank, up_rank), (down_rank, down_rank)]


def suits(stack: Stack, top_k: int) -> bool:
    a_EAD, b_EDA = stack.gate_up.a_EAI, stack.down.b_EOA
    if a_EAD is None or b_EDA is None:
        return False
    return pays(a_EAD.shape[0], a_EAD.shape[1], top_k, a_EAD.dtype.itemsize)


def around(
    run: Callable[[Stack, Tensor], tuple[Tensor, ...]],
    x_TD: Tensor,
    stack: Stack,
    experts_TK: Tensor,
    order_R: Tensor,
    row_TK: Tensor,
) -> Tensor:
    """Applies the two factors. `run` gets the stack without them, and maps the first's output to the last's input."""
    (up, a_EAD, up_b, up_bias), (down, down_a, b_EDA, down_bias) = stack.gate_up, stack.down
    assert a_EAD is not None and b_EDA is not None
    experts, rank = a_EAD.shape[:2]
    is_chosen_TEK = experts_TK[:, None] == torch.arange(experts, device=x_TD.device)[:, None]
    row_C = (is_chosen_TEK * (1 + row_TK[:, None].int())).sum(dim=-1, dtype=torch.int32).flatten() - 1
    cell_R = torch.where(order_R < 0, -1, order_R // row_TK.shape[1] * experts + experts_TK.flatten()[order_R])
    inner = Stack(Projection(up, None, up_b, up_bias), Projection(down, down_a, None, down_bias), *stack[2:])
    y_TD, lora_RA = run(inner, _Pick.apply(linear(x_TD, a_EAD.flatten(0, 1)).view(-1, rank), cell_R, row_C))
    lora_CA = _Pick.apply(lora_RA, row_C, cell_R)
    b_EDA = b_EDA.flatten().view_as(b_EDA)  # for a contiguous gradient, which autograd need not copy
    return linear(lora_CA.view(x_TD.shape[0], -1), b_EDA.transpose(0, 1).flatten(1)) + y_TD


class _Pick(torch.autograd.Function):
    """Picks rows, each at most once, and zeros for an index of -1. Backward picks by the inverse index."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return _pick(x, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _pick(grad, ctx.saved_tensors[0]), None, None


def _pick(x: Tensor, index: Tensor) -> Tensor:
    return torch.where(index[:, None] >= 0, x[index], 0)
