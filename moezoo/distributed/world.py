"""The processes of a run (one, or those that `torchrun` started), with the device and the threads of each."""

import atexit
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from moezoo.console import warn
from moezoo.distributed.memory import limited
from moezoo.distributed.sync import together
from moezoo.errors import ResourceError, counted
from moezoo.recipe import Recipe

TIMEOUT = timedelta(hours=3)  # of a collective, in which ranks also wait while one compiles or writes


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1  # the ranks on this machine

    def sum(self, tensor: Tensor) -> Tensor:
        """Sums over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor


@contextmanager
def joined(device_setting: str, *, needs_group: bool = False) -> Iterator[World]:
    """Uses the caller's process group, or makes one. That lasts until exit, as a script may start another run.

    A single process gets a group only if it `needs_group`, and only within this context.
    """
    device = pick_device(device_setting)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    local_size, backend = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), "nccl" if device.type == "cuda" else "gloo"
    warn_of_idle_gpus(device, local_size)
    if not dist.is_initialized():
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            with ExitStack() as stack:
                if needs_group:
                    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=TIMEOUT)
                    stack.callback(_leave)
                yield World(device)
            return
        dist.init_process_group(backend, timeout=TIMEOUT)
        # Gloo's threads need the GIL to release the last collective's tensors. One that asks for it after the
        # interpreter has begun to shut down aborts the process.
        atexit.register(time.sleep, 0.5)
    atexit.unregister(_leave)  # after an error it would wait for ranks that are still in a collective
    with share_of_cores(local_size), together(owns_process=True):
        yield World(device, dist.get_rank(), dist.get_world_size(), local_size)
    atexit.register(_leave)


@contextmanager
def joined_for(recipe: Recipe) -> Iterator[World]:
    """Joins the ranks on the recipe's device, and keeps to its limit on memory."""
    with (
        joined(recipe.model.device, needs_group=recipe.parallel.offload) as world,
        limited(world.device, recipe.train.max_memory_gib),
    ):
        yield world


def own_process_group(groups: Sequence[Sequence[int]]) -> dist.ProcessGroup | None:
    """Makes a process group of each list of ranks, and returns the one that this rank is in. Every rank calls."""
    if len(groups[0]) == dist.get_world_size():  # a new NCCL communicator costs time and memory
        return dist.group.WORLD
    # A subgroup does not inherit the default group's timeout, and NCCL's own is 10 minutes.
    return dist.new_subgroups_by_enumeration([list(ranks) for ranks in groups], timeout=TIMEOUT)[0]


def device_mesh(device: torch.device, **sizes: int) -> DeviceMesh:
    """Lays all ranks out as `init_device_mesh` does, but with the long timeout in every dimension."""
    ranks = torch.tensor(range(dist.get_world_size()), device="cpu").view(*sizes.values())
    groups: Any = [own_process_group(ranks.movedim(d, -1).reshape(-1, n).tolist()) for d, n in enumerate(ranks.shape)]
    return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=tuple(sizes))


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def pick_device(setting: str) -> torch.device:
    if setting == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        index, present = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if (ranks := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > present:
            raise ResourceError(f"{ranks} processes were started for {present} GPUs. Use --nproc-per-node {present}.")
        return torch.device("cuda", index)
    on_cpu = "To run on the CPU, use --set model.device=cpu."
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not hidden and (present := nvidia_gpus()):
        if torch.version.cuda is None:
            cause = f"torch {torch.__version__} is built without CUDA. Install a CUDA build"
        else:
            cause = f"its CUDA {torch.version.cuda} does not start. Update the driver, or install a torch that suits it"
        raise ResourceError(
            f"This machine has {counted(present, 'NVIDIA GPU')} that torch cannot use: {cause} "
            f"(https://pytorch.org/get-started). {on_cpu}"
        )
    if setting == "cuda":
        raise ResourceError(f"model.device is cuda, but no NVIDIA GPU is visible. {on_cpu}")
    return torch.device("cpu")


def nvidia_gpus() -> int:
    """Counts the GPUs that the driver sees, whatever torch can use."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return sum(line.startswith("GPU ") for line in listing.splitlines())


def warn_of_idle_gpus(device: torch.device, local_ranks: int) -> None:
    if device.type == "cuda" and (present := torch.cuda.device_count()) > local_ranks:
        program = ["-m", "moezoo"] if sys.argv[0].endswith(("moezoo", "__main__.py")) else sys.argv[:1]
        command = shlex.join(["torchrun", "--nproc-per-node", str(present), *program, *sys.argv[1:]])
        warn(f"Using {local_ranks} of {present} GPUs. To use all of them:\n  {command}")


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
