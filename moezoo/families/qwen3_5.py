"""Qwen3.5 and 3.6: Qwen3-Next with four input projections in the delta rule, beside a vision tower."""

from dataclasses import replace
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from moezoo.families.qwen3_next import Qwen3Next
from moezoo.spec import DeltaRuleSpec
from moezoo.weights.pieces import BESIDE_TOWER, TRANSFORMERS_5_STACKS, Layout, under

_EACH_EXPERT = Layout(shared="shared_expert", causal_prefix="model.")
_LAYOUTS = replace(_EACH_EXPERT, stacked=TRANSFORMERS_5_STACKS), _EACH_EXPERT


class Qwen35MoeText(Qwen3Next):
    # Transformers keeps the longer names when it saves the text model alone.
    LAYOUTS = under(("model.", BESIDE_TOWER), _LAYOUTS)
    CARRIED = ("mtp.", "model.visual.")
    IS_IN_TRANSFORMERS_4 = False

    vocab_size: PositiveInt = 248320
    num_hidden_layers: PositiveInt = 40
    num_experts: NonNegativeInt = 256
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: Literal[True] = True

    def _delta_rule(self) -> DeltaRuleSpec:
        return replace(super()._delta_rule(), joined=False)


class Qwen35Text(Qwen35MoeText):
    hidden_size: PositiveInt = 4096
    intermediate_size: NonNegativeInt = 12288
    num_hidden_layers: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = 4
    num_experts: Literal[0] = 0


class Qwen35Moe(Qwen35MoeText):
    LAYOUTS = under((BESIDE_TOWER, "model."), _LAYOUTS)


class Qwen35(Qwen35Text):
    LAYOUTS = Qwen35Moe.LAYOUTS
