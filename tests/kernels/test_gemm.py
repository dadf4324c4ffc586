"""Float32 products that go to oneDNN give what torch's own do."""

import pytest
import torch

import moezoo
from moezoo.kernels import gemm
from tests import tiny

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def slow_mkl(monkeypatch):
    monkeypatch.setattr(gemm, "_has_slow_mkl", lambda: True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_layout_is_right_and_only_dense_weights_go_to_onednn(slow_mkl, dtype):
    left, weight = torch.randn(256, 96).T, torch.randn(256, 272).to(dtype)
    for right, avoids in (weight, True), (weight.T.contiguous().T, True), (weight[:, :256], False):
        assert gemm.avoids_mkl(left, right) == avoids
        torch.testing.assert_close(gemm.matmul(left, right), left @ right.float(), atol=1e-4, rtol=1e-4)


def test_a_product_that_autograd_tracks_keeps_its_gradient(slow_mkl):
    left, right = torch.ones(96, 256), torch.ones(256, 256, requires_grad=True)
    gemm.matmul(left, right).sum().backward()
    assert right.grad.eq(96).all()


def test_a_model_has_the_same_loss_and_gradients(checkpoint, monkeypatch):
    model, ids, found = moezoo.from_pretrained(checkpoint()), tiny.token_ids(4, 40), []
    for name in ("kernels.gemm.MIN_ONEDNN_COST", "kernels.gemm.MIN_VALUES"):
        monkeypatch.setattr(f"moezoo.{name}", 1)
    for is_slow in (False, True):
        monkeypatch.setattr(gemm, "_has_slow_mkl", lambda is_slow=is_slow: is_slow)
        with torch.profiler.profile() as trace:
            loss = model(ids, labels=ids).loss
            found.append((loss, torch.autograd.grad(loss, tiny.trained(model))))
        assert any(event.name == "mkldnn::_linear_pointwise" for event in trace.events()) == is_slow
    tiny.assert_close(*found)
