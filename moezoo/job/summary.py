"""Prints a run's summary before its first step."""

from collections import Counter

from moezoo.checkpoints.checkpoint import Checkpoint
from moezoo.console import say, warn
from moezoo.data.batching import ENOUGH_STEPS, epoch_steps
from moezoo.data.overview import in_brief, on_mixture, on_sharing
from moezoo.errors import counted, some
from moezoo.job.job import Job
from moezoo.job.resume import say_how_schedule_changes
from moezoo.nn.decoder import Decoder
from moezoo.nn.parts import embedding_names, patches, tuned_experts
from moezoo.nn.roles import Role, slots
from moezoo.planning.advice import on_the_batch, usage

# Any other parameter is counted under its sublayer's group.
_GROUPS = {Role.NORM: "norms", Role.ROUTER: "routers", Role.EMBEDDING: "embeddings", Role.TUNED_TOKENS: "embeddings"}
_GROUPS |= dict.fromkeys((Role.EXPERT, Role.EXPERT_LORA, Role.TUNED_EXPERTS), "experts")


def announce(job: Job, checkpoint: Checkpoint | None, resume: bool) -> None:
    model, world, steps = job.model, job.world, job.steps
    trained = _trained_by_group(model)
    everything = job.blueprint.parameter_count + trained.total() * job.method.WRITES_ADAPTER
    settings = [
        job.recipe.model.dtype,
        "compiled" if model.may_compile else "eager",
        f"recompute {job.plan.settings.recompute}",
        *{slot.storage.SUMMARY for slot in model.quantizable() if slot.is_packed},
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
    if counts := [len(experts) for experts in tuned_experts(model).values()]:
        experts = model.spec.moes[0].router.experts
        say(f"experts   {min(counts)} to {max(counts)} of {experts} a layer, {sum(counts)} in all")
    rows = {token: job.encoder.tokenizer.decode([token]) for token in _tuned_tokens(job)}
    if rows := rows | {index: token for token, index in job.blueprint.vocabulary.named.items()}:
        say(f"tokens    {some(f'{token} ({index})' for index, token in rows.items())}")
    say(
        f"batch     {sum(len(step.examples) for step in steps) / len(steps):,.1f} examples a step, {tokens:,.0f} tokens"
    )
    if grpo := job.recipe.grpo:
        answers = f"{grpo.group} answers to each, of up to {grpo.max_new_tokens:,} tokens"
        say(f"sampling  {answers}, {job.plan.decoding_rows} at a time; scored by {' + '.join(grpo.reward)}")
    epoch = epoch_steps(job.examples, job.recipe.train, 0)
    say(f"length    {counted(len(steps), 'step')}, at {counted(len(epoch), 'step')} an epoch")
    say(f"compute   {world.size} x {world.device.type}: {', '.join(settings)}")
    say(f"plan      micro-batches of up to {job.micro_batch_tokens:,} tokens, and a peak of {usage(job.plan)}")
    share = job.recipe.train.share_prefixes
    sharing = on_sharing(steps, job.micro_batch_tokens, world.size, share)
    sharing = "a group's prompt is computed once" if grpo and share else sharing
    say(f"sharing   {sharing}{', because of lora.dropout' * (share != job.requested.train.share_prefixes)}")
    if job.sharding.uses_fsdp:
        say(f"layout    {job.sharding}{', gradients reduced once a step' * job.plan.settings.reduce_once}")
    if resume:
        say(f"resume    from {checkpoint.path if checkpoint else 'the beginning, as there is no checkpoint'}")
    if checkpoint:
        say_how_schedule_changes(checkpoint.manifest, job)
    train, full = job.recipe.train, world.size * job.micro_batch_tokens
    is_default = job.requested.train.has_default_batch  # then no batch is advised that leaves too few steps
    most = job.examples.tokens // (ENOUGH_STEPS if is_default else 1)
    is_half_empty = world.size > 1 and not train.batch_examples and int(train.batch_tokens) < full / 2
    if advice := on_the_batch(job.plan, most):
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
            trained[_GROUPS.get(slot.role) or groups[slot.module]] += slot.values
    return trained
