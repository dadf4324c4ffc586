"""The config keys that all families share. A field's default stands in for an absent key, as in `transformers`.

A `Literal` field marks a setting that changes the maths: any other value is refused as not implemented.
"""

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from moezoo.hf.layout import Layout
from moezoo.hf.source import text_settings
from moezoo.spec import GroupedQuerySpec, LayerSpec, MlpSpec, ModelSpec, Ramp, RotarySpec

Kind = TypeVar("Kind")

# By the last word of a key.
_LIMITS = {"layers": 1024, "experts": 4096, "heads": 4096, "size": 2**24, "dim": 2**16, "rank": 2**16}
_LIMITS |= {"interval": 1024, "kernel": 1024, "conv": 1024, "state": 2**16, "expand": 1024}
_LIMITS |= {"count": 1024, "mult": 1024, "iters": 1024, "kpool": 2**16, "ratio": 2**16}


def _limits(given: Any) -> Any:
    """Reads infinity as transformers 5 writes it too."""
    if not isinstance(given, list):
        return given or (0.0, math.inf)
    return [each.get("__float__") if isinstance(each, dict) else each for each in given]


_Limit = Annotated[float, Field(ge=0, allow_inf_nan=True)]
StepLimits = Annotated[tuple[_Limit, _Limit], BeforeValidator(_limits)]  # of Mamba's time step
Share = Annotated[float, Field(gt=0, le=1)]


def _without_code(config: dict[str, Any]) -> dict[str, Any]:
    kept = ((key, value) for key, value in config.items() if key != "auto_map")
    return {key: _without_code(value) if isinstance(value, dict) else value for key, value in kept}


def yarn_gain(factor: float, mscale: float) -> float:
    return 0.1 * mscale * math.log(factor) + 1 if factor > 1 else 1.0


class RopeScaling(BaseModel):
    model_config = ConfigDict(frozen=True)

    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt | None = None
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    beta_slow: PositiveFloat | None = None
    beta_fast: PositiveFloat | None = None
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    partial_rotary_factor: Literal[1] = 1

    @model_validator(mode="before")
    @classmethod
    def _either_spelling(cls, raw: Any) -> Any:
        return {"rope_type": raw["type"], **raw} if isinstance(raw, dict) and "type" in raw else raw


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    LAYOUTS: ClassVar[tuple[Layout, ...]] = (Layout(),)  # those that are read; the first is the published one
    RENAMED: ClassVar[tuple[tuple[str, str], ...]] = ()  # keys as transformers 5 may write them, and as 4 does
    CARRIED: ClassVar[tuple[str, ...]] = ()  # how the keys of tensors start that are no part of the text model
    IS_IN_TRANSFORMERS_4: ClassVar[bool] = True

    vocab_size: PositiveInt = 32000
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11008
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    is_causal: Literal[True] = True
    attention_dropout: Literal[0, None] = 0
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    initializer_range: PositiveFloat = 0.02
    pad_token_id: int | None = None
    torch_dtype: Literal["float32", "bfloat16", "float16", None] = None
    max_position_embeddings: PositiveInt = 2048
    original_max_position_embeddings: PositiveInt | None = None  # in place of that in rope_scaling
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: RopeScaling | None = None
    partial_rotary_factor: Literal[1, None] = 1

    @classmethod
    def settings(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """Returns the text model's settings, spelled as transformers 4 spells them."""
        raw, renamed = text_settings(raw), {"dtype": "torch_dtype", **dict(cls.RENAMED)}
        config = {key: value for key, value in raw.items() if key not in ("rope_parameters", *renamed)}
        config |= {old: raw[new] for new, old in renamed.items() if raw.get(new)}
        given = raw.get("rope_scaling") or raw.get("rope_parameters")
        if isinstance(given, dict) and ("rope_theta" in given or not raw.get("rope_scaling")):
            rope = dict(given)
            config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
            kind = rope.get("rope_type", rope.get("type", "default"))
            config["rope_scaling"] = None if kind == "default" else rope | {"rope_type": kind, "type": kind}
        return config

    @classmethod
    def portable(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """Returns the config to export. Transformers 5 reads the spelling of 4, which silently ignores the new keys.

        `auto_map` goes, as the Python files that it names are neither run nor exported.
        """
        config = cls.settings(raw) if cls.IS_IN_TRANSFORMERS_4 else raw
        return _without_code(config)

    def is_carried(self, key: str) -> bool:
        """Tells whether a tensor belongs to a vision tower or a layer for speculative decoding, which do not train."""
        return key.startswith(self.CARRIED)

    @abstractmethod
    def spec(self) -> ModelSpec: ...

    @model_validator(mode="after")
    def _describes_a_model(self) -> Self:
        for key, value in self:
            most = _LIMITS.get(key.rpartition("_")[2])
            if most and isinstance(value, int) and value > most and key != "max_window_layers":
                raise ValueError(f"{key} = {value} is over the limit of {most:,}")
        spec = self.spec()
        rotaries = (spec.rotary, *(attention.rotary for attention in spec.bodies(GroupedQuerySpec)))
        if any(rotary.size % 2 or not rotary.size for rotary in filter(None, rotaries)):
            raise ValueError("the rotated part of a head must have an even size")
        if any(not mlp.width for mlp in spec.bodies(MlpSpec)):
            raise ValueError("intermediate_size is 0, and the model has a dense layer")
        return self

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def each_layer(self, key: str, listed: Sequence[Kind] | None, period: Sequence[Kind]) -> Sequence[Kind]:
        """Returns each layer's kind: as the config lists them under `key`, or else by repeating `period`."""
        if listed is None:
            return [period[index % len(period)] for index in range(self.num_hidden_layers)]
        if len(listed) != self.num_hidden_layers:
            raise ValueError(f"{key} must have one entry for each of num_hidden_layers")
        return listed

    def grouped_query(self, **features: Any) -> GroupedQuerySpec:
        kv_heads = self.num_key_value_heads or self.num_attention_heads
        if self.num_attention_heads % kv_heads or not self.head_size:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads, and fit in hidden_size")
        features = {"scale": self.head_size**-0.5, **features}
        return GroupedQuerySpec(self.num_attention_heads, kv_heads, self.head_size, **features)

    def rotary(self, size: int) -> RotarySpec:
        rope = self.rope_scaling
        if rope is None or rope.rope_type == "default":
            return RotarySpec(size, self.rope_theta)
        if "factor" not in rope.model_fields_set:
            raise ValueError(f"rope_scaling of type {rope.rope_type} needs a factor")
        context = self.original_max_position_embeddings or rope.original_max_position_embeddings
        context = context or self.max_position_embeddings
        if rope.rope_type == "linear":
            return RotarySpec(size, self.rope_theta, rope.factor)
        if rope.rope_type == "llama3":
            ramp = Ramp("llama3", context, rope.low_freq_factor, rope.high_freq_factor)
            return RotarySpec(size, self.rope_theta, rope.factor, ramp)
        ramp = Ramp("yarn", context, rope.beta_slow or 1, rope.beta_fast or 32, rope.truncate)
        amplitude = yarn_gain(rope.factor, 1)
        if rope.mscale and rope.mscale_all_dim:
            amplitude = yarn_gain(rope.factor, rope.mscale) / yarn_gain(rope.factor, rope.mscale_all_dim)
        return RotarySpec(size, self.rope_theta, rope.factor, ramp, rope.attention_factor or amplitude)

    def decoder(self, layers: Iterable[LayerSpec], *, rotary_size: int | None = None, **features: Any) -> ModelSpec:
        rotary_size = rotary_size or int(self.head_size * (self.partial_rotary_factor or 1))
        features = features if "rotary" in features else {"rotary": self.rotary(rotary_size), **features}
        has_pad_row = self.pad_token_id is not None and 0 <= self.pad_token_id < self.vocab_size
        return ModelSpec(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            layers=tuple(layers),
            norm_eps=self.rms_norm_eps,
            tied_head=self.tie_word_embeddings,
            init_std=self.initializer_range,
            pad_token=self.pad_token_id if has_pad_row else None,
            **features,
        )
