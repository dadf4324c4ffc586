"""Whether `torch.compile` can work here, and the one way in which it is called."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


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


def not_kept(function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """Compiled, backward works out this cheap result again, even where a GEMM's gradient needs it."""
    return checkpoint(function, *inputs, use_reentrant=False) if torch.compiler.is_compiling() else function(*inputs)


def not_before(x: Tensor, after: Tensor) -> Tensor:
    """`x`, for a backward pass that works something out from it again.

    The compiler would merge that work with its twin in forward, and then save the result. A copy that it cannot see
    through, and cannot make until `after` exists, keeps the two apart.
    """
    return _opaque_copy(x, after) if torch.compiler.is_compiling() else x


@torch.library.custom_op("moezoo::opaque_copy", mutates_args=())
def _opaque_copy(x: Tensor, after: Tensor) -> Tensor:
    return x.clone()


_opaque_copy.register_fake(lambda x, after: torch.empty_like(x))


def compile_apart(function: Callable[..., Any], *, dynamic: bool | None) -> Callable[..., Any]:
    """Compiles a copy, whole. Graphs are cached on the code object, eight at most, so each caller needs its own."""
    copy = FunctionType(function.__code__.replace(), function.__globals__)
    return torch.compile(copy, fullgraph=True, dynamic=dynamic)


def compile_by_row(function: Callable[..., Any]) -> Callable[..., Any]:
    """One graph for any size of the first dimension of the tensor arguments. All other sizes are fixed."""
    compiled = compile_apart(function, dynamic=False)

    def call(*arguments: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.ndim:
                torch._dynamo.maybe_mark_dynamic(argument, 0)
        return compiled(*arguments)

    return call
