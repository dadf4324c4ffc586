"""Keeps a run's folder: its recipe, its metrics, its checkpoints and its result. The first rank writes it.

L MoE layers, E experts.
"""

import json
import os
import socket
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import filelock
from torch import Tensor

from moezoo.atomic import PARTIAL, remove, replace_file, unused
from moezoo.checkpoint import Checkpoint, DamagedError, Manifest, as_it_ran, listed
from moezoo.console import Harmless, progress, say, warn
from moezoo.data.overview import in_brief
from moezoo.distributed.sync import exchange, is_first, on_rank_zero
from moezoo.errors import OutputError, some
from moezoo.hf.folder import check_writable
from moezoo.hf.hub import open_repository
from moezoo.hf.source import RECIPE_FILE, fault_in_result
from moezoo.nn.lora import tuned_experts
from moezoo.plan.advice import devices
from moezoo.recipe import Recipe, changed, to_toml
from moezoo.run import resume
from moezoo.run.job import Job, PlannedJob
from moezoo.run.metrics import (
    METRICS_FILE,
    SAMPLES_FILE,
    CollapseWatch,
    History,
    Log,
    describe_evaluation,
    describe_step,
    read_metrics,
    tracking,
)
from moezoo.run.report import render

ROUTING_FILE, REPORT_FILE = "routing.json", "report.html"
RECIPE_HEADING = "# Ran with"
_SHARING_SECONDS = 5  # for a new file to appear on another node
_LOCK = ".lock"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints, self.final = path, path / "checkpoints", path / "final"
        self.start, self.history = 0, History()  # the step that this process goes on from, and the evaluations
        self._has_begun = self._is_final_damaged = False
        self._load: tuple[Tensor, bool] | None = None  # of the experts at the last step, and whether that is the first
        self._samples, self._routing, self._report = (
            Harmless(f"write {path / name}") for name in (SAMPLES_FILE, ROUTING_FILE, REPORT_FILE)
        )

    def recipe_of_result(self) -> Recipe | None:
        return on_rank_zero(lambda: self._stored_recipe() if self.final.exists() else None)

    def is_finished(self, job: PlannedJob, earlier: Manifest | None) -> bool:
        """Returns whether final/ is already this job's result, and whole. `earlier` is the newest checkpoint's."""

        def check() -> bool:
            self._remove_leftovers()  # of a kill, which may also have come after the result was written
            if not self.final.exists():
                return False
            if not earlier:  # so nothing has been compared yet
                resume.check_settings(self._stored_recipe(), self._written(job), by_name=True)
            if fault := fault_in_result(self.final) or self._missing_from_final(job):
                if not earlier:
                    raise OutputError(
                        f"{self.final} is damaged: {fault}. No checkpoint is left to write it from. Copy it again, "
                        "or delete it, and --resume will train from the beginning."
                    )
                warn(f"{self.final} is damaged: {fault}. It will be written again from the checkpoint.")
                self._is_final_damaged = True
                return False
            last = self._last_step(earlier.step if earlier else 0)
            finished = last == len(job.steps) or self._history(last).has_stalled(job.recipe.train.patience)
            if finished and self._has_wanted_dtype(job, earlier):
                return True
            if earlier:
                return False
            raise OutputError(f"{self.path} has a result and no checkpoint to go on from. Choose another --output.")

        return on_rank_zero(check)

    def ends_early(self, job: PlannedJob) -> bool:
        return job.caller.has_ended_run or self.history.has_stalled(job.recipe.train.patience)

    def best_checkpoint(self, current: int) -> Checkpoint | None:
        """Opens the checkpoint with the lowest evaluation loss that is whole, or returns None if that is `current`."""
        while True:
            self.history.choose_among([current, *on_rank_zero(lambda: listed(self.checkpoints))])
            if self.history.choice in (None, current):
                return None
            try:
                return Checkpoint.open(path := self.checkpoints / f"step-{self.history.choice}")
            except DamagedError as error:
                warn(f"{error} It is kept as {on_rank_zero(partial(_set_aside, path, f'{path.name}.damaged'))}.")

    def begin(self, job: Job, start: int) -> None:
        """Takes the folder and its history back to step `start`."""

        def write() -> History:
            with self._writing():
                if self.final.exists():
                    name = "final.damaged" if self._is_final_damaged else f"final-step-{self._last_step(start)}"
                    say(f"kept      the earlier result, as {_set_aside(self.final, name)}")
                for step, path in listed(self.checkpoints).items():
                    if step > start:
                        _set_aside(path, f"{path.name}.damaged")
                recipe = f"{RECIPE_HEADING} {' and '.join(job.paths)}.\n\n{to_toml(self._written(job), job.chosen)}"
                replace_file(self.path / RECIPE_FILE, recipe)
                self._take_back(METRICS_FILE, start)
            with self._samples:
                if (self.path / SAMPLES_FILE).exists():
                    self._take_back(SAMPLES_FILE, start)
            return self._history(start)

        self.start, self.history, self._has_begun = start, on_rank_zero(write), True
        if job.recipe.output.best:
            self.best_checkpoint(start)  # if it is lost, a new best must be saved from here on

    @contextmanager
    def logging(self, job: Job, shown: Sequence[str]) -> Iterator[Log]:
        """Yields a function that sends a line of metrics to its file, the trackers, `on_step` and the terminal."""
        collapse, printing = CollapseWatch(job, read_metrics(self.path)), Harmless("print the run's progress")

        def log(line: dict[str, Any]) -> None:
            with self._writing():  # a resume reads this file, so a failure here ends the run
                self._append(METRICS_FILE, line)
            track(line)
            collapse.note(line)
            job.caller.on_step(line)
            with printing:
                if "eval_loss" in line:
                    say(describe_evaluation(line, len(job.steps)))
                else:
                    advance(1, *describe_step(line, len(job.steps), shown))

        with (
            tracking(job, self.path.absolute(), self.start) as track,
            progress("training", len(job.steps) - self.start) as advance,
        ):
            yield log

    def keep_samples(self, step: int, samples: Iterable[Mapping[str, Any]]) -> None:
        with self._samples:
            for sample in samples if is_first() else ():
                self._append(SAMPLES_FILE, {"step": step, **sample})

    def note_routing(self, job: PlannedJob, load_LE: Tensor) -> None:
        """Remembers the experts' load for the report. Only the first is read from the device at once."""
        is_start = self._load is None and not self.start
        with self._routing:
            self._load = load_LE.clone(), is_start  # going back to the best step fills it anew
            if is_start and is_first():
                self._write_routing(job, load_LE, is_start)

    def report(self, job: PlannedJob, state: str) -> None:
        """Writes report.html, if the run has begun."""
        if not (is_first() and self._has_begun):
            return
        with self._routing:
            if self._load:
                self._write_routing(job, *self._load)
        with self._report:
            facts = {
                "model": job.recipe.model.name or "",
                "method": f"{job.method.NAME}, {job.trained_values:,} parameters",
                "data": in_brief(job.data),
                "compute": f"{devices(job.plan)}, {job.recipe.model.dtype}",
                "state": state,
            }
            recipe, routing = (self.path / RECIPE_FILE).read_text(encoding="utf-8"), self._read_routing()
            metrics, samples = read_metrics(self.path), read_metrics(self.path, SAMPLES_FILE)
            page = render(
                self.path.resolve().name, facts, recipe, metrics, routing if "start" in routing else None, samples
            )
            replace_file(self.path / REPORT_FILE, page)

    @contextmanager
    def reporting_failure(self, job: PlannedJob) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if isinstance(error, Exception) or error is job.caller.error:
                self.report(job, f"failed: {error if isinstance(error, Exception) else 'on_step or loss exited'}")
            raise

    def _write_routing(self, job: PlannedJob, load_LE: Tensor, is_start: bool) -> None:
        if not job.model.moes:
            return
        shares = [[round(share, 6) for share in row] for row in (load_LE / load_LE.sum(dim=-1, keepdim=True)).tolist()]
        routing: dict[str, Any] = {"layers": list(job.model.moes)}
        routing |= {"start": shares} if is_start else self._read_routing() | {"end": shares}
        routing |= {"tuned": list(tuned.values())} if (tuned := tuned_experts(job.model)) else {}
        replace_file(self.path / ROUTING_FILE, json.dumps(routing) + "\n")

    def _read_routing(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.path / ROUTING_FILE).read_bytes()))
        return {}

    def _append(self, name: str, line: Mapping[str, Any]) -> None:
        if is_first():
            with (self.path / name).open("a") as file:
                print(json.dumps(line), file=file)

    def _take_back(self, name: str, start: int) -> None:
        lines = [line for line in read_metrics(self.path, name) if start and line["step"] <= start]
        replace_file(self.path / name, "".join(json.dumps(line) + "\n" for line in lines))

    def _missing_from_final(self, job: PlannedJob) -> str | None:
        final = open_repository(str(self.final))
        needed = job.method.result_files(final)
        needed += sorted(job.meta_model.files.keys() & {"tokenizer.json", "tokenizer.model", "tokenizer_config.json"})
        return next((f"{file} is missing" for file in needed if not final.has(file)), None)

    def _has_wanted_dtype(self, job: PlannedJob, earlier: Manifest | None) -> bool:
        wanted: str | None = job.recipe.output.dtype
        if wanted == "auto":
            wanted = earlier.base.dtypes["embed_tokens.weight"] if earlier else None
        return wanted is None or job.method.is_written_in(open_repository(str(self.final)), wanted)

    def _stored_recipe(self) -> Recipe:
        return as_it_ran(Recipe.load(self.path / RECIPE_FILE))

    def _written(self, job: PlannedJob) -> Recipe:
        return changed(job.requested, {"output.dir": str(self.path)})

    def _history(self, last: float) -> History:
        lines = (line for line in read_metrics(self.path) if "eval_loss" in line and 0 < line["step"] <= last)
        return History({line["step"]: line["eval_loss"] for line in lines})

    def _last_step(self, start: int) -> int:
        return max([start, *(line["step"] for line in read_metrics(self.path))])

    def _remove_leftovers(self) -> None:
        for path in (*self.path.glob(f".*{PARTIAL}"), *self.checkpoints.glob(f".*{PARTIAL}")):
            remove(path)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OutputError(
                f"Cannot write to {self.path}: {error.strerror}. Put that right, then go on with --resume."
            ) from error


def _set_aside(path: Path, name: str) -> Path:
    return path.rename(unused(path.with_name(name)))


@contextmanager
def claimed(recipe: Recipe, resume: bool) -> Iterator[Path]:
    """Yields the run's folder, which the first rank locks. A kill drops the lock, and a refused run leaves nothing."""
    with ExitStack() as stack:
        path = on_rank_zero(lambda: stack.enter_context(_locked(recipe, resume)))
        _check_shared(path)
        yield path


@contextmanager
def _locked(recipe: Recipe, resume: bool) -> Iterator[Path]:
    path = Path(recipe.output.dir).expanduser() if recipe.output.dir else _new_name(recipe)
    check_writable(path)
    _check_unused(path, resume)
    made = list(takewhile(lambda folder: not folder.exists(), (path, *path.parents)))
    path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path / _LOCK, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise OutputError(
            f"{path} is in use by a run that is still going. Stop it, or choose another --output."
        ) from None
    try:
        _check_unused(path, resume)  # again, as a run may have come and gone before the lock was taken
        yield path
    finally:
        with suppress(OSError):
            (path / _LOCK).unlink()
        lock.release()
        with suppress(OSError):
            for folder in made:
                folder.rmdir()  # only if it is empty


def _new_name(recipe: Recipe) -> Path:
    return unused(Path("runs", f"{Path(recipe.model.name or '').name}-{datetime.now():%Y%m%d-%H%M%S}"))


def _check_unused(path: Path, resume: bool) -> None:
    names = {entry.name for entry in path.glob("*") if entry.suffix != PARTIAL} - {_LOCK}
    # A user's own recipe of that name is never written over.
    holds_run = RECIPE_FILE in names and (path / RECIPE_FILE).read_bytes().startswith(RECIPE_HEADING.encode())
    if holds_run or {RECIPE_FILE, METRICS_FILE} <= names:
        if not resume:
            raise OutputError(f"{path} is in use: it holds a run. Go on with --resume, or choose another --output.")
    elif names:
        raise OutputError(f"{path} is in use: it already holds files. Choose a new or empty folder with --output.")


def _check_shared(path: Path) -> None:
    if len(exchange(None)) == 1:
        return

    def leave_mark() -> Path:
        (mark := path / f".{uuid.uuid4().hex}{PARTIAL}").touch()
        return mark

    mark, deadline = on_rank_zero(leave_mark), time.monotonic() + _SHARING_SECONDS
    while not mark.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
        with suppress(OSError):
            os.listdir(path)  # noqa: PTH208  # makes a network file system look again
    blind = {host for host in exchange(None if mark.exists() else socket.gethostname()) if host}
    on_rank_zero(mark.unlink)
    if blind:
        raise OutputError(
            f"The nodes do not share {path}: {some(blind)} cannot see what the first rank writes there. "
            "Choose an --output on a file system that all of them mount, at the same path."
        )
