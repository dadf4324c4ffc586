"""Writes the folder of a result, replacing an earlier result's files and keeping the user's."""

import filecmp
import glob
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import filelock
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from moezoo.atomic import PARTIAL, hidden, remove, staged
from moezoo.console import warn
from moezoo.distributed.memory import nearest_existing
from moezoo.errors import OutputError
from moezoo.hf.card import is_unedited
from moezoo.hf.hub import ADAPTER_CONFIG, CONFIG, INDEX_FILE, KEPT_EXPERTS_FILE, SINGLE_FILE
from moezoo.hf.quantization import QUANTIZATION_FILES
from moezoo.hf.source import (
    ADAPTER_FILES,
    BASE_DIGEST_FILE,
    COMPANION_FILES,
    NAMED_TEMPLATES,
    PACKED_BASE_FILE,
    PROCESSOR_FILES,
    Name,
)

_RESULT_FILES = (
    *(CONFIG, SINGLE_FILE, INDEX_FILE, "model-[0-9]*-of-*[0-9].safetensors", PACKED_BASE_FILE, *QUANTIZATION_FILES),
    *(ADAPTER_CONFIG, *ADAPTER_FILES, BASE_DIGEST_FILE, *COMPANION_FILES, *PROCESSOR_FILES, NAMED_TEMPLATES),
    KEPT_EXPERTS_FILE,
)


def check_writable(folder: Path) -> None:
    existing = nearest_existing(folder)
    if not existing.is_dir():
        raise OutputError(f"Cannot write to {folder}: {existing} is a file. Choose another folder.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise OutputError(f"Cannot write to {folder}: {existing} is read-only. Choose another folder.")


def check_destination(name: Name, overwrite: bool) -> Path:
    folder = Path(name).expanduser().resolve()
    check_writable(folder)
    if folder.is_mount():
        raise OutputError(f"{name} is a mount point, which cannot be filled in one step. Choose a folder inside it.")
    if folder.exists() and any(folder.iterdir()):
        if not ((folder / CONFIG).exists() or (folder / ADAPTER_CONFIG).exists()):
            raise OutputError(f"{name} is in use: it already holds other files. Choose a new or empty folder.")
        if not overwrite:
            raise OutputError(
                f"{name} already holds a result. Choose a new folder, or replace it with overwrite=True (--overwrite)."
            )
    return folder


@contextmanager
def result_folder(name: Name, overwrite: bool) -> Iterator[Path]:
    """Yields a hidden folder to fill, which takes the place of `name` once all of it is on disk."""
    try:
        with _alone(check_destination(name, overwrite)), _replacing(name, overwrite) as staging:
            yield staging
    except filelock.Timeout:
        raise OutputError(f"Another command is writing {name}. Wait for it, or choose another folder.") from None
    except (OSError, SafetensorError) as error:
        raise OutputError(f"Cannot write {name}: {error}. Free some space, or choose another folder.") from error


@contextmanager
def _alone(folder: Path) -> Iterator[None]:
    """Keeps other writers out, and so can delete what a killed one has left."""
    with filelock.FileLock(lock := hidden(folder, ".lock"), timeout=0):
        for left in folder.parent.glob(f".{glob.escape(folder.name)}.{'[0-9a-f]' * 8}{PARTIAL}"):
            remove(left)
        try:
            yield
        finally:
            remove(lock)


@contextmanager
def _replacing(name: Name, overwrite: bool) -> Iterator[Path]:
    folder = check_destination(name, overwrite)  # again, as a result may have come before the lock was taken
    is_current = folder.exists() and folder.samefile(".")
    old = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.old") if overwrite and folder.exists() else None
    with staged(folder, displace_to=old) as staging:
        staging.mkdir()
        yield staging
        for file in staging.glob("*.safetensors"):  # which the library makes private
            file.chmod(staging.stat().st_mode & 0o666)
        if (folder / CONFIG).exists() and not (staging / CONFIG).exists():
            raise OutputError(f"{name} holds a whole model, which an adapter may not replace. Choose another folder.")
    if old:
        _keep_users_files(old, folder)
    if is_current:
        os.chdir(folder)
        warn(f"{folder} was replaced by a new folder. A shell that is in it needs `cd .` to see the result.")


def _keep_users_files(old: Path, folder: Path) -> None:
    for entry in old.iterdir():
        if not (is_unedited(entry) or any(entry.match(pattern) for pattern in _RESULT_FILES)):
            if (new := folder / entry.name).exists() and not filecmp.cmp(entry, new, shallow=False):
                warn(f"{new} was kept as it was, although the new result has another. Delete it to get that one.")
            entry.replace(new)
    shutil.rmtree(old)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
