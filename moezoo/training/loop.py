"""The training loop: of any method, in one process or many, from the start or from a checkpoint."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from moezoo.checkpoints.checkpoint import Checkpoint, newest_whole
from moezoo.checkpoints.metrics import read_metrics
from moezoo.checkpoints.saver import Saver
from moezoo.checkpoints.tensors import Reader
from moezoo.console import progress, say, size, warn
from moezoo.data.batching import micro_batches
from moezoo.diagnosis.profiling import Profiler
from moezoo.errors import UsageError
from moezoo.inference.evaluation import StoppedError, evaluate
from moezoo.job.job import Job
from moezoo.job.setup import fetch_base, load, prepare
from moezoo.job.summary import announce
from moezoo.ops.marks import DATA, marked
from moezoo.parallel.world import joined
from moezoo.planning.advice import after_running_out
from moezoo.ranks import barrier, exchange, on_first_rank
from moezoo.recipe import Recipe
from moezoo.run_folder.claim import claimed
from moezoo.run_folder.final import write_final
from moezoo.run_folder.folder import RunFolder
from moezoo.run_folder.trackers import check_installed, tracking
from moezoo.training.collapse import CollapseWatch
from moezoo.training.interrupts import Interrupts
from moezoo.training.step import Trainer, check_finite
from moezoo.weights.capacity import explain_out_of_memory, free_disk
from moezoo.weights.export import model_files


def finetune(recipe: Recipe, *, resume: bool = False, profile: bool = False) -> Path:
    """Runs a recipe and returns the run's folder, whose final/ holds the result. Under `torchrun`, every rank calls.

    With `resume`, it goes on from the newest whole checkpoint in `output.dir`, or starts there if there is none.
    With `profile`, it traces a few steps into profile/ and prints where their time went.
    """
    _check_request(recipe, resume)
    with (
        joined(recipe.model.device, needs_group=recipe.parallel.offload) as world,
        claimed(recipe, resume) as path,
    ):
        folder = RunFolder(path, recipe)
        checkpoint = newest_whole(folder.checkpoints)
        earlier, start = (checkpoint.manifest, checkpoint.manifest.step) if checkpoint else (None, 0)
        job = prepare(recipe, world, earlier)
        if folder.is_finished(job, earlier):
            if earlier:
                fetch_base(job, earlier)
            say("finished  already")
        else:
            folder.check_room(job, start)
            with _reporting_failure(job, folder), explain_out_of_memory(partial(after_running_out, job.plan)):
                job = load(job, earlier)
                announce(job, checkpoint, resume)
                step = _train(job, folder, checkpoint, profile)
                write_final(job, folder.final, step)
            folder.report(job, f"finished, with step {step:,} of {len(job.steps):,} as its result")
    say(f"result    {folder.final}")
    return folder.path


def _train(job: Job, folder: RunFolder, checkpoint: Checkpoint | None, profile: bool) -> int:
    """Takes the steps. Returns the one whose weights are the result, and leaves those in the model."""
    interrupts, world, output, total = Interrupts(), job.world, job.recipe.output, len(job.steps)
    trainer = Trainer(job, interrupts.received)
    number = saved = checkpoint.manifest.step if checkpoint else 0
    if checkpoint:
        Reader(checkpoint.path).fill(trainer.state())
    barrier()
    saver = Saver(folder.checkpoints, output.keep, world, model_files(job.model.origin))
    history = folder.begin(job, number)
    if output.best:
        folder.best_checkpoint(history, number)  # if it is lost, the run must save a new best from here on

    watch = CollapseWatch(job, read_metrics(folder.path))

    def log(line: dict[str, Any]) -> None:
        folder.log(line)
        track(line)
        watch.note(line)

    def save() -> None:
        nonlocal saved
        saver.save(job.manifest(number), trainer.state(), spare=history.choice)
        saved = number

    def evaluate_if_due() -> None:
        if job.evaluates(number) and number not in history:
            loss = evaluate(job.model, job.held_out, world, job.micro_batch_tokens, interrupts.received).loss
            check_finite(number, "evaluation loss", loss)
            history[number] = loss
            log({"step": number, "eval_loss": loss})
            say(f"step {number}/{total}  eval loss {loss:.4f}")
            if number == history.choice:
                save() if saved < number else saver.prune(spare=number)

    with (
        tracking(job, folder.path, number) as track,
        interrupts,
        saver,
        progress("training", total - saved) as advance,
        Profiler(job, folder.path, number, lambda: trainer.must_stop, enabled=profile) as profiler,
    ):
        with suppress(StoppedError):
            evaluate_if_due()  # the one that an interrupted run left out
            while number < total and not history.has_stalled(job.recipe.train.patience):
                step, number = job.steps[number], number + 1
                with profiler.step(number):
                    with marked(DATA):
                        batches = micro_batches(step.examples, job.micro_batch_tokens, world.rank, world.size)
                    log(metrics := trainer.step(number, step, batches))
                folder.note_routing(job, trainer.load_LE, number)
                advance(1, *_describe(metrics, total))
                saver.check()
                if trainer.must_stop:
                    break
                if job.is_due(output.save_every, number):  # first, as an evaluation can be long
                    save()
                evaluate_if_due()
        saver.wait()
        if saved < number and (any(exchange(interrupts.received())) or _has_room_for_last_checkpoint(job, folder)):
            saver.save(job.manifest(number), trainer.state(), spare=history.choice, in_background=False)
        if any(exchange(interrupts.received())):
            folder.report(job, f"interrupted after step {number:,} of {total:,}")
            options = shlex.join(["--output", str(folder.path), "--resume"])
            say(f"stopped   after step {number:,}. To go on, run it again with {options}")
            interrupts.deliver()
    if number < total:
        say(f"stopped   after step {number:,}, as the evaluation loss has not fallen since step {history.best:,}")
    if not (output.best and (best := folder.best_checkpoint(history, number))):
        return number
    say(f"best      step {best.manifest.step:,}, with an evaluation loss of {history[best.manifest.step]:.4f}")
    Reader(best.path).fill(trainer.state())
    barrier()
    return best.manifest.step


def _describe(metrics: dict[str, Any], total: int) -> tuple[str, str]:
    """Returns a step's status for the progress bar, and the details for which only a log has room."""
    status = "step {step}/{total}  loss {loss:.4f}  {tokens_per_second:,.0f} tokens/s"
    return status.format(total=total, **metrics), "lr {lr:.3g}  grad norm {grad_norm:.3g}".format(**metrics)


@contextmanager
def _reporting_failure(job: Job, folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        folder.report(job, f"failed: {error}")
        raise


def _has_room_for_last_checkpoint(job: Job, folder: RunFolder) -> bool:
    """A last checkpoint lets a run be extended, and outlast a failed export, but the result comes first."""
    needed = job.checkpoint_bytes + job.result_bytes
    if not (has_room := on_first_rank(lambda: free_disk(folder.path) > needed * 1.05)):
        warn(f"The last step gets no checkpoint, as the disk lacks {size(needed)} for both it and the result.")
    return has_room


def _check_request(recipe: Recipe, resume: bool) -> None:
    if not isinstance(recipe, Recipe):
        raise UsageError(f"finetune takes a recipe from moezoo.Recipe.load, not a {type(recipe).__name__}.")
    for key, flag, value in (("model.name", "--model", recipe.model.name), ("data.train", "--data", recipe.data.train)):
        if value is None:
            raise UsageError(f"Training needs {key}. Set it in the recipe, or give {flag}.")
    for key, is_set in (("train.patience", recipe.train.patience), ("output.best", recipe.output.best)):
        if is_set and not (recipe.data.eval or recipe.data.eval_fraction):
            raise UsageError(f"{key} needs held-out data. Set data.eval or data.eval_fraction.")
    if recipe.lora and recipe.output.dtype != "auto":
        warn(
            "output.dtype is for a whole model. An adapter is written in float32; merge it with moezoo export --dtype."
        )
    check_installed(recipe)
    if resume and recipe.output.dir is None:
        raise UsageError("--resume needs output.dir, the run's folder. Set it in the recipe, or give --output.")
