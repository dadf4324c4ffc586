"""From examples to steps and packed micro-batches."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moezoo.data import batching
from moezoo.data.examples import Examples
from moezoo.errors import DataError, UsageError
from moezoo.recipe import DataSettings, Recipe, TrainSettings
from moezoo.train.datasets import read_datasets
from tests import tiny
from tests.data import templates


def numbered(lengths):
    return Examples.of([[number] * length] * 2 for number, length in enumerate(lengths, 1))


LENGTHS = st.lists(st.integers(2, 50), min_size=1, max_size=40)


@given(LENGTHS, st.integers(50, 200), st.integers(1, 4))
def test_packing_loses_repeats_and_splits_nothing(lengths, limit, ranks):
    shares = [batching.micro_batches(numbered(lengths), limit, rank, ranks) for rank in range(ranks)]
    batches = [batch for share in shares for batch in share]
    documents = [ids.tolist() for batch in batches for ids in batch.input_ids_T[: batch.tokens].split(batch.lengths)]
    assert sorted(documents) == [example.input_ids.tolist() for example in numbered(lengths)]
    assert len({len(share) for share in shares}) == 1
    assert all(len(batch.input_ids_T) <= limit for batch in batches)
    assert sum(len(batch.targets_N) for batch in batches) == sum(lengths) - len(lengths)


@given(LENGTHS, st.integers(50, 300), st.integers(0, 2**63 - 1))
def test_an_epoch_has_each_example_once_in_steps_within_the_batch(lengths, batch_tokens, seed):
    steps = batching.plan_steps(numbered(lengths), TrainSettings(epochs=2, batch_tokens=batch_tokens, seed=seed))
    second = 1 + next(index for index, step in enumerate(steps) if step.ends_epoch)
    for epoch in (steps[:second], steps[second:]):
        assert sorted(x.input_ids[0] for step in epoch for x in step.examples) == list(range(1, len(lengths) + 1))
    assert all(0 < step.tokens <= batch_tokens for step in steps)


def test_a_seed_always_means_the_same_order():
    steps = batching.plan_steps(numbered([2] * 5), TrainSettings(steps=3, batch_examples=3, seed=7))
    assert [[int(x.input_ids[0]) for x in step.examples] for step in steps] == [[5, 3, 1], [4, 2], [5, 3, 2]]


def test_padding_is_under_two_percent_at_gsm8ks_lengths():
    lengths = np.random.default_rng(0).lognormal(5.5, 0.3, 2000).astype(int)
    steps = batching.epoch_steps(numbered(lengths), TrainSettings(), 0)
    computed = [len(batch.input_ids_T) for step in steps for batch in batching.micro_batches(step.examples, 4096)]
    assert computed == [
        batching.padded(size, 4096) for step in steps for size in batching.real_tokens(step.examples, 4096, 1, False)
    ]
    assert 0.98 < lengths.sum() / sum(computed) <= 1


@pytest.mark.parametrize("seed", range(6))
def test_duplicates_and_the_pieces_of_a_chat_stay_on_one_side(encoder, seed):
    def chat(*questions):
        answer = {"role": "assistant", "content": "B", "reasoning": "why"}
        return [turn for question in questions for turn in ({"role": "user", "content": question}, answer)]

    # Chats that start alike share their first piece. Each capital letter so marks one group.
    records = [*(chat(first, then) for first in "CDEF" for then in "xy"), *map(chat, "GGGHHIJKLM")]
    settings = DataSettings(train=str(tiny.write_lines(Path("a.jsonl"), records)), eval_fraction=0.3)
    made = encoder(own=templates.FORGETS_THOUGHTS)
    _, *sides, _ = read_datasets(Recipe(data=settings, train=TrainSettings(seed=seed)), made)
    trained, held = ([made.tokenizer.decode(x.input_ids).split("\n")[1] for x in side] for side in sides)
    assert len(trained) + len(held) == 26 and 5 <= len(held) <= 8 and set(trained).isdisjoint(held)


def test_examples_that_are_each_their_own_group_are_held_out_in_the_seeds_order():
    assert set(np.flatnonzero(batching.held_out_mask(np.arange(20), 0.2, 7))) == set(batching.shuffled(20, 7)[:4])
    assert batching.held_out_mask(np.array([0, 0, 0, 3, 3]), 0.1, 7).tolist() == [False] * 3 + [True] * 2
    with pytest.raises(DataError, match="holds out all 3 examples"):
        batching.held_out_mask(np.zeros(3, int), 0.5, 7)


@pytest.mark.parametrize("settings", [{"epochs": 2000, "batch_examples": 1}, {"steps": 10**6, "batch_tokens": 2000}])
def test_a_plan_too_large_to_hold_is_refused(settings):
    with pytest.raises(UsageError, match="A run may have 1,000,000 steps and 200,000,000 examples"):
        batching.plan_steps(numbered([2] * 1000), TrainSettings(**settings))
