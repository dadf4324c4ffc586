"""Fine-tuning methods. Each says which parameters train, and how a result is written from them."""

import shlex

import torch

from moezoo.errors import UsageError
from moezoo.loading.blueprint import Blueprint, Vocabulary
from moezoo.methods.added_tokens import train_tokens
from moezoo.methods.esft import Esft
from moezoo.methods.full import Full
from moezoo.methods.lora import Lora
from moezoo.methods.method import Method
from moezoo.recipe import Recipe
from moezoo.storage import DENSE
from moezoo.weights.source import Source

METHODS: dict[str, type[Method]] = {"lora": Lora, "esft": Esft}  # by the recipe's table. With none, it is `Full`


def method_for(recipe: Recipe) -> Method:
    return next((method for table, method in METHODS.items() if getattr(recipe, table)), Full)(recipe)


def trainable_blueprint(
    source: Source, device: torch.device, vocabulary: Vocabulary, recipe: Recipe
) -> tuple[Blueprint, Recipe]:
    """Returns a blueprint in which only what the recipe trains requires gradients, and the recipe as it applies."""
    blueprint, method, name = Blueprint(source, device, vocabulary), method_for(recipe), recipe.model.name or ""
    if source.adapter and not method.WRITES_ADAPTER:
        raise UsageError(
            f"{name} is an adapter. Go on training it with the recipe lora, or make a whole model of it with: "
            f"moezoo export {shlex.quote(name)} --merge --output DIR"
        )
    if recipe.model.quantize != DENSE and not method.TAKES_QUANTIZED_BASE:
        raise UsageError(f"model.quantize is for the frozen weights under LoRA or ESFT, and this run is {method.NAME}.")
    recipe = method.apply(blueprint.model)
    train_tokens(blueprint.model, vocabulary.named.values())
    return blueprint, recipe
