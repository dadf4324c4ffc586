"""Some of a checkpoint's tensors, wherever in its files they lie. A quantized weight counts as one tensor."""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moezoo.errors import ModelError
from moezoo.weights.capacity import check_disk
from moezoo.weights.quantization import Quantization, Shape, read_quantization
from moezoo.weights.repository import CONFIG, SINGLE_FILE, Repository
from moezoo.weights.source import WEIGHT_FILES
from moezoo.weights.tensor_files import STORED_DTYPES, describe, open_tensors

_MAPPED_BYTES = 2**28  # pages that were read count as the process's memory until their file is closed
_WHOLLY_DIGESTED = 2**16  # values in a tensor
_WIDENED_AT_ONCE = 2**22  # values


class Entry(NamedTuple):
    """One tensor in the header of a file."""

    key: str
    path: Path
    shape: Shape
    dtype: str


class Stored(NamedTuple):
    shape: Shape  # unquantized
    entries: tuple[Entry, ...]  # the values, or the codes and the scales
    quantization: Quantization | None = None

    @property
    def nbytes(self) -> int:
        return sum(math.prod(entry.shape) * STORED_DTYPES[entry.dtype].itemsize for entry in self.entries)

    def chunks(self, rows: slice) -> list[slice]:
        """Divides rows into parts that take little memory to widen."""
        step = max(1, _WIDENED_AT_ONCE // math.prod(self.shape[1:]) if self.quantization else self.shape[0])
        return [slice(start, min(start + step, rows.stop)) for start in range(rows.start, rows.stop, step)]


class Opened(NamedTuple):
    """Reads parts of a tensor's first dimension from its open files."""

    stored: Stored
    files: list[Any]

    def as_stored(self, rows: slice) -> Tensor:
        """Returns the values, or if they are quantized, the tensor in which their storage holds them."""
        slices = [file.get_slice(entry.key) for file, entry in zip(self.files, self.stored.entries, strict=True)]
        if self.stored.quantization:
            return self.stored.quantization.held(slices[0], slices[1], self.stored.shape, rows)
        return slices[0][rows]

    def values(self, rows: slice, device: torch.device) -> Tensor:
        """Returns the values. Quantized ones are widened to float32, on this device."""
        if self.stored.quantization:
            return self.stored.quantization.widen(self.as_stored(rows).to(device), self.stored.shape)
        return self.as_stored(rows)

    def whole(self) -> Tensor:
        """Returns all of a tensor that is not quantized."""
        return self.files[0].get_tensor(self.stored.entries[0].key)


class StoredTensors:
    """Knows a checkpoint's keys from its index, if it has one, and downloads files only when told to."""

    def __init__(self, repository: Repository) -> None:
        self.repository, self._name = repository, repository.name
        self._quantization = read_quantization(repository.json(CONFIG), repository.name)
        present = (pair for pair in WEIGHT_FILES.items() if any(map(repository.has, pair)))
        self._single, index = next(present, (SINGLE_FILE, ""))  # if it is absent, fetching it says why
        self._places = self._read_index(index) if index and not repository.has(self._single) else None
        self._entries: dict[str, Entry] = {}
        self.tensors: dict[str, Stored] = {}

    @cached_property
    def listed(self) -> set[str] | None:
        """The keys of all the tensors, if an index gives them."""
        return None if self._places is None else set(self._grouped(self._places))

    def fetch(self, is_wanted: Callable[[str], bool], size: int = 0) -> set[str]:
        """Fills `tensors` from files of about `size` bytes in all. Returns the keys that were not wanted."""
        files = {file for key, file in self._places.items() if is_wanted(key)} if self._places else {self._single}
        unwanted = set(self._places or ())
        for path in _download(self.repository, sorted(files), size):
            with open_tensors(path) as file:
                unwanted.update(file.keys())
                for key in filter(is_wanted, file.keys()):
                    self._add(Entry(key, path, *describe(file, key)))
        self.tensors = {key: self._joined(keys) for key, keys in self._grouped(self._entries).items()}
        return {key for key in unwanted if not is_wanted(key)}

    def in_order(self, keys: Iterable[str]) -> list[str]:
        return sorted(keys, key=lambda key: (self.tensors[key].entries[0].path, key))

    def opened(self, keys: Iterable[str]) -> Iterator[tuple[str, Opened]]:
        """Yields tensors in the order of their files, and reopens a file once much of it has been read."""
        runs: dict[tuple[Path, int], list[str]] = defaultdict(list)
        read: dict[Path, int] = defaultdict(int)
        for key in self.in_order(keys):
            path = self.tensors[key].entries[0].path
            runs[path, read[path] // _MAPPED_BYTES].append(key)
            read[path] += self.tensors[key].nbytes
        for run in runs.values():
            with ExitStack() as stack:
                paths = {entry.path for key in run for entry in self.tensors[key].entries}
                files = {path: stack.enter_context(open_tensors(path)) for path in paths}
                for key in run:
                    yield key, Opened(self.tensors[key], [files[entry.path] for entry in self.tensors[key].entries])

    def samples(self, keys: Iterable[str]) -> dict[str, str]:
        """Hashes each tensor. Three rows of a large one tell models apart, and take only seconds to read."""
        return {
            entry.key: hashlib.sha256(_sample(file, entry).view(torch.uint8).numpy().tobytes()).hexdigest()
            for _, opened in self.opened(keys)
            for file, entry in zip(opened.files, opened.stored.entries, strict=True)
        }

    def _read_index(self, index: str) -> dict[str, str]:
        places = self.repository.json(index).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
            raise ModelError(f"{index} of {self._name} has no valid weight_map. Download it again.")
        return places

    def _add(self, entry: Entry) -> None:
        if earlier := self._entries.get(entry.key):
            raise ModelError(f"{self._name}: {entry.key} is in both {earlier.path.name} and {entry.path.name}.")
        if entry.dtype not in STORED_DTYPES:
            raise unsupported(self._name, entry)
        self._entries[entry.key] = entry

    def _grouped(self, keys: Collection[str]) -> dict[str, tuple[str, ...]]:
        """Maps the key that each tensor would have unquantized to the keys of its entries."""
        pairs: dict[str, tuple[str, ...]] = {}
        if self._quantization:
            codes, scales = self._quantization.SUFFIXES
            stems = (key.removesuffix(scales) for key in keys if key.endswith(scales))
            pairs = {stem: (stem + codes, stem + scales) for stem in stems if stem + codes in keys}
        paired = {key for pair in pairs.values() for key in pair}
        return pairs | {key: (key,) for key in keys if key not in paired}

    def _joined(self, keys: tuple[str, ...]) -> Stored:
        entries = tuple(self._entries[key] for key in keys)
        if len(entries) == 1 or self._quantization is None:
            return Stored(entries[0].shape, entries)
        codes, scales = entries
        shape = self._quantization.shape(codes.shape, scales.shape)
        dtypes = zip(entries, self._quantization.DTYPES, strict=True)
        if shape is None or any(entry.dtype not in allowed for entry, allowed in dtypes):
            found = " and ".join(f"{entry.key} ({entry.dtype} {list(entry.shape)})" for entry in entries)
            raise ModelError(
                f"{self._name}: {found} do not fit the quantization_config. "
                "The weights and the config must come from the same model."
            )
        return Stored(shape, entries, self._quantization)


def unsupported(name: str, entry: Entry) -> ModelError:
    return ModelError(
        f"{name}: {entry.key} is stored as {entry.dtype}, which is read only as block FP8 or MXFP4, with its scales "
        "and a quantization_config. Download the model again, or use its unquantized weights."
    )


def digest(parts: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _sample(file: Any, entry: Entry) -> Tensor:
    if math.prod(entry.shape) <= _WHOLLY_DIGESTED:
        return file.get_tensor(entry.key).contiguous().flatten()
    stored, length = file.get_slice(entry.key), entry.shape[0]
    return torch.cat([stored[row : row + 1] for row in (0, length // 2, length - 1)])


def _download(repository: Repository, files: list[str], size: int) -> list[Path]:
    absent = list(filter(repository.must_download, files))
    if absent:
        needed = size * len(absent) // len(files)
        check_disk(needed, repository.folder, f"Downloading {repository.name}", "Point HF_HOME at a larger disk.")
    # A file that cannot be had is reported before any other is downloaded.
    return [repository.fetch(file) for file in sorted(files, key=absent.__contains__)]
