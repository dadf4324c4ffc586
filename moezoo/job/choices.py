"""Resolves the `auto` settings that the planner does not."""

import torch

from moezoo.console import say
from moezoo.errors import ResourceError
from moezoo.loading.building import compute_dtype
from moezoo.nn.decoder import Decoder
from moezoo.ops.compiled import missing_compiler
from moezoo.ranks import on_first_rank
from moezoo.recipe import Recipe, changed
from moezoo.weights.dtypes import dtype_name


def resolved(recipe: Recipe, model: Decoder, device: torch.device, earlier: Recipe | None) -> Recipe:
    """Returns the recipe with a value for each `auto` that bears on the result. A resumed run keeps its dtype."""
    dtype = dtype_name(compute_dtype(earlier if earlier and recipe.model.dtype == "auto" else recipe, device))
    weight = recipe.train.balance_weight
    if weight == "auto":
        routers_train = any(each.requires_grad for moe in model.moes.values() for each in moe.router.parameters())
        weight = model.spec.balance.weight if routers_train else 0.0
    return changed(recipe, {"model.dtype": on_first_rank(lambda: dtype), "train.balance_weight": weight})


def compiles(recipe: Recipe, device: torch.device) -> bool:
    if recipe.train.compile is False:
        return False
    if missing := missing_compiler(device.type):
        if recipe.train.compile is True:
            raise ResourceError(f"train.compile is true, but {missing}. Install it, or use --set train.compile=false.")
        say(f"Running eagerly, without torch.compile: {missing}.")
    return not missing
