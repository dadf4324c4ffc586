"""Each kind of MLP and MoE = its formula, compiled = eager, and tuned experts = the same experts in the stack."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F

from moezoo.experts import rows
from moezoo.nn.batch import Batch, Context
from moezoo.nn.decoder import Block
from moezoo.nn.experts import TunedExperts
from moezoo.nn.linear import Lora
from moezoo.nn.roles import slots
from moezoo.nn.transforms import compile_blocks, set_recompute
from moezoo.spec import LayerSpec, MlpSpec, ModelSpec, MoeSpec, NormedMoeSpec, RouterSpec, SublayerSpec
from tests import tiny

ROUTER = RouterSpec(5, 2, normalize=True)
MOES = {
    "biases": MoeSpec(RouterSpec(5, 2, logit_bias=True), 12, activation="clamped_swiglu", bias=True),
    "no gate": MoeSpec(ROUTER, 12, MlpSpec(20, activation="relu2"), activation="relu2"),
    "normed": NormedMoeSpec(ROUTER, 12, MlpSpec(20, activation="geglu", joined=True), activation="geglu"),
}
every_moe = pytest.mark.parametrize("spec", MOES.values(), ids=MOES)


def block_of(*bodies):
    layer = LayerSpec(tuple(SublayerSpec("mlp" + "_" * n, body, None) for n, body in enumerate(bodies)))
    block = Block(ModelSpec(9, 24, (layer,), None, 1e-6, False, 0.02), layer)
    torch.manual_seed(0)
    for parameter in block.parameters():
        parameter.data.normal_(std=0.3)
    assert {slot.name for slot in slots(block)} == set(block.state_dict())
    return block


def inputs():
    return torch.randn(30, 24, generator=torch.Generator().manual_seed(1))


def branch(block):
    x = inputs().requires_grad_()
    context = Context(Batch.pack(torch.zeros(0), None, [], len(x)), x.device, x.dtype)
    out = block(x, block.prepare(context))[0] - x
    out.square().sum().backward()
    return out


def test_the_normed_moe_follows_its_formula():
    block, x = block_of(MOES["normed"]), inputs()
    moe, router = block.mlp, block.mlp.router

    def mlp(x, gate_up, down):
        gate, up = (x @ gate_up.mT).chunk(2, dim=-1)
        return (F.gelu(gate, approximate="tanh") * up) @ down.mT

    logits, chosen = F.linear(F.rms_norm(x, (24,), eps=1e-6) * router.scale / 24**0.5, router.weight).topk(2)
    weights = torch.zeros(30, 5).scatter(1, chosen, logits.softmax(dim=-1)) * router.per_expert_scale
    routed = (mlp(moe.experts_norm(x), moe.experts.gate_up, moe.experts.down) * weights.T[..., None]).sum(dim=0)
    shared = mlp(moe.shared_norm(x), moe.shared.gate_up_proj.weight, moe.shared.down_proj.weight)
    tiny.assert_close(branch(block), moe.experts_norm_after(routed) + moe.shared_norm_after(shared))


def test_lora_on_experts_with_no_gate_matches_merged_weights():
    adapted, merged = block_of(MOES["no gate"]), block_of(MOES["no gate"])
    adapted.mlp.experts.up_proj = lora = Lora(torch.randn(5, 3, 24) / 4, torch.randn(5, 12, 3) / 4, 0.5)
    merged.mlp.experts.up.data += 0.5 * lora.b.data @ lora.a.data
    tiny.assert_close(branch(adapted), branch(merged))


@every_moe
def test_tuned_experts_match_those_in_the_stack(spec):
    whole, patched, ids = block_of(spec), block_of(spec).requires_grad_(False), [1, 4]
    patched.mlp.tuned = tuned = TunedExperts(patched.mlp.experts.stacks, ids)
    for name, stack in patched.mlp.experts.stacks.items():
        getattr(tuned, name).values.data.copy_(stack[ids].flatten(0, 1))
        stack[ids] = 0
    tiny.assert_close(branch(patched), branch(whole))
    for name, stack in whole.mlp.experts.stacks.items():
        tiny.assert_close(getattr(tuned, name).values.grad, stack.grad[ids].flatten(0, 1))


@pytest.mark.parametrize("recompute", ["selective", "full"])
@pytest.mark.parametrize(("kind", "hooked", "runs"), [("biases", False, 1), ("biases", True, 2), ("normed", False, 2)])
def test_recomputation_repeats_the_down_projection_only_if_it_is_needed(monkeypatch, recompute, kind, hooked, runs):
    kept, recomputed = block_of(MOES[kind]), block_of(MOES[kind])
    set_recompute([recomputed], recompute)
    for block in (kept, recomputed) * hooked:
        block.mlp.register_forward_hook(lambda module, inputs, output: (output[0].tanh(), output[1]))
    branch(kept)
    output, calls = rows.output, []
    monkeypatch.setattr(rows, "output", lambda *inputs: calls.append(1) or output(*inputs))
    branch(recomputed)
    assert len(calls) == runs * len(recomputed.mlp.experts.down)
    tiny.assert_close(*([each.grad for each in block.parameters()] for block in (recomputed, kept)))


@pytest.mark.parametrize("recompute", ["selective", "full"])
@pytest.mark.parametrize("second", [MOES["no gate"], MlpSpec(20)], ids=["moe", "mlp"])
def test_recomputation_keeps_the_output_of_an_moe_that_another_sublayer_reads(recompute, second):
    kept, recomputed = (block_of(MOES["biases"], second) for _ in range(2))
    set_recompute([recomputed], recompute)
    tiny.assert_close(branch(recomputed), branch(kept))
    tiny.assert_close(*([each.grad for each in block.parameters()] for block in (recomputed, kept)))


@every_moe
def test_compiled_matches_eager(monkeypatch, spec):
    tiny.compile_with(monkeypatch, "aot_eager")
    eager = block_of(spec)
    compile_blocks([compiled := deepcopy(eager)])
    tiny.assert_close(branch(compiled), branch(eager))
    tiny.assert_close(*([each.grad for each in block.parameters()] for block in (compiled, eager)))
