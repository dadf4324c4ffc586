"""Granite MoE: Llama's attention, experts in every layer, and four scalars."""

from typing import ClassVar

from pydantic import PositiveFloat, PositiveInt

from moezoo.families.config import Config
from moezoo.spec import BalanceSpec, GroupedQuerySpec, LayerSpec, ModelSpec, MoeSpec, RouterSpec, usual_layer
from moezoo.weights.pieces import TRANSFORMERS_5_STACKS, Layout


class GraniteMoe(Config):
    LAYOUTS: ClassVar[tuple[Layout, ...]] = (
        Layout("block_sparse_moe", "router.layer.weight", stacked=("input_linear.weight", "output_linear.weight")),
        Layout("block_sparse_moe", "router.weight", stacked=TRANSFORMERS_5_STACKS),
    )

    num_local_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2
    router_aux_loss_coef: float = 0.001
    attention_bias: bool = False
    attention_multiplier: float = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0

    def spec(self) -> ModelSpec:
        return self.decoder(
            self._layers(),
            balance=BalanceSpec("model", self.router_aux_loss_coef),
            embedding_scale=self.embedding_multiplier,
            residual_scale=self.residual_multiplier,
            logit_scale=1 / self.logits_scaling,
        )

    def _layers(self) -> list[LayerSpec]:
        return [usual_layer(self._attention(), self._moe())] * self.num_hidden_layers

    def _attention(self) -> GroupedQuerySpec:
        bias = self.attention_bias
        return self.grouped_query(scale=self.attention_multiplier, qkv_bias=bias, out_bias=bias)

    def _moe(self) -> MoeSpec:
        # A softmax over the chosen experts equals a softmax over all, renormalised.
        router = RouterSpec(self.num_local_experts, self.num_experts_per_tok, normalize=True)
        return MoeSpec(router, self.intermediate_size)
