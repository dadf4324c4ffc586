"""What a run says of itself before its first step."""

from collections import Counter

from moezoo.checkpoints.checkpoint import Checkpoint
from moezoo.console import say, warn
from moezoo.data.overview import in_brief
from moezoo.training.job import Job
from moezoo.training.resume import say_how_schedule_changes

# A parameter's group, by the first of these that its name contains.
_GROUPS = (
    ("norm", "norms"),
    ("self_attn", "attention"),
    (".experts.", "experts"),
    (".router.", "routers"),
    (".mlp.", "mlp"),
    ("", "embeddings"),
)


def announce(job: Job, checkpoint: Checkpoint | None, resume: bool) -> None:
    model, world, steps = job.model, job.world, job.steps
    trained: Counter[str] = Counter()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            trained[next(group for part, group in _GROUPS if part in name)] += parameter.numel()
    everything = sum(parameter.numel() for parameter in model.parameters())
    settings = [
        job.recipe.model.dtype,
        "compiled" if model.may_compile else "eager",
        f"recompute {job.recompute}",
        *job.paths,
    ]
    tokens = sum(step.tokens for step in steps) / len(steps)
    say(f"model     {job.recipe.model.name}")
    say(f"data      {in_brief(job.data)}")
    say(f"trained   {trained.total():,} of {everything:,} parameters ({'LoRA' if job.recipe.lora else 'full'})")
    for group, count in trained.items():
        say(f"          {count:>{len(f'{trained.total():,}')},} {group}")
    say(
        f"batch     {sum(len(step.examples) for step in steps) / len(steps):,.1f} examples a step, {tokens:,.0f} tokens"
    )
    say(f"length    {len(steps):,} steps, at {job.steps_an_epoch:,} steps an epoch")
    say(f"compute   {world.size} x {world.device.type}: {', '.join(settings)}")
    if job.sharding.uses_fsdp:
        say(f"layout    {job.sharding}{', gradients reduced once a step' * job.reduce_once}")
    if resume:
        say(f"resume    from {checkpoint.path if checkpoint else 'the beginning, as there is no checkpoint'}")
    if checkpoint:
        say_how_schedule_changes(checkpoint.manifest, job)
    full = world.size * job.micro_batch_tokens
    if world.size > 1 and not job.recipe.train.batch_examples and job.recipe.train.batch_tokens < full / 2:
        warn(f"A step leaves the {world.size} ranks under half full. To fill them: --set train.batch_tokens={full}")
