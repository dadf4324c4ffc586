"""Refuses, before the download, weights and optimizer state that cannot fit."""

from collections import Counter

import torch

from moezoo.loading import DTYPES, Blueprint
from moezoo.nn.decoder import Decoder
from moezoo.parallel.sharding import Sharding
from moezoo.parallel.world import World
from moezoo.recipe import Recipe
from moezoo.training import choices
from moezoo.weights.capacity import check_memory, free_memory

_HOST = torch.device("cpu")


def check_fit(blueprint: Blueprint, recipe: Recipe, world: World, sharding: Sharding) -> int:
    """Returns the bytes that are left to each rank on its device."""
    model, device = blueprint.model, world.device
    held: Counter[bool] = Counter()
    for parameter in model.parameters():  # each is cut along its first dimension alone, and padded
        held[parameter.requires_grad] += -(-len(parameter) // sharding.shards) * parameter.shape[1:].numel()
    trained, frozen = held[True], held[False]
    frozen_bytes = (choices.frozen_dtype(recipe, device) or blueprint.stored_dtype).itemsize
    state_bytes = 4 * DTYPES[recipe.optimizer.precision].itemsize  # a weight, its gradient and Adam's two moments
    needed = trained * state_bytes + frozen * frozen_bytes
    what = f"{blueprint.source.base.name}{', with gradients and optimizer state,' if trained else ''}"
    fix = f"Use more devices with torchrun, or {'a smaller model' if frozen else 'the recipe lora'}."
    if sharding.replicas > 1:
        fix = "Lower parallel.replicas, or use more devices."
    if sharding.offload and device != _HOST:
        check_memory(needed * world.local_size, _HOST, what, fix)
        needed = 0
    if sharding.uses_fsdp and not sharding.reshard:
        needed += gathered(model, sharding, trained=True) * choices.compute_dtype(recipe, device).itemsize
        needed += gathered(model, sharding, trained=False) * frozen_bytes
        fix = "Use --set parallel.reshard=true, so that weights do not stay gathered, or more devices."
    sharing = world.local_size if device == _HOST else 1
    check_memory(needed * sharing, device, what, fix)
    return free_memory(device) // sharing - needed


def gathered(model: Decoder, sharding: Sharding, *, trained: bool) -> int:
    """How many trained, or frozen, parameters a rank holds when all that it computes with is gathered."""
    return sum(
        parameter.numel() // (sharding.expert_degree if ".experts." in name else 1)
        for name, parameter in model.named_parameters()
        if parameter.requires_grad == trained
    )
