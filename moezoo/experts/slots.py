"""Lays sorted rows out for `bmm`: a capacity common to all the experts, and then the overflow of the busy ones.

The number of slots depends only on the number of rows, so compiled code needs no new shape. An overflow is whole blocks
of slots. Two that are nearly equal are made equal, so that one launch takes both.

R rows, S slots, E experts, N blocks.
"""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, groupby

import numpy as np
import torch
from torch import Tensor


def slot_count(rows: int) -> int:
    return rows + rows // 4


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
        """The overflows, two of one size at a time. Any two things are at a constant stride."""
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


def choose_sizes(counts: list[int], *, batched: bool = True) -> list[int]:
    """Returns the capacity, the block and each expert's overflow. Unless `batched`, all rows are overflow."""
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
    """An idle slot has the row after the last."""
    counts_E, (capacity, _, *overflow) = np.array(counts), sizes
    rows, ends_E = sum(counts), counts_E.cumsum()
    lengths = np.array([capacity] * len(counts) + overflow)
    first_rows = np.concatenate([ends_E - counts_E, ends_E - counts_E + capacity])
    used = np.arange(lengths.sum()) + np.repeat(first_rows - (lengths.cumsum() - lengths), lengths)
    row_S = np.full(slot_count(rows), rows)
    row_S[: len(used)] = np.where(used < np.repeat(np.tile(ends_E, 2), lengths), used, rows)
    return torch.from_numpy(row_S)
