"""The training loop: of any method, in one process or many, from the start or from a checkpoint."""

import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NoReturn

import numpy as np

from moezoo.checkpoint import Checkpoint, TensorReader, newest_whole
from moezoo.console import Harmless, print_error, progress, say, size, warn
from moezoo.distributed.memory import explain_out_of_memory, free_disk
from moezoo.distributed.sync import barrier, exchange, on_rank_zero
from moezoo.distributed.world import joined
from moezoo.doctor.profile import Profiler
from moezoo.errors import DivergenceError, OutputError, RewardError, UsageError
from moezoo.hf.write import model_files
from moezoo.inference.evaluate import StoppedError
from moezoo.kernels.compile import DATA, marked
from moezoo.plan.advice import after_running_out
from moezoo.recipe import Recipe
from moezoo.run.folder import RunFolder, claimed
from moezoo.run.job import Job, Loss, PlannedJob
from moezoo.run.metrics import CollapseWatch, check_installed, read_metrics, tracking
from moezoo.run.result import write_final
from moezoo.run.resume import as_begun, check_loss
from moezoo.run.saver import Interrupts, Saver
from moezoo.signals import Signalled
from moezoo.train.datasets import Records, by_name, with_records
from moezoo.train.objectives import objective_table
from moezoo.train.settings import check_together
from moezoo.train.setup import announce, fetch_base, load, prepare
from moezoo.train.step import Trainer, are_finite, check_finite

OnStep = Callable[[dict[str, Any]], object]


def finetune(
    recipe: Recipe,
    *,
    resume: bool = False,
    profile: bool = False,
    data: Records | None = None,
    eval_data: Records | None = None,
    on_step: OnStep | None = None,
    loss: Loss | None = None,
) -> Path:
    """Runs a recipe and returns the run's folder, whose final/ holds the result. Under `torchrun`, every rank calls.

    With `resume`, it goes on from the newest whole checkpoint in `output.dir`, or starts there if there is none.
    With `profile`, it traces a few steps into profile/ and prints where their time went.
    `data` and `eval_data` are records, in place of `data.train` and `data.eval`. `on_step` gets each line of
    metrics.jsonl, and returns True to make that step the last. `loss` gets the cross-entropies of label tokens, and
    returns a value for each, whose mean over a step is minimised.
    """
    if not isinstance(recipe, Recipe):
        raise UsageError(f"finetune takes a recipe from moezoo.Recipe.load, not a {type(recipe).__name__}.")
    recipe = with_records(recipe, data, eval_data)
    _check_functions(recipe, on_step, loss)
    _check_request(recipe, resume)
    with (
        joined(recipe.model.device, needs_group=recipe.parallel.offload) as world,
        claimed(recipe, resume) as path,
    ):
        folder = RunFolder(path)
        checkpoint = newest_whole(folder.checkpoints)
        earlier, start = (checkpoint.manifest, checkpoint.manifest.step) if checkpoint else (None, 0)
        if before := earlier.requested if earlier else folder.recipe_of_result():
            recipe = as_begun(before, recipe)
        planned = replace(prepare(recipe, world, earlier), loss=loss)
        if folder.is_finished(planned, earlier):
            if earlier:
                fetch_base(planned, earlier)
            say("finished  already")
        else:
            check_loss(earlier, planned)
            folder.check_room(planned, start)
            with _reporting_failure(planned, folder), explain_out_of_memory(partial(after_running_out, planned.plan)):
                job = load(planned, earlier)
                with Harmless("print the run's summary"):
                    announce(job, checkpoint, resume)
                step = _Loop(job, folder, checkpoint, on_step).run(profile)
                write_final(job, folder.final, step)
            folder.report(job, f"finished, with step {step:,} of {len(job.steps):,} as its result")
    say(f"result    {folder.final}")
    return folder.path


class _Loop:
    """Takes a run's steps, with the evaluations and checkpoints between them."""

    def __init__(self, job: Job, folder: RunFolder, checkpoint: Checkpoint | None, on_step: OnStep | None) -> None:
        self._job, self._folder, self._interrupts = job, folder, Interrupts(self._rescue)
        self._on_step, self._is_watched, self._is_ended = on_step, any(exchange(on_step is not None)), False
        self._trainer = Trainer(job, self._interrupts.received, self._is_time_to_save)
        self._done = self._saved = checkpoint.manifest.step if checkpoint else 0
        self._is_resumed, self._printing = checkpoint is not None, Harmless("print the run's progress")
        if not checkpoint:  # first, so that a run which is stopped in the objective's own start can be resumed
            self._history = folder.begin(job, 0)
        self._trainer.objective.begin(folder.path, resumes=self._is_resumed)
        if checkpoint:
            TensorReader(checkpoint.path).fill(self._trainer.state())
        barrier()
        self._saver = Saver(folder.checkpoints, job.recipe.output.keep, job.world, model_files(job.model.metadata))
        if checkpoint:
            self._history = folder.begin(job, self._done)
        if job.recipe.output.best:
            folder.best_checkpoint(self._history, self._done)  # if it is lost, a new best must be saved from here on
        self._collapse = CollapseWatch(job, read_metrics(folder.path))

    def run(self, profile: bool) -> int:
        """Returns the step whose weights are the result, and leaves those in the model."""
        job, path = self._job, self._folder.path
        with (
            tracking(job, path.absolute(), self._done) as self._track,
            self._interrupts,
            self._saver,
            progress("training", len(job.steps) - self._done) as advance,
            Profiler(job, path, self._done, lambda: self._trainer.must_stop, enabled=profile) as profiler,
        ):
            try:
                with suppress(StoppedError, Signalled):
                    self._take_steps(profiler, advance)
            except BaseException as error:
                if isinstance(error, Exception) or not self._interrupts.received():  # a second Ctrl-C means now
                    self._save_after(error)
                raise
            self._save_last_step()
            self._raise_callers_error()
            if self._is_interrupted():
                self._stop()
        return self._choose_result()

    def _take_steps(self, profiler: Profiler, advance: Callable[..., None]) -> None:
        job, trainer = self._job, self._trainer
        self._evaluate_if_due()  # the one that an interrupted run left out
        for number, planned in enumerate(job.steps[self._done :], self._done + 1):
            if self._is_ended or self._history.has_stalled(job.recipe.train.patience):
                return
            with profiler.step(number):
                step = trainer.objective.sample(number, planned)
                with marked(DATA):
                    batches = trainer.objective.micro_batches(step)
                self._folder.keep_samples(number, step.samples)
                metrics, self._done = trainer.step(number, step, batches), number
            if batches:
                self._folder.note_routing(job, trainer.load_LE, is_resumed=self._is_resumed)
            self._log(metrics)
            with self._printing:
                advance(1, *_describe(metrics, len(job.steps), trainer.objective.METRICS[1:]))
            self._saver.check()
            if trainer.must_stop:
                return
            if trainer.must_save and not _has_room_to_save(job, self._folder, number):
                self._saver.restart_clock()
            elif trainer.must_save or job.is_due(job.recipe.output.save_every, number):
                self._save()  # first, as an evaluation can be long
            self._evaluate_if_due()

    def _evaluate_if_due(self) -> None:
        number = self._done
        is_due = self._job.evaluates(number) or (self._is_ended and self._job.held_out)
        if not is_due or number in self._history:
            return
        line = self._evaluate()
        check_finite(number, "evaluation loss", loss := line["eval_loss"])
        if number:  # the start has no checkpoint, and decides nothing
            self._history[number] = loss
        self._log({"step": number, **line})
        with self._printing:
            by_file = "".join(f"  {name} {each:.4f}" for name, each in line.get("eval_losses", {}).items())
            others = _listed(line, [key for key in line if key not in ("eval_loss", "eval_losses")])
            say(f"step {number}/{len(self._job.steps)}  eval loss {loss:.4f}{others}{by_file}")
        if number == self._history.choice and self._saved < number:
            self._save()
        elif number == self._history.choice:
            self._saver.prune(spare=number)

    def _evaluate(self) -> dict[str, Any]:
        data, evaluate = self._job.eval_data, self._trainer.objective.evaluate
        if data is None or len(data.sources) == 1:
            whole = evaluate(self._job.held_out, self._interrupts.received)
            return {f"eval_{key}": value for key, value in whole.by_name.items()}
        results = {name: evaluate(examples, self._interrupts.received) for name, examples in by_name(data).items()}
        means, weights = zip(*results.values(), strict=True)
        return {
            **{f"eval_{key}": fmean([each[key] for each in means], weights) for key in means[0]},
            "eval_losses": {name: result.by_name["loss"] for name, result in results.items()},
        }

    def _log(self, line: dict[str, Any]) -> None:
        self._folder.log(line)
        self._track(line)
        self._collapse.note(line)
        if self._is_watched:
            self._call_on_step(line)

    def _call_on_step(self, line: dict[str, Any]) -> None:
        """If it raises on any rank, all stop, so that they can save before the error ends the run."""
        caller = self._job.caller
        answer = caller.call(partial(self._on_step, deepcopy(line))) if self._on_step is not None else None
        # Only True counts, as a lambda may pass on whatever it called, such as the count of a `write`.
        ends, errors = zip(*exchange((answer is True or answer is np.True_, caller.error is not None)), strict=True)
        if any(errors):
            raise StoppedError
        self._is_ended |= any(ends)

    def _is_time_to_save(self) -> bool:
        return self._job.recipe.output.save_every == "auto" and self._saver.is_due()

    def _save(self, *, in_background: bool = True) -> None:
        manifest, state = self._job.manifest(self._done), self._trainer.state()
        if not all(exchange(are_finite(state.values()))):  # or it would take the place of a good one
            raise DivergenceError(f"After step {self._done:,} the trained weights are not finite. Lower optimizer.lr.")
        self._saver.save(manifest, state, spare=self._history.choice, in_background=in_background)
        self._saved = self._done

    def _save_last_step(self) -> None:
        self._saver.wait()
        job, done = self._job, self._done
        is_result_next = (
            done == len(job.steps) or self._is_ended or self._history.has_stalled(job.recipe.train.patience)
        )
        if self._saved < done and (
            self._is_interrupted() or not is_result_next or _has_room_to_save(job, self._folder, done)
        ):
            self._save(in_background=False)

    def _save_after(self, error: BaseException) -> None:
        """Saves the last whole step. Several ranks can do so only if the error is one that they all raise together."""
        is_common = isinstance(error, RewardError | DivergenceError)
        if (is_common or self._job.world.size == 1) and self._trainer.updated <= self._done:
            with suppress(Exception):  # the first error says more than one that follows from it
                self._save_last_step()
                if self._saved and isinstance(error, RewardError):
                    error.args = (f"{error} Step {self._saved:,} is saved. Put that right, then go on with --resume.",)
                elif self._saved:
                    say(f"saved     step {self._saved:,}, in {self._folder.checkpoints}")

    def _raise_callers_error(self) -> None:
        """Raises what `on_step` or `loss` raised on this rank, and ends the other ranks too."""
        error = None if isinstance(self._job.caller.error, Signalled) else self._job.caller.error
        kinds = exchange(None if error is None else "error" if isinstance(error, Exception) else "exit")
        if error is not None:
            raise error
        if "error" in kinds:
            barrier()  # which raises it here, once its rank has told the others
        if "exit" in kinds:
            raise UsageError(f"On rank {kinds.index('exit')}, on_step or loss exited after step {self._done:,}.")

    def _is_interrupted(self) -> bool:
        return any(exchange(self._interrupts.received()))

    def _stop(self) -> NoReturn:
        self._folder.report(self._job, f"interrupted after step {self._done:,} of {len(self._job.steps):,}")
        self._say_how_to_go_on()
        self._interrupts.deliver()

    def _rescue(self) -> None:
        """Saves while a rank is stuck in a user's function. No rank can then begin an update."""
        try:
            self._saver.wait()
            if self._saved < self._done:
                self._saver.save_now(self._job.manifest(self._done), self._trainer.state(), spare=self._history.choice)
                self._saved = self._done
            self._say_how_to_go_on()
        except OutputError as error:
            print_error(error)

    def _say_how_to_go_on(self) -> None:
        options = shlex.join(["--output", str(self._folder.path), "--resume"])
        say(f"stopped   after step {self._done:,}. To go on, run it again with {options}")

    def _choose_result(self) -> int:
        done, history = self._done, self._history
        if done < len(self._job.steps):
            cause = (
                "on_step asked" if self._is_ended else f"the evaluation loss has not fallen since step {history.best:,}"
            )
            say(f"stopped   after step {done:,}, as {cause}")
        if not (self._job.recipe.output.best and (best := self._folder.best_checkpoint(history, done))):
            return done
        say(f"best      step {best.manifest.step:,}, with an evaluation loss of {history[best.manifest.step]:.4f}")
        TensorReader(best.path).fill(self._trainer.state())
        barrier()
        return best.manifest.step


def _describe(metrics: dict[str, Any], total: int, others: Iterable[str]) -> tuple[str, str]:
    """Returns a step's status for the progress bar, and the details for which only a log has room."""
    figure = "reward {reward:.4f}" if "reward" in metrics else "loss {loss:.4f}"
    status = "step {step}/{total}  " + figure + "  {tokens_per_second:,.0f} tokens/s"
    details = "lr {lr:.3g}  grad norm {grad_norm:.3g}".format(**metrics) + _listed(metrics, others)
    return status.format(total=total, **metrics), details


def _listed(line: dict[str, Any], keys: Iterable[str]) -> str:
    return "".join(f"  {key.removeprefix('eval_').replace('_', ' ')} {line[key]:.3g}" for key in keys)


@contextmanager
def _reporting_failure(job: PlannedJob, folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, Exception) or error is job.caller.error:
            folder.report(job, f"failed: {error if isinstance(error, Exception) else 'on_step or loss exited'}")
        raise


def _has_room_to_save(job: Job, folder: RunFolder, step: int) -> bool:
    """Checks that the disk holds both a checkpoint that no setting asks for and the result, which matters more."""
    needed = job.checkpoint_bytes + job.result_bytes
    if not (has_room := on_rank_zero(lambda: free_disk(folder.path) > needed * 1.05)):
        which = "The last step" if step == len(job.steps) else f"Step {step:,}"
        warn(f"{which} gets no checkpoint, as the disk lacks {size(needed)} for both it and the result.")
    return has_room


def _check_functions(recipe: Recipe, on_step: object, loss: object) -> None:
    for name, function in (("on_step", on_step), ("loss", loss)):
        if not (function is None or callable(function)):
            raise UsageError(f"{name} must be a function, not a {type(function).__name__}.")
    if loss is not None and (table := objective_table(recipe)) != "train":
        raise UsageError(f"loss is for supervised tuning, and [{table}] has a loss of its own. Remove one of them.")


def _check_request(recipe: Recipe, resume: bool) -> None:
    for key, flag, value in (("model.name", "--model", recipe.model.name), ("data.train", "--data", recipe.data.train)):
        if value is None:
            raise UsageError(f"Training needs {key}. Set it in the recipe, or give {flag}.")
    check_together(recipe)
    check_installed(recipe)
    if resume and recipe.output.dir is None:
        raise UsageError("--resume needs output.dir, the run's folder. Set it in the recipe, or give --output.")
