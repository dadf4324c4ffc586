"""Checks that a resumed run differs from its checkpoint only in settings that leave the result unchanged."""

import json
import re
from pathlib import Path
from typing import Any

from moezoo.checkpoints.checkpoint import Base, Manifest
from moezoo.console import say
from moezoo.errors import ModelError, UsageError
from moezoo.job.job import PlannedJob
from moezoo.job.schedule import learning_rate, warmup_steps
from moezoo.methods import method_for
from moezoo.recipe import KEYS, Recipe, changed, data_files, value_of
from moezoo.storage import DENSE
from moezoo.weights.quantization import STORED

# Any other key alters the result, and so will a new one unless it is listed.
_SOURCES = (
    "model.name",
    "model.revision",
    "data.train",
    "data.template",
    "data.template_options",
    "data.encoding",
    "data.on_error",
)  # compared by their content, which a checkpoint knows
_FREE = (
    *(
        "model.device",
        "train.micro_batch_tokens",
        "train.share_prefixes",
        "train.compile",
        "train.recompute",
        "train.check_memory",
        "train.check_data",
        "parallel.",
    ),
    *("output.dir", "output.save_every", "output.keep", "output.trackers", "output.dtype"),
    *("data.eval", "train.eval_every", "train.eval_at_start", "train.epochs", "train.steps"),
)
START_AFRESH = "or start a new run in another --output"


def check_settings(before: Recipe, now: Recipe, *, by_name: bool = False) -> None:
    """Refuses settings that would change the result. With `by_name`, the model and the data may not move either."""
    free: tuple[str, ...] = _FREE if by_name else _FREE + _SOURCES
    if evaluations_decide(now):
        free = tuple(key for key in free if key != "train.eval_every")
    if type(method := method_for(before)) is not type(method_for(now)):
        raise UsageError(f"Cannot resume: the run's recipe {method.RECIPE_HAS}. Use that recipe, {START_AFRESH}.")
    changes = [
        f"{key} was {spell(old)} and is now {spell(new)}"
        for key in KEYS
        if key not in free and f"{key.partition('.')[0]}." not in free
        if (old := _value(before, key)) != (new := _value(now, key))
    ]
    if changes:
        raise UsageError(f"Cannot resume, as the result would change: {'; '.join(changes)}. Undo that, {START_AFRESH}.")


def with_same_packing(before: Recipe, now: Recipe) -> Recipe:
    """Keeps attention in 4 bits if the run began so, as every nf4 run with a checkpoint of format 1 did."""
    if (before.model.quantize, now.model.quantize) != ("nf4-all", "nf4"):
        return now
    say("quantize  nf4-all, as the run began with attention in 4 bits too")
    return changed(now, {"model.quantize": "nf4-all"})


def check_still_there(earlier: Manifest, now: Recipe) -> None:
    """Says how to go on when the model or the data has moved, or a relative path is read from another folder."""
    before, name = earlier.recipe, now.model.name or ""
    is_folder = earlier.base.revision is None and Path(name).name == Path(earlier.base.name).name
    places = {"model.name": "--model", "data.train": "--data", "data.eval": "--set data.eval=FILE"}
    for key, flag in list(places.items())[not is_folder :]:
        value = value_of(now, key)
        for each in (file.path for file in data_files(value)):
            is_plain = not re.search(r"://|[*?[]", each)
            if value == value_of(before, key) and is_plain and not Path(each).expanduser().exists():
                raise UsageError(
                    f"Cannot resume: the run's {key} is {each}, which is not there (from {Path.cwd()}). "
                    f"If it has moved, give its new place with {flag}."
                )


def check_length(earlier: Manifest, job: PlannedJob, *, has_other_examples: bool) -> None:
    key = "train.steps" if job.recipe.train.steps else "train.epochs"
    if has_other_examples and len(job.steps) < earlier.step:
        raise UsageError(
            f"Cannot resume: the run is at step {earlier.step}, and with these examples {key} gives only "
            f"{len(job.steps)}. To end it there, add --set train.steps={earlier.step}."
        )
    if not has_other_examples and len(job.steps) < earlier.steps:
        raise UsageError(
            f"Cannot resume: the run has {earlier.steps} steps, and {key} now gives {len(job.steps)}. A run can only "
            "grow. To stop where it is, give moezoo export its newest checkpoint."
        )


def check_loss(earlier: Manifest | None, job: PlannedJob) -> None:
    """A checkpoint knows only whether the run had a loss function of the caller's, and not what that computed."""
    if earlier and (name := earlier.chosen.get("loss")) and job.loss is None:
        raise UsageError(
            f"Cannot resume: the run trains on a loss function of its own ({name}). Give it to moezoo.finetune "
            f"again as loss=, with resume=True, {START_AFRESH}."
        )
    if earlier and "loss" not in earlier.chosen and job.loss is not None:
        raise UsageError(f"Cannot resume: the run began with no loss function. Leave loss= out, {START_AFRESH}.")


def check_base(before: Base, now: Base) -> None:
    if now.digest != before.digest:
        raise ModelError(
            f"Cannot resume: the weights or the config of model.name ({now.name}) are not those that the run began "
            f"from ({before.name}). Give that model, {START_AFRESH}."
        )


def say_how_schedule_changes(earlier: Manifest, job: PlannedJob) -> None:
    settings, step, steps = job.recipe.optimizer, earlier.step, len(job.steps)
    if steps != earlier.steps:
        say(
            f"schedule  {'stretched' if steps > earlier.steps else 'shortened'} from {earlier.steps:,} steps to "
            f"{steps:,}, and its warm-up from {warmup_steps(settings, earlier.steps):,} to "
            f"{warmup_steps(settings, steps):,}: the learning rate goes from "
            f"{learning_rate(settings, step, earlier.steps):.3g} at step {step:,} to "
            f"{learning_rate(settings, step + 1, steps):.3g} at the next"
        )


def evaluations_decide(recipe: Recipe) -> bool:
    return bool(recipe.train.patience or recipe.output.best)


def _value(recipe: Recipe, key: str) -> Any:
    value = value_of(recipe, key)
    if (key, value) == ("model.quantize", STORED):  # which gives the same result
        return DENSE
    return sorted(set(value)) if key in method_for(recipe).UNORDERED_KEYS and value else value


def spell(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, default=dict)
