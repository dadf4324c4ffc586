"""Llama, Mistral and Mixtral."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from moezoo.families.config import Config
from moezoo.hf.layout import TRANSFORMERS_5_STACKS, Layout
from moezoo.spec import BalanceSpec, MlpSpec, ModelSpec, MoeSpec, RouterSpec, usual_layer


class Llama(Config):
    attention_bias: bool = False
    mlp_bias: bool = False

    def spec(self) -> ModelSpec:
        attention = self.grouped_query(qkv_bias=self.attention_bias, out_bias=self.attention_bias)
        layer = usual_layer(attention, MlpSpec(self.intermediate_size, self.mlp_bias))
        return self.decoder([layer] * self.num_hidden_layers)


class Mistral(Config):
    intermediate_size: PositiveInt = 14336
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    sliding_window: PositiveInt | None = 4096
    layer_types: Literal[None] = None  # with these, transformers reads the model as another family

    def spec(self) -> ModelSpec:
        layer = usual_layer(self.grouped_query(window=self.sliding_window), MlpSpec(self.intermediate_size))
        return self.decoder([layer] * self.num_hidden_layers)


class Mixtral(Mistral):
    LAYOUTS = (Layout("block_sparse_moe", each_expert=("w1", "w3", "w2")), Layout(stacked=TRANSFORMERS_5_STACKS))
    RENAMED = (("num_experts", "num_local_experts"),)

    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 1e6
    sliding_window: PositiveInt | None = None

    num_local_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2
    router_aux_loss_coef: float = 0.001
    router_jitter_noise: Literal[0] = 0

    def spec(self) -> ModelSpec:
        router = RouterSpec(self.num_local_experts, self.num_experts_per_tok, normalize=True)
        layer = usual_layer(self.grouped_query(window=self.sliding_window), MoeSpec(router, self.intermediate_size))
        return self.decoder([layer] * self.num_hidden_layers, balance=BalanceSpec("model", self.router_aux_loss_coef))
