"""Compiles a block's regions once, for every layer and every number of tokens."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

from moezoo.nn.block import EAGER, Block, Regions


@cache
def missing_compiler(device_type: str) -> str | None:
    """What `torch.compile` needs on this device and cannot find."""
    compiler = os.environ.get("CXX") or {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    if shutil.which(compiler) is None:
        return f"no C++ compiler was found ({compiler})"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "the C++ compiler lacks Python's headers (python3-dev)"
    if device_type == "cuda" and find_spec("triton") is None:
        return "Triton is not installed"
    return None


def compile_blocks(blocks: Iterable[Block]) -> None:
    regions = Regions(*map(_compile, EAGER))
    for block in blocks:
        block.training_regions = regions


def _compile(region: Callable[..., Any]) -> Callable[..., Any]:
    # Graphs are cached on the code object, eight at most. With a copy, each model in a process gets its own eight.
    compiled = torch.compile(FunctionType(region.__code__.replace(), region.__globals__), fullgraph=True, dynamic=False)

    def call(block: Block, *by_token: torch.Tensor) -> Any:
        for tensor in by_token:
            torch._dynamo.mark_dynamic(tensor, 0)
        return compiled(block, *by_token)

    return call
