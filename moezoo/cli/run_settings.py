"""The settings with which a run read its data, for the commands that are given its result."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import islice
from pathlib import Path
from tempfile import gettempdir

from moezoo.checkpoint import Manifest, listed
from moezoo.console import say, warn
from moezoo.data.files import is_pipe, locate, parse_json
from moezoo.data.messages import fold
from moezoo.data.prompts import PromptShapes
from moezoo.data.reader import Reader
from moezoo.data.records import Shapes
from moezoo.errors import DataError
from moezoo.hf.source import CHECKPOINT_MANIFEST, RECIPE_FILE, Source
from moezoo.recipe import DataSettings, Recipe, changed, data_files, value_of
from moezoo.recipe_file import as_toml
from moezoo.tokenizer.templates import BUILT_IN

LOSS_KEYS = ("data.max_length", "data.on_long", "data.on_error")
MODEL_KEYS = ("model.dtype", "model.quantize")
_COLUMNS = ("data.prompt_column", "data.completion_column", "data.messages_column", "data.text_column")
_FIRST_RECORDS = 100  # of a file, which show whether it has the run's columns


def as_in_run(recipe: Recipe, name: str, files: Sequence[str], more: Sequence[str] = ()) -> Recipe:
    """Takes the template, the columns and `more` keys from the run that `name` is, unless the user has set them."""
    folder = Path(name).expanduser().absolute()
    folder = folder.parent if folder.name == "final" else folder
    if not ((folder / "final").is_dir() and (folder / RECIPE_FILE).is_file()):
        return recipe
    return _as_in(Recipe.load(folder / RECIPE_FILE), recipe, files, more)


def as_in_checkpoint(recipe: Recipe, manifest: Manifest, files: Sequence[str], more: Sequence[str] = ()) -> Recipe:
    """Weights that trained in place also keep the run's dtype, as rounding them to a narrower one can undo the run."""
    return _as_in(manifest.recipe, recipe, files, [*more, *["model.dtype"] * (not manifest.recipe.lora)])


def _as_in(run: Recipe, recipe: Recipe, files: Sequence[str], more: Sequence[str]) -> Recipe:
    keys = [*(["data.system_column", *_columns_in(files, run.data)] if files else []), *more]
    keys += ["data.template"] * (run.data.template in BUILT_IN)  # the result has a copy of a file, which may have moved
    own = {Path(file.path).name for file in (*data_files(run.data.train), *data_files(run.data.eval))}
    keys += ["data.encoding"] * bool(files and all(Path(file).name in own for file in files))
    values = {key: value_of(run, key) for key in keys if not _is_set(recipe, key)}
    if not run.lora:  # only an adapter's base is stored as it was in training
        values.pop("model.quantize", None)
    values["data.template_options"] = run.data.template_options | recipe.data.template_options
    if values := {key: value for key, value in values.items() if value != value_of(recipe, key)}:
        say("As in the run: " + ", ".join(f"{key} = {as_toml(value)}" for key, value in values.items()))
    if run.grpo and run.grpo.has_tools:
        warn(
            "The run trained with tools, and this command does not run them. To score whole episodes, give moezoo "
            "train a data.eval, and read eval_reward."
        )
    return changed(recipe, values)


def date_of_run(source: Source) -> datetime:
    """Returns the date that a template printed in the run whose result this is, or else today's."""
    result = (source.adapter or source.base).folder
    for checkpoint in listed(result.parent / "checkpoints").values() if result.name == "final" else ():
        with suppress(OSError, ValueError, LookupError, TypeError):
            return datetime.fromisoformat(json.loads((checkpoint / CHECKPOINT_MANIFEST).read_bytes())["started"])
    return datetime.now()


def _is_set(recipe: Recipe, dotted: str) -> bool:
    table, key = dotted.split(".")
    return key in getattr(recipe, table).model_fields_set


def _columns_in(files: Sequence[str], run: DataSettings) -> list[str]:
    """Returns the keys of the run's columns, unless the files have others. Those are then read as usual."""
    named = {key: fold(name) for key in _COLUMNS if (name := getattr(run, key.removeprefix("data.")))}
    if not named or any(map(is_pipe, files)):
        return list(named)
    found = {fold(key) for keys in first_keys(files, PromptShapes(run), run.encoding) for key in keys}
    present = [key for key, name in named.items() if name in found or name.partition(".")[0] in found]
    return present if not present or present == ["data.prompt_column"] else list(named)


def first_keys(files: Sequence[str], shapes: Shapes, encoding: str) -> Iterator[tuple[str, ...]]:
    """Yields the keys of each file's first records. Faults are left to the pass that reads them all."""
    for file in locate(files, Path(gettempdir())):
        with suppress(DataError):  # as for a table with no such header
            for _, raw in islice(Reader(file, shapes, encoding), _FIRST_RECORDS):
                with suppress(DataError):
                    if isinstance(record := parse_json(raw) if isinstance(raw, str) else raw, dict):
                        yield tuple(record)
