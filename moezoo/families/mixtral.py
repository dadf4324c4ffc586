"""Mixtral: Mistral's attention, and a few wide experts in every layer."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from moezoo.families.mistral import Mistral
from moezoo.spec import BalanceSpec, ModelSpec, MoeSpec, RouterSpec, usual_layer
from moezoo.weights.pieces import TRANSFORMERS_5_STACKS, Layout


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
