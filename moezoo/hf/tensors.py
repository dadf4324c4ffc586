"""Reads a checkpoint's tensors from its files, and rounds trained weights to the dtype in which they are stored.

Only what is asked for is read. A quantized weight is stored as codes and scales, and counts as one tensor.
O outputs, B blocks in a row, N values.
"""

import hashlib
import json
import math
import pickle
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moezoo.distributed.memory import check_disk
from moezoo.errors import ChangedFileError, ModelError
from moezoo.hf.hub import CONFIG, SINGLE_FILE, Repository
from moezoo.hf.source import WEIGHT_FILES, text_settings
from moezoo.nn.roles import Role
from moezoo.quant import FORMATS, block_fp8, mxfp4

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
WEIGHT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
STORED_DTYPES = WEIGHT_DTYPES | {"F8_E4M3": torch.float8_e4m3fn, "U8": torch.uint8, "BOOL": torch.bool}
STORED_DTYPES |= {"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}
_NAMES = {dtype: name for name, dtype in STORED_DTYPES.items()}
_CONFIG_KEY = "quantization_config"
STORED = "stored"  # the value of model.quantize that keeps these weights packed
_MAPPED_BYTES = 2**28  # pages that were read count as the process's memory until their file is closed
_WHOLLY_DIGESTED = 2**16  # values in a tensor
_WIDENED_AT_ONCE = 2**22  # values

Shape = tuple[int, ...]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class BlockFp8:
    rows: int  # of a block
    columns: int
    spared: tuple[str, ...]  # patterns for the modules that are not quantized

    SUFFIXES: ClassVar = ("", "_scale_inv")  # of the keys of the codes and the scales
    DTYPES: ClassVar = (("F8_E4M3",), ("F32", "BF16", "F16"))
    IS_EXACT_IN_16_BITS: ClassVar = False
    IS_TRANSPOSED: ClassVar = False  # whether the codes' rows are the columns of the unquantized tensor

    @property
    def storage(self) -> str:
        return block_fp8.name(self._width)

    @property
    def _width(self) -> int:
        return math.gcd(self.columns, block_fp8.WIDEST)

    def is_expected(self, key: str, role: Role) -> bool:
        """Tells whether the config has this tensor quantized. The files have the last word."""
        return role.is_quantizable and not any(fnmatchcase(f".{key}.", f"*.{each}.*") for each in self.spared)

    def shape(self, codes: Shape, scales: Shape) -> Shape | None:
        """Returns the shape of the unquantized tensor, or None if the scales do not fit the codes."""
        fits = len(codes) >= 2 and scales == (*codes[:-2], -(-codes[-2] // self.rows), -(-codes[-1] // self.columns))
        return codes if fits else None

    def held(self, codes: Any, scales: Any, shape: Shape, rows: slice) -> Tensor:
        """Reads some of a tensor's first dimension, in the form of its storage and the tensor's own orientation."""
        if len(shape) == 2:
            scales_OB = scales[:][torch.arange(rows.start, rows.stop) // self.rows]
        else:
            scales_OB = scales[rows][..., torch.arange(shape[-2]) // self.rows, :]
        scales_OB = scales_OB[..., torch.arange(0, shape[-1], self._width) // self.columns]
        return block_fp8.FORMATS[self.storage].join(codes[rows], scales_OB)

    def widen(self, held: Tensor, shape: Shape) -> Tensor:
        return FORMATS[self.storage].dequantize(held, shape[-1], torch.float32)


@dataclass(frozen=True)
class Mxfp4:
    SUFFIXES: ClassVar = ("_blocks", "_scales")
    DTYPES: ClassVar = (("U8",), ("U8",))
    IS_EXACT_IN_16_BITS: ClassVar = True
    IS_TRANSPOSED: ClassVar = True
    storage: ClassVar = "mxfp4"

    def is_expected(self, key: str, role: Role) -> bool:
        return role is Role.EXPERT

    def shape(self, codes: Shape, scales: Shape) -> Shape | None:
        fits = len(scales) == 3 and codes == (*scales, mxfp4.BLOCK // 2)
        return (scales[0], scales[2] * mxfp4.BLOCK, scales[1]) if fits else None

    def held(self, codes: Any, scales: Any, shape: Shape, rows: slice) -> Tensor:
        return mxfp4.join(codes[rows], scales[rows]).mT

    def widen(self, held: Tensor, shape: Shape) -> Tensor:
        return FORMATS[self.storage].dequantize(held.mT, shape[1], torch.float32).mT


Quantization = BlockFp8 | Mxfp4


def read_quantization(config: Mapping[str, Any], name: str) -> Quantization | None:
    """Returns how a model's config.json says that it is quantized, and refuses a way that cannot be read."""
    if not (given := config.get(_CONFIG_KEY) or text_settings(config).get(_CONFIG_KEY)):
        return None
    match given:
        case {"quant_method": "mxfp4"}:
            return Mxfp4()
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            spared = given.get("modules_to_not_convert") or given.get("ignored_layers")
            return BlockFp8(rows, columns, tuple(map(str, spared)) if isinstance(spared, list) else ())
        case {"quant_method": "fp8"}:
            method = f"fp8 with weight_block_size = {given.get('weight_block_size')}"
        case {"quant_method": method}:
            pass
        case _:
            method = "no quant_method"
    raise ModelError(
        f"{name} is quantized (its {_CONFIG_KEY} names {method}), and only block FP8 and MXFP4 are read. "
        "Use the model's bfloat16 weights. To save memory with those, set model.quantize."
    )


def unquantized(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config of the same model with its weights widened."""
    return {
        key: unquantized(each) if isinstance(each, dict) else each for key, each in config.items() if key != _CONFIG_KEY
    }


class Entry(NamedTuple):
    """Describes one tensor as the header of its file does."""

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
        """Divides rows into parts that take little memory to read and widen."""
        step = max(1, _WIDENED_AT_ONCE // math.prod(self.shape[1:]))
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
                    self._add(Entry(key, path, *_shape_and_dtype(file, key)))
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


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    try:
        if path.suffix == ".bin":
            yield _Pickled(path)
            return
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise _damaged(path, error) from error


def _shape_and_dtype(file: Any, key: str) -> tuple[tuple[int, ...], str]:
    """Returns a tensor's shape, and its dtype as safetensors names it."""
    stored = file.get_slice(key)
    if isinstance(stored, Tensor):
        return tuple(stored.shape), _NAMES.get(stored.dtype, str(stored.dtype))
    return tuple(stored.get_shape()), stored.get_dtype()


class _Pickled(dict[str, Tensor]):
    """Gives a PyTorch file the methods of an open safetensors file. Nothing but tensors is unpickled."""

    get_slice = get_tensor = dict.__getitem__

    def __init__(self, path: Path) -> None:
        try:
            # Files from before torch 1.6 are no zip archives, and cannot be mapped.
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError as error:
            if "zipfile format" in str(error):
                raise ModelError(
                    f"{path} is damaged, or in the format from before torch 1.6, which torch {torch.__version__} does "
                    "not read safely. Use the model's safetensors, or convert it with `moezoo export` on torch 2.13."
                ) from error
            raise ModelError(f"{path} holds more than tensors, or is damaged. Nothing in it was run.") from error
        except Exception as error:  # a cut pickle fails in many ways
            raise _damaged(path, error) from error
        if not isinstance(content, dict) or not all(isinstance(value, Tensor) for value in content.values()):
            raise ModelError(f"{path} does not map names to tensors. Save the model's state_dict alone.")
        super().__init__({key: tensor.detach() for key, tensor in content.items()})


class StreamedFile:
    """Reads rows of a file's tensors with plain reads, and checks each time that the file has not changed.

    A mapping's pages would count as the process's memory, and reading one of a file that has been cut kills the
    process. The `pread` backend of safetensors reads a whole tensor for any slice of it, and holds the GIL meanwhile.
    """

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._version = self._version_now()

    def get_slice(self, key: str) -> Any:
        return _Rows(partial(self._read, key))

    def _read(self, key: str, rows: slice) -> Tensor:
        try:
            is_same = self._version_now() == self._version
            if is_same:
                tensor = (
                    _Pickled(self._path)[key][rows].clone() if self._path.suffix == ".bin" else self._rows(key, rows)
                )
            if is_same and self._version_now() == self._version:
                return tensor
            fault = "has changed"
        except OSError as error:
            fault = f"cannot be read any more ({error.strerror})"
        raise ChangedFileError(f"{self._path} {fault}, and the model's weights stream from it.")

    def _rows(self, key: str, rows: slice) -> Tensor:
        start, header = self._header
        (length, *rest), dtype = header[key]["shape"], STORED_DTYPES[header[key]["dtype"]]
        (first, stop, _), size = rows.indices(length), math.prod(rest) * dtype.itemsize
        tensor = torch.empty((stop - first) * size, dtype=torch.uint8)
        with self._path.open("rb") as file:
            file.seek(start + header[key]["data_offsets"][0] + first * size)
            file.readinto(tensor.numpy().data)
        return tensor.view(dtype).view(stop - first, *rest)

    def _version_now(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns

    @cached_property
    def _header(self) -> tuple[int, dict[str, Any]]:
        """Where the tensors' bytes start, and their places from there on."""
        with self._path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            return 8 + length, json.loads(file.read(length))


class _Rows:
    def __init__(self, read: Callable[[slice], Tensor]) -> None:
        self._read = read

    def __getitem__(self, rows: slice) -> Tensor:
        return self._read(rows)


def _damaged(path: Path, error: Exception) -> ModelError:
    return ModelError(
        f"{path} is truncated, damaged or unreadable ({error}). Delete it, then download or copy it again."
    )


# Stochastic rounding of trained weights to the dtype in which they are stored.
# A short fine-tune moves most weights by less than half of bfloat16's spacing, so rounding to nearest would put them
# back where they began. Rounding up with a probability that grows with the remainder keeps each update on average.


_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of float32's mantissa
_CHUNK = 2**20  # values at a time, which bounds the temporary memory


def rounded(tensor: Tensor, dtype: torch.dtype, *key: object) -> Tensor:
    """Returns a copy in `dtype`. A value that `dtype` holds exactly is kept, and one key gives one result anywhere."""
    if tensor.dtype != torch.float32 or dtype not in _DROPPED_BITS:
        return tensor.to(dtype, copy=True).contiguous()
    stream, dropped = np.random.PCG64(zlib.crc32(repr(key).encode())), 2 ** _DROPPED_BITS[dtype] - 1
    result = tensor.new_empty(tensor.shape, dtype=dtype)
    for values_N, result_N in zip(tensor.flatten().split(_CHUNK), result.view(-1).split(_CHUNK), strict=True):
        draws_N = torch.from_numpy(stream.random_raw(len(values_N) // 4 + 1).view(np.int16)[: len(values_N)])
        bits_N = draws_N.to(tensor.device, torch.int32).bitwise_and_(dropped).add_(values_N.view(torch.int32))
        truncated_N = bits_N.bitwise_and_(~dropped).view(torch.float32)
        result_N.copy_(values_N.where(values_N.isnan(), truncated_N))  # the sum can carry out of a NaN's bits
    return result
