"""Runs one side of one case in a process of its own, and measures it."""

import ctypes
import json
import math
import multiprocessing
import os
import re
import signal
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import psutil

from benchmark.cases import Case
from moezoo.cli import tune

Result = TypeVar("Result")


@dataclass
class Run:
    first_loss: float
    computed: float  # tokens, for each of the data's
    trained: int  # parameters
    settings: str
    warm_up: tuple[float, float]  # seconds from the start of the process to the start, and the end, of its first step
    seconds: list[float]
    peak: int  # bytes, while stepping
    profile: dict[str, float]  # seconds of one further step, by operator


def apart(function: Callable[..., Result], *arguments: Any) -> Result:
    """Calls a function in a new process, tuned as the command line tunes its own. Both sides run so."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(sender, function, arguments))
    process.start()
    sender.close()
    try:
        outcome = receiver.recv()
    except EOFError:
        process.join()
        faults = {-signal.SIGALRM: TimeoutError, -signal.SIGKILL: MemoryError}
        raise faults.get(process.exitcode or 0, RuntimeError)(f"the process ended with {process.exitcode}") from None
    process.join()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _serve(sender: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    tune()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, this is the process to end
    try:
        sender.send(function(*arguments))
    except Exception as error:
        sender.send(error if isinstance(error, MemoryError) else RuntimeError(traceback.format_exc()))


def write_inputs(*arguments: Any) -> dict[str, Any]:
    from benchmark import inputs

    return inputs.write(*arguments)


def describe(device: str) -> dict[str, str]:
    import peft
    import torch
    import transformers

    import moezoo
    from moezoo.load.api import compute_dtype

    if device == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        features = torch.cpu.get_capabilities()
        hardware = (
            f"{features['cpu_name']}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
        )
    return {
        "hardware": hardware,
        "dtype": str(compute_dtype(moezoo.Recipe.load("lora"), torch.device(device))).removeprefix("torch."),
        "versions": ", ".join(f"{module.__name__} {module.__version__}" for module in (torch, transformers, peft)),
    }


def run(
    side: str,
    case: Case,
    inputs: dict[str, Any],
    device: str,
    dtype: str,
    steps: int,
    profile: bool,
    patience: float | None,
) -> Run:
    """`side` is "moezoo" or a variant of the peer. A step that takes over `patience` seconds ends the process."""
    import torch

    from benchmark import sides
    from moezoo.errors import ResourceError

    batches = json.loads(Path(inputs["folder"], "batches.json").read_text())
    work = [batches[start : start + case.micro_batches] for start in range(0, len(batches), case.micro_batches)]
    outcomes, seconds, untimed = [], [], case.warm_up_steps
    try:
        build = sides.ours if side == "moezoo" else lambda *arguments: sides.peer(*arguments, side)  # type: ignore[call-arg]
        step, model, settings = build(case, inputs, device, dtype)
        ready = time.time() - psutil.Process().create_time()
        _reset_peak(device)
        for micro_batches in work[: untimed + steps]:
            before = time.perf_counter()
            signal.alarm(math.ceil(patience or 0))
            outcomes.append(step(micro_batches))
            signal.alarm(0)
            if device == "cuda":
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - before)
    except (torch.OutOfMemoryError, ResourceError) as error:
        raise (MemoryError(str(error)) if "of memory" in str(error) else error) from None
    warm_up, peak = (ready, ready + seconds[0]), peak_memory(device)
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    by_operator: Counter[str] = Counter()
    if profile:
        with torch.profiler.profile() as trace:
            step(work[-1])
        for event in trace.key_averages():
            microseconds = event.self_device_time_total if device == "cuda" else event.self_cpu_time_total
            if device == "cpu" or (
                event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
            ):
                by_operator["compiled regions" if "CompiledFxGraph" in event.key else event.key] += microseconds / 1e6
    computed = sum(tokens for _, tokens in outcomes[untimed:]) / (steps * case.tokens * case.micro_batches)
    costliest: dict[str, float] = dict(by_operator.most_common())
    return Run(outcomes[0][0], computed, trained, settings, warm_up, seconds[untimed:], peak, costliest)


def _reset_peak(device: str) -> None:
    """Leaves out what loading held and let go."""
    import torch

    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory(device: str) -> int:
    import torch

    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
