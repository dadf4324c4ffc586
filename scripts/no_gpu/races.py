"""Finds races on the simulated card, which runs each launch at once and so would hide them.

A race is two accesses to the same bytes, one of them a write, that no wait puts in order. stand_in.c keeps a vector
clock for each stream, each event and the host. It sees every wait, also those of torch's allocators and of autograd.
Memory is known by its address, so a block that an allocator hands out again still has its old readers. The host's
threads share one clock: what one has waited for is over for all.
"""

import ctypes
import sys
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from traceback import walk_stack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from no_gpu.driver import Driver

_COPIES = (torch.ops.aten.copy_.default, torch.ops.aten._foreach_copy_.default)
_LIBRARIES = (str(Path(torch.__file__).parents[1]), str(Path(__file__).parent))


class RaceError(BaseException):
    """It is no `Exception`, so that no fallback of the program takes it for a failed kernel."""


class Touch(NamedTuple):
    """The bytes of a tensor that an operator reads or writes."""

    start: int
    stop: int
    shape: tuple[int, ...]  # its last axis is the bytes of an element
    strides: tuple[int, ...]  # in bytes
    writes: bool
    is_cuda: bool

    def overlaps(self, other: "Touch") -> bool:
        if self.stop <= other.start or other.stop <= self.start:
            return False
        first = min(self.start, other.start)
        marks = np.zeros(max(self.stop, other.stop) - first, dtype=bool)
        own, others = (np.ndarray(x.shape, bool, marks, x.start - first, x.strides) for x in (self, other))
        own[...] = True
        return bool(others.any())

    def checksum(self) -> int:
        memory = ctypes.string_at(self.start, self.stop - self.start)
        return zlib.crc32(np.ndarray(self.shape, np.uint8, memory, 0, self.strides).tobytes())


def touches(values: Iterable[Any], *, writes: bool) -> list[Touch]:
    found = []
    for x in values:
        if isinstance(x, list | tuple):
            found += touches(x, writes=writes)
        elif isinstance(x, Tensor) and x.layout == torch.strided and x.numel():
            shape, strides = (*x.shape, x.itemsize), (*(stride * x.itemsize for stride in x.stride()), 1)
            last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            found.append(Touch(x.data_ptr(), x.data_ptr() + last + 1, shape, strides, writes, x.is_cuda))
    return found


def touches_of_operator(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Touch]:
    names, written = _arguments(operator)
    return _touches_by_name(dict(zip(names, args, strict=False)) | kwargs, written)


def touches_of_kernel(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Touch]:
    """Inductor's names tell what a kernel writes."""
    return _touches_by_name(dict(zip(names, args, strict=False)) | kwargs, {x for x in names if "out_ptr" in x})


def _touches_by_name(arguments: dict[str, Any], written: set[str]) -> list[Touch]:
    return [touch for name, value in arguments.items() for touch in touches([value], writes=name in written)]


@cache
def _arguments(operator: Any) -> tuple[list[str], set[str]]:
    declared = operator._schema.arguments
    return [x.name for x in declared], {x.name for x in declared if x.alias_info and x.alias_info.is_write}


class _Launch(NamedTuple):
    name: object
    stream: int | None  # None is the host
    time: int  # on the stream's own clock
    place: str

    def describe(self, touch: Touch) -> str:
        where = "the host" if self.stream is None else f"stream {self.stream}"
        return f"{self.name} {'writes' if touch.writes else 'reads'} {list(touch.shape[:-1])} on {where}, {self.place}"


class Races:
    def __init__(self, driver: Driver) -> None:
        self._driver, self._lock = driver, threading.RLock()
        # For each stream, the last launch that touched some bytes, oldest first.
        self._on_card: dict[int, dict[Touch, _Launch]] = defaultdict(dict)
        self._pinned: dict[int, dict[Touch, _Launch]] = defaultdict(dict)
        # NumPy and a file's `readinto` use no operator, so the source of a copy in flight has a checksum.
        self._sources: dict[tuple[int, Touch], tuple[_Launch, int]] = {}
        self._found: RaceError | None = None  # during a wait, which cannot raise it
        self.watches_host = False
        driver.watch_waits(self._before_wait)

    def on_stream(self, name: object, touched: list[Touch]) -> None:
        """Checks a launch on this thread's current stream, and remembers it."""
        stream, clock = self._driver.stream(torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice()))
        with self._lock:
            clock[stream] += 1
            launch = _Launch(name, stream, clock[stream], _place())
            for touch in touched:
                if touch.is_cuda:
                    self._check(self._on_card, launch, touch, clock)
                    _remember(self._on_card[stream], touch, launch)
                elif name in _COPIES and self._driver.is_pinned(touch.start):
                    self._check(self._pinned, launch, touch, clock)
                    self._copy_pinned(stream, launch, touch)
                else:  # other host memory is read before the call returns
                    self.on_host(name, [touch])
            self._raise_found()

    def on_host(self, name: object, touched: list[Touch]) -> None:
        with self._lock:
            self._raise_found()
            for touch in touched:
                self._check(self._pinned, _Launch(name, None, 0, ""), touch, self._driver.host_clock)

    def _check(self, memory: dict[int, dict[Touch, _Launch]], launch: _Launch, touch: Touch, clock: Any) -> None:
        for stream, history in memory.items():
            over = max(clock[stream], self._driver.host_clock[stream])
            for earlier, by in reversed(history.items()):
                if by.time <= over:
                    break
                if (touch.writes or earlier.writes) and touch.overlaps(earlier):
                    raise _race(by.describe(earlier), launch._replace(place=_place()).describe(touch), touch)

    def _copy_pinned(self, stream: int, launch: _Launch, touch: Touch) -> None:
        for key in [key for key in list(self._sources) if key[1].overlaps(touch)]:
            self._compare(key, forget=touch.writes)
        if not touch.writes:
            self._sources[stream, touch] = launch, touch.checksum()
        _remember(self._pinned[stream], touch, launch)
        self.watches_host = True

    def _before_wait(self, over: Any) -> None:
        with self._lock:
            for key, (copy, _) in list(self._sources.items()):
                if copy.time <= over[copy.stream]:
                    self._compare(key, forget=True)
            self.watches_host = self._found is not None or any(
                next(reversed(history.values())).time > self._driver.host_clock[stream]
                for stream, history in self._pinned.items()
                if history
            )

    def _compare(self, key: tuple[int, Touch], *, forget: bool) -> None:
        if source := self._sources.get(key):
            (copy, checksum), touch = source, key[1]
            if has_changed := touch.checksum() != checksum:
                self._found = _race(copy.describe(touch), f"the host has changed them, as found {_place()}", touch)
            if forget or has_changed:
                self._sources.pop(key, None)

    def _raise_found(self) -> None:
        found, self._found = self._found, None
        if found:
            raise found


def _remember(history: dict[Touch, _Launch], touch: Touch, launch: _Launch) -> None:
    history.pop(touch, None)
    history[touch] = launch


def _race(first: str, second: str, touch: Touch) -> RaceError:
    memory = "the card's memory" if touch.is_cuda else "pinned memory"
    return RaceError(f"No wait orders two accesses to {memory} at {touch.start:#x}.\nFirst, {first}.\nThen {second}.")


def _place() -> str:
    for frame, line in walk_stack(sys._getframe()):
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return f"at {frame.f_code.co_filename}:{line}"
    return "in a thread of torch's own, such as autograd's"
