"""`moezoo train` as a rank under torchrun, watched: it notes the paths, the plan and the memory at each step.

The arguments are the device, the file for the notes, the step at which to be killed (or 0), and the command's own.
"""

import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

from moezoo import cli
from moezoo.cli import tune


def join(device: str) -> None:
    """moezoo makes no process group for a single rank, so this makes one, and tries the collectives of a step on it."""
    import torch
    import torch.distributed as dist

    from moezoo.distributed.world import TIMEOUT, pick_device

    if device == "cuda":
        if int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count():
            # NCCL refuses two ranks on one card, unless it takes them for two hosts.
            os.environ |= {"NCCL_HOSTID": f"rank-{os.environ['RANK']}", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        torch.cuda.set_device(pick_device(device))
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=TIMEOUT)
    size = dist.get_world_size()
    sent, received = torch.ones(size, device=device), torch.zeros(size, device=device)
    dist.all_reduce(sent)
    dist.all_to_all_single(received, sent)
    if received.tolist() != [size] * size:
        raise RuntimeError(f"{dist.get_backend()} summed {size} ones to {received.tolist()}")


def watch(notes: Path, fatal_step: int) -> None:
    import torch
    import torch.distributed as dist

    from moezoo.hf.tensors import DTYPES
    from moezoo.nn.backends import backends
    from moezoo.train.step import Trainer

    take_step, taken = Trainer.step, []

    def step(trainer: Trainer, number: int, *arguments: Any) -> dict[str, Any]:
        if number == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)
        metrics, job = take_step(trainer, number, *arguments), trainer.job
        device, peak = job.world.device, job.plan.peak
        taken.append(number)
        seen = {
            "backend": dist.get_backend(),
            "ranks": job.world.size,
            "steps_taken": taken,
            "paths": ["compiled" if job.model.may_compile else "eager", *job.paths],
            "has_grouped_gemms": "grouped" in backends(device, DTYPES[job.recipe.model.dtype]),
            # A GPU's measured peak is that of its tensors, and a CPU's that of the whole process.
            "planned_gib": (peak.total - peak.overhead * (device.type == "cuda")) / 2**30,
            "reserved_gib": torch.cuda.max_memory_reserved(device) / 2**30 if device.type == "cuda" else None,
        }
        if job.world.rank == 0:
            notes.write_text(json.dumps(seen))
        return metrics

    Trainer.step = step  # type: ignore[method-assign, assignment]


if __name__ == "__main__":
    device, notes, fatal_step, *sys.argv[1:] = sys.argv[1:]
    tune()  # before torch is imported
    join(device)
    watch(Path(notes), int(fatal_step))
    cli.main()
