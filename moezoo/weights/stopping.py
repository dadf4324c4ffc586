"""Reads a model's stop tokens from its generation settings."""

from collections.abc import Mapping
from typing import Any

from moezoo.errors import ModelError
from moezoo.weights.repository import parse_object

GENERATION_CONFIG = "generation_config.json"


def generation_config(files: Mapping[str, bytes], config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a model's generation settings, or the token ids of its config.json if it has no file of them."""
    if GENERATION_CONFIG in files:
        return parse_object(files[GENERATION_CONFIG], GENERATION_CONFIG)
    keys, nested = ("bos_token_id", "eos_token_id", "pad_token_id"), config.get("text_config") or {}
    return {key: each[key] for each in (nested, config) for key in keys if each.get(key) is not None}


def stop_tokens(settings: Mapping[str, Any]) -> list[int]:
    stops = settings.get("eos_token_id")
    listed = [] if stops is None else stops if isinstance(stops, list) else [stops]
    if not all(isinstance(token, int) for token in listed):
        raise ModelError(f"The model's eos_token_id must be a token id or a list of them, not {stops!r}. Correct it.")
    return listed
