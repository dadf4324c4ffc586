"""The losses: the head's cross-entropy, a chunk of tokens at a time, and the balance of the experts.

N labels, C of them in a chunk, D hidden size, V vocab.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.kernels.gemm import avoids_mkl, gemm_dtype, matmul
from moezoo.spec import BalanceSpec

CPU_CHUNK_LOGITS = 2**25
GPU_CHUNK_LOGITS = 2**28
# An eager softmax takes a chunk in pieces. It makes several passes in float32, which on a CPU should stay in cache.
CPU_CACHED_LOGITS = 2**20
GPU_SOFTMAX_LOGITS = 2**25

# (logits, targets, vocabulary size, cap) -> each row's loss. It overwrites the logits with their gradient.
Softmax = Callable[[Tensor, Tensor, int, float | None], Tensor]
# (a chunk's logits, its rows among all) -> each row's loss. It too overwrites the logits with their gradient.
ChunkLosses = Callable[[Tensor, slice], Tensor]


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
    labels = _Labels(targets_N, softmax or softmax_in_pieces, len(head_VD), cap)
    return sum_by_chunks(labels, hidden_ND, head_VD, weights_N)


def sum_by_chunks(of_chunk: ChunkLosses, hidden_ND: Tensor, head_VD: Tensor, weights_N: Tensor | None) -> Tensor:
    """Sums any loss of each row of `hidden @ head.T`, and holds only a chunk of those logits at a time."""
    if not torch.is_grad_enabled():
        hidden_ND, head_VD = hidden_ND.detach(), head_VD.detach()
    return _CrossEntropySum.apply(hidden_ND, head_VD, of_chunk, weights_N)


def cross_entropies(
    hidden_ND: Tensor, head_VD: Tensor, targets_N: Tensor, softmax: Softmax | None = None, *, cap: float | None = None
) -> Tensor:
    """Returns each label's cross-entropy. Backward computes the logits again only if the head needs a gradient."""
    if not torch.is_grad_enabled():
        hidden_ND, head_VD = hidden_ND.detach(), head_VD.detach()
    labels = _Labels(targets_N, softmax or softmax_in_pieces, len(head_VD), cap)
    return _CrossEntropies.apply(hidden_ND, head_VD, labels)


def head_padding(vocab: int, is_gpu: bool) -> int:
    """Returns the rows to add to a head. cuBLAS is slow unless a row of logits is a multiple of 16 bytes."""
    return -vocab % 64 if is_gpu and vocab % 8 else 0


def ready_for_gemm(head_VD: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts a head for hidden states of this dtype, and pads it with rows of zeros where that is faster."""
    head_VD = head_VD.to(gemm_dtype(dtype, head_VD.device.type))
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


@dataclass(frozen=True)
class _Labels:
    targets_N: Tensor
    softmax: Softmax
    vocab: int
    cap: float | None

    def __call__(self, logits_CV: Tensor, rows: slice) -> Tensor:
        # Given a view of the targets, a compiled softmax would guard on the size of the whole.
        return self.softmax(logits_CV, self.targets_N[rows, None].clone(), self.vocab, self.cap)


def _losses_and_gradients(
    of_chunk: ChunkLosses, hidden_ND: Tensor, head_VD: Tensor, wanted: Sequence[bool], weights_N: Tensor | None = None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Takes each chunk's gradients while its logits exist. Only the head's is weighted, and in float32."""
    vocab, head_VD = len(head_VD), ready_for_gemm(head_VD, hidden_ND.dtype)
    d_hidden_ND = torch.empty_like(hidden_ND) if wanted[0] else None
    d_head_VD = torch.zeros_like(head_VD, dtype=torch.float32) if wanted[1] else None
    chunk, dtype = _chunk(hidden_ND, head_VD), head_VD.dtype
    losses_N = hidden_ND.new_empty(len(hidden_ND), dtype=torch.float32)
    for start in range(0, len(losses_N), chunk):
        rows = slice(start, start + chunk)
        hidden_CD = hidden_ND[rows].to(dtype)
        logits_CV = matmul(hidden_CD, head_VD.T)
        losses_N[rows] = of_chunk(logits_CV, rows)
        if d_hidden_ND is not None:
            d_hidden_ND[rows] = matmul(logits_CV, head_VD)
        if d_head_VD is not None and weights_N is not None:
            hidden_CD = (hidden_CD * weights_N[rows, None]).to(dtype)
        if d_head_VD is not None and dtype == torch.float32 and not avoids_mkl(logits_CV.T, hidden_CD):
            d_head_VD.addmm_(logits_CV.T, hidden_CD)
        elif d_head_VD is not None:
            d_head_VD += matmul(logits_CV.T, hidden_CD)
        del logits_CV  # before the next chunk's are made
    return losses_N, d_hidden_ND, None if d_head_VD is None else d_head_VD[:vocab]


def _scaled(gradient: Tensor | None, factor: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Scales and casts a gradient, which on a GPU takes one pass and no second copy in float32."""
    if gradient is None:
        return None
    return torch.mul(gradient, factor, out=torch.empty_like(gradient, dtype=dtype))


class _CrossEntropySum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden_ND: Tensor, head_VD: Tensor, of_chunk: ChunkLosses, weights_N: Tensor | None
    ) -> Tensor:
        losses_N, *gradients = _losses_and_gradients(of_chunk, hidden_ND, head_VD, ctx.needs_input_grad, weights_N)
        ctx.save_for_backward(*gradients, weights_N)
        ctx.dtypes = hidden_ND.dtype, head_VD.dtype
        return (losses_N if weights_N is None else losses_N * weights_N).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *gradients, weights_N = ctx.saved_tensors
        factors = grad.view(1, 1) if weights_N is None else grad * weights_N[:, None], grad
        return *map(_scaled, gradients, factors, ctx.dtypes), None, None


class _CrossEntropies(torch.autograd.Function):
    """Saves the hidden states' gradient, which backward only scales. The head's mixes labels, so it is recomputed."""

    @staticmethod
    def forward(ctx: Any, hidden_ND: Tensor, head_VD: Tensor, labels: _Labels) -> Tensor:
        losses_N, d_hidden_ND, _ = _losses_and_gradients(labels, hidden_ND, head_VD, (ctx.needs_input_grad[0], False))
        ctx.save_for_backward(d_hidden_ND, *(hidden_ND, head_VD) * ctx.needs_input_grad[1])
        ctx.labels, ctx.dtype = labels, hidden_ND.dtype
        return losses_N

    @staticmethod
    def backward(ctx: Any, grad_N: Tensor) -> tuple[Tensor | None, ...]:
        (d_hidden_ND, *inputs), d_head_VD = ctx.saved_tensors, None
        if inputs:
            hidden_ND, head_VD = inputs
            d_head_VD = _losses_and_gradients(ctx.labels, hidden_ND, head_VD, (False, True), grad_N)[2]
            d_head_VD = cast(Tensor, d_head_VD).to(head_VD.dtype)
        return _scaled(d_hidden_ND, grad_N[:, None], ctx.dtype), d_head_VD, None


# Balance losses.  L MoE layers, T real tokens, N documents, E experts, K experts per token.


Summed = Callable[[Tensor], Tensor]


class Balance(NamedTuple):
    """Sums over a batch, from which its share of a larger batch's balance loss follows."""

    counts_LE: Tensor  # times each expert was chosen
    scores_LE: Tensor  # summed probabilities
    by_document: Tensor  # the per-document loss, summed over layers and documents

    def loss(self, spec: BalanceSpec, load_LE: Tensor, tokens: int, documents: int) -> Tensor:
        """Returns this batch's share of a step's balance loss. `load` is how often a token chooses each expert."""
        if spec.scope == "document":
            return self.by_document / max(documents, 1)
        experts = load_LE.shape[-1]
        mean_LE = self.scores_LE / max(tokens, 1)
        if spec.scope == "model":
            return experts * (load_LE.mean(dim=0) * mean_LE.mean(dim=0)).sum()
        return experts * (load_LE / load_LE.sum(dim=-1, keepdim=True).clamp(min=1) * mean_LE).sum()


def measure_balance(
    spec: BalanceSpec,
    scores_LTE: Tensor,
    experts_LTK: Tensor,
    documents: int,
    first_T: Tensor,
    copies_T: Tensor | None = None,
    start: int = 0,
    summed: Summed | None = None,
) -> Balance:
    """Each token belongs to the document `first`, or if it is shared, to `copies` documents from that one on.

    The scores may be those of some tokens from `start` on. The two sums of scores are then their share. With `summed`,
    which adds the counts of the other tokens, the experts are only those tokens' too.
    """
    layers, scored, experts = scores_LTE.shape
    own = slice(start, start + scored)

    def counted(document_T: Tensor) -> Tensor:
        cells = (document_T[own if summed else slice(None), None] * experts + experts_LTK).flatten(1)
        counts = cells.new_zeros(layers, (documents + 1) * experts).scatter_add_(1, cells, torch.ones_like(cells))
        return (summed(counts) if summed else counts).view(layers, -1, experts)[:, :documents]

    counts_LNE = counted(first_T)
    if copies_T is not None:
        counts_LNE = (counts_LNE - counted(first_T + copies_T)).cumsum(dim=1)
        copies_T = copies_T[own]
    first_T, by_document = first_T[own], scores_LTE.new_zeros(())
    if spec.scope == "document":
        top_k = experts_LTK.shape[-1]
        lengths_LN1 = counts_LNE.sum(dim=-1, keepdim=True) / top_k
        factors_LNE = counts_LNE * (experts / top_k) / lengths_LN1**2
        if copies_T is None:
            factors_LTE = factors_LNE[:, first_T]
        else:
            before_LNE = F.pad(factors_LNE.cumsum(dim=1), (0, 0, 1, 0))
            factors_LTE = before_LNE[:, first_T + copies_T] - before_LNE[:, first_T]
        by_document = (scores_LTE * factors_LTE).sum()
    summed_LE = (scores_LTE if copies_T is None else scores_LTE * copies_T[:, None]).sum(dim=1)
    return Balance(counts_LNE.sum(dim=1), summed_LE, by_document)
