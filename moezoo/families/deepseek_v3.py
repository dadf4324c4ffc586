"""DeepSeek-V3 and Moonlight: DeepSeek-V2 with sigmoid scores, and a bias that steers the choice of experts."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from moezoo.families.deepseek_v2 import DeepseekV2
from moezoo.spec import RouterSpec


class DeepseekV3(DeepseekV2):
    RENAMED = (("num_local_experts", "n_routed_experts"), ("num_mtp_layers", "num_nextn_predict_layers"))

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
        return key.startswith(tuple(f"model.layers.{index}." for index in after_last))

    def _router(self, experts: int, top_k: int) -> RouterSpec:
        groups = (self.n_group, 1 if self.topk_group is None else self.topk_group) if self.n_group else (1, 1)
        return RouterSpec(experts, top_k, bool(self.norm_topk_prob), self.routed_scaling_factor, *groups, sigmoid=True)
