"""Slow, obvious forms of the experts and of attention, left to autograd. The fast ones are checked against them.

T tokens, D hidden size, K experts per token, I inputs, O outputs, H heads, S head size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.experts.rows import Projection, Stack
from moezoo.kernels.activations import activate


def routed_experts(x_TD: Tensor, weights_TK: Tensor, experts_TK: Tensor, stack: Stack) -> Tensor:
    out_TD = torch.zeros_like(x_TD)
    for expert in range(len(stack.down.weight_EOI)):
        act, _ = activate(stack.activation, _project(x_TD, stack.gate_up, expert))
        weight_T1 = (weights_TK * (experts_TK == expert)).sum(dim=-1, keepdim=True)
        out_TD = out_TD + weight_T1 * _project(act, stack.down, expert)
    return out_TD


def _project(x_TI: Tensor, projection: Projection, expert: int) -> Tensor:
    weight_OI, a, b, bias_O1 = (None if x is None else x[expert] for x in projection)
    assert weight_OI is not None
    if a is not None and b is not None:
        weight_OI = weight_OI + b @ a
    return F.linear(x_TI, weight_OI, None if bias_O1 is None else bias_O1[:, 0])


def attention(
    q_THS: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    positions_T: Tensor,
    window: int | None,
    sinks_H: Tensor | None = None,
) -> Tensor:
    k, v = (x.repeat_interleave(q_THS.shape[1] // x.shape[1], dim=1) for x in (k, v))
    index_T = torch.arange(len(q_THS), device=q_THS.device)
    deeper_TT = positions_T[:, None] - positions_T
    # A token is below another until the row comes back to that one's depth.
    has_left_TT = ((index_T[:, None] > index_T) & (deeper_TT <= 0)).cumsum(dim=0) > 0
    visible_TT = (index_T[:, None] >= index_T) & ~has_left_TT & (deeper_TT < (window or len(q_THS)))
    scores_HTT = torch.einsum("qhs,khs->hqk", q_THS, k) * scale
    scores_HTT = scores_HTT.masked_fill(~visible_TT, -torch.inf)
    if sinks_H is not None:
        scores_HTT = torch.cat([scores_HTT, sinks_H[:, None, None].expand(-1, len(q_THS), 1)], dim=-1)
    return torch.einsum("hqk,khs->qhs", scores_HTT.softmax(dim=-1)[..., : len(v)], v)
