"""Gives the stand-in's operators their values, beneath torch's dispatcher, where no program sees a difference.

Torch's own CUDA code runs first. It checks devices, dtypes and strides, picks a kernel, and lays the results out, but
launches nothing. The CPU's operator then fills those results, in the same memory. A CUDA graph records that second half
with its addresses, and replays it.
"""

import threading
import warnings
import zlib
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from no_gpu.driver import Driver
from no_gpu.kernels import CUDA_ONLY, interpret_triton

# These move no values, or only by a plain copy, which the stand-in makes.
_LEFT_ALONE = {"empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to", "_efficientzerotensor"}
_LEFT_ALONE |= {"_fused_sdp_choice"}
# Torch's own code would pass on a number wrapped in a CUDA tensor, which cannot enter Python.
_REWRITTEN = {torch.ops.aten.pow.Scalar: lambda _, base, x: x.new_full((), base, dtype=torch.result_type(base, x)) ** x}
_HAS_KERNEL = torch._C._dispatch_has_kernel_for_dispatch_key


def on_host(value: Any) -> Any:
    """Returns a CPU tensor at a CUDA tensor's address. Like a kernel's pointer, it does not keep the memory alive."""
    if isinstance(value, list | tuple):
        return type(value)(map(on_host, value))
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not (isinstance(value, Tensor) and value.is_cuda):
        return None if isinstance(value, torch.Generator) else value
    own, cpu = value.untyped_storage(), torch.device("cpu")
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), cpu, own.nbytes())
    return torch.empty(0, dtype=value.dtype, device=cpu).set_(
        storage, value.storage_offset(), value.shape, value.stride()
    )


class _Card(threading.local):
    depth = 0  # of calls into torch's own CUDA code, in this thread
    recording: list[Callable[[], object]] | None = None

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def launch(self, work: Callable[[], object]) -> None:
        if self.depth:  # a part of an operator whose values are computed whole
            return
        if self.recording is not None and torch.cuda.is_current_stream_capturing():
            self.recording.append(work)
        else:
            _plainly(work)

    def call(self, operator: Any, own: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        args = _as_declared(operator, args)
        if self.depth:
            return own.call_boxed(keys, *args, **kwargs)
        if self._driver.strays:
            raise RuntimeError(f"Before {operator}, a CUDA kernel was launched whose values the simulation lacks.")
        function = CUDA_ONLY.get(operator, operator)
        if operator not in CUDA_ONLY and torch.Tag.nondeterministic_seeded in operator.tags:
            function = _seeded(operator, tree_leaves((args, kwargs)))
        self.depth = 1
        self._driver.mute(True)
        try:
            results = own.call_boxed(keys, *args, **kwargs)
        finally:
            self.depth = 0
            self._driver.mute(False)
        targets = [] if operator._schema.is_mutable else _plainly(partial(on_host, tree_leaves(results)))
        self.launch(partial(_fill, targets, _plainly(partial(_bound, function, args, kwargs))))
        return results

    def read(self, operator: Any, own: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs an operator whose result or its shape depends on values, and for which the host therefore waits."""
        torch.cuda.current_stream().synchronize()
        values = _plainly(lambda: _bound(operator, args, kwargs)())
        return tree_map(lambda value: _uploaded(value, args[0].device) if isinstance(value, Tensor) else value, values)


def _plainly(work: Callable[[], Any]) -> Any:
    """Hides the simulation's own operators from autograd, autocast, the profiler and Python's modes."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        return work()


def _bound(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Callable[[], Any]:
    return partial(function, *on_host(args), **{name: on_host(value) for name, value in kwargs.items()})


def _fill(targets: list[Any], compute: Callable[[], Any]) -> None:
    """A function of `CUDA_ONLY` may leave out the last results, which only its backward would read."""
    for target, value in zip(targets, tree_leaves(compute()), strict=False):
        if isinstance(target, Tensor) and target.numel() and value is not None:
            target.copy_(value.view(target.shape))


def _uploaded(value: Tensor, device: torch.device) -> Tensor:
    result = torch.empty(value.shape, dtype=value.dtype, device=device)
    _plainly(lambda: on_host(result).copy_(value))
    return result


def _as_declared(operator: Any, args: tuple[Any, ...]) -> Any:
    """Python gets a number where C++ had wrapped one in a tensor, and the way back takes only tensors."""
    like = next((each for each in args if isinstance(each, Tensor)), None)
    return [
        torch.tensor(value, dtype=_dtype_of_number(like, value), device="cpu")
        if like is not None and isinstance(value, int | float) and str(argument.type) == "Tensor"
        else value
        for value, argument in zip(args, operator._schema.arguments, strict=False)
    ]


def _dtype_of_number(like: Tensor, number: float) -> torch.dtype:
    """A kernel does not round a number to 16 bits, and a tensor with dimensions decides the result's dtype."""
    dtype = torch.result_type(like, number)
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 and like.ndim else dtype


def _seeded(operator: Any, arguments: list[Any]) -> Callable[..., Any]:
    """Draws on the CPU, from the state of the CUDA generator, which torch's own code then advances."""
    usual = torch.cuda.default_generators[torch.cuda.current_device()]
    generator = next((each for each in arguments if isinstance(each, torch.Generator)), usual)
    seed = zlib.crc32(generator.get_state().numpy().tobytes())

    def draw(*args: Any, **kwargs: Any) -> Any:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return operator(*args, **kwargs)

    return draw


def _take_over_operators(card: _Card) -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if space != "aten" or name in _LEFT_ALONE or not (_HAS_KERNEL(full_name, "CUDA") or rest == "copy_"):
            continue
        operator = getattr(getattr(torch.ops.aten, name), overload or "default")
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        run = card.read if waits and name != "index" else card.call  # indexing waits only for a mask, in `nonzero`
        if not operator.is_view:
            with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
                kernel = partial(run, operator, torch.library.get_kernel(operator, "CUDA"))
                library.impl(operator, _REWRITTEN.get(operator, kernel), "CUDA", with_keyset=True, allow_override=True)
    return library


def _record_graphs(card: _Card) -> None:
    graph: Any = torch.cuda.CUDAGraph
    begin, end, replay = graph.capture_begin, graph.capture_end, graph.replay

    def capture_begin(self: Any, *args: Any, **kwargs: Any) -> None:
        begin(self, *args, **kwargs)
        card.recording = self.work = []

    def capture_end(self: Any) -> None:
        card.recording = None
        end(self)

    def run(self: Any) -> None:
        replay(self)
        for work in self.work:
            card.launch(work)

    graph.capture_begin, graph.capture_end, graph.replay = capture_begin, capture_end, run


def _replace_nccl() -> None:
    """Gloo carries the collectives. As with NCCL, such a group refuses tensors on the host."""
    start = dist.init_process_group

    @wraps(start)
    def init_process_group(backend: str | None = None, *args: Any, **kwargs: Any) -> None:
        start("cuda:gloo" if backend == "nccl" else backend, *args, **kwargs)

    dist.init_process_group = init_process_group


_LIBRARIES: list[torch.library.Library] = []  # a registration lasts as long as its library


def simulate(driver: Driver) -> None:
    card = _Card(driver)
    warnings.filterwarnings("ignore", "Can't initialize NVML")
    _LIBRARIES.append(_take_over_operators(card))
    _record_graphs(card)
    _replace_nccl()
    interpret_triton(lambda run, args, kwargs: card.launch(_plainly(partial(_bound, run, args, kwargs))))
