"""DeepSeek-V2 and V3, and Kimi-K2, K2.5 and GLM-4, which are built on V3.

Where `transformers` departs from the authors' code, this follows the authors: it honours `norm_topk_prob` and
`moe_layer_freq`, and has their balance loss.
"""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from moezoo.families.config import Config, Share, yarn_gain
from moezoo.hf.layout import BESIDE_TOWER, TRANSFORMERS_5_STACKS, Layout
from moezoo.spec import BalanceSpec, LatentSpec, MlpSpec, ModelSpec, MoeSpec, RouterSpec, usual_layer


class DeepseekV2(Config):
    LAYOUTS: ClassVar[tuple[Layout, ...]] = (Layout(), Layout(stacked=TRANSFORMERS_5_STACKS))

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
            (usual_layer(self._mixer(index), self._feed_forward(index)) for index in range(self.num_hidden_layers)),
            rotary_size=self.qk_rope_head_dim,
            balance=BalanceSpec("document" if self.seq_aux else "layer", self.aux_loss_alpha),
        )

    def _mixer(self, index: int) -> Any:
        return self._attention()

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


class DeepseekV3(DeepseekV2):
    RENAMED: ClassVar[tuple[tuple[str, str], ...]] = (
        ("num_local_experts", "n_routed_experts"),
        ("num_mtp_layers", "num_nextn_predict_layers"),
    )

    vocab_size: PositiveInt = 129280
    hidden_size: PositiveInt = 7168
    intermediate_size: NonNegativeInt = 18432
    num_hidden_layers: PositiveInt = 61
    num_attention_heads: PositiveInt = 128
    max_position_embeddings: PositiveInt = 4096
    rope_interleave: Literal[True] = True

    first_k_dense_replace: NonNegativeInt = 3
    moe_intermediate_size: PositiveInt = 2048
    n_routed_experts: PositiveInt | None = 256
    n_shared_experts: NonNegativeInt | None = 1
    num_experts_per_tok: PositiveInt | None = 8
    scoring_func: Literal["sigmoid"] = "sigmoid"  # type: ignore[assignment]
    topk_method: Literal["noaux_tc"] = "noaux_tc"  # type: ignore[assignment]
    n_group: NonNegativeInt | None = 8
    topk_group: NonNegativeInt | None = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: float = 2.5
    num_nextn_predict_layers: NonNegativeInt = 1

    def is_carried(self, key: str) -> bool:
        after_last = range(self.num_hidden_layers, self.num_hidden_layers + self.num_nextn_predict_layers)
        return key.startswith(
            (*self.CARRIED, *(f"{each.prefix}layers.{n}." for each in self.LAYOUTS for n in after_last))
        )

    def _router(self, experts: int, top_k: int) -> RouterSpec:
        groups = (self.n_group, 1 if self.topk_group is None else self.topk_group) if self.n_group else (1, 1)
        return RouterSpec(experts, top_k, bool(self.norm_topk_prob), self.routed_scaling_factor, *groups, sigmoid=True)


class KimiK2(DeepseekV3):
    @classmethod
    def portable(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """Names the export as DeepSeek-V3, since transformers knows "kimi_k2" only through the checkpoint's Python."""
        return super().portable(raw) | {"model_type": "deepseek_v3"}


_KIMI = Layout(
    prefix="language_model.model.", replaced=(("^lm_head", "language_model.lm_head"),), has_per_expert_adapters=False
)


class KimiK25(DeepseekV3):
    """Kimi-K2.5 is K2 beside a vision tower."""

    LAYOUTS = (
        _KIMI,
        replace(_KIMI, replaced=(*_KIMI.replaced, ("layers", "blocks"))),  # as transformers saves it
        Layout(prefix=BESIDE_TOWER, stacked=TRANSFORMERS_5_STACKS, whole_targets=True),
    )
    CARRIED = ("vision_tower.", "mm_projector.", "model.vision_tower.", "model.mm_projector.")
    IS_IN_TRANSFORMERS_4 = False


class Glm4Moe(DeepseekV3):
    """GLM-4.5 to 4.7 have DeepSeek-V3's experts with no balance loss. Only GLM-4.7-Flash has latent attention."""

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
