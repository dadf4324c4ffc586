"""Qwen2-MoE and Qwen1.5-MoE: Qwen2's attention, and one shared expert behind a sigmoid gate."""

from dataclasses import replace
from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveInt

from moezoo.families.qwen2 import Qwen2
from moezoo.spec import BalanceSpec, MlpSpec, ModelSpec, MoeSpec, RouterSpec
from moezoo.weights.pieces import TRANSFORMERS_5_STACKS, Layout


class Qwen2Moe(Qwen2):
    LAYOUTS: ClassVar[tuple[Layout, ...]] = (
        Layout(shared="shared_expert"),
        Layout(shared="shared_expert", stacked=TRANSFORMERS_5_STACKS),
    )

    hidden_size: PositiveInt = 2048
    intermediate_size: NonNegativeInt = 5632
    num_hidden_layers: PositiveInt = 24
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 16
    qkv_bias: bool = True

    num_experts: NonNegativeInt = 60
    num_experts_per_tok: PositiveInt = 4
    norm_topk_prob: bool = False
    moe_intermediate_size: PositiveInt = 1408
    shared_expert_intermediate_size: PositiveInt = 5632
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None
    router_aux_loss_coef: float = 0.001

    def spec(self) -> ModelSpec:
        return replace(super().spec(), balance=BalanceSpec("model", self.router_aux_loss_coef))

    def _slides(self, index: int) -> bool:
        return index % 2 == 0 and index < self.max_window_layers

    def _attention(self) -> dict[str, Any]:
        return {"qkv_bias": self.qkv_bias}

    def _feed_forward(self, index: int) -> MlpSpec | MoeSpec:
        if not self.num_experts or index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step:
            return MlpSpec(self.intermediate_size)
        return self._moe(RouterSpec(self.num_experts, self.num_experts_per_tok, normalize=self.norm_topk_prob))

    def _moe(self, router: RouterSpec) -> MoeSpec:
        return MoeSpec(router, self.moe_intermediate_size, MlpSpec(self.shared_expert_intermediate_size), True)
