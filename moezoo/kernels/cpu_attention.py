"""Attention on a CPU, a block of queries at a time. It saves only its inputs, its output and each softmax's total.

T tokens, H query heads, G key-value heads, S head size, V value size, Q queries in a block, U its keys, R = Q * H / G.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, starmap
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.kernels.gemm import gemm_dtype
from moezoo.kernels.tree import QueryBlock

# The kernels behind SDPA, which hides the log of the softmax's total that the first gives and the second takes.
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
_softmax_backward = torch.ops.aten._softmax_backward_data
_MAX_KEYS = 4096  # at once in backward. Ever larger buffers would leave the heap in pieces, and miss the cache


class BlockwiseAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        blocks: Sequence[QueryBlock],
        documents: Sequence[int],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        sinks_H: Tensor | None,
    ) -> Tensor:
        """Takes the lengths of `documents` only if they need no mask. Forward is then faster without the blocks."""
        out_THV, log_totals_TH = q.new_empty(*q.shape[:2], v.shape[-1]), q.new_empty(q.shape[:2], dtype=torch.float32)
        dtype = gemm_dtype(q.dtype, "cpu")
        pieces = _whole(documents, q, k, v) if documents else ((b.rows, _gathered(b, q, k, v, dtype)) for b in blocks)
        for rows, (*inputs, mask_QU) in pieces:
            out, log_totals = _flash(*_for_flash(*inputs), is_causal=mask_QU is None, attn_mask=mask_QU, scale=scale)
            if sinks_H is not None:
                out = out * (log_totals - sinks_H[:, None]).sigmoid()[..., None]
                log_totals = log_totals.logaddexp(sinks_H[:, None].float())
            out_THV[rows], log_totals_TH[rows] = _from_flash(out, v), log_totals[0].T
        ctx.save_for_backward(q, k, v, sinks_H, out_THV, log_totals_TH)
        ctx.blocks, ctx.scale = blocks, scale
        return out_THV

    @staticmethod
    def backward(ctx: Any, d_out_THV: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks_H, out_THV, log_totals_TH = ctx.saved_tensors
        dq, dk, dv = torch.empty_like(q), *(x.new_zeros(x.shape, dtype=torch.float32) for x in (k, v))
        for whole in ctx.blocks:
            parts, log_totals_QH = whole.split(_MAX_KEYS), log_totals_TH[whole.rows]
            dtype = gemm_dtype(q.dtype, "cpu") if len(parts) == 1 else torch.float32
            d_out, out = (x[whole.rows].to(dtype) for x in (d_out_THV, out_THV))
            if len(parts) > 1 and q.dtype != dtype:
                out = sum(_share_of_output(_gathered(each, q, k, v, dtype), log_totals_QH, ctx.scale) for each in parts)
            dq_QHS = torch.zeros_like(q[whole.rows], dtype=torch.float32)
            for block in parts:
                *inputs, mask_QU = _gathered(block, q, k, v, dtype)
                if dtype == torch.bfloat16:
                    gradients = _gradients_by_gemms(d_out, inputs, log_totals_QH, mask_QU, ctx.scale, sinks_H)
                else:
                    gradients = _gradients_by_flash(d_out, [*inputs, out], log_totals_QH, mask_QU, ctx.scale)
                dq_QHS += gradients[0]
                for total, part in zip((dk, dv), gradients[1:], strict=True):
                    total.index_add_(0, block.keys_U, part.to(total.dtype, memory_format=torch.contiguous_format))
            dq[whole.rows] = dq_QHS
        d_sinks_H = None
        if sinks_H is not None and ctx.needs_input_grad[-1]:
            d_sinks_H = -((sinks_H - log_totals_TH).exp() * (d_out_THV.float() * out_THV).sum(dim=-1)).sum(dim=0)
        return None, None, dq, dk.to(k.dtype), dv.to(v.dtype), None, d_sinks_H


def _whole(documents: Sequence[int], *inputs: Tensor) -> Iterator[tuple[slice, list[Any]]]:
    for rows in starmap(slice, pairwise(accumulate(documents, initial=0))):
        yield rows, [*(x[rows].to(gemm_dtype(x.dtype, "cpu")) for x in inputs), None]


def _gathered(block: QueryBlock, q_THS: Tensor, k_TGS: Tensor, v_TGV: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Returns a block's queries, keys and values, and the mask to add to its scores."""
    keys, values = (x.index_select(0, block.keys_U) for x in (k_TGS, v_TGV))
    mask_QU = torch.where(block.visible(), 0, -torch.inf)
    return [x.to(dtype) for x in (q_THS[block.rows], keys, values, mask_QU)]


def _for_flash(*tensors: Tensor) -> list[Tensor]:
    """Puts the heads first, and gives them all one size."""
    size = max(x.shape[-1] for x in tensors)
    padded = (F.pad(x, (0, size - x.shape[-1])) if x.shape[-1] < size else x for x in tensors)
    return [x.contiguous().transpose(0, 1)[None] for x in padded]


def _from_flash(x: Tensor, like: Tensor) -> Tensor:
    return x[0].transpose(0, 1)[..., : like.shape[-1]]


def _share_of_output(gathered: Sequence[Tensor], log_totals_QH: Tensor, scale: float) -> Tensor:
    """Returns what some keys add to the output, whose rounding to 16 bits spoils the gradient of large scores."""
    *inputs, mask_QU = gathered
    out, log_totals = _flash(*_for_flash(*inputs), attn_mask=mask_QU, scale=scale)
    return _from_flash(out, inputs[2]) * (log_totals[0].T - log_totals_QH).clamp(max=0).exp()[..., None]


def _gradients_by_flash(
    d_out_QHV: Tensor, saved: Sequence[Tensor], log_totals_QH: Tensor, mask_QU: Tensor, scale: float
) -> list[Tensor]:
    tensors = *_for_flash(d_out_QHV, *saved), log_totals_QH.T[None]
    gradients = _flash_backward(*tensors, dropout_p=0.0, is_causal=False, attn_mask=mask_QU, scale=scale)
    return list(map(_from_flash, gradients, saved))


def _gradients_by_gemms(
    d_out_QHV: Tensor,
    inputs: Sequence[Tensor],
    log_totals_QH: Tensor,
    mask_QU: Tensor,
    scale: float,
    sinks_H: Tensor | None,
) -> list[Tensor]:
    """Does the same for bfloat16, for whose GEMMs the flash kernel's tiles are too small."""
    q_QHS, k_UGS, v_UGV = inputs
    groups, repeats = k_UGS.shape[1], q_QHS.shape[1] // k_UGS.shape[1]

    def by_group(x: Tensor) -> Tensor:
        """Makes the heads that share a key the rows of one matrix."""
        return x.unflatten(1, (groups, -1)).transpose(0, 1).flatten(1, 2).contiguous()

    q, k, v, d_out = map(by_group, (q_QHS, k_UGS, v_UGV, d_out_QHV))
    # A trained model's scores reach the thousands, so they and their softmax stay in float32.
    scores_GRU = mask_QU.float().repeat_interleave(repeats, dim=0).baddbmm(q.float(), k.float().mT, alpha=scale)
    probs_GRU = scores_GRU.softmax(dim=-1)
    if sinks_H is not None:
        probs_GRU *= by_group(-(sinks_H - log_totals_QH).expm1()[..., None])
    d_scores_GRU = _softmax_backward((d_out @ v.mT).float(), probs_GRU, -1, torch.float32).mul_(scale).to(q.dtype)
    dq_QHS = (d_scores_GRU @ k).unflatten(1, (-1, repeats)).transpose(0, 1).flatten(1, 2)
    return [dq_QHS, (d_scores_GRU.mT @ q).transpose(0, 1), (probs_GRU.to(q.dtype).mT @ d_out).transpose(0, 1)]
