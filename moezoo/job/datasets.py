"""Reads a run's data, and divides it into examples to train on and examples to evaluate on.  N examples."""

import numpy as np
from numpy.typing import NDArray

from moezoo.console import warn
from moezoo.data.batching import held_out_mask
from moezoo.data.cache import Data, load_data
from moezoo.data.encoder import Encoder
from moezoo.data.examples import Examples
from moezoo.errors import DataError
from moezoo.ranks import exchange, leaders_first
from moezoo.recipe import Recipe


def read_datasets(recipe: Recipe, encoder: Encoder) -> tuple[Data, Examples, Examples, Data | None]:
    """Returns the training data, its examples to train on, the held-out examples, and the data of `data.eval`."""
    settings = recipe.data
    data, *others = leaders_first(
        lambda: [load_data(files, encoder) for files in (settings.train, settings.eval) if files]
    )
    if len(set(exchange(tuple(each.digest for each in (data, *others))))) > 1:
        raise DataError("The ranks do not all see the same data. Give each node the same files and the same model.")
    encoder.warn_past_context(data.examples)
    if others:
        if shared := int(np.isin(others[0].hashes_N, data.hashes_N).sum()):
            warn(
                f"{shared:,} of {len(others[0].examples):,} evaluation examples also occur in the training data, "
                "so the evaluation loss will look better than it is."
            )
        return data, data.examples, others[0].examples, others[0]
    if not settings.eval_fraction:
        return data, data.examples, data.examples[:0], None
    held_N = held_out_mask(_groups(data), settings.eval_fraction, recipe.train.seed)
    return data, data.examples[~held_N], data.examples[held_N], None


def by_name(data: Data) -> dict[str, Examples]:
    """Divides the examples by their sources' names, leaving out a source that has none."""
    names = [source.path for source in data.sources]
    firsts_N = np.array([names.index(name) for name in names])[data.sources_N]
    return {names[number]: data.examples[firsts_N == number] for number in np.unique(firsts_N)}


def _groups(data: Data) -> NDArray[np.int64]:
    """Numbers the examples so that duplicates, and the pieces of one chat, have the same number."""
    groups_N = np.arange(len(data.examples))
    ties = np.unique(data.hashes_N, return_inverse=True)[1], groups_N - data.entries["piece"]
    while True:
        before_N = groups_N
        for tie_N in ties:
            lowest_N = np.full(len(tie_N), len(tie_N))
            np.minimum.at(lowest_N, tie_N, groups_N)
            groups_N = lowest_N[tie_N]
        if np.array_equal(groups_N, before_N):
            return groups_N
