"""Holds back Ctrl-C, SIGTERM and SIGHUP while a run takes steps, so that it can save first.

A user's function may never return, so there a signal raises `Signalled` instead. If the function catches that, or is
blocked where Python runs no handler, a thread saves the run and ends the process.
"""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NoReturn, Self

import torch.distributed as dist

from moezoo.ranks import on_any_rank
from moezoo.signals import STOPS, Signalled, UsersCall, handled_by

TICK = 1.0  # seconds between two looks at a user's function
_SLOW, _STUCK = 2, 6  # ticks after a signal, at which the function is interrupted again, and at which it is given up


class Interrupts:
    def __init__(self, rescue: Callable[[], None]) -> None:
        """`rescue` saves the run from another thread, and is called on every rank or on none."""
        self._rescue, self._stack, self._over = rescue, ExitStack(), threading.Event()
        self._received: list[int] = []

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._stack.enter_context(handled_by(self._hold))
            # Python writes a signal's number there at once, even while the main thread can run no handler.
            reader, writer = map(self._stack.enter_context, socket.socketpair())
            reader.setblocking(False)
            writer.setblocking(False)
            self._stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False))
            (watcher := threading.Thread(target=self._watch, args=[reader], daemon=True)).start()
            self._stack.callback(watcher.join)
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._stack.close()

    def received(self) -> bool:
        return bool(self._received)

    def deliver(self) -> NoReturn:
        """Does what the signal would have done. A rank that got none ends as if by SIGTERM."""
        self.__exit__()
        number = self._received[0] if self._received else signal.SIGTERM
        if self._received:
            signal.raise_signal(number)
        raise SystemExit(128 + number)

    def _hold(self, number: int, frame: object) -> None:
        # A second Ctrl-C means now. SIGTERM often comes twice, from the scheduler and from torchrun.
        is_urgent = number == signal.SIGINT and number in self._received
        self._received.append(number)
        if is_urgent:
            self.deliver()
        if UsersCall.since is not None:
            raise Signalled

    def _watch(self, wakeups: socket.socket) -> None:
        numbers: list[int] = []
        quiet = time.monotonic()  # when no rank was last known to have had a signal
        with suppress(dist.DistError):  # the store has gone with its host
            while not self._over.wait(TICK):
                with suppress(BlockingIOError):
                    numbers += [number for number in wakeups.recv(2**16) if number in STOPS]
                if not on_any_rank("signalled", bool(numbers)):
                    quiet = time.monotonic()
                    continue
                with UsersCall.gate:
                    ticks = (time.monotonic() - max(quiet, UsersCall.since or time.monotonic())) / TICK
                    if on_any_rank("stuck", ticks >= _STUCK):
                        self._end(numbers[0] if numbers else signal.SIGTERM)
                if ticks >= _SLOW and sys.platform != "win32" and signal.getsignal(signal.SIGTERM) == self._hold:
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _end(self, number: int) -> NoReturn:
        try:
            self._rescue()
        finally:
            os._exit(128 + number)
