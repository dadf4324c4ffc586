"""Gemma 4: two shapes of attention, a dense MLP beside the experts, and a norm before and after everything."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

from moezoo.families.config import Config, Share
from moezoo.hf.layout import BESIDE_TOWER, TRANSFORMERS_5_STACKS, Layout, under
from moezoo.hf.source import text_settings
from moezoo.spec import (
    GroupedQuerySpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    NormedMoeSpec,
    RotarySpec,
    RouterSpec,
    SublayerSpec,
)

Kind = Literal["sliding_attention", "full_attention"]

_RENAMED = (
    ("mlp.shared.", "mlp."),
    ("mlp.shared_norm.", "pre_feedforward_layernorm."),
    ("mlp.shared_norm_after.", "post_feedforward_layernorm_1."),
    ("mlp.experts_norm.", "pre_feedforward_layernorm_2."),
    ("mlp.experts_norm_after.", "post_feedforward_layernorm_2."),
    ("mlp.router.scale", "router.scale"),
    ("mlp.router.per_expert_scale", "router.per_expert_scale"),
)
_LAYOUT = Layout("", "router.proj.weight", stacked=TRANSFORMERS_5_STACKS, renamed=_RENAMED, whole_targets=True)


class Rope(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    rope_type: Literal["default", "proportional"] = "default"
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: Share = 1.0
    factor: Literal[1] = 1

    def spec(self, size: int) -> RotarySpec:
        turning = int(self.partial_rotary_factor * size // 2) if self.rope_type == "proportional" else None
        return RotarySpec(size, self.rope_theta, turning=turning)


_USUAL_ROPES: dict[Kind, Rope] = {
    "sliding_attention": Rope(),
    "full_attention": Rope(rope_type="proportional", rope_theta=1e6, partial_rotary_factor=0.25),
}


class HeadShape(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class Gemma4Text(Config):
    LAYOUTS = under(("model.", BESIDE_TOWER), [_LAYOUT])
    CARRIED = ("model.vision_tower.", "model.embed_vision.", "model.audio_tower.", "model.embed_audio.")
    IS_IN_TRANSFORMERS_4 = False

    vocab_size: PositiveInt = 262144
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 30
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 131072
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 0
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    final_logit_softcapping: PositiveFloat | None = None
    hidden_size_per_layer_input: Literal[0, None]
    num_kv_shared_layers: Literal[0] = 0
    use_bidirectional_attention: Literal["vision", None] = None

    layer_types: list[Kind] | None = None
    sliding_window: PositiveInt = 512
    attention_bias: bool = False
    attention_k_eq_v: bool = False
    global_head_dim: PositiveInt | None = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[int, HeadShape] | None = None  # how transformers saves the two keys above
    rope_parameters: dict[Kind, Rope] = _USUAL_ROPES

    enable_moe_block: bool = False
    num_experts: PositiveInt | None = None
    top_k_experts: PositiveInt | None = None
    moe_intermediate_size: PositiveInt | None = None

    @classmethod
    def settings(cls, raw: dict[str, Any]) -> dict[str, Any]:
        by_kind = text_settings(raw).get("rope_parameters")
        return super().settings(raw) | ({"rope_parameters": by_kind} if by_kind else {})

    def spec(self) -> ModelSpec:
        period: list[Kind] = ["sliding_attention" if index < 5 else "full_attention" for index in range(6)]
        kinds = self.each_layer("layer_types", self.layer_types, period)
        return self.decoder(
            (self._layer(*each) for each in enumerate((*kinds[:-1], period[-1]))),  # the last is always full
            rotary=None,
            embedding_scale=self.hidden_size**0.5,
            rounds_embedding_scale=True,
            logit_cap=self.final_logit_softcapping,
        )

    def _layer(self, index: int, kind: Kind) -> LayerSpec:
        first = SublayerSpec("self_attn", self._attention(index, kind), "input_layernorm", "post_attention_layernorm")
        mlp = MlpSpec(self.intermediate_size, activation="geglu")
        body, norm = (self._moe(mlp), None) if self.enable_moe_block else (mlp, "pre_feedforward_layernorm")
        return LayerSpec((first, SublayerSpec("mlp", body, norm, "post_feedforward_layernorm")), scaled=True)

    def _attention(self, index: int, kind: Kind) -> GroupedQuerySpec:
        is_full, own = kind == "full_attention", (self.per_layer_config or {}).get(index, HeadShape())
        if is_full and self.per_layer_config is None:
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = HeadShape(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)
        if kind not in self.rope_parameters:
            raise ValueError(f"rope_parameters has no entry for {kind}")
        shaped = self.model_copy(update=own.model_dump(exclude_none=True))
        return shaped.grouped_query(
            scale=1.0,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
            window=None if is_full else self.sliding_window,
            rotary=self.rope_parameters[kind].spec(shaped.head_size),
            qk_norm="head",
            value_norm=True,
            keys_are_values=is_full and self.attention_k_eq_v,
        )

    def _moe(self, mlp: MlpSpec) -> NormedMoeSpec:
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise ValueError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
        router = RouterSpec(self.num_experts, self.top_k_experts, normalize=True)
        return NormedMoeSpec(router, self.moe_intermediate_size, mlp, activation="geglu")


class Gemma4(Gemma4Text):
    LAYOUTS = under((BESIDE_TOWER, "model."), [_LAYOUT])
