"""Training a few rows of a frozen parameter: tokens of an embedding, or experts of a stack.

T tokens, D hidden size, K experts per token, E experts, N rows that are trained, V vocab.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moezoo.experts.rows import Projection, Stack
from moezoo.experts.stacks import over_stacks
from moezoo.nn.experts import Options
from moezoo.nn.roles import Role
from moezoo.ops.gemm import matmul


class Patch(nn.Module):
    """Holds trainable `values` that stand in for the rows `ids` of a frozen weight.

    They are held as one matrix, so that FSDP cuts even a single expert evenly among all ranks.
    """

    def __init__(self, weight: Tensor, ids: Sequence[int], role: Role = Role.TUNED_TOKENS) -> None:
        super().__init__()
        self.ids, self.roles = list(ids), {"values": role}
        self.values = nn.Parameter(weight.new_empty(len(ids), *weight.shape[1:], dtype=torch.float32).flatten(0, -2))

    def over(self, weight_VD: Tensor) -> Tensor:
        return weight_VD.index_copy(0, _sent(self.ids, weight_VD.device), self.values.to(weight_VD.dtype))

    def over_lookup(self, x_TD: Tensor, input_ids_T: Tensor) -> Tensor:
        is_row_TN = input_ids_T[:, None] == _sent(self.ids, x_TD.device)
        return torch.where(is_row_TN.any(dim=1, keepdim=True), matmul(is_row_TN.to(x_TD.dtype), self.values), x_TD)

    def stacked(self) -> Tensor:
        return self.values.unflatten(0, (len(self.ids), -1))


class TunedExperts(nn.Module):
    """Holds the trained experts of a layer as a second stack, beside the frozen one."""

    def __init__(self, gate_up: Tensor, down: Tensor, ids: Sequence[int]) -> None:
        super().__init__()
        self.gate_up, self.down = (Patch(stack, ids, Role.TUNED_EXPERTS) for stack in (gate_up, down))
        self.first = 0  # of the experts that this rank computes

    def forward(
        self, x_TD: Tensor, weights_TK: Tensor, experts_TK: Tensor, options: Options, parameters: Sequence[Any]
    ) -> Tensor:
        """Takes the place of `run_experts`, for experts that have no LoRA."""
        frozen = Stack(Projection(parameters[0]), Projection(parameters[1]), options.activation, options.storage)
        tuned = Stack(Projection(self.gate_up.stacked()), Projection(self.down.stacked()), options.activation)
        slots = {expert - self.first: slot for slot, expert in enumerate(self.down.ids)}
        slots_TK = _sent([slots.get(expert, -1) for expert in range(len(parameters[1]))], x_TD.device)[experts_TK]
        choices = experts_TK.masked_fill(slots_TK >= 0, -1), slots_TK
        return over_stacks(x_TD, weights_TK, choices, (frozen, tuned), strategy=options.strategy)


def _sent(numbers: list[int], device: torch.device) -> Tensor:
    return torch.tensor(numbers, device="cpu").to(device, non_blocking=True)
