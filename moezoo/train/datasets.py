"""Reads a run's data, and divides it into examples to train on and examples to evaluate on.  N examples."""

import json
from collections.abc import Collection, Iterator, Mapping, Sized
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moezoo.console import warn
from moezoo.data.batching import held_out_mask
from moezoo.data.cache import Data, keep_records, load_data
from moezoo.data.encoder import Encoder
from moezoo.data.examples import Examples
from moezoo.distributed.sync import exchange, leaders_first
from moezoo.errors import DataError, UsageError
from moezoo.recipe import Recipe, changed

Records = Collection[Any]  # dicts in a sequence, or a `datasets.Dataset`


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


def with_records(recipe: Recipe, data: Records | None, eval_data: Records | None) -> Recipe:
    """Writes records from Python to files in the cache, so that a run reads and resumes them as any other data."""
    if eval_data is not None and recipe.data.eval_fraction:
        raise UsageError("Give eval_data or set data.eval_fraction, not both.")
    for name, key, records in (("data", "data.train", data), ("eval_data", "data.eval", eval_data)):
        if records is not None:
            recipe = changed(recipe, {key: str(keep_records(_lines(records, name, key), f"{name}.jsonl"))})
    return recipe


def _lines(records: Records, name: str, key: str) -> Iterator[str]:
    if isinstance(records, str | bytes | Path):
        raise UsageError(f"{name} takes records. Name a file in the recipe, as {key}.")
    if isinstance(records, Mapping) or not isinstance(records, Sized):
        fix = 'Choose a split, as in dataset["train"].' if isinstance(records, Mapping) else "Make a list of it."
        raise UsageError(f"{name} takes a sequence of dicts or a Dataset, not a {type(records).__name__}. {fix}")
    for number, record in enumerate(records, 1):
        try:
            if not isinstance(record, Mapping | list | tuple):
                raise TypeError(f"it is a {type(record).__name__}, and a record is a dict")
            yield json.dumps(record, default=_plain)
        except (TypeError, ValueError, RecursionError) as error:
            raise DataError(f"{name}, record {number}: {error}.") from None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, date):
        return value.isoformat()
    if hasattr(value, "tolist"):  # an array or a tensor
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}, which is no text, number, list or dict. Remove that column")
