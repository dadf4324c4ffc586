"""Reads --set, and builds the recipe of a command that does not train."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from moezoo.console import warn
from moezoo.errors import UsageError, some
from moezoo.recipe import KEYS, Recipe
from moezoo.recipe_file import parse_toml

_TEXT_KEYS = ["model.name", "data.train", "data.eval", "data.template", "output.dir", "data.encoding", "model.revision"]
_TEXT_KEYS += ["distill.teacher"]
TOKEN_KEYS = ("model.add_tokens", "model.add_special_tokens")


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
