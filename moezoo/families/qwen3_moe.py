"""Qwen3-MoE: Qwen3's attention, and routed experts with no shared one."""

from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from moezoo.families.qwen2_moe import Qwen2Moe
from moezoo.spec import MoeSpec, RouterSpec


class Qwen3Moe(Qwen2Moe):
    RENAMED = (("num_local_experts", "num_experts"),)

    intermediate_size: NonNegativeInt = 6144
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = 4
    attention_bias: bool = False

    num_experts: NonNegativeInt = 128
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    shared_expert_intermediate_size: Any = 0  # transformers ignores it for this family

    def _slides(self, index: int) -> bool:
        return True

    def _attention(self) -> dict[str, Any]:
        return {"qkv_bias": self.attention_bias, "out_bias": self.attention_bias, "qk_norm": "head"}

    def _moe(self, router: RouterSpec) -> MoeSpec:
        return MoeSpec(router, self.moe_intermediate_size)
