"""Resolves the `auto` settings that the planner does not."""

import torch

from moezoo.console import say
from moezoo.errors import ResourceError, UsageError
from moezoo.loading.building import compute_dtype
from moezoo.nn.decoder import Decoder
from moezoo.nn.linear import Lora
from moezoo.ops.compiled import missing_compiler
from moezoo.ranks import on_first_rank
from moezoo.recipe import BATCH_KEYS, Recipe, Share, changed, value_of
from moezoo.weights.dtypes import dtype_name


def resolved(recipe: Recipe, model: Decoder, device: torch.device, earlier: Recipe | None) -> Recipe:
    """Returns the recipe with a value for each `auto` that bears on the result. A resumed run keeps its own."""
    dtype = dtype_name(compute_dtype(earlier if earlier and recipe.model.dtype == "auto" else recipe, device))
    weight = recipe.train.balance_weight
    if weight == "auto":
        routers_train = any(each.requires_grad for moe in model.moes.values() for each in moe.router.parameters())
        weight = model.spec.balance.weight if routers_train else 0.0
    values = {"train.balance_weight": weight, "train.share_prefixes": _share_prefixes(recipe, model)}
    if earlier and recipe.train.has_default_batch:  # a new run's is chosen once its data is read
        values |= {key: value_of(earlier, key) for key in BATCH_KEYS}
    return changed(recipe, {"model.dtype": on_first_rank(lambda: dtype), **values})


def _share_prefixes(recipe: Recipe, model: Decoder) -> Share:
    """Turns sharing off under dropout, which draws anew for each example's copy of a token."""
    has_dropout = any(isinstance(module, Lora) and module.dropout for module in model.modules())
    return False if has_dropout else recipe.train.share_prefixes


def check_together(recipe: Recipe) -> None:
    """Refuses settings with which no data and no machine could train."""
    for key in ("train.patience", "train.eval_at_start", "output.best"):
        if value_of(recipe, key) and not (recipe.data.eval or recipe.data.eval_fraction):
            raise UsageError(f"{key} needs held-out data. Set data.eval or data.eval_fraction.")
    if recipe.train.share_prefixes is True and value_of(recipe, "lora.dropout"):
        raise UsageError(
            "train.share_prefixes is true, but lora.dropout drops other inputs in each example, so no token can be "
            "shared. Use --set lora.dropout=0, or --set train.share_prefixes=auto."
        )


def compiles(recipe: Recipe, device: torch.device) -> bool:
    if recipe.train.compile is False:
        return False
    if missing := missing_compiler(device.type):
        if recipe.train.compile is True:
            raise ResourceError(f"train.compile is true, but {missing}. Install it, or use --set train.compile=false.")
        say(f"Running eagerly, without torch.compile: {missing}.")
    return not missing
