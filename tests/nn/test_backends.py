"""Which kernels a device takes, and what happens when one of them is faulty."""

import pytest
import torch
from torch.nn.attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode

import moezoo
from moezoo.experts import BACKENDS, routed_experts
from moezoo.experts.rows import Projection, Stack
from moezoo.kernels import attention
from moezoo.nn import backends
from moezoo.nn.moe import MoeInputs
from moezoo.spec import MoeSpec, RouterSpec
from tests import tiny

CPU, HEADS = torch.device("cpu"), ((4, 16), (2, 16), (2, 16))


@pytest.fixture(autouse=True)
def first_use():
    def forget():
        backends.experts_work.cache_clear()
        backends.flex_works.cache_clear()
        backends._winners.clear()

    forget()
    yield
    forget()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_sound_backends_pass_in_any_mode_and_draw_no_random_numbers(backend, dtype):
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert backends.experts_work(backend, CPU, dtype)
        assert backends.experts_work(backend, CPU, dtype, folded=True)
    assert torch.equal(state, torch.get_rng_state())


def raises(*_):
    raise RuntimeError("no kernel image")


def wrong_gradients(*arguments, backward=BACKENDS["fused"].backward):
    return [grad * 1.2 for grad in backward(*arguments)]


@pytest.mark.parametrize(("fault", "message"), [(raises, "no kernel image"), (wrong_gradients, "gives wrong results")])
def test_a_faulty_backend_is_named_once_and_replaced(command, checkpoint, data, tmp_path, monkeypatch, fault, message):
    monkeypatch.setitem(BACKENDS, "fused", BACKENDS["fused"]._replace(backward=fault))
    ran = command("train", "full", "--model", checkpoint(), "--data", data, "--output=run", "--set=train.compile=false")
    assert ran.err.count("warning: The fused backend") == 1 and message in ran.err
    assert "SDPA, bmm experts" in ran.err
    assert "Ran with SDPA and bmm experts" in (tmp_path / "run/recipe.toml").read_text()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_is_checked_too(monkeypatch, capsys):
    monkeypatch.setattr(attention, "_compiled_flex", lambda *_: attention._flex)
    assert not backends.flex_works.__wrapped__(CPU, torch.float32, HEADS, 0.25)  # it has no backward pass on a CPU
    assert "FlexAttention fails" in capsys.readouterr().err
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    assert backends.flex_works(CPU, torch.float32, HEADS, 0.25)


@pytest.mark.parametrize(("faster", "rank"), [("bmm", 0), ("fused", 4)])
def test_bmm_is_timed_once_against_the_loop_and_the_faster_kept(monkeypatch, faster, rank):
    timed, measure = [], backends._seconds

    def seconds(*arguments):
        timed.append(measure(*arguments))
        return arguments[-1] != faster

    monkeypatch.setattr(backends, "backends", lambda *_: ("bmm", "fused"))
    monkeypatch.setattr(backends, "_seconds", seconds)
    picks = [
        backends.pick_experts(CPU, torch.float32, 32, MoeSpec(RouterSpec(20, 2), 16), tokens, rank)
        for tokens in (64, 999)
    ]
    assert picks == [faster] * 2
    assert len(timed) == 2 and min(timed) > 0


class Operators(TorchDispatchMode):
    """On the meta device, where a host read raises. It answers the copy of the counts, and enters custom operators."""

    def __init__(self):
        super().__init__()
        self.count = self.host_reads = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += 1
        if operator is torch.ops.aten._to_copy.default and args[0].is_meta and kwargs.get("device") == CPU:
            self.host_reads += 1
            return torch.tensor([50, 0, 20, 6])
        if "bmm_experts" in operator.__name__:
            return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args)
        return operator(*args, **kwargs or {})


def test_bmm_reads_the_device_once_a_layer():
    x, weights, gate_up, down = (
        torch.empty(shape, device="meta", requires_grad=True) for shape in ((38, 8), (38, 2), (4, 6, 8), (4, 8, 3))
    )
    with Operators() as operators:
        stack = Stack(Projection(gate_up), Projection(down))
        routed_experts(x, weights, weights.long(), stack, backend="bmm").sum().backward()
    assert operators.host_reads == 1
    assert gate_up.grad.shape == gate_up.shape


@pytest.mark.parametrize("lora", [False, True])
def test_a_grouped_layer_reads_nothing_and_has_as_many_operators_for_any_number_of_experts(own_checkpoint, lora):
    folder, counts = own_checkpoint(), []
    for experts in (64, 512):
        tiny.edit_json(folder / "config.json", num_experts=experts)
        model = moezoo.from_config(folder, device="meta", dtype=torch.bfloat16)
        if lora:
            moezoo.add_lora(model)
        moe, x = model.layers[0].mlp, torch.empty(64, 48, device="meta", dtype=torch.bfloat16, requires_grad=True)
        with Operators() as operators:
            moe(x, MoeInputs("grouped"))[0].sum().backward()
        assert operators.host_reads == 0
        counts.append(operators.count)
    assert counts[0] == counts[1]
