"""Ctrl-C, SIGTERM and SIGHUP: handlers that forked workers do not inherit, and calls that a signal may cut short."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

Value = TypeVar("Value")

STOPS = [int(each) for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]  # Windows has two
_replaced: list[dict[int, Any]] = []  # the handlers that ours stand in for, the oldest first


class Signalled(BaseException):
    """Ends a user's function when a signal has come. It is no `Exception`, as users' code often catches those."""


class UsersCall:
    """Says since when the main thread has been in a user's function. It cannot leave one while `gate` is held."""

    since: float | None = None
    gate = threading.Lock()
    is_unwanted = False  # as a run is holding a signal back until it has saved


def interruptible(function: Callable[[], Value]) -> Value:
    """Calls a user's function, in which a run's handler may raise `Signalled`, and restores the working directory."""
    with chdir(Path.cwd()):
        try:
            UsersCall.since = time.monotonic()
            return function()
        finally:
            UsersCall.since = None
            with UsersCall.gate:
                pass


@contextmanager
def handled_by(handler: Callable[[int, Any], object]) -> Iterator[None]:
    """Sets a handler for the signals that are not ignored, as SIGHUP is under nohup. Only the main thread can."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [number for number in STOPS if is_main and signal.getsignal(number) not in (None, signal.SIG_IGN)]
    _spare_workers()
    _replaced.append(before := {number: signal.getsignal(number) for number in numbers})
    try:
        _install(dict.fromkeys(numbers, handler))
        yield
    finally:
        _install(before)
        _replaced.remove(before)


def _install(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)


@cache
def _spare_workers() -> None:
    """Gives a forked process the handlers from before ours. A signal that comes sooner waits for them."""
    forking = threading.local()

    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore() -> None:
        for handlers in reversed(_replaced):
            signal.set_wakeup_fd(-1)
            _install(handlers)
        unblock()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)
