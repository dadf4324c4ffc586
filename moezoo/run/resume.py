"""Checks that a resumed run differs from its checkpoint only in ways that leave the result unchanged.  N examples."""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from moezoo.checkpoint import Base, Manifest, RewardFile
from moezoo.console import say, warn
from moezoo.data.batching import shuffled
from moezoo.data.cache import Data
from moezoo.data.examples import Examples
from moezoo.errors import DataError, ModelError, UsageError
from moezoo.hf.hub import ADAPTER_CONFIG, Repository, parse_object
from moezoo.hf.source import adapter_file
from moezoo.hf.tensors import STORED
from moezoo.methods import method_for
from moezoo.quant import DENSE
from moezoo.recipe import BATCH_KEYS, ENCODING_KEYS, KEYS, Recipe, changed, data_files, value_of
from moezoo.run.job import PlannedJob, learning_rate, split_digest, warmup_steps
from moezoo.run.metrics import read_metrics

# Any other key alters the result, and so will a new one unless it is listed.
_SOURCES = ("model.name", "model.revision", "distill.teacher", "data.train", *ENCODING_KEYS)  # known by content
_FREE = (
    *(
        "model.device",
        "model.stream",
        "train.tile_tokens",
        "train.max_memory_gib",
        "train.micro_batch_tokens",
        "train.share_prefixes",
        "train.compile",
        "train.recompute",
        "train.check_memory",
        "train.check_data",
        "grpo.tool_timeout",
        "parallel.",
    ),
    *("output.dir", "output.save_every", "output.keep", "output.trackers", "output.dtype"),
    *("data.eval", "train.eval_every", "train.eval_at_start", "train.epochs", "train.steps"),
)
_NEW_DEFAULTS = ("data.max_length", "data.on_long")
START_AFRESH = "or start a new run in another --output"


def as_begun(before: Recipe, now: Recipe) -> Recipe:
    """Gives the run's own lengths and batch to a recipe that leaves them out, as their defaults have changed."""
    kept = [key for key in _NEW_DEFAULTS if key.removeprefix("data.") not in now.data.model_fields_set]
    if not now.train.batch_examples and now.train.batch_tokens in ("auto", before.train.batch_tokens):
        kept += BATCH_KEYS
    return changed(now, {key: value_of(before, key) for key in kept})


def check_settings(before: Recipe, now: Recipe, *, by_name: bool = False) -> None:
    """Refuses settings that would change the result. With `by_name`, the model and the data may not move either."""
    free: tuple[str, ...] = _FREE if by_name else _FREE + _SOURCES
    if evaluations_decide(now):
        free = tuple(key for key in free if key != "train.eval_every")
    if type(method := method_for(before)) is not type(method_for(now)):
        raise UsageError(f"Cannot resume: the run's recipe {method.RECIPE_HAS}. Use that recipe, {START_AFRESH}.")
    changes = [
        f"{key} was {spell(value_of(before, key))} and is now {spell(value_of(now, key))}"
        for key in KEYS
        if key not in free and f"{key.partition('.')[0]}." not in free and _value(before, key) != _value(now, key)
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
    before, bases = earlier.recipe, {"model.name": earlier.base, "distill.teacher": earlier.teacher}
    places = {"model.name": "--model", "distill.teacher": "--set distill.teacher=MODEL"}
    for key, flag in (places | {"data.train": "--data", "data.eval": "--set data.eval=FILE"}).items():
        value, base = value_of(now, key), bases.get(key)
        if key in bases and not (base and base.revision is None and Path(value or "").name == Path(base.name).name):
            continue  # it may be a hub id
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
    """Refuses to add or drop the caller's loss function. A checkpoint cannot tell what that function computed."""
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


def check_teacher(before: Base | None, now: Base, name: str) -> None:
    if before is None or (before.digest, before.adapter) != (now.digest, now.adapter):
        raise ModelError(
            f"Cannot resume: distill.teacher ({name}) is not the teacher that the run began with, as its weights, its "
            f"config or its adapter differ. Give that teacher, {START_AFRESH}."
        )


def adapter_digest(adapter: Repository | None) -> str:
    """Returns a hash of an adapter's tensors and of its config, apart from where that says its base is."""
    if adapter is None:
        return ""
    config = adapter.json(ADAPTER_CONFIG) | {"base_model_name_or_path": None, "revision": None}
    with adapter_file(adapter).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(json.dumps(config, sort_keys=True).encode())
    return digest.hexdigest()


def check_adapter(earlier: Manifest, name: str, digest: str) -> None:
    if earlier.base.adapter not in (None, digest):
        began = f"the adapter that was then in {earlier.recipe.model.name}" if earlier.base.adapter else "no adapter"
        raise ModelError(
            f"Cannot resume: the run began from {began}, and model.name ({name}) is another model now. Give that one "
            f"with --model, {START_AFRESH}. A run that went on keeps its earlier result as final-step-N."
        )


def reward_files(recipe: Recipe) -> list[RewardFile | None]:
    """Describes the file of each reward, tool and environment that has one."""
    names = recipe.grpo.user_files if recipe.grpo else []
    paths = (Path(name.rpartition(":")[0]).expanduser().resolve() for name in names)
    return [
        RewardFile(path=str(path), digest=hashlib.sha256(path.read_bytes()).hexdigest()) if path.is_file() else None
        for path in paths
    ]


def check_rewards(earlier: Manifest, files: list[RewardFile | None]) -> None:
    """Lets a reward's file move, or be mended in place, as a run whose reward has failed must be able to go on."""
    for before, now in zip(earlier.rewards or (), files, strict=False):
        if before and now and before.digest != now.digest:
            if before.path != now.path:
                raise UsageError(
                    f"Cannot resume: [grpo] now names {now.path}, which is no copy of the run's {before.path}. "
                    f"Give that file, {START_AFRESH}."
                )
            say(f"code      {now.path} has been edited since step {earlier.step:,}, and serves the steps from here on")


def say_how_schedule_changes(earlier: Manifest, job: PlannedJob) -> None:
    settings, step, steps = job.recipe.optimizer, earlier.step, len(job.steps)
    if step < steps != earlier.steps:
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
    """Returns a setting in a form that is equal for all the values that give the same result."""
    value = value_of(recipe, key)
    is_idle = {
        "train.batch_tokens": bool(recipe.train.batch_examples),
        "optimizer.decay": recipe.optimizer.schedule != "wsd",
        "model.quantize": value in (DENSE, STORED),
    }
    if is_idle.get(key) or value is None:
        return None
    if key in ("grpo.reward", "grpo.tools", "grpo.environment"):  # `check_rewards` compares the files
        return [Path(name).name for name in ([value] if isinstance(value, str) else value)]
    if key in ("model.name", "distill.teacher", "data.train", "data.template"):
        return [(Path(file.path).expanduser().resolve(), file.weight, file.limit) for file in data_files(value)]
    return method_for(recipe).comparable(key, value)


def spell(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, default=dict)


def original_split(earlier: Manifest, data: Data) -> tuple[Examples, Examples] | None:
    """Returns the training and the held-out examples of a run that began under the first release, if it is one.

    That release applied `data.eval_fraction` to single examples, and a run keeps its split to its end.
    """
    fraction, seed, count = earlier.recipe.data.eval_fraction, earlier.recipe.train.seed, len(data.examples)
    if not fraction or data.digest != earlier.data_digest:
        return None
    held_N = np.isin(np.arange(count), shuffled(count, seed)[: max(1, round(fraction * count))])
    split = data.examples[~held_N], data.examples[held_N]
    return split if earlier.split_digest in (None, split_digest(split[0])) else None


def check_examples(earlier: Manifest, job: PlannedJob) -> bool:
    """Returns whether the training examples have changed, which only `train.check_data = false` allows."""
    if earlier.split_digest is None:  # of the first release, which had no weights
        has_other_draw = any(source.weight != 1 for source in job.data.sources)
    else:
        has_other_draw = earlier.split_digest != split_digest(job.examples)
    has_changed = job.data.digest != earlier.data_digest or has_other_draw
    if has_changed:
        told = ["the examples are not those of the run.", *_token_counts(earlier, job), *_causes(earlier, job)]
        if job.recipe.data.eval_fraction:
            told.append("Examples that were trained on may now be held out, which flatters the evaluation loss.")
    elif evaluations_decide(job.recipe) and job.eval_digest != earlier.eval_digest:
        told = ["data.eval has changed, and it decides the result. Earlier losses will not compare with later ones."]
        told += _changes_in_moezoo(earlier, job)
    else:
        return False
    if job.recipe.train.check_data:
        raise DataError(
            f"Cannot resume: {' '.join(told)}\nGo on with the new examples with --set train.check_data=false, "
            f"undo any edit, {START_AFRESH}. moezoo export still takes the run's checkpoints."
        )
    warn(f"Going on, as train.check_data is false, although {' '.join(told)}")
    return has_changed


def _token_counts(earlier: Manifest, job: PlannedJob) -> Iterator[str]:
    lines = read_metrics(Path(job.recipe.output.dir or "").expanduser())
    lines = [line for line in lines if "completion_tokens" not in line]  # sampled tokens say nothing of the data
    logged = {line["step"]: (line.get("tokens"), line["label_tokens"]) for line in lines if "label_tokens" in line}
    for number, step in enumerate(job.steps[: earlier.step], 1):
        if (before := logged.get(number)) and before != (step.tokens, step.label_tokens):
            yield (
                f"Step {number} had {before[0]} tokens, {before[1]} of them learned, and would now have "
                f"{step.tokens} and {step.label_tokens}."
            )
            return


def _causes(earlier: Manifest, job: PlannedJob) -> Iterator[str]:
    if job.data.digest == earlier.data_digest:
        yield "A weight in data.train has changed, or data.eval_fraction now holds out others."
        return
    for key in ENCODING_KEYS:
        if (before := value_of(earlier.recipe, key)) != (now := value_of(job.recipe, key)):
            yield f"{key} was {spell(before)} and is now {spell(now)}."
    yield from _changes_in_moezoo(earlier, job)
    named = spell(job.recipe.data.train).strip('"')
    yield f"The data in data.train ({named}), the template or the tokenizer may have been edited."


def _changes_in_moezoo(earlier: Manifest, job: PlannedJob) -> Iterator[str]:
    """Names the corrections since the first release that bear on this run's tokens, if that release began it."""
    if earlier.split_digest is not None:
        return
    files = job.meta_model.files
    settings = parse_object(files.get("tokenizer_config.json", b"{}"), "tokenizer_config.json")
    changes = {
        "each answer of a chat is learned whole, in the context in which it is generated": job.data.report.has_chats,
        "add_bos_token and add_eos_token are honoured": settings.get("add_bos_token") or settings.get("add_eos_token"),
        "SentencePiece models split words as their own library does": "tokenizer.model" in files,
        "a record's masks and labels say what is not learned": True,
    }
    listed = "; ".join(change for change, applies in changes.items() if applies)
    yield f"An earlier moezoo began the run, and some tokens have been corrected since: {listed}."
