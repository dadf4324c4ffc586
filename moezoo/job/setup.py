"""The stages of a run before its first step: recipe, source, blueprint, examples, plan, and the loaded model.

All that can be checked is checked before the weights are downloaded.
"""

from dataclasses import replace
from datetime import datetime
from functools import partial

import torch

from moezoo.checkpoints.checkpoint import Base, Manifest
from moezoo.console import warn
from moezoo.data.mixture import drawn
from moezoo.data.prompts import each_prompt
from moezoo.data.result_files import files_after_training
from moezoo.inference.rewards import Rewards
from moezoo.job import changed_data, choices, resume
from moezoo.job.datasets import read_datasets
from moezoo.job.job import Job, PlannedJob
from moezoo.job.sizing import with_data
from moezoo.job.untrained_tokens import untrained_tokens
from moezoo.loading.base_weights import BaseWeights, fetch_weights
from moezoo.loading.blueprint import Blueprint
from moezoo.loading.building import build, make_encoder
from moezoo.methods import method_for, trainable_blueprint
from moezoo.methods.added_tokens import extended_vocabulary, train_tokens
from moezoo.methods.method import Probe
from moezoo.nn.decoder import Decoder
from moezoo.nn.parts import add_patches
from moezoo.parallel.world import World
from moezoo.planning import placement
from moezoo.planning.problems import problem_for
from moezoo.ranks import exchange, leaders_first, on_first_rank
from moezoo.recipe import Recipe, changed
from moezoo.weights.dtypes import DTYPES, dtype_name
from moezoo.weights.source import Source


def prepare(recipe: Recipe, world: World, earlier: Manifest | None = None) -> PlannedJob:
    """Checks and plans a run without its weights. `earlier` describes the checkpoint that it resumes from."""
    if method_for(recipe).WRITES_ADAPTER and recipe.output.dtype != "auto":
        warn(
            "output.dtype is for a whole model. An adapter is written in float32; merge it with moezoo export --dtype."
        )
    reward_files, rewards = resume.reward_files(recipe), Rewards(recipe.grpo.reward) if recipe.grpo else None
    if earlier:
        resume.check_still_there(earlier, recipe)
        recipe = resume.with_same_packing(earlier.recipe, recipe)
    blueprint, requested = leaders_first(lambda: _blueprint(recipe, world, earlier))
    recipe = choices.resolved(requested, blueprint.model, world.device, earlier.recipe if earlier else None)
    adapter = on_first_rank(lambda: resume.adapter_digest(blueprint.source.adapter))
    if earlier:
        resume.check_adapter(earlier, recipe.model.name or "", adapter)
        resume.check_settings(earlier.recipe, recipe)
        resume.check_rewards(earlier, reward_files)
        add_patches(blueprint.model, earlier.patches)
    compiles = all(exchange(choices.compiles(recipe, world.device)))
    problem = placement.on_world(blueprint, recipe, world)

    started = earlier.started if earlier else on_first_rank(datetime.now)
    encoder = make_encoder(blueprint, recipe, started)
    data, examples, held_out, eval_data = read_datasets(recipe, encoder)
    if earlier and (split := changed_data.original_split(earlier, data)):
        examples, held_out = split
    spec, is_gpu = blueprint.model.spec, world.device.type != "cpu"
    examples, held_out = examples.for_model(spec, is_gpu), held_out.for_model(spec, is_gpu)
    if rewards:
        rewards.check(each_prompt(examples, held_out))
    draw = partial(drawn, data, examples, recipe.train.seed)
    sets = [(data, examples), (eval_data or data, held_out)]
    problem, steps = with_data(problem, sets, examples := draw(0), draw, is_resumed=earlier is not None)
    problem = problem.kept_packed() or problem
    recipe, requested = problem.recipe, changed(requested, {"model.quantize": problem.recipe.model.quantize})

    job = PlannedJob(
        requested=requested,
        recipe=recipe,
        world=world,
        blueprint=blueprint,
        compiles=compiles,
        started=started,
        encoder=encoder,
        data=data,
        examples=examples,
        held_out=held_out,
        eval_data=eval_data,
        steps=steps,
        plan=placement.choose_plan(problem, earlier),
        rewards=rewards,
        reward_files=reward_files,
        adapter_digest=adapter,
    )
    if earlier:
        resume.check_length(earlier, job, has_other_examples=changed_data.check_examples(earlier, job))
    return job


def load(job: PlannedJob, earlier: Manifest | None = None) -> Job:
    """Gives the job's model its base weights, and chooses its kernels."""
    recipe, (weights, base) = job.recipe, fetch_base(job, earlier)
    if not earlier:
        job = _with_untrained_tokens(job, weights)
        probe = Probe(partial(_load_frozen_base, job), job.examples, job.world, job.micro_batch_tokens)
        job.method.before_loading(job.model, probe)
    if job.data.report.has_chats:
        metadata = weights.metadata
        files = files_after_training(job.encoder.tokenizer, metadata.files, metadata.config, job.data.template_options)
        weights = replace(weights, metadata=replace(metadata, files=files))
    torch.manual_seed(recipe.train.seed)  # for LoRA's initial values, which all ranks must agree on
    model = build(
        weights,
        recipe,
        job.world,
        job.sharding,
        may_compile=job.compiles,
        recompute=job.plan.settings.recompute,
        fill=not (earlier and job.model.trains_all) or recipe.needs_starting_model,  # or the checkpoint fills it
    )
    kernels = _choose_kernels(model, job, earlier)
    model.train()
    return Job(**vars(job), base=base, kernels=kernels)


def fetch_base(job: PlannedJob, earlier: Manifest | None) -> tuple[BaseWeights, Base]:
    """Downloads the base weights, and checks that they are those of the earlier run."""
    weights, repository = leaders_first(partial(fetch_weights, job.blueprint)), job.blueprint.source.base
    dtypes = {name: dtype_name(dtype) for name, dtype in weights.files.dtypes.items()}
    digest, weights_digest = on_first_rank(lambda: (weights.files.digest(), weights.files.weights_digest()))
    base = Base(
        name=repository.name,
        revision=repository.commit,
        digest=digest,
        weights_digest=weights_digest,
        dtypes=dtypes,
        carried=weights.files.carried.digest if weights.files.carried else None,
        adapter=job.adapter_digest,
    )
    if earlier:
        resume.check_base(earlier.base, base)
    return weights, base


def _blueprint(recipe: Recipe, world: World, earlier: Manifest | None) -> tuple[Blueprint, Recipe]:
    name, revision = recipe.model.name or "", recipe.model.revision
    if earlier and (earlier.base.name, earlier.recipe.model.revision) == (name, revision):
        revision = earlier.base.revision  # the commit that the run began from, wherever the branch is now
    source = Source(name, revision=revision)
    return trainable_blueprint(source, world.device, extended_vocabulary(source, recipe.model), recipe)


def _with_untrained_tokens(job: PlannedJob, weights: BaseWeights) -> PlannedJob:
    """Only the weights show which rows must train too, so the run is planned again if any do."""
    if not (tokens := on_first_rank(partial(untrained_tokens, job, weights))):
        return job
    train_tokens(job.model, tokens)
    problem = job.plan.problem
    work = problem_for(job.blueprint, job.recipe, problem.machine).work
    return replace(job, plan=placement.choose_plan(replace(problem, work=work)))


def _load_frozen_base(job: PlannedJob) -> Decoder:
    blueprint = Blueprint(job.blueprint.source, job.world.device, job.blueprint.vocabulary, frozen=True)
    weights = leaders_first(partial(fetch_weights, blueprint))
    return build(weights, job.recipe, job.world, job.sharding, may_compile=job.compiles)


def _choose_kernels(model: Decoder, job: PlannedJob, earlier: Manifest | None) -> dict[str, str]:
    """The first rank times the experts' strategies, unless the run has one. Each rank checks it on its own device."""
    shape = DTYPES[job.recipe.model.dtype], job.plan.pass_tokens * job.sharding.expert_degree
    chosen = earlier.chosen if earlier else on_first_rank(lambda: model.paths(*shape))
    return model.keep_paths(*shape, experts=chosen.get("experts", ""))
