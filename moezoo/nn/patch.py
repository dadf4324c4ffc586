"""Training a few rows of a frozen parameter: tokens of an embedding, or experts of a stack.

T tokens, D hidden size, K experts per token, E experts, N rows that are trained, V vocab, O outputs.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moezoo.experts.rows import Projection, Stack
from moezoo.experts.stacks import over_stacks
from moezoo.nn.experts import Options, make_stack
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
    """Holds the trained experts of a layer as a second stack, beside the frozen one. Their biases stay frozen."""

    down: Patch

    def __init__(self, stacks: Mapping[str, Tensor], ids: Sequence[int]) -> None:
        super().__init__()
        for name, stack in stacks.items():
            self.add_module(name, Patch(stack, ids, Role.TUNED_EXPERTS))
        self.first = 0  # of the experts that this rank computes

    def forward(
        self, x_TD: Tensor, weights_TK: Tensor, experts_TK: Tensor, options: Options, parameters: Sequence[Any], *_: Any
    ) -> Tensor:
        """Takes the place of `run_experts`, for experts that have no LoRA."""
        frozen, count = make_stack(options, parameters, x_TD.dtype), len(parameters[1])
        slots = {expert - self.first: slot for slot, expert in enumerate(self.down.ids)}
        places = [expert % count for expert in slots]  # another rank's expert gets no rows here, so any bias will do

        def projection(patch: Any, bias_EO1: Tensor | None) -> Projection:
            bias_NO1 = None if bias_EO1 is None else bias_EO1[_sent(places, x_TD.device)]
            return Projection(patch.stacked(), bias_EO1=bias_NO1)

        gate_up, down = map(projection, self.children(), (frozen.gate_up.bias_EO1, frozen.down.bias_EO1))
        tuned = Stack(gate_up, down, options.activation)
        slot_of = [slots.get(expert, -1) for expert in range(count)]
        slots_TK = _sent([*slot_of, -1], x_TD.device)[experts_TK]  # the last is for another rank's experts
        choices = experts_TK.masked_fill(slots_TK >= 0, -1), slots_TK
        return over_stacks(x_TD, weights_TK, choices, (frozen, tuned), strategy=options.strategy)


def _sent(numbers: list[int], device: torch.device) -> Tensor:
    return torch.tensor(numbers, device="cpu").to(device, non_blocking=True)
