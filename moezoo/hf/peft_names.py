"""Names LoRA's factors and trained tokens as PEFT does.

Routed experts come in two forms. The per-expert form has a pair of factors for each expert and projection. The stacked
form has a pair for all of a layer's gate/up and another for all of its down; a family stored stacked is written so.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from torch import Tensor

from moezoo.hf.layout import Layout, transformers_layout
from moezoo.nn.lora import Site

PREFIX = "base_model.model."
CHECK_IT = "Check that the adapter is whole and was trained on this base model."

Pair = tuple[Tensor, Tensor]


def factor_keys(module: str) -> tuple[str, str]:
    return f"{PREFIX}{module}.lora_A.weight", f"{PREFIX}{module}.lora_B.weight"


def layout_to_write(layouts: Sequence[Layout]) -> Layout:
    """Returns the published layout, which serving engines read, unless PEFT cannot."""
    return layouts[0] if layouts[0].has_per_expert_adapters else transformers_layout(layouts)


def layouts_to_read(layouts: Sequence[Layout], keys: Collection[str]) -> list[Layout]:
    """Returns the layouts under the prefix that an adapter's keys have, of those that the family knows."""
    known = (each.prefix for each in layouts if any(key.startswith(f"{PREFIX}{each.prefix}layers.") for key in keys))
    prefix = next(known, layouts[0].prefix)
    return [replace(layout, prefix=prefix) for layout in layouts]


def module_names(site: Site, layout: Layout) -> list[str]:
    """Returns PEFT's module name for a site, or one for each expert if it is routed."""
    if not site.is_routed:
        return [layout.key(site.parameter).removesuffix(".weight")]
    experts, projection = layout.in_moe(site.parameter, "experts"), layout.projection(site.name)
    return [f"{experts}.{e}.{projection}" for e in range(len(site.weight))]


def stack_name(site: Site, layout: Layout, nested: bool) -> str:
    """Returns PEFT's module name for stacked experts, which it wraps once for each stack, gate/up innermost."""
    inner = nested and site.name != "down_proj"
    return layout.in_moe(site.parameter, "experts.base_layer" if inner else "experts")


def table_name(table: str, layout: Layout) -> str:
    return layout.key(table).split(".")[-2]


def tokens_key(table: str, layout: Layout) -> str:
    return f"{PREFIX}{layout.key(table).removesuffix('.weight')}.token_adapter.trainable_tokens_delta"
