"""Messages and progress bars, on standard error and from the first rank alone."""

import os
import re
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn


def is_first_rank() -> bool:
    """Asks the environment, as messages come before there is a process group, and before torch is imported."""
    return os.environ.get("RANK", "0") == "0"


class _Stderr:
    """Standard error, which goes quiet once its reader is gone.

    Ctrl-C ends a `tee` as well, and a hang-up closes the terminal. The run must still live to save.
    """

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @property
    def _stream(self) -> Any:
        return getattr(sys.stderr, "rich_proxied_file", sys.stderr)  # a progress bar redirects sys.stderr to us

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:  # redirected, as Python's own flush at exit would fail too, and change the exit status
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            self._stream.flush()


_stderr: Any = _Stderr()
# File names and data reach these messages, so nothing is read as markup.
console = Console(file=_stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """Spells out control codes and the marks that reorder text, which a terminal would obey."""
    hidden = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(hidden, lambda match: ascii(match[0])[1:-1], text)


def say(message: str) -> None:
    if is_first_rank():
        console.print(printable(message))


def warn(message: str, *, any_rank: bool = False) -> None:
    if any_rank or is_first_rank():
        console.print(f"warning: {printable(message)}", style="yellow")


class Harmless:
    """Goes around code that only reports, so that it cannot end a run. Its first error becomes a warning."""

    def __init__(self, action: str) -> None:
        self._action, self._has_warned = action, False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        if not self._has_warned:
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            warn(f"Cannot {self._action} ({cause}). The run is not affected.", any_rank=True)
        self._has_warned = True
        return True


def is_reporter(error: Exception, rank: int) -> bool:
    """The rank that met an error prints it. One from before the ranks had met is for each node's first rank."""
    reporter = getattr(error, "reporter", None)
    return os.environ.get("LOCAL_RANK", "0") == "0" if reporter is None else rank == reporter


def print_error(error: Exception) -> None:
    print("error:", textwrap.indent(printable(str(error)), " " * len("error: ")).lstrip(), file=_stderr)


def size(count: float) -> str:
    """Formats a number of bytes."""
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[..., None]]:
    """Yields `advance(amount, status="", details="")`.

    On a terminal it moves a bar. In a log it prints each status as a line, with the details and the time left.
    """
    columns = (
        TextColumn(title, markup=False),
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        TimeRemainingColumn(),
    )
    if not (console.is_terminal and is_first_rank()):
        yield _logger(total)
        return
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, speed_estimate_period=600) as bar:
        task = bar.add_task(title, total=total, status="")
        yield lambda amount, status="", details="": bar.update(task, advance=amount, status=status)


def _logger(total: int) -> Callable[..., None]:
    done, marks = 0, [(0, time.monotonic())]

    def advance(amount: int, status: str = "", details: str = "") -> None:
        nonlocal done
        done, now = done + amount, time.monotonic()
        if status:
            done_then, then = marks[-1]
            if len(marks) == 1:  # later estimates leave out the first line's work, which may have compiled
                marks.append((done, now))
            left = timedelta(seconds=round((now - then) * max(total - done, 0) / max(done - done_then, 1)))
            say("  ".join(filter(None, (status, details, f"{left} left"))))

    return advance
