"""Slow, obvious forms of the operations, left to autograd. The fast ones are checked against these.

T tokens, D hidden size, H heads, S head size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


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


def cross_entropy_sum(
    hidden_TD: Tensor, head: Tensor, targets_T: Tensor, *, cap: float | None = None, weights_T: Tensor | None = None
) -> Tensor:
    logits = F.linear(hidden_TD, head)
    losses_T = F.cross_entropy(logits if cap is None else cap * torch.tanh(logits / cap), targets_T, reduction="none")
    return losses_T.sum() if weights_T is None else losses_T @ weights_T


def recurrence(q_THS: Tensor, k: Tensor, v: Tensor, decay_TH: Tensor, beta_TH: Tensor, is_delta: bool) -> Tensor:
    """Runs the gated delta rule, or Mamba-2, over one document, token by token. The decay is a log."""
    q_THS, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q_THS, k))
    state, outputs = v.new_zeros(*v.shape[1:], k.shape[-1]), []
    for query, key, value, decay, beta in zip(*(x[..., None] for x in (q_THS, k, v, decay_TH, beta_TH)), strict=True):
        state = decay[..., None].exp() * state
        written = beta[..., None] * (value - state @ key if is_delta else value)
        state = state + written @ key.mT
        outputs.append(state @ query)
    return torch.stack(outputs)[..., 0]
