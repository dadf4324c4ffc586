"""One `bmm` at a capacity common to all experts, and a few more for the overflow. For GPUs where `grouped_mm` loops.

The rows move into the S slots that `slots` lays out, whose sizes stay on the host. Slots past the last expert's hold
anything, and nothing reads them. N blocks of overflow; the other shapes are those of `rows`.
"""

import torch
from torch import Tensor

from moezoo.experts.room import filled
from moezoo.experts.slots import Slots, choose_sizes, row_of_each_slot, slot_count, slots_of
from moezoo.experts.strategy import traced
from moezoo.ops.gemm import gemm_dtype
from moezoo.ops.recomputing import IS_OUTPUT_WANTED
from moezoo.storage import MULTIPLIED

THIN = 64  # a matrix with a side this short is cheap to copy for each block, so that all overflow takes one launch


@torch.library.custom_op("moezoo::bmm_experts_slots", mutates_args=())
def _arrange(order_R: Tensor, counts_E: Tensor, storage: str) -> tuple[Tensor, Tensor]:
    counts = counts_E.tolist()
    sizes = choose_sizes(counts, batched=storage not in MULTIPLIED)  # there is no bmm in 8 bits
    return row_of_each_slot(counts, sizes).to(order_R.device, non_blocking=True), counts_E.new_tensor(sizes)


@_arrange.register_fake
def _(order_R: Tensor, counts_E: Tensor, storage: str) -> tuple[Tensor, Tensor]:
    return order_R.new_empty(slot_count(order_R.shape[0])), counts_E.new_empty(2 + counts_E.shape[0])


@torch.library.custom_op("moezoo::bmm_experts_matmul", mutates_args=["y_SO"])
def _matmul(y_SO: Tensor, x_SI: Tensor, weight_EIO: Tensor, sizes: Tensor, adds: bool, is_output: bool) -> None:
    if not is_output or IS_OUTPUT_WANTED.get():
        _multiply(y_SO, x_SI, weight_EIO, sizes, adds)


@torch.library.custom_op("moezoo::bmm_experts_folded", mutates_args=["y_SO"])
def _folded(y_SO: Tensor, x_SJ: Tensor, weight_EIO: Tensor, factor_EAO: Tensor, sizes: Tensor) -> None:
    _multiply(y_SO, x_SJ, filled(weight_EIO, factor_EAO), sizes, adds=False)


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


def _slots(sizes: Tensor, x_SI: Tensor) -> Slots:
    return slots_of(tuple(sizes.tolist()), x_SI.device)


def _by_blocks(slots: Slots, *sides: int) -> bool:
    return min(sides) <= THIN and len(slots.pairs) > 2


class _Batched:
    def __init__(self, sizes: Tensor, is_output: bool) -> None:
        self._sizes, self._is_output = sizes, is_output
        self.counts_E = sizes[2:]

    def matmul(self, x_SI: Tensor, weight_EIO: Tensor, onto_SO: Tensor | None = None) -> Tensor:
        wide_SI = _widened(x_SI)
        y_SO = wide_SI.new_empty(x_SI.shape[0], weight_EIO.shape[-1]) if onto_SO is None else _widened(onto_SO)
        _matmul(y_SO, wide_SI, weight_EIO, self._sizes, onto_SO is not None, self._is_output)
        return y_SO.to(x_SI.dtype)

    def folded(self, x_SJ: Tensor, weight_EIO: Tensor, factor_EAO: Tensor) -> Tensor:
        y_SO = x_SJ.new_empty(x_SJ.shape[0], weight_EIO.shape[-1])
        _folded(y_SO, x_SJ, weight_EIO, factor_EAO, self._sizes)
        return y_SO

    def outer(self, dy_SO: Tensor, x_SI: Tensor) -> Tensor:
        return _outer(_widened(dy_SO), _widened(x_SI), self._sizes)


def _widened(x: Tensor) -> Tensor:
    return x.to(gemm_dtype(x.dtype, x.device.type))


BMM = traced(_Batched, reads_counts=True, arrange=_arrange)
