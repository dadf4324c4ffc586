"""Options that several commands share."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import click

from moezoo.console import warn
from moezoo.errors import UsageError, some
from moezoo.recipe import ENCODING_KEYS, KEYS, Recipe
from moezoo.recipe_file import parse_toml

_TEXT_KEYS = ["model.name", "data.train", "data.eval", "data.template", "output.dir", "data.encoding"]
_TEXT_KEYS += ["model.revision"]
TOKEN_KEYS = ("model.add_tokens", "model.add_special_tokens")
# The keys of the commands that run a model over a file.
MEASURING_KEYS = ["model.revision", "model.device", "model.dtype", "model.quantize", *ENCODING_KEYS]
MEASURING_KEYS += ["train.compile", "train.micro_batch_tokens", "train.share_prefixes", "train.check_memory"]
MEASURING_KEYS += [key for key in KEYS if key.startswith("parallel.")]


def _value(text: str) -> Any:
    """Reads a TOML value, forgiving the quotes that a shell removes."""
    with suppress(ValueError):
        return parse_toml(f"value = {text}")["value"]
    if "," in text or text.startswith("["):
        return [_value(part.strip("[] ")) for part in text.split(",") if part.strip("[] ")]
    with suppress(ValueError):
        return float(text)
    return {"True": True, "False": False}.get(text, text)


def _tokens(text: str) -> list[str]:
    """Reads a list of tokens, any of which may look like a number, or be in brackets as [PAD] is."""
    with suppress(ValueError):
        listed = parse_toml(f"value = {text}")["value"]
        if isinstance(listed, list) and all(isinstance(token, str) for token in listed):
            return listed
    bare_list = re.fullmatch(r"\[([^][]*,[^][]*)\]", text)
    return [token.strip() for token in (bare_list[1] if bare_list else text).split(",")]


def read_overrides(settings: Iterable[str]) -> dict[str, Any]:
    overrides = {}
    for setting in settings:
        key, equals, text = map(str.strip, setting.partition("="))
        if not equals:
            raise UsageError(f"--set takes KEY=VALUE, as in --set optimizer.lr=1e-4, not {setting!r}.")
        value = _tokens(text) if key in TOKEN_KEYS else _value(text)
        is_list_of_files = key in ("data.train", "data.eval") and text[:1] + text[-1:] in ("[]", "{}")
        is_text = (key in _TEXT_KEYS or key.endswith("_column")) and not is_list_of_files
        is_text |= key.startswith("data.template_options.") and isinstance(value, list) and text[0] != "["
        overrides[key] = text if is_text and not isinstance(value, str) else value
    return overrides


def settings(overrides: dict[str, Any], *used: str, recipe: str = "full") -> Recipe:
    """Builds the recipe of a command that does not train, and warns of overrides beyond `used` and model.name."""
    of_methods = [key for key in KEYS if key.startswith(("lora.", "esft."))]
    loaded = Recipe.load(recipe, overrides={key: value for key, value in overrides.items() if key not in of_methods})
    if idle := {".".join(key.split(".")[:2]) for key in overrides} - {"model.name", *used}:
        warn(f"This command does not use {some(idle)}.")
    return loaded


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
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON alone on standard output.")
batch_option = click.option(
    "--batch", metavar="N", type=click.IntRange(min=1), help="Answer at most N records at once; by default, by length."
)
