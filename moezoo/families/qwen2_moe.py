"""Qwen2-MoE and Qwen1.5-MoE: biased queries, keys and values, and one shared expert behind a sigmoid gate."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from moezoo.families.config import Config
from moezoo.spec import BalanceSpec, LayerSpec, MlpSpec, ModelSpec, MoeSpec, RouterSpec
from moezoo.weights.pieces import TRANSFORMERS_5_STACKS, Layout


class Qwen2Moe(Config):
    LAYOUTS = (Layout(shared="shared_expert"), Layout(shared="shared_expert", stacked=TRANSFORMERS_5_STACKS))

    vocab_size: PositiveInt = 151936
    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 5632
    num_hidden_layers: PositiveInt = 24
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 16
    max_position_embeddings: PositiveInt = 32768
    qkv_bias: bool = True

    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    num_experts: NonNegativeInt = 60
    num_experts_per_tok: PositiveInt = 4
    norm_topk_prob: bool = False
    moe_intermediate_size: PositiveInt = 1408
    shared_expert_intermediate_size: PositiveInt = 5632
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None
    router_aux_loss_coef: float = 0.001

    def spec(self) -> ModelSpec:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have one entry for each of num_hidden_layers")
        layers = (
            LayerSpec(self.grouped_query(qkv_bias=self.qkv_bias, window=self._window(index)), self._feed_forward(index))
            for index in range(self.num_hidden_layers)
        )
        return self.decoder(layers, balance=BalanceSpec("model", self.router_aux_loss_coef))

    def _window(self, index: int) -> int | None:
        if self.layer_types is None:
            slides = index % 2 == 0 and index < self.max_window_layers
        else:
            slides = self.layer_types[index] == "sliding_attention"
        return (self.sliding_window or None) if slides and self.use_sliding_window else None

    def _feed_forward(self, index: int) -> MlpSpec | MoeSpec:
        if not self.num_experts or index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step:
            return MlpSpec(self.intermediate_size)
        router = RouterSpec(self.num_experts, self.num_experts_per_tok, normalize=self.norm_topk_prob)
        return MoeSpec(router, self.moe_intermediate_size, MlpSpec(self.shared_expert_intermediate_size), True)
