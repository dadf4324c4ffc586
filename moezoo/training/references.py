"""Keeps the starting model's log-probabilities of preference pairs, so that no step needs that model.  N pairs."""

import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moezoo.console import progress
from moezoo.data.batching import runs_within
from moezoo.data.examples import Examples
from moezoo.errors import DivergenceError, ResourceError
from moezoo.job.job import Job
from moezoo.ranks import is_first, on_first_rank
from moezoo.weights.atomic import staged

FILE = "references.npz"
_PASSES = 8  # micro-batches of each rank, between two reports of progress
_WRITING = 0.02  # the largest share of the time that goes to keeping the file up to date


class References:
    """A pair is known by a hash of its tokens, so the file stays right if a resumed run has other pairs."""

    def __init__(self, job: Job) -> None:
        self._job, self._keys_N, self._values_N2 = job, np.empty(0, np.int64), torch.empty(0, 2).double()
        self._next_write = 0.0
        # Before the run's first checkpoint, nothing else tells whether a resumed run has the same starting model.
        self._model = job.base.model_dump_json(exclude={"name", "revision"})
        self._model += job.recipe.model.model_dump_json(exclude={"name", "revision", "device"})

    def of(self, pairs: Examples) -> Tensor:
        return self._values_N2[self._keys_N.searchsorted(_keys(pairs))]

    def keep(
        self, sets: Sequence[Examples], compute: Callable[[Examples], Tensor], folder: Path, has_checkpoint: bool
    ) -> None:
        """Computes the values of these sets of pairs that the file lacks, and adds them to it along the way."""
        keys, path = [_keys(pairs) for pairs in sets], folder / FILE
        self._keys_N = np.unique(np.concatenate(keys))
        self._values_N2 = self._read(path, has_checkpoint)
        for pairs, keys_N in zip(sets, keys, strict=True):
            places_N, firsts_N = np.unique(self._keys_N.searchsorted(keys_N), return_index=True)
            if (missing_N := self._values_N2[places_N, 0].isnan().numpy()).any():
                self._compute(pairs[firsts_N[missing_N]], places_N[missing_N], len(places_N), compute, path)

    def _compute(
        self,
        pairs: Examples,
        places_N: NDArray[np.int64],
        total: int,
        compute: Callable[[Examples], Tensor],
        path: Path,
    ) -> None:
        done = 0
        with progress("starting model", pairs.tokens) as advance, ExitStack() as on_stop:
            if is_first():
                on_stop.callback(self._write, path, at_once=True)
            for some in runs_within(pairs, _PASSES * self._job.micro_batch_tokens * self._job.world.size):
                if not (values_N2 := compute(some)).isfinite().all():
                    raise DivergenceError(
                        "The starting model's log-probabilities are not finite. Its weights may be damaged."
                    )
                self._values_N2[places_N[done : (done := done + len(some))]] = values_N2
                on_first_rank(partial(self._write, path, at_once=False))
                advance(some.tokens, f"scored {total - len(pairs) + done:,}/{total:,} pairs with the starting model")

    def _read(self, path: Path, has_checkpoint: bool) -> Tensor:
        """Gives every rank what the first one finds, with NaN for the rest. A damaged file fails the zip's checksum."""
        values_N2, world = np.full((len(self._keys_N), 2), np.nan if is_first() else 0.0), self._job.world
        if is_first():
            with suppress(OSError, EOFError, ValueError, KeyError, BadZipFile), np.load(path) as stored:
                if has_checkpoint or stored["model"] == self._model:
                    _, wanted, found = np.intersect1d(self._keys_N, stored["keys"], return_indices=True)
                    values_N2[wanted] = stored["values"][found]
        return world.sum(torch.from_numpy(values_N2).to(world.device)).cpu()

    def _write(self, path: Path, at_once: bool) -> None:
        if (start := time.monotonic()) < self._next_write and not at_once:
            return
        try:
            with staged(path) as staging, staging.open("wb") as file:
                np.savez(file, keys=self._keys_N, values=self._values_N2.numpy(), model=self._model)
        except OSError as error:
            raise ResourceError(f"Cannot write {path}: {error.strerror}. Make room, and use --resume.") from error
        self._next_write = start + (time.monotonic() - start) / _WRITING


def _keys(pairs: Examples) -> NDArray[np.int64]:
    places = zip(pairs.starts_N.tolist(), pairs.lengths_N.tolist(), strict=True)
    stored = (pairs.store[start - 1 : start + 2 * length].data for start, length in places)
    return np.frombuffer(b"".join(hashlib.blake2b(each, digest_size=8).digest() for each in stored), np.int64)
