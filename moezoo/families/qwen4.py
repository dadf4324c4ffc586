"""Qwen4 is Qwen3.5 with gated residual streams in place of its norms, sparse attention, and hashed n-grams."""

from dataclasses import replace
from itertools import count, islice
from math import isqrt
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from moezoo.families.config import Share
from moezoo.families.qwen import Qwen35MoeText
from moezoo.hf.layout import BESIDE_TOWER, TRANSFORMERS_5_STACKS, Layout, under
from moezoo.spec import (
    DeltaRuleSpec,
    GatedStreamsSpec,
    GroupedQuerySpec,
    IndexerSpec,
    LayerSpec,
    ModelSpec,
    NGramSpec,
    SparseSpec,
    SublayerSpec,
)

_RENAMED = (("last_mixer.", "hyper_connection_mixer."),)
_EACH_EXPERT = Layout(shared="shared_expert", renamed=_RENAMED, causal_prefix="model.", whole_targets=True)
_STACKED = replace(_EACH_EXPERT, stacked=TRANSFORMERS_5_STACKS)
_LAYOUTS = _STACKED, _EACH_EXPERT, replace(_STACKED, replaced=((r"shard_[0-9]+\.", ""),))


class Qwen4MoeText(Qwen35MoeText):
    LAYOUTS = under(("model.", BESIDE_TOWER), _LAYOUTS)

    eos_token_id: int | list[int] | None = None
    partial_rotary_factor: Share = 1.0  # type: ignore[assignment]
    layer_types: list[Literal["linear_attention", "full_attention", "indexed_attention"]] | None = None  # type: ignore[assignment]
    output_gate_type: Literal["silu", "sigmoid", None] = None
    num_experts: NonNegativeInt = 512
    num_experts_per_tok: PositiveInt = 10
    norm_topk_prob: bool = True  # type: ignore[assignment]
    hc_count: PositiveInt = 4
    hc_lowrank: PositiveInt = 320

    indexer_n_heads: PositiveInt = 4
    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: PositiveInt = 256
    indexer_budget: PositiveInt = 2048
    indexer_compress_ratio: PositiveInt = 4

    ple_layer_ids: list[PositiveInt] | None = None  # they count from 1
    ple_embed_dim: PositiveInt | None = None
    ple_conv_kernel_size: Annotated[int, Field(ge=1, le=64)] = 4
    ngram_size: Annotated[int, Field(ge=2, le=16)] = 3
    heads_per_ngram: Annotated[int, Field(ge=1, le=64)] = 8
    ngram_vocab_size_base: Annotated[int, Field(ge=2, le=2**32)] = 20_000_000
    make_ngram_vocab_size_divisible_by: PositiveInt = 128
    split_ngram_parts: Annotated[int, Field(ge=1, le=4096)] = 512

    @classmethod
    def settings(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """The n-grams stop at the text model's own end token, whatever the whole model's is."""
        inner = raw.get("text_config")
        return super().settings(raw) | ({"eos_token_id": inner.get("eos_token_id")} if isinstance(inner, dict) else {})

    def spec(self) -> ModelSpec:
        if max(self.ple_layer_ids or [0]) > self.num_hidden_layers:
            raise ValueError("ple_layer_ids has a layer beyond num_hidden_layers")
        if self.indexer_head_dim < int(self.head_size * self.partial_rotary_factor):
            raise ValueError("indexer_head_dim must be at least the rotated part of a head")
        return replace(super().spec(), streams=GatedStreamsSpec(self.hc_count, self.hc_lowrank), final_norm=False)

    def _layer(self, index: int, kind: str) -> LayerSpec:
        mixer, feed_forward = super()._layer(index, kind).sublayers
        if isinstance(mixer.body, GroupedQuerySpec):
            sizes = self.indexer_n_heads, self.indexer_head_dim, self.indexer_budget, self.indexer_compress_ratio
            mixer = replace(mixer, body=SparseSpec(mixer.body, IndexerSpec.of_tokens(*sizes), index))
        with_ngrams = sorted(set(self.ple_layer_ids or ()))
        ngrams = [self._ngrams(with_ngrams.index(index + 1))] if index + 1 in with_ngrams else []
        mixer = replace(mixer, norm=None, streams="attn_hyper_connection")
        return LayerSpec((*ngrams, mixer, replace(feed_forward, norm=None, streams="mlp_hyper_connection")))

    def _delta_rule(self) -> DeltaRuleSpec:
        return replace(super()._delta_rule(), sigmoid_gate=self.output_gate_type == "sigmoid")

    def _ngrams(self, number: int) -> SublayerSpec:
        """The heads of all the tables have the primes from `ngram_vocab_size_base` on as their numbers of rows."""
        heads, size = (self.ngram_size - 1) * self.heads_per_ngram, self.ple_embed_dim or self.hidden_size
        stops = [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id
        if not stops or size % heads:
            raise ValueError("ple_layer_ids needs an eos_token_id, and a ple_embed_dim that its heads divide")
        primes = (n for n in count(self.ngram_vocab_size_base) if all(n % each for each in range(2, isqrt(n) + 1)))
        head_rows = tuple(islice(primes, number * heads, (number + 1) * heads))
        rows = sum(head_rows) + -sum(head_rows) % self.make_ngram_vocab_size_divisible_by
        rest = self.split_ngram_parts, self.ple_conv_kernel_size, stops[0]
        return SublayerSpec("ple", NGramSpec(self.ngram_size, head_rows, rows, size, *rest), None)


class Qwen4Text(Qwen4MoeText):
    intermediate_size: NonNegativeInt = 12288
    indexer_n_heads: PositiveInt = 16
    num_experts: Literal[0] = 0


class Qwen4Moe(Qwen4MoeText):
    LAYOUTS = under((BESIDE_TOWER, "model."), _LAYOUTS)


class Qwen4(Qwen4Text):
    LAYOUTS = Qwen4Moe.LAYOUTS
