"""The head and its cross-entropy, a chunk of tokens at a time.  N labels, C of them in a chunk, D hidden, V vocab."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from moezoo.ops.gemm import gemm_dtype, linear

CPU_CHUNK_LOGITS = 2**25
GPU_CHUNK_LOGITS = 2**28
# An eager softmax takes a chunk in pieces. It makes several passes in float32, which on a CPU should stay in cache.
CPU_CACHED_LOGITS = 2**20
GPU_SOFTMAX_LOGITS = 2**25

# (logits, targets, vocabulary size, cap) -> each row's loss. It overwrites the logits with their gradient.
Softmax = Callable[[Tensor, Tensor, int, float | None], Tensor]


def capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else cap * (logits / cap).tanh()


def cross_entropy_sum(
    hidden_ND: Tensor,
    head_VD: Tensor,
    targets_N: Tensor,
    softmax: Softmax | None = None,
    *,
    cap: float | None = None,
    weights_N: Tensor | None = None,
) -> Tensor:
    """Returns the summed cross-entropy of `hidden @ head.T`, in float32. The weights get no gradient."""
    if not torch.is_grad_enabled():
        hidden_ND, head_VD = hidden_ND.detach(), head_VD.detach()
    return _CrossEntropySum.apply(hidden_ND, head_VD, targets_N, softmax or softmax_in_pieces, cap, weights_N)


def cross_entropies(hidden_ND: Tensor, head_VD: Tensor, targets_N: Tensor, *, cap: float | None = None) -> Tensor:
    """Returns each label's cross-entropy. Their gradients are not known yet, so backward recomputes the logits."""
    vocab, head_VD = len(head_VD), _aligned(head_VD)

    def of_chunk(hidden_CD: Tensor, targets_C: Tensor) -> Tensor:
        return F.cross_entropy(capped(linear(hidden_CD, head_VD)[:, :vocab].float(), cap), targets_C, reduction="none")

    size = _chunk(hidden_ND, head_VD)
    chunks = zip(hidden_ND.split(size), targets_N.split(size), strict=True)
    return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])


def head_padding(vocab: int, is_gpu: bool) -> int:
    """Returns the rows to add to a head. cuBLAS is slow unless a row of logits is a multiple of 16 bytes."""
    return -vocab % 64 if is_gpu and vocab % 8 else 0


def _aligned(head_VD: Tensor) -> Tensor:
    return F.pad(head_VD, (0, 0, 0, rows)) if (rows := head_padding(len(head_VD), head_VD.is_cuda)) else head_VD


def _chunk(hidden_ND: Tensor, head_VD: Tensor) -> int:
    rows = max(1, (CPU_CHUNK_LOGITS if hidden_ND.is_cpu else GPU_CHUNK_LOGITS) // len(head_VD))
    return rows if hidden_ND.is_cpu or rows < 128 else rows // 128 * 128  # whole tiles of the GEMM


def softmax_in_pieces(logits_CV: Tensor, targets_C1: Tensor, vocab: int, cap: float | None) -> Tensor:
    """Runs the `Softmax` eagerly. It skips the logits of padding, which are zero, as their gradient must be."""
    rows = max(1, (CPU_CACHED_LOGITS if logits_CV.is_cpu else GPU_SOFTMAX_LOGITS) // vocab)
    chosen = []
    for logits, targets in zip(logits_CV[:, :vocab].split(rows), targets_C1.split(rows), strict=True):
        bounded = logits if cap is None else logits.float().div_(cap).tanh_().mul_(cap)
        log_probs = bounded.log_softmax(dim=-1, dtype=torch.float32)
        chosen.append(log_probs.gather(1, targets))
        grads = log_probs.exp_().scatter_(1, targets, chosen[-1].expm1())
        logits.copy_(grads if cap is None else grads.addcmul_(grads, bounded.square_(), value=-(cap**-2)))
        del bounded, log_probs, grads  # before the next piece's are made
    return -torch.cat(chosen).flatten()


def fused_softmax(logits_CV: Tensor, targets_C1: Tensor, vocab: int, cap: float | None) -> Tensor:
    """Runs the `Softmax` with no gather or scatter, so that it compiles to one kernel with no float32 copy."""
    column_V = torch.arange(logits_CV.shape[1], device=logits_CV.device)
    bounded_CV = capped(logits_CV.float(), cap)
    log_probs_CV = bounded_CV.masked_fill(column_V >= vocab, -torch.inf).log_softmax(dim=-1)
    is_target_CV = column_V == targets_C1
    chosen_C = torch.where(is_target_CV, log_probs_CV, 0).sum(dim=-1)
    grads_CV = log_probs_CV.exp() - is_target_CV.float()
    logits_CV.copy_(grads_CV if cap is None else grads_CV * (1 - (bounded_CV / cap).square()))
    return -chosen_C


class _CrossEntropySum(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so that they are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden_ND: Tensor,
        head_VD: Tensor,
        targets_N: Tensor,
        softmax: Softmax,
        cap: float | None,
        weights_N: Tensor | None,
    ) -> Tensor:
        ctx.head_dtype, vocab = head_VD.dtype, len(head_VD)
        dtype = gemm_dtype(hidden_ND.dtype, hidden_ND.device.type)
        head_VD = _aligned(head_VD.to(dtype))
        d_hidden_ND = torch.empty_like(hidden_ND) if ctx.needs_input_grad[0] else None
        d_head_VD = torch.zeros_like(head_VD, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        chunk = _chunk(hidden_ND, head_VD)
        losses_N = torch.empty_like(targets_N, dtype=torch.float32)
        for start in range(0, len(targets_N), chunk):
            rows = slice(start, start + chunk)
            hidden_CD = hidden_ND[rows].to(dtype)
            logits_CV = hidden_CD @ head_VD.T
            # Given a view of the targets, a compiled softmax would guard on the size of the whole.
            losses_N[rows] = softmax(logits_CV, targets_N[rows, None].clone(), vocab, cap)
            if d_hidden_ND is not None:
                d_hidden_ND[rows] = logits_CV @ head_VD
            if d_head_VD is not None and weights_N is not None:
                hidden_CD = (hidden_CD * weights_N[rows, None]).to(dtype)
            if d_head_VD is not None and dtype == torch.float32:
                d_head_VD.addmm_(logits_CV.T, hidden_CD)
            elif d_head_VD is not None:
                d_head_VD += logits_CV.T @ hidden_CD
            del logits_CV  # before the next chunk's are made
        ctx.save_for_backward(d_hidden_ND, None if d_head_VD is None else d_head_VD[:vocab], weights_N)
        return (losses_N if weights_N is None else losses_N * weights_N).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden_ND, d_head_VD, weights_N = ctx.saved_tensors
        if d_hidden_ND is not None:
            scale = grad if weights_N is None else grad * weights_N[:, None]
            d_hidden_ND = (d_hidden_ND.float() * scale).to(d_hidden_ND.dtype)
        if d_head_VD is not None:  # a GPU scales and narrows in one pass, with no second copy in float32
            d_head_VD = torch.mul(d_head_VD, grad, out=torch.empty_like(d_head_VD, dtype=ctx.head_dtype))
        return d_hidden_ND, d_head_VD, None, None, None, None
