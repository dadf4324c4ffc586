"""Qwen2, Qwen3, Qwen3-Next and Qwen3.5, dense and with experts."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt

from moezoo.families.config import Config, Share
from moezoo.hf.layout import BESIDE_TOWER, TRANSFORMERS_5_STACKS, Layout, under
from moezoo.spec import BalanceSpec, DeltaRuleSpec, LayerSpec, MlpSpec, ModelSpec, MoeSpec, RouterSpec, usual_layer


class Qwen2(Config):
    vocab_size: PositiveInt = 151936
    intermediate_size: PositiveInt = 22016
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768

    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def spec(self) -> ModelSpec:
        if "sliding_attention" in (self.layer_types or ()) and not self.use_sliding_window:
            raise ValueError("layer_types has sliding_attention, but use_sliding_window is false")
        usual = ["sliding_attention" if self._slides(n) else "full_attention" for n in range(self.num_hidden_layers)]
        return self.decoder(
            usual_layer(self.grouped_query(window=self._window(kind), **self._attention()), self._feed_forward(index))
            for index, kind in enumerate(self.each_layer("layer_types", self.layer_types, usual))
        )

    def _window(self, kind: str) -> int | None:
        return (self.sliding_window or None) if kind == "sliding_attention" and self.use_sliding_window else None

    def _slides(self, index: int) -> bool:
        return index >= self.max_window_layers

    def _attention(self) -> dict[str, Any]:
        return {"qkv_bias": True}

    def _feed_forward(self, index: int) -> MlpSpec | MoeSpec:
        return MlpSpec(self.intermediate_size)


class Qwen2Moe(Qwen2):
    """Qwen2-MoE and Qwen1.5-MoE have Qwen2's attention, and one shared expert behind a sigmoid gate."""

    LAYOUTS: ClassVar[tuple[Layout, ...]] = (
        Layout(shared="shared_expert"),
        Layout(shared="shared_expert", stacked=TRANSFORMERS_5_STACKS),
    )

    hidden_size: PositiveInt = 2048
    intermediate_size: NonNegativeInt = 5632
    num_hidden_layers: PositiveInt = 24
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 16
    qkv_bias: bool = True

    num_experts: NonNegativeInt = 60
    num_experts_per_tok: PositiveInt = 4
    norm_topk_prob: bool = False
    moe_intermediate_size: PositiveInt = 1408
    shared_expert_intermediate_size: PositiveInt = 5632
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None
    router_aux_loss_coef: float = 0.001

    def spec(self) -> ModelSpec:
        return replace(super().spec(), balance=BalanceSpec("model", self.router_aux_loss_coef))

    def _slides(self, index: int) -> bool:
        return index % 2 == 0 and index < self.max_window_layers

    def _attention(self) -> dict[str, Any]:
        return {"qkv_bias": self.qkv_bias}

    def _feed_forward(self, index: int) -> MlpSpec | MoeSpec:
        if not self.num_experts or index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step:
            return MlpSpec(self.intermediate_size)
        return self._moe(RouterSpec(self.num_experts, self.num_experts_per_tok, normalize=self.norm_topk_prob))

    def _moe(self, router: RouterSpec) -> MoeSpec:
        return MoeSpec(router, self.moe_intermediate_size, MlpSpec(self.shared_expert_intermediate_size), True)


class Qwen3(Qwen2):
    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    def _attention(self) -> dict[str, Any]:
        return {"qkv_bias": self.attention_bias, "out_bias": self.attention_bias, "qk_norm": "head"}


class Qwen3Moe(Qwen2Moe):
    RENAMED = (("num_local_experts", "num_experts"),)

    intermediate_size: NonNegativeInt = 6144
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = 4
    attention_bias: bool = False

    num_experts: NonNegativeInt = 128
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    shared_expert_intermediate_size: Any = 0  # transformers ignores it for this family

    def _slides(self, index: int) -> bool:
        return True

    def _attention(self) -> dict[str, Any]:
        return {"qkv_bias": self.attention_bias, "out_bias": self.attention_bias, "qk_norm": "head"}

    def _moe(self, router: RouterSpec) -> MoeSpec:
        return MoeSpec(router, self.moe_intermediate_size)


class Qwen3Next(Qwen2Moe):
    """Qwen3-Next has the gated delta rule in most layers, gated attention in the rest, and Qwen2-MoE's experts."""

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
            kernel_size=self.linear_conv_kernel_dim,
            joined=True,
        )


_EACH_EXPERT = Layout(shared="shared_expert", causal_prefix="model.")
_LAYOUTS = replace(_EACH_EXPERT, stacked=TRANSFORMERS_5_STACKS), _EACH_EXPERT


class Qwen35MoeText(Qwen3Next):
    """Qwen3.5 and 3.6 are Qwen3-Next with four input projections in the delta rule, beside a vision tower."""

    # Transformers keeps the longer names when it saves the text model alone.
    LAYOUTS: ClassVar[tuple[Layout, ...]] = under(("model.", BESIDE_TOWER), _LAYOUTS)
    CARRIED = ("mtp.", "model.visual.")
    IS_IN_TRANSFORMERS_4 = False

    vocab_size: PositiveInt = 248320
    num_hidden_layers: PositiveInt = 40
    num_experts: NonNegativeInt = 256
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: Literal[True] = True

    def _delta_rule(self) -> DeltaRuleSpec:
        return replace(super()._delta_rule(), joined=False)


class Qwen35Text(Qwen35MoeText):
    hidden_size: PositiveInt = 4096
    intermediate_size: NonNegativeInt = 12288
    num_hidden_layers: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = 4
    num_experts: Literal[0] = 0


class Qwen35Moe(Qwen35MoeText):
    LAYOUTS = under((BESIDE_TOWER, "model."), _LAYOUTS)


class Qwen35(Qwen35Text):
    LAYOUTS = Qwen35Moe.LAYOUTS
