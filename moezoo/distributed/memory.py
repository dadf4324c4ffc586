"""The memory and the disk that a process can use, and host memory that is pinned in place."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import finalize

import psutil
import torch
from torch import Tensor

from moezoo.console import size, warn
from moezoo.distributed.sync import local
from moezoo.errors import ResourceError
from moezoo.kernels.compile import set_within
from moezoo.kernels.gemm import IS_MEMORY_SHORT

CUDA_CONTEXT = 2**29
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every CUDA context
# By version: the file with the limit, and the statistics of memory that cannot be reclaimed.
_CGROUP_FILES = {
    "cgroup2": ("memory.max", ("anon", "shmem")),
    "cgroup": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min([psutil.virtual_memory().available, *cgroup_headroom()])


def spare_memory() -> float:
    """Returns the host memory that an optional copy may take, which under a limit on the process is none."""
    return 0 if IS_MEMORY_SHORT.get() else free_memory(torch.device("cpu"))


@contextmanager
def limited(device: torch.device, gib: float | str) -> Iterator[None]:
    """Keeps caches within `train.max_memory_gib`. The planner sees to the rest."""
    if isinstance(gib, str):
        yield
    elif device.type == "cpu":
        with set_within(IS_MEMORY_SHORT, True):
            yield
    else:
        usual, total = torch.cuda.get_per_process_memory_fraction(device), torch.cuda.mem_get_info(device)[1]
        torch.cuda.set_per_process_memory_fraction(min(usual, max(0.0, gib * 2**30 - CUDA_CONTEXT) / total), device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(usual, device)


def cgroup_headroom(process: Path = Path("/proc/self")) -> Iterator[int]:
    """Yields the bytes left under each limit, from the process's own cgroup up through all of its ancestors."""
    for folder, version in _cgroup_folders(process):
        limit, held = _CGROUP_FILES[version]
        with suppress(OSError, ValueError):  # a level may have no memory controller, or the limit "max"
            statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            yield max(0, int((folder / limit).read_text()) - sum(int(statistics.get(key, 0)) for key in held))


def _cgroup_folders(process: Path) -> Iterator[tuple[Path, str]]:
    try:
        memberships, mounts = ((process / name).read_text(errors="replace") for name in ("cgroup", "mountinfo"))
    except OSError:  # not Linux
        return
    own = {
        "cgroup" if controllers else "cgroup2": Path(path)
        for _, controllers, path in (line.split(":", 2) for line in memberships.splitlines())
        if not controllers or "memory" in controllers.split(",")
    }
    for mount, _, system in (line.partition(" - ") for line in mounts.splitlines()):
        if (version := system.partition(" ")[0]) in own:
            root, place = mount.split()[3:5]  # a container may mount its own cgroup, and not the whole tree
            below = own[version].relative_to(root) if own[version].is_relative_to(root) else Path()
            yield from ((place / level, version) for level in (below, *below.parents))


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


def pin(tensors: Iterable[Tensor], owner: object) -> finalize:  # type: ignore[type-arg]
    """Pins this rank's part of each tensor, until `owner` is collected or the result is called.

    It pins them in place, as torch's pinned allocator would round each up to a power of two.
    """
    pinned: list[torch.UntypedStorage] = []  # held here, as memory must not be freed while it is pinned
    unpin = finalize(owner, _unpin, pinned)
    unpin.atexit = False
    for storage in (part.untyped_storage() for part in map(local, tensors) if part.numel()):
        if status := int(torch.cuda.cudart().cudaHostRegister(storage.data_ptr(), storage.nbytes(), _PORTABLE)):
            with suppress(RuntimeError):  # CUDA keeps the error for the next launch to raise
                torch.zeros(2, device="cuda").add_(1)
            held = size(sum(each.nbytes() for each in pinned))
            warn(
                f"Cannot pin more than {held} of host memory (CUDA error {status}), so copies are slower.",
                any_rank=True,
            )
            break
        pinned.append(storage)
    return unpin


def _unpin(storages: list[torch.UntypedStorage]) -> None:
    for storage in storages:
        torch.cuda.cudart().cudaHostUnregister(storage.data_ptr())


class HostCopies:
    """Copies the same tensors to the host again and again. Those on a GPU go to pinned buffers, which are reused."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}
        self._unpin, self._holds_all = pin((), self), False

    @property
    def is_allocated(self) -> bool:
        """Whether the next copies need no more memory, as the buffers hold all of them."""
        return self._holds_all

    @torch.no_grad()
    def of(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns copies of the tensors, which are valid until the next call."""
        if not self._buffers:
            self._buffers = {key: torch.empty_like(x, device="cpu") for key, x in tensors.items() if local(x).is_cuda}
            self._unpin, self._holds_all = pin(self._buffers.values(), self), len(self._buffers) == len(tensors)
        for key, buffer in self._buffers.items():
            local(buffer).copy_(local(tensors[key]), non_blocking=True)
        if self._buffers:
            torch.cuda.synchronize()
        return {key: self._buffers[key] if key in self._buffers else x.detach().clone() for key, x in tensors.items()}

    def release(self) -> None:
        self._unpin()
        self._buffers, self._holds_all = {}, False
