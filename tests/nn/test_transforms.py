"""What is traced, and how often. The numbers that compiled code gives are checked in parity/test_training.py."""

import gc
import pickle
import weakref
from copy import deepcopy
from functools import partial

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import moezoo
from moezoo.experts import sort_by_expert
from moezoo.kernels import attention
from moezoo.kernels.compile import Compiler
from moezoo.nn.batch import Batch, Context
from moezoo.nn.transforms import compile_blocks
from tests import tiny


def failing_at(part, number):
    """A backend that raises when it is given its `number`th forward or backward graph."""
    seen = []

    def compile_part(name, graph, inputs):
        seen.append(name)
        if name == part and seen.count(part) == number:
            raise RuntimeError("ptxas is broken")
        return make_boxed_func(graph.forward)

    return aot_autograd(fw_compiler=partial(compile_part, "forward"), bw_compiler=partial(compile_part, "backward"))


def gradients(model, ids):
    out = model(ids, labels=ids)
    return torch.autograd.grad(out.loss + out.aux_loss, [p for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize("backend", ["fused", "bmm"])
def test_four_graphs_serve_every_layer_and_length(checkpoint, monkeypatch, backend):
    tiny.compile_with(monkeypatch, counter := CompileCounterWithBackend("aot_eager"))
    monkeypatch.setattr("moezoo.nn.backends.pick_experts", lambda *_: backend)
    model = moezoo.from_pretrained(checkpoint(num_hidden_layers=4))
    moezoo.add_lora(model)
    tiny.randomize_lora(model).train()
    batches = [tiny.token_ids(*shape) for shape in ((2, 19), (1, 48), (5, 7))]
    expected = [gradients(model, ids) for ids in batches]
    compile_blocks(model.layers)
    tiny.assert_close([gradients(model, ids) for ids in batches], expected)
    assert counter.frame_count == 4  # the MoE's branch, and around SDPA the norm, `qkv` and `output`


@pytest.mark.parametrize(("family", "rank"), [("qwen2_moe", 16), ("deepseek_v2", 6)])
def test_the_gpu_path_traces_a_block_whole(checkpoint, monkeypatch, family, rank):
    """With grouped GEMMs and FlexAttention, forward and backward."""
    monkeypatch.setattr("moezoo.kernels.gemm.cpu_has_native", lambda dtype: True)
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    model = moezoo.from_pretrained(checkpoint(family), dtype=torch.bfloat16)
    moezoo.add_lora(model, rank=rank)
    block, x = tiny.randomize_lora(model).layers[1], torch.randn(140, 48, dtype=torch.bfloat16, requires_grad=True)

    def calls(flex, backend):
        monkeypatch.setattr("moezoo.nn.backends.pick_flex", lambda *_: flex)
        monkeypatch.setattr("moezoo.nn.backends.pick_experts", lambda *_: backend)
        return block.prepare(Context(Batch.pack(torch.zeros(140), None, [125, 15]), x.device, x.dtype, True))

    traced = torch.compile(block, fullgraph=True, backend="aot_eager")(x, calls(True, "grouped"))[0]
    eager = block(x, calls(False, "fused"))[0]
    for actual, expected in ((traced, eager), [torch.autograd.grad(y.sum(), x)[0] for y in (traced, eager)]):
        assert (actual - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize(("part", "number"), [("forward", 1), ("backward", 5)])
def test_a_run_goes_on_eagerly_when_the_compiler_fails(train, monkeypatch, capsys, part, number):
    """The fifth graph is the second layer's, so the first layer is recomputed with the graphs that it has."""
    settings = {"family": "deepseek_v2", "train__steps": 2, "train__recompute": "full"}
    expected = tiny.outcome(train(**settings))
    tiny.compile_with(monkeypatch, failing_at(part, number))
    tiny.assert_close(tiny.outcome(train(train__compile="auto", **settings)), expected)
    assert capsys.readouterr().err.count("(RuntimeError: ptxas is broken), so the run goes on eagerly") == 1


def test_a_compiler_that_was_asked_for_and_fails_is_an_error(train, monkeypatch):
    tiny.compile_with(monkeypatch, failing_at("forward", 1))
    with pytest.raises(moezoo.MoezooError, match=r"train\.compile is true, but .*ptxas is broken"):
        train(train__compile=True)


def test_past_dynamos_limit_new_shapes_run_eagerly_and_old_ones_keep_their_graphs(monkeypatch, capsys):
    def region(x):
        return x + torch.compiler.is_compiling()

    tiny.compile_with(monkeypatch, "eager")
    compiled = Compiler().for_any_length(region)
    with torch._dynamo.config.patch(recompile_limit=2):
        assert [int(compiled(torch.zeros(3, width))[0, 0]) for width in (2, 3, 4, 5, 2)] == [1, 1, 0, 0, 1]
    assert capsys.readouterr().err.count("region has too many graphs") == 1


def test_one_graph_sorts_any_number_of_rows(monkeypatch):
    tiny.compile_with(monkeypatch, counter := CompileCounterWithBackend("eager"))
    compiled = Compiler().for_any_length(sort_by_expert)
    for tokens in (5, 20_000):
        experts = torch.randint(7, (tokens, 2))
        order, counts = compiled(experts, 7)
        assert torch.equal(order, experts.flatten().argsort(stable=True))
        assert torch.equal(counts, experts.flatten().bincount(minlength=7))
    assert counter.frame_count == 1


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("outer", ["checkpoint", "compile"])
def test_a_users_own_checkpointing_and_compiling_nest_either_way(checkpoint, monkeypatch, outer):
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    model, ids = moezoo.from_pretrained(checkpoint()).train(), tiny.token_ids(1, 140)
    expected = gradients(model, ids)
    monkeypatch.setattr("moezoo.nn.backends.pick_flex", lambda *_: True)  # so that a block is one graph
    monkeypatch.setattr("moezoo.kernels.attention._compiled_flex", lambda *_: attention._flex)
    compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")
    first, second = (compiled, checkpoint_wrapper) if outer == "checkpoint" else (checkpoint_wrapper, compiled)
    model.layers[1] = second(first(model.layers[1]))
    tiny.assert_close(gradients(model, ids), expected)


@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_a_user_can_compile_a_block_that_is_recomputed(checkpoint, monkeypatch, recompute):
    model, ids = moezoo.from_pretrained(checkpoint(), recompute=recompute).train(), tiny.token_ids()
    expected = gradients(model, ids)
    model.layers[1].compile(backend="aot_eager")
    tiny.assert_close(gradients(model, ids), expected)


@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_a_recomputed_model_is_copied_whole_and_freed_at_once(checkpoint, recompute):
    model, ids = moezoo.from_pretrained(checkpoint(), recompute=recompute).train(), tiny.token_ids()
    expected, copies = gradients(model, ids), [deepcopy(model), pickle.loads(pickle.dumps(model))]
    block = weakref.ref(copies[0].layers[0])
    del model
    tiny.assert_close(gradients(copies[1], ids), expected)
    gc.disable()
    try:
        del copies
        assert block() is None
    finally:
        gc.enable()


def test_selective_recomputation_takes_an_moe_that_a_user_has_wrapped(checkpoint):
    model, calls = moezoo.from_pretrained(checkpoint(), recompute="selective").train(), []
    model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    model.layers[0].mlp = torch.compiler.disable(model.layers[0].mlp)
    gradients(model, tiny.token_ids())
    assert len(calls) == 2
