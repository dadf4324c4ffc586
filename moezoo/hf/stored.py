"""Finds a checkpoint's tensors in its files, and reads only what is asked for.

A quantized weight is stored in several parts, such as codes and scales, and counts as one tensor.
"""

import hashlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moezoo.distributed.memory import check_disk
from moezoo.errors import ModelError
from moezoo.hf.files import STORED_DTYPES, StreamedFile, open_tensors, shape_and_dtype
from moezoo.hf.hub import SINGLE_FILE, Repository
from moezoo.hf.quantization import read_quantization
from moezoo.hf.source import WEIGHT_FILES
from moezoo.quant.scheme import ROWS_TOGETHER, Scheme, Shape, UnsupportedError

_MAPPED_BYTES = 2**28  # pages that were read count as the process's memory until their file is closed
_WHOLLY_DIGESTED = 2**16  # values in a tensor
_WIDENED_AT_ONCE = 2**22  # values
_FOR_ENGINES = re.compile(r".*\.(input_(scale|global_scale|zero_point)|activation_scale|[qkv]_(scale|zero_point))")
_SAME_MODEL = "The weights and the config must come from the same model."


class Entry(NamedTuple):
    """Describes one tensor as the header of its file does."""

    key: str
    path: Path
    shape: Shape
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * STORED_DTYPES[self.dtype].itemsize


class Stored(NamedTuple):
    shape: Shape  # unquantized
    entries: tuple[Entry, ...]  # the values, or the scheme's parts
    scheme: Scheme | None = None

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries)

    def chunks(self, rows: slice) -> list[slice]:
        """Divides rows into parts that take little memory to read and widen."""
        step = max(1, _WIDENED_AT_ONCE // math.prod(self.shape[1:]))
        return [slice(start, min(start + step, rows.stop)) for start in range(rows.start, rows.stop, step)]


@dataclass(frozen=True)
class Opened:
    """Reads parts of a tensor's first dimension from its open files."""

    stored: Stored
    files: list[Any]
    _read_whole: dict[int, Tensor] = field(default_factory=dict)  # the parts that each of its chunks needs

    def packed(self, rows: slice) -> Tensor:
        """Returns some of a quantized tensor in its format, whose rows are outputs even if the tensor's are not."""
        packed, wanted = self._whole_runs(rows)
        return packed[wanted]

    def values(self, rows: slice, device: torch.device) -> Tensor:
        """Returns the values. Quantized ones are widened to float32, on this device."""
        if (scheme := self.stored.scheme) is None:
            return self._take(0, rows)
        (packed, wanted), inputs = self._whole_runs(rows), oriented(self.stored.shape, scheme)[-1]
        values = scheme.format.dequantize(packed.to(device), inputs, torch.float32)[wanted]
        return values.mT if scheme.IS_TRANSPOSED else values

    def whole(self) -> Tensor:
        """Returns all of a tensor that is not quantized."""
        return self._take(0).view(self.stored.shape)

    def _whole_runs(self, rows: slice) -> tuple[Tensor, slice]:
        """Packs the runs of rows that these are in, and says where among them they are."""
        shape, entries, scheme = self.stored
        assert scheme is not None
        run = ROWS_TOGETHER if len(shape) == 2 else 1
        start, stop = rows.start - rows.start % run, min(rows.stop + -rows.stop % run, shape[0])
        try:
            packed = scheme.read(self._take, oriented(shape, scheme), slice(start, stop))
        except UnsupportedError as error:
            raise ModelError(f"{entries[0].path}: {entries[0].key} comes with {error}. {_SAME_MODEL}") from None
        return packed, slice(rows.start - start, rows.stop - start)

    def _take(self, part: int, rows: slice | None = None) -> Tensor:
        file, key = self.files[part], self.stored.entries[part].key
        if rows is not None:
            return file.get_slice(key)[rows]
        if part not in self._read_whole:
            self._read_whole[part] = file.get_tensor(key)
        return self._read_whole[part]


def oriented(shape: Shape, scheme: Scheme) -> Shape:
    """Turns a tensor's shape into its scheme's, or back."""
    return (*shape[:-2], shape[-1], shape[-2]) if scheme.IS_TRANSPOSED else shape


class StoredTensors:
    """Knows a checkpoint's keys from its index, if it has one, and downloads files only when told to."""

    def __init__(self, repository: Repository) -> None:
        self.repository, self._name = repository, repository.name
        self.quantization = read_quantization(repository)
        present = (pair for pair in WEIGHT_FILES.items() if any(map(repository.has, pair)))
        self._single, index = next(present, (SINGLE_FILE, ""))  # if it is absent, fetching it says why
        self._places = self._read_index(index) if index and not repository.has(self._single) else None
        self._entries: dict[str, Entry] = {}
        self._streamed: dict[Path, StreamedFile] = {}
        self.tensors: dict[str, Stored] = {}

    @cached_property
    def listed(self) -> set[str] | None:
        """Returns the keys of all the tensors, if an index gives them."""
        return None if self._places is None else set(self._grouped(self._places))

    def fetch(self, is_wanted: Callable[[str], bool], size: int = 0) -> set[str]:
        """Fills `tensors` from files of about `size` bytes in all. Returns the keys that were not wanted."""
        files = {file for key, file in self._places.items() if is_wanted(key)} if self._places else {self._single}
        unwanted = set(self._places or ())
        for path in _download(self.repository, sorted(files), size):
            with open_tensors(path) as file:
                self._streamed[path] = StreamedFile(path)
                unwanted.update(file.keys())
                for key in filter(is_wanted, file.keys()):
                    self._add(Entry(key, path, *shape_and_dtype(file, key)))
        self.tensors = {key: self._joined(*each) for key, each in self._grouped(self._entries).items()}
        return {key for key in unwanted if not is_wanted(key)}

    def is_for_engines(self, key: str) -> bool:
        """Tells whether a tensor is a scale of activations, which only an export in the same format has a use for."""
        return self.quantization is not None and bool(_FOR_ENGINES.fullmatch(key))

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

    def streamed(self, key: str) -> Opened:
        """Opens a tensor that is read again and again during a run."""
        return Opened(self.tensors[key], [self._streamed[entry.path] for entry in self.tensors[key].entries])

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

    def _grouped(self, keys: Collection[str]) -> dict[str, tuple[tuple[str, ...], Sequence[Scheme]]]:
        """Maps the key that each tensor would have unquantized to its entries' keys, and to the schemes with those."""
        by_suffixes: dict[tuple[str, ...], list[Scheme]] = defaultdict(list)
        for scheme in self.quantization.schemes if self.quantization else ():
            by_suffixes[scheme.suffixes].append(scheme)
        grouped: dict[str, tuple[tuple[str, ...], Sequence[Scheme]]] = {}
        for (_, scales, *_), schemes in sorted(by_suffixes.items(), key=lambda each: len(each[0])):
            for stem in (key.removesuffix(scales) for key in keys if key.endswith(scales)):
                key = f"{stem}.weight" if scales.startswith(".") else stem
                parts = schemes[0].keys(key)
                if all(part in keys for part in parts) and (key in parts or key not in keys):
                    grouped[key] = parts, schemes
        taken = {key for parts, _ in grouped.values() for key in parts}
        return grouped | {key: ((key,), ()) for key in keys if key not in taken}

    def _joined(self, keys: tuple[str, ...], schemes: Sequence[Scheme]) -> Stored:
        entries = tuple(self._entries[key] for key in keys)
        if not schemes:
            return Stored(entries[0].shape, entries)
        for scheme in schemes:
            dimensions = len(entries[1].shape)  # of the scales, and so of the weight
            if len(entries[0].shape) >= dimensions >= 2 and (scheme.MAY_BE_STACKED or dimensions == 2):
                shape = scheme.shape(entries[0].shape)
                parts = zip(scheme.parts(shape).values(), entries, strict=True)
                if all(part.fits(entry.shape, STORED_DTYPES[entry.dtype]) for part, entry in parts):
                    return Stored(oriented(shape, scheme), entries, scheme)
        found = " and ".join(f"{entry.key} ({entry.dtype} {list(entry.shape)})" for entry in entries)
        raise ModelError(f"{self._name}: {found} do not fit the quantization_config. {_SAME_MODEL}")


def unsupported(name: str, entry: Entry) -> ModelError:
    return ModelError(
        f"{name}: {entry.key} is stored as {entry.dtype}, which is read only with its scales and a "
        "quantization_config. Download the model again, or use its unquantized weights."
    )


def digest(parts: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _sample(file: Any, entry: Entry) -> Tensor:
    if math.prod(entry.shape) <= _WHOLLY_DIGESTED:
        return file.get_tensor(entry.key).contiguous().flatten()
    stored, length = file.get_slice(entry.key), entry.shape[0]
    return torch.cat([stored[row : row + 1].view(torch.uint8) for row in (0, length // 2, length - 1)])


def _download(repository: Repository, files: list[str], size: int) -> list[Path]:
    absent = list(filter(repository.must_download, files))
    if absent:
        needed = size * len(absent) // len(files)
        check_disk(needed, repository.folder, f"Downloading {repository.name}", "Point HF_HOME at a larger disk.")
    # A file that cannot be had is reported before any other is downloaded.
    return [repository.fetch(file) for file in sorted(files, key=absent.__contains__)]
