"""The stages of a run before its first step: recipe, source, meta model, examples, plan, weights and compilation.

All that can be checked is checked before the weights are downloaded.  V vocab, D hidden size.
"""

from collections import Counter
from dataclasses import replace
from datetime import datetime
from functools import partial

import numpy as np
import torch
from torch import Tensor

from moezoo.checkpoint import Base, Checkpoint, Manifest
from moezoo.console import say, warn
from moezoo.data.batching import ENOUGH_STEPS, drawn, epoch_steps, first_tokens
from moezoo.data.overview import in_brief, on_mixture, on_sharing
from moezoo.data.prompts import each_prompt
from moezoo.data.template_probe import files_after_training
from moezoo.distributed.sync import exchange, leaders_first, on_rank_zero
from moezoo.distributed.world import World
from moezoo.errors import ResourceError, counted, some
from moezoo.experts import BACKENDS
from moezoo.hf.source import Source
from moezoo.hf.tensors import DTYPES, dtype_name
from moezoo.inference.tools import load_user_code
from moezoo.kernels import loss
from moezoo.kernels.compile import Compiler, cause_of
from moezoo.load.api import build, make_encoder
from moezoo.load.meta_model import BaseWeights, MetaModel, fetch_weights
from moezoo.methods import extended_vocabulary, train_tokens, trainable_meta_model
from moezoo.methods.method import Probe
from moezoo.nn import backends
from moezoo.nn.decoder import Decoder
from moezoo.nn.lora import add_patches, embedding_names, patches, tuned_experts
from moezoo.nn.roles import Role, slots
from moezoo.nn.transforms import compile_blocks, set_recompute
from moezoo.plan import placement
from moezoo.plan.advice import batch_advice, on_teacher, schedule, usage, waiting
from moezoo.plan.costs import ModelCost
from moezoo.recipe import Recipe, changed
from moezoo.run import resume
from moezoo.run.job import Job, PlannedJob
from moezoo.run.resume import check_examples, original_split, say_how_schedule_changes
from moezoo.train import settings
from moezoo.train.datasets import read_datasets
from moezoo.train.objectives import objective_for
from moezoo.train.settings import with_data
from moezoo.train.teacher import load_teacher, open_teacher, warn_past_context

_FAINT = 0.1  # of the median norm of a row
_ALIKE = 0.999  # the cosine of two rows. For SmolLM2's end of turn, tuning took it from 1.000 to 0.991
_SEARCHED_TOKENS = 2**22  # of the data
# Any other parameter is counted under its sublayer's group.
_GROUPS = {Role.NORM: "norms", Role.ROUTER: "routers", Role.EMBEDDING: "embeddings", Role.TUNED_TOKENS: "embeddings"}
_GROUPS |= dict.fromkeys((Role.EXPERT, Role.EXPERT_LORA, Role.TUNED_EXPERTS), "experts")


def prepare(recipe: Recipe, world: World, earlier: Manifest | None = None) -> PlannedJob:
    """Checks and plans a run without its weights. `earlier` describes the checkpoint that it resumes from."""
    recipe, rewards, tools = load_user_code(recipe)
    needs = objective_for(recipe).needs(recipe)
    reward_files = resume.reward_files(recipe)
    if earlier:
        resume.check_still_there(earlier, recipe)
        recipe = resume.with_same_packing(earlier.recipe, recipe)
    meta_model, requested = leaders_first(lambda: _meta_model(recipe, world, earlier))
    recipe = settings.resolved(requested, meta_model.model, world.device, earlier.recipe if earlier else None)
    adapter = on_rank_zero(lambda: resume.adapter_digest(meta_model.source.adapter))
    if earlier:
        resume.check_adapter(earlier, recipe.model.name or "", adapter)
        resume.check_settings(earlier.recipe, recipe)
        resume.check_rewards(earlier, reward_files)
        add_patches(meta_model.model, earlier.patches)
    compiles = all(exchange(settings.compiles(recipe, world.device)))
    teacher = leaders_first(partial(open_teacher, needs.teacher, meta_model, earlier)) if needs.teacher else None
    problem = placement.on_world(meta_model, recipe, world, needs, teacher)

    started = earlier.started if earlier else on_rank_zero(datetime.now)
    encoder = make_encoder(meta_model, recipe, started)
    encoder = tools.shown_by(encoder) if tools else encoder
    data, examples, held_out, eval_data = read_datasets(recipe, encoder)
    if earlier and (split := original_split(earlier, data)):
        examples, held_out = split
    spec, is_gpu = meta_model.model.spec, world.device.type != "cpu"
    examples, held_out = examples.for_model(spec, is_gpu), held_out.for_model(spec, is_gpu)
    if rewards:
        rewards.check(each_prompt(examples, held_out))
    draw = partial(drawn, data, examples, recipe.train.seed)
    sets = [(data, examples), (eval_data or data, held_out)]
    problem, steps = with_data(problem, sets, examples := draw(0), draw, is_resumed=earlier is not None)
    if teacher:
        warn_past_context(teacher, problem.longest_example or 0)
    problem = problem.kept_packed() or problem
    recipe, requested = problem.recipe, changed(requested, {"model.quantize": problem.recipe.model.quantize})

    job = PlannedJob(
        requested=requested,
        recipe=recipe,
        world=world,
        meta_model=meta_model,
        teacher=teacher,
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
        tools=tools,
        reward_files=reward_files,
        adapter_digest=adapter,
    )
    if earlier:
        resume.check_length(earlier, job, has_other_examples=check_examples(earlier, job))
    return job


def load(job: PlannedJob, earlier: Manifest | None = None) -> Job:
    """Gives the job's model its base weights, and chooses its kernels."""
    recipe, (weights, base) = job.recipe, fetch_base(job, earlier)
    teacher_weights, teacher_base = fetch_teacher(job, earlier)
    if not earlier:
        job = _with_untrained_tokens(job, weights)
        probe = Probe(partial(_load_frozen_base, job), job.examples, job.world, job.micro_batch_tokens)
        job.method.before_loading(job.model, probe)
    if job.data.report.has_chats:
        metadata = weights.metadata
        files = files_after_training(job.encoder.tokenizer, metadata.files, metadata.config, job.data.template_options)
        weights = replace(weights, metadata=replace(metadata, files=files))
    torch.manual_seed(recipe.train.seed)  # for LoRA's initial values, which all ranks must agree on
    model = build(  # a resumed full fine-tune is filled by its checkpoint
        weights,
        recipe,
        job.world,
        job.sharding,
        job.plan.settings.streaming,
        may_compile=job.compiles,
        recompute=job.plan.settings.recompute,
        fill=not (earlier and job.model.trains_all and not job.model.fixed) or job.needs.starting_model,
    )
    kernels = _choose_kernels(model, job, earlier)
    if teacher_weights:
        kernels["teacher_experts"] = load_teacher(job, teacher_weights, earlier)
    model.train()
    return Job(**vars(job), base=base, teacher_base=teacher_base, kernels=kernels)


def fetch_base(job: PlannedJob, earlier: Manifest | None) -> tuple[BaseWeights, Base]:
    """Downloads the base weights, and checks that they are those of the earlier run."""
    weights, base = _fetch(job.meta_model, job.adapter_digest)
    if earlier:
        resume.check_base(earlier.base, base)
    return weights, base


def fetch_teacher(job: PlannedJob, earlier: Manifest | None) -> tuple[BaseWeights, Base] | tuple[None, None]:
    if (teacher := job.teacher) is None:
        return None, None
    weights, base = _fetch(teacher, on_rank_zero(partial(resume.adapter_digest, teacher.source.adapter)))
    if earlier:
        resume.check_teacher(earlier.teacher, base, job.needs.teacher or "")
    return weights, base


def _fetch(meta_model: MetaModel, adapter_digest: str) -> tuple[BaseWeights, Base]:
    weights, repository = leaders_first(partial(fetch_weights, meta_model)), meta_model.source.base
    dtypes = {name: dtype_name(dtype) for name, dtype in weights.files.dtypes.items()}
    digest, weights_digest = on_rank_zero(lambda: (weights.files.digest(), weights.files.weights_digest()))
    return weights, Base(
        name=repository.name,
        revision=repository.commit,
        digest=digest,
        weights_digest=weights_digest,
        dtypes=dtypes,
        carried=weights.files.carried.digest if weights.files.carried else None,
        adapter=adapter_digest,
    )


def _meta_model(recipe: Recipe, world: World, earlier: Manifest | None) -> tuple[MetaModel, Recipe]:
    name, revision = recipe.model.name or "", recipe.model.revision
    if earlier and (earlier.base.name, earlier.recipe.model.revision) == (name, revision):
        revision = earlier.base.revision  # the commit that the run began from, wherever the branch is now
    source = Source(name, revision=revision)
    return trainable_meta_model(source, world.device, extended_vocabulary(source, recipe.model), recipe)


def _with_untrained_tokens(job: PlannedJob, weights: BaseWeights) -> PlannedJob:
    """Makes the rows of untrained tokens train too, and plans the run again if there are any."""
    if not (tokens := on_rank_zero(partial(_untrained_tokens, job, weights))):
        return job
    train_tokens(job.model, tokens)
    problem = job.plan.problem
    cost = ModelCost(job.meta_model, job.recipe, job.needs, problem.machine)
    return replace(job, plan=placement.choose_plan(replace(problem, cost=cost)))


def _untrained_tokens(job: PlannedJob, weights: BaseWeights) -> list[int]:
    """Returns the end of turn and the other added tokens that the data teaches, if they are frozen and untrained.

    A base model may never have learned the marks of a chat template, and then could never learn to end its turn.
    """
    model, encoder = job.model, job.encoder
    if not job.data.report.has_chats or model.head_VD.requires_grad:
        return []
    labels = np.concatenate([labels for _, labels in first_tokens(job.examples.documents, 0, _SEARCHED_TOKENS)])
    added = encoder.tokenizer._backend.get_added_tokens_decoder().keys()
    tokens = (added & set(np.unique(labels).tolist())) | {encoder.chat.end_of_turn}
    trained = {token for name, patch in patches(model).items() if name in embedding_names(model) for token in patch.ids}
    frozen = [token for token in tokens - trained if token is not None and token < encoder.vocab_size]
    matrices = map(weights.read, embedding_names(model) if frozen else ())
    return sorted({token for matrix_VD in matrices for token in frozen if _looks_untrained(matrix_VD, token)})


def _looks_untrained(matrix_VD: Tensor, token: int) -> bool:
    """Looks for a row that has decayed, as one never used as input does, or has twins, as one never a target does."""
    row_D = matrix_VD[token].float()
    norms_V, products_V = (
        torch.cat([measure(part.float()) for part in matrix_VD.split(4096)])
        for measure in (lambda rows: rows.norm(dim=1), lambda rows: rows @ row_D)
    )
    twins = int((products_V > _ALIKE * norms_V * norms_V[token]).sum()) - 1
    return bool(norms_V[token] < _FAINT * norms_V.median()) or twins >= 2


def _load_frozen_base(job: PlannedJob) -> Decoder:
    meta_model = MetaModel(job.meta_model.source, job.world.device, job.meta_model.vocabulary, frozen=True)
    weights = leaders_first(partial(fetch_weights, meta_model))
    return build(weights, job.recipe, job.world, job.sharding, job.plan.settings.streaming, may_compile=job.compiles)


def _choose_kernels(model: Decoder, job: PlannedJob, earlier: Manifest | None) -> dict[str, str]:
    """Takes the experts' backend that the first rank times as fastest, or the resumed run's. Each rank checks it."""
    shape = DTYPES[job.recipe.model.dtype], job.plan.pass_tokens * job.sharding.expert_degree
    chosen = earlier.chosen if earlier else on_rank_zero(lambda: model.paths(*shape))
    return model.keep_paths(*shape, experts=chosen.get("experts", ""))


def compile_model(job: Job) -> Compiler | None:
    """Has the model's blocks compile on their first use.

    A rank whose compiler fails finishes that step eagerly, with the same collectives as the others. They all hear of it
    at the end of the step, and call `stop_compiling`.
    """

    def on_failure(error: Exception) -> None:
        failed = f"torch.compile failed ({cause_of(error)})"
        if job.recipe.train.compile is True:
            raise ResourceError(f"train.compile is true, but {failed}. Use --set train.compile=false.") from error
        warn(f"{failed}, so the run goes on eagerly. moezoo doctor checks the compiler.", any_rank=True)
        # With all-to-alls, this rank would repeat some that the others do not.
        if job.sharding.expert_degree == job.sharding.context_degree == 1:
            set_recompute(job.model.blocks, job.plan.recompute_when_eager())

    if not job.model.may_compile:
        return None
    streaming = job.plan.settings.streaming
    is_cut = streaming or job.sharding.context_degree > 1  # so other tokens' keys arrive in the middle of attention
    context = None if is_cut else job.model.context_for(job.model.dtype_in_use(), job.micro_batch_tokens)
    compile_blocks(job.model.blocks, compiler := Compiler(on_failure), context)
    if job.world.device.type == "cuda":  # a CPU's softmax already stays in cache
        job.model.fused_softmax = compiler.for_any_length(loss.fused_softmax, eager=loss.softmax_in_pieces)
    _fold_lora(job.model, len(job.plan.room_for_lora))
    return compiler


def _fold_lora(model: Decoder, moes: int) -> None:
    """Has the large GEMMs of the first MoEs take some of LoRA's products with them, where the backend can."""
    adapted, dtype = [moe for moe in list(model.moes.values())[:moes] if moe.experts.any_lora], model.dtype_in_use()
    can_fold = adapted and BACKENDS[model.backend].is_traced
    if can_fold and backends.experts_work(model.backend, model.device, dtype, folded=True):
        for moe in adapted:
            moe.experts.make_room(moe.spec.router.top_k, dtype)
            torch.cuda.empty_cache()  # the old stacks are a little too small to hold the next layer's


def stop_compiling(job: Job, compiler: Compiler) -> None:
    compiler.is_off, job.model.may_compile, job.model.fused_softmax = True, False, None
    set_recompute(job.model.blocks, job.plan.recompute_when_eager())


def announce(job: Job, checkpoint: Checkpoint | None, resume: bool) -> None:
    """Prints the run's summary, before its first step."""
    model, world, steps = job.model, job.world, job.steps
    trained = _trained_by_group(model)
    everything = job.meta_model.parameter_count + job.method.added_values(trained.total())
    settings = [
        job.recipe.model.dtype,
        "compiled" if model.may_compile else "eager",
        f"recompute {job.plan.settings.recompute}",
        *{slot.storage.summary for slot in model.quantizable() if slot.is_packed},
        *job.paths,
    ]
    tokens = sum(step.tokens for step in steps) / len(steps)
    say(f"model     {job.recipe.model.name}")
    say(f"data      {in_brief(job.data)}")
    for line in on_mixture(job.data, job.examples):
        say(f"          {line}")
    say(f"trained   {trained.total():,} of {everything:,} parameters ({job.method.NAME})")
    for group, count in trained.items():
        say(f"          {count:>{len(f'{trained.total():,}')},} {group}")
    if model.trains_all and (
        fixed := sum(each.numel() for name, each in model.named_parameters() if name in model.fixed)
    ):
        say(f"frozen    {fixed:,} in the indexers{' and the table of n-grams' * bool(model.tables)}")
    if counts := [len(experts) for experts in tuned_experts(model).values()]:
        experts = model.spec.moes[0].router.experts
        say(f"experts   {min(counts)} to {max(counts)} of {experts} a layer, {sum(counts)} in all")
    rows = {token: job.encoder.tokenizer.decode([token]) for token in _tuned_tokens(job)}
    if rows := rows | {index: token for token, index in job.meta_model.vocabulary.named.items()}:
        say(f"tokens    {some(f'{token} ({index})' for index, token in rows.items())}")
    say(
        f"batch     {sum(len(step.examples) for step in steps) / len(steps):,.1f} examples a step, {tokens:,.0f} tokens"
    )
    if (needs := job.needs).answer_tokens:
        answers = f"{counted(needs.answers, 'answer')} to each, of up to {needs.answer_tokens:,} tokens"
        scoring = f"; scored by {' + '.join(job.rewards.labels)}" if job.rewards else ""
        say(f"sampling  {answers}, {job.plan.decoding_rows} at a time{scoring}")
    if job.tools and job.tools.names:
        say(f"tools     {some(job.tools.names)}")
    epoch = epoch_steps(job.examples, job.recipe.train, 0)
    say(f"length    {counted(len(steps), 'step')}, at {counted(len(epoch), 'step')} an epoch")
    say(f"compute   {world.size} x {world.device.type}: {', '.join(settings)}")
    say(f"plan      {schedule(job.plan)}, and a peak of {usage(job.plan)}")
    for line in waiting(job.plan):
        say(f"          {line}")
    for line in on_teacher(job.plan):
        say(line)
    share = job.recipe.train.share_prefixes
    sharing = on_sharing(steps, job.micro_batch_tokens, (teams := job.teams.size), share)
    sharing = "a group's prompt is computed once" if needs.answers > 1 and share else sharing
    say(f"sharing   {sharing}{', because of lora.dropout' * (share != job.requested.train.share_prefixes)}")
    if job.sharding.uses_fsdp:
        say(f"layout    {job.sharding}{', gradients reduced once a step' * job.plan.settings.reduce_once}")
    if resume:
        say(f"resume    from {checkpoint.path if checkpoint else 'the beginning, as there is no checkpoint'}")
    if checkpoint:
        say_how_schedule_changes(checkpoint.manifest, job)
    train, full = job.recipe.train, teams * job.micro_batch_tokens
    is_default = job.requested.train.has_default_batch  # then no batch is advised that leaves too few steps
    most = job.examples.tokens // (ENOUGH_STEPS if is_default else 1)
    is_half_empty = (
        job.sharding.uses_fsdp and teams > 1 and not train.batch_examples and int(train.batch_tokens) < full / 2
    )
    if advice := batch_advice(job.plan, most):
        warn(advice)
    elif is_half_empty and (full <= most or not is_default):
        warn(f"A step leaves the {world.size} ranks under half full. To fill them: --set train.batch_tokens={full}")


def _tuned_tokens(job: Job) -> list[int]:
    tables = embedding_names(job.model) if job.data.report.has_chats else []
    return [token for name, patch in patches(job.model).items() if name in tables for token in patch.ids]


def _trained_by_group(model: Decoder) -> Counter[str]:
    groups = {module: sublayer.GROUP for sublayer in model.sublayers.values() for module in sublayer.modules()}
    groups |= {module: "routers" for moe in model.moes.values() for module in moe.router.modules()}
    trained: Counter[str] = Counter()
    for slot in slots(model):
        if slot.tensor.requires_grad:
            trained[_GROUPS.get(slot.role) or groups.get(slot.module, "residual streams")] += slot.values
    return trained
