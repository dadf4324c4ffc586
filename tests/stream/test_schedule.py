"""A block at a time gives the losses and the gradients of the ordinary schedule."""

from collections import Counter
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import moezoo
from moezoo.data.batching import micro_batches
from moezoo.data.examples import Examples
from moezoo.nn.lora import tune_experts
from moezoo.stream.schedule import stream
from moezoo.stream.weights import DEVICE, FILES, Streaming
from tests import tiny


def streamed(model, tile=8, group=0, resident=()):
    """Returns a copy whose frozen weights are read from the original, and a count of the reads of each row."""
    copy, reads = deepcopy(model), Counter()
    homes = tuple(DEVICE if number in resident else FILES for number in range(len(model.layers)))
    how, slots = Streaming(10**6, tile, homes, group), copy.slots()
    for slot in map(slots.get, how.away(copy, ())):
        setattr(slot.module, slot.attribute, nn.Parameter(slot.tensor.to("meta"), requires_grad=False))

    def read(name, rows, storage, target):
        reads.update((name, row) for row in range(rows.start, rows.stop))
        target.copy_(model.get_parameter(name)[rows])

    stream(copy, how, read)
    return copy, reads


def batches(seed=0, count=12, limit=10**6, share=True):
    examples = Examples.of((each["input_ids"], each["labels"]) for each in tiny.related_records(count, seed))
    return micro_batches(examples, limit, share=share)


def results(model, batches):
    """Returns the losses, the sums of the balance loss and the gradients, with the balance loss weighted heavily."""
    found = []
    for batch in batches:
        loss, sums = model.train().loss_sums(batch)
        if sums is not None:
            load = torch.linspace(0.1, 1, sums.counts_LE.numel()).view_as(sums.counts_LE)
            loss = loss + 50 * sums.loss(model.spec.balance, load, batch.tokens, len(batch.lengths))
        (loss / 50).backward()
        found += [loss, *(sums or ())]
    gradients = {name: each.grad.clone() for name, each in model.named_parameters() if each.requires_grad}
    model.zero_grad()
    return found, gradients


def with_lora(folder, **options):
    model = moezoo.from_pretrained(folder)
    moezoo.add_lora(model, rank=4, also_train=["routers"] * bool(model.moes), **options)
    return tiny.randomize_lora(model)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_gives_the_same_losses_and_gradients(checkpoint, family):
    model = with_lora(checkpoint(family))
    expected = results(model, batches())
    for options in ({"tile": 13, "resident": [1]}, *[{"tile": 20, "group": 2}] * bool(model.moes)):
        tiny.assert_close(results(streamed(model, **options)[0], batches()), expected)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v2", "qwen3_next", "deepseek_v4"])
@settings(max_examples=4)
@given(seed=st.integers(0, 99), tile=st.integers(1, 40), share=st.booleans())
def test_tiles_may_end_anywhere_in_a_full_fine_tune(checkpoint, family, seed, tile, share):
    model, given = moezoo.from_pretrained(checkpoint(family)), batches(seed, 4, share=share)
    tiny.assert_close(results(streamed(model, tile)[0], given), results(model, given))


@pytest.mark.parametrize("group", [0, 1, 2])
def test_tuned_experts_get_their_gradients(checkpoint, group):
    model = moezoo.from_pretrained(checkpoint("gpt_oss")).requires_grad_(False)
    tune_experts(model, {0: [1, 2], 1: [3]})
    for tuned in (patch for moe in model.moes.values() for patch in moe.tuned.children()):
        tuned.values.data = torch.randn(tuned.values.shape) / 5
    tiny.assert_close(results(streamed(model, group=group)[0], batches()), results(model, batches()))


@pytest.mark.parametrize("group", [0, 2])
def test_gradients_add_up_over_sweeps_and_start_afresh_in_the_next_step(checkpoint, group):
    model, given = with_lora(checkpoint()), batches(limit=40)
    copy, expected = streamed(model, group=group)[0], results(model, given)
    assert len(given) > 1
    tiny.assert_close([results(copy, given) for _ in range(2)], 2 * [expected])


@pytest.mark.parametrize("family", ["qwen2_moe", "gemma4"])  # the second needs its experts' output in backward
@pytest.mark.parametrize("group", [0, 2])
def test_each_weight_is_read_twice_however_many_tiles_there_are(checkpoint, family, group):
    model = with_lora(checkpoint(family))
    copy, reads = streamed(model, 5, group, resident=[] if group else [1])
    results(copy, batches())
    away = [slot for slot in model.quantizable() if group or slot.name.startswith("layers.0.")]
    assert reads == {(slot.name, row): 2 for slot in away for row in range(slot.shape[0])}


@pytest.mark.parametrize("family", ["deepseek_v2", "glm_moe_dsa"])  # whose second layer takes the first one's keys
@pytest.mark.parametrize("group", [0, 2])
def test_blocks_below_the_lowest_trained_weight_are_read_once(checkpoint, family, group):
    lowest = 1 if family == "glm_moe_dsa" else 2
    moezoo.add_lora(model := moezoo.from_pretrained(checkpoint(family)), rank=4, layers=[lowest])
    copy, reads = streamed(tiny.randomize_lora(model), 20, group)
    tiny.assert_close(results(copy, batches()), results(model, batches()))
    counts = {(int(name.split(".")[1]), count) for (name, _), count in reads.items()}
    assert counts == {(number, 1 if number < lowest else 2) for number in range(3)}


@pytest.mark.parametrize("group", [0, 2])
def test_backward_draws_the_dropout_of_forward(checkpoint, group):
    """The loss then changes along the gradient as the gradient says. No choice of experts follows the weights moved."""
    copy, (batch,) = streamed(with_lora(checkpoint(), dropout=0.3), group=group)[0].train(), batches(share=False)
    last = copy.layers[1].mlp
    trained = [each for each in (*last.experts.parameters(), *last.shared.parameters()) if each.requires_grad]

    def loss_after(step, directions=()):
        for weight, direction in zip(trained, directions, strict=False):
            weight.data += step * direction
        torch.manual_seed(0)
        return copy.loss_sums(batch)[0]

    loss_after(0).backward()
    gradients = [each.grad.clone() for each in trained]
    norm = torch.cat([each.flatten() for each in gradients]).norm()
    slope = (loss_after(0.01 / norm, gradients) - loss_after(-0.02 / norm, gradients)) / 0.02
    assert slope.item() == pytest.approx(norm.item(), rel=0.01)


def test_replayed_experts_are_followed(checkpoint):
    model, (batch,) = with_lora(checkpoint()), batches()
    given = [replace(batch, experts_LTK=torch.rand(2, len(batch.input_ids_T), 4).topk(2).indices)]
    tiny.assert_close(results(streamed(model)[0], given), results(model, given))


@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v2", "nemotron_h"])
@pytest.mark.parametrize("group", [0, 1])
def test_decoding_gives_the_same_tokens(checkpoint, family, group):
    model, prompt = with_lora(checkpoint(family)), tiny.token_ids(1, 19)
    expected = moezoo.generate(model, prompt, max_new_tokens=5)
    tiny.assert_close(moezoo.generate(streamed(model, group=group)[0], prompt, max_new_tokens=5), expected)


def test_a_prompt_goes_in_tiles(checkpoint):
    copy, sizes = streamed(moezoo.from_pretrained(checkpoint()).requires_grad_(False))[0], []
    copy.layers[0].register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    moezoo.generate(copy, tiny.token_ids(2, 19), max_new_tokens=1)
    assert sizes == [8, 8, 3, 8, 8, 3]


def test_decoding_reads_only_the_chosen_experts(checkpoint):
    model, prompt = moezoo.from_pretrained(checkpoint()).requires_grad_(False), tiny.token_ids(1, 1)
    copy, reads = streamed(model)
    moezoo.generate(copy, prompt, max_new_tokens=1)
    chosen = model(prompt, output_router_logits=True).router_logits[1][0].topk(2).indices.tolist()
    assert {row for name, row in reads if name == "layers.1.mlp.experts.down"} == set(chosen)
