"""Messages and progress bars, on standard error and from the first rank alone."""

import os
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn


def is_first_rank() -> bool:
    """By the launcher's word, as messages come before there is a process group, and before torch is imported."""
    return os.environ.get("RANK", "0") == "0"


# File names and data reach these messages, so nothing is read as markup.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """With control codes, and the marks that reorder text, spelled out. A terminal would obey them."""
    hidden = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(hidden, lambda match: ascii(match[0])[1:-1], text)


def say(message: str) -> None:
    if is_first_rank():
        console.print(printable(message))


def warn(message: str, *, any_rank: bool = False) -> None:
    if any_rank or is_first_rank():
        console.print(f"warning: {printable(message)}", style="yellow")


def is_reporter(error: Exception, rank: int) -> bool:
    """The rank that met an error prints it. One from before the ranks had met is for each node's first rank."""
    reporter = getattr(error, "reporter", None)
    return os.environ.get("LOCAL_RANK", "0") == "0" if reporter is None else rank == reporter


def print_error(error: Exception) -> None:
    print("error:", textwrap.indent(printable(str(error)), " " * len("error: ")).lstrip(), file=sys.stderr, flush=True)


def size(count: float) -> str:
    """A number of bytes, for people."""
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[..., None]]:
    """Yields `advance(amount, status="")`. On a terminal it moves a bar; in a log it prints each status as a line."""
    columns = (
        TextColumn(title, markup=False),
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        TimeRemainingColumn(),
    )
    if not (console.is_terminal and is_first_rank()):
        yield lambda amount, status="": say(status) if status else None
        return
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, speed_estimate_period=600) as bar:
        task = bar.add_task(title, total=total, status="")
        yield lambda amount, status="": bar.update(task, advance=amount, status=status)
