"""Writes a run's final/ from the live model."""

from functools import cache, partial
from pathlib import Path

import torch

from moezoo.checkpoints.metrics import read_metrics
from moezoo.console import Harmless
from moezoo.errors import DivergenceError, ModelError
from moezoo.job.job import Job
from moezoo.loading.base_weights import fetch_weights
from moezoo.methods.method import Method, Trained
from moezoo.nn.parts import patch_names
from moezoo.ranks import is_first, on_first_rank
from moezoo.weights.card import CARD, model_card
from moezoo.weights.dtypes import DTYPES
from moezoo.weights.export import ExportOptions
from moezoo.weights.merge import Read
from moezoo.weights.metadata import ModelMetadata
from moezoo.weights.shards import gather, local, reshard
from moezoo.weights.source import resume_command


def write_final(job: Job, final: Path, step: int) -> None:
    """Writes the result from the model, which must hold the weights of `step`."""
    reshard(job.model)
    _check_finite(job)
    metadata = with_card(job.model.metadata, job.method, final.parent, step)
    trained = Trained(job.model, metadata, partial(gather, job.model), partial(_open_base, job, final))
    job.method.write(trained, ExportOptions(final))


def with_card(metadata: ModelMetadata, method: Method, run: Path, step: int) -> ModelMetadata:
    with Harmless("write the model card"):
        return metadata.with_files({CARD: model_card(method.recipe, method.TITLE, metadata, step, read_metrics(run))})
    return metadata


def _open_base(job: Job, final: Path) -> Read:
    """Reads frozen weights from the base's files again, as the model may hold them in another dtype."""
    fetch = cache(partial(fetch_weights, job.blueprint))

    def check() -> None:
        metadata, cause = job.model.metadata, ""
        try:
            if fetch().metadata.digest == metadata.digest:
                return
        except ModelError as error:
            cause = f"\n{error}"
        raise ModelError(
            f"The base {metadata.name} has changed during the run, and the result needs its frozen weights. "
            f"Put it back, or add --model with a copy of it, and run: {resume_command(final.parent)}{cause}"
        )

    on_first_rank(check)
    if is_first():
        return partial(fetch().read, widened=DTYPES.get(job.recipe.output.dtype))
    slots = job.model.slots()
    return lambda name: torch.empty(slots[name].shape, device="meta")  # it only helps to gather


def _check_finite(job: Job) -> None:
    """Checks the weights in the output's dtype, as no loss follows the last update, and float16 can overflow."""
    output = job.model.metadata.in_dtype(DTYPES.get(job.recipe.output.dtype))
    stored = {} if job.method.WRITES_ADAPTER else dict(output.dtypes)
    stored |= {values: stored[name] for name, values in patch_names(job.model).items() if name in stored}
    spoiled = torch.zeros((), device=job.world.device)
    for name, parameter in job.model.named_parameters():
        if parameter.requires_grad:
            spoiled += ~local(parameter).to(stored.get(name, torch.float32)).isfinite().all()
    if job.world.sum(spoiled):
        raise DivergenceError("The trained weights are not finite, so no result was written. Lower optimizer.lr.")
