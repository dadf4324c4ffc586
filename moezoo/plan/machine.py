"""The devices that a plan is for: a kind of GPU by its published figures, or those that are here."""

import re
import tomllib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import psutil
import torch

from moezoo.distributed.links import Links, measure_links
from moezoo.distributed.memory import CUDA_CONTEXT, free_memory
from moezoo.distributed.sync import exchange
from moezoo.distributed.world import World
from moezoo.errors import UsageError, suggest
from moezoo.kernels.compile import missing_compiler
from moezoo.kernels.gemm import native_dtype

GPUS_A_NODE = 8
_ACROSS_NODES = 25e9  # bytes a second: 200 Gbit/s for each GPU
_HOST_GBS = 25  # over PCIe 4
_UNKNOWN = "rtx4090-24g"  # whose speeds stand in for those of any other card
_REPORTED = 0.98  # of the memory that a card is sold with
_A_CORE = {torch.bfloat16: 0.25, torch.float32: 0.1}  # TFLOP/s, roughly, as a GPU's peak counts them
_A_CPU = {"memory_gbs": 10, "link_gbs": 1}


@dataclass(frozen=True)
class Machine:
    name: str  # of a device
    is_gpu: bool
    dtype: torch.dtype  # the fastest that it computes in
    compiles: bool
    memory: int  # of a device. On a CPU, of the node, whose ranks share it
    flops: float
    bandwidth: float  # of its memory
    links: Links
    host_link: float  # from pinned memory
    host_memory: int | None = None  # of a node, if known
    ranks: int = 1
    local_size: int = 1

    @property
    def room(self) -> int:
        """The bytes of memory that one rank may use."""
        return self.memory // (1 if self.is_gpu else self.local_size)

    @property
    def nodes(self) -> int:
        return self.ranks // self.local_size

    def within(self, gib: float | str) -> Self:
        """Applies `train.max_memory_gib`."""
        if isinstance(gib, str):
            return self
        return replace(self, memory=min(self.memory, int(gib * 2**30) * (1 if self.is_gpu else self.local_size)))

    def less(self, room: float, host: float = 0) -> Self:
        """Returns what is left when each rank uses so many bytes of its device, and each node so many of its host."""
        memory = max(1, self.memory - int(room) * (1 if self.is_gpu else self.local_size))
        return replace(self, memory=memory, host_memory=self.host_memory and max(1, self.host_memory - int(host)))

    def sized(self, ranks: int, nodes: int | None = None) -> Self:
        """Returns a cluster of these devices, by default on the fewest equal nodes of up to eight GPUs."""
        fewest = -(-ranks // GPUS_A_NODE) if self.is_gpu else 1
        nodes = nodes or next(count for count in range(fewest, ranks + 1) if ranks % count == 0)
        if ranks % nodes:
            raise UsageError(f"{ranks} devices do not divide among {nodes} nodes. --gpus counts those of all nodes.")
        return replace(self, ranks=ranks, local_size=ranks // nodes)


@cache
def gpus() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_name("gpus.toml").read_text())


def figures_of(device_name: str) -> dict[str, Any] | None:
    return next((figures for figures in gpus().values() if re.search(figures["device"] + r"\b", device_name)), None)


def published(name: str) -> Machine:
    """Describes a card by its name, or by its memory alone, as in "16g"."""
    if sized := re.fullmatch(r"([1-9][0-9]{0,3}(?:\.[0-9]+)?) ?(?:g|gb|gib)?", name := name.lower()):
        name, figures = f"a {sized[1]} GB card", gpus()[_UNKNOWN] | {"gib": _REPORTED * float(sized[1])}
    elif not (figures := gpus().get(name, {})):
        raise UsageError(f"--gpu cannot be {name}. {suggest(name, gpus())} For any other card, give its memory: 16g.")
    return Machine(
        name,
        True,
        getattr(torch, str(figures.get("dtype", "bfloat16"))),
        True,
        int(figures["gib"] * 2**30),
        *_speeds(figures),
    )


def here(device: torch.device) -> Machine:
    """Describes one local device, with the memory that this process has or can still get."""
    host = free_memory(torch.device("cpu")) + psutil.Process().memory_info().rss
    dtype, compiles = native_dtype(device), not missing_compiler(device.type)
    if device.type != "cuda":
        figures = _A_CPU | {"tflops": _A_CORE[dtype] * torch.get_num_threads()}
        return Machine("cpu", False, dtype, compiles, host, *_speeds(figures), host)
    name, memory = torch.cuda.get_device_name(device), free_memory(device) + CUDA_CONTEXT
    return Machine(name, True, dtype, compiles, memory, *_speeds(figures_of(name) or gpus()[_UNKNOWN]), host)


def of_world(world: World, *, measure: bool) -> Machine:
    """Describes the run's devices by the least memory that any of them has. Every rank calls, and gets the same."""
    each = exchange(here(world.device))
    least: dict[str, Any] = {key: min(getattr(m, key) for m in each) for key in ("memory", "host_memory", "compiles")}
    machine = replace(each[0], ranks=world.size, local_size=min(exchange(world.local_size)), **least)
    if not measure:
        return machine
    within, across = measure_links(world)
    return replace(machine, links=Links(within or machine.links.within, across or machine.links.across))


def _speeds(figures: dict[str, Any]) -> tuple[float, float, Links, float]:
    # A ring reaches about half of a link's rating.
    links = Links(figures["link_gbs"] * 0.5e9, _ACROSS_NODES)
    return figures["tflops"] * 1e12, figures["memory_gbs"] * 1e9, links, figures.get("host_gbs", _HOST_GBS) * 1e9
