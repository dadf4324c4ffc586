"""Copies between the host and a GPU while the GPU computes. Every stream and event of streaming is in this file.

A tensor on the device is always allocated and freed on the stream that computes. A copy starts after all that this
stream has been given so far, and the stream waits for the copy before the tensor is read or freed. So the allocator
never hands out memory that a copy still uses. No buffer on the device is refilled, so autograd may save any of them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Pairs = Sequence[tuple[Tensor, Tensor]]  # each target, and its source

_AT_ONCE = 2**26  # bytes. A copy in one direction holds up all others in that direction, on any stream
_PINNED = 2**26  # bytes that are asked for at a time. torch rounds a request up to a power of two, and caches each size


class Copy(NamedTuple):
    """Keeps the tensors of a copy alive while it is under way."""

    pairs: Pairs
    done: torch.cuda.Event | None

    def join(self) -> None:
        """Has the stream that computes wait for the copy. The host goes on."""
        if self.done:
            self.done.wait()

    def wait(self) -> None:
        """Has the host wait for the copy, before it reads or refills its own side of it."""
        if self.done:
            self.done.synchronize()


NOTHING = Copy((), None)


class Link:
    """A queue of copies. On a CPU each is made at once."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._stream = device, torch.cuda.Stream(device) if device.type == "cuda" else None

    def now(self) -> torch.cuda.Event | None:
        """Marks all the work that the device has been given so far. Call it on the thread that computes."""
        return torch.cuda.current_stream(self.device).record_event() if self._stream else None

    def copy(self, pairs: Pairs, after: torch.cuda.Event | None) -> Copy:
        with torch.no_grad(), torch.cuda.stream(self._stream) if self._stream else torch.no_grad():
            if after:
                after.wait()
            for pair in pairs:
                targets, sources = (each.view(-1).split(_AT_ONCE // each.itemsize) for each in pair)
                for target, source in zip(targets, sources, strict=True):
                    target.copy_(source, non_blocking=True)
            return Copy(pairs, self._stream.record_event() if self._stream else None)


class Parking:
    """A stack of tensors for backward. With a link they wait on the host, and each is fetched before its turn."""

    def __init__(self, link: Link | None) -> None:
        self._link, self._stack = link, list[tuple[Tensor, list[Tensor]]]()  # a tensor or its shape, and its pieces
        self._leaving = self._coming = NOTHING
        self._next: Tensor | None = None
        self._free = torch.empty(0, dtype=torch.uint8)

    def push(self, x: Tensor) -> None:
        if self._link is None:
            self._stack.append((x, []))
            return
        x = x.contiguous()
        pieces = self._room(x.nbytes)
        self._leaving.join()
        self._leaving = self._link.copy(list(zip(pieces, _bytes_of(x, pieces), strict=True)), self._link.now())
        self._stack.append((x.new_empty(x.shape, device="meta"), pieces))

    def pop(self) -> Tensor:
        if self._link is None:
            return self._stack.pop()[0]
        x = self._fetch(self._link) if self._next is None else self._next
        self.join()
        self._next = self._fetch(self._link) if self._stack else None
        return x

    def join(self) -> None:
        """Orders the device's next work after the copies under way. It must be called before this is dropped."""
        self._leaving.join()
        self._coming.join()
        self._leaving = self._coming = NOTHING

    def _room(self, size: int) -> list[Tensor]:
        pieces: list[Tensor] = []
        while rest := size - sum(map(len, pieces)):
            free = self._free if len(self._free) else torch.empty(_PINNED, dtype=torch.uint8, pin_memory=True)
            pieces.append(free[:rest])
            self._free = free[rest:]
        return pieces

    def _fetch(self, link: Link) -> Tensor:
        like, pieces = self._stack.pop()
        x = torch.empty_like(like, device=link.device)
        self._coming = link.copy(list(zip(_bytes_of(x, pieces), pieces, strict=True)), link.now())
        return x


def _bytes_of(x: Tensor, pieces: list[Tensor]) -> Sequence[Tensor]:
    return x.view(-1).view(torch.uint8).split(list(map(len, pieces))) if pieces else ()
