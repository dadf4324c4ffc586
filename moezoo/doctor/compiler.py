"""Tries `torch.compile`, and FlexAttention with it, in a process of its own: a compiler can crash or take minutes."""

import random
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from moezoo.kernels.compile import compile_apart, missing_compiler
from moezoo.nn.backends import flex_works

HEADS = ((4, 64), (2, 64), (2, 64))
_ANSWER = "moezoo: "  # compilers print too


class CompilerCheck(NamedTuple):
    """The outcome of trying torch.compile. None stands for a check that was not made, or ran out of time."""

    works: bool | None
    flex: bool | None = None
    fault: str = ""


def try_compiler(device: torch.device, dtype: str, seconds: float) -> CompilerCheck:
    if missing := missing_compiler(device.type):
        return CompilerCheck(False, fault=missing)
    # -P, so that a file of the user's in this folder does not stand in for a module.
    status, output = _run([sys.executable, "-P", "-m", __name__, str(device), dtype], seconds)
    answers = [line.removeprefix(_ANSWER) for line in output.splitlines() if line.startswith(_ANSWER)]
    if status:
        answers.append(f"its process ended with status {status}")
    if not answers:
        return CompilerCheck(None)
    if answers[0] != "True":
        return CompilerCheck(False, fault=answers[0])
    return CompilerCheck(True, answers[1] == "True" if answers[1:] else None)


def _run(command: list[str], seconds: float) -> tuple[int | None, str]:
    """Runs a command, and returns its exit status (None if time ran out) and its output so far."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process, status = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL), None
        try:
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(seconds)
        finally:
            if status is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        child.terminate()  # not killed, so that a compiler removes its half-written file
                process.kill()
                process.wait()
        output.seek(0)
        return status, output.read()


def _wave(x: Tensor, factor: float) -> Tensor:
    return (x * factor).sin()


def _compile_something(device: torch.device) -> str:
    factor = random.uniform(1, 2)  # a kernel from the cache would prove nothing
    try:
        x = torch.linspace(0, 1, 64, device=device)
        agrees = torch.allclose(compile_apart(_wave)(x, factor), _wave(x, factor), atol=1e-4)
    except Exception as error:  # whatever a compiler raises
        lines = str(error).strip().splitlines() or [type(error).__name__]
        return " ".join([lines[0], *[line for line in lines[1:] if "error:" in line][:1]])[:300]
    return "True" if agrees else "compiled code gives wrong results"


def _answer(device: torch.device, dtype: torch.dtype) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    print(f"{_ANSWER}{(answer := _compile_something(device))}", flush=True)
    if answer == "True" and device.type == "cuda":
        print(f"{_ANSWER}{flex_works(device, dtype, HEADS, 0.125)}", flush=True)


if __name__ == "__main__":
    _answer(torch.device(sys.argv[1]), getattr(torch, sys.argv[2]))
