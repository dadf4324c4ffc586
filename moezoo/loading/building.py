"""Builds a model and its data encoder as a recipe asks, for training or for inference."""

from datetime import datetime

import torch

from moezoo.data.encoder import Encoder, context_length
from moezoo.data.encoders import encoder_for
from moezoo.loading.base_weights import BaseWeights
from moezoo.loading.blueprint import Blueprint
from moezoo.nn.decoder import Decoder
from moezoo.nn.transforms import set_recompute
from moezoo.ops.gemm import native_dtype
from moezoo.parallel.fsdp import pin_offloaded, shard_for_trainer
from moezoo.parallel.sharding import Sharding
from moezoo.parallel.world import World
from moezoo.ranks import barrier, on_first_rank
from moezoo.recipe import Recipe
from moezoo.tokenizer.tokenizer import template_fault
from moezoo.weights.dtypes import DTYPES


def compute_dtype(recipe: Recipe, device: torch.device) -> torch.dtype:
    return DTYPES.get(recipe.model.dtype) or native_dtype(device)


def make_encoder(blueprint: Blueprint, recipe: Recipe, now: datetime | None = None) -> Encoder:
    name, vocab_size = blueprint.source.base.name, blueprint.model.spec.vocab_size
    now = now or on_first_rank(datetime.now)
    context, fault = context_length(blueprint.config), template_fault(blueprint.source)
    return encoder_for(recipe)(blueprint.files, name, vocab_size, recipe.data, now, context, fault).checked()


def build(
    weights: BaseWeights,
    recipe: Recipe,
    world: World,
    sharding: Sharding,
    *,
    may_compile: bool,
    recompute: str = "none",
    fill: bool = True,
) -> Decoder:
    """Loads a model in the recipe's dtypes, sharded over the ranks. Without `fill`, its base weights stay unset."""
    dtype = compute_dtype(recipe, world.device)

    def shard(model: Decoder) -> None:
        model.compute_dtype, model.may_compile = dtype, may_compile
        set_recompute(model.blocks, recompute)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.to(DTYPES[recipe.optimizer.precision])
        shard_for_trainer(model, sharding, world.device)

    frozen = weights.blueprint.frozen_dtype(dtype, world.device.type == "cuda")
    model = weights.blueprint.allocate(
        weights.metadata, frozen, shard, quantize=recipe.model.quantize, on_host=sharding.offload
    )
    if fill:
        weights.fill(model)
    pin_offloaded(model, sharding)
    barrier()
    return model
