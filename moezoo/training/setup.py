"""Turns a recipe into a job. All that can be checked is checked before the weights are downloaded or loaded."""

from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

import torch

from moezoo.data.batching import Step, epoch_steps, hold_out, plan_steps
from moezoo.data.examples import Encoder, Example
from moezoo.data.tokenizer import Tokenizer
from moezoo.errors import UsageError
from moezoo.loading import DTYPES, Blueprint, set_recompute
from moezoo.nn.block import compile_blocks
from moezoo.nn.decoder import Decoder
from moezoo.nn.lora import add_lora
from moezoo.parallel.fsdp import shard
from moezoo.parallel.world import World
from moezoo.recipe import Recipe
from moezoo.training import choices
from moezoo.training.run_folder import RunFolder
from moezoo.weights.capacity import check_memory, free_memory
from moezoo.weights.shards import on_first_rank
from moezoo.weights.source import Source


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    world: World
    model: Decoder
    steps: list[Step]
    steps_an_epoch: int
    held_out: list[Example]
    micro_batch_tokens: int
    balance_weight: float
    chosen: dict[str, Any]  # by recipe key
    paths: list[str]  # the kernels that the device takes


def prepare(recipe: Recipe, world: World, folder: RunFolder) -> Job:
    assert recipe.model.name and recipe.data.train
    source = Source(recipe.model.name)
    if source.adapter:
        raise UsageError(
            f"{recipe.model.name} is an adapter, and training starts from a whole model. "
            f"Make one with: moezoo export {recipe.model.name} --merge --output DIR"
        )
    blueprint = Blueprint(source, world.device)
    model, settings = blueprint.model, recipe.train
    model.may_compile = choices.compiles(recipe, world.device)
    if recipe.lora:
        add_lora(model, **dict(recipe.lora))
    spare_bytes = check_fit(blueprint, recipe, world)
    folder.check_room(_result_bytes(blueprint))

    encoder = make_encoder(blueprint, recipe)
    examples = encoder.read(recipe.data.train)
    trains_chat = encoder.saw_chat
    held_out = encoder.read(recipe.data.eval) if recipe.data.eval else []
    if recipe.data.eval_fraction:
        examples, held_out = hold_out(examples, recipe.data.eval_fraction, settings.seed)
    if not settings.batch_examples:
        choices.check_examples_fit(examples, "train.batch_tokens", settings.batch_tokens)
    micro_batch_tokens = choices.micro_batch_tokens(recipe, world.device, examples + held_out)
    steps = plan_steps(examples, settings)

    torch.manual_seed(settings.seed)  # for LoRA's initial values, which all ranks must agree on
    load_weights(blueprint, recipe, world)
    if trains_chat:
        files = encoder.chat.files_after_training(model.origin.files, model.origin.config)
        model.origin = replace(model.origin, files=files)
    dtype = choices.compute_dtype(recipe, world.device)
    largest_pass = min(micro_batch_tokens, max(step.tokens for step in steps))
    recompute = on_first_rank(lambda: choices.recompute(recipe, model.spec, largest_pass, dtype, spare_bytes))
    set_recompute(model, recompute)
    if model.may_compile:
        compile_blocks(model.blocks)
    torch.manual_seed(settings.seed + 1 + world.rank)  # for dropout and stochastic rounding
    balance_weight = choices.balance_weight(recipe, model.spec)
    chosen = {
        "model.device": world.device.type,
        "model.dtype": str(dtype).removeprefix("torch."),
        "train.micro_batch_tokens": micro_batch_tokens,
        "train.balance_weight": balance_weight,
        "train.compile": model.may_compile,
        "train.recompute": recompute,
    }
    strategy, flex = model.paths(dtype, largest_pass)
    paths = ["FlexAttention" if flex else "SDPA", *([f"{strategy} experts"] if strategy else [])]
    steps_an_epoch = len(epoch_steps(examples, settings, 0))
    return Job(
        recipe, world, model.train(), steps, steps_an_epoch, held_out, micro_batch_tokens, balance_weight, chosen, paths
    )


def make_encoder(blueprint: Blueprint, recipe: Recipe) -> Encoder:
    source, now = blueprint.source, on_first_rank(datetime.now)
    tokenizer = partial(Tokenizer, source.files, source.base.name, recipe.data.template, now)
    encoder = Encoder(tokenizer, blueprint.model.spec.vocab_size, recipe.data.max_length)
    if recipe.data.template != "auto":
        _ = encoder.chat.end_of_turn  # a template that was asked for is checked even if no record needs it
    return encoder


def check_fit(blueprint: Blueprint, recipe: Recipe, world: World) -> int:
    """Refuses a model whose weights and optimizer state cannot fit. Returns the bytes left to each rank."""
    parameters = list(blueprint.model.parameters())
    trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    frozen = sum(parameter.numel() for parameter in parameters) - trained
    frozen_dtype = _frozen_dtype(recipe, world) or blueprint.stored_dtype
    state_bytes = 4 * DTYPES[recipe.optimizer.precision].itemsize  # a weight, its gradient and Adam's two moments
    sharing = world.local_size if world.device.type == "cpu" else 1
    needed = (trained * state_bytes + frozen * frozen_dtype.itemsize) * sharing // world.size
    what = f"{blueprint.source.base.name}{', with gradients and optimizer state,' if trained else ''}"
    fix = f"Use more devices with torchrun, or {'a smaller model' if frozen else 'the recipe lora'}."
    check_memory(needed, world.device, what, fix)
    return (free_memory(world.device) - needed) // sharing


def load_weights(blueprint: Blueprint, recipe: Recipe, world: World) -> Decoder:
    blueprint.model.compute_dtype = choices.compute_dtype(recipe, world.device)
    blueprint.fetch()

    def arrange(model: Decoder) -> None:
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.to(DTYPES[recipe.optimizer.precision])
        shard(model, world)

    return blueprint.build(_frozen_dtype(recipe, world), arrange)


def _frozen_dtype(recipe: Recipe, world: World) -> torch.dtype | None:
    """The dtype to hold frozen weights in, or None for as they are stored."""
    dtype = choices.compute_dtype(recipe, world.device)
    # A CPU widens frozen 16-bit weights at each GEMM for almost nothing, which halves their memory.
    return None if dtype == torch.float32 and world.device.type == "cpu" else dtype


def _result_bytes(blueprint: Blueprint) -> int:
    model = blueprint.model
    each = blueprint.stored_dtype.itemsize if model.head_VD.requires_grad else 4
    return each * sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
