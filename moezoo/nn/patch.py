"""Training a few rows of a frozen parameter: tokens of an embedding, or experts of a stack.

T tokens, D hidden size, K experts per token, E experts, N rows that are trained, V vocab.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moezoo.ops.experts.part import part_of_experts
from moezoo.ops.experts.rows import Stack
from moezoo.ops.gemm import matmul


class Patch(nn.Module):
    """Its `values` stand in for the rows `ids` of a weight, which keeps its own unchanged."""

    def __init__(self, weight: Tensor, ids: Sequence[int]) -> None:
        super().__init__()
        self.ids = list(ids)
        self.values = nn.Parameter(weight.new_empty(len(ids), *weight.shape[1:], dtype=torch.float32))

    def over(self, weight_VD: Tensor) -> Tensor:
        ids_N = torch.tensor(self.ids, device=weight_VD.device)
        return weight_VD.index_copy(0, ids_N, self.values.to(weight_VD.dtype))

    def over_lookup(self, x_TD: Tensor, input_ids_T: Tensor) -> Tensor:
        is_row_TN = input_ids_T[:, None] == torch.tensor(self.ids, device=x_TD.device)
        return torch.where(is_row_TN.any(dim=1, keepdim=True), matmul(is_row_TN.to(x_TD.dtype), self.values), x_TD)


class TunedExperts(nn.Module):
    """The trained experts of a layer, as a second stack. Calling it takes the place of `run_experts`."""

    def __init__(self, gate_up: Tensor, down: Tensor, ids: Sequence[int]) -> None:
        super().__init__()
        self.gate_up, self.down = Patch(gate_up, ids), Patch(down, ids)
        self.first = 0  # of the experts that this rank computes

    def forward(self, x_TD: Tensor, weights_TK: Tensor, experts_TK: Tensor, strategy: str, *others: Any) -> Tensor:
        gate_up, down, *_ = others[-1]
        slots = {expert - self.first: slot for slot, expert in enumerate(self.down.ids)}
        slots_TK = torch.tensor([slots.get(expert, -1) for expert in range(len(down))], device=x_TD.device)[experts_TK]

        def run(chosen_TK: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
            stack = Stack(gate_up, None, None, down, None, None)
            return part_of_experts(x_TD, weights_TK, chosen_TK, stack, strategy=strategy)

        frozen_TD = run(experts_TK.masked_fill(slots_TK >= 0, -1), gate_up, down)
        return frozen_TD + run(slots_TK, self.gate_up.values, self.down.values)
