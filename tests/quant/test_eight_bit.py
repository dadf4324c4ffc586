"""A product in 8 bits = the plain product of operands that are rounded the slow way."""

import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import moezoo
from moezoo.experts import routed_experts
from moezoo.experts.rows import Projection, Stack
from moezoo.kernels.compile import output_unwanted
from moezoo.quant import FORMATS, eight_bit
from tests import tiny

IDS = tiny.token_ids()
BOTH = pytest.mark.parametrize("name", ["int8", "fp8"])
SUMS = {"int8": 1e-5, "fp8": 4e-3}  # FP8's are returned in bfloat16


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def packed_as(name, weight):
    packed = torch.empty_like(FORMATS[name].empty(weight.shape, weight.dtype), device="cpu")
    FORMATS[name].quantize_into(packed, weight)
    return packed


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def rounded(x, name):
    """Returns the codes, as floats, and the scales."""
    scales = x.abs().amax(dim=-1, keepdim=True) / {"int8": 127, "fp8": 448}[name]
    return (x / scales).round() if name == "int8" else (x / scales).to(torch.float8_e4m3fn).float(), scales


def reference(x, weight, dy, name):
    inputs, turn = x.shape[1], torch.ones(1, 1)
    for _ in range(6 * (name == "int8")):
        turn = torch.kron(turn, torch.tensor([[1.0, 1], [1, -1]]))
    turn = torch.block_diag(*[turn / len(turn) ** 0.5] * -(-inputs // len(turn)))[:inputs]
    codes, scales = rounded(weight @ turn, name)
    y = torch.mul(*rounded(x @ turn, name)) @ (codes * scales).T
    return y, torch.mul(*rounded(dy * scales.T, name)) @ codes @ turn.T


@BOTH
@pytest.mark.parametrize("kernel", [True, False], ids=["kernel", "widened"])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 64, 32), (5, 20, 7), (37, 200, 40), (48, 128, 16)])
def test_both_directions_equal_the_reference(monkeypatch, name, kernel, rows, inputs, outputs):
    if not kernel:
        monkeypatch.setattr(eight_bit, "has_gemm", lambda *_: False)
        monkeypatch.setattr(torch, "_int_mm", None)
    elif name == "fp8":
        monkeypatch.setattr(eight_bit, "has_gemm", lambda *_: True)  # a CPU emulates `_scaled_mm`
    x, weight, dy = drawn(rows, inputs), drawn(outputs, inputs, seed=1), drawn(rows, outputs, seed=2)
    y = FORMATS[name].linear(x.requires_grad_(), packed_as(name, weight))
    expected = reference(x.detach(), weight, dy, name)
    assert max(map(error, (y.detach(), *torch.autograd.grad(y, x, dy)), expected)) < SUMS[name]


@BOTH
@pytest.mark.parametrize("counts", [[0, 21, 1, 0, 19], [3, 0, 0, 0, 0], [17, 5, 40, 2, 6]], ids=str)
def test_sorted_rows_meet_their_own_experts(name, counts):
    storage, gemm = FORMATS[name], SimpleNamespace(counts_E=torch.tensor(counts))
    x, packed, dy = drawn(sum(counts), 70), packed_as(name, drawn(5, 24, 70, seed=1)), drawn(sum(counts), 24, seed=2)
    each = [storage.linear(part, weight) for part, weight in zip(x.requires_grad_().split(counts), packed, strict=True)]
    with torch.no_grad():
        tiny.assert_close(storage.matmul(gemm, x, packed), torch.cat(each))
    tiny.assert_close(storage.input_grad(gemm, dy, packed, 70), torch.autograd.grad(torch.cat(each), x, dy)[0])


def test_recomputation_skips_the_gemm_of_the_experts_output_alone(monkeypatch):
    storage, calls = FORMATS["int8"], []
    monkeypatch.setattr(eight_bit, "_multiply", lambda *operands: calls.append(is_output))
    inputs = SimpleNamespace(counts_E=None), drawn(16, 64), packed_as("int8", drawn(16, 64))
    with output_unwanted():
        for is_output in (False, True):
            storage.matmul(*inputs, is_output=is_output)
    assert calls == [False]


@BOTH
@pytest.mark.parametrize("at_once", [1, 7000])
def test_a_large_stack_is_unpacked_in_pieces_to_the_same_values(monkeypatch, name, at_once):
    packed = packed_as(name, drawn(5, 24, 70))
    expected = FORMATS[name].operand(packed, 70, torch.float32)
    monkeypatch.setattr("moezoo.quant.eight_bit._DEQUANTIZED_AT_ONCE", at_once)
    tiny.assert_close(FORMATS[name].operand(packed, 70, torch.float32), expected)


@pytest.mark.parametrize("backend", ["bmm", "grouped"])
def test_compiled_experts_save_nothing_wide_but_the_gate_up_output(backend):
    stack = Stack(
        *(Projection(packed_as("int8", drawn(4, *shape))) for shape in ((128, 192), (192, 64))), storage="int8"
    )
    x, weights, experts = drawn(40, 192).bfloat16().requires_grad_(), drawn(40, 2), drawn(40, 4).topk(2).indices
    compiled, saved = torch.compile(routed_experts, backend="aot_eager_decomp_partition", fullgraph=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, print):
        compiled(x, weights, experts, stack, backend=backend)
    by_row = [each for each in saved if each.ndim == 2 and len(each) in (80, 100)]
    assert 2 * 128 <= sum(each[0].nbytes for each in by_row) < 2 * 128 + 32


def test_a_huge_activation_leaves_the_others_their_precision():
    x, weight = drawn(16, 256), drawn(32, 256, seed=1)
    x[:, 3], weight[:, 3] = 200, 0
    plain = torch.mul(*rounded(x, "int8")) @ weight.T
    assert error(FORMATS["int8"].linear(x, packed_as("int8", weight)), x @ weight.T) < error(plain, x @ weight.T) / 3


@BOTH
def test_zeros_stay_zeros_and_a_nan_is_not_lost(name):
    x, weight = drawn(3, 64), drawn(16, 64, seed=1)
    x[0], x[1, 5], weight[2] = 0, torch.nan, 0
    y = FORMATS[name].linear(x, packed_as(name, weight))
    assert not y[0].any() and y[1].isnan().all() and y[2].isfinite().all() and y[2, 2] == 0


def test_every_fp8_code_unpacks_to_its_value():
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()[None]
    assert torch.equal(FORMATS["fp8-memory"].dequantize(packed_as("fp8-memory", values), 256, values.dtype), values)


def gradients(model, **lora):
    moezoo.add_lora(model, rank=6, **lora)
    loss = tiny.randomize_lora(model)(IDS, labels=IDS).loss
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return loss.detach(), torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, trained)])


@BOTH
def test_without_the_hardware_only_the_weights_are_rounded(checkpoint, monkeypatch, capsys, name):
    monkeypatch.setattr(eight_bit, "has_gemm", lambda *_: False)
    model, twin = (moezoo.from_pretrained(checkpoint(), quantize=each) for each in (name, None))
    assert "only saves memory" in " ".join(capsys.readouterr().err.split())
    for slot in twin.quantizable():
        slot.tensor.data = torch.mul(*rounded(slot.tensor.data, name))
    tiny.assert_close(gradients(model), gradients(twin), 1e-3)


@BOTH
@pytest.mark.parametrize("backend", ["fused", "bmm", "grouped"])
def test_every_backend_equals_one_linear_layer_after_another(name, backend):
    def factors(outputs, inputs):
        return [(0.1 * drawn(*shape)).requires_grad_() for shape in ((5, 4, inputs), (5, outputs, 4))]

    up, down = (Projection(packed_as(name, 0.2 * drawn(5, *shape)), *factors(*shape)) for shape in ((40, 72), (72, 20)))
    x, weights = drawn(23, 72, seed=1).requires_grad_(), drawn(23, 2, seed=2).requires_grad_()
    experts = 1 + drawn(23, 4, seed=3).topk(2).indices  # the first stays idle

    def project(x, of, expert):
        return FORMATS[name].linear(x, of.weight_EOI[expert]) + x @ of.a_EAI[expert].T @ of.b_EOA[expert].T

    def one(expert):
        gate, linear = project(x, up, expert).chunk(2, dim=1)
        return project(F.silu(gate) * linear * (weights * (experts == expert)).sum(dim=1, keepdim=True), down, expert)

    outputs = (
        routed_experts(x, weights, experts, Stack(up, down, storage=name), backend=backend),
        sum(map(one, range(5))),
    )
    results = [(y.detach(), *torch.autograd.grad(y, (x, weights, *up[1:3], *down[1:3]), x.detach())) for y in outputs]
    assert max(map(error, *results)) < 1e-3  # plain weights are 1e-2 away


@BOTH
def test_a_compiled_run_equals_an_eager_one_and_is_near_the_unquantized_one(train, monkeypatch, capsys, name):
    monkeypatch.setattr("moezoo.quant.gains", lambda *_: True)
    tiny.compile_with(monkeypatch, "aot_eager")
    settings = {"train__steps": 2, "optimizer__lr": 0.01, "optimizer__eps": 1e-3}
    runs = (
        train("lora", model__quantize=how, train__compile=on, **settings)
        for how, on in ((name, True), (name, False), ("none", False))
    )
    compiled, eager, plain = ([(line["loss"], line["grad_norm"]) for line in tiny.outcome(run)[0]] for run in runs)
    tiny.assert_close(compiled, eager, 5e-3)  # the order of a sum can move a value to the next code
    tiny.assert_close(eager, plain, 0.1)
    assert eager != plain
    assert re.findall(r"(\w+) experts\n(?=plan)", capsys.readouterr().err) == ["bmm", "fused", "fused"]
