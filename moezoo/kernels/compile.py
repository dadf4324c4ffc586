"""How `torch.compile` is called, what happens if it fails, and how code steers what a compiled graph saves."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, wraps
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.profiler import record_function
from torch.utils.checkpoint import checkpoint

from moezoo.console import warn

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {
    "triton.mix_order_reduction": False,  # it guards on the number of rows, and so would compile again as they vary
    "combo_kernels": True,  # on a GPU, independent kernels share a launch, as the casts of LoRA's factors do
    # On a GPU, each part of a concatenation is written by the kernel that makes it. The alternative is a kernel of the
    # whole's shape, which reads the parts' inputs again.
    "max_pointwise_cat_inputs": 0,
    "max_complex_pointwise_cat_inputs": 0,
}


@cache
def missing_compiler(device_type: str) -> str | None:
    """Names what `torch.compile` needs on this device and cannot find."""
    compiler = os.environ.get("CXX") or {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    if shutil.which(compiler) is None:
        return f"no C++ compiler was found ({compiler})"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "the C++ compiler lacks Python's headers (python3-dev)"
    if device_type == "cuda" and find_spec("triton") is None:
        return "Triton is not installed"
    return None


def compile_apart(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a copy of a function, whole. Graphs are cached on the code object, so each caller needs its own."""
    from torch._functorch import config
    from torch._inductor import list_options

    copy = FunctionType(function.__code__.replace(), function.__globals__, argdefs=function.__defaults__)
    options: dict[str, Any] = {name: _OPTIONS[name] for name in _OPTIONS.keys() & list_options()}  # by torch's version
    options |= getattr(function, "inductor_options", {})
    compiled = torch.compile(copy, fullgraph=True, dynamic=False, options=options)

    @wraps(copy)
    def call(*arguments: Any) -> Any:
        # Backward compiles now, where a failure can still be handled, and not in the middle of a backward pass.
        with config.patch(force_non_lazy_backward_lowering=True):
            return compiled(*arguments)

    return call


def fusing_gemms(function: Function) -> Function:
    """Has Inductor write a function's GEMMs itself on a GPU, so that it can fuse their gathers and scatters in."""
    vars(function)["inductor_options"] = {"triton.native_matmul": True, "combo_kernels": False}
    return function


def is_compiler_error(error: Exception) -> bool:
    """Tells a failure to compile from an error of the code that was compiled, such as running out of memory."""
    return isinstance(error, torch._dynamo.exc.TorchDynamoException) or _is_limit(error)


def _is_limit(error: Exception) -> bool:
    return isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit)


def cause_of(error: Exception) -> str:
    """Returns the first line of the error that the compiler met."""
    inner = getattr(error, "inner_exception", error)
    return f"{type(inner).__name__}: {str(inner).strip().partition(chr(10))[0]}"


class Compiler:
    """Compiles the regions of a run. A failure is raised, or if there is an `on_failure`, passed to it once.

    After that, and once a region has as many graphs as Dynamo allows, a call with no graph runs eagerly. One that has
    a graph still uses it, because recomputation must save the same tensors as the forward pass did.
    """

    def __init__(self, on_failure: Callable[[Exception], None] | None = None) -> None:
        self.on_failure, self.has_failed = on_failure, False
        self._compiled: dict[object, Callable[..., Any]] = {}
        self.is_off = False  # if set, which is safe only between steps, every call runs eagerly

    def once(self, function: Callable[..., Any], kind: object = None) -> Callable[..., Any]:
        """Compiles a function once for all its callers of one kind."""
        if (function, kind) not in self._compiled:
            self._compiled[function, kind] = self.for_any_length(function)
        return self._compiled[function, kind]

    def for_training(self, function: Callable[..., Any], kind: object = None) -> Callable[..., Any]:
        """Does as `once`, but runs eagerly without gradients, as evaluation would not repay more graphs."""
        compiled = self.once(function, kind)
        return lambda *inputs: (compiled if torch.is_grad_enabled() else function)(*inputs)

    def for_any_length(
        self, function: Callable[..., Any], eager: Callable[..., Any] | None = None
    ) -> Callable[..., Any]:
        """Compiles one graph for any length of the tensors among the arguments, or in tuples among them.

        `eager` stands in for a function that would be wasteful uncompiled, and is never recomputed.
        """
        compiled, at_limit = compile_apart(function), False
        from_cache = eager or torch._dynamo.run(compiled.__wrapped__)  # type: ignore[attr-defined]

        def call(*arguments: Any) -> Any:
            nonlocal at_limit
            rows = list(_rows_in(arguments))
            if self.is_off or any(len(argument) < 2 for argument in rows):  # no row, or one, would get its own graph
                return (eager or function)(*arguments)
            for argument in rows:
                torch._dynamo.maybe_mark_dynamic(argument, 0)
            if not (self.has_failed or at_limit):
                try:
                    return compiled(*arguments)
                except Exception as error:
                    if at_limit := _is_limit(error):
                        warn(f"{function.__name__} has too many graphs, so new shapes run eagerly.", any_rank=True)
                    elif self.on_failure and is_compiler_error(error):
                        self.has_failed = True
                        self.on_failure(error)
                    else:
                        raise
            return from_cache(*arguments)

        return call


def _rows_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, tuple):
        for each in value:
            yield from _rows_in(each)
    elif isinstance(value, Tensor) and value.ndim:
        yield value


# What a graph saves for backward, and what recomputation may skip.


def not_kept(function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """Calls a cheap function whose result, when compiled, is recomputed in backward instead of saved."""
    return checkpoint(function, *inputs, use_reentrant=False) if torch.compiler.is_compiling() else function(*inputs)


def not_before(x: Tensor, after: Tensor) -> Tensor:
    """Returns `x`, for a backward pass that recomputes something from it.

    The compiler would merge that work with its twin in forward, and then save the result. A copy that it cannot see
    through, and cannot make until `after` exists, keeps the two apart.
    """
    return _opaque_copy(x, after) if torch.compiler.is_compiling() else x


@torch.library.custom_op("moezoo::opaque_copy", mutates_args=())
def _opaque_copy(x: Tensor, after: Tensor) -> Tensor:
    return x.clone()


_opaque_copy.register_fake(lambda x, after: torch.empty_like(x))


def force_save(x: Tensor) -> Tensor:
    """Makes the compiler save this intermediate itself, and not something larger to compute it from."""
    if torch.compiler.is_compiling():
        _opaque_write(x)
    return x


@torch.library.custom_op("moezoo::opaque_write", mutates_args=["x"])
def _opaque_write(x: Tensor) -> None:
    """Does nothing, which the compiler cannot know."""


IS_OUTPUT_WANTED = ContextVar("is_output_wanted", default=True)  # read inside operators, so no graph depends on it


def output_unwanted() -> AbstractContextManager[None]:
    """Skips the down projection and leaves the experts' output undefined."""
    return set_within(IS_OUTPUT_WANTED, False)


@contextmanager
def set_within(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


# The parts of a step, as a profile names them. Compiled code has no marks.

EXPERTS, ATTENTION, LOSS, OPTIMIZER, COMMUNICATION, DATA, REST = PARTS = (
    "experts",
    "attention",
    "loss",
    "optimizer",
    "communication",
    "waiting for data",
    "the rest",
)
STEP = "step"
MARK = "moezoo: "  # begins the name of each range in a trace


def marked(part: str) -> AbstractContextManager[object]:
    return nullcontext() if torch.compiler.is_compiling() else record_function(MARK + part)
