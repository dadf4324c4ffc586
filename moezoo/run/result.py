"""Chooses the step that is a run's result, and writes final/ with its model card."""

import json
from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moezoo.checkpoint import TensorReader
from moezoo.console import Harmless, say
from moezoo.distributed.sync import barrier, gather, is_first, local, on_rank_zero, reshard
from moezoo.errors import DivergenceError, ModelError
from moezoo.hf.card import CARD, marked_card, with_licence
from moezoo.hf.metadata import ModelMetadata
from moezoo.hf.peft_write import ReadRows
from moezoo.hf.source import resume_command
from moezoo.hf.tensors import DTYPES
from moezoo.hf.write import ExportOptions
from moezoo.load.meta_model import fetch_weights
from moezoo.methods.method import Method, Trained
from moezoo.recipe import DataFile, Recipe, to_toml
from moezoo.run.folder import RunFolder
from moezoo.run.job import Job
from moezoo.run.metrics import read_metrics


def choose_result(job: Job, folder: RunFolder, done: int, state: Mapping[str, Tensor]) -> int:
    """Returns the last step, or with `output.best` the best one, whose checkpoint it then reads into `state`."""
    history = folder.history
    if done < len(job.steps) and job.caller.has_ended_run:
        say(f"stopped   after step {done:,}, as on_step asked")
    elif done < len(job.steps):
        say(f"stopped   after step {done:,}, as the evaluation loss has not fallen since step {history.best:,}")
    if not (job.recipe.output.best and (best := folder.best_checkpoint(done))):
        return done
    say(f"best      step {best.manifest.step:,}, with an evaluation loss of {history[best.manifest.step]:.4f}")
    TensorReader(best.path).fill(state)
    barrier()
    return best.manifest.step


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


def _open_base(job: Job, final: Path) -> ReadRows:
    """Reads frozen weights from the base's files again, as the model may hold them in another dtype."""
    fetch = cache(partial(fetch_weights, job.meta_model))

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

    on_rank_zero(check)
    if is_first():
        return partial(fetch().read, widened=DTYPES.get(job.recipe.output.dtype))
    slots = job.model.slots()
    return lambda name, *_: torch.empty(slots[name].shape, device="meta")  # it only helps to gather


def _check_finite(job: Job) -> None:
    """Checks the weights in the output's dtype, as no loss follows the last update, and float16 can overflow."""
    stored = job.method.result_dtypes(job.model)
    spoiled = torch.zeros((), device=job.world.device)
    for name, parameter in job.model.named_parameters():
        if parameter.requires_grad:
            spoiled += ~local(parameter).to(stored.get(name, torch.float32)).isfinite().all()
    if job.world.sum(spoiled):
        raise DivergenceError("The trained weights are not finite, so no result was written. Lower optimizer.lr.")


def model_card(recipe: Recipe, title: str, metadata: ModelMetadata, step: int, metrics: list[dict[str, Any]]) -> bytes:
    """Describes the weights after `step`. A card is meant to be published, so local paths lose their folders."""
    hub_id = metadata.revision and metadata.name
    base = hub_id or Path(metadata.name or "").name
    name = base if recipe.model.name == metadata.name else Path(recipe.model.name or "").name  # an adapter or a folder
    data = {key: _without_folders(getattr(recipe.data, key)) for key in ("train", "eval", "template")}
    public = {
        "model": recipe.model.model_copy(update={"name": name}),
        "data": recipe.data.model_copy(update=data),
        "output": recipe.output.model_copy(update={"dir": None}),
    }
    lines = [
        *["---", *[f"base_model: {json.dumps(base)}"] * bool(hub_id), "pipeline_tag: text-generation"],
        *["tags: [moezoo]", "---", "", f"# {title} of `{base}`", ""],
        *_figures(step, [line for line in metrics if line["step"] <= step]),
        *["", "## Recipe", "", "```toml", to_toml(recipe.model_copy(update=public), {}).strip(), "```", ""],
    ]
    return with_licence(marked_card("\n".join([*lines, ""]).encode()), metadata.files.get(CARD))


def _figures(step: int, metrics: list[dict[str, Any]]) -> Iterator[str]:
    yield f"| | |\n| --- | --- |\n| steps | {step:,} |"
    if trained := [line for line in metrics if "loss" in line]:
        yield f"| tokens | {sum(line['tokens'] for line in trained):,} |"
        yield f"| training loss | {trained[0]['loss']:.4f} at the first step, {trained[-1]['loss']:.4f} at the last |"
    if evaluated := [line for line in metrics if "eval_loss" in line]:
        yield f"| evaluation loss | {evaluated[-1]['eval_loss']:.4f} at step {evaluated[-1]['step']:,} |"


def _without_folders(names: Any) -> Any:
    if isinstance(names, tuple):
        return tuple(map(_without_folders, names))
    if isinstance(names, DataFile):
        return names.model_copy(update={"path": _without_folders(names.path)})
    return names if names is None or names.startswith("hf://") else Path(names).name
