"""Encodes chunks on every core, in order.

A worker is this module run as a program. `multiprocessing` would either run the user's script again in each one, or
fork a process that holds a GPU and threads. loky's workers outlive a parent that is killed.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import chain, islice
from queue import SimpleQueue
from typing import Any

from moezoo.data.encoder import Chunk, EncodedChunk, Encoder
from moezoo.errors import MoezooError, ResourceError

MAX_WORKERS = 16
FEW_CHUNKS = 8  # take less time than starting a worker does


def worker_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_WORKERS)


def encode_all(encoder: Encoder, chunks: Iterable[Chunk]) -> Iterator[EncodedChunk]:
    remaining, count = iter(chunks), worker_count()
    yield from map(encoder.encode, islice(remaining, FEW_CHUNKS if count > 1 else None))
    if (first := next(remaining, None)) is None:
        return
    idle: SimpleQueue[_Worker] = SimpleQueue()

    def encode(chunk: Chunk) -> EncodedChunk:
        worker = idle.get()
        try:
            return worker.encode(encoder, chunk)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(count) as threads, ExitStack() as workers:
        for _ in range(count):
            idle.put(worker := _Worker())
            workers.callback(worker.stop)
        pending: deque[Future[EncodedChunk]] = deque()
        for chunk in chain([first], remaining):
            pending.append(threads.submit(encode, chunk))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


class _Worker:
    def __init__(self) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "TOKENIZERS_PARALLELISM": "0"}
        command = [sys.executable, "-P", "-m", __name__]
        self._process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        self._has_encoder = False

    def encode(self, encoder: Encoder, chunk: Chunk) -> EncodedChunk:
        try:
            pickle.dump((None if self._has_encoder else encoder, chunk), self._process.stdin)
            self._process.stdin.flush()
            self._has_encoder, outcome = True, pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise ResourceError("A tokenizing process has died. It may have run out of memory.") from error
        if isinstance(outcome, MoezooError):
            raise outcome
        return outcome

    def stop(self) -> None:
        self._process.kill()
        with suppress(OSError), self._process:  # closes its pipes
            pass


def _serve() -> None:
    """Encodes chunks until standard input closes, so that no worker outlives a parent that was killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    encoder = None
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            given, chunk = pickle.load(sys.stdin.buffer)
            encoder = encoder or given
            try:
                outcome = encoder.encode(chunk)
            except MoezooError as error:
                outcome = error
            pickle.dump(outcome, sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
