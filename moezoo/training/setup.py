"""Turns a recipe into a job. All that can be checked is checked before the weights are downloaded or loaded."""

from dataclasses import replace
from datetime import datetime
from functools import partial

import torch

from moezoo.checkpoints.checkpoint import Base, Manifest
from moezoo.data.batching import epoch_steps, held_out_mask, plan_steps
from moezoo.data.cache import Data, load_data
from moezoo.data.encoder import Encoder
from moezoo.data.examples import Examples
from moezoo.errors import DataError, UsageError
from moezoo.loading import DTYPES, Blueprint, dtype_name, set_recompute
from moezoo.nn.block import compile_blocks
from moezoo.nn.decoder import Decoder
from moezoo.nn.lora import add_lora
from moezoo.parallel.fsdp import shard_for_trainer
from moezoo.parallel.sharding import Sharding, choose_sharding
from moezoo.parallel.world import World
from moezoo.ranks import barrier, exchange, leaders_first, on_first_rank
from moezoo.recipe import Recipe
from moezoo.training import choices, resume
from moezoo.training.fit import check_fit, gathered
from moezoo.training.inspection import warn_of_overlap, warn_of_untrained_end
from moezoo.training.job import Job
from moezoo.weights.source import Source


def prepare(recipe: Recipe, world: World, earlier: Manifest | None = None) -> Job:
    """A job whose model has no weights yet. `earlier` describes the checkpoint that it goes on from."""
    blueprint = leaders_first(lambda: _blueprint(recipe, world, earlier))
    model = blueprint.model
    recipe = choices.resolved(recipe, model.spec, world.device, earlier.recipe if earlier else None)
    if earlier:
        resume.check_settings(earlier.recipe, recipe)
    settings, sharding = recipe.train, choose_sharding(recipe.parallel, model.spec, world)
    model.may_compile = all(exchange(choices.compiles(recipe, world.device)))
    if recipe.lora:
        add_lora(model, **dict(recipe.lora))
    spare_bytes = min(exchange(check_fit(blueprint, recipe, world, sharding)))

    started = earlier.started if earlier else on_first_rank(datetime.now)
    encoder = make_encoder(blueprint, recipe, started)
    data, examples, held_out, eval_digest = _read(recipe, encoder)
    if not settings.batch_examples:
        choices.check_examples_fit(examples, "train.batch_tokens", settings.batch_tokens)
    micro_batch_tokens = choices.micro_batch_tokens(recipe, world.device, examples, held_out)
    steps = plan_steps(examples, settings)

    whole_gradients = 4 * gathered(model, sharding, trained=True)
    reduce_once = sharding.uses_fsdp and not sharding.reshard and whole_gradients < spare_bytes / 2
    if earlier and earlier.chosen["ranks"] == world.size and earlier.recipe.parallel == recipe.parallel:
        reduce_once = earlier.chosen["reduce_once"]  # it bears on the order of a sum
    largest_pass = min(micro_batch_tokens, max(step.tokens for step in steps))
    dtype, spare_bytes = DTYPES[recipe.model.dtype], spare_bytes - whole_gradients * reduce_once
    job = Job(
        recipe=recipe,
        world=world,
        sharding=sharding,
        blueprint=blueprint,
        encoder=encoder,
        data=data,
        started=started,
        steps=steps,
        steps_an_epoch=len(epoch_steps(examples, settings, 0)),
        held_out=held_out,
        eval_digest=eval_digest,
        micro_batch_tokens=micro_batch_tokens,
        recompute=choices.recompute(recipe, model.spec, largest_pass, dtype, spare_bytes, sharding.expert_degree),
        reduce_once=reduce_once,
    )
    if earlier:
        resume.check_data_and_length(earlier, job)
    return job


def fetch_base(job: Job, earlier: Manifest | None) -> Base:
    """Downloads the base weights, and checks that they are those of the earlier run."""
    weights, repository = leaders_first(job.blueprint.fetch), job.blueprint.source.base
    dtypes = {name: dtype_name(dtype) for name, dtype in weights.dtypes.items()}
    if job.recipe.lora and job.data.report.has_chats and not earlier:
        on_first_rank(lambda: warn_of_untrained_end(job.encoder, weights))
    base = Base(name=repository.name, revision=repository.commit, digest=on_first_rank(weights.digest), dtypes=dtypes)
    if earlier:
        resume.check_base(earlier.base, base)
    return base


def load(job: Job, earlier: Manifest | None = None) -> Job:
    """Gives the job's model its base weights, and makes it ready to train."""
    blueprint, model, recipe = job.blueprint, job.model, job.recipe
    base = fetch_base(job, earlier)
    torch.manual_seed(recipe.train.seed)  # for LoRA's initial values, which all ranks must agree on
    build(blueprint, recipe, job.world, job.sharding, read=not earlier or bool(recipe.lora))
    if job.data.report.has_chats:
        files = job.encoder.chat.files_after_training(model.origin.files, model.origin.config)
        model.origin = replace(model.origin, files=files)
    set_recompute(model, job.recompute)
    if model.may_compile:
        compile_blocks(model.blocks)
    largest_pass = min(job.micro_batch_tokens, max(step.tokens for step in job.steps))
    paths = partial(model.paths, DTYPES[recipe.model.dtype], largest_pass * job.sharding.expert_degree)
    model.strategy = earlier.chosen["experts"] if earlier else on_first_rank(paths).experts
    model.strategy, flex = paths()
    model.train()
    return replace(job, base=base, flex=flex)


def make_encoder(blueprint: Blueprint, recipe: Recipe, now: datetime | None = None) -> Encoder:
    source, now = blueprint.source, now or on_first_rank(datetime.now)
    encoder = Encoder(source.files, source.base.name, blueprint.model.spec.vocab_size, recipe.data, now)
    if recipe.data.template != "auto":
        _ = encoder.chat.end_of_turn  # a template that was asked for is checked even if no record needs it
    return encoder


def build(blueprint: Blueprint, recipe: Recipe, world: World, sharding: Sharding, *, read: bool = True) -> Decoder:
    """The model in the recipe's dtypes, laid over the ranks. Without `read`, its base weights are left unset."""
    blueprint.model.compute_dtype = choices.compute_dtype(recipe, world.device)

    def arrange(model: Decoder) -> None:
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.to(DTYPES[recipe.optimizer.precision])
        shard_for_trainer(model, sharding, world.device)

    model = blueprint.build(choices.frozen_dtype(recipe, world.device), arrange, on_host=sharding.offload, read=read)
    barrier()
    return model


def _read(recipe: Recipe, encoder: Encoder) -> tuple[Data, Examples, Examples, str | None]:
    """The training files, the examples to train on, those that are held out, and the digest of their files."""
    settings = recipe.data
    data, *others = leaders_first(
        lambda: [load_data(files, encoder) for files in (settings.train, settings.eval) if files]
    )
    if len(set(exchange(tuple(each.digest for each in (data, *others))))) > 1:
        raise DataError("The ranks do not all see the same data. Give each node the same files and the same model.")
    if others:
        warn_of_overlap(data.hashes_N, others[0].hashes_N)
        return data, data.examples, others[0].examples, others[0].digest
    if not settings.eval_fraction:
        return data, data.examples, data.examples[:0], None
    held_N = held_out_mask(len(data.examples), settings.eval_fraction, recipe.train.seed)
    warn_of_overlap(data.hashes_N[~held_N], data.hashes_N[held_N])
    return data, data.examples[~held_N], data.examples[held_N], None


def _blueprint(recipe: Recipe, world: World, earlier: Manifest | None) -> Blueprint:
    name = recipe.model.name or ""
    source = Source(name, revision=earlier.base.revision if earlier and earlier.base.name == name else None)
    if source.adapter:
        raise UsageError(
            f"{name} is an adapter, and training starts from a whole model. "
            f"Make one with: moezoo export {name} --merge --output DIR"
        )
    return Blueprint(source, world.device)
