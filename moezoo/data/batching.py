"""Groups examples into steps, and packs a step into micro-batches for each rank.

Which examples make a step depends on the data, the seed and the batch size alone.  N examples.
"""

import heapq
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from moezoo.console import progress
from moezoo.data.cache import Data
from moezoo.data.examples import Examples, grouped, least_savings, shared_lengths, tree_order, worth_sharing
from moezoo.errors import DataError, UsageError
from moezoo.recipe import MAX_STEPS, USUAL_BATCH, Share, TrainSettings

if TYPE_CHECKING:
    from moezoo.nn.batch import Batch

GPU_TOKENS, CPU_TOKENS = 4096, 2048  # in the usual micro-batch
ENOUGH_STEPS = 128  # an epoch, which the default batch gives wherever the data has as many examples
USUAL_PROMPTS, ENOUGH_SAMPLINGS = 8, 64  # prompts a step and steps an epoch, where the model writes the answers
LENGTH_MULTIPLE = 32  # keeps the set of GEMM shapes small
MAX_EXAMPLES = 200_000_000  # over all epochs, as the plan holds 24 bytes for each
_ROUNDS = 16  # of micro-batches that are packed at a time, where there are no steps
_WORTH_SHARING = 0.02  # of a step's tokens. Less would not pay for the costlier attention over a tree


@dataclass(frozen=True)
class Step:
    examples: Examples
    ends_epoch: bool
    # Where a model sampled the examples: more keys for the step's line, a few answers to keep, and the time it took.
    metrics: dict[str, Any] = field(default_factory=dict)
    samples: Iterable[dict[str, Any]] = ()
    seconds: float = 0.0

    @property
    def tokens(self) -> int:
        return self.examples.tokens

    @property
    def label_tokens(self) -> int:
        return self.examples.label_tokens


def seeded(*seeds: int) -> np.random.RandomState:
    # RandomState's stream is frozen, so a seed means the same draws under every version of NumPy.
    return np.random.RandomState(np.array(seeds, np.uint64).view(np.uint32))


def shuffled(length: int, *seeds: int) -> NDArray[np.int64]:
    return seeded(*seeds).permutation(length)


def held_out_mask(groups_N: NDArray[np.int64], fraction: float, seed: int) -> NDArray[np.bool_]:
    """Draws whole groups up to a share of the examples, or the smallest group if each is larger than that."""
    sizes, drawn_N = np.bincount(groups_N), groups_N[shuffled(len(groups_N), seed)]
    held, room = set(), max(1, round(fraction * len(groups_N)))
    for group in drawn_N.tolist():
        if group not in held and sizes[group] <= room:
            held.add(group)
            room -= sizes[group]
    held_N = np.isin(groups_N, list(held) or drawn_N[sizes[drawn_N].argmin()])
    if held_N.all():
        raise DataError(
            f"data.eval_fraction = {fraction} holds out all {len(held_N):,} examples, as duplicates and the pieces of "
            "a chat stay together. Lower it, or add data."
        )
    return held_N


def drawn(data: Data, examples: Examples, seed: int, epoch: int) -> Examples:
    """Draws an epoch from `examples`, which are taken from `data`, by the weight of each one's source.

    The epochs go round each source in one seeded order, so a fractional weight favours no example for long.
    """
    if all(source.weight == 1 for source in data.sources):
        return examples
    sources_N, chosen = data.sources_of(examples), []
    if sum(source.weight * (sources_N == n).sum() for n, source in enumerate(data.sources)) > MAX_EXAMPLES:
        raise UsageError(f"The weights in data.train give an epoch over {MAX_EXAMPLES:,} examples. Lower them.")
    for number, source in enumerate(data.sources):
        if len(own := np.flatnonzero(sources_N == number)):
            count = max(1, round(source.weight * len(own)))
            turns = np.arange(epoch * count, (epoch + 1) * count) % len(own)
            chosen.append(np.sort(own[shuffled(len(own), seed, number, 1)[turns]]))
    return examples[np.concatenate(chosen)]


def runs_within(examples: Examples, tokens: int) -> Iterator[Examples]:
    """Yields consecutive examples, as many at a time as fit in `tokens`."""
    ends_N, start = np.cumsum(examples.lengths_N), 0
    while start < len(examples):
        before = ends_N[start] - examples.lengths_N[start]
        stop = max(start + 1, int(ends_N.searchsorted(before + min(tokens, ends_N[-1]), side="right")))
        yield examples[start:stop]
        start = stop


def default_batch(examples: Examples) -> dict[str, int]:
    """Returns the usual batch as a key of [train], or the largest that still gives an epoch enough steps."""
    if not examples.label_tokens:  # they are prompts, whose length says little of what they teach
        return {"batch_examples": max(1, min(USUAL_PROMPTS, len(examples) // ENOUGH_SAMPLINGS))}
    lengths_N = examples.lengths_N

    def is_too_large(tokens: int) -> bool:  # a longer example is one step, however long
        return bool(np.minimum(lengths_N, tokens).sum() < ENOUGH_STEPS * tokens)

    tokens = bisect_right(range(1, USUAL_BATCH + 1), False, key=is_too_large)
    return {"batch_tokens": max(tokens, min(USUAL_BATCH, int(lengths_N.min())))}


def with_batch(settings: TrainSettings, examples: Examples) -> TrainSettings:
    return settings.model_copy(update=default_batch(examples)) if settings.has_default_batch else settings


def epoch_steps(examples: Examples, settings: TrainSettings, epoch: int) -> list[Step]:
    settings, order = with_batch(settings, examples), examples[shuffled(len(examples), settings.seed, epoch)]
    if size := settings.batch_examples:
        groups = [order[start : start + size] for start in range(0, len(order), size)]
    else:
        groups = list(runs_within(order, int(settings.batch_tokens)))
    return [Step(group, group is groups[-1]) for group in groups]


def first_tokens(examples: Examples, seed: int, tokens: int) -> Examples:
    """Returns the first epoch's first examples, with the last one cut so that they have `tokens` in all."""
    order = examples[shuffled(len(examples), seed, 0)]
    room_N = tokens - (np.cumsum(order.lengths_N) - order.lengths_N)
    return Examples.of(
        (ids[:room], labels[:room]) for (ids, labels), room in zip(order[room_N > 0], room_N, strict=False)
    )


def plan_steps(
    examples: Examples, settings: TrainSettings, draw: Callable[[int], Examples] | None = None
) -> list[Step]:
    """Returns a run's steps. `draw` gives the examples of each later epoch, if they differ from the first's."""
    settings = with_batch(settings, examples)
    steps = epoch_steps(examples, settings, 0)
    epochs = settings.steps / len(steps) if settings.steps else settings.epochs
    if (not settings.steps and epochs * len(steps) > MAX_STEPS) or epochs * len(examples) > MAX_EXAMPLES:
        raise UsageError(
            f"A run may have {MAX_STEPS:,} steps and {MAX_EXAMPLES:,} examples over all its epochs, and this has "
            f"about {epochs * len(steps):,.0f} and {epochs * len(examples):,.0f}. Lower train.steps or train.epochs."
        )
    for epoch in count(1):
        if len(steps) >= settings.steps if settings.steps else epoch == settings.epochs:
            break
        steps += epoch_steps(draw(epoch) if draw else examples, settings, epoch)
    return steps[: settings.steps]


def micro_batches(examples: Examples, limit: int, rank: int = 0, ranks: int = 1, share: Share = False) -> list["Batch"]:
    """Packs this rank's part into batches of at most `limit` tokens. Empty ones give every rank the same number."""
    groups, shares = divided(examples, limit, ranks, share)
    return [pack(examples[group], limit, shares) for group in groups[rank::ranks]]


def in_passes(examples: Examples, limit: int, rank: int, ranks: int, title: str, share: Share) -> Iterator["Batch"]:
    """Yields this rank's micro-batches of all the examples, with a progress bar."""
    for rows in in_rounds(examples, limit, ranks, title):
        yield from micro_batches(examples[rows], limit, rank, ranks, share)


def in_rounds(examples: Examples, limit: int, ranks: int, title: str) -> Iterator[slice]:
    """Yields stretches of the examples that are few enough to pack at a time, with a progress bar."""
    stop = 0
    with progress(title, examples.tokens) as advance:
        for run in runs_within(examples, _ROUNDS * limit * ranks):
            yield slice(stop, stop := stop + len(run))
            advance(run.tokens)


def real_tokens(examples: Examples, limit: int, ranks: int, share: Share) -> list[int]:
    """Returns the tokens that each of a step's micro-batches computes, without its padding."""
    groups, shares = divided(examples, limit, ranks, share)
    parts = (examples[group].documents for group in groups)
    return [part.tokens - shares * sum(_shared(part[tree_order(part)])) for part in parts]


def divided(examples: Examples, limit: int, ranks: int, share: Share) -> tuple[list[list[int]], bool]:
    """Returns the indices of the examples in each micro-batch of all the ranks, and whether they share prefixes."""
    if share:
        trunks, lengths_N = examples.trunks()
        order = tree_order(trunks)
        shared = shared_lengths(trunks[order])
        saved = examples.tokens - lengths_N.sum() + sum(worth_sharing(shared, examples.branch_padding))
        if saved > (_WORTH_SHARING * examples.tokens if share == "auto" else 0) or examples.longest() > limit:
            savings = least_savings(shared, examples.branch_padding)
            groups = grouped(lengths_N[order].tolist(), savings, limit, ranks)
            return [[order[index] for index in group] for group in groups], True
    return _bins(examples, limit, ranks), False


def _shared(documents: Examples) -> list[int]:
    return worth_sharing(shared_lengths(documents), documents.branch_padding)


def _bins(examples: Examples, limit: int, ranks: int) -> list[list[int]]:
    longest_first = sorted(enumerate(examples.lengths_N.tolist()), key=lambda example: -example[1])
    assert longest_first[0][1] <= limit
    rounds = -(-examples.tokens // (limit * ranks))
    while (bins := _spread(longest_first, rounds * ranks, limit)) is None:
        rounds += 1
    return bins


def _spread(longest_first: list[tuple[int, int]], number: int, limit: int) -> list[list[int]] | None:
    """Puts each example in the emptiest bin, which keeps the ranks equally busy. Returns None if a bin overflows."""
    bins: list[list[int]] = [[] for _ in range(number)]
    loads = [(0, index) for index in range(number)]
    for example, length in longest_first:
        load, index = loads[0]
        if load + length > limit:
            return None
        heapq.heapreplace(loads, (load + length, index))
        bins[index].append(example)
    return bins


def padded(tokens: int, limit: int) -> int:
    return min(max(tokens + -tokens % LENGTH_MULTIPLE, LENGTH_MULTIPLE), limit)


def pack(examples: Examples, limit: int, shares: bool) -> "Batch":
    """Makes one micro-batch, in which each example may share its start with the one before it."""
    import torch  # only here, so that `moezoo data` starts without it

    from moezoo.nn.batch import Batch

    ids, labels = (torch.from_numpy(np.concatenate([np.empty(0, np.int32), *(x[i] for x in examples)])) for i in (0, 1))
    shared = _shared(examples) if shares else []
    return Batch.pack(ids, labels, examples.lengths_N.tolist(), padded(len(ids) - sum(shared), limit), shared)
