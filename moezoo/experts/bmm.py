"""One `bmm` at a capacity common to all experts, and a few more for the overflow. For GPUs where `grouped_mm` loops.

The sorted rows move into slots, whose layout stays on the host. The number of slots depends only on the number of rows,
so compiled code sees no new shape. Slots past the last expert's hold anything, and nothing reads them.

S slots, N blocks of overflow. The other shapes are those of `rows`.
"""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, groupby

import numpy as np
import torch
from torch import Tensor

from moezoo.experts.rows import filled, traced
from moezoo.kernels.compile import IS_OUTPUT_WANTED
from moezoo.kernels.gemm import gemm_dtype
from moezoo.quant import FORMATS

SHORT_SIDE = 64  # a matrix with such a side is cheap to copy for each block, so all overflow takes one launch


def slot_count(rows: int) -> int:
    return rows + rows // 4


def choose_sizes(counts: list[int], *, batched: bool = True) -> list[int]:
    """Returns the capacity, the block and each expert's overflow. Unless `batched`, all rows are overflow.

    An overflow is whole blocks. Two that are nearly equal are made equal, so that one launch takes both.
    """
    rows, experts = sum(counts), len(counts)
    block = 2 ** (max(1, rows // (4 * experts)).bit_length() - 1)  # so that rounding up to it always fits
    busiest_first = sorted(range(experts), key=lambda expert: -counts[expert])

    def overflow(capacity: int) -> list[int]:
        sizes = [-(-max(0, count - capacity) // block) * block for count in counts]
        waiting = None
        for expert in busiest_first:
            if waiting is not None and sizes[expert] and sizes[waiting] - sizes[expert] <= 2 * block:
                sizes[expert], waiting = sizes[waiting], None
            else:
                waiting = expert
        return sizes

    capacities = sorted(set(counts)) if batched else []
    fitting = bisect_left(capacities, True, key=lambda each: experts * each + sum(overflow(each)) > slot_count(rows))
    if fitting:
        return [capacities[fitting - 1], block, *overflow(capacities[fitting - 1])]
    return [0, block, *(count + -count % block for count in counts)]


def row_of_each_slot(counts: list[int], sizes: list[int]) -> Tensor:
    """Returns the row that each slot holds, which for an idle slot is the row after the last."""
    counts_E, (capacity, _, *overflow) = np.array(counts), sizes
    rows, ends_E = sum(counts), counts_E.cumsum()
    lengths = np.array([capacity] * len(counts) + overflow)
    first_rows = np.concatenate([ends_E - counts_E, ends_E - counts_E + capacity])
    used = np.arange(lengths.sum()) + np.repeat(first_rows - (lengths.cumsum() - lengths), lengths)
    row_S = np.full(slot_count(rows), rows)
    row_S[: len(used)] = np.where(used < np.repeat(np.tile(ends_E, 2), lengths), used, rows)
    return torch.from_numpy(row_S)


@torch.library.custom_op("moezoo::bmm_experts_slots", mutates_args=())
def _arrange(order_R: Tensor, counts_E: Tensor, storage: str) -> tuple[Tensor, Tensor]:
    counts = counts_E.tolist()
    sizes = choose_sizes(counts, batched=not FORMATS[storage].has_own_gemm)  # there is no bmm in 8 bits
    return row_of_each_slot(counts, sizes).to(order_R.device, non_blocking=True), counts_E.new_tensor(sizes)


@_arrange.register_fake
def _(order_R: Tensor, counts_E: Tensor, storage: str) -> tuple[Tensor, Tensor]:
    return order_R.new_empty(slot_count(order_R.shape[0])), counts_E.new_empty(2 + counts_E.shape[0])


@dataclass(frozen=True)
class Batch:
    """Experts at a constant stride, whose slots are at a constant stride too."""

    experts: slice
    count: int
    start: int
    stride: int
    size: int  # the slots of each

    def of(self, x_SI: Tensor) -> Tensor:
        step, offset = x_SI.stride(0), int(x_SI.storage_offset())
        strides = self.stride * step, step, x_SI.stride(1)
        return x_SI.as_strided((self.count, self.size, x_SI.shape[1]), strides, offset + self.start * step)


class Slots:
    def __init__(self, sizes: tuple[int, ...], device: torch.device) -> None:
        self.capacity, self.block, *self.overflow = sizes
        self._device, experts = device, len(self.overflow)
        self.common = Batch(slice(None), experts, 0, self.capacity, self.capacity)
        self._starts = list(accumulate(self.overflow, initial=experts * self.capacity))
        self.blocks = Batch(slice(None), sum(self.overflow) // self.block, self._starts[0], self.block, self.block)

    @cached_property
    def pairs(self) -> list[Batch]:
        """Batches the overflows two of one size at a time, as any two have a constant stride."""
        pairs, size_of = [], self.overflow.__getitem__
        for size, group in groupby(sorted(filter(size_of, range(len(self.overflow))), key=size_of), size_of):
            experts = list(group)
            for index in range(0, len(experts), 2):
                first, last = experts[index], experts[min(index + 1, len(experts) - 1)]
                chosen, stride = slice(first, last + 1, last - first or 1), self._starts[last] - self._starts[first]
                pairs.append(Batch(chosen, 1 + (last > first), self._starts[first], stride or size, size))
        return pairs

    @cached_property
    def expert_N(self) -> Tensor:
        """The expert of each block of the overflow."""
        blocks_E = np.array(self.overflow) // self.block
        return torch.from_numpy(np.repeat(np.arange(len(blocks_E)), blocks_E)).to(self._device, non_blocking=True)

    @cached_property
    def owns_EN(self) -> Tensor:
        return self.expert_N == torch.arange(len(self.overflow), device=self._device)[:, None]


slots_of = lru_cache(256)(Slots)  # a layer's GEMMs share them, forward and backward


def _slots(sizes: Tensor, x_SI: Tensor) -> Slots:
    return slots_of(tuple(sizes.tolist()), x_SI.device)


def _by_blocks(slots: Slots, *sides: int) -> bool:
    return min(sides) <= SHORT_SIDE and len(slots.pairs) > 2


@torch.library.custom_op("moezoo::bmm_experts_matmul", mutates_args=["y_SO"])
def _matmul(y_SO: Tensor, x_SI: Tensor, weight_EIO: Tensor, sizes: Tensor, adds: bool, is_output: bool) -> None:
    if not is_output or IS_OUTPUT_WANTED.get():
        _multiply(y_SO, x_SI, weight_EIO, sizes, adds)


@torch.library.custom_op("moezoo::bmm_experts_folded", mutates_args=["y_SO"])
def _folded(
    y_SO: Tensor, x_SJ: Tensor, lora_SA: Tensor, weight_EIO: Tensor, factor_EAO: Tensor, sizes: Tensor, is_output: bool
) -> None:
    if not is_output or IS_OUTPUT_WANTED.get():
        _multiply(y_SO, *filled(x_SJ, lora_SA, weight_EIO, factor_EAO), sizes, adds=False)


def _multiply(y_SO: Tensor, x_SI: Tensor, weight_EIO: Tensor, sizes: Tensor, adds: bool) -> None:
    slots, weight_EIO = _slots(sizes, x_SI), weight_EIO.to(x_SI.dtype)
    products = [(slots.common, weight_EIO)] * bool(slots.capacity)
    if _by_blocks(slots, *weight_EIO.shape[1:]):
        products.append((slots.blocks, weight_EIO.index_select(0, slots.expert_N)))
    else:
        products += [(pair, weight_EIO[pair.experts]) for pair in slots.pairs]
    for batch, weight in products:
        if adds:
            batch.of(y_SO).baddbmm_(batch.of(x_SI), weight)
        else:
            torch.bmm(batch.of(x_SI), weight, out=batch.of(y_SO))


@torch.library.custom_op("moezoo::bmm_experts_outer", mutates_args=())
def _outer(dy_SO: Tensor, x_SI: Tensor, sizes: Tensor) -> Tensor:
    slots = _slots(sizes, x_SI)
    grad_EOI = torch.bmm(slots.common.of(dy_SO).mT, slots.common.of(x_SI))
    if _by_blocks(slots, *grad_EOI.shape[1:]):
        grad_NOI = torch.bmm(slots.blocks.of(dy_SO).mT, slots.blocks.of(x_SI))
        grad_EOI.flatten(1).addmm_(slots.owns_EN.to(x_SI.dtype), grad_NOI.flatten(1))
    else:
        for pair in slots.pairs:
            grad_EOI[pair.experts].baddbmm_(pair.of(dy_SO).mT, pair.of(x_SI))
    return grad_EOI


_outer.register_fake(lambda dy, x, sizes: x.new_empty(sizes.shape[0] - 2, dy.shape[1], x.shape[1]))


class _Batched:
    def __init__(self, sizes: Tensor, is_output: bool) -> None:
        self._sizes, self._is_output = sizes, is_output
        self.counts_E = sizes[2:]

    def matmul(self, x_SI: Tensor, weight_EIO: Tensor, onto_SO: Tensor | None = None) -> Tensor:
        wide_SI = _in_gemm_dtype(x_SI)
        y_SO = wide_SI.new_empty(x_SI.shape[0], weight_EIO.shape[-1]) if onto_SO is None else _in_gemm_dtype(onto_SO)
        _matmul(y_SO, wide_SI, weight_EIO, self._sizes, onto_SO is not None, self._is_output)
        return y_SO.to(x_SI.dtype)

    def folded(self, x_SJ: Tensor, lora_SA: Tensor, weight_EIO: Tensor, factor_EAO: Tensor) -> Tensor:
        y_SO = x_SJ.new_empty(x_SJ.shape[0], weight_EIO.shape[-1])
        _folded(y_SO, x_SJ, lora_SA, weight_EIO, factor_EAO, self._sizes, self._is_output)
        return y_SO

    def outer(self, dy_SO: Tensor, x_SI: Tensor) -> Tensor:
        return _outer(_in_gemm_dtype(dy_SO), _in_gemm_dtype(x_SI), self._sizes)


def _in_gemm_dtype(x: Tensor) -> Tensor:
    return x.to(gemm_dtype(x.dtype, x.device.type))


BMM = traced(_Batched, reads_counts=True, arrange=_arrange)
