"""The divergence of a student's distribution from a teacher's, and its gradient, a chunk of tokens at a time.

N labels, C of them in a chunk, D the student's hidden size and H the teacher's, V vocab.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moezoo.kernels.gemm import matmul
from moezoo.kernels.loss import CPU_CACHED_LOGITS, GPU_SOFTMAX_LOGITS, capped, sum_by_chunks

# To each of the cross-entropy's chunks or pieces. Even compiled, the divergence keeps up to two copies in float32.
_PIECES = 4


class Divergence(NamedTuple):
    """The generalised Jensen-Shannon divergence of Agarwal et al. 2024, with a KL divergence at each end."""

    beta: float  # 0 is KL(teacher || student), and 1 is KL(student || teacher)
    temperature: float
    vocab: int  # the logits that count. Either head may have more rows
    student_cap: float | None = None
    teacher_cap: float | None = None


# (the student's logits, the teacher's, the divergence) -> each row's divergence, and whether the top tokens agree.
# It overwrites the student's logits with their gradient.
Compare = Callable[[Tensor, Tensor, Divergence], tuple[Tensor, Tensor]]


def fused_compare(student_CV: Tensor, teacher_CV: Tensor, divergence: Divergence) -> tuple[Tensor, Tensor]:
    """Runs the `Compare` on all the rows at once, which is for the compiler."""
    beta, temperature, _, cap, teacher_cap = divergence
    agrees_C = student_CV.max(dim=-1).indices == teacher_CV.max(dim=-1).indices
    bounded_CV = capped(student_CV.float(), cap)
    log_s_CV, log_t_CV = (
        (x if temperature == 1 else x / temperature).log_softmax(dim=-1)
        for x in (bounded_CV, capped(teacher_CV.float(), teacher_cap))
    )
    s_CV = log_s_CV.exp()
    if beta == 0:
        t_CV = log_t_CV.exp()
        losses_C, grads_CV = (t_CV * (log_t_CV - log_s_CV)).sum(dim=-1), s_CV - t_CV
    elif beta == 1:
        losses_C, grads_CV = _reverse_kl(s_CV, log_s_CV - log_t_CV)
    else:
        t_CV = log_t_CV.exp()
        log_mix_CV = (beta * t_CV + (1 - beta) * s_CV).clamp(min=torch.finfo(torch.float32).tiny).log()
        # The mixture depends on the student too, but the two terms' gradients through it add up to nothing.
        losses_C, grads_CV = _reverse_kl(s_CV, log_s_CV - log_mix_CV)
        losses_C = (1 - beta) * losses_C + beta * (t_CV * (log_t_CV - log_mix_CV)).sum(dim=-1)
        grads_CV = (1 - beta) * grads_CV
    if cap is not None:
        grads_CV = grads_CV * (1 - (bounded_CV / cap).square())
    student_CV.copy_(grads_CV if temperature == 1 else grads_CV / temperature)
    return losses_C, agrees_C


def _reverse_kl(s_CV: Tensor, log_ratios_CV: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the student's KL divergence from a fixed distribution, and its gradient for the logits."""
    losses_C = (s_CV * log_ratios_CV).sum(dim=-1)
    return losses_C, s_CV * (log_ratios_CV - losses_C[:, None])


def compare_in_pieces(student_CV: Tensor, teacher_CV: Tensor, divergence: Divergence) -> tuple[Tensor, Tensor]:
    rows = max(1, (CPU_CACHED_LOGITS if student_CV.is_cpu else GPU_SOFTMAX_LOGITS) // (_PIECES * divergence.vocab))
    return _by_rows(fused_compare, rows, student_CV, teacher_CV, divergence)


def _by_rows(
    compare: Compare, rows: int, student_CV: Tensor, teacher_CV: Tensor, divergence: Divergence
) -> tuple[Tensor, Tensor]:
    pieces = zip(student_CV.split(rows), teacher_CV.split(rows), strict=True)
    # Detached, or a compiled function would guard on the tensors that these are views of.
    results = [compare(student.detach(), teacher.detach(), divergence) for student, teacher in pieces]
    losses, agreements = map(torch.cat, zip(*results, strict=True))
    return losses, agreements


def divergence_sum(
    hidden_ND: Tensor,
    head_VD: Tensor,
    teacher_NH: Tensor,
    teacher_head_VH: Tensor,
    divergence: Divergence,
    compare: Compare = compare_in_pieces,
    *,
    weights_N: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the summed divergence of the two models' logits, and the count of rows with the same top token."""
    agrees_N, vocab = hidden_ND.new_empty(len(hidden_ND), dtype=torch.float32), divergence.vocab

    def of_chunk(logits_CV: Tensor, rows: slice) -> Tensor:
        teacher_CV = matmul(teacher_NH[rows].to(teacher_head_VH.dtype), teacher_head_VH.T)
        logits_CV[:, vocab:] = 0
        size = -(-len(logits_CV) // _PIECES)
        losses_C, agrees_N[rows] = _by_rows(compare, size, logits_CV[:, :vocab], teacher_CV[:, :vocab], divergence)
        return losses_C

    summed = sum_by_chunks(of_chunk, hidden_ND, head_VD, weights_N)
    return summed, (agrees_N if weights_N is None else agrees_N * weights_N).sum()
