"""One checkpoint's folder, and the manifest that says what it holds and proves it whole."""

import json
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist
from pydantic import BaseModel, ValidationError

from moezoo.console import progress, warn
from moezoo.errors import ModelError
from moezoo.ranks import exchange, on_first_rank
from moezoo.recipe import BATCH_KEYS, Recipe, changed
from moezoo.weights.source import CHECKPOINT_MANIFEST

FORMAT = 2  # in format 1, "nf4" stood for "nf4-all"
MODEL_FOLDER = "model"  # the config and the tokenizer, as the result will carry them

Seal = tuple[int, int]  # a file's size and CRC-32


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
    patches: dict[str, list[int]] = {}  # the rows that train, of parameters that are otherwise frozen
    rewards: list[RewardFile | None] | None = None  # for each of grpo.reward; None for a built-in one
    files: dict[str, Seal] = {}

    @property
    def requested(self) -> Recipe:
        """The recipe, with a batch that was chosen from the data left open again."""
        is_chosen = self.chosen.keys() & BATCH_KEYS
        return changed(self.recipe, dict(zip(BATCH_KEYS, ("auto", None), strict=True)) if is_chosen else {})


class DamagedError(ModelError):
    """A checkpoint is not as it was written."""


def seal(file: Path, advance: Callable[[int], object] = int) -> Seal:
    checksum = 0
    with file.open("rb") as opened:
        while block := opened.read(2**22):
            checksum = zlib.crc32(block, checksum)
            advance(len(block))
        return opened.tell(), checksum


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
        manifest = on_first_rank(lambda: _read_manifest(path))
        if isinstance(manifest, str):
            raise DamagedError(f"The checkpoint {path} is damaged: {manifest}.")
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        files = sorted(manifest.files.items())[rank::size]
        with progress(f"checking {path.name}", sum(length for _, (length, _) in files)) as advance:
            mine = [_fault(path, name, sealed, advance) for name, sealed in files]
        if fault := next((fault for faults in exchange(mine) for fault in faults if fault), None):
            raise DamagedError(f"The checkpoint {path} is damaged: {fault}.")
        return cls(path, manifest)


def listed(folder: Path) -> dict[int, Path]:
    """Returns the folders in a run's checkpoints/ by step, oldest first."""
    found = (path for path in folder.glob("step-*") if re.fullmatch(r"step-[1-9][0-9]*", path.name))
    return dict(sorted((int(path.name.removeprefix("step-")), path) for path in found))


def newest_whole(folder: Path) -> Checkpoint | None:
    for path in reversed(on_first_rank(lambda: listed(folder)).values()):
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


def _fault(folder: Path, name: str, sealed: Seal, advance: Callable[[int], object]) -> str | None:
    """Says how a file is damaged, if it is. An error in reading is raised instead, as it may be temporary."""
    if not (folder / name).is_file():
        return f"{name} is missing"
    return None if seal(folder / name, advance) == sealed else f"{name} has changed since it was written"
