"""Opens one file of tensors: mapped, unpickled, or for plain reads of some rows."""

import json
import math
import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moezoo.errors import ChangedFileError, ModelError

WEIGHT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
STORED_DTYPES = WEIGHT_DTYPES | {"F8_E4M3": torch.float8_e4m3fn, "U8": torch.uint8, "BOOL": torch.bool}
STORED_DTYPES |= {"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}
STORED_DTYPES |= {"F8_E8M0": torch.float8_e8m0fnu}
_NAMES = {dtype: name for name, dtype in STORED_DTYPES.items()}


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


def shape_and_dtype(file: Any, key: str) -> tuple[tuple[int, ...], str]:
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
        self._version, self._inode = self._version_now(), path.stat().st_ino

    def get_slice(self, key: str) -> Any:
        return _Rows(partial(self._read, key))

    def get_tensor(self, key: str) -> Tensor:
        return self._read(key, slice(None))

    def check_mapping(self) -> None:
        """Refuses a file that was written over. A mapping of one that was deleted or replaced is still good."""
        with suppress(FileNotFoundError):
            if self._path.stat().st_ino == self._inode and self._version_now() != self._version:
                raise ChangedFileError(f"{self._path} has changed, and the model looks rows up in it.")

    def read_into(self, key: str, rows: slice, target: Tensor) -> None:
        """Spares a copy where the target has the stored dtype."""
        if (tensor := self._read(key, rows, target)) is not target:
            target.copy_(tensor)

    def _read(self, key: str, rows: slice, target: Tensor | None = None) -> Tensor:
        try:
            is_same = self._version_now() == self._version
            if is_same:
                tensor = self._unpickled(key, rows) if self._path.suffix == ".bin" else self._rows(key, rows, target)
            if is_same and self._version_now() == self._version:
                return tensor
            fault = "has changed"
        except OSError as error:
            fault = f"cannot be read any more ({error.strerror})"
        raise ChangedFileError(f"{self._path} {fault}, and the model's weights stream from it.")

    def _unpickled(self, key: str, rows: slice) -> Tensor:
        return torch.atleast_1d(_Pickled(self._path)[key])[rows].clone()

    def _rows(self, key: str, rows: slice, target: Tensor | None) -> Tensor:
        start, header = self._header
        (length, *rest), dtype = header[key]["shape"] or [1], STORED_DTYPES[header[key]["dtype"]]
        (first, stop, _), size = rows.indices(length), math.prod(rest) * dtype.itemsize
        if target is None or target.dtype != dtype or not target.is_contiguous():
            target = torch.empty(stop - first, *rest, dtype=dtype)
        with self._path.open("rb") as file:
            file.seek(start + header[key]["data_offsets"][0] + first * size)
            file.readinto(target.view(-1).view(torch.uint8).numpy().data)
        return target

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
