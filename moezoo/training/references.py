"""Keeps the starting model's log-probabilities of preference pairs, so that no step needs that model.  N pairs."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moezoo.data.examples import Examples
from moezoo.errors import DivergenceError, ResourceError
from moezoo.parallel.world import World
from moezoo.ranks import is_first, on_first_rank
from moezoo.weights.atomic import staged

FILE = "references.npz"


class References:
    """A pair is known by a hash of its tokens, so the file stays right if a resumed run has other pairs."""

    def __init__(self, world: World) -> None:
        self._world, self._keys_N, self._values_N2 = world, np.empty(0, np.int64), torch.empty(0, 2).double()

    def of(self, pairs: Examples) -> Tensor:
        return self._values_N2[self._keys_N.searchsorted(_keys(pairs))]

    def keep(
        self, sets: Sequence[Examples], compute: Callable[[Examples], Tensor], folder: Path, resumes: bool
    ) -> None:
        """Gets the values of these sets of pairs. A run that resumes computes only those that its file lacks."""
        keys = [_keys(pairs) for pairs in sets]
        self._keys_N = np.unique(np.concatenate(keys))
        values_N2 = self._read(folder / FILE) if resumes else torch.full((len(self._keys_N), 2), torch.nan).double()
        self._values_N2, is_new = values_N2, bool(values_N2.isnan().any())
        for pairs, keys_N in zip(sets, keys, strict=True):
            places_N, firsts_N = np.unique(self._keys_N.searchsorted(keys_N), return_index=True)
            if (missing_N := values_N2[places_N, 0].isnan().numpy()).any():
                values_N2[places_N[missing_N]] = compute(pairs[firsts_N[missing_N]])
        if not values_N2.isfinite().all():
            raise DivergenceError("The starting model's log-probabilities are not finite. Its weights may be damaged.")
        if is_new:
            on_first_rank(lambda: self._write(folder / FILE))

    def _read(self, path: Path) -> Tensor:
        """Gives every rank what the first one finds, with NaN for the rest. A damaged file fails the zip's checksum."""
        values_N2 = np.full((len(self._keys_N), 2), np.nan if is_first() else 0.0)
        if is_first():
            with suppress(OSError, EOFError, ValueError, KeyError, BadZipFile), np.load(path) as stored:
                _, wanted, found = np.intersect1d(self._keys_N, stored["keys"], return_indices=True)
                values_N2[wanted] = stored["values"][found]
        return self._world.sum(torch.from_numpy(values_N2).to(self._world.device)).cpu()

    def _write(self, path: Path) -> None:
        try:
            with staged(path) as staging, staging.open("wb") as file:
                np.savez(file, keys=self._keys_N, values=self._values_N2.numpy())
        except OSError as error:
            raise ResourceError(f"Cannot write {path}: {error.strerror}. Make room, and use --resume.") from error


def _keys(pairs: Examples) -> NDArray[np.int64]:
    places = zip(pairs.starts_N.tolist(), pairs.lengths_N.tolist(), strict=True)
    stored = (pairs.store[start - 1 : start + 2 * length].data for start, length in places)
    return np.frombuffer(b"".join(hashlib.blake2b(each, digest_size=8).digest() for each in stored), np.int64)
