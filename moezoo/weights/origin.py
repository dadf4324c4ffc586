"""What a model remembers of its source, so that it can be written out again."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from moezoo.errors import ModelError
from moezoo.weights.pieces import Layout
from moezoo.weights.repository import parse_object

GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True)
class Origin:
    name: str | None  # what an adapter gives as its base; None if these weights are stored nowhere
    revision: str | None
    config: Mapping[str, Any] = field(repr=False)
    layout: Layout  # the published one
    dtypes: Mapping[str, torch.dtype] = field(repr=False)  # as stored, by parameter
    files: Mapping[str, bytes] = field(repr=False)  # held whole, as the source may be gone by the time of the export


def generation_config(files: Mapping[str, bytes], config: Mapping[str, Any]) -> dict[str, Any]:
    """The checkpoint's generation settings. Without a file of them, the token ids of its config.json."""
    if GENERATION_CONFIG in files:
        return parse_object(files[GENERATION_CONFIG], GENERATION_CONFIG)
    return {key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in config}


def stop_tokens(settings: Mapping[str, Any]) -> list[int]:
    stops = settings.get("eos_token_id")
    listed = [] if stops is None else stops if isinstance(stops, list) else [stops]
    if not all(isinstance(token, int) for token in listed):
        raise ModelError(f"The model's eos_token_id must be a token id or a list of them, not {stops!r}. Correct it.")
    return listed
