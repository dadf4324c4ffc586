"""Takes records from Python. They become a file in the cache, so that a run reads and resumes them as any other."""

import json
from collections.abc import Collection, Iterator, Mapping, Sized
from datetime import date
from pathlib import Path
from typing import Any

from moezoo.data.cache import keep_records
from moezoo.errors import DataError, UsageError
from moezoo.recipe import Recipe, changed

Records = Collection[Any]  # dicts in a sequence, or a `datasets.Dataset`


def with_records(recipe: Recipe, data: Records | None, eval_data: Records | None) -> Recipe:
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
