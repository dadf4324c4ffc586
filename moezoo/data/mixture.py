"""Draws an epoch's examples from several files, each by its weight.  N examples."""

import numpy as np

from moezoo.data.batching import MOST_EXAMPLES, shuffled
from moezoo.data.cache import Data
from moezoo.data.examples import Examples
from moezoo.errors import UsageError


def drawn(data: Data, examples: Examples, seed: int, epoch: int) -> Examples:
    """Returns an epoch's draw from `examples`, which are some of the data's.

    The epochs go round each source in one seeded order, so a fractional weight favours no example for long.
    """
    if all(source.weight == 1 for source in data.sources):
        return examples
    sources_N, chosen = data.sources_of(examples), []
    if sum(source.weight * (sources_N == n).sum() for n, source in enumerate(data.sources)) > MOST_EXAMPLES:
        raise UsageError(f"The weights in data.train give an epoch over {MOST_EXAMPLES:,} examples. Lower them.")
    for number, source in enumerate(data.sources):
        if len(own := np.flatnonzero(sources_N == number)):
            count = max(1, round(source.weight * len(own)))
            turns = np.arange(epoch * count, (epoch + 1) * count) % len(own)
            chosen.append(np.sort(own[shuffled(len(own), seed, number, 1)[turns]]))
    return examples[np.concatenate(chosen)]
