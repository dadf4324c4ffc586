"""One expert at a time, from gather to down projection, while its rows are in cache.

For CPUs, and for GPUs on which it beats `bmm`. The shapes are those of `rows`.
"""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from moezoo.experts import rows as maths
from moezoo.experts.rows import PER_PROJECTION, Backend, Pass, Rows, Stack, stack_of
from moezoo.kernels.compile import IS_OUTPUT_WANTED
from moezoo.kernels.gemm import avoids_mkl, gemm_dtype, matmul, padded_count, prefers_onednn
from moezoo.quant.format import OneMatrix

Task = TypeVar("Task")

MAX_WORKERS = 4  # they share the GIL between operators
MIN_COST = 2**24  # multiply-adds in the mean task, below which handing it over costs more than it gains
_INPUTS = "Tensor x, Tensor?[] rows, Tensor?[] stack, str activation, str storage, Tensor counts"
_FORWARD = f"({_INPUTS}) -> Tensor[]"
_BACKWARD = f"({_INPUTS}, Tensor dy, Tensor[] saved, bool[] trained) -> Tensor[]"


class _OneExpert(OneMatrix):
    def __init__(self, grads: Sequence[Tensor] = ()) -> None:
        self._grads = iter(grads)  # where each `outer` goes, in the order of the calls

    def outer(self, dy_RO: Tensor, x_RI: Tensor) -> Tensor:
        grad_OI = next(self._grads)
        is_native = grad_OI.dtype == x_RI.dtype == gemm_dtype(x_RI.dtype, x_RI.device.type)
        if is_native and not avoids_mkl(dy_RO.T, x_RI):
            return torch.mm(dy_RO.T, x_RI, out=grad_OI)
        return grad_OI.copy_(matmul(dy_RO.T, x_RI))


class _Group(NamedTuple):
    expert: int
    size: int
    own: slice  # its rows
    computed: slice | Tensor  # those, and the next few as padding


def _each_expert(function: Callable[[_Group], None], x_TD: Tensor, stack: Stack, counts_E: Tensor) -> None:
    """Calls `function` for every expert that has rows."""
    counts, groups = counts_E.tolist(), []
    # A GPU's launches must stay on the caller's thread, which holds the device and the stream.
    row_cost = stack.gate_up.weight_EOI[0].numel() * x_TD.is_cpu
    is_narrow = gemm_dtype(x_TD.dtype, "cpu") == torch.bfloat16 or stack.format.has_own_gemm
    pads = x_TD.is_cpu and (is_narrow or prefers_onednn(row_cost))  # wherever oneDNN multiplies
    start, total = 0, sum(counts)
    for expert, count in enumerate(counts):
        if count:
            stop = start + (padded_count(count) if pads else count)
            computed = slice(start, stop) if stop <= total else torch.arange(start, stop) % total
            groups.append(_Group(expert, count, slice(start, start + count), computed))
        start += count
    run_all(function, groups, [group.size * row_cost for group in groups])


def run_all(function: Callable[[Task], None], tasks: Sequence[Task], costs: Sequence[int]) -> None:
    """Calls `function` on each task, in any order and with no autograd, each on a share of the CPU's threads.

    One expert's operators are small. Spread over all threads, they spend much of their time on dispatch and on waiting
    for each other, and their rows leave one core's cache for another's.
    """

    def run(task: Task) -> None:
        with torch.inference_mode():  # which holds for one thread only
            function(task)

    threads = torch.get_num_threads() if torch.backends.openmp.is_available() else 1
    workers = max(count for count in range(1, MAX_WORKERS + 1) if threads % count == 0)
    if workers == 1 or sum(costs) < max(MIN_COST * len(costs), workers * max(costs, default=1)):
        for task in tasks:
            function(task)
        return
    largest_first = sorted(range(len(tasks)), key=lambda index: -costs[index])
    list(_pool(workers, threads, os.getpid()).map(run, (tasks[index] for index in largest_first)))


@cache
def _pool(workers: int, threads: int, process: int) -> ThreadPoolExecutor:
    """Starts the workers, once for each process, as threads do not survive a fork."""
    pool, all_started = ThreadPoolExecutor(workers, "moezoo-experts"), threading.Barrier(workers)

    def start(_: int) -> None:
        torch.get_num_threads()  # a thread's first call sets its count from the default, so it must come first
        torch.set_num_threads(threads // workers)
        all_started.wait()

    list(pool.map(start, range(workers)))
    torch.set_num_threads(threads)  # a count is the calling thread's own, but also becomes the default for new ones
    return pool


def _pick(tensors: Sequence[Tensor | None], index: int | slice | Tensor) -> list[Any]:
    return [None if x is None else x[index] for x in tensors]


def _one_expert(stack: Stack, expert: int) -> Stack:
    return stack_of(_pick(stack.tensors(), expert), stack.activation, stack.storage)


def _forward(x_TD: Tensor, rows: Rows, stack: Stack, counts_E: Tensor) -> list[Tensor]:
    outputs, is_wanted = _empty_outputs(x_TD, rows, stack), IS_OUTPUT_WANTED.get()
    function, first = (maths.forward, 0) if is_wanted else (maths.before_output, 1)
    codes = stack.format.encode(x_TD)

    def compute(group: _Group) -> None:
        weights = _one_expert(stack, group.expert)
        results = function(_OneExpert(), x_TD, Rows(*_pick(rows, group.computed)), weights, codes)
        for output, result in zip(outputs[first:], results[first:], strict=True):
            output[group.own] = result[: group.size]

    _each_expert(compute, x_TD, stack, counts_E)
    return outputs


def _backward(
    x_TD: Tensor, rows: Rows, stack: Stack, counts_E: Tensor, dy_TD: Tensor, saved: list[Tensor], trained: list[bool]
) -> list[Tensor]:
    grads = _empty_grads(x_TD, rows, stack, trained)
    down = 2 + sum(trained[:PER_PROJECTION])  # backward reaches its gradients first
    for idle in (counts_E == 0).nonzero().flatten().tolist():
        for grad in grads[2:]:
            grad[idle] = 0

    def compute(group: _Group) -> None:
        mine, weights = Rows(*_pick(rows, group.computed)), _one_expert(stack, group.expert)
        dy_RD = dy_TD.index_select(0, mine.token_R)
        dy_RD[group.size :] = 0
        gemm = _OneExpert(_pick(grads[down:] + grads[2:down], group.expert))
        results = maths.backward(gemm, x_TD, dy_RD, mine, weights, _pick(saved, group.computed), trained)
        for grad, result in zip(grads[:2], results[:2], strict=True):
            grad[group.own] = result[: group.size]

    _each_expert(compute, x_TD, stack, counts_E)
    return grads


def _empty_outputs(x_TD: Tensor, rows: Rows, stack: Stack, *_: Any) -> list[Tensor]:
    ranks = [0 if each.a_EAI is None else each.a_EAI.shape[1] for each in (stack.gate_up, stack.down)]
    widths = x_TD.shape[1], stack.gate_up.weight_EOI.shape[1], *ranks
    return [x_TD.new_empty(rows.token_R.shape[0], width) for width in widths]


def _empty_grads(x_TD: Tensor, rows: Rows, stack: Stack, *others: Any) -> list[Tensor]:
    by_row, trained = [x_TD.new_empty(rows.token_R.shape[0], width) for width in (x_TD.shape[1], 1)], others[-1]
    return by_row + [x.new_empty(x.shape) for x, wanted in zip(stack.tensors(), trained, strict=True) if wanted]


def _operator(name: str, schema: str, function: Pass, shapes: Pass) -> Pass:
    """Hides a pass from the compiler. A custom operator takes no named tuples, so they cross it as lists."""

    def from_lists(inner: Pass) -> Pass:
        return lambda x, rows, tensors, activation, storage, *others: inner(
            x, Rows(*rows), stack_of(tensors, activation, storage), *others
        )

    operator = torch.library.custom_op(f"moezoo::{name}", from_lists(function), mutates_args=(), schema=schema)
    operator.register_fake(from_lists(shapes))
    return lambda x, rows, stack, *others: operator(
        x, list(rows), stack.tensors(), stack.activation, stack.storage, *others
    )


FUSED = Backend(
    _operator("fused_experts_forward", _FORWARD, _forward, _empty_outputs),
    _operator("fused_experts_backward", _BACKWARD, _backward, _empty_grads),
    reads_counts=True,
)
