"""Reads and edits a config.json that may nest the text model's settings beside a vision tower's."""

from collections.abc import Mapping
from typing import Any

_TEXT = "text_config"
_OUTER = ("dtype", "torch_dtype", "tie_word_embeddings", "bos_token_id", "eos_token_id")


def text_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the text model's settings, with those that the whole model overrides."""
    if not isinstance(config.get(_TEXT), dict):
        return dict(config)
    outer = {key: config[key] for key in _OUTER if config.get(key) is not None}
    inner = {key: value for key, value in config[_TEXT].items() if key != "dtype" or "torch_dtype" not in outer}
    return inner | outer


def edited(config: Mapping[str, Any], **changes: Any) -> dict[str, Any]:
    """Returns a config with these settings of the text model changed. A dtype is also the whole model's."""
    is_nested = isinstance(config.get(_TEXT), dict)
    own = {key: value for key, value in changes.items() if not is_nested or key in config or key == "torch_dtype"}
    if "dtype" in config and "torch_dtype" in own:
        own["dtype"] = own["torch_dtype"]
    return {**config, **own} | ({_TEXT: edited(config[_TEXT], **changes)} if is_nested else {})
