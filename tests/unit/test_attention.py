"""SDPA per document = FlexAttention = the slow reference."""

import pytest
import torch
from torch.nn.attention import flex_attention

import moezoo
from moezoo.ops import attention, reference
from moezoo.ops.cpu_attention import BlockwiseBackward
from tests import tiny

LENGTHS = [1, 290, 7, 130, 22]
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])


@pytest.fixture
def flex_on_cpu(monkeypatch):
    """Uncompiled, and with its check of the device removed, FlexAttention has a backward pass on a CPU too."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    monkeypatch.setattr(attention, "_compiled_flex", lambda *_: attention._flex)


def inputs(kv_heads=2, value_size=16):
    torch.manual_seed(0)
    shapes = [(4, 16), (kv_heads, 16), (kv_heads, value_size)]
    return [torch.randn(len(POSITIONS), *shape, requires_grad=True) for shape in shapes]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("path", ["sdpa", "flex"])
@pytest.mark.parametrize("window", [None, 5, 200])
@pytest.mark.parametrize("sizes", [(2, 16), (4, 10)], ids=["grouped-query", "latent"])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_outputs_and_gradients_match_the_reference(flex_on_cpu, path, window, sizes, has_sinks):
    qkv, sinks = inputs(*sizes), has_sinks * [torch.tensor([-1.0, 0.3, 2, 4], requires_grad=True)]
    attend = attention.flex(POSITIONS, window) if path == "flex" else attention.per_document(LENGTHS, window)
    out, expected = attend(*qkv, 0.3, *sinks), reference.attention(*qkv, 0.3, POSITIONS, window, *sinks)
    tiny.assert_close(out, expected)
    tiny.assert_close(*(torch.autograd.grad(each.sin().sum(), qkv + sinks) for each in (out, expected)))


@pytest.mark.parametrize("sizes", [(2, 16), (4, 10), (1, 24)], ids=str)
def test_the_blockwise_backward_matches_the_reference(sizes):
    qkv = inputs(*sizes)
    out = BlockwiseBackward.apply(attention.sdpa, *qkv, 0.3)
    expected = reference.attention(*qkv, 0.3, torch.arange(len(out)), None)
    tiny.assert_close(torch.autograd.grad(out.sin().sum(), qkv), torch.autograd.grad(expected.sin().sum(), qkv))


@pytest.mark.parametrize("window", [None, 100])
def test_bfloat16_gradients_hold_with_large_scores(monkeypatch, window):
    monkeypatch.setattr("moezoo.ops.gemm.cpu_has_native", lambda dtype: True)
    narrow = [(x + 3).bfloat16() for x in inputs()]  # scores near 70, which bfloat16 would hold to the nearest 0.5
    wide, grad = [x.float() for x in narrow], torch.randn(len(POSITIONS), 4, 16).bfloat16()
    actual = torch.autograd.grad(attention.per_document(LENGTHS, window)(*narrow, 0.5), narrow, grad)
    expected = torch.autograd.grad(reference.attention(*wide, 0.5, POSITIONS, window), wide, grad.float())
    assert all((a - e).norm() < 0.06 * e.norm() for a, e in zip(actual, expected, strict=True))


@pytest.mark.parametrize("window", [None, 5, 128, 129, 256])
@pytest.mark.parametrize("lengths", [LENGTHS, [512], [128, 384], [127, 1, 385, 127]], ids=str)
def test_block_mask_lists_the_blocks_that_torch_finds(lengths, window):
    """The uncompiled kernel ignores the lists of blocks, so they get a test of their own."""
    mask = attention.document_mask(torch.cat([torch.arange(length) for length in lengths]), window)
    expected = flex_attention.create_block_mask(mask.mask_mod, None, None, sum(lengths), sum(lengths), device="cpu")
    assert torch.equal(mask.to_dense(), expected.to_dense())
    assert torch.equal(mask.full_kv_num_blocks, expected.full_kv_num_blocks)
    assert torch.equal(mask.full_kv_indices, expected.full_kv_indices)


@pytest.mark.full
def test_compiled_flex_matches_the_reference():
    qkv = [tensor.detach() for tensor in inputs()]
    tiny.assert_close(attention.flex(POSITIONS, 200)(*qkv, 0.3), reference.attention(*qkv, 0.3, POSITIONS, 200))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v2"])
def test_a_model_gives_the_same_on_both_paths(flex_on_cpu, monkeypatch, checkpoint, family):
    model, ids = moezoo.from_pretrained(checkpoint(family)), tiny.token_ids(2, 90)
    options = {
        "labels": ids,
        "document_ids": (torch.arange(90) // 40).expand(2, -1),
        "attention_mask": torch.ones(2, 90).triu(0),
    }
    expected = torch.autograd.grad(model(ids, **options).loss, list(model.parameters()))
    monkeypatch.setattr("moezoo.nn.paths.pick_flex", lambda *_: True)
    tiny.assert_close(torch.autograd.grad(model(ids, **options).loss, list(model.parameters())), expected)


def test_flex_that_does_not_compile_gives_way_to_sdpa(monkeypatch, capsys):
    def fails(*_):
        raise torch._dynamo.exc.FailOnRecompileLimitHit("too many")

    monkeypatch.setattr(attention, "_compiled_flex", lambda *_: fails)
    monkeypatch.setattr(attention, "_failed_kinds", set())
    attend, qkv = attention.flex(POSITIONS, 5, attention.per_document(LENGTHS, 5)), inputs()
    tiny.assert_close([attend(*qkv, 0.3), attend(*qkv, 0.3)], 2 * [reference.attention(*qkv, 0.3, POSITIONS, 5)])
    assert capsys.readouterr().err.count("so SDPA is used") == 1
