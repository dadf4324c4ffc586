"""Qwen3-Next: the gated delta rule in most layers, gated attention in the rest, and Qwen2-MoE's experts."""

from typing import ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt

from moezoo.families.config import Share
from moezoo.families.qwen2_moe import Qwen2Moe
from moezoo.spec import BalanceSpec, DeltaRuleSpec, LayerSpec, ModelSpec, usual_layer


class Qwen3Next(Qwen2Moe):
    CARRIED: ClassVar[tuple[str, ...]] = ("mtp.",)

    num_hidden_layers: PositiveInt = 48
    num_key_value_heads: PositiveInt | None = 2
    head_dim: PositiveInt | None = 256
    partial_rotary_factor: Share = 0.25  # type: ignore[assignment]
    attention_bias: bool = False
    attn_output_gate: Literal[True] = True
    use_sliding_window: Literal[False] = False

    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None  # type: ignore[assignment]
    full_attention_interval: PositiveInt = 4
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: PositiveInt = 4

    num_experts: NonNegativeInt = 512
    num_experts_per_tok: PositiveInt = 10
    norm_topk_prob: bool = True
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512

    def spec(self) -> ModelSpec:
        period = [*["linear_attention"] * (self.full_attention_interval - 1), "full_attention"]
        return self.decoder(
            (self._layer(*each) for each in enumerate(self.each_layer("layer_types", self.layer_types, period))),
            balance=BalanceSpec("model", self.router_aux_loss_coef),
            norm_offset=1.0,
        )

    def _layer(self, index: int, kind: str) -> LayerSpec:
        if kind == "linear_attention":
            return usual_layer(self._delta_rule(), self._feed_forward(index), "linear_attn")
        bias = self.attention_bias
        attention = self.grouped_query(qkv_bias=bias, out_bias=bias, qk_norm="head", output_gate=True)
        return usual_layer(attention, self._feed_forward(index))

    def _delta_rule(self) -> DeltaRuleSpec:
        return DeltaRuleSpec(
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_size=self.linear_key_head_dim,
            value_size=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
            joined=True,
        )
