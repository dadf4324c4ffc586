"""On the device, with its own kernels and compiled = on the CPU, eagerly and in float32."""

from types import SimpleNamespace

import pytest
import torch

import moezoo
from moezoo.distributed.memory import HostCopies
from moezoo.experts import BACKENDS, reference
from moezoo.kernels import attention, loss
from moezoo.kernels.compile import Compiler
from moezoo.kernels.tree import Tree
from moezoo.nn import backends
from moezoo.nn.transforms import compile_blocks
from moezoo.quant import FORMATS
from moezoo.recipe import OptimizerSettings
from moezoo.train.optimizer import Optimizer
from tests import quantized, tiny

# Heads wide enough for FlexAttention. Every token takes every expert, so that rounding cannot flip a choice.
WIDE = {
    "qwen2_moe": {"hidden_size": 64, "num_experts_per_tok": 4, "use_sliding_window": True, "sliding_window": 100},
    "deepseek_v2": {"qk_rope_head_dim": 16, "v_head_dim": 16, "num_experts_per_tok": 6, "first_k_dense_replace": 0},
}


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_backend_matches_the_reference(device, backend):
    assert backends.experts_work(backend, device, torch.bfloat16)
    assert backends.experts_work(backend, device, torch.bfloat16, folded=True)


@pytest.mark.full
def test_compiled_sparse_attention_matches_the_cpus(device):
    assert backends.fused_gathers_work(device, torch.bfloat16)


@pytest.mark.full
@pytest.mark.parametrize(("family", "lora"), [("qwen2_moe", True), ("deepseek_v2", False)])
def test_packed_gradients_match_the_cpus(checkpoint, device, capsys, family, lora):
    def gradients(place, dtype, compiled):
        model = moezoo.from_pretrained(checkpoint(family, **WIDE[family]), device=place, recompute="full").train()
        model.compute_dtype = dtype
        if lora:
            moezoo.add_lora(model, rank=6)
            tiny.randomize_lora(model.cpu()).to(place)
        for parameter in model.parameters():  # with full-size weights, bfloat16 alone moves the gradient by a tenth
            parameter.data *= 0.5 if parameter.ndim > 1 else 1
        if compiled:
            compile_blocks(model.layers)
        for length in (300, 173):
            ids = tiny.token_ids(2, length).to(place)
            model(ids, labels=ids, document_ids=torch.arange(length).expand(2, -1) // 140).loss.backward()
        assert model.paths(dtype, 600)["attention"] == ("FlexAttention" if place.type == "cuda" else "SDPA")
        return torch.cat([p.grad.flatten().cpu() for p in model.parameters() if p.requires_grad])

    actual, expected = gradients(device, torch.bfloat16, True), gradients(torch.device("cpu"), torch.float32, False)
    assert (actual - expected).norm() < 0.05 * expected.norm()
    assert "warning" not in capsys.readouterr().err


def lora_gradients(folder, place, **options):
    """Uses documents that end inside a chunk of the recurrent mixers, and span several."""
    model = moezoo.from_pretrained(folder, device=place, dtype=torch.float32, **options).train()
    model.may_compile = False
    moezoo.add_lora(model, rank=6)
    tiny.randomize_lora(model.cpu()).to(place)
    ids = tiny.token_ids(1, 420).to(place)
    model(ids, labels=ids, document_ids=torch.arange(420)[None] // 300).loss.backward()
    return torch.cat([p.grad.flatten().cpu() for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize("family", ["qwen3_5_moe", "nemotron_h", "gpt_oss", "qwen4_exp", "deepseek_v4", "glm5_next"])
def test_the_recurrent_and_sparse_mixers_and_sinks_match_the_cpus(checkpoint, device, monkeypatch, family):
    expected = lora_gradients(checkpoint(family), torch.device("cpu"))
    monkeypatch.setattr("moezoo.kernels.scan.takes_all_at_once", lambda device: True)  # as on a GPU
    assert (lora_gradients(checkpoint(family), device) - expected).norm() < 1e-2 * expected.norm()


@pytest.mark.parametrize("scheme", ["block-fp8", "mxfp4", "gptq", "nvfp4"])
def test_a_checkpoint_kept_packed_matches_its_values(checkpoint, device, tmp_path, scheme):
    if family := {"block-fp8": "deepseek_v3", "mxfp4": "gpt_oss"}.get(scheme):
        packed, twin = quantized.write(checkpoint(family, hidden_size=64, intermediate_size=96), tmp_path)
    else:
        packed, twin = quantized.write(checkpoint("qwen3_moe", **quantized.SIZES), tmp_path, scheme)
    expected = lora_gradients(twin, torch.device("cpu"))
    assert (lora_gradients(packed, device, quantize="stored") - expected).norm() < 1e-2 * expected.norm()


@pytest.mark.parametrize(("quantize", "tolerance"), [("int8", 0.03), ("fp8", 0.1)])
@pytest.mark.parametrize("counts", [None, [40, 0, 3, 57]], ids=["projection", "experts"])
def test_8_bit_gemms_match_plain_ones(device, quantize, tolerance, counts):
    storage, draw = FORMATS[quantize], torch.Generator().manual_seed(0)
    weight, x, dy = (torch.randn(shape, generator=draw) for shape in ((4, 80, 192), (100, 192), (100, 80)))
    by_row = weight.repeat_interleave(torch.tensor(counts or [100, 0, 0, 0]), dim=0)
    expected = (by_row @ x[..., None])[..., 0], (dy[:, None] @ by_row)[:, 0]
    weight, counts = (weight, torch.tensor(counts, device=device)) if counts else (weight[0], None)
    storage.quantize_into(held := torch.empty_like(storage.empty(weight.shape, weight.dtype), device=device), weight)
    x, dy = (each.to(device, torch.bfloat16) for each in (x, dy))
    gemm = SimpleNamespace(counts_E=counts)
    actual = storage.matmul(gemm, x, held), storage.input_grad(gemm, dy, held, 192)
    for found, plain in zip(actual, expected, strict=True):
        assert (found.float().cpu() - plain).norm() < tolerance * plain.norm()


@pytest.mark.full
@pytest.mark.parametrize(("recipe", "precision"), [("lora", "float32"), ("full", "bfloat16")])
def test_a_run_learns_exports_and_answers(command, checkpoint, device, tmp_path, recipe, precision):
    data = tiny.write_lines(tmp_path / "chat.jsonl", [{"prompt": "2+2", "completion": "four"}])
    on_device = f"--set=model.device={device.type}"
    settings = ["optimizer.lr=0.01", f"optimizer.precision={precision}", "train.steps=40", "train.compile=false"]
    train = ("train", recipe, "--model", checkpoint(), "--data", data, "--output", "run")
    command(*train, on_device, *(f"--set={setting}" for setting in settings))
    assert command("generate", "run", "--prompt", "2+2", on_device).out == "four\n"


@pytest.mark.parametrize(("heads", "size", "window"), [(1, 576, None), (2, 64, 50)], ids=["latents", "window"])
def test_a_cache_attends_where_the_flash_kernel_cannot(device, heads, size, window):
    q, k, v = torch.randn(200, 4, size), torch.randn(200, heads, size), torch.randn(200, heads, size)
    keys, values = (attention.empty_kv_cache(1, window or 256, (heads, size), torch.bfloat16, device) for _ in "kv")
    prompt = attention.prefill(keys, values, window, [0], [0], [199])
    step = attention.decode_step(keys, values, attention.cache_places(torch.tensor([199], device=device), 256, keys))
    inputs = zip(*(x.to(device, torch.bfloat16).split(199) for x in (q, k, v)), strict=True)
    actual = torch.cat([attend(*each, size**-0.5) for attend, each in zip((prompt, step), inputs, strict=True)])
    expected = reference.attention(q, k, v, size**-0.5, torch.arange(200), window)
    assert (actual.float().cpu() - expected).norm() < 0.02 * expected.norm()


@pytest.mark.full
def test_compiled_rounding_keeps_small_updates(device):
    weight = torch.nn.Parameter(torch.ones(300, 101, dtype=torch.bfloat16, device=device))
    optimizer = Optimizer(torch.nn.ParameterList([weight]), OptimizerSettings(precision="bfloat16"), Compiler())
    for number in range(1, 101):
        weight.grad = torch.ones_like(weight)
        optimizer.step(number, 1e-4, 1.0)
    assert weight.float().mean().item() == pytest.approx(0.99, abs=3e-4)


def assert_same_with_gradients(fast, slow, inputs, device, dtype, tolerance):
    def results(function, place, precision):
        placed = [x.to(dtype).to(place, precision, copy=True).requires_grad_() for x in inputs]
        out = function(*placed)
        return [x.detach().float().cpu() for x in (out, *torch.autograd.grad(out.square().sum(), placed))]

    for actual, expected in zip(results(fast, device, dtype), results(slow, "cpu", torch.float32), strict=True):
        assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.full)])
def test_the_loss_of_an_unaligned_vocabulary_matches_the_reference(device, compiled):
    draw, softmax = (
        torch.Generator().manual_seed(0),
        Compiler().for_any_length(loss.fused_softmax) if compiled else None,
    )
    inputs = torch.randn(70, 32, generator=draw), 0.2 * torch.randn(49_155, 32, generator=draw)
    targets = torch.linspace(0, 49_154, 70).long()
    assert_same_with_gradients(
        lambda hidden, head: loss.cross_entropy_sum(hidden, head, targets.to(device), softmax),
        lambda hidden, head: torch.nn.functional.cross_entropy(hidden @ head.T, targets, reduction="sum"),
        *(inputs, device, torch.bfloat16, 0.02),
    )


def test_grouped_queries_in_float32_match_the_reference(device):
    draw, lengths = torch.Generator().manual_seed(0), (90, 3, 141)
    inputs = [torch.randn(sum(lengths), heads, 64, generator=draw) for heads in (6, 2, 2)]
    positions = torch.cat([torch.arange(length) for length in lengths])
    assert_same_with_gradients(
        lambda q, k, v: attention.without_flex(Tree.flat(lengths), None)(q, k, v, 0.125),
        lambda q, k, v: reference.attention(q, k, v, 0.125, positions, None),
        *(inputs, device, torch.float32, 1e-3),
    )


def test_host_copies_follow_their_tensors(device):
    tensors = {"wide": torch.rand(300, 101, device=device), "narrow": torch.rand(7, device=device).bfloat16()}
    copier = HostCopies()
    for _ in range(2):
        copies, expected = copier.of(tensors), {key: x.to("cpu", copy=True) for key, x in tensors.items()}
        for tensor in tensors.values():
            tensor += 1
        tiny.assert_close(copies, expected, 0)
        assert device.type == "cpu" or all(copy.is_pinned() for copy in copies.values())
    copier.release()
