"""MiniMax-M2: OLMoE's norms, rotary on part of a head, and sigmoid routing under Mixtral's names."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from moezoo.families.config import Config, Share
from moezoo.hf.layout import TRANSFORMERS_5_STACKS, Layout
from moezoo.spec import ModelSpec, MoeSpec, RouterSpec, usual_layer


class MiniMaxM2(Config):
    LAYOUTS = (
        Layout("block_sparse_moe", router_bias="e_score_correction_bias", each_expert=("w1", "w3", "w2")),
        Layout(router_bias="e_score_correction_bias", stacked=TRANSFORMERS_5_STACKS),
    )
    RENAMED = (("num_experts", "num_local_experts"),)
    IS_IN_TRANSFORMERS_4 = False

    vocab_size: PositiveInt = 200064
    hidden_size: PositiveInt = 3072
    intermediate_size: PositiveInt = 1536
    num_hidden_layers: PositiveInt = 62
    num_attention_heads: PositiveInt = 48
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 196608
    rope_theta: PositiveFloat = 5e6
    rotary_dim: PositiveInt | None = None
    partial_rotary_factor: Share | None = None  # type: ignore[assignment]
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    attn_type_list: list[Literal[1]] | None = None
    sliding_window: Literal[None] = None

    num_local_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    scoring_func: Literal["sigmoid"] = "sigmoid"
    use_routing_bias: Literal[True] = True
    shared_intermediate_size: Literal[0] = 0
    router_jitter_noise: Literal[0] = 0

    def spec(self) -> ModelSpec:
        if (self.rotary_dim or 0) > self.head_size:
            raise ValueError("rotary_dim must be at most head_dim")
        router = RouterSpec(self.num_local_experts, self.num_experts_per_tok, normalize=True, sigmoid=True)
        layer = usual_layer(self.grouped_query(qk_norm="all"), MoeSpec(router, self.intermediate_size))
        size = None if self.partial_rotary_factor else self.rotary_dim
        return self.decoder([layer] * self.num_hidden_layers, rotary_size=size)
