"""What is traced, and how often. The numbers that compiled code gives are checked in parity/test_training.py."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import moezoo
from moezoo.nn.block import compile_blocks
from moezoo.ops import attention, rotary
from tests import tiny


def gradients(model, ids):
    out = model(ids, labels=ids)
    return torch.autograd.grad(out.loss + out.aux_loss, [p for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize("strategy", ["fused", "bmm"])
def test_three_graphs_serve_every_layer_and_length(checkpoint, monkeypatch, strategy):
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    monkeypatch.setattr("moezoo.ops.paths.pick_experts", lambda *_: strategy)
    model = moezoo.from_pretrained(checkpoint(num_hidden_layers=4))
    moezoo.add_lora(model)
    tiny.randomize_lora(model).train()
    batches = [tiny.token_ids(*shape) for shape in ((2, 19), (1, 48), (5, 7))]
    expected = [gradients(model, ids) for ids in batches]
    compile_blocks(model.layers)
    tiny.assert_close([gradients(model, ids) for ids in batches], expected)
    assert counter.frame_count == 3


@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v2"])
def test_the_gpu_path_traces_a_block_whole(checkpoint, monkeypatch, family):
    """With grouped GEMMs and FlexAttention, forward and backward."""
    monkeypatch.setattr("moezoo.ops.gemm.cpu_has_native", lambda dtype: True)
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    model = moezoo.from_pretrained(checkpoint(family), dtype=torch.bfloat16)
    moezoo.add_lora(model, rank=6)
    block, positions = tiny.randomize_lora(model).layers[1], torch.arange(40) % 25
    x, tables = (
        torch.randn(40, 48, dtype=torch.bfloat16, requires_grad=True),
        rotary.tables(model.spec.rotary, positions),
    )
    traced = torch.compile(block, fullgraph=True, backend="aot_eager")(
        x, *tables, attention.flex(positions, None), "grouped"
    )[0]
    eager = block(x, *tables, attention.per_document([25, 15], None), "fused")[0]
    for actual, expected in ((traced, eager), [torch.autograd.grad(y.sum(), x)[0] for y in (traced, eager)]):
        assert (actual - expected).norm() < 0.1 * expected.norm()
