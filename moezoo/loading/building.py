"""Builds a blueprint's model and encoder as a recipe has them, for training or for trying a result."""

from datetime import datetime

import torch

from moezoo.data.encoder import Encoder, context_length
from moezoo.families import read_config
from moezoo.loading.blueprint import Blueprint
from moezoo.nn.decoder import Decoder
from moezoo.ops.gemm import native_dtype
from moezoo.parallel.fsdp import pin_offloaded, shard_for_trainer
from moezoo.parallel.sharding import Sharding
from moezoo.parallel.world import World
from moezoo.ranks import barrier, on_first_rank
from moezoo.recipe import Recipe
from moezoo.weights.dtypes import DTYPES, frozen_dtype
from moezoo.weights.repository import CONFIG


def compute_dtype(recipe: Recipe, device: torch.device) -> torch.dtype:
    return DTYPES.get(recipe.model.dtype) or native_dtype(device)


def make_encoder(blueprint: Blueprint, recipe: Recipe, now: datetime | None = None) -> Encoder:
    base, now = blueprint.source.base, now or on_first_rank(datetime.now)
    context = context_length(read_config(base.json(CONFIG), base.name))
    return Encoder(blueprint.files, base.name, blueprint.model.spec.vocab_size, recipe.data, now, context).checked()


def build(blueprint: Blueprint, recipe: Recipe, world: World, sharding: Sharding, *, read: bool = True) -> Decoder:
    """Builds the model in the recipe's dtypes, sharded over the ranks. Without `read`, base weights stay unset."""
    dtype = blueprint.model.compute_dtype = compute_dtype(recipe, world.device)

    def arrange(model: Decoder) -> None:
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.to(DTYPES[recipe.optimizer.precision])
        shard_for_trainer(model, sharding, world.device)

    frozen = frozen_dtype(dtype, world.device.type == "cuda")
    model = blueprint.build(frozen, arrange, quantize=recipe.model.quantize, on_host=sharding.offload, read=read)
    pin_offloaded(model, sharding)
    barrier()
    return model
