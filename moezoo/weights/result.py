"""Assembles a run's result, from the live model or from a checkpoint: an adapter or a whole model, with its card."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from moezoo.nn.decoder import Decoder
from moezoo.recipe import Recipe
from moezoo.weights.adapter_export import write_adapter
from moezoo.weights.card import CARD, model_card
from moezoo.weights.dtypes import DTYPES
from moezoo.weights.export import Target, write_model
from moezoo.weights.merge import Read, as_trained, merged
from moezoo.weights.repository import Repository


def write_result(
    model: Decoder,
    recipe: Recipe,
    step: int,
    metrics: list[dict[str, Any]],
    target: Target,
    *,
    read_trained: Read,
    open_base: Callable[[], Read],
    moved_base: Repository | None = None,
) -> None:
    """Writes the weights of `step`. The base is opened only for a whole model of which some weights were frozen."""
    origin = model.origin
    card = model_card(recipe, origin.name or "", origin.revision, step, metrics, origin.files.get(CARD))
    origin = replace(origin, files={**origin.files, CARD: card})
    if recipe.lora and not target.merge:
        target.check_fits_adapter()
        if moved_base:
            origin = replace(origin, name=moved_base.name, revision=moved_base.commit)
        write_adapter(model, origin, read_trained, target.output, target.overwrite)
        return
    origin = origin.in_dtype(DTYPES.get(target.dtype or recipe.output.dtype))
    read = as_trained(model, open_base(), read_trained) if recipe.lora or recipe.esft else read_trained
    seed: int | None = recipe.train.seed
    if recipe.lora:
        read, seed = merged(model, read, origin), 0  # as when the adapter is merged without its run
    elif DTYPES[recipe.model.dtype] == origin.dtype:
        seed = None  # the run has computed with the nearest values, so it is those that it trained and evaluated
    write_model(model.spec, origin, read, target.output, target.overwrite, target.shard_bytes, seed=seed)
