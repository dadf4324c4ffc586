"""Causal attention in one document, for a CPU with native bfloat16.

Forward is SDPA. Its own backward pass works in tiles too small for bfloat16 GEMMs, so this one takes whole blocks of
queries.  L tokens, H query heads, G key-value heads, R = H / G, Q = R * queries in a block, U keys, S head size.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK = 128
_MULTIPLE = 32  # lengths are padded to this, as oneDNN generates a kernel for each shape


class BlockwiseBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sdpa: Callable[..., Tensor], q_LHS: Tensor, k_LGS: Tensor, v: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(q_LHS, k_LGS, v)
        ctx.scale = scale
        return sdpa(q_LHS, k_LGS, v, scale, None)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # under recomputation it can be read only once
        length, groups = saved[1].shape[:2]
        repeats = d_out.shape[1] // groups

        def by_group(x_LHS: Tensor) -> Tensor:
            """Reshapes to [G, L * R, S], so that the heads that share a key are rows of one matrix."""
            padded = F.pad(x_LHS, (0, 0, 0, 0, 0, -length % _MULTIPLE))
            return padded.unflatten(1, (groups, -1)).transpose(0, 1).flatten(1, 2).contiguous()

        def by_token(x: Tensor, heads: int) -> Tensor:
            return x.unflatten(1, (-1, heads))[:, :length].transpose(0, 1).flatten(1, 2).to(d_out.dtype)

        q, k, v, do = map(by_group, (*saved, d_out))
        wide_q, wide_k = q.float() * ctx.scale, k.float()  # scores in bfloat16 would not give forward's probabilities
        future = torch.full((_BLOCK, _BLOCK), -torch.inf, device=q.device).triu(1).repeat_interleave(repeats, dim=0)
        dq, dk, dv = torch.empty_like(q), torch.zeros_like(wide_k), torch.zeros_like(v, dtype=torch.float32)
        for start in range(0, k.shape[1], _BLOCK):
            stop = min(start + _BLOCK, k.shape[1])
            rows = slice(start * repeats, stop * repeats)
            scores_GQU = wide_q[:, rows] @ wide_k[:, :stop].mT
            scores_GQU[..., start:] += future[: (stop - start) * repeats, : stop - start]
            probs_GQU = scores_GQU.softmax(dim=-1)
            d_probs_GQU = (do[:, rows] @ v[:, :stop].mT).float()
            d_scores_GQU = torch.ops.aten._softmax_backward_data(d_probs_GQU, probs_GQU, -1, torch.float32).to(q.dtype)
            dv[:, :stop] += probs_GQU.to(q.dtype).mT @ do[:, rows]
            dk[:, :stop] += d_scores_GQU.mT @ q[:, rows]
            dq[:, rows] = d_scores_GQU @ k[:, :stop]
        return None, by_token(dq * ctx.scale, repeats), by_token(dk * ctx.scale, 1), by_token(dv, 1), None
