"""Imports and calls the Python that a user names: rewards, tools and environments."""

import asyncio
import inspect
import os
import signal
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import chdir, contextmanager, suppress
from functools import cache, partial
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from moezoo.errors import UsageError, suggest

_STUCK_SECONDS = 5  # for which the loop has run nothing else

Outcome = tuple[Any, BaseException | None]  # what the user's code returned, or what it raised


class UserCode:
    """Runs each file once, so that the functions in it share its state."""

    def __init__(self) -> None:
        self._folder, self._modules = Path.cwd(), dict[Path, Any]()

    def find(self, name: str, kind: str, fits: Callable[[Any], bool] = callable) -> Any:
        """Returns what FILE.py:NAME names. `kind` is what messages call it."""
        if (path := path_of(name, kind)) not in self._modules:
            with self.in_own_folder():
                self._modules[path] = _import_file(path)
        (file, _, attribute), module = name.rpartition(":"), self._modules[path]
        if not fits(found := getattr(module, attribute, None)):
            is_own = inspect.isclass if kind == "environment" else inspect.isfunction
            own = [key for key, value in vars(module).items() if is_own(value)]
            missing = f"{file} has no {'class' if kind == 'environment' else 'function'} {attribute}."
            raise UsageError(f"{missing} {suggest(attribute, own) if own else ''}".strip())
        return found

    @contextmanager
    def in_own_folder(self) -> Iterator[None]:
        """Gives the user's code a working directory of its own, which it may change."""
        with chdir(self._folder if self._folder.is_dir() else os.curdir):
            yield
            with suppress(FileNotFoundError):  # it has been deleted
                self._folder = Path.cwd()


def path_of(name: str, kind: str) -> Path:
    if not (file := name.rpartition(":")[0]).endswith(".py"):
        raise UsageError(f"The {kind} {name} names no Python file. Write it as FILE.py:NAME.")
    if not (path := Path(file).expanduser().resolve()).is_file():
        raise UsageError(f"The {kind} {name} cannot be read: there is no {path}.")
    return path


def _import_file(path: Path) -> Any:
    """Runs a file as a module: under its own name where that is free, so that a spawned worker can import it."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the modules beside it
    found = path.stem.isidentifier() and path.stem not in sys.modules and find_spec(path.stem)
    name = path.stem if found and found.origin == str(path) else f"moezoo_reward_{path.stem}"
    spec: Any = spec_from_file_location(name, path)
    module = sys.modules[name] = module_from_spec(spec)  # where dataclasses and pickle look for it
    if (error := attempt(partial(spec.loader.exec_module, module))[1]) is not None:
        raise UsageError(f"Running {path} raised {type(error).__name__}: {error}.") from error
    return module


def attempt(action: Callable[[], Any]) -> Outcome:
    try:
        result = action()
        return list(result) if isinstance(result, Iterator) else result, None
    except (Exception, SystemExit) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if isinstance(error, SystemExit) and frame.f_globals.get("__name__", "").startswith("moezoo."):
            raise  # from our own handler of a signal
        return None, error


def start(action: Callable[[], Any], seconds: float | None = None) -> Future[Outcome]:
    """Calls a function on this thread, and interrupts it after so many seconds. An async one goes on in the loop."""
    try:
        with _alarm_after(seconds):
            result, error = attempt(action)
    except Overdue as overdue:
        result, error = None, overdue
    if inspect.isawaitable(result):
        return asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop())
    return finished(result, error)


def finished(result: Any, error: BaseException | None = None) -> Future[Outcome]:
    (outcome := Future[Outcome]()).set_result((result, error))
    return outcome


def outcome_by_now(started: Future[Outcome]) -> Outcome:
    """Gives up an async call that has not ended. If it holds the loop by blocking, later calls get a new loop."""
    if not started.cancel():
        return started.result()
    if wait([asyncio.run_coroutine_threadsafe(asyncio.sleep(0), _event_loop())], _STUCK_SECONDS).not_done:
        _event_loop.cache_clear()
    return None, Overdue()


class Overdue(BaseException):
    """Ends a call that has had its time. It is no `Exception`, as users' code often catches those."""


@contextmanager
def _alarm_after(seconds: float | None) -> Iterator[None]:
    """Interrupts by a signal, as a watching thread would never run during `9**9**9` or a runaway regular expression."""
    if not (seconds and hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()):
        yield
        return

    def ring(number: int, frame: Any) -> None:
        if any(each.f_code is attempt.__code__ for each, _ in traceback.walk_stack(frame)):  # and not just after it
            raise Overdue

    before = signal.signal(signal.SIGALRM, ring)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, 0.1)  # it rings again if a bare `except` swallows it
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
        signal.setitimer(signal.ITIMER_REAL, *timer)


async def _awaited(awaitable: Awaitable[Any]) -> Outcome:
    try:
        return await awaitable, None
    except BaseException as error:  # SystemExit would end the loop
        return None, error


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Returns the one loop of the process, as a client's connections are bound to the loop that opened them."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit):  # from a task that a function has started, which gets it from that task
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop
