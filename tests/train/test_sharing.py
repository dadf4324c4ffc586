"""Computing shared prefixes once changes no result, and saves what it says."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moezoo
from moezoo.data import batching
from moezoo.data.examples import Examples
from moezoo.distributed.world import World
from moezoo.inference import evaluate
from moezoo.nn.decoder import Decoder
from moezoo.plan.layers import weight_flops
from moezoo.run.metrics import Utilization
from moezoo.spec import BalanceSpec
from tests import tiny
from tests.runs import rewind


def examples_of(records):
    return Examples.of((record["input_ids"], record["labels"]) for record in records)


def distinct_prefixes(rows):
    return len({tuple(row[:stop]) for row in rows for stop in range(1, len(row) + 1)})


def sums_and_gradients(model, examples, share):
    (batch,) = batching.micro_batches(examples, 1024, share=share)
    summed, routed = model.loss_sums(batch)
    loss, sums = summed / examples.label_tokens, []
    if routed is not None:
        load = routed.counts_LE / batch.tokens
        sums = [*routed, aux := routed.loss(model.spec.balance, load, batch.tokens, len(examples))]
        loss = loss + aux
    return loss, sums, torch.autograd.grad(loss, tiny.trained(model))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_losses_counts_and_gradients_are_those_without_sharing(checkpoint, family):
    model, examples = moezoo.from_pretrained(checkpoint(family)), examples_of(tiny.related_records(12))
    tiny.assert_close(*(sums_and_gradients(model, examples, share) for share in (True, False)))


@pytest.mark.parametrize("scope", ["model", "layer", "document"])
def test_each_balance_loss_counts_a_token_once_for_each_example(checkpoint, scope):
    model, examples = moezoo.from_pretrained(checkpoint()), examples_of(tiny.related_records(20, seed=1))
    model.spec = replace(model.spec, balance=BalanceSpec(scope))
    tiny.assert_close(*(sums_and_gradients(model, examples, share) for share in (True, False)))


def test_routing_statistics_are_those_without_sharing(checkpoint):
    model, examples = moezoo.from_pretrained(checkpoint()), examples_of(tiny.related_records(12))
    world = World(torch.device("cpu"))
    usages = [
        evaluate.measure_routing(model, examples, world, 64, choices=True, share=share) for share in (True, False)
    ]
    tiny.assert_close(*((usage.load_LE, usage.mass_LE, usage.choices_LT.sort().values.double()) for usage in usages))


ROWS = st.lists(st.lists(st.sampled_from([1, 256]), min_size=1, max_size=12), min_size=1, max_size=30)


@given(ROWS, st.integers(12, 80), st.integers(1, 4))
def test_micro_batches_keep_to_their_limit_and_lose_nothing(rows, limit, ranks):
    examples = Examples.of((row, row) for row in rows)
    parts = [batching.micro_batches(examples, limit, rank, ranks, share=True) for rank in range(ranks)]
    batches = [batch for part in parts for batch in part]
    assert len({len(part) for part in parts}) == 1
    assert all(len(batch.input_ids_T) <= limit for batch in batches)
    assert sorted(length for batch in batches for length in batch.lengths) == sorted(map(len, rows))
    if ranks == 1 and distinct_prefixes(rows) <= limit:
        assert [batch.computed_tokens for batch in batches] == [distinct_prefixes(rows)]


@pytest.mark.parametrize(("limit", "ranks"), [(150, 1), (100, 4), (1000, 8)])
def test_examples_that_share_go_together_and_ranks_get_equal_work(limit, ranks):
    rows = [[0] * 5 + [prompt] * 50 + [answer] * 10 for prompt in range(1, 9) for answer in range(10, 14)]
    random.Random(0).shuffle(rows)
    assert batching.real_tokens(Examples.of((row, row) for row in rows), limit, ranks, "auto") == [95] * 8


def test_auto_does_not_share_a_first_token_alone():
    examples = Examples.of(([0] + [number] * 99,) * 2 for number in range(1, 5))
    assert [batching.real_tokens(examples, 400, 1, share) for share in ("auto", True)] == [[400], [397]]


def test_saved_flops_are_those_of_the_examples_that_are_not_computed(checkpoint):
    utilization = Utilization(moezoo.from_pretrained(checkpoint()), torch.device("cpu"), "float32", 1)
    rows = [list(range(length)) for length in (9, 20, 14)]
    examples = Examples.of((row, row) for row in rows)
    saved = utilization.saved_flops(batching.micro_batches(examples, 64, share=True))
    assert saved == utilization.flops(batching.Step(examples[[0, 2]], False))


def test_saved_flops_count_the_rows_that_the_last_block_skips(checkpoint):
    model = moezoo.from_pretrained(checkpoint())
    [batch] = batching.micro_batches(Examples.of([(list(range(20)), [-100] * 15 + [1] * 5)]), 64)
    saved = Utilization(model, torch.device("cpu"), "float32", 1).saved_flops([batch.for_labels()])
    assert saved == 15 * weight_flops(model.blocks[-1].mlp)


@pytest.fixture
def data(tmp_path):
    return tiny.write_lines(tmp_path / "train.jsonl", tiny.related_records(12))


def test_a_run_gives_the_same_and_says_what_it_saves(train, command, checkpoint, data, capsys):
    settings = {"data__eval": data, "train__steps": 2, "output__save_every": 1, "train__recompute": "full"}
    shared, plain = train("lora", **settings), train("lora", train__share_prefixes=False, **settings)
    expected = tiny.outcome(plain)
    tiny.assert_close(tiny.outcome(shared), expected)
    rows = [record["input_ids"] for record in tiny.read_lines(data)]
    tokens, computed = sum(map(len, rows)), distinct_prefixes(rows)
    firsts = [tiny.read_lines(run / "metrics.jsonl")[0] for run in (shared, plain)]
    assert [(line["tokens"], line["computed_tokens"]) for line in firsts] == [(tokens, computed), (tokens, tokens)]
    saving = f"saves {1 - computed / tokens:.1%} of the tokens"
    assert saving in capsys.readouterr().err
    assert saving in command("data", data, "--model", checkpoint(), "--set=train.batch_tokens=16384").out

    rewind(plain, 1)
    tiny.assert_close(tiny.outcome(train("lora", resume=True, output__dir=plain, **settings)), expected)


@pytest.mark.parametrize(("prompt", "computed"), [(20, 12 * 23), (200, 200 + 12 * 3)])
def test_a_hybrid_shares_only_what_outweighs_a_chunk_for_each_branch(
    train, command, checkpoint, monkeypatch, prompt, computed
):
    data = tiny.write_lines(Path("forks.jsonl"), [{"input_ids": [7] * prompt + [n] * 3} for n in range(10, 22)])
    seen, apply = [], Decoder.apply_loss
    monkeypatch.setattr(Decoder, "apply_loss", lambda *given: seen.append(given[1].computed_tokens) or apply(*given))
    train("lora", "qwen3_next", data__train=data, train__steps=1)
    command("eval", checkpoint("qwen3_next"), "--data", data)
    assert seen == [computed] * 2


def test_dropout_turns_sharing_off(train, capsys):
    (line,) = tiny.read_lines(train("lora", lora__dropout=0.1) / "metrics.jsonl")
    assert line["computed_tokens"] == line["tokens"] and "off, because of lora.dropout" in capsys.readouterr().err
    with pytest.raises(moezoo.MoezooError, match=r"share_prefixes is true, but lora\.dropout"):
        train("lora", lora__dropout=0.1, train__share_prefixes=True)
