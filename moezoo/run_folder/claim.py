"""Takes a folder for one run: no other run is in it, and every node sees it."""

import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from itertools import takewhile
from pathlib import Path

import filelock

from moezoo.checkpoints.metrics import METRICS_FILE
from moezoo.errors import OutputError, some
from moezoo.ranks import exchange, on_first_rank
from moezoo.recipe import Recipe
from moezoo.weights.atomic import PARTIAL, unused
from moezoo.weights.folder import check_writable
from moezoo.weights.source import RECIPE_FILE

RECIPE_HEADING = "# Ran with"
PATIENCE = 5  # seconds for a new file to appear on another node
_LOCK = ".lock"


@contextmanager
def claimed(recipe: Recipe, resume: bool) -> Iterator[Path]:
    """Yields the run's folder, which the first rank locks. A kill drops the lock, and a refused run leaves nothing."""
    with ExitStack() as stack:
        path = on_first_rank(lambda: stack.enter_context(_locked(recipe, resume)))
        _check_shared(path)
        yield path


@contextmanager
def _locked(recipe: Recipe, resume: bool) -> Iterator[Path]:
    path = Path(recipe.output.dir).expanduser() if recipe.output.dir else _new_name(recipe)
    check_writable(path)
    _check_unused(path, resume)
    made = list(takewhile(lambda folder: not folder.exists(), (path, *path.parents)))
    path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path / _LOCK, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise OutputError(
            f"{path} is in use by a run that is still going. Stop it, or choose another --output."
        ) from None
    try:
        _check_unused(path, resume)  # again, as a run may have come and gone before the lock was taken
        yield path
    finally:
        with suppress(OSError):
            (path / _LOCK).unlink()
        lock.release()
        with suppress(OSError):
            for folder in made:
                folder.rmdir()  # only if it is empty


def _new_name(recipe: Recipe) -> Path:
    return unused(Path("runs", f"{Path(recipe.model.name or '').name}-{datetime.now():%Y%m%d-%H%M%S}"))


def _check_unused(path: Path, resume: bool) -> None:
    names = {entry.name for entry in path.glob("*") if entry.suffix != PARTIAL} - {_LOCK}
    # A user's own recipe of that name is never written over.
    holds_run = RECIPE_FILE in names and (path / RECIPE_FILE).read_bytes().startswith(RECIPE_HEADING.encode())
    if holds_run or {RECIPE_FILE, METRICS_FILE} <= names:
        if not resume:
            raise OutputError(f"{path} is in use: it holds a run. Go on with --resume, or choose another --output.")
    elif names:
        raise OutputError(f"{path} is in use: it already holds files. Choose a new or empty folder with --output.")


def _check_shared(path: Path) -> None:
    if len(exchange(None)) == 1:
        return

    def leave_mark() -> Path:
        (mark := path / f".{uuid.uuid4().hex}{PARTIAL}").touch()
        return mark

    mark, deadline = on_first_rank(leave_mark), time.monotonic() + PATIENCE
    while not mark.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
        with suppress(OSError):
            os.listdir(path)  # noqa: PTH208  # makes a network file system look again
    blind = {host for host in exchange(None if mark.exists() else socket.gethostname()) if host}
    on_first_rank(mark.unlink)
    if blind:
        raise OutputError(
            f"The nodes do not share {path}: {some(blind)} cannot see what the first rank writes there. "
            "Choose an --output on a file system that all of them mount, at the same path."
        )
