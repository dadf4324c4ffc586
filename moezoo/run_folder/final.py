"""Writes a run's final/ from the live model."""

from functools import partial
from operator import attrgetter
from pathlib import Path

import torch

from moezoo.checkpoints.metrics import read_metrics
from moezoo.errors import DivergenceError, ModelError
from moezoo.job.job import Job
from moezoo.nn.parts import patches, values_name
from moezoo.ranks import is_first, on_first_rank
from moezoo.weights.dtypes import DTYPES
from moezoo.weights.export import Target
from moezoo.weights.merge import Read
from moezoo.weights.result import write_result
from moezoo.weights.shards import gather, local, reshard
from moezoo.weights.source import resume_command


def write_final(job: Job, final: Path, step: int) -> None:
    """Writes the result from the model, which must hold the weights of `step`."""
    reshard(job.model)
    _check_finite(job)
    metrics, read, open_base = read_metrics(final.parent), partial(gather, job.model), partial(_open_base, job, final)
    write_result(job.model, job.recipe, step, metrics, Target(final), read_trained=read, open_base=open_base)


def _open_base(job: Job, final: Path) -> Read:
    """Frozen weights come from the base's files again, as the model may hold them in another dtype."""

    def check() -> None:
        origin, cause = job.model.origin, ""
        try:
            if job.blueprint.fetch().weights_digest() == origin.digest:
                return
        except ModelError as error:
            cause = f"\n{error}"
        raise ModelError(
            f"The base {origin.name} has changed during the run, and the result needs its frozen weights. "
            f"Put it back, or add --model with a copy of it, and run: {resume_command(final.parent)}{cause}"
        )

    on_first_rank(check)
    if is_first():
        return job.blueprint.read
    return lambda name: torch.empty(attrgetter(name)(job.model).shape, device="meta")  # it only helps to gather


def _check_finite(job: Job) -> None:
    """No loss follows the last update, and a float16 export can overflow where float32 training did not."""
    stored = {} if job.recipe.lora else dict(job.model.origin.in_dtype(DTYPES.get(job.recipe.output.dtype)).dtypes)
    stored |= {values_name(name): stored[name] for name in patches(job.model) if name in stored}
    spoiled = torch.zeros((), device=job.world.device)
    for name, parameter in job.model.named_parameters():
        if parameter.requires_grad:
            spoiled += ~local(parameter).to(stored.get(name, torch.float32)).isfinite().all()
    if job.world.sum(spoiled):
        raise DivergenceError("The trained weights are not finite, so no result was written. Lower optimizer.lr.")
