"""Runs several experts side by side, each on its share of the CPU's threads.

One expert's operators are small. Spread over all threads, they spend much of their time on dispatch and on waiting for
each other, and their rows leave one core's cache for another's.
"""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

Task = TypeVar("Task")

MOST_WORKERS = 4  # they share the GIL between operators
LEAST_COST = 2**24  # multiply-adds in the mean task, below which handing it over costs more than it gains


def run_all(function: Callable[[Task], None], tasks: Sequence[Task], costs: Sequence[int]) -> None:
    """Calls `function` on each task, in any order and with no autograd."""

    def run(task: Task) -> None:
        with torch.inference_mode():  # which holds for one thread only
            function(task)

    threads = torch.get_num_threads() if torch.backends.openmp.is_available() else 1
    workers = max(count for count in range(1, MOST_WORKERS + 1) if threads % count == 0)
    if workers == 1 or sum(costs) < max(LEAST_COST * len(costs), workers * max(costs, default=1)):
        for task in tasks:
            function(task)
        return
    largest_first = sorted(range(len(tasks)), key=lambda index: -costs[index])
    list(_pool(workers, threads, os.getpid()).map(run, (tasks[index] for index in largest_first)))


@cache
def _pool(workers: int, threads: int, process: int) -> ThreadPoolExecutor:
    """Starts the workers, once for each process, as threads do not survive a fork."""
    pool, all_started = ThreadPoolExecutor(workers, "moezoo-experts"), threading.Barrier(workers)

    def start(_: int) -> None:
        torch.get_num_threads()  # a thread's first call sets its count from the default, so it must come first
        torch.set_num_threads(threads // workers)
        all_started.wait()

    list(pool.map(start, range(workers)))
    torch.set_num_threads(threads)  # a count is the calling thread's own, but also becomes the default for new ones
    return pool
