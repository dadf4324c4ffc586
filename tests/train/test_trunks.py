"""A start that several micro-batches have in common is computed once, and changes no result."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import moezoo
from moezoo.data import batching
from moezoo.data.examples import Examples
from moezoo.nn.transforms import set_recompute
from moezoo.spec import BalanceSpec
from moezoo.train import trunks
from tests import tiny

START = tiny.token_ids(1, 70)[0].tolist()


@pytest.fixture
def any_trunk(monkeypatch):
    monkeypatch.setattr(trunks, "PASS_TOKENS", 0)


def packed(*rows):
    return batching.pack(Examples.of((row, row) for row in rows), 4096, shares=bool(rows))


def results(model, batches, trunk):
    found = []
    for batch in batches:
        summed, routed = (trunk or model).apply_loss(batch, lambda x, batch=batch: model.summed_loss(batch, x))
        loss = summed / batch.tokens
        if routed is not None:
            loss = loss + routed.loss(model.spec.balance, routed.counts_LE / batch.tokens, batch.tokens, 2)
        (trunk.backward if trunk else torch.Tensor.backward)(loss)
        found.append([loss, *(routed or ())])
    if trunk:
        trunk.finish()
    gradients = [each.grad for each in tiny.trained(model)]
    model.zero_grad()
    return found, gradients


def check_same(model):
    # The second forks at the trunk's very end, and the last has one document.
    batches = [packed([*START, 5, 6], [*START, 7]), packed([*START[:64], 8, 9], [*START, 4]), packed([*START, 3, 3])]
    plain, group = trunks.by_trunk(batches)
    assert (plain.batches, group.saved_tokens) == ([], 128)
    tiny.assert_close(results(model, batches, trunks.Trunk(model, group)), results(model, batches, None))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_losses_counts_and_gradients_are_those_of_whole_micro_batches(checkpoint, any_trunk, family):
    check_same(moezoo.from_pretrained(checkpoint(family)))


@pytest.mark.parametrize("recompute", ["selective", "full"])
@pytest.mark.parametrize("family", ["qwen2_moe", "qwen3_next"])
def test_recomputation_may_begin_in_a_step_whose_compiler_fails(checkpoint, any_trunk, family, recompute):
    model = moezoo.from_pretrained(checkpoint(family))
    model.spec = replace(model.spec, balance=BalanceSpec("document"))
    set_recompute(model.blocks, recompute)
    check_same(model)


def test_each_long_start_gets_its_own_trunk_and_a_short_one_none():
    def starting(prompt, length):
        return packed([1] * 64 + [prompt] * length + [9])

    batches = [starting(3, 700), starting(5, 40), starting(4, 600), starting(2, 700), packed([7, 8], [9, 9])]
    batches += [starting(3, 800), starting(4, 600), starting(4, 600), starting(5, 40), packed()]
    places = {id(batch): place for place, batch in enumerate(batches)}
    groups = [(sorted(places[id(each)] for each in group), tokens) for group, tokens in trunks.by_trunk(batches)]
    assert groups == [([1, 3, 4, 8, 9], 0), ([0, 5], 736), ([2, 6, 7], 640)]


def test_a_trunk_ends_where_replayed_experts_differ(any_trunk):
    first = replace(packed([*START, 1]), experts_LTK=torch.zeros(2, 96, 2))
    second = replace(first, experts_LTK=first.experts_LTK.index_fill(1, torch.tensor(40), 1))
    assert trunks.by_trunk([first, second])[1].trunk_tokens == 32


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [("full", {}), ("lora", {"lora__layers": [1]}), ("esft", {}), ("dpo", {})],
)
def test_a_run_gives_the_same_and_counts_the_start_once(train, any_trunk, recipe, settings):
    def record(first, last):
        return {"input_ids": [*START[:64], first, *[last] * 11], "labels": [-100] * 65 + [last] * 11}

    records = [record(number, 20 + number) for number in range(8)]
    if recipe == "dpo":
        prompt = "You are brief, and you answer in a word or two, whatever is asked. " * 2
        records = [{"prompt": f"{prompt}{n} plus {n}?", "chosen": f"{2 * n}", "rejected": "no"} for n in range(8)]
    data = tiny.write_lines(Path("long.jsonl"), records)
    settings = settings | {"data__train": data, "train__steps": 2}
    shared = train(recipe, train__micro_batch_tokens=224 if recipe == "dpo" else 96, **settings)
    plain = train(recipe, train__share_prefixes=False, **settings)
    tiny.assert_close(tiny.outcome(shared), tiny.outcome(plain))
    computed = tiny.read_lines(shared / "metrics.jsonl")[0]["computed_tokens"]
    assert computed < 2 * 224 if recipe == "dpo" else computed == 64 + 8 * 12
