"""A 4-bit model = a plain one that holds the same rounded weights."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import moezoo
from moezoo.experts import routed_experts
from moezoo.experts.rows import Projection, Stack
from moezoo.nn.linear import Mlp
from moezoo.nn.moe import Moe
from moezoo.quant import FORMATS, nf4
from tests import tiny

IDS = tiny.token_ids()


def round_trip(weight, dtype=torch.float32):
    storage = FORMATS["nf4"]
    storage.quantize_into(packed := torch.empty_like(storage.empty(weight.shape, dtype), device="cpu"), weight)
    return storage.dequantize(packed, weight.shape[-1], dtype)


def is_mlp(model, slot):
    return any(slot.module in set(each.modules()) for each in model.modules() if isinstance(each, Mlp | Moe))


def rounded_twin(model, mixers=False):
    for weight in (slot.tensor for slot in model.quantizable() if mixers or not model.moes or is_mlp(model, slot)):
        weight.data = round_trip(weight).contiguous()
    return model


def gradients(model):
    moezoo.add_lora(model, rank=6)
    loss = tiny.randomize_lora(model)(IDS, labels=IDS).loss
    return loss, torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize("shape", [(3, 5), (7, 64), (2, 9, 200)], ids=str)
@pytest.mark.parametrize("size", [0, 1e-30, 0.02, 1e6])
def test_each_weight_takes_the_nearest_level_of_its_block(shape, size):
    weight = size * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    blocks = F.pad(weight, (0, -shape[-1] % 64)).unflatten(-1, (-1, 64))
    scales = blocks.abs().amax(dim=-1, keepdim=True).bfloat16().float()
    least = (blocks[..., None] - scales[..., None] * torch.tensor(nf4.LEVELS)).abs().amin(dim=-1)
    assert ((round_trip(weight) - weight).abs() <= (least + 3e-4 * scales).flatten(-2)[..., : shape[-1]]).all()


def test_the_levels_are_the_normals_quantiles():
    offset = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (torch.special.ndtri(torch.linspace(offset, 0.5, count)) for count in (8, 9))
    tiny.assert_close(torch.tensor(nf4.LEVELS), torch.cat([-below[:-1], above.flip(0)]) / above[0], 1e-5)


def test_sixteen_bit_compute_dequantizes_the_same():
    tiny.assert_close(round_trip(weight := torch.randn(4, 130), torch.bfloat16).float(), round_trip(weight), 0.02)


@pytest.mark.parametrize(
    ("family", "backend"),
    [(family, "fused") for family in tiny.FAMILIES] + [("qwen2_moe", "bmm"), ("deepseek_v2", "grouped")],
)
def test_loss_and_gradients_equal_those_of_the_rounded_weights(checkpoint, monkeypatch, family, backend):
    monkeypatch.setattr("moezoo.nn.backends.pick_experts", lambda *_: backend)
    model = moezoo.from_pretrained(checkpoint(family), quantize="nf4")
    twin = rounded_twin(moezoo.from_pretrained(checkpoint(family)))
    assert torch.equal(*(moezoo.generate(each, IDS, max_new_tokens=3) for each in (model, twin)))
    tiny.assert_close(gradients(model), gradients(twin))


@pytest.mark.parametrize(
    ("family", "quantize", "attention"),
    [("llama", "nf4", True), ("deepseek_v2", "nf4", False), ("deepseek_v2", "nf4-all", True)],
)
def test_an_moes_attention_is_packed_only_on_request(checkpoint, family, quantize, attention):
    model = moezoo.from_pretrained(checkpoint(family), quantize=quantize)
    matrices = {n for n, _ in model.named_parameters() if ("proj" in n or "experts" in n) and not n.endswith("bias")}
    packed = {name for name, parameter in model.named_parameters() if parameter.dtype == torch.uint8}
    assert packed == {name for name in matrices if attention or "self_attn" not in name}
    twin = rounded_twin(moezoo.from_pretrained(checkpoint(family)), mixers=attention)
    tiny.assert_close(gradients(model), gradients(twin))


def test_random_weights_are_rounded_too(checkpoint):
    twin = rounded_twin(moezoo.from_config(checkpoint(), seed=3))
    tiny.assert_close(moezoo.from_config(checkpoint(), seed=3, quantize="nf4")(IDS).logits, twin(IDS).logits)


@pytest.mark.parametrize("compiled", [False, True])
def test_backward_keeps_no_unpacked_weight(checkpoint, monkeypatch, compiled):
    """On the grouped path, which the compiler sees into."""
    monkeypatch.setattr("moezoo.kernels.gemm.cpu_has_native", lambda dtype: True)
    model = moezoo.from_pretrained(checkpoint(hidden_size=128), quantize="nf4", dtype=torch.bfloat16)
    moezoo.add_lora(model, rank=2, targets="o_proj")
    moe, x, saved = model.layers[0].mlp, torch.randn(3, 128, dtype=torch.bfloat16, requires_grad=True), []
    stack = Stack(*map(Projection, moe.experts.stacks.values()), storage="nf4")
    routing = torch.rand(3, 2), torch.tensor([[0, 1], [2, 1], [3, 0]])

    def eager(x, backend):
        return routed_experts(x, *routing, stack, backend=backend) + moe.shared(x)

    run = torch.compile(eager, fullgraph=True, backend="aot_eager_decomp_partition") if compiled else eager
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: saved.append(kept) or kept, lambda kept: kept):
        y = run(x, "grouped")
    assert max(kept.numel() for kept in saved if kept.is_floating_point()) < 28 * 128  # the smallest weight
    actual, expected = (torch.autograd.grad(out.sum(), x)[0] for out in (y, eager(x, "fused")))
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_a_compiled_run_equals_an_eager_one_and_merges_into_the_original_weights(train, command, checkpoint):
    settings = {"model__quantize": "nf4", "train__steps": 2, "optimizer__lr": 0.01, "optimizer__eps": 1e-3}
    eager, compiled = (train("lora", train__compile=each, **settings) for each in (False, True))
    tiny.assert_close(tiny.outcome(compiled), tiny.outcome(eager))
    command("export", eager, "--merge", "--output=merged")
    tiny.assert_close(tiny.peer("merged")(IDS).logits, moezoo.from_pretrained(eager)(IDS).logits)
    evaluate = ("eval", checkpoint(), "--data=train.jsonl", "--json", "--set=model.dtype=float32")
    first_loss = json.loads(command(*evaluate, "--set=model.quantize=nf4").out)["loss"]
    assert first_loss == pytest.approx(tiny.read_lines(eager / "metrics.jsonl")[0]["loss"])
    assert first_loss != pytest.approx(json.loads(command(*evaluate).out)["loss"])


def test_what_needs_the_original_weights_is_refused(checkpoint, train):
    model = moezoo.from_pretrained(checkpoint(), quantize="nf4")
    with pytest.raises(moezoo.MoezooError, match="only 4-bit weights"):
        moezoo.save_pretrained(model, "model")
    moezoo.add_lora(model)
    with pytest.raises(moezoo.MoezooError, match="moezoo export ADAPTER --merge"):
        moezoo.merge_lora(model)
    with pytest.raises(moezoo.MoezooError, match="frozen weights under LoRA"):
        train("full", model__quantize="nf4")
    with pytest.raises(moezoo.MoezooError, match="Did you mean nf4"):
        moezoo.from_pretrained(checkpoint(), quantize="fp4")
    assert not Path("model").exists()
