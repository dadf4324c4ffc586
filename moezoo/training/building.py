"""Builds a blueprint's model and encoder as a recipe has them, for training or for trying a result."""

from datetime import datetime

from moezoo.blueprint import Blueprint
from moezoo.data.encoder import Encoder
from moezoo.nn.decoder import Decoder
from moezoo.parallel.fsdp import shard_for_trainer
from moezoo.parallel.sharding import Sharding
from moezoo.parallel.world import World
from moezoo.ranks import barrier, on_first_rank
from moezoo.recipe import Recipe
from moezoo.training.choices import compute_dtype
from moezoo.weights.dtypes import DTYPES, frozen_dtype


def make_encoder(blueprint: Blueprint, recipe: Recipe, now: datetime | None = None) -> Encoder:
    name, now = blueprint.source.base.name, now or on_first_rank(datetime.now)
    encoder = Encoder(blueprint.files, name, blueprint.model.spec.vocab_size, recipe.data, now)
    if recipe.data.template != "auto":
        _ = encoder.chat.end_of_turn  # a template that was asked for is checked even if no record needs it
    return encoder


def build(blueprint: Blueprint, recipe: Recipe, world: World, sharding: Sharding, *, read: bool = True) -> Decoder:
    """The model in the recipe's dtypes, laid over the ranks. Without `read`, its base weights are left unset."""
    dtype = blueprint.model.compute_dtype = compute_dtype(recipe, world.device)

    def arrange(model: Decoder) -> None:
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.to(DTYPES[recipe.optimizer.precision])
        shard_for_trainer(model, sharding, world.device)

    frozen = frozen_dtype(dtype, world.device.type == "cuda")
    model = blueprint.build(frozen, arrange, quantize=recipe.model.quantize, on_host=sharding.offload, read=read)
    barrier()
    return model
