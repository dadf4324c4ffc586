"""Reads a model's stop tokens from its generation settings."""

from collections.abc import Mapping
from typing import Any

from moezoo.errors import ModelError
from moezoo.weights.nesting import text_settings
from moezoo.weights.repository import parse_object

GENERATION_CONFIG = "generation_config.json"


def generation_config(files: Mapping[str, bytes], config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a model's generation settings, or the token ids of its config.json if it has no file of them."""
    if GENERATION_CONFIG in files:
        return parse_object(files[GENERATION_CONFIG], GENERATION_CONFIG)
    settings = text_settings(config)
    return {key: settings[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in settings}


def stop_tokens(settings: Mapping[str, Any]) -> list[int]:
    stops = settings.get("eos_token_id")
    listed = [] if stops is None else stops if isinstance(stops, list) else [stops]
    if not all(isinstance(token, int) for token in listed):
        raise ModelError(f"The model's eos_token_id must be a token id or a list of them, not {stops!r}. Correct it.")
    return listed
