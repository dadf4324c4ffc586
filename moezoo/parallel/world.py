"""The processes of a run: one, or those that `torchrun` started."""

import atexit
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from moezoo.parallel.devices import pick_device, warn_of_idle_gpus
from moezoo.parallel.threads import share_of_cores
from moezoo.ranks import together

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
