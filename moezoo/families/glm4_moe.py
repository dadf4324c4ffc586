"""GLM-4.5 to 4.7: DeepSeek-V3's experts with no balance loss. Only the small GLM-4.7-Flash has latent attention."""

from dataclasses import replace
from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from moezoo.families.config import Share
from moezoo.families.deepseek_v3 import DeepseekV3
from moezoo.spec import BalanceSpec, ModelSpec, usual_layer


class Glm4Moe(DeepseekV3):
    vocab_size: PositiveInt = 151552
    hidden_size: PositiveInt = 4096
    intermediate_size: NonNegativeInt = 10944
    num_hidden_layers: PositiveInt = 46
    num_attention_heads: PositiveInt = 96
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    partial_rotary_factor: Share = 0.5  # type: ignore[assignment]
    use_qk_norm: bool = False

    first_k_dense_replace: NonNegativeInt = 1
    moe_intermediate_size: PositiveInt = 1408
    n_routed_experts: PositiveInt | None = 128
    n_group: NonNegativeInt | None = 1
    topk_group: NonNegativeInt | None = 1
    routed_scaling_factor: float = 1.0

    def spec(self) -> ModelSpec:
        attention = self.grouped_query(qkv_bias=self.attention_bias, qk_norm="head" if self.use_qk_norm else None)
        return self.decoder(usual_layer(attention, self._feed_forward(n)) for n in range(self.num_hidden_layers))


class Glm4MoeLite(DeepseekV3):
    IS_IN_TRANSFORMERS_4 = False

    vocab_size: PositiveInt = 154880
    hidden_size: PositiveInt = 2048
    intermediate_size: NonNegativeInt = 10240
    num_hidden_layers: PositiveInt = 47
    num_attention_heads: PositiveInt = 20
    max_position_embeddings: PositiveInt = 202752
    rms_norm_eps: PositiveFloat = 1e-5
    q_lora_rank: PositiveInt | None = 768
    qk_nope_head_dim: PositiveInt = 192
    v_head_dim: PositiveInt = 256

    first_k_dense_replace: NonNegativeInt = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_intermediate_size: PositiveInt = 1536
    n_routed_experts: PositiveInt | None = 64
    num_experts_per_tok: PositiveInt | None = 4
    n_group: NonNegativeInt | None = 1
    topk_group: NonNegativeInt | None = 1
    routed_scaling_factor: float = 1.8

    def spec(self) -> ModelSpec:
        return replace(super().spec(), balance=BalanceSpec())

    def _is_dense(self, index: int) -> bool:
        if self.mlp_layer_types is None:
            return super()._is_dense(index)
        return self.each_layer("mlp_layer_types", self.mlp_layer_types, ())[index] == "dense"
