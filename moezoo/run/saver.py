"""Saves a run: when a checkpoint is due, and whenever an error or a signal ends it."""

import os
import shlex
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn, Protocol, Self

import torch
import torch.distributed as dist
from torch import Tensor

from moezoo.atomic import hidden, publish, remove, sync
from moezoo.checkpoint import (
    INDEX_FILE,
    MODEL_FOLDER,
    Checksum,
    Manifest,
    checksum,
    files_of,
    listed,
    manifest_bytes,
    write_tensors,
)
from moezoo.console import print_error, say, size, warn
from moezoo.distributed.memory import HostCopies, check_disk, free_disk, spare_memory
from moezoo.distributed.sync import barrier, exchange, local, on_any_rank, on_rank_zero
from moezoo.distributed.world import TIMEOUT, World
from moezoo.errors import ChangedFileError, DivergenceError, OutputError, RewardError, counted
from moezoo.hf.folder import write_files
from moezoo.hf.source import CHECKPOINT_MANIFEST
from moezoo.hf.write import model_files
from moezoo.inference.evaluate import StoppedError
from moezoo.run.folder import RunFolder
from moezoo.run.job import Job, PlannedJob
from moezoo.run.metrics import METRICS_FILE
from moezoo.signals import STOPS, Signalled, UsersCall, handled_by

SECONDS = 300  # between two saves by the clock
_MAX_WAITING = 0.1  # of the time between them, for which training may wait for one
TICK = 1.0  # seconds between two looks at a user's function
_SLOW, _STUCK = 2, 6  # ticks after a signal, at which the function is interrupted again, and at which it is given up


class Trainer(Protocol):
    updated: int  # the last step whose update has begun

    def state(self) -> dict[str, Tensor]: ...


class Checkpointer:
    """Decides which steps are saved. The loop sets `done` after each step, and all ranks make the same calls."""

    def __init__(self, job: Job, folder: RunFolder, trainer: Trainer, done: int) -> None:
        self._job, self._folder, self._trainer = job, folder, trainer
        self._saver = Saver(folder.checkpoints, job.recipe.output.keep, job.world, model_files(job.model.metadata))
        self._interrupts = Interrupts(self._rescue)
        self.is_signalled = self._interrupts.received  # on this rank
        self.done = self._saved = done

    def is_time(self) -> bool:
        return self._job.recipe.output.save_every == "auto" and self._saver.is_due()

    def save_if_due(self, *, by_clock: bool) -> None:
        """Saves if the recipe or any rank's clock asks for it. It also raises the error of an earlier save."""
        self._saver.check()
        if by_clock and not self._has_room():
            self._saver.restart_clock()
        elif by_clock or self._job.is_due(self._job.recipe.output.save_every, self.done):
            self._save()

    def save_if_best(self) -> None:
        if self.done == self._folder.history.choice and self._saved < self.done:
            self._save()
        elif self.done == self._folder.history.choice:
            self._saver.prune(spare=self.done)

    @contextmanager
    def on_any_ending(self) -> Iterator[None]:
        """Saves the last whole step however the loop ends, and then lets the error or the signal take its course."""
        with self._interrupts, self._saver:
            try:
                with suppress(StoppedError, Signalled):
                    yield
            except BaseException as error:
                if isinstance(error, Exception) or not self.is_signalled():  # a second Ctrl-C means now
                    self._save_after(error)
                raise
            self._save_last_step()
            self._job.caller.raise_error(self.done)
            if any(exchange(self.is_signalled())):
                self._folder.report(self._job, f"interrupted after step {self.done:,} of {len(self._job.steps):,}")
                self._say_how_to_go_on()
                self._interrupts.deliver()

    def _save(self, *, in_background: bool = True) -> None:
        manifest, state = self._job.manifest(self.done), self._trainer.state()
        if not all(exchange(_are_finite(state.values()))):  # or it would take the place of a good one
            raise DivergenceError(f"After step {self.done:,} the trained weights are not finite. Lower optimizer.lr.")
        self._saver.save(manifest, state, spare=self._folder.history.choice, in_background=in_background)
        self._saved = self.done

    def _save_last_step(self) -> None:
        self._saver.wait()
        is_result_next = self.done == len(self._job.steps) or self._folder.ends_early(self._job)
        if self._saved < self.done and (any(exchange(self.is_signalled())) or not is_result_next or self._has_room()):
            self._save(in_background=False)

    def _save_after(self, error: BaseException) -> None:
        """Saves the last whole step. Several ranks can do so only if the error is one that they all raise together."""
        is_common = isinstance(error, RewardError | DivergenceError)
        is_common |= isinstance(error, ChangedFileError) and self._job.sharding.is_whole
        if (is_common or self._job.world.size == 1) and self._trainer.updated <= self.done:
            with suppress(Exception):  # the first error says more than one that follows from it
                self._save_last_step()
                if self._saved and isinstance(error, RewardError | ChangedFileError):
                    error.args = (f"{error} Step {self._saved:,} is saved. Put that right, then go on with --resume.",)
                elif self._saved:
                    say(f"saved     step {self._saved:,}, in {self._folder.checkpoints}")
                barrier()  # so that no rank leaves the saver's group while another is in its last collective

    def _rescue(self) -> None:
        """Saves while a rank is stuck in a user's function. No rank can then begin an update."""
        try:
            self._saver.wait()
            if self._saved < self.done:
                manifest, state = self._job.manifest(self.done), self._trainer.state()
                self._saver.save_now(manifest, state, spare=self._folder.history.choice)
                self._saved = self.done
            self._say_how_to_go_on()
        except OutputError as error:
            print_error(error)

    def _has_room(self) -> bool:
        """Checks that the disk holds both a checkpoint that no setting asks for and the result, which matters more."""
        needed = self._job.checkpoint_bytes + self._job.result_bytes
        if not (has_room := on_rank_zero(lambda: free_disk(self._folder.path) > needed * 1.05)):
            which = "The last step" if self.done == len(self._job.steps) else f"Step {self.done:,}"
            warn(f"{which} gets no checkpoint, as the disk lacks {size(needed)} for both it and the result.")
        return has_room

    def _say_how_to_go_on(self) -> None:
        options = shlex.join(["--output", str(self._folder.path), "--resume"])
        say(f"stopped   after step {self.done:,}. To go on, run it again with {options}")


def _are_finite(tensors: Iterable[Tensor]) -> bool:
    """Checks this rank's part of each tensor by its extremes, which needs no copy of it."""
    return all(bool(torch.stack(part.aminmax()).isfinite().all()) for part in map(local, tensors) if part.numel())


def check_room(job: PlannedJob, folder: RunFolder, start: int) -> None:
    """Refuses a disk too small for the result, the kept checkpoints and one more that is being written."""

    def check() -> None:
        settings, present = job.recipe.output, sum(step <= start for step in listed(folder.checkpoints))
        coming = range(start + 1, len(job.steps) + 1)
        due = sum(job.is_due(settings.save_every, n) or (settings.best and job.evaluates(n)) for n in coming)
        if settings.save_every == "auto":
            due += min(len(coming), int(len(coming) * job.plan.time.total / SECONDS))
        more = min(due, max(1, settings.keep + settings.best + 1 - present))
        what, fix = "The result", "Choose another --output."
        if more:
            what = f"The result, with {counted(more, 'checkpoint')} of {size(job.checkpoint_bytes)},"
            fix = "Choose another --output, lower output.keep, or raise output.save_every."
        check_disk(job.result_bytes + more * job.checkpoint_bytes, folder.path, what, fix)
        if free_disk(folder.path) < job.checkpoint_bytes:
            warn(f"{folder.path} has no room for a checkpoint ({size(job.checkpoint_bytes)}), so a stop loses all.")

    on_rank_zero(check)


class Saver:
    """Writes checkpoints, in the background where memory allows. Every rank makes the same calls.

    Leaving it as a context waits for the last save.
    """

    def __init__(self, folder: Path, keep: int, world: World, files: Mapping[str, bytes]) -> None:
        self._folder = folder.absolute()  # a user's function may be in another directory while a save is written
        self._keep, self._world, self._model_files = keep, world, files
        self._written, self._waited = time.monotonic(), 0.0  # when the last save ended, and how long training waited
        # A group of its own, as its collectives run beside those of training.
        self._group = dist.new_group(backend="gloo", timeout=TIMEOUT) if world.size > 1 else None
        self._copies = HostCopies()
        self._writer: threading.Thread | None = None
        self._spare: int | None = None
        self._error: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or issubclass(kind, Exception):  # what was saved before an error is still good
            if self._writer:
                self._writer.join()
            self._copies.release()
            if kind is None and not self._error:
                barrier()  # another rank may still be in the group's last collective
            if self._group:
                dist.destroy_process_group(self._group)
        if kind is None:
            self.check()

    def save(
        self, manifest: Manifest, tensors: Mapping[str, Tensor], *, spare: int | None, in_background: bool = True
    ) -> None:
        """Writes a checkpoint and deletes the old ones, except that of step `spare`."""
        self.wait()
        self._spare = spare
        barrier()
        started = time.monotonic()
        held = sum(local(tensor).nbytes for tensor in tensors.values()) * self._world.local_size
        if in_background and (self._copies.is_allocated or held < spare_memory() / 2):
            copies = self._copies.of(tensors)
            self._writer = threading.Thread(target=self._write, args=(manifest, copies), daemon=True)
            self._writer.start()
        else:
            self.save_now(manifest, tensors, spare=spare)
        self._waited = time.monotonic() - started

    def save_now(self, manifest: Manifest, tensors: Mapping[str, Tensor], *, spare: int | None) -> None:
        """Returns when the checkpoint is written. It needs nothing of the other ranks' main threads."""
        self.wait()
        self._spare = spare
        say(f"saving    step {manifest.step:,}")
        self._write(manifest, {key: tensor.detach() for key, tensor in tensors.items()})
        self.check()

    def is_due(self) -> bool:
        """Returns whether this rank's clock asks for a save. The ranks' clocks differ, so they must then agree."""
        is_writing = self._writer is not None and self._writer.is_alive()
        return not is_writing and time.monotonic() - self._written >= max(SECONDS, self._waited / _MAX_WAITING)

    def restart_clock(self) -> None:
        self._written = time.monotonic()

    def prune(self, *, spare: int) -> None:
        """Deletes the old checkpoints, except that of step `spare`."""
        self.wait()
        self._spare = spare
        on_rank_zero(self._prune)

    def check(self) -> None:
        """Raises the error of a save that has failed."""
        if self._error:
            raise self._error

    def wait(self) -> None:
        if self._writer:
            self._writer.join()
        self.check()

    def _write(self, manifest: Manifest, tensors: Mapping[str, Tensor]) -> None:
        path = self._folder / f"step-{manifest.step}"
        staging = hidden(path)
        try:
            on_host = all(local(tensor).is_cpu for tensor in tensors.values())
            write_tensors(tensors, staging, self._group, on_host=on_host)
            checksums = self._gather({file.name: checksum(file) for file in files_of(self._world.rank, staging)})
            if self._world.rank == 0:
                self._complete(staging, manifest, checksums)
                sync(self._folder.parent / METRICS_FILE)
                publish(staging, path)
                self._prune()
        except Exception as error:  # torch reports a full disk in several ways
            room = free_disk(self._folder)
            remove(staging)
            self._error = OutputError(
                f"Cannot write the checkpoint {path}: {getattr(error, 'strerror', None) or error}. Its disk had "
                f"{size(room)} free. Any earlier checkpoint is whole: make room, then go on with --resume."
            )
            self._error.__cause__ = error
        self.restart_clock()

    def _gather(self, checksums: dict[str, Checksum]) -> dict[str, Checksum]:
        each = [checksums] * self._world.size
        if self._group:
            dist.all_gather_object(each, checksums, self._group)
        return {name: expected for some in each for name, expected in some.items()}

    def _complete(self, staging: Path, manifest: Manifest, checksums: dict[str, Checksum]) -> None:
        (staging / MODEL_FOLDER).mkdir()
        write_files(staging / MODEL_FOLDER, self._model_files)
        names = [INDEX_FILE, *(f"{MODEL_FOLDER}/{name}" for name in self._model_files)]
        checksums |= {name: checksum(staging / name) for name in names}
        write_files(staging, {CHECKPOINT_MANIFEST: manifest_bytes(manifest.model_copy(update={"files": checksums}))})

    def _prune(self) -> None:
        for old in (path for step, path in list(listed(self._folder).items())[: -self._keep] if step != self._spare):
            # Renamed first, so that a kill in the middle leaves no half of a checkpoint under a checkpoint's name.
            remove(old.rename(hidden(old)))


class Interrupts:
    """Holds back Ctrl-C, SIGTERM and SIGHUP while a run takes steps, so that it can save first.

    A user's function may never return, so there a signal raises `Signalled` instead. If the function catches that, or
    is blocked where Python runs no handler, a thread saves the run and ends the process.
    """

    def __init__(self, rescue: Callable[[], None]) -> None:
        """`rescue` saves the run from another thread, and is called on every rank or on none."""
        self._rescue, self._stack, self._over = rescue, ExitStack(), threading.Event()
        self._received: list[int] = []

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._stack.enter_context(handled_by(self._hold))
            # Python writes a signal's number there at once, even while the main thread can run no handler.
            reader, writer = map(self._stack.enter_context, socket.socketpair())
            reader.setblocking(False)
            writer.setblocking(False)
            self._stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False))
            (watcher := threading.Thread(target=self._watch, args=[reader], daemon=True)).start()
            self._stack.callback(watcher.join)
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._stack.close()
        UsersCall.is_unwanted = False

    def received(self) -> bool:
        return bool(self._received)

    def deliver(self) -> NoReturn:
        """Does what the signal would have done. A rank that got none ends as if by SIGTERM."""
        self.__exit__()
        number = self._received[0] if self._received else signal.SIGTERM
        if self._received:
            signal.raise_signal(number)
        raise SystemExit(128 + number)

    def _hold(self, number: int, frame: object) -> None:
        # A second Ctrl-C means now. SIGTERM often comes twice, from the scheduler and from torchrun.
        is_urgent = number == signal.SIGINT and number in self._received
        self._received.append(number)
        UsersCall.is_unwanted = True
        if is_urgent:
            self.deliver()
        if UsersCall.since is not None:
            raise Signalled

    def _watch(self, wakeups: socket.socket) -> None:
        numbers: list[int] = []
        quiet = time.monotonic()  # when no rank was last known to have had a signal
        with suppress(dist.DistError):  # the store has gone with its host
            while not self._over.wait(TICK):
                with suppress(BlockingIOError):
                    numbers += [number for number in wakeups.recv(2**16) if number in STOPS]
                if not on_any_rank("signalled", bool(numbers)):
                    quiet = time.monotonic()
                    continue
                with UsersCall.gate:
                    ticks = (time.monotonic() - max(quiet, UsersCall.since or time.monotonic())) / TICK
                    if on_any_rank("stuck", ticks >= _STUCK):
                        self._end(numbers[0] if numbers else signal.SIGTERM)
                if ticks >= _SLOW and sys.platform != "win32" and signal.getsignal(signal.SIGTERM) == self._hold:
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _end(self, number: int) -> NoReturn:
        try:
            self._rescue()
        finally:
            os._exit(128 + number)
