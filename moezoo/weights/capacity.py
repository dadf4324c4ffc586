"""Whether something fits in memory or on disk."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from moezoo.console import size
from moezoo.errors import ResourceError
from moezoo.weights.cgroups import cgroup_headroom


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min([psutil.virtual_memory().available, *cgroup_headroom()])


def check_memory(needed: int, device: torch.device, what: str, fix: str) -> None:
    if needed > (free := free_memory(device)):
        raise ResourceError(f"{what} needs {size(needed)} of memory on {device}, and {size(free)} is free. {fix}")


@contextmanager
def explain_out_of_memory(advice: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        is_gpu = isinstance(error, torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error)
        if not (is_gpu or isinstance(error, MemoryError) or "can't allocate memory" in str(error)):
            raise
        raise ResourceError(f"The {'GPU' if is_gpu else 'host'} ran out of memory. {advice()}") from error


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path.absolute(), *path.absolute().parents) if place.exists())


def free_disk(folder: Path) -> int:
    return shutil.disk_usage(nearest_existing(folder)).free


def check_disk(needed: int, folder: Path, what: str, fix: str) -> None:
    if needed > (free := free_disk(folder)):
        raise ResourceError(f"{what} needs {size(needed)} of disk in {folder}, and {size(free)} is free. {fix}")
