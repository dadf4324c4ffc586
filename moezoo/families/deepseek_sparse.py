"""GLM-5 and DeepSeek-V3.2, which are DeepSeek-V3 with an indexer, and GLM-5.3-Flash, which is built on them."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from moezoo.families.deepseek import DeepseekV3, Glm4MoeLite
from moezoo.hf.layout import BESIDE_TOWER, TRANSFORMERS_5_STACKS, Layout
from moezoo.hf.source import text_settings
from moezoo.spec import (
    STEEPEST_DECAY,
    ChannelDeltaSpec,
    IndexerSpec,
    LatentSpec,
    MixedStreamsSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    SparseSpec,
    usual_layer,
)

Sparse = Literal["indexed_attention", "deepseek_sparse_attention", "full_attention"]
IndexerTypes = list[Literal["full", "shared"]]
PUBLISHED_MIXERS = (r"(attn|ffn)_hc\.", r"hc_\1_")


def _spelled_out(pattern: Any) -> Any:
    return [{"F": "full", "S": "shared"}.get(each, each) for each in pattern] if isinstance(pattern, str) else pattern


class GlmMoeDsa(Glm4MoeLite):
    RENAMED = (*DeepseekV3.RENAMED, ("num_experts", "n_routed_experts"))

    hidden_size: PositiveInt = 6144
    intermediate_size: NonNegativeInt = 12288
    num_hidden_layers: PositiveInt = 78
    num_attention_heads: PositiveInt = 64
    head_dim: Any = None  # it is no size of this model
    q_lora_rank: PositiveInt = 2048
    mlp_bias: Literal[False] = False
    layer_types: list[Sparse] | None = None

    index_n_heads: PositiveInt = 32
    index_head_dim: PositiveInt = 128
    index_topk: PositiveInt = 2048
    indexer_rope_interleave: Literal[True] = True
    indexer_types: IndexerTypes | None = None
    index_topk_pattern: Annotated[IndexerTypes | None, BeforeValidator(_spelled_out)] = None
    index_topk_freq: PositiveInt = 1
    index_skip_topk_offset: int = 2

    first_k_dense_replace: NonNegativeInt = 3
    moe_intermediate_size: PositiveInt = 2048
    n_routed_experts: PositiveInt | None = 256
    num_experts_per_tok: PositiveInt | None = 8
    routed_scaling_factor: float = 2.5

    def _mixer(self, index: int) -> Any:
        period = range(1 - self.index_skip_topk_offset, self.num_hidden_layers + 1 - self.index_skip_topk_offset)
        usual = ["shared" if max(each, 0) % self.index_topk_freq else "full" for each in period]
        kinds = self.each_layer("indexer_types", self.indexer_types or self.index_topk_pattern, usual)
        chooser = index
        while chooser >= 0 and self._is_sparse(chooser) and kinds[chooser] == "shared":
            chooser -= 1
        if chooser < 0 or not self._is_sparse(chooser):
            raise ValueError(f"layer {index} has a shared indexer, but follows no layer with a full one")
        if self.index_head_dim < self.qk_rope_head_dim:
            raise ValueError("index_head_dim must be at least qk_rope_head_dim")
        return SparseSpec(self._attention(), self._indexer(), chooser, shares=chooser != index)

    def _is_sparse(self, index: int) -> bool:
        return True

    def _indexer(self) -> IndexerSpec:
        return IndexerSpec(
            self.index_n_heads, self.index_head_dim, self.index_topk, adjacent=self.indexer_rope_interleave
        )


class DeepseekV32(GlmMoeDsa):
    vocab_size: PositiveInt = 129280
    hidden_size: PositiveInt = 7168
    intermediate_size: NonNegativeInt = 18432
    num_hidden_layers: PositiveInt = 61
    num_attention_heads: PositiveInt = 128
    max_position_embeddings: PositiveInt = 163840
    rms_norm_eps: PositiveFloat = 1e-6
    q_lora_rank: PositiveInt = 1536
    qk_nope_head_dim: PositiveInt = 128
    v_head_dim: PositiveInt = 128
    index_n_heads: PositiveInt = 64
    indexer_rope_interleave: Literal[False] = False  # type: ignore[assignment]
    n_group: NonNegativeInt | None = 8
    topk_group: NonNegativeInt | None = 4

    def spec(self) -> ModelSpec:
        return DeepseekV3.spec(self)  # with its balance loss


_LINEAR_KEYS = {"num_heads": "linear_num_heads", "head_dim": "linear_head_dim"}
_LINEAR_KEYS |= {"short_conv_kernel_size": "linear_conv_kernel_dim", "gate_lower_bound": "linear_lower_bound"}
_IN_MEMORY = (r"conv1d\.[qkv]\.", "conv1d."), (r"(f_[ab]_proj|dt_bias|A_log)", r"forget_gate.\1")


class Glm5Next(GlmMoeDsa):
    """GLM-5.3-Flash has a delta rule in most layers, no rotary, and DeepSeek-V4's streams, beside a vision tower."""

    LAYOUTS = (
        Layout(
            prefix=BESIDE_TOWER,
            replaced=(PUBLISHED_MIXERS, (r"conv1d\.([qkv])\.", r"\1_conv1d.")),
            has_per_expert_adapters=False,
        ),
        Layout(prefix=BESIDE_TOWER, stacked=TRANSFORMERS_5_STACKS, replaced=_IN_MEMORY, whole_targets=True),
    )
    CARRIED: ClassVar[tuple[str, ...]] = ("model.visual.",)

    hidden_size: PositiveInt = 4096
    num_hidden_layers: PositiveInt = 45
    max_position_embeddings: PositiveInt = 1048576
    pad_token_id: int | None = 154820
    q_lora_rank: PositiveInt = 1536
    qk_nope_head_dim: PositiveInt = 256
    qk_rope_head_dim: Literal[0] = 0
    mla_use_nope: Literal[True] = True
    rope_scaling: Literal[None] = None
    n_routed_experts: PositiveInt | None = 288
    swiglu_limit: PositiveFloat = 10.0

    layer_types: list[Sparse | Literal["linear_attention"]] | None = None  # type: ignore[assignment]
    linear_num_heads: PositiveInt = 64
    linear_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: PositiveInt = 4
    linear_lower_bound: Annotated[float, Field(ge=STEEPEST_DECAY, lt=0)] = -5.0

    index_kpool: PositiveInt = 16
    index_kpool_compress: Literal[True] = True
    index_kpool_always_select_tail: bool = True
    mhc: Literal[True] = True
    hc_mult: PositiveInt = 4
    hc_eps: PositiveFloat = 1e-6
    hc_sinkhorn_iters: PositiveInt = 20

    @classmethod
    def settings(cls, raw: dict[str, Any]) -> dict[str, Any]:
        given = text_settings(raw).get("linear_attn_config")
        linear = given if isinstance(given, dict) else {}
        return super().settings(raw) | {ours: linear[key] for key, ours in _LINEAR_KEYS.items() if key in linear}

    def spec(self) -> ModelSpec:
        layers = range(self.num_hidden_layers)
        return self.decoder(
            (usual_layer(self._mixer(n), self._feed_forward(n), streams=("attn_hc", "ffn_hc")) for n in layers),
            rotary=None,
            streams=MixedStreamsSpec(self.hc_mult, self.hc_sinkhorn_iters, self.hc_eps, mean_at_end=True),
        )

    def _is_sparse(self, index: int) -> bool:
        period = [*["linear_attention"] * 3, "indexed_attention"]
        return self.each_layer("layer_types", self.layer_types, period)[index] != "linear_attention"

    def _mixer(self, index: int) -> Any:
        if self._is_sparse(index):
            return super()._mixer(index)
        sizes = self.linear_num_heads, self.linear_head_dim, self.linear_conv_kernel_dim
        return ChannelDeltaSpec(*sizes, self.linear_lower_bound)

    def _attention(self) -> LatentSpec:
        return replace(super()._attention(), norm_eps=self.rms_norm_eps)

    def _indexer(self) -> IndexerSpec:
        sizes = self.index_n_heads, self.index_head_dim, self.index_topk, self.index_kpool
        return IndexerSpec.of_tokens(*sizes, pools=True, tail=self.index_kpool_always_select_tail)

    def _feed_forward(self, index: int) -> MlpSpec | MoeSpec:
        limited: dict[str, Any] = {"activation": "limited_swiglu", "constants": (self.swiglu_limit,)}
        body = replace(super()._feed_forward(index), **limited)
        return (
            replace(body, shared=replace(body.shared, **limited)) if isinstance(body, MoeSpec) and body.shared else body
        )
