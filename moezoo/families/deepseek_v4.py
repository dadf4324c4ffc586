"""DeepSeek-V4: a window beside compressed blocks, mixed residual streams, and some experts chosen by the token's id."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from moezoo.families.config import Config, RopeScaling, Share
from moezoo.families.deepseek_sparse import PUBLISHED_MIXERS
from moezoo.hf.layout import TRANSFORMERS_5_STACKS, Layout
from moezoo.spec import (
    CompressedSpec,
    IndexerSpec,
    MixedStreamsSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    RotarySpec,
    RouterSpec,
    usual_layer,
)

Compressed = Literal["compressed_sparse_attention", "heavily_compressed_attention"]
_RATIOS: dict[Compressed, int] = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
_KINDS = {0: "sliding_attention"} | {ratio: kind for kind, ratio in _RATIOS.items()}

_SHORT = (
    PUBLISHED_MIXERS,
    ("^lm_head", "head"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn", "attn"),
    (r"\.([qo]_[ab]|kv)_proj", r".w\1"),
    ("q_a_norm", "q_norm"),
    ("sinks", "attn_sink"),
    ("position_bias", "ape"),
    ("compressor.gate_proj", "compressor.wgate"),
    ("compressor.kv_norm", "compressor.norm"),
    *zip(("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"), strict=True),
)
_HEAD_MIXER = ("last_mixer.", "hc_head.hc_")
_SAVED = Layout("ffn", router_bias="gate.bias", each_expert=("w1", "w3", "w2"), has_per_expert_adapters=False)
_IN_MEMORY = (
    _HEAD_MIXER,
    ("self_attn.indexer.compressor.", "self_attn.compressor.indexer."),
    ("self_attn.indexer.wq_b.", "self_attn.compressor.indexer.q_b_proj."),
    ("self_attn.indexer.", "self_attn.compressor.indexer.scorer."),
)


class Rope(RopeScaling):
    rope_theta: PositiveFloat
    partial_rotary_factor: Share = 1.0  # type: ignore[assignment]


class DeepseekV4(Config):
    LAYOUTS = (
        replace(_SAVED, prefix="", renamed=(("embed_tokens.", "embed."), ("last_mixer.", "hc_head_")), replaced=_SHORT),
        replace(_SAVED, renamed=(_HEAD_MIXER,), replaced=(*_SHORT, ("kv_norm", "norm"))),  # as transformers saves it
        Layout(stacked=TRANSFORMERS_5_STACKS, renamed=_IN_MEMORY, whole_targets=True),
    )
    RENAMED = (("num_local_experts", "n_routed_experts"), ("intermediate_size", "moe_intermediate_size"))
    CARRIED = ("mtp.",)
    IS_IN_TRANSFORMERS_4 = False

    vocab_size: PositiveInt = 129280
    num_hidden_layers: PositiveInt = 43
    num_attention_heads: PositiveInt = 64
    num_key_value_heads: Literal[1] = 1
    head_dim: PositiveInt = 512
    max_position_embeddings: PositiveInt = 1048576
    q_lora_rank: PositiveInt = 1024
    o_groups: PositiveInt = 8
    o_lora_rank: PositiveInt = 1024
    sliding_window: PositiveInt = 128
    attention_bias: Literal[False] = False

    # Transformers saves the first line of each of these groups in place of the others.
    rope_parameters: dict[Literal["main", "compress"], Rope] | None = None
    partial_rotary_factor: Share | None = None  # type: ignore[assignment]
    qk_rope_head_dim: PositiveInt | None = None
    compress_rope_theta: PositiveFloat = 160000.0

    layer_types: list[Compressed | Literal["sliding_attention"]] | None = None
    compress_ratios: list[Literal[0, 4, 128]] | None = None

    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    num_hash_layers: NonNegativeInt = 3

    compress_rates: dict[Compressed, PositiveInt] | None = None
    compress_rate_csa: Literal[None] = None
    compress_rate_hca: Literal[None] = None
    index_n_heads: PositiveInt = 64
    index_head_dim: PositiveInt = 128
    index_topk: PositiveInt = 512
    hc_mult: PositiveInt = 4
    hc_eps: PositiveFloat = 1e-6
    hc_sinkhorn_iters: PositiveInt = 20

    moe_intermediate_size: PositiveInt = 2048
    n_routed_experts: PositiveInt = 256
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: PositiveInt = 6
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    norm_topk_prob: Literal[True] = True
    routed_scaling_factor: float = 1.5
    swiglu_limit: PositiveFloat = 10.0
    mlp_bias: Literal[False] = False

    @classmethod
    def settings(cls, raw: dict[str, Any]) -> dict[str, Any]:
        by_kind = raw.get("rope_parameters")
        has_both = isinstance(by_kind, dict) and by_kind.keys() >= {"main", "compress"}
        return super().settings(raw) | ({"rope_parameters": by_kind} if has_both else {})

    def spec(self) -> ModelSpec:
        count = self.num_hidden_layers
        usual = [*[128] * 2, *[128, 4] * count]
        kinds: Sequence[str] = self.layer_types or [_KINDS[ratio] for ratio in self.compress_ratios or usual]
        kinds = self.each_layer("compress_ratios or layer_types", kinds[:count], ())  # one more is for drafting
        routers: Sequence[str] = self.mlp_layer_types or [
            "hash_moe" if n < self.num_hash_layers else "moe" for n in range(count)
        ]
        routers = self.each_layer("mlp_layer_types", routers[:count], ())
        return self.decoder(
            (
                usual_layer(self._attention(n, kinds[n]), self._moe(routers[n]), streams=("attn_hc", "ffn_hc"))
                for n in range(count)
            ),
            rotary=None,
            streams=MixedStreamsSpec(self.hc_mult, self.hc_sinkhorn_iters, self.hc_eps),
            unadapted=("o_a_proj",),  # PEFT takes it for a plain linear layer, and raises
        )

    def _attention(self, index: int, kind: Any) -> CompressedSpec:
        ratio = (_RATIOS | (self.compress_rates or {})).get(kind, 0)
        indexer = IndexerSpec(self.index_n_heads, self.index_head_dim, self.index_topk, ratio)
        return CompressedSpec(
            heads=self.num_attention_heads,
            head_size=self.head_dim,
            query_rank=self.q_lora_rank,
            output_groups=self.o_groups,
            output_rank=self.o_lora_rank,
            window=self.sliding_window,
            rotary=self._rotary(bool(ratio)),
            ratio=ratio,
            indexer=indexer if kind == "compressed_sparse_attention" else None,
            number=index,
        )

    def _rotary(self, is_compressed: bool) -> RotarySpec:
        """Only the layers with entries are scaled, and their cosines and sines keep their size."""
        if self.rope_parameters:
            rope = self.rope_parameters["compress" if is_compressed else "main"]
            own = self.model_copy(update={"rope_theta": rope.rope_theta, "rope_scaling": rope})
            return own.rotary(int(self.head_dim * rope.partial_rotary_factor))
        share = self.partial_rotary_factor or (self.qk_rope_head_dim or self.head_dim / 8) / self.head_dim
        if not is_compressed:
            return RotarySpec(int(self.head_dim * share), self.rope_theta)
        rotary = self.rotary(int(self.head_dim * share))
        amplitude = (self.rope_scaling and self.rope_scaling.attention_factor) or 1.0
        return replace(rotary, theta=self.compress_rope_theta, amplitude=amplitude)

    def _moe(self, kind: str) -> MoeSpec:
        choice = self.n_routed_experts, self.num_experts_per_tok, True, self.routed_scaling_factor
        router = RouterSpec(*choice, sigmoid=True, softplus=True, by_token=kind == "hash_moe")
        limited: dict[str, Any] = {"activation": "limited_swiglu", "constants": (self.swiglu_limit,)}
        return MoeSpec(router, self.moe_intermediate_size, MlpSpec(self.moe_intermediate_size, **limited), **limited)
