"""From examples to steps and packed micro-batches."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from moezoo.data import batching
from moezoo.data.examples import Examples
from moezoo.recipe import TrainSettings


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
    assert computed == [size for step in steps for size in batching.computed_tokens(step.examples, 4096)]
    assert 0.98 < lengths.sum() / sum(computed) <= 1
