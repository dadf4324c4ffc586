"""The chunked divergence and its gradients = those of whole logits."""

import pytest
import torch
from trl.experimental.gkd import GKDTrainer

from moezoo.kernels import divergence, loss
from moezoo.kernels.divergence import Divergence, divergence_sum
from tests import tiny


@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize(
    ("temperature", "caps", "rows"), [(1, (None, None), (31, 31)), (2, (3, 5), (40, 31)), (0.05, (None, 4), (31, 35))]
)
def test_chunks_give_trls_loss_and_gradients(monkeypatch, beta, temperature, caps, rows):
    monkeypatch.setattr(loss, "CPU_CHUNK_LOGITS", 7 * 40)
    monkeypatch.setattr(divergence, "CPU_CACHED_LOGITS", 12 * 31)
    torch.manual_seed(0)
    student = torch.randn(23, 6, requires_grad=True), torch.randn(rows[0], 6, requires_grad=True)
    teacher_NH, teacher_VH, weights_N = torch.randn(23, 9), torch.randn(rows[1], 9), torch.randint(1, 4, (23,))
    teacher_NH[:, :6], teacher_VH[:31, :6] = student[0].detach(), student[1].detach()[:31]  # so that some agree
    settings = Divergence(beta, temperature, 31, *caps)
    found, agreeing = divergence_sum(*student, teacher_NH, teacher_VH, settings, weights_N=weights_N)

    logits = [
        loss.capped((hidden @ head.T)[:, :31], cap).repeat_interleave(weights_N, dim=0)
        for (hidden, head), cap in zip((student, (teacher_NH, teacher_VH)), caps, strict=True)
    ]
    expected = GKDTrainer.generalized_jsd_loss(*logits, beta=beta, temperature=temperature, reduction="sum")
    tiny.assert_close(found, expected)
    tiny.assert_close(*(torch.autograd.grad(each / len(logits[0]), student) for each in (found, expected)))
    assert 0 < agreeing == (logits[0].argmax(dim=1) == logits[1].argmax(dim=1)).sum() < len(logits[0])
