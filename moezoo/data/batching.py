"""Groups examples into steps, and packs a step into micro-batches for each rank.

Which examples make a step depends on the data, the seed and the batch size alone.
"""

import heapq
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import torch

from moezoo.data.examples import Example
from moezoo.errors import DataError
from moezoo.nn.batch import Batch
from moezoo.recipe import TrainSettings

LENGTH_MULTIPLE = 32  # keeps the set of GEMM shapes small


class Step(NamedTuple):
    examples: list[Example]
    ends_epoch: bool

    @property
    def tokens(self) -> int:
        return sum(len(example.input_ids) for example in self.examples)

    @property
    def label_tokens(self) -> int:
        return sum(example.label_tokens for example in self.examples)


def _shuffled(length: int, *seeds: int) -> list[int]:
    # RandomState's stream is frozen, so a seed means the same order under every version of NumPy.
    return np.random.RandomState(np.array(seeds, np.uint64).view(np.uint32)).permutation(length).tolist()


def hold_out(examples: list[Example], fraction: float, seed: int) -> tuple[list[Example], list[Example]]:
    held = set(_shuffled(len(examples), seed)[: max(1, round(fraction * len(examples)))])
    if len(held) == len(examples):
        raise DataError(f"data.eval_fraction = {fraction} holds out all {len(held)} examples. Lower it, or add data.")
    return [x for index, x in enumerate(examples) if index not in held], [examples[index] for index in sorted(held)]


def runs_within(examples: Sequence[Example], tokens: int) -> Iterator[list[Example]]:
    """Consecutive examples, as many at a time as fit in `tokens`."""
    start, used = 0, 0
    for index, example in enumerate(examples):
        if used and used + len(example.input_ids) > tokens:
            yield list(examples[start:index])
            start, used = index, 0
        used += len(example.input_ids)
    yield list(examples[start:])


def epoch_steps(examples: list[Example], settings: TrainSettings, epoch: int) -> list[Step]:
    order = [examples[index] for index in _shuffled(len(examples), settings.seed, epoch)]
    if size := settings.batch_examples:
        groups = [order[start : start + size] for start in range(0, len(order), size)]
    else:
        groups = list(runs_within(order, settings.batch_tokens))
    return [Step(group, group is groups[-1]) for group in groups]


def plan_steps(examples: list[Example], settings: TrainSettings) -> list[Step]:
    steps: list[Step] = []
    for epoch in count():
        if len(steps) >= settings.steps if settings.steps else epoch == settings.epochs:
            break
        steps += epoch_steps(examples, settings, epoch)
    return steps[: settings.steps]


def micro_batches(examples: Sequence[Example], limit: int, rank: int = 0, ranks: int = 1) -> list[Batch]:
    """This rank's share, in batches of at most `limit` tokens. All ranks get as many, so some may be all filler."""
    longest_first = sorted(examples, key=lambda example: -len(example.input_ids))
    assert len(longest_first[0].input_ids) <= limit
    rounds = -(-sum(len(example.input_ids) for example in examples) // (limit * ranks))
    while (bins := _spread(longest_first, rounds * ranks, limit)) is None:
        rounds += 1
    return [_pack(group, limit) for group in bins[rank::ranks]]


def _spread(longest_first: list[Example], number: int, limit: int) -> list[list[Example]] | None:
    """Each example goes to the emptiest bin, which keeps the ranks equally busy. None if a bin overflows."""
    bins: list[list[Example]] = [[] for _ in range(number)]
    loads = [(0, index) for index in range(number)]
    for example in longest_first:
        load, index = loads[0]
        if load + len(example.input_ids) > limit:
            return None
        heapq.heapreplace(loads, (load + len(example.input_ids), index))
        bins[index].append(example)
    return bins


def _pack(examples: list[Example], limit: int) -> Batch:
    lengths = [len(example.input_ids) for example in examples]
    ids, labels = (torch.from_numpy(np.concatenate([np.empty(0, np.int32), *(x[i] for x in examples)])) for i in (0, 1))
    size = max(len(ids) + -len(ids) % LENGTH_MULTIPLE, LENGTH_MULTIPLE)
    return Batch.pack(ids, labels, lengths, min(size, limit))
