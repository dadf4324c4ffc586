"""The training loop: of any method, in one process or many, from the start or from a checkpoint."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from moezoo.checkpoint import Checkpoint, TensorReader, newest_whole
from moezoo.console import Harmless, say
from moezoo.distributed.memory import explain_out_of_memory
from moezoo.distributed.sync import barrier
from moezoo.distributed.world import joined_for
from moezoo.doctor.profile import Profiler
from moezoo.errors import UsageError
from moezoo.kernels.compile import DATA, marked
from moezoo.plan.advice import after_running_out
from moezoo.recipe import Recipe
from moezoo.run.folder import RunFolder, claimed
from moezoo.run.job import Caller, Job, Loss, OnStep
from moezoo.run.metrics import Log, check_installed
from moezoo.run.result import choose_result, write_final
from moezoo.run.resume import as_begun, check_loss
from moezoo.run.saver import Checkpointer, check_room
from moezoo.train.datasets import Records, with_records
from moezoo.train.objectives import objective_table
from moezoo.train.settings import check_together
from moezoo.train.setup import announce, fetch_base, fetch_teacher, load, prepare
from moezoo.train.step import Trainer, check_finite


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
    _check_request(recipe, resume, on_step, loss)
    with (
        joined_for(recipe) as world,
        claimed(recipe, resume) as path,
    ):
        folder = RunFolder(path)
        checkpoint = newest_whole(folder.checkpoints)
        earlier = checkpoint.manifest if checkpoint else None
        if before := earlier.requested if earlier else folder.recipe_of_result():
            recipe = as_begun(before, recipe)
        planned = replace(prepare(recipe, world, earlier), loss=loss, caller=Caller(on_step))
        if folder.is_finished(planned, earlier):
            if earlier:
                fetch_base(planned, earlier)
                fetch_teacher(planned, earlier)
            say("finished  already")
        else:
            check_loss(earlier, planned)
            check_room(planned, folder, earlier.step if earlier else 0)
            with folder.reporting_failure(planned), explain_out_of_memory(partial(after_running_out, planned.plan)):
                job = load(planned, earlier)
                with Harmless("print the run's summary"):
                    announce(job, checkpoint, resume)
                step = _train(job, folder, checkpoint, profile)
                write_final(job, folder.final, step)
            folder.report(job, f"finished, with step {step:,} of {len(job.steps):,} as its result")
    say(f"result    {folder.final}")
    return folder.path


def _train(job: Job, folder: RunFolder, checkpoint: Checkpoint | None, profile: bool) -> int:
    """Takes the run's steps. Returns the step whose weights are the result, and leaves those in the model."""
    trainer = Trainer(job)
    start = _restore(trainer, folder, checkpoint)
    objective, saves = trainer.objective, Checkpointer(job, folder, trainer, start)
    with (
        folder.logging(job, shown=objective.METRICS[1:]) as log,
        Profiler(job, folder.path, start, lambda: trainer.must_stop, enabled=profile) as profiler,
        saves.on_any_ending(),
    ):
        _evaluate_if_due(trainer, folder, saves, log)  # at the start, or the one that an interrupted run left out
        for number, planned in enumerate(job.steps[start:], start + 1):
            if folder.ends_early(job):
                break
            with profiler.step(number):
                step = objective.sample(number, planned)
                with marked(DATA):
                    batches = objective.micro_batches(step)
                folder.keep_samples(number, step.samples)
                line = trainer.step(number, step, batches, saves.is_signalled, saves.is_time)
                saves.done = number
            if batches:
                folder.note_routing(job, trainer.load_LE)
            log(line)
            if trainer.must_stop:
                break
            saves.save_if_due(by_clock=trainer.must_save)  # first, as an evaluation can be long
            _evaluate_if_due(trainer, folder, saves, log)
    return choose_result(job, folder, saves.done, trainer.state())


def _restore(trainer: Trainer, folder: RunFolder, checkpoint: Checkpoint | None) -> int:
    """Takes the trainer and the folder to the checkpoint's step, or to step 0, and returns that step."""
    if not checkpoint:  # first, so that a run which is stopped in the objective's own start can be resumed
        folder.begin(trainer.job, 0)
    trainer.objective.begin(folder.path, resumes=checkpoint is not None)
    if checkpoint:
        TensorReader(checkpoint.path).fill(trainer.state())
    barrier()
    if checkpoint:
        folder.begin(trainer.job, checkpoint.manifest.step)
    return folder.start


def _evaluate_if_due(trainer: Trainer, folder: RunFolder, saves: Checkpointer, log: Log) -> None:
    job, number = trainer.job, saves.done
    is_due = job.evaluates(number) or (job.caller.has_ended_run and job.held_out)
    if not is_due or number in folder.history:
        return
    line = trainer.evaluate(saves.is_signalled)
    check_finite(number, "evaluation loss", line["eval_loss"])
    if number:  # the start has no checkpoint, and decides nothing
        folder.history[number] = line["eval_loss"]
    log({"step": number, **line})
    saves.save_if_best()


def _check_request(recipe: Recipe, resume: bool, on_step: object, loss: object) -> None:
    for name, function in (("on_step", on_step), ("loss", loss)):
        if not (function is None or callable(function)):
            raise UsageError(f"{name} must be a function, not a {type(function).__name__}.")
    if loss is not None and (table := objective_table(recipe)) != "train":
        raise UsageError(f"loss is for supervised tuning, and [{table}] has a loss of its own. Remove one of them.")
    if recipe.grpo and recipe.grpo.environment and recipe.data.train is None:
        raise UsageError(
            "Training needs data.train. If the environment makes its own tasks, give a line of {} for each."
        )
    for key, flag, value in (("model.name", "--model", recipe.model.name), ("data.train", "--data", recipe.data.train)):
        if value is None:
            raise UsageError(f"Training needs {key}. Set it in the recipe, or give {flag}.")
    check_together(recipe)
    check_installed(recipe)
    if resume and recipe.output.dir is None:
        raise UsageError("--resume needs output.dir, the run's folder. Set it in the recipe, or give --output.")
