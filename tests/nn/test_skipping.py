"""Work that no gradient needs is left out, and losses and gradients stay the same."""

import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

import moezoo
from moezoo.data.batching import micro_batches
from moezoo.data.examples import Examples
from moezoo.experts import BACKENDS, fused
from moezoo.experts.rows import Backend
from moezoo.nn.decoder import Decoder
from moezoo.nn.transforms import compile_blocks
from moezoo.plan.layers import weight_flops
from moezoo.train.settings import from_config_alone
from tests import tiny

QUICK = ("llama", "qwen2_moe", "deepseek_v4")


def batch_of(seed=0, share=True):
    """Two examples of it differ only in a label, so that one token predicts two."""
    rows = [(each["input_ids"], each["labels"]) for each in tiny.related_records(5, seed)]
    (batch,) = micro_batches(
        Examples.of([*rows, ([7, 8, 9], [-100, 8, 9]), ([7, 8, 5], [-100, 8, 5])]), 10**6, share=share
    )
    assert batch.for_labels().read_N is not None
    return batch


def results(model, batch):
    loss, sums = model.train().loss_sums(batch)
    balance = sums.loss(model.spec.balance, sums.counts_LE / 50, batch.tokens, len(batch.lengths)) if sums else 0
    return loss / 50, tuple(sums or ()), torch.autograd.grad(loss / 50 + balance, tiny.trained(model))


def with_lora(folder, recompute="none", **options):
    moezoo.add_lora(model := moezoo.from_pretrained(folder, recompute=recompute), rank=4, **options)
    return tiny.randomize_lora(model)


@pytest.fixture
def countable(monkeypatch):
    """The counter cannot see into a custom operator, or count a product that is added in place."""
    monkeypatch.setattr("moezoo.nn.backends.pick_experts", lambda *_: "fused")
    monkeypatch.setitem(BACKENDS, "fused", Backend(fused._forward, fused._backward, reads_counts=True))
    monkeypatch.setattr(torch.Tensor, "addmm_", lambda onto, left, right: onto.copy_(onto + left @ right))


def saved_bytes(model, batch):
    """Counts what the graph still holds when the forward pass has ended."""
    held = weakref.WeakKeyDictionary()

    def pack(x):
        held[box := partial(torch.clone, x.detach())] = x.nbytes
        return box

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda box: box()):
        _graph = model.train().loss_sums(batch)
    return sum(held.values())


def flops(function, *arguments):
    function(*arguments)  # which checks the backends, uncounted
    with FlopCounterMode(display=False) as counter:
        function(*arguments)
    return counter.get_total_flops()


@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=[] if each in QUICK else pytest.mark.full) for each in tiny.FAMILIES]
)
def test_the_last_block_gives_the_same_from_the_labels_rows(checkpoint, family, recompute):
    model, batch = moezoo.from_pretrained(checkpoint(family), recompute=recompute), batch_of()
    tiny.assert_close(results(model, batch.for_labels()), results(model, batch))


def test_replayed_experts_are_followed(checkpoint):
    model, batch = with_lora(checkpoint()), batch_of()
    batch = replace(batch, experts_LTK=torch.rand(2, len(batch.input_ids_T), 4).topk(2).indices)
    tiny.assert_close(results(model, batch.for_labels()), results(model, batch))


@pytest.mark.parametrize("family", ["llama", "qwen2_moe"])
def test_it_saves_the_flops_of_the_other_rows_but_for_routing(checkpoint, countable, family):
    model, batch = moezoo.from_pretrained(checkpoint(family)), batch_of(share=False)
    last, tokens = model.layers[-1].mlp, len(batch.input_ids_T)
    routing = 6 * last.router.weight.numel() * tokens if model.moes else 0
    saved = flops(results, model, batch) - flops(results, model, batch.for_labels())
    assert saved == (tokens - len(batch.predictors_N)) * weight_flops(last) - routing


@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_blocks_below_the_lowest_trained_weight_only_run_forward(checkpoint, countable, monkeypatch, recompute):
    folders = [checkpoint(num_hidden_layers=count) for count in (2, 4)]
    shallow, deep = (with_lora(each, recompute, layers=n) for each, n in zip(folders, (0, 2), strict=True))
    batch = batch_of()
    assert saved_bytes(deep, batch) < 1.1 * saved_bytes(shallow, batch)  # the balance loss has more layers
    forward = sum(weight_flops(each) / 2 for each in deep.frozen_sublayers) * len(batch.input_ids_T)
    assert flops(results, deep, batch) - flops(results, shallow, batch) == pytest.approx(forward, rel=0.01)
    actual = results(deep, batch)
    monkeypatch.setattr(Decoder, "frozen_blocks", 0)
    tiny.assert_close(actual, results(deep, batch), 1e-6)


def test_inputs_embeds_get_their_gradient_through_frozen_blocks(checkpoint):
    model, ids = with_lora(checkpoint(), layers=1), tiny.token_ids()
    embeds = model.get_input_embeddings()(ids).requires_grad_()
    losses = [
        each(inputs_embeds=embeds, labels=ids).loss for each in (model, with_lora(checkpoint(), layers=1).train())
    ]
    tiny.assert_close(*(torch.autograd.grad(loss, embeds) for loss in losses), 0)


@pytest.mark.full
@pytest.mark.parametrize("layers", [None, [1]], ids=str)
def test_it_needs_no_graph_of_its_own(checkpoint, monkeypatch, layers):
    tiny.compile_with(monkeypatch, counter := CompileCounterWithBackend("aot_eager"))
    model, batches = with_lora(checkpoint(num_hidden_layers=3), layers=layers), [batch_of(seed) for seed in range(3)]
    expected = [results(model, batch) for batch in batches]
    compile_blocks(model.blocks)
    results(model, batches[0])
    graphs = counter.frame_count
    tiny.assert_close([results(model, batch.for_labels()) for batch in batches], expected)
    assert counter.frame_count == graphs


def test_the_plan_knows_which_blocks_have_no_backward_pass(checkpoint):
    def plan(layer):
        overrides = {"model.name": checkpoint(num_hidden_layers=4), "lora.layers": [layer], "train.recompute": "none"}
        overrides |= {"train.micro_batch_tokens": 2048, "data.max_length": 256}
        problem = from_config_alone(moezoo.Recipe.load("lora", overrides=overrides), "h100-80g", 1, 1, None)
        return problem.fastest().peak.activations, problem.cost.flops_a_token

    (low_bytes, low_flops), (high_bytes, high_flops) = plan(0), plan(3)
    assert high_bytes < 0.5 * low_bytes and 0.6 * low_flops < high_flops < 0.8 * low_flops
