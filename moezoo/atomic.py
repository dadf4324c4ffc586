"""Makes a file or a folder appear whole or not at all: it is written under a hidden name, synced, and renamed."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

PARTIAL = ".partial"  # ends the hidden name of anything that is not yet whole


def hidden(path: Path, tag: str = "") -> Path:
    return path.with_name(f".{path.name}{tag}{PARTIAL}")


def unused(path: Path) -> Path:
    """Returns the path, with -2, -3 and so on added to its name if that is taken."""
    paths = (path.with_name(f"{path.name}-{number}") if number > 1 else path for number in count(1))
    return next(each for each in paths if not each.exists())


@contextmanager
def staged(path: Path, *, displace_to: Path | None = None) -> Iterator[Path]:
    """Yields a hidden name beside `path` to write a file or a folder at, and publishes it if nothing is raised."""
    staging = hidden(path, f".{uuid.uuid4().hex[:8]}")
    try:
        yield staging
        publish(staging, path, displace_to=displace_to)
    finally:
        remove(staging)


def publish(staging: Path, path: Path, *, displace_to: Path | None = None) -> None:
    """Renames `staging` to `path` once it is on disk. A folder with files in it is only replaced if `displace_to`."""
    for entry in (*staging.rglob("*"), staging):
        sync(entry)
    displaced = path.rename(displace_to) if displace_to else None
    try:
        staging.replace(path)
    except BaseException:
        if displaced:
            displaced.rename(path)
        raise
    sync(path.parent)


def replace_file(path: Path, text: str) -> None:
    with staged(path) as staging:
        staging.write_text(text, encoding="utf-8")


def remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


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
