"""Runs each of the doctor's checks, and reports its result."""

import os
import platform
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from importlib.metadata import version
from itertools import islice
from statistics import median_high
from typing import TypeVar

import psutil
import torch
import torch.distributed as dist

from moezoo.console import size
from moezoo.distributed.links import Node, find_nodes
from moezoo.distributed.sync import barrier, exchange, on_rank_zero
from moezoo.distributed.world import World, joined, pick_device
from moezoo.doctor.compiler import HEADS, CompilerCheck, try_compiler
from moezoo.doctor.findings import gemm_flops, measure_network, named, rate, slow_links, slow_ranks, timed_dtype
from moezoo.errors import ResourceError, counted, some
from moezoo.hf.tensors import dtype_name
from moezoo.nn import backends

Value = TypeVar("Value")

DEADLINE = 45  # seconds from the start, at which the compiler is given up on; torch has loaded by the start
MIN_COMPILER_SECONDS = 10
GLOO_TIMEOUT = timedelta(seconds=20)


def examine(device_setting: str, pick_dtype: Callable[[torch.device], torch.dtype], tell: Callable[..., None]) -> None:
    """Runs the checks, on every rank. `tell(heading, text)` gets each line at once, so that a hang shows."""
    started = time.monotonic()
    tell("versions", versions := _versions())
    with _joined_on_any_device(device_setting) as (world, problems):
        nodes, device = find_nodes(), world.device
        dtype = on_rank_zero(lambda: pick_dtype(device))
        for other, place in _places(exchange(versions), nodes).items():
            if other != versions:
                problems.append(f"Other versions are installed{place}: {other}. Install the same on every node.")
        for name, place in _places(exchange(_device_name(device)), nodes).items():
            tell("device", f"{name}{place}")
        tell("ranks", f"{world.size} on {counted(len(nodes), 'node')}, in {dtype_name(dtype)}")
        problems += _check_speeds(world, nodes, dtype, tell)
        problems += _check_gloo(nodes, tell) if world.size > 1 else []
        problems += _check_backends(world, nodes, dtype, tell)
        seconds = max(MIN_COMPILER_SECONDS, started + DEADLINE - time.monotonic())
        problems += _check_compiler(world, nodes, dtype, tell, seconds)
        for problem in problems:
            tell("problem", problem)
        if not problems:
            tell("result", "no problem found")


@contextmanager
def _joined_on_any_device(device_setting: str) -> Iterator[tuple[World, list[str]]]:
    """Joins the ranks on their GPUs if all have one, or else on their CPUs. Also yields what kept any from its GPU."""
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


def _versions() -> str:
    parts = [f"moezoo {version('moezoo')}", f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    if torch.version.cuda:
        parts.append(f"CUDA {torch.version.cuda}")
        if torch.distributed.is_nccl_available():
            parts.append(f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}")
    return ", ".join(parts)


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        return f"{properties.name}, {size(properties.total_memory)}"
    name, threads = torch.cpu.get_capabilities().get("cpu_name", platform.machine()), torch.get_num_threads()
    return f"{name}, {counted(threads, 'thread')} a rank, {size(psutil.virtual_memory().total)}"


def _check_speeds(world: World, nodes: list[Node], dtype: torch.dtype, tell: Callable[..., None]) -> Iterator[str]:
    barrier()
    try:
        outcome: float | str = gemm_flops(world.device, dtype)
    except RuntimeError as error:  # as on a GPU that is full, or that this torch has no kernels for
        outcome = str(error).strip().partition("\n")[0]
    outcomes = exchange(outcome)
    flops = {rank: each for rank, each in enumerate(outcomes) if not isinstance(each, str)}
    native = timed_dtype(dtype, world.device)
    note = f" in {dtype_name(native)}, as {dtype_name(dtype)} would be emulated" * (native != dtype)
    for node in nodes:
        figures = (rate(flops[rank], "FLOP") if rank in flops else "fails" for rank in node.ranks)
        tell("GEMM", f"{named(node)}: {', '.join(figures)}{note}")
    yield from slow_ranks(flops, nodes, world.device.type)
    for fault, place in _places([each if isinstance(each, str) else "" for each in outcomes], nodes).items():
        if fault:
            yield f"A GEMM fails{place}: {fault}"
    if len(flops) < world.size:  # a collective would wait for the rank that failed
        return
    network = measure_network(world, nodes)
    for link in filter(None, [*network.within, network.across]):
        where = f"within {named(link.nodes[0])}" if len(link.nodes) == 1 else f"across {len(link.nodes)} nodes"
        tell("link", f"{where}: all-gather {rate(link.all_gather, 'B')}, all-to-all {rate(link.all_to_all, 'B')}")
    yield from slow_links(network, median_high(flops.values()))


def _check_gloo(nodes: list[Node], tell: Callable[..., None]) -> Iterator[str]:
    barrier()
    faults = {fault: place for fault, place in _places(exchange(try_gloo()), nodes).items() if fault}
    tell("gloo", f"the group for checkpoints {'fails' if faults else 'works'}")
    if faults:
        causes = " ".join(f"It fails{place}: {fault.rstrip('.')}." for fault, place in islice(faults.items(), 3))
        yield (
            f"Checkpoints need a gloo group. {causes} On every node, set GLOO_SOCKET_IFNAME to a network interface "
            "that reaches the others (ip addr lists them)."
        )


def try_gloo() -> str:
    """Sums over a new gloo group of all ranks, as a checkpoint needs beside NCCL. Returns the error's text, if any."""
    try:
        group = dist.new_group(backend="gloo", timeout=GLOO_TIMEOUT)
        dist.all_reduce(torch.ones(1), group=group)
        dist.destroy_process_group(group)
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0][:300] or type(error).__name__
    return ""


def _check_backends(world: World, nodes: list[Node], dtype: torch.dtype, tell: Callable[..., None]) -> Iterator[str]:
    device = world.device
    checks = {
        "experts": {name: backends.experts_work(name, device, dtype) for name in backends.backends(device, dtype)},
        "attention": {"SDPA": backends.sdpa_works(device, dtype, HEADS, 0.125)},
    }
    for heading, results in checks.items():
        line = ", ".join(f"{name} {'works' if works else 'fails'}" for name, works in results.items())
        for text, place in _places(exchange(line), nodes).items():
            tell(heading, f"{text}{place}")
            if "fails" in text:
                yield f"A path for {heading} fails{place}. Update torch and the driver."


def _check_compiler(
    world: World, nodes: list[Node], dtype: torch.dtype, tell: Callable[..., None], seconds: float
) -> Iterator[str]:
    """Tries the compiler on one rank of each node."""
    leaders = {rank: node.ranks[0] for node in nodes for rank in node.ranks}
    leads = leaders[world.rank] == world.rank
    tried = exchange(try_compiler(world.device, dtype_name(dtype), seconds) if leads else CompilerCheck(None))
    compilers = [tried[leaders[rank]] for rank in range(world.size)]
    words = {True: "works", False: "fails", None: "was not ready in time; run this again, as its work is cached"}
    for compiler, place in _places(compilers, nodes).items():
        if world.device.type == "cuda":
            tell(
                "attention", f"FlexAttention {words[compiler.flex] if compiler.works else 'needs the compiler'}{place}"
            )
        tell("compiler", f"torch.compile {words[compiler.works]}{place}")
        if compiler.works is False:
            yield (
                f"torch.compile cannot work{place}: {compiler.fault.rstrip('.')}. "
                "Put that right, or train more slowly with --set train.compile=false"
            )
        if compiler.flex is False:
            yield f"FlexAttention fails{place}, so training uses SDPA, which is slower. Update torch and the driver."


def _places(values: Sequence[Value], nodes: Sequence[Node]) -> dict[Value, str]:
    """Maps each distinct value to text such as " on host (rank 1)", which is empty if all ranks have that value."""
    places: dict[Value, list[str]] = {value: [] for value in values}
    for node in nodes:
        for value in {values[rank] for rank in node.ranks}:
            ranks = [rank for rank in node.ranks if values[rank] == value]
            is_whole = len(ranks) == len(node.ranks)
            places[value] += [named(node)] if is_whole else [named(Node(node.host, (rank,))) for rank in ranks]
    return {value: f" on {some(names)}" * (len(places) > 1) for value, names in places.items()}
