"""Each backend = the slow reference, gradients included."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moezoo.experts import BACKENDS, bmm, fused, reference, routed_experts
from moezoo.experts.rows import Projection, Stack, stack_of, with_room
from moezoo.kernels.activations import ACTIVATIONS
from moezoo.kernels.compile import output_unwanted
from tests.tiny import assert_close

every_backend = pytest.mark.parametrize("backend", BACKENDS)


def problem(
    *,
    tokens=37,
    hidden=44,
    experts=5,
    top_k=2,
    width=20,
    rank=0,
    busy=None,
    frozen=False,
    dtype=torch.float32,
    bias=False,
    activation="swiglu",
):
    """Routing is uneven. Only the experts in `busy` are ever chosen."""
    torch.manual_seed(0)
    busy = torch.tensor(busy or range(experts))

    def leaf(*shape, trained=True):
        return (torch.randn(shape) * 0.3).to(dtype).requires_grad_(trained)

    def projection(outputs, inputs):
        factors = (leaf(experts, rank, inputs), leaf(experts, outputs, rank)) if rank else (None, None)
        weight = leaf(experts, outputs, inputs, trained=not frozen)
        return Projection(weight, *factors, leaf(experts, outputs, 1, trained=not frozen) if bias else None)

    chosen = busy[(torch.rand(tokens, len(busy)) * (1 + busy)).topk(top_k).indices]
    stack = Stack(projection(ACTIVATIONS[activation].inputs * width, hidden), projection(hidden, width), activation)
    return leaf(tokens, hidden), leaf(tokens, top_k), chosen, stack


def output_and_gradients(function, x, weights, chosen, stack, **options):
    out = function(x, weights, chosen, stack, **options)
    leaves = [tensor for tensor in (x, weights, *stack.tensors()) if tensor is not None and tensor.requires_grad]
    return [out, *torch.autograd.grad(out, leaves, torch.arange(out.numel()).view(out.shape).sin().to(out))]


def assert_matches_reference(backend, inputs):
    expected = output_and_gradients(reference.routed_experts, *inputs)
    assert_close(output_and_gradients(routed_experts, *inputs, backend=backend), expected)


@every_backend
@pytest.mark.parametrize("rank", [0, 1, 2, 4, 6, 12, 16])
@pytest.mark.parametrize("frozen", [False, True])
def test_any_rank_and_an_unaligned_width(backend, rank, frozen):
    assert_matches_reference(backend, problem(rank=rank, frozen=frozen))


@every_backend
@given(tokens=st.integers(1, 70), experts=st.integers(3, 9), top_k=st.integers(1, 3), width=st.integers(1, 24))
def test_any_shape(backend, tokens, experts, top_k, width):
    assert_matches_reference(backend, problem(tokens=tokens, experts=experts, top_k=top_k, width=width, rank=3))


@every_backend
@pytest.mark.parametrize(("rank", "frozen"), [(0, False), (3, True)])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_biases_and_every_activation(backend, rank, frozen, activation):
    assert_matches_reference(backend, problem(rank=rank, frozen=frozen, bias=True, activation=activation))


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_derivatives_match_autograd_past_the_clamps(activation):
    torch.manual_seed(0)
    grad, *inputs = (6 * torch.randn(1 + activation.inputs, 500)).requires_grad_()
    out, derivative = activation.function(*inputs)
    assert_close(derivative(grad), list(torch.autograd.grad(out, inputs, grad)))


@pytest.fixture
def empty_memory_is_nan():
    torch.use_deterministic_algorithms(True)  # under which torch.empty fills with NaN
    yield
    torch.use_deterministic_algorithms(False)


@every_backend
@pytest.mark.parametrize(("busy", "top_k"), [([1, 3], 2), ([2], 1)])
def test_idle_experts_get_zero_gradient_whatever_memory_held(empty_memory_is_nan, backend, busy, top_k):
    assert torch.empty(1).isnan()
    assert_matches_reference(backend, problem(busy=busy, top_k=top_k, rank=4))


def with_all_room(stack):
    first, down = (each._replace(weight_EOI=with_room(each.weight_EOI, 8, 8)) for each in stack[:2])
    return Stack(first, down, *stack[2:])


def folded_factors(stack):
    """Names the factors that have been copied to the spare room."""
    found = set()
    for name, (weight, a, b, _) in zip(("up", "down"), stack, strict=False):
        whole, (_, outputs, inputs) = weight._base, weight.shape
        found |= {f"{name} A"} if torch.equal(whole[:, outputs:, :inputs], a) else set()
        found |= {f"{name} B"} if torch.equal(whole[:, :outputs, inputs:], b) else set()
    return found


@every_backend
@pytest.mark.parametrize(("width", "bias"), [(24, True), (40, False)])
def test_a_stack_with_room_multiplies_its_factor_in_the_same_gemm(empty_memory_is_nan, backend, width, bias):
    *inputs, stack = problem(hidden=40, width=width, top_k=3, rank=8, frozen=True, bias=bias)
    expected = output_and_gradients(reference.routed_experts, *inputs, stack)
    first, down = with_room(stack.gate_up.weight_EOI, 0, 8), with_room(stack.down.weight_EOI, 8, 0)
    roomy = Stack(stack.gate_up._replace(weight_EOI=first), stack.down._replace(weight_EOI=down))
    assert_close(output_and_gradients(routed_experts, *inputs, roomy, backend=backend), expected)
    assert torch.equal(first, stack.gate_up.weight_EOI) and torch.equal(down, stack.down.weight_EOI)
    assert folded_factors(roomy) == ({"up B", "down A"} if BACKENDS[backend].is_traced else set())


@pytest.mark.parametrize(("backend", "compiled"), [("grouped", False), ("bmm", False), ("bmm", True)])
@pytest.mark.parametrize(("bias", "activation"), [(True, "swiglu"), (False, "relu2")])
def test_all_four_factors_fold_in_where_none_goes_by_token(empty_memory_is_nan, backend, bias, activation, compiled):
    *inputs, stack = problem(hidden=40, width=24, rank=8, frozen=True, bias=bias, activation=activation)
    expected, roomy = output_and_gradients(reference.routed_experts, *inputs, stack), with_all_room(stack)
    function = torch.compile(routed_experts, backend="aot_eager", fullgraph=True) if compiled else routed_experts
    assert_close(output_and_gradients(function, *inputs, roomy, backend=backend), expected)
    assert folded_factors(roomy) == {"up A", "up B", "down A", "down B"}
    with output_unwanted():
        out, *grads = output_and_gradients(function, *inputs, roomy, backend=backend)
    assert out.isnan().all()
    assert_close(grads, expected[1:])


@pytest.mark.parametrize(("tokens", "dropout", "folded"), [(4, 0.0, set()), (37, 0.5, {"up B", "down B"})])
def test_few_rows_fold_nothing_and_dropout_no_a(empty_memory_is_nan, tokens, dropout, folded):
    def run(lay_out):
        *inputs, stack = problem(tokens=tokens, hidden=40, width=24, rank=8, frozen=True)
        stack = lay_out(stack)
        return stack, output_and_gradients(routed_experts, *inputs, stack, backend="grouped", dropout=dropout)

    roomy, actual = run(with_all_room)
    assert_close(actual, run(lambda stack: stack)[1])
    assert folded_factors(roomy) == folded


@every_backend
@pytest.mark.parametrize("native", [False, True])
def test_bfloat16_follows_float32(monkeypatch, empty_memory_is_nan, backend, native):
    monkeypatch.setattr("moezoo.kernels.gemm.cpu_has_native", lambda dtype: native)
    actual = output_and_gradients(routed_experts, *problem(rank=4, dtype=torch.bfloat16), backend=backend)
    for narrow, wide in zip(actual, output_and_gradients(reference.routed_experts, *problem(rank=4)), strict=True):
        assert narrow.dtype == torch.bfloat16
        assert (narrow - wide).norm() < 0.02 * wide.norm()


def test_dropout_touches_lora_alone_and_backward_uses_the_same_mask():
    x, weights, chosen, stack = problem(tokens=4, width=3, rank=2, dtype=torch.float64)

    def dropped(x, a_in, a_out, dropout=0.5):
        torch.manual_seed(1)
        factors = Stack(stack.gate_up._replace(a_EAI=a_in), stack.down._replace(a_EAI=a_out))
        return routed_experts(x, weights, chosen, factors, dropout=dropout, backend="fused")

    assert torch.autograd.gradcheck(dropped, (x, stack.gate_up.a_EAI, stack.down.a_EAI), fast_mode=True)
    base = Stack(Projection(stack.gate_up.weight_EOI), Projection(stack.down.weight_EOI))
    all_dropped = dropped(x, stack.gate_up.a_EAI, stack.down.a_EAI, 1.0)
    assert_close(all_dropped, routed_experts(x, weights, chosen, base, backend="fused"))


@pytest.mark.parametrize("backend", ["grouped", "bmm"])
def test_dropout_is_the_same_on_every_backend(backend):
    expected = output_and_gradients(routed_experts, *problem(rank=2), dropout=0.5, backend="fused")
    assert_close(output_and_gradients(routed_experts, *problem(rank=2), dropout=0.5, backend=backend), expected)


@every_backend
def test_backward_keeps_the_input_the_gate_up_output_and_little_else(backend):
    x, weights, chosen, stack = problem(tokens=64, rank=8, frozen=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        routed_experts(x, weights, chosen, stack, backend=backend)
    floats = sum(
        t.numel() for t in kept if t.is_floating_point() and not any(t is weight for weight in stack.tensors())
    )
    assert floats == 64 * 44 + 64 * 2 * (1.25 if backend == "bmm" else 1) * (2 * 20 + 2 * 8 + 1)


def test_grouped_reads_nothing_on_the_host():
    """Any host read raises on the meta device."""
    x, weights, chosen, stack = problem(rank=4, dtype=torch.bfloat16, bias=True)
    inputs = [t.detach().to("meta").requires_grad_(t.requires_grad) for t in (x, weights, chosen, *stack.tensors())]
    results = output_and_gradients(routed_experts, *inputs[:3], stack_of(inputs[3:], *stack[2:]), backend="grouped")
    assert [result.shape for result in results] == [tensor.shape for tensor in (x, x, weights, *stack.tensors())]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_experts_side_by_side_match_the_reference_and_leave_the_thread_count(monkeypatch, mode):
    before, seen, forward = torch.get_num_threads(), set(), fused.maths.forward
    monkeypatch.setattr(fused, "MIN_COST", 0)
    monkeypatch.setattr(fused.maths, "forward", lambda *inputs: seen.add(torch.get_num_threads()) or forward(*inputs))
    torch.set_num_threads(2)
    try:
        inputs = problem(tokens=70, rank=4)  # too many for the path of decoding
        with mode():
            assert_close(routed_experts(*inputs, backend="fused"), reference.routed_experts(*inputs))
        assert_matches_reference("fused", inputs)
        with ThreadPoolExecutor(1) as new_thread:
            assert (seen, torch.get_num_threads(), new_thread.submit(torch.get_num_threads).result()) == ({1}, 2, 2)
    finally:
        torch.set_num_threads(before)


@given(st.lists(st.integers(0, 500), min_size=1, max_size=40).filter(any))
def test_bmm_gives_every_row_a_slot_and_bounds_its_waste(counts):
    row_S = bmm.row_of_each_slot(counts, bmm.choose_sizes(counts))
    assert sorted(row_S[row_S < sum(counts)].tolist()) == list(range(sum(counts)))
    assert len(row_S) <= 1.25 * sum(counts)


@pytest.mark.parametrize("short_side", [0, 64])
@pytest.mark.parametrize("rank", [1, 4])  # by tokens, and by rows
def test_bmm_takes_the_overflow_in_pairs_or_in_blocks(monkeypatch, empty_memory_is_nan, short_side, rank):
    monkeypatch.setattr(bmm, "SHORT_SIDE", short_side)
    inputs = problem(tokens=150, experts=24, rank=rank, bias=True)
    pairs = bmm.Slots(bmm.choose_sizes(inputs[2].flatten().bincount(minlength=24).tolist()), "cpu").pairs
    assert len(pairs) > 2 and {pair.count for pair in pairs} == {1, 2}
    assert_matches_reference("bmm", inputs)


@every_backend
@pytest.mark.parametrize("rank", [0, 2, 12])
def test_gradients_need_no_output(empty_memory_is_nan, backend, rank):
    expected = output_and_gradients(reference.routed_experts, *problem(rank=rank, bias=True))
    with output_unwanted():
        out, *grads = output_and_gradients(routed_experts, *problem(rank=rank, bias=True), backend=backend)
    assert out.isnan().all()
    assert_close(grads, expected[1:])


@pytest.mark.parametrize("backend", ["grouped", "bmm"])
@pytest.mark.parametrize("rank", [0, 8])
def test_a_traced_backend_compiles_whole(monkeypatch, backend, rank):
    monkeypatch.setattr("moezoo.kernels.gemm.cpu_has_native", lambda dtype: True)
    inputs, compiled = problem(rank=rank, dtype=torch.bfloat16), torch.compile(backend="aot_eager", fullgraph=True)
    expected = output_and_gradients(routed_experts, *inputs, backend=backend)
    assert_close(output_and_gradients(compiled(routed_experts), *inputs, backend=backend), expected)


def test_fused_pads_to_few_shapes_at_little_cost():
    assert len({fused.padded_count(count) for count in range(1, 4097)}) < 100
    assert all(count <= fused.padded_count(count) <= 1.07 * count for count in range(256, 4097))
