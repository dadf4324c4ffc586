"""The names that PEFT gives to LoRA's factors.

Routed experts come in two forms. The per-expert form has a pair of factors for each expert and projection. The stacked
form has a pair for all of a layer's gate/up and another for all of its down; a family stored stacked is written so.
"""

from torch import Tensor

from moezoo.nn.experts import Experts
from moezoo.nn.lora import Site
from moezoo.weights.pieces import Layout

PREFIX = "base_model.model."
CHECK_IT = "Check that the adapter is whole and was trained on this base model."
MERGE_IN_PEFT = "Merge it into its base with PEFT, and load the result."

Pair = tuple[Tensor, Tensor]


def factor_keys(module: str) -> tuple[str, str]:
    return f"{PREFIX}{module}.lora_A.weight", f"{PREFIX}{module}.lora_B.weight"


def module_names(site: Site, layout: Layout) -> list[str]:
    """Returns PEFT's module name for a site, or one for each expert if it is routed."""
    if not site.is_routed:
        return [layout.key(site.parameter).removesuffix(".weight")]
    projection = layout.each_expert[Experts.PROJECTIONS.index(site.name)]
    return [f"{layout.moe_prefix(site.parameter)}.experts.{e}.{projection}" for e in range(len(site.weight))]


def stack_name(site: Site, layout: Layout, nested: bool) -> str:
    """Returns PEFT's module name for stacked experts, which it wraps once for each stack, gate/up innermost."""
    inner = nested and site.name != "down_proj"
    return f"{layout.moe_prefix(site.parameter)}.experts{'.base_layer' if inner else ''}"
