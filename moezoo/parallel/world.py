"""The processes of a run: one, or those that `torchrun` started."""

import atexit
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from moezoo.parallel.devices import pick_device, warn_of_idle_gpus

# Ranks wait for each other through a download or an export, which for a large model takes far longer than a step.
_TIMEOUT = timedelta(hours=3)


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
def joined(device_setting: str) -> Iterator[World]:
    """Uses the caller's process group, or makes one. That lasts until exit, as a script may start another run."""
    device = pick_device(device_setting)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    warn_of_idle_gpus(device, local_size)
    if not dist.is_initialized():
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            yield World(device)
            return
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
        # Gloo's threads need the GIL to release the last collective's tensors. One that asks for it after the
        # interpreter has begun to shut down aborts the process.
        atexit.register(time.sleep, 0.5)
    atexit.unregister(_leave)  # after an error it would wait for ranks that are still in a collective
    yield World(device, dist.get_rank(), dist.get_world_size(), local_size)
    atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
