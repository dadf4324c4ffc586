"""Writes a run's final/."""

from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path

import torch
from torch import Tensor

from moezoo.checkpoints.metrics import read_metrics
from moezoo.errors import DivergenceError
from moezoo.nn.parts import patches, values_name
from moezoo.ranks import is_first
from moezoo.training.job import Job
from moezoo.weights.adapter_export import save_adapter
from moezoo.weights.card import CARD, model_card
from moezoo.weights.export import save_pretrained, write_model
from moezoo.weights.merge import as_trained
from moezoo.weights.shards import gather, local


def write_result(job: Job, final: Path, step: int) -> None:
    """The model holds the weights of `step`."""
    _check_finite(job)
    model, origin = job.model, job.model.origin
    card = model_card(job.recipe, origin.name or "", origin.revision, step, read_metrics(final.parent))
    model.origin = replace(origin, files={**origin.files, CARD: card})
    if not job.recipe.esft:
        (save_adapter if job.recipe.lora else save_pretrained)(model, final)
        return

    def read_base(name: str) -> Tensor:
        """From the base's files, as the model may hold it in another dtype. The other ranks only help to gather."""
        return job.blueprint.read(name) if is_first() else torch.empty(attrgetter(name)(model).shape, device="meta")

    read = as_trained(model, read_base, partial(gather, model))
    write_model(model.spec, model.origin, read, final, overwrite=False)


def _check_finite(job: Job) -> None:
    """No loss follows the last update, and a float16 export can overflow where float32 training did not."""
    stored = {} if job.recipe.lora else dict(job.model.origin.dtypes)
    stored |= {values_name(name): stored[name] for name in patches(job.model) if name in stored}
    spoiled = torch.zeros((), device=job.world.device)
    for name, parameter in job.model.named_parameters():
        if parameter.requires_grad:
            spoiled += ~local(parameter).to(stored.get(name, torch.float32)).isfinite().all()
    if job.world.sum(spoiled):
        raise DivergenceError("The trained weights are not finite, so no result was written. Lower optimizer.lr.")
