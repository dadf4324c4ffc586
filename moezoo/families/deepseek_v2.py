"""DeepSeek-V2 and V2-Lite: latent attention, shared experts, and routing that may be limited to groups of experts.

Where `transformers` departs from the authors' code, this follows the authors: it honours `norm_topk_prob` and
`moe_layer_freq`, and has their balance loss.
"""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from moezoo.families.config import Config, yarn_gain
from moezoo.spec import BalanceSpec, LatentSpec, MlpSpec, ModelSpec, MoeSpec, RouterSpec, usual_layer
from moezoo.weights.pieces import TRANSFORMERS_5_STACKS, Layout


class DeepseekV2(Config):
    LAYOUTS = (Layout(), Layout(stacked=TRANSFORMERS_5_STACKS))

    vocab_size: PositiveInt = 102400
    intermediate_size: NonNegativeInt = 11008
    attention_bias: bool = False
    mlp_bias: bool = False

    q_lora_rank: PositiveInt | None = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128

    first_k_dense_replace: NonNegativeInt = 0
    moe_layer_freq: PositiveInt = 1
    moe_intermediate_size: PositiveInt = 1407
    n_routed_experts: PositiveInt | None = 64
    n_shared_experts: NonNegativeInt | None = 2
    num_experts_per_tok: PositiveInt | None = None
    scoring_func: Literal["softmax"] = "softmax"
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"
    n_group: NonNegativeInt | None = None
    topk_group: NonNegativeInt | None = None
    norm_topk_prob: bool | None = False
    routed_scaling_factor: float = 1.0
    seq_aux: bool = True
    aux_loss_alpha: float = 0.001

    def spec(self) -> ModelSpec:
        return self.decoder(
            (usual_layer(self._attention(), self._feed_forward(index)) for index in range(self.num_hidden_layers)),
            rotary_size=self.qk_rope_head_dim,
            balance=BalanceSpec("document" if self.seq_aux else "layer", self.aux_loss_alpha),
        )

    def _attention(self) -> LatentSpec:
        rope = self.rope_scaling
        gain = yarn_gain(rope.factor, rope.mscale_all_dim or 0) if rope and rope.rope_type != "default" else 1
        return LatentSpec(
            heads=self.num_attention_heads,
            query_rank=self.q_lora_rank,
            kv_rank=self.kv_lora_rank,
            plain_size=self.qk_nope_head_dim,
            rotary_size=self.qk_rope_head_dim,
            value_size=self.v_head_dim,
            scale=(self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5 * gain**2,
            bias=self.attention_bias,
        )

    def _is_dense(self, index: int) -> bool:
        return index < self.first_k_dense_replace or index % self.moe_layer_freq > 0

    def _feed_forward(self, index: int) -> MlpSpec | MoeSpec:
        if self.n_routed_experts is None or self._is_dense(index):
            return MlpSpec(self.intermediate_size, self.mlp_bias)
        if self.num_experts_per_tok is None:
            raise ValueError("num_experts_per_tok is missing")
        router = self._router(self.n_routed_experts, self.num_experts_per_tok)
        shared_width = self.moe_intermediate_size * (self.n_shared_experts or 0)
        return MoeSpec(
            router, self.moe_intermediate_size, MlpSpec(shared_width, self.mlp_bias) if shared_width else None
        )

    def _router(self, experts: int, top_k: int) -> RouterSpec:
        groups, top_groups = (1, 1) if self.topk_method == "greedy" else (self.n_group, self.topk_group)
        if not groups or not top_groups:
            raise ValueError("group_limited_greedy routing needs n_group and topk_group")
        normalize = bool(self.norm_topk_prob) and top_k > 1
        return RouterSpec(
            experts, top_k, normalize, 1.0 if normalize else self.routed_scaling_factor, groups, top_groups
        )
