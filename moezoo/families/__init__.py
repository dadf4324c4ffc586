"""A family translates a config.json into a spec, and says under what names its tensors are stored."""

from typing import Any

from pydantic import ValidationError

from moezoo.errors import ModelError
from moezoo.families.config import Config, with_version_4_keys
from moezoo.families.deepseek_v2 import DeepseekV2
from moezoo.families.granitemoe import GraniteMoe
from moezoo.families.llama import Llama
from moezoo.families.qwen2_moe import Qwen2Moe

FAMILIES: dict[str, type[Config]] = {
    "deepseek_v2": DeepseekV2,
    "granitemoe": GraniteMoe,
    "llama": Llama,
    "qwen2_moe": Qwen2Moe,
}


def read_config(raw: dict[str, Any], name: str) -> Config:
    model_type = raw.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ModelError(
            f"{name} has model_type {model_type!r}, an architecture that is not supported. "
            f"The supported ones are: {', '.join(FAMILIES)}."
        )
    try:
        return FAMILIES[model_type].model_validate(with_version_4_keys(raw))
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        if fault["type"] == "literal_error":
            cause = f"{key} = {fault['input']!r} is not implemented. Only {fault['ctx']['expected']} is"
        elif fault["type"] == "missing":
            cause = f"{key} is missing"
        else:
            cause = fault["msg"].removeprefix("Value error, ")
            cause = f"{key} = {fault['input']!r} is not valid. {cause}" if key else cause
        raise ModelError(f"config.json of {name}: {cause}.") from None
