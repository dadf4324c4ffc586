"""What may differ between a checkpoint and the run that goes on from it, and what may not."""

import json
from typing import Any

from moezoo.checkpoints.checkpoint import Base, Manifest
from moezoo.console import say
from moezoo.errors import DataError, ModelError, UsageError
from moezoo.recipe import KEYS, Recipe, method_of, value_of
from moezoo.training.job import Job
from moezoo.training.optimizer import learning_rate, warmup_steps

# Any other key alters the result, and so will a new one unless it is listed.
_SOURCES = (
    "model.name",
    "data.train",
    "data.template",
    "data.encoding",
    "data.on_error",
)  # compared by their content, which a checkpoint knows
_FREE = (
    *(
        "model.device",
        "train.micro_batch_tokens",
        "train.compile",
        "train.recompute",
        "train.check_memory",
        "parallel.",
    ),
    *("output.dir", "output.save_every", "output.keep", "output.trackers"),
    *("data.eval", "train.eval_every", "train.epochs", "train.steps"),
)
_START_AFRESH = "or start a new run in another --output"


def check_settings(before: Recipe, now: Recipe, *, by_name: bool = False) -> None:
    """With `by_name`, the model and the data must also be where they were."""
    free: tuple[str, ...] = _FREE if by_name else _FREE + _SOURCES
    if _evaluations_decide(now):
        free = tuple(key for key in free if key != "train.eval_every")
    if (method := method_of(before)) != method_of(now):
        kind = (
            "is a full fine-tune, with no [lora] or [esft]" if method == "full" else f"has a [{method.lower()}] table"
        )
        raise UsageError(f"Cannot resume: the run's recipe {kind}. Use that recipe, {_START_AFRESH}.")
    changes = [
        f"{key} was {_spell(old)} and is now {_spell(new)}"
        for key in KEYS
        if key not in free and f"{key.partition('.')[0]}." not in free
        if (old := _value(before, key)) != (new := _value(now, key))
    ]
    if changes:
        raise UsageError(
            f"Cannot resume, as the result would change: {'; '.join(changes)}. Undo that, {_START_AFRESH}."
        )


def check_data_and_length(earlier: Manifest, job: Job) -> None:
    if job.data.digest != earlier.data_digest:
        before, now = earlier.recipe.data, job.recipe.data
        cause = f"The data in data.train ({now.train}), the template or the tokenizer has changed"
        if before.template != now.template:
            cause = f"data.template was {_spell(before.template)} and is now {_spell(now.template)}"
        raise DataError(f"Cannot resume: the examples are not those of the run. {cause}. Undo that, {_START_AFRESH}.")
    if _evaluations_decide(job.recipe) and job.eval_digest != earlier.eval_digest:
        raise DataError(f"Cannot resume: data.eval has changed, and it decides the result. Undo that, {_START_AFRESH}.")
    if len(job.steps) < earlier.steps:
        key = "train.steps" if job.recipe.train.steps else "train.epochs"
        raise UsageError(
            f"Cannot resume: the run has {earlier.steps} steps, and {key} now gives {len(job.steps)}. A run can only "
            "grow. To stop where it is, give moezoo export its newest checkpoint."
        )


def check_base(before: Base, now: Base) -> None:
    if now.digest != before.digest:
        raise ModelError(
            f"Cannot resume: the weights or the config of model.name ({now.name}) are not those that the run began "
            f"from ({before.name}). Give that model, {_START_AFRESH}."
        )


def say_how_schedule_changes(earlier: Manifest, job: Job) -> None:
    settings, step, steps = job.recipe.optimizer, earlier.step, len(job.steps)
    if steps != earlier.steps:
        say(
            f"schedule  stretched from {earlier.steps:,} steps to {steps:,}, and its warm-up from "
            f"{warmup_steps(settings, earlier.steps):,} to {warmup_steps(settings, steps):,}: the rate goes from "
            f"{learning_rate(settings, step, earlier.steps):.3g} at step {step:,} to "
            f"{learning_rate(settings, step + 1, steps):.3g} at the next"
        )


def _evaluations_decide(recipe: Recipe) -> bool:
    return bool(recipe.train.patience or recipe.output.best)


def _value(recipe: Recipe, key: str) -> Any:
    value = value_of(recipe, key)
    return sorted(set(value)) if key in ("lora.targets", "lora.also_train") and value else value


def _spell(value: Any) -> str:
    return "not set" if value is None else json.dumps(value)
