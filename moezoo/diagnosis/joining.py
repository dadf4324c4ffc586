"""Joins the ranks on their GPUs if all can use one, or else on their CPUs, and tries the group that checkpoints use."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from moezoo.errors import ResourceError, some
from moezoo.parallel.devices import pick_device
from moezoo.parallel.world import World, joined

GLOO_TIMEOUT = timedelta(seconds=20)


@contextmanager
def joined_somehow(device_setting: str) -> Iterator[tuple[World, list[str]]]:
    """Yields the world, and a message for each cause that kept a rank from its GPU."""
    try:
        outcome = pick_device(device_setting).type
    except ResourceError as error:
        outcome = str(error)
    outcomes = [[socket.gethostname(), outcome]]
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        # Before there is a process group: ranks that chose NCCL would wait for ever for one that chose gloo.
        store, rank, size = next(dist.rendezvous("env://"))
        store.set(f"moezoo/doctor/{rank}", " ".join(outcomes[0]))
        outcomes = [store.get(f"moezoo/doctor/{other}").decode().split(" ", 1) for other in range(size)]
    hosts = {kind: {host for host, other in outcomes if other == kind} for _, kind in outcomes}
    faults = [f"On {some(hosts[kind])}: {kind}" for kind in hosts if kind not in ("cpu", "cuda")]
    if "cpu" in hosts and "cuda" in hosts:
        faults.append(f"No GPU is visible on {some(hosts['cpu'])}. Check the driver and CUDA_VISIBLE_DEVICES there.")
    with joined("cuda" if list(hosts) == ["cuda"] else "cpu") as world:
        yield world, [f"{fault} This report is of the CPUs." for fault in faults]


def try_gloo() -> str:
    """Sums over a new gloo group of all ranks, as a checkpoint needs beside NCCL. Returns the error's text, if any."""
    try:
        group = dist.new_group(backend="gloo", timeout=GLOO_TIMEOUT)
        dist.all_reduce(torch.ones(1), group=group)
        dist.destroy_process_group(group)
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0][:300] or type(error).__name__
    return ""
