"""Options that several commands share."""

import tomllib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import click

from moezoo.console import warn
from moezoo.errors import UsageError, some
from moezoo.recipe import Recipe

_TEXT_KEYS = ("model.name", "data.train", "data.eval", "data.template", "output.dir", "data.encoding")


def _value(text: str) -> Any:
    """A TOML value, forgiving the quotes that a shell removes."""
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {text}")["value"]
    if "," in text or text.startswith("["):
        return [_value(part.strip()) for part in text.strip("[]").split(",") if part.strip()]
    with suppress(ValueError):
        return float(text)
    return {"True": True, "False": False}.get(text, text)


def read_overrides(settings: Iterable[str]) -> dict[str, Any]:
    overrides = {}
    for setting in settings:
        key, equals, text = map(str.strip, setting.partition("="))
        if not equals:
            raise UsageError(f"--set takes KEY=VALUE, as in --set optimizer.lr=1e-4, not {setting!r}.")
        value = _value(text)
        is_list_of_files = key in ("data.train", "data.eval") and text.startswith("[") and text.endswith("]")
        is_text = (key in _TEXT_KEYS or key.endswith("_column")) and not is_list_of_files
        overrides[key] = text if is_text and not isinstance(value, str) else value
    return overrides


def settings(overrides: dict[str, Any], *used: str) -> Recipe:
    """The recipe of a command that does not train. It reads the `used` keys, and model.name."""
    recipe = Recipe.load("full", overrides=overrides)
    if idle := overrides.keys() - {"model.name", *used}:
        warn(f"This command does not use {some(idle)}.")
    return recipe


set_option = click.option(
    "--set",
    "overrides",
    metavar="KEY=VALUE",
    multiple=True,
    callback=lambda context, option, settings: read_overrides(settings),
    help="Set a recipe key. Repeatable.",
)
DATA_HELP = "JSON Lines, JSON, CSV, TSV, Parquet or text; a glob in quotes; an hf://datasets/ path. Repeatable."
adapter_option = click.option("--adapter", metavar="DIR", help="A PEFT adapter, or a LoRA run, to put on the model.")
