"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases and a clamped SwiGLU."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from moezoo.families.config import Config, RopeScaling
from moezoo.hf.layout import TRANSFORMERS_5_STACKS, Layout
from moezoo.spec import ModelSpec, MoeSpec, RouterSpec, usual_layer

_RENAMED = (
    ("mlp.router.logit_bias", "mlp.router.bias"),
    ("mlp.experts.gate_up_bias", "mlp.experts.gate_up_proj_bias"),
    ("mlp.experts.down_bias", "mlp.experts.down_proj_bias"),
)


class GptOss(Config):
    LAYOUTS = (
        Layout(
            router="router.weight", stacked=TRANSFORMERS_5_STACKS, transposed=True, interleaved=True, renamed=_RENAMED
        ),
    )
    RENAMED = (("num_experts", "num_local_experts"),)

    vocab_size: PositiveInt = 201088
    hidden_size: PositiveInt = 2880
    intermediate_size: PositiveInt = 2880
    num_hidden_layers: PositiveInt = 36
    num_attention_heads: PositiveInt = 64
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 64
    rms_norm_eps: PositiveFloat = 1e-5
    max_position_embeddings: PositiveInt = 131072
    rope_theta: PositiveFloat = 150000.0
    rope_scaling: RopeScaling | None = RopeScaling(
        rope_type="yarn", factor=32, original_max_position_embeddings=4096, truncate=False
    )
    attention_bias: bool = True
    sliding_window: PositiveInt = 128
    layer_types: list[Literal["sliding_attention", "full_attention"]] | None = None

    num_local_experts: PositiveInt = 128
    num_experts_per_tok: PositiveInt = 4
    swiglu_limit: PositiveFloat = 7.0
    swiglu_alpha: float = 1.702

    def spec(self) -> ModelSpec:
        """Leaves the balance loss off. The published coefficient of 0.9 would be most of the loss."""
        router = RouterSpec(self.num_local_experts, self.num_experts_per_tok, normalize=True, logit_bias=True)
        constants = self.swiglu_limit, self.swiglu_alpha
        moe = MoeSpec(router, self.intermediate_size, activation="clamped_swiglu", bias=True, constants=constants)
        windows, bias = {"sliding_attention": self.sliding_window, "full_attention": None}, self.attention_bias
        return self.decoder(
            usual_layer(self.grouped_query(window=windows[kind], qkv_bias=bias, out_bias=bias, sinks=True), moe)
            for kind in self.each_layer("layer_types", self.layer_types, list(windows))
        )
