"""One checkpoint's folder: its tensors, and the manifest that says what it holds and proves it whole.

The tensors go through `torch.distributed.checkpoint`, which can read them back with another sharding.
"""

import json
import pickle
import re
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Self

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pydantic import BaseModel, ValidationError
from torch import Tensor

from moezoo.console import progress, warn
from moezoo.distributed.sync import exchange, on_rank_zero
from moezoo.errors import ModelError
from moezoo.hf.source import CHECKPOINT_MANIFEST
from moezoo.recipe import BATCH_KEYS, Recipe, changed

FORMAT = 2  # in format 1, "nf4" stood for "nf4-all"
MODEL_FOLDER = "model"  # the config and the tokenizer, as the result will carry them
INDEX_FILE, VERSION_FILE = ".metadata", "torch-version"

Checksum = tuple[int, int]  # a file's size and CRC-32


class Base(BaseModel):
    name: str
    revision: str | None
    digest: str
    weights_digest: str | None = None  # for an adapter to carry
    dtypes: dict[str, str]  # as stored, by parameter
    carried: str | None = None  # the digest of any tensors that are not the text model's; "" if the revision pins them
    adapter: str | None = None  # the digest of the adapter that the run began from; "" if none, and None if not known


class RewardFile(BaseModel):
    path: str  # resolved
    digest: str


class Manifest(BaseModel):
    format: int = FORMAT
    step: int
    steps: int  # of the whole schedule
    recipe: Recipe  # with each `auto` that bears on the result resolved
    chosen: dict[str, Any]
    started: datetime  # the date that chat templates see
    data_digest: str
    eval_digest: str | None = None
    split_digest: str | None = None  # of which examples train and which are held out; the first release had none
    base: Base
    teacher: Base | None = None
    patches: dict[str, list[int]] = {}  # the rows that train, of parameters that are otherwise frozen
    rewards: list[RewardFile | None] | None = None  # for each reward, tool and environment; None if built in
    files: dict[str, Checksum] = {}

    @property
    def requested(self) -> Recipe:
        """The recipe, with a batch that was chosen from the data left open again."""
        is_chosen = self.chosen.keys() & BATCH_KEYS
        return changed(self.recipe, dict(zip(BATCH_KEYS, ("auto", None), strict=True)) if is_chosen else {})


class DamagedError(ModelError):
    """A checkpoint is not as it was written."""


def checksum(file: Path, advance: Callable[[int], object] = int) -> Checksum:
    crc = 0
    with file.open("rb") as opened:
        while block := opened.read(2**22):
            crc = zlib.crc32(block, crc)
            advance(len(block))
        return opened.tell(), crc


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest

    @property
    def run(self) -> Path:
        return self.path.resolve().parent.parent

    @classmethod
    def open(cls, path: Path) -> Self:
        """Checks every byte. With several ranks, every rank calls this and checks a share of the files."""
        manifest = on_rank_zero(lambda: _read_manifest(path))
        if isinstance(manifest, str):
            raise DamagedError(f"The checkpoint {path} is damaged: {manifest}.")
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        files = sorted(manifest.files.items())[rank::size]
        with progress(f"checking {path.name}", sum(length for _, (length, _) in files)) as advance:
            mine = [_fault(path, name, expected, advance) for name, expected in files]
        if fault := next((fault for faults in exchange(mine) for fault in faults if fault), None):
            raise DamagedError(f"The checkpoint {path} is damaged: {fault}.")
        return cls(path, manifest)


def listed(folder: Path) -> dict[int, Path]:
    """Returns the folders in a run's checkpoints/ by step, oldest first."""
    found = (path for path in folder.glob("step-*") if re.fullmatch(r"step-[1-9][0-9]*", path.name))
    return dict(sorted((int(path.name.removeprefix("step-")), path) for path in found))


def newest_whole(folder: Path) -> Checkpoint | None:
    for path in reversed(on_rank_zero(lambda: listed(folder)).values()):
        try:
            return Checkpoint.open(path)
        except DamagedError as error:
            warn(f"{error} It is passed over.")
    return None


def _read_manifest(path: Path) -> Manifest | str:
    """Returns a checkpoint's manifest, or a phrase that says how it is damaged."""
    try:
        content = json.loads((path / CHECKPOINT_MANIFEST).read_bytes())
        is_later = content["format"] > FORMAT
        if not is_later and content.pop("checksum") != _checksum(content):
            return f"{CHECKPOINT_MANIFEST} has changed since it was written"
    except FileNotFoundError:
        return f"{CHECKPOINT_MANIFEST} is missing"
    except (ValueError, KeyError, TypeError, RecursionError):
        return f"{CHECKPOINT_MANIFEST} is not valid"
    unknown = f"format {content['format']}, and this moezoo reads up to {FORMAT}"
    if not is_later:
        try:
            return _upgraded(Manifest.model_validate(content))
        except ValidationError as error:  # it is whole, so it must not be given up as damaged
            unknown = f"a value of {'.'.join(map(str, error.errors()[0]['loc']))} that this moezoo does not know"
    raise ModelError(f"The checkpoint {path} has {unknown}. Upgrade moezoo.")


def _upgraded(manifest: Manifest) -> Manifest:
    recipe = as_it_ran(manifest.recipe)
    if manifest.format == 1 and recipe.model.quantize == "nf4":
        recipe = changed(recipe, {"model.quantize": "nf4-all"})
    return manifest.model_copy(update={"recipe": recipe})


def as_it_ran(stored: Recipe) -> Recipe:
    """Completes a run's stored recipe. The first release had no `data.on_long`, and cut long examples."""
    return stored if "on_long" in stored.data.model_fields_set else changed(stored, {"data.on_long": "cut"})


def manifest_bytes(manifest: Manifest) -> bytes:
    content = manifest.model_dump(mode="json")
    return json.dumps(content | {"checksum": _checksum(content)}, indent=1).encode()


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _fault(folder: Path, name: str, expected: Checksum, advance: Callable[[int], object]) -> str | None:
    """Says how a file is damaged, if it is. An error in reading is raised instead, as it may be temporary."""
    if not (folder / name).is_file():
        return f"{name} is missing"
    return None if checksum(folder / name, advance) == expected else f"{name} has changed since it was written"


def weight_key(parameter: str) -> str:
    return f"weights/{parameter}"


def write_tensors(
    tensors: Mapping[str, Tensor], folder: Path, group: dist.ProcessGroup | None, *, on_host: bool
) -> None:
    """Saves on every rank. Tensors not `on_host` get a file each, as a file's tensors are copied there together."""
    writer = dcp.FileSystemWriter(folder, single_file_per_rank=on_host, per_thread_copy_ahead=0)
    with _plain_errors():
        dcp.save(dict(tensors), storage_writer=writer, process_group=group, no_dist=group is None)
    if group is None or group.rank() == 0:
        (folder / VERSION_FILE).write_text(torch.__version__)


def files_of(rank: int, folder: Path) -> list[Path]:
    return [*folder.glob(f"__{rank}_*.distcp"), *[folder / VERSION_FILE] * (rank == 0)]


class TensorReader(dcp.FileSystemReader):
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
    """Builds only the index's own types, as it is a pickle and a checkpoint may come from anyone."""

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
