"""Turns a recipe into a job. All that can be checked is checked before the weights are downloaded or loaded."""

from dataclasses import replace
from datetime import datetime
from functools import partial

import torch

from moezoo.checkpoints.checkpoint import Base, Manifest
from moezoo.data.batching import plan_steps
from moezoo.job import changed_data, choices, resume
from moezoo.job.data_warnings import warn_of_untrained_end
from moezoo.job.datasets import read_datasets
from moezoo.job.esft import choose_experts
from moezoo.job.job import Job
from moezoo.loading.blueprint import Blueprint, set_recompute
from moezoo.loading.building import build, make_encoder
from moezoo.methods import apply_method, extend_vocabulary
from moezoo.nn.parts import add_patch
from moezoo.parallel.world import World
from moezoo.planning import placement
from moezoo.ranks import exchange, leaders_first, on_first_rank
from moezoo.recipe import Recipe
from moezoo.weights.dtypes import DTYPES, dtype_name
from moezoo.weights.source import Source


def prepare(recipe: Recipe, world: World, earlier: Manifest | None = None) -> Job:
    """Returns a job whose model has no weights yet. `earlier` describes the checkpoint that it goes on from."""
    name = recipe.model.name or ""
    if earlier:
        resume.check_still_there(earlier, recipe)
    revision = earlier.base.revision if earlier and earlier.base.name == name else None
    blueprint = leaders_first(lambda: Blueprint(Source(name, revision=revision), world.device))
    model, tokens = blueprint.model, extend_vocabulary(blueprint, recipe)
    recipe = apply_method(blueprint, recipe, list(tokens.values()))
    recipe = choices.resolved(recipe, model, world.device, earlier.recipe if earlier else None)
    if earlier:
        resume.check_settings(earlier.recipe, recipe)
        for parameter, ids in earlier.patches.items():
            add_patch(model, parameter, ids)
    model.may_compile = all(exchange(choices.compiles(recipe, world.device)))
    problem, settings = placement.on_world(blueprint, recipe, world), recipe.train

    started = earlier.started if earlier else on_first_rank(datetime.now)
    encoder = make_encoder(blueprint, recipe, started)
    data, examples, held_out, eval_digest = read_datasets(recipe, encoder)
    if earlier and (split := changed_data.original_split(earlier, data)):
        examples, held_out = split
    if not settings.batch_examples:
        examples.check_fit("train.batch_tokens", settings.batch_tokens)
    for each in (examples, held_out):
        each.check_fit("train.micro_batch_tokens", settings.micro_batch_tokens)
    steps = plan_steps(examples, settings)
    job = Job(
        recipe=recipe,
        world=world,
        plan=placement.choose_plan(replace(problem, largest_step=max(step.tokens for step in steps)), earlier),
        blueprint=blueprint,
        added_tokens=tokens,
        encoder=encoder,
        data=data,
        started=started,
        examples=examples,
        steps=steps,
        held_out=held_out,
        eval_digest=eval_digest,
    )
    if earlier:
        resume.check_length(earlier, job, has_other_examples=changed_data.check_examples(earlier, job))
    return job


def fetch_base(job: Job, earlier: Manifest | None) -> Base:
    """Downloads the base weights, and checks that they are those of the earlier run."""
    weights, repository = leaders_first(job.blueprint.fetch), job.blueprint.source.base
    dtypes = {name: dtype_name(dtype) for name, dtype in weights.dtypes.items()}
    if job.data.report.has_chats and not earlier:
        on_first_rank(lambda: warn_of_untrained_end(job.encoder, job.blueprint))
    digest, weights_digest = on_first_rank(lambda: (weights.digest(), weights.weights_digest()))
    base = Base(
        name=repository.name, revision=repository.commit, digest=digest, weights_digest=weights_digest, dtypes=dtypes
    )
    if earlier:
        resume.check_base(earlier.base, base)
    return base


def load(job: Job, earlier: Manifest | None = None) -> Job:
    """Gives the job's model its base weights, and makes it ready to train."""
    blueprint, model, recipe = job.blueprint, job.model, job.recipe
    base = fetch_base(job, earlier)
    if recipe.esft and not earlier:
        choose_experts(job)
    torch.manual_seed(recipe.train.seed)  # for LoRA's initial values, which all ranks must agree on
    build(blueprint, recipe, job.world, job.sharding, read=not (earlier and model.trains_all))
    if job.data.report.has_chats:
        files = job.encoder.chat.files_after_training(model.origin.files, model.origin.config)
        model.origin = replace(model.origin, files=files)
    set_recompute(model, job.plan.settings.recompute)
    paths = partial(model.paths, DTYPES[recipe.model.dtype], job.plan.pass_tokens * job.sharding.expert_degree)
    model.strategy = earlier.chosen["experts"] if earlier else on_first_rank(paths).get("experts", "")
    taken = paths()  # each rank checks that choice on its own device
    model.strategy = taken.get("experts", "")
    model.train()
    return replace(job, base=base, attention=taken.get("attention"))
