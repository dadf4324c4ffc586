"""Writes a run's checkpoints, in the background where memory allows, and deletes the old ones."""

import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from moezoo.checkpoints import tensors as storage
from moezoo.checkpoints.checkpoint import MODEL_FOLDER, Manifest, Seal, listed, manifest_bytes, seal
from moezoo.checkpoints.metrics import METRICS_FILE
from moezoo.console import say, size
from moezoo.errors import OutputError
from moezoo.parallel.pinning import HostCopies
from moezoo.parallel.world import TIMEOUT, World
from moezoo.ranks import barrier, on_first_rank
from moezoo.weights.atomic import hidden, publish, remove, sync
from moezoo.weights.capacity import free_disk, free_memory
from moezoo.weights.folder import write_files
from moezoo.weights.shards import local
from moezoo.weights.source import CHECKPOINT_MANIFEST

SECONDS = 300  # between two saves by the clock
_MOST_WAITING = 0.1  # of the time between them, for which training may wait for one


class Saver:
    """Saves checkpoints, with the same calls on every rank. Leaving it as a context waits for the last save."""

    def __init__(self, folder: Path, keep: int, world: World, model_files: Mapping[str, bytes]) -> None:
        self._folder = folder.absolute()  # a user's function may be in another directory while a save is written
        self._keep, self._world, self._model_files = keep, world, model_files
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
        if in_background and (self._copies.is_allocated or held < free_memory(torch.device("cpu")) / 2):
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
        return not is_writing and time.monotonic() - self._written >= max(SECONDS, self._waited / _MOST_WAITING)

    def restart_clock(self) -> None:
        self._written = time.monotonic()

    def prune(self, *, spare: int) -> None:
        """Deletes the old checkpoints, except that of step `spare`."""
        self.wait()
        self._spare = spare
        on_first_rank(self._prune)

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
            storage.write(tensors, staging, self._group, on_host=on_host)
            seals = self._gather({file.name: seal(file) for file in storage.files_of(self._world.rank, staging)})
            if self._world.rank == 0:
                self._complete(staging, manifest, seals)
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

    def _gather(self, seals: dict[str, Seal]) -> dict[str, Seal]:
        each = [seals] * self._world.size
        if self._group:
            dist.all_gather_object(each, seals, self._group)
        return {name: sealed for some in each for name, sealed in some.items()}

    def _complete(self, staging: Path, manifest: Manifest, seals: dict[str, Seal]) -> None:
        (staging / MODEL_FOLDER).mkdir()
        write_files(staging / MODEL_FOLDER, self._model_files)
        names = [storage.INDEX_FILE, *(f"{MODEL_FOLDER}/{name}" for name in self._model_files)]
        seals |= {name: seal(staging / name) for name in names}
        write_files(staging, {CHECKPOINT_MANIFEST: manifest_bytes(manifest.model_copy(update={"files": seals}))})

    def _prune(self) -> None:
        for old in (path for step, path in list(listed(self._folder).items())[: -self._keep] if step != self._spare):
            # Renamed first, so that a kill in the middle leaves no half of a checkpoint under a checkpoint's name.
            remove(old.rename(hidden(old)))
