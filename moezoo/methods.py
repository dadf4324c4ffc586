"""Shapes a blueprint for a recipe: the tokens that it adds, and what its method trains."""

import math
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from moezoo.console import warn
from moezoo.errors import UsageError, some
from moezoo.loading.blueprint import Blueprint
from moezoo.nn.decoder import Decoder
from moezoo.nn.lora import adapted, add_lora
from moezoo.nn.parts import add_patch, patches, tables, train_whole, whole_parts
from moezoo.recipe import LoraSettings, Recipe, method_of
from moezoo.tokenizer.added_tokens import add_tokens


def extend_vocabulary(blueprint: Blueprint, recipe: Recipe) -> dict[str, int]:
    """Returns the ids of the recipe's tokens."""
    blueprint.files, ids, blueprint.new_tokens = add_tokens(blueprint.files, blueprint.source.base.name, recipe.model)
    blueprint.model.resize(max([blueprint.model.spec.vocab_size, *(index + 1 for index in ids.values())]))
    return ids


def apply_method(blueprint: Blueprint, recipe: Recipe, tokens: Sequence[int] = ()) -> Recipe:
    """Leaves trainable what the recipe trains. An adapter to go on from has the last word on `[lora]`."""
    model, name = blueprint.model, recipe.model.name
    if blueprint.source.adapter and not recipe.lora:
        raise UsageError(
            f"{name} is an adapter. Go on training it with the recipe lora, or make a whole model of it with: "
            f"moezoo export {shlex.quote(name or '')} --merge --output DIR"
        )
    if recipe.model.quantize != "none" and not recipe.lora:
        raise UsageError(f"model.quantize is for the frozen weights under LoRA, and this run is {method_of(recipe)}.")
    if recipe.lora and adapted(model):
        recipe = recipe.model_copy(update={"lora": _go_on(model, recipe.lora)})
    elif recipe.lora:
        add_lora(model, **dict(recipe.lora))
    elif recipe.esft:
        if not model.moes:
            raise UsageError(f"[esft] trains routed experts, and {name} is dense. Use the recipe lora or full.")
        # Until the data has chosen them: the top experts cannot need more than their share to reach the mass.
        most = math.ceil(round(recipe.esft.gate_mass * model.spec.moes[0].router.experts, 9))
        tune_experts(model.requires_grad_(False), dict.fromkeys(model.moes, range(most)))
    if tokens and not model.trains_all:
        for table in tables(model):
            earlier = patch.ids if (patch := patches(model).get(table)) else ()
            add_patch(model, table, sorted({*earlier, *tokens}))
    return recipe


def tune_experts(model: Decoder, chosen: Mapping[int, Sequence[int]]) -> None:
    for layer, experts in chosen.items():
        add_patch(model, f"layers.{layer}.mlp.experts.down", experts)


def tuned_experts(model: Decoder) -> dict[int, list[int]]:
    return {layer: moe.tuned.down.ids for layer, moe in model.moes.items() if moe.tuned}


def _go_on(model: Decoder, settings: LoraSettings) -> LoraSettings:
    """The settings, with the adapter's ranks and scale."""
    named = whole_parts(model, settings.also_train)
    if unnamed := set(model.replaced) & {name for name, _ in model.named_parameters()} - set(named):
        warn(f"The adapter holds {some(unnamed)} whole, so they go on training too. To freeze them, merge it first.")
    train_whole(model, named)
    loras = [(site.group == "experts", site.lora) for site in adapted(model) if site.lora]
    for _, lora in loras:
        lora.dropout = settings.dropout
    ranks, last = {is_routed: lora.b.shape[-1] for is_routed, lora in loras}, loras[-1][1]
    rank = ranks.get(False) or ranks[True]
    adapters: dict[str, Any] = {"rank": rank, "alpha": round(last.scale * last.b.shape[-1], 10)}
    adapters |= {"expert_rank": None if ranks.get(True) == rank else ranks.get(True), "rank_stabilized": False}
    recipes = {key: value for key, value in settings if value != getattr(LoraSettings(), key)}
    if unused := [
        f"lora.{key}" for key in (*adapters, "targets") if key in recipes and recipes[key] != adapters.get(key)
    ]:
        warn(f"The adapter keeps its own targets, rank ({rank}) and scale, so {' and '.join(unused)} will not apply.")
    return settings.model_copy(update=adapters)
