"""Slow, obvious forms of the operations, left to autograd. The fast ones are checked against these.

T tokens, D hidden size, K experts per token, H heads, S head size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.ops.experts.rows import Stack


def routed_experts(x_TD: Tensor, weights_TK: Tensor, experts_TK: Tensor, stack: Stack) -> Tensor:
    def whole(weight: Tensor, a: Tensor | None, b: Tensor | None) -> Tensor:
        return weight if a is None or b is None else weight + b @ a

    out_TD = torch.zeros_like(x_TD)
    for expert, (gate_up, down) in enumerate(zip(whole(*stack[:3]), whole(*stack[3:]), strict=True)):
        gate, up = F.linear(x_TD, gate_up).chunk(2, dim=-1)
        weight_T1 = (weights_TK * (experts_TK == expert)).sum(dim=-1, keepdim=True)
        out_TD = out_TD + weight_T1 * F.linear(F.silu(gate) * up, down)
    return out_TD


def attention(q_THS: Tensor, k: Tensor, v: Tensor, scale: float, positions_T: Tensor, window: int | None) -> Tensor:
    k, v = (x.repeat_interleave(q_THS.shape[1] // x.shape[1], dim=1) for x in (k, v))
    index_T = torch.arange(len(q_THS), device=q_THS.device)
    distance_TT = index_T[:, None] - index_T
    visible_TT = (distance_TT >= 0) & (distance_TT <= positions_T[:, None]) & (distance_TT < (window or len(q_THS)))
    scores_HTT = torch.einsum("qhs,khs->hqk", q_THS, k) * scale
    return torch.einsum("hqk,khs->qhs", scores_HTT.masked_fill(~visible_TT, -torch.inf).softmax(dim=-1), v)


def cross_entropy_sum(hidden_TD: Tensor, head: Tensor, targets_T: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden_TD, head), targets_T, reduction="sum")
