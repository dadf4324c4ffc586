"""Writes and reads a checkpoint's tensors with `torch.distributed.checkpoint`, which can change their sharding."""

import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from moezoo.errors import ModelError

INDEX_FILE, VERSION_FILE = ".metadata", "torch-version"


def weight_key(parameter: str) -> str:
    return f"weights/{parameter}"


def write(tensors: Mapping[str, Tensor], folder: Path, group: dist.ProcessGroup | None, *, on_host: bool) -> None:
    """Saves on every rank. Tensors not `on_host` get a file each, as a file's tensors are copied there together."""
    writer = dcp.FileSystemWriter(folder, single_file_per_rank=on_host, per_thread_copy_ahead=0)
    with _plain_errors():
        dcp.save(dict(tensors), storage_writer=writer, process_group=group, no_dist=group is None)
    if group is None or group.rank() == 0:
        (folder / VERSION_FILE).write_text(torch.__version__)


def files_of(rank: int, folder: Path) -> list[Path]:
    return [*folder.glob(f"__{rank}_*.distcp"), *[folder / VERSION_FILE] * (rank == 0)]


class Reader(dcp.FileSystemReader):
    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        """Reads this rank's part of each tensor, in place. It needs no other rank."""
        with self._explained(), _plain_errors():
            self.read_metadata()  # here, as torch would log a fault in it and then raise another
            dcp.load(dict(tensors), storage_reader=self, no_dist=True)

    def has(self, parameter: str) -> bool:
        with self._explained():
            return weight_key(parameter) in self._index.state_dict_metadata

    def weight(self, parameter: str) -> Tensor:
        """Reads a whole parameter, in float32."""
        if not self.has(parameter):
            raise ModelError(f"Cannot read the tensors of {self.path}: {parameter} is not among them.")
        stored: Any = self._index.state_dict_metadata[weight_key(parameter)]
        self.fill({weight_key(parameter): (tensor := torch.empty(stored.size))})
        return tensor

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, AttributeError, RuntimeError, pickle.UnpicklingError) as error:
            raise ModelError(f"Cannot read the tensors of {self.path}: {error}{self._on_versions()}") from error

    def _on_versions(self) -> str:
        file = Path(self.path, VERSION_FILE)
        if not file.exists() or (writer := file.read_text(errors="replace")) == torch.__version__:
            return ""
        return f"\nThey were written with torch {writer}, and this is torch {torch.__version__}. Install that version."

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        return self._index

    @cached_property
    def _index(self) -> dcp.Metadata:
        with Path(self.path, INDEX_FILE).open("rb") as file:
            return _IndexUnpickler(file).load()


class _Properties(dcp.metadata.TensorProperties):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """Reads the fields that every torch has. Later ones add the strides, which loading does not need."""
        super().__setstate__(state[:5])


class _IndexUnpickler(pickle.Unpickler):
    """The index is a pickle, and a checkpoint may come from anyone, so only the index's own types are built."""

    _HELPERS = frozenset({("torch.serialization", "_get_layout"), ("torch", "Size")})
    _HOMES = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")
    _TYPES = frozenset(
        {"Metadata", "MetadataIndex", "StorageMeta", "_StorageInfo", "_MEM_FORMAT_ENCODING"}
        | {"TensorStorageMetadata", "ChunkStorageMetadata"}
    )

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib"):  # where it was written; each system and version of Python has its own class
            return PurePosixPath
        if module in self._HOMES and name == "TensorProperties":
            return _Properties
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or (module, name) in self._HELPERS or (module in self._HOMES and name in self._TYPES):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"its index refers to {module}.{name}, which was not loaded.")


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Raises the first rank's first cause, and not a report with every rank's traceback."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")  # as was asked for
    try:
        yield
    except dcp.CheckpointException as report:
        error = cause = report.failures[min(report.failures)][0]
        while not isinstance(cause, OSError) and cause.__context__:
            cause = cause.__context__
        raise (cause if isinstance(cause, OSError) else error) from None
