"""How ranks agree outside a step: on small values, and on one error.

All of it goes through the process group's key-value store. Unlike a collective, a wait there has no timeout, lets
signal handlers run, and ends as soon as any rank fails.
"""

import os
import pickle
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, TypeVar

import torch.distributed as dist

from moezoo.errors import MoezooError, ResourceError

Value = TypeVar("Value")

HEAD_START = 2  # seconds for the first rank to report an error that others have too
GRACE = 10  # seconds for a rank to notice another's error, before it counts as stuck


class _Meeting:
    """The keys of one outermost `together`. Each has its own, so that ranks start afresh after an error."""

    numbers = count()
    current: "_Meeting | None" = None

    def __init__(self) -> None:
        assert dist.group.WORLD is not None
        prefix = f"moezoo/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(self.numbers)}"
        self.store = dist.PrefixStore(prefix, dist.group.WORLD.get_group_store())
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.rounds = count()

    def exchange(self, value: Value) -> list[Value]:
        number = next(self.rounds)
        keys = [f"{number}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], pickle.dumps(value))  # type: ignore[arg-type]
        _wait(lambda: self.store.check(keys) or self.has_failed())
        if not self.store.check(keys):
            raise self._failure()
        return [pickle.loads(each) for each in self.store.multi_get(keys)]

    def has_failed(self) -> bool:
        return self.store.check(["failure"])

    def settle(self, error: Exception) -> Exception:
        """The error that this rank should raise: its own if it is the first to fail, or else that rank's."""
        if self.rank and _wait(self.has_failed, HEAD_START):
            return self._failure()
        place = f"On rank {self.rank} ({socket.gethostname()}): "
        if isinstance(error, MoezooError):
            told = type(error)(f"{place * (self.rank > 0)}{error}")
        else:
            told = ResourceError(f"{place}{type(error).__name__}: {error}")
        told.reporter = self.rank
        self.store.compare_set("failure", "", pickle.dumps(told))  # type: ignore[arg-type]
        first = self._failure()
        is_bug = first.reporter == self.rank and not isinstance(error, MoezooError | OSError)
        return error if is_bug else first

    def leave(self) -> None:
        """The first rank may be the store's host, so it is the last to go."""
        self.store.add("left", 1)
        if self.rank == 0:
            _wait(lambda: self.store.add("left", 0) == self.size, HEAD_START)

    def _failure(self) -> MoezooError:
        return pickle.loads(self.store.get("failure"))


def _wait(condition: Callable[[], bool], seconds: float = float("inf")) -> bool:
    started = time.monotonic()
    while not (met := condition()) and (waited := time.monotonic() - started) < seconds:
        time.sleep(min(0.001 + waited / 10, 0.5))
    return met


def _alone() -> bool:
    return not dist.is_initialized() or dist.get_world_size() == 1


def is_first() -> bool:
    return _alone() or dist.get_rank() == 0


@contextmanager
def together() -> Iterator[None]:
    """Every rank enters. If one raises, all do, with the same message."""
    if _alone() or _Meeting.current:
        yield
        return
    meeting = _Meeting.current = _Meeting()
    try:
        yield
        meeting.exchange(None)
        meeting.leave()
    except Exception as error:
        settled = error
        with suppress(dist.DistError):  # the store has gone with its host
            settled = meeting.settle(error)
            meeting.leave()
        raise settled from error.__cause__
    finally:
        _Meeting.current = None


@contextmanager
def never_stuck() -> Iterator[None]:
    """Inside `together`: ends this process if another rank has failed and left it waiting in a collective."""
    meeting, done = _Meeting.current, threading.Event()

    def watch(meeting: _Meeting) -> None:
        with suppress(dist.DistError):
            while not done.wait(1):
                if meeting.has_failed() and not done.wait(GRACE):
                    os._exit(2)

    if meeting:
        threading.Thread(target=watch, args=[meeting], daemon=True).start()
    try:
        yield
    finally:
        done.set()


def exchange(value: Value) -> list[Value]:
    """Each rank's value, in order."""
    with together():
        return _Meeting.current.exchange(value) if _Meeting.current else [value]


def barrier() -> None:
    """Call before collectives begin, so that a rank that has failed does not leave the others waiting in one."""
    exchange(None)


def on_first_rank(action: Callable[[], Value], *, lockstep: Iterable[Any] = ()) -> Value:
    """Runs `action` on one rank, and gives its result or its error to all.

    `lockstep` is an iterator that runs collectives and that `action` consumes. Every rank takes it to its end.
    """
    if _alone():
        return action()
    with together():
        result: Any = None
        try:
            result = action() if is_first() else None
        except MoezooError as error:
            result = error
        for _ in lockstep:
            pass
        if isinstance(result, MoezooError):
            raise result
        return exchange(result)[0]


def leaders_first(action: Callable[[], Value]) -> Value:
    """Runs `action` on one rank of each node, and then on the others, which find its downloads in the cache."""
    if _alone():
        return action()
    with together():
        nodes = exchange(node := (socket.gethostname(), os.environ.get("GROUP_RANK")))
        results = [action()] if nodes.index(node) == dist.get_rank() else []
        barrier()
        results = results or [action()]
        barrier()
        return results[0]
