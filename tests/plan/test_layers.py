"""The planner's costs of a layer are the measured ones, and a new kind of layer needs one line in a table."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import moezoo
from moezoo.experts import BACKENDS, fused, reference
from moezoo.experts.rows import Backend
from moezoo.inference.generate import Sampling, decode
from moezoo.nn.batch import Batch, Cache, Context, Sublayer
from moezoo.nn.decoder import SUBLAYERS, Decoder
from moezoo.nn.linear import Linear
from moezoo.nn.lora import tune_experts
from moezoo.nn.transforms import compile_blocks, set_recompute
from moezoo.plan.layers import Conditions, block_memory, mixing_flops, weight_flops
from moezoo.spec import LayerSpec, SublayerSpec
from tests import tiny

LENGTHS = [37, 27]
TOKENS = sum(LENGTHS)
# Wide enough that a token's few indices and row statistics are lost in its activations, as at true size.
WIDE = {"hidden_size": 256, "intermediate_size": 448, "moe_intermediate_size": 96, "num_hidden_layers": 2}
CASES = pytest.mark.parametrize(
    ("family", "method"), [("qwen2_moe", "full"), ("qwen2_moe", "lora"), ("deepseek_v2", "lora"), ("qwen3_moe", "full")]
)


def build(folder, method):
    model = moezoo.from_config(folder, dtype=torch.float32).train()
    if method == "lora":
        moezoo.add_lora(model, rank=4)
    return model


def run_block(block, hidden_size, lengths=LENGTHS):
    context = Context(Batch.pack(torch.zeros(sum(lengths)), None, lengths), torch.device("cpu"), torch.float32)
    return block(torch.randn(sum(lengths), hidden_size, requires_grad=True), block.prepare(context))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_parameter_and_buffer_has_a_role(checkpoint, family):
    model = build(checkpoint(family), "lora")
    tune_experts(model, dict.fromkeys(model.moes, (1,)))
    assert model.slots().keys() == model.state_dict().keys()


@CASES
def test_declared_flops_of_weights_are_the_counted_ones(checkpoint, monkeypatch, family, method):
    """The counter cannot see into a custom operator, or count a product that is added in place."""
    model = build(checkpoint(family), method)
    monkeypatch.setitem(BACKENDS, "fused", Backend(fused._forward, fused._backward, reads_counts=True))
    monkeypatch.setattr(torch.Tensor, "addmm_", lambda onto, left, right: onto + left @ right)
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention", lambda q, k, v, *_, **__: q + k.sum() + v.sum()
    )
    for block in model.blocks:
        run_block(block, 48)  # which checks the backend, uncounted
        with FlopCounterMode(display=False) as counter:
            run_block(block, 48)[0].sum().backward()
        assert TOKENS * sum(weight_flops(each) for each in block.sublayers.values()) == counter.get_total_flops()


@pytest.mark.parametrize("family", ["llama", "deepseek_v2"])
@pytest.mark.parametrize("window", [None, 30])
def test_declared_flops_of_attention_are_those_of_its_visible_pairs(checkpoint, family, window):
    attention = build(checkpoint(family), "full").layers[0].self_attn
    attention.spec = replace(attention.spec, window=window)
    positions = torch.cat([torch.arange(length) for length in LENGTHS])
    q, k, v = (torch.randn(TOKENS, *shape, requires_grad=True) for shape in attention.spec.shapes)
    with FlopCounterMode(display=False) as counter:
        reference.attention(q, k, v, 1.0, positions, window).sum().backward()
    visible = int((positions + 1).clamp(max=window or TOKENS).sum())
    assert mixing_flops(attention, np.array(LENGTHS)) == counter.get_total_flops() * visible // TOKENS**2


@CASES
@pytest.mark.parametrize("compiled", [False, True])
def test_declared_saved_bytes_are_the_measured_ones(checkpoint, monkeypatch, family, method, compiled):
    """Compiled, it has the partitioner that Inductor uses to choose what is saved."""
    model = build(checkpoint(family, **WIDE), method)
    if compiled:
        tiny.compile_with(monkeypatch, "aot_eager_decomp_partition")
        compile_blocks(model.blocks)
    for block in model.blocks:
        run_block(block, 256)  # which checks the backend, unmeasured
        measured = (saved_bytes(block, 2 * LENGTHS) - saved_bytes(block, LENGTHS)) / TOKENS
        declared = block_memory(block, 256, Conditions(4, False, compiled), "none")
        assert declared.saved + declared.held == pytest.approx(measured, rel=0.05)


def saved_bytes(block, lengths):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        run_block(block, 256, lengths)
    return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in saved}.values())


@dataclass(frozen=True)
class RunningSumSpec:
    width: int


class RunningSum(Sublayer):
    """A mixer that no family has: each token sees the sum of those before it in its document."""

    GROUP = "attention"

    def __init__(self, model, spec):
        super().__init__()
        self.in_proj, self.out_proj = Linear(model.hidden_size, spec.width), Linear(spec.width, model.hidden_size)

    def new_cache(self, room):
        return Cache((torch.zeros(room.rows, self.out_proj.inputs),))

    def forward(self, x, context):
        sums = [part.cumsum(dim=0) for part in self.in_proj(x).split(context.batch.spans)]
        if decoding := context.decoding:
            (totals,) = decoding.caches[self].by_row
            for row, each in zip(decoding.rows or range(len(x)), sums, strict=True):
                totals[row] = each.add_(totals[row])[-1]
        return self.out_proj(torch.cat(sums))


def test_a_new_mixer_is_a_line_in_a_table(checkpoint, monkeypatch):
    monkeypatch.setitem(SUBLAYERS, RunningSumSpec, RunningSum)
    spec = moezoo.from_config(checkpoint(), device="meta").spec
    alone = LayerSpec((SublayerSpec("mixer", RunningSumSpec(10), "norm", norm_after="post_norm"),))
    model, ids = Decoder(replace(spec, layers=(alone, spec.layers[1]))), tiny.token_ids(1, 12)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.2)
    moezoo.add_lora(model, targets="attention")
    assert model.layers[0].mixer.in_proj.lora is not None

    def gradients(recompute):
        set_recompute(model.blocks, recompute)
        return torch.autograd.grad(model(ids, labels=ids).loss, [p for p in model.parameters() if p.requires_grad])

    tiny.assert_close(gradients("full"), gradients("none"))
    decoding = decode(model, [ids[0].tolist()], Sampling(), max_new_tokens=5, stops=())
    new = torch.tensor([[token.id for token in decoding]])
    assert torch.equal(new, model(torch.cat([ids, new], dim=1)).logits.argmax(dim=-1)[:, 11:-1])
