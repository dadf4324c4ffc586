"""Expert parallelism: each rank keeps some of a layer's experts, and rows travel to them and back by all-to-all.

T tokens, K experts per token, R = T * K rows sent, S rows received, D hidden size, E experts, P ranks, N = E / P.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from moezoo.experts import combine, inverse, sort_by_expert
from moezoo.nn.experts import Experts, Options, Run
from moezoo.nn.moe import Moe

SPARE_ROWS = 2  # of zeros, after those received: the compiler would treat no row, and one, as cases of their own


def divide_experts(moe: Moe, mesh: DeviceMesh) -> None:
    """Splits the stacks, and their LoRA, along the experts. Tuned ones stay with the block, as they fall unevenly."""
    if moe.tuned:
        moe.tuned.first = mesh.get_local_rank() * moe.router.spec.experts // mesh.size()
    for module in moe.experts.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            share = distribute_tensor(parameter.detach(), mesh, [Shard(0)], src_data_rank=None)
            setattr(module, name, nn.Parameter(share, parameter.requires_grad))
    moe.dispatch = partial(AllToAllRoute, moe.router.spec.experts, mesh.get_group())


class AllToAllRoute:
    """Sends one micro-batch's rows to the ranks that hold their experts. Recomputation uses it again."""

    def __init__(self, count: int, group: dist.ProcessGroup, experts_TK: Tensor) -> None:
        self.experts_TK, self._group = experts_TK, group
        self._order_R, sent_E = sort_by_expert(experts_TK, count)
        self._row_TK = inverse(self._order_R, experts_TK)
        received_PN = torch.empty_like(sent_E)
        dist.all_to_all_single(received_PN, sent_E, group=group)
        self._sent, self._received = self._split_sizes(torch.stack([sent_E, received_PN]).view(2, group.size(), -1))
        slot_S = torch.repeat_interleave(received_PN, output_size=sum(self._received))
        self._expert_S1 = nn.functional.pad(slot_S % (count // group.size()), (0, SPARE_ROWS))[:, None]

    def __call__(self, x_TD: Tensor, weights_TK: Tensor, experts: Experts, strategy: str, run: Run) -> Tensor:
        def run_locally(x: Tensor, weights: Tensor, choices: Tensor, options: Options, parameters: Any) -> Tensor:
            return run(x, weights, choices, options, [None if each is None else each.to_local() for each in parameters])

        x_SD = _Move.apply(x_TD, self._spread, self._collect)
        weight_S1 = _Move.apply(weights_TK, self._spread_weights, self._collect_weights)
        y_SD = experts(x_SD, weight_S1, self._expert_S1, strategy, run_locally)
        return _Move.apply(y_SD, self._collect, self._spread)

    def _split_sizes(self, counts_2PN: Tensor) -> list[list[int]]:
        return counts_2PN.sum(dim=-1).tolist()  # the layer's one wait for the device

    def _spread(self, x_TD: Tensor) -> Tensor:
        return self._there(x_TD.index_select(0, self._order_R // self._row_TK.shape[1]))

    def _collect(self, y_SD: Tensor) -> Tensor:
        return combine(self._back(y_SD), self._row_TK)

    def _spread_weights(self, weights_TK: Tensor) -> Tensor:
        return self._there(weights_TK.flatten()[self._order_R, None])

    def _collect_weights(self, weight_S1: Tensor) -> Tensor:
        return self._back(weight_S1)[self._row_TK, 0]

    def _there(self, x_RD: Tensor) -> Tensor:
        x_SD = x_RD.new_empty(len(self._expert_S1), x_RD.shape[1])
        x_SD[-SPARE_ROWS:] = 0
        dist.all_to_all_single(x_SD[:-SPARE_ROWS], x_RD, self._received, self._sent, self._group)
        return x_SD

    def _back(self, y_SD: Tensor) -> Tensor:
        y_RD = y_SD.new_empty(len(self._order_R), y_SD.shape[1])
        dist.all_to_all_single(y_RD, y_SD[:-SPARE_ROWS].contiguous(), self._sent, self._received, self._group)
        return y_RD


class _Move(torch.autograd.Function):
    """A linear map, given with its transpose. Autograd's own transpose of a gather is a scatter-add."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, move: Callable[[Tensor], Tensor], transpose: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.transpose = transpose
        return move(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(grad), None, None
