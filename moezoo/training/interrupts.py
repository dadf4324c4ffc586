"""Holds back Ctrl-C, SIGTERM and SIGHUP while a run takes steps, so that it can save first."""

import signal
import threading
from typing import Any, NoReturn, Self

_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]  # Windows has two


class Interrupts:
    def __init__(self) -> None:
        self._received: list[int] = []
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in _SIGNALS:
                if signal.getsignal(number) not in (None, signal.SIG_IGN):  # as nohup leaves SIGHUP
                    self._handlers[number] = signal.signal(number, self._hold)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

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
