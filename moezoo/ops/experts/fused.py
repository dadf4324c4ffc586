"""One expert at a time, from gather to down projection, while its rows are in cache. For CPUs.

The shapes are those of `rows`.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from moezoo.ops.experts import rows as maths
from moezoo.ops.experts.rows import Rows, Stack
from moezoo.ops.experts.strategy import Tensors, empty_grads, empty_outputs, opaque
from moezoo.ops.gemm import gemm_dtype, matmul


class _OneExpert:
    def matmul(self, x_RI: Tensor, weight_IO: Tensor, onto_RO: Tensor | None = None) -> Tensor:
        if onto_RO is None:
            return matmul(x_RI, weight_IO)
        if gemm_dtype(x_RI.dtype, x_RI.device.type) != x_RI.dtype:
            return onto_RO.add_(matmul(x_RI, weight_IO))
        return onto_RO.addmm_(x_RI, weight_IO)

    def outer(self, dy_RO: Tensor, x_RI: Tensor) -> Tensor:
        return matmul(dy_RO.T, x_RI)


def padded_count(count: int) -> int:
    """oneDNN generates a kernel for each new bfloat16 shape, so counts are rounded up to one of few."""
    step = max(16, 2 ** (count.bit_length() - 5)) if count > 4 else 1
    return count + -count % step


def _groups(x_TD: Tensor, counts_E: Tensor) -> Iterator[tuple[int, slice, slice | Tensor]]:
    """Each expert that has rows, those rows, and the rows to compute: its own and the next few, as padding."""
    counts = counts_E.tolist()
    pads = gemm_dtype(x_TD.dtype, x_TD.device.type) == torch.bfloat16
    start, total = 0, sum(counts)
    for expert, count in enumerate(counts):
        if count:
            stop = start + (padded_count(count) if pads else count)
            computed = slice(start, stop) if stop <= total else torch.arange(start, stop) % total
            yield expert, slice(start, start + count), computed
        start += count


def _pick(tensors: Tensors, index: int | slice | Tensor) -> Tensors:
    return [None if x is None else x[index] for x in tensors]


def _forward(x_TD: Tensor, rows: Tensors, stack: Tensors, counts_E: Tensor) -> list[Tensor]:
    outputs = empty_outputs(x_TD, rows, stack)
    for expert, own, computed in _groups(x_TD, counts_E):
        results = maths.forward(_OneExpert(), x_TD, Rows(*_pick(rows, computed)), Stack(*_pick(stack, expert)))
        for output, result in zip(outputs, results, strict=True):
            output[own] = result[: own.stop - own.start]
    return outputs


def _backward(
    x_TD: Tensor,
    dy_TD: Tensor,
    rows: Tensors,
    stack: Tensors,
    counts_E: Tensor,
    saved: Tensors,
    trained: Sequence[bool],
) -> list[Tensor]:
    grads = empty_grads(x_TD, rows, stack, trained)
    for grad in grads[2:]:
        grad.index_fill_(0, (counts_E == 0).nonzero().flatten().to(grad.device), 0)
    for expert, own, computed in _groups(x_TD, counts_E):
        group, count = Rows(*_pick(rows, computed)), own.stop - own.start
        dy_RD = dy_TD.index_select(0, group.token_R)
        dy_RD[count:] = 0
        weights = Stack(*_pick(stack, expert))
        results = maths.backward(_OneExpert(), x_TD, dy_RD, group, weights, _pick(saved, computed), trained)
        for grad, result in zip(grads[:2], results[:2], strict=True):
            grad[own] = result[:count]
        for grad, result in zip(grads[2:], results[2:], strict=True):
            grad[expert] = result
    return grads


FUSED = opaque("fused_experts", _forward, _backward)
