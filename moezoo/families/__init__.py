"""A family translates a config.json into a spec, and says under what names its tensors are stored."""

from typing import Any

from pydantic import ValidationError

from moezoo.errors import ModelError
from moezoo.families.config import Config
from moezoo.families.deepseek import DeepseekV2, DeepseekV3, Glm4Moe, Glm4MoeLite, KimiK2
from moezoo.families.gemma4 import Gemma4, Gemma4Text
from moezoo.families.gpt_oss import GptOss
from moezoo.families.granite import GraniteMoe, GraniteMoeHybrid
from moezoo.families.llama import Llama, Mistral, Mixtral
from moezoo.families.minimax_m2 import MiniMaxM2
from moezoo.families.nemotron_h import NemotronH
from moezoo.families.olmoe import Olmoe
from moezoo.families.qwen import (
    Qwen2,
    Qwen2Moe,
    Qwen3,
    Qwen3Moe,
    Qwen3Next,
    Qwen35,
    Qwen35Moe,
    Qwen35MoeText,
    Qwen35Text,
)

FAMILIES: dict[str, type[Config]] = {
    "deepseek_v2": DeepseekV2,
    "deepseek_v3": DeepseekV3,
    "gemma4": Gemma4,
    "gemma4_text": Gemma4Text,
    "glm4_moe": Glm4Moe,
    "glm4_moe_lite": Glm4MoeLite,
    "gpt_oss": GptOss,
    "granitemoe": GraniteMoe,
    "granitemoehybrid": GraniteMoeHybrid,
    "kimi_k2": KimiK2,
    "llama": Llama,
    "minimax_m2": MiniMaxM2,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "nemotron_h": NemotronH,
    "olmoe": Olmoe,
    "qwen2": Qwen2,
    "qwen2_moe": Qwen2Moe,
    "qwen3": Qwen3,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_5_moe_text": Qwen35MoeText,
    "qwen3_5_text": Qwen35Text,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
}


def read_config(raw: dict[str, Any], name: str) -> Config:
    model_type = raw.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ModelError(
            f"{name} has model_type {model_type!r}, an architecture that is not supported. "
            f"The supported ones are: {', '.join(FAMILIES)}."
        )
    try:
        return FAMILIES[model_type].model_validate(FAMILIES[model_type].settings(raw))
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
