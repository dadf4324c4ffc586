"""Gives the stand-in's operators their values, beneath torch's dispatcher, where no program sees a difference.

Torch's own CUDA code runs first. It checks devices, dtypes and strides, picks a kernel, and lays the results out, but
launches nothing. The CPU's operator then fills those results, in the same memory. A CUDA graph records that second half
with its addresses, and replays it. races.py is told what each launch reads and writes.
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
from no_gpu.races import Races, Touch, touches, touches_of_kernel, touches_of_operator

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
    is_computing = False  # whether the CPU's operators now do the card's work
    recording: list[Callable[[], object]] | None = None

    def __init__(self, driver: Driver, races: Races) -> None:
        self._driver, self._races = driver, races

    def launch(self, work: Callable[[], object]) -> None:
        if self.depth:  # a part of an operator whose values are computed whole
            return
        if self.recording is not None and torch.cuda.is_current_stream_capturing():
            self.recording.append(work)
        else:
            self._compute(work)

    def _compute(self, work: Callable[[], Any]) -> Any:
        self.is_computing = True
        try:
            return _plainly(work)
        finally:
            self.is_computing = False

    def _touch(self, name: object, find: Callable[[], list[Touch]]) -> None:
        if touched := _plainly(find):
            self.launch(partial(self._races.on_stream, name, touched))

    def launch_kernel(self, executor: Any, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self._touch(executor.fn.__name__, partial(touches_of_kernel, executor.arg_names, args, kwargs))
        self.launch(_plainly(partial(_bound, run, args, kwargs)))

    def call_on_host(self, operator: Any, own: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._races.watches_host and not (self.depth or self.is_computing):
            self._races.on_host(operator, _plainly(partial(touches_of_operator, operator, args, kwargs)))
        return own.call_boxed(keys, *_as_declared(operator, args), **kwargs)

    def call(self, operator: Any, own: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        args = _as_declared(operator, args)
        if self.depth:
            return own.call_boxed(keys, *args, **kwargs)
        if self._driver.strays:
            raise RuntimeError(f"Before {operator}, a CUDA kernel was launched whose values the simulation lacks.")
        function = CUDA_ONLY.get(operator, operator)
        if operator not in CUDA_ONLY and torch.Tag.nondeterministic_seeded in operator.tags:
            function = _seeded(operator, tree_leaves((args, kwargs)))
        # This comes first, as a blocking copy waits for itself.
        self._touch(operator, partial(touches_of_operator, operator, args, kwargs))
        self.depth = 1
        self._driver.mute(True)
        try:
            results = own.call_boxed(keys, *args, **kwargs)
        finally:
            self.depth = 0
            self._driver.mute(False)
        if not operator._schema.name.endswith("_"):  # an `out` may have got its size only now
            self._touch(operator, partial(touches, tree_leaves(results), writes=True))
        targets = [] if operator._schema.is_mutable else _plainly(partial(on_host, tree_leaves(results)))
        self.launch(partial(_fill, targets, _plainly(partial(_bound, function, args, kwargs))))
        return results

    def read(self, operator: Any, own: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs an operator whose result or its shape depends on values, and for which the host therefore waits."""
        self._touch(operator, partial(touches_of_operator, operator, args, kwargs))
        torch.cuda.current_stream().synchronize()
        values = self._compute(lambda: _bound(operator, args, kwargs)())
        results = tree_map(lambda x: _uploaded(x, args[0].device) if isinstance(x, Tensor) else x, values)
        self._touch(operator, partial(touches, tree_leaves(results), writes=True))
        return results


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
        keys = [key for key in ("CUDA", "CPU") if _HAS_KERNEL(full_name, key) or rest == "copy_"]
        if space != "aten" or name in _LEFT_ALONE or not keys:
            continue
        operator = getattr(getattr(torch.ops.aten, name), overload or "default")
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        run = card.read if waits and name != "index" else card.call  # indexing waits only for a mask, in `nonzero`
        for key in [] if operator.is_view else keys:
            own = torch.library.get_kernel(operator, key)
            kernel = partial(card.call_on_host if key == "CPU" else run, operator, own)
            with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
                chosen = kernel if key == "CPU" else _REWRITTEN.get(operator, kernel)
                library.impl(operator, chosen, key, with_keyset=True, allow_override=True)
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
    card = _Card(driver, Races(driver))
    warnings.filterwarnings("ignore", "Can't initialize NVML")
    _LIBRARIES.append(_take_over_operators(card))
    _record_graphs(card)
    _replace_nccl()
    interpret_triton(card.launch_kernel)
