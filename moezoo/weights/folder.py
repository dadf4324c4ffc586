"""Writing a result so that its folder appears whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from moezoo.console import warn
from moezoo.errors import OutputError
from moezoo.weights.adapter_names import ADAPTER_FILE
from moezoo.weights.capacity import nearest_existing
from moezoo.weights.card import is_unedited
from moezoo.weights.repository import ADAPTER_CONFIG, CONFIG, INDEX_FILE, SINGLE_FILE
from moezoo.weights.source import COMPANION_FILES, Name

PARTIAL = ".partial"  # ends the hidden name of anything that is not yet whole
_RESULT_FILES = (
    *(CONFIG, SINGLE_FILE, INDEX_FILE, "model-[0-9]*-of-*[0-9].safetensors"),
    *(ADAPTER_CONFIG, ADAPTER_FILE, *COMPANION_FILES),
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
def staged(name: Name, overwrite: bool) -> Iterator[Path]:
    """Yields a hidden sibling to fill, and renames it once all of it is on disk."""
    folder = check_destination(name, overwrite)
    staging = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        staging.mkdir(parents=True)
        yield staging
        for file in staging.iterdir():
            file.chmod(staging.stat().st_mode & 0o666)  # safetensors makes its files private
            sync(file)
        sync(staging)
        if (folder / CONFIG).exists() and not (staging / CONFIG).exists():
            raise OutputError(f"{name} holds a whole model, which an adapter may not replace. Choose another folder.")
        is_current = folder.exists() and folder.samefile(".")
        if overwrite and folder.exists():
            _replace(folder, staging)
        else:
            staging.rename(folder)  # fails if something has filled the folder meanwhile
        sync(folder.parent)
        if is_current:
            os.chdir(folder)
            warn(f"{folder} was replaced by a new folder. A shell that is in it needs `cd .` to see the result.")
    except (OSError, SafetensorError) as error:
        raise OutputError(f"Cannot write {name}: {error}. Free some space, or choose another folder.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _replace(folder: Path, staging: Path) -> None:
    """Swaps in the new result. Whatever else the user kept in the folder stays."""
    old = folder.rename(staging.with_suffix(".old"))
    try:
        staging.rename(folder)
    except BaseException:
        old.rename(folder)
        raise
    for entry in old.iterdir():
        if not (is_unedited(entry) or any(entry.match(pattern) for pattern in _RESULT_FILES)):
            entry.replace(folder / entry.name)
    shutil.rmtree(old)


def sync(path: Path) -> None:
    """Returns when a file's bytes, or a folder's names, are on the disk."""
    if not path.is_dir():
        with path.open("rb+") as opened:
            os.fsync(opened.fileno())
        return
    with suppress(OSError):  # not every system can do it for a folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace_file(path: Path, text: str) -> None:
    staging = path.with_name(f".{path.name}{PARTIAL}")
    staging.write_text(text, encoding="utf-8")
    sync(staging)
    staging.replace(path)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).write_bytes(content)


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
