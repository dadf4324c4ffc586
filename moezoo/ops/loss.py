"""The head and its cross-entropy, a chunk of tokens at a time.  N labels, C of them in a chunk, D hidden, V vocab."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from moezoo.ops.gemm import gemm_dtype, linear

CPU_CHUNK_LOGITS = 2**25
GPU_CHUNK_LOGITS = 2**28
CPU_CACHED_LOGITS = 2**20  # a softmax makes several passes, so it takes no more than stay in cache


def cross_entropy_sum(hidden_ND: Tensor, head_VD: Tensor, targets_N: Tensor) -> Tensor:
    """The summed cross-entropy of `hidden @ head.T`, in float32."""
    if not torch.is_grad_enabled():
        hidden_ND, head_VD = hidden_ND.detach(), head_VD.detach()
    return _CrossEntropySum.apply(hidden_ND, head_VD, targets_N)


def cross_entropies(hidden_ND: Tensor, head_VD: Tensor, targets_N: Tensor) -> Tensor:
    """Each label's own. Its weight in the loss is not known yet, so backward computes each chunk's logits again."""

    def of_chunk(hidden_CD: Tensor, targets_C: Tensor) -> Tensor:
        return F.cross_entropy(linear(hidden_CD, head_VD).float(), targets_C, reduction="none")

    size = _chunk(hidden_ND, head_VD)
    chunks = zip(hidden_ND.split(size), targets_N.split(size), strict=True)
    return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])


def _chunk(hidden_ND: Tensor, head_VD: Tensor) -> int:
    return max(1, (CPU_CHUNK_LOGITS if hidden_ND.is_cpu else GPU_CHUNK_LOGITS) // len(head_VD))


def _loss_and_gradient(logits_CV: Tensor, targets_C1: Tensor) -> Tensor:
    """Returns the summed loss, and overwrites the logits with its gradient."""
    log_probs_CV = logits_CV.log_softmax(dim=-1, dtype=torch.float32)
    chosen_C1 = log_probs_CV.gather(1, targets_C1)
    logits_CV.copy_(log_probs_CV.exp_().scatter_(1, targets_C1, chosen_C1.expm1()))
    return -chosen_C1.sum()


class _CrossEntropySum(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so that they are neither kept nor computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden_ND: Tensor, head_VD: Tensor, targets_N: Tensor) -> Tensor:
        ctx.head_dtype = head_VD.dtype
        d_hidden_ND = torch.empty_like(hidden_ND) if ctx.needs_input_grad[0] else None
        d_head_VD = torch.zeros_like(head_VD, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        dtype = gemm_dtype(hidden_ND.dtype, hidden_ND.device.type)
        head_VD = head_VD.to(dtype)
        chunk = _chunk(hidden_ND, head_VD)
        at_once = max(1, CPU_CACHED_LOGITS // len(head_VD)) if hidden_ND.is_cpu else chunk
        total = hidden_ND.new_zeros((), dtype=torch.float32)
        for start in range(0, len(targets_N), chunk):
            rows = slice(start, start + chunk)
            hidden_CD = hidden_ND[rows].to(dtype)
            logits_CV = hidden_CD @ head_VD.T
            for part, targets in zip(logits_CV.split(at_once), targets_N[rows, None].split(at_once), strict=True):
                total += _loss_and_gradient(part, targets)
            if d_hidden_ND is not None:
                d_hidden_ND[rows] = logits_CV @ head_VD
            if d_head_VD is not None and dtype == torch.float32:
                d_head_VD.addmm_(logits_CV.T, hidden_CD)
            elif d_head_VD is not None:
                d_head_VD += logits_CV.T @ hidden_CD
            del logits_CV, part  # before the next chunk's are made
        ctx.save_for_backward(d_hidden_ND, d_head_VD)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        d_hidden_ND, d_head_VD = ctx.saved_tensors
        return (
            None if d_hidden_ND is None else (d_hidden_ND.float() * grad).to(d_hidden_ND.dtype),
            None if d_head_VD is None else (d_head_VD * grad).to(ctx.head_dtype),
            None,
        )
