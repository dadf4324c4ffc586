"""Gives each rank its share of the node's cores, where `torchrun` has left it one thread."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch


@contextmanager
def share_of_cores(local_ranks: int) -> Iterator[None]:
    """Gives this rank its share of the cores, for offloading, loading and CPU steps. A user's own count stays."""
    if not _has_torchruns_default():
        yield
        return
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(os.getppid())) if hasattr(os, "sched_getaffinity") else logical
    physical = allowed * (psutil.cpu_count(logical=False) or logical) // logical
    torch.set_num_threads(max(1, physical // local_ranks))
    try:
        yield
    finally:
        torch.set_num_threads(1)


def _has_torchruns_default() -> bool:
    """Tells whether `torchrun` set OMP_NUM_THREADS=1, by the environment that it was started with."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("OMP_NUM_THREADS") != "1":
        return False
    try:
        chosen = psutil.Process(os.getppid()).environ().keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}
    except psutil.Error:
        return False
    return not chosen and torch.get_num_threads() == 1
