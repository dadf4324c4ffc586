"""A family translates a config.json into a spec, and says under what names its tensors are stored."""

from typing import Any

from pydantic import ValidationError

from moezoo.errors import ModelError
from moezoo.families import (
    deepseek,
    deepseek_sparse,
    deepseek_v4,
    gemma4,
    gpt_oss,
    granite,
    llama,
    minimax_m2,
    nemotron_h,
    olmoe,
    qwen,
    qwen4,
)
from moezoo.families.config import Config

FAMILIES: dict[str, type[Config]] = {
    "deepseek_v2": deepseek.DeepseekV2,
    "deepseek_v3": deepseek.DeepseekV3,
    "deepseek_v32": deepseek_sparse.DeepseekV32,
    "deepseek_v4": deepseek_v4.DeepseekV4,
    "gemma4": gemma4.Gemma4,
    "gemma4_text": gemma4.Gemma4Text,
    "glm4_moe": deepseek.Glm4Moe,
    "glm4_moe_lite": deepseek.Glm4MoeLite,
    "glm5_next": deepseek_sparse.Glm5Next,
    "glm_moe_dsa": deepseek_sparse.GlmMoeDsa,
    "gpt_oss": gpt_oss.GptOss,
    "granitemoe": granite.GraniteMoe,
    "granitemoehybrid": granite.GraniteMoeHybrid,
    "kimi_k2": deepseek.KimiK2,
    "kimi_k25": deepseek.KimiK25,
    "llama": llama.Llama,
    "minimax_m2": minimax_m2.MiniMaxM2,
    "mistral": llama.Mistral,
    "mixtral": llama.Mixtral,
    "nemotron_h": nemotron_h.NemotronH,
    "olmoe": olmoe.Olmoe,
    "qwen2": qwen.Qwen2,
    "qwen2_moe": qwen.Qwen2Moe,
    "qwen3": qwen.Qwen3,
    "qwen3_5": qwen.Qwen35,
    "qwen3_5_moe": qwen.Qwen35Moe,
    "qwen3_5_moe_text": qwen.Qwen35MoeText,
    "qwen3_5_text": qwen.Qwen35Text,
    "qwen3_moe": qwen.Qwen3Moe,
    "qwen3_next": qwen.Qwen3Next,
    "qwen4": qwen4.Qwen4,
    "qwen4_exp": qwen4.Qwen4Moe,
    "qwen4_exp_text": qwen4.Qwen4MoeText,
    "qwen4_moe": qwen4.Qwen4Moe,
    "qwen4_moe_text": qwen4.Qwen4MoeText,
    "qwen4_text": qwen4.Qwen4Text,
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
