"""`model.config`: the keys of config.json as attributes."""

import json
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, Self

from moezoo.errors import UsageError
from moezoo.hf.source import text_settings
from moezoo.spec import ModelSpec

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


class ReadOnlyError(UsageError, AttributeError):
    pass


class ModelConfig:
    """Read-only, but for what `transformers.Trainer` sets: `use_cache`, which changes no result, and token ids."""

    def __init__(self, values: Mapping[str, Any], set_token_id: Callable[[str, Any], None] | None = None) -> None:
        vars(self).update(_values=values, _set_token_id=set_token_id)

    def __getattr__(self, name: str) -> Any:
        if name not in (values := vars(self).get("_values", {})):
            raise AttributeError(f"This model's config has no {name}. model.config.to_dict() shows what it has.")
        is_nested = name.endswith("_config") and isinstance(values[name], dict)
        return ModelConfig(values[name]) if is_nested else deepcopy(values[name])

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _TOKEN_IDS and self._set_token_id:
            if not all(type(each) is int for each in (value if isinstance(value, list) else filter(None, [value]))):
                raise UsageError(f"model.config.{name} must be a token id, not {value!r}.")
            self._set_token_id(name, value)
            self._values[name] = value
        elif name != "use_cache":
            raise ReadOnlyError(
                f"model.config is read-only, so {name} cannot be set. Edit config.json in a copy of the model's "
                "folder, and load that."
            )

    def __dir__(self) -> list[str]:
        return [*self._values, "get_text_config", "to_dict", "to_json_string"]

    def __repr__(self) -> str:
        return f"ModelConfig {self.to_json_string()}"

    def get_text_config(self) -> Self:
        return self

    def to_dict(self) -> dict[str, Any]:
        return deepcopy(self._values)

    def to_json_string(self) -> str:
        return json.dumps(self._values, indent=2, sort_keys=True)


def config_values(config: Mapping[str, Any], spec: ModelSpec) -> dict[str, Any]:
    """Returns the text model's settings, with those that config.json may leave out or spell in its family's way."""
    known: dict[str, Any] = dict.fromkeys(_TOKEN_IDS) | {"use_cache": True}
    for router in (moe.router for moe in spec.moes[:1]):
        known |= dict.fromkeys(("num_experts", "num_local_experts"), router.experts)
        known["num_experts_per_tok"] = router.top_k
    sizes = {"vocab_size": spec.vocab_size, "hidden_size": spec.hidden_size, "num_hidden_layers": len(spec.layers)}
    return known | dict(config) | text_settings(config) | sizes | {"tie_word_embeddings": spec.tied_head}
