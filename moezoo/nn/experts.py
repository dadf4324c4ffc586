"""The weights of a layer's routed experts, and their LoRA.

T tokens, D hidden size, E experts, K experts per token, F expert width, A LoRA's rank.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moezoo.experts import routed_experts
from moezoo.experts.rows import Projection, Stack
from moezoo.nn.linear import Lora
from moezoo.nn.roles import Role
from moezoo.spec import MoeSpec
from moezoo.storage import DENSE


class Options(NamedTuple):
    strategy: str
    activation: str
    storage: str
    lora_scale: float
    lora_dropout: float


def run_experts(
    x_TD: Tensor, weights_TK: Tensor, experts_TK: Tensor, options: Options, parameters: Sequence[Any]
) -> Tensor:
    """Runs the experts. `parameters` has the gate/up and down stacks, then A and B, or None, for each projection."""

    def projection(weight: Tensor, a: Tensor | None, b: Tensor | None) -> Projection:
        if a is None or b is None:
            return Projection(weight)
        scale = options.lora_scale / (1 - options.lora_dropout)
        return Projection(weight, a.to(x_TD.dtype), (b * scale).to(x_TD.dtype))

    gate_up, down = (
        projection(parameters[0], *join_gate_up(*parameters[2:6])),
        projection(parameters[1], *parameters[6:]),
    )
    stack = Stack(gate_up, down, options.activation, options.storage)
    return routed_experts(x_TD, weights_TK, experts_TK, stack, strategy=options.strategy, dropout=options.lora_dropout)


Run = Callable[[Tensor, Tensor, Tensor, Options, Sequence[Any]], Tensor]  # `run_experts`, or what stands in for it


class Experts(nn.Module):
    """The routed experts of one layer, stacked. Gate and up are the two halves of one matrix."""

    # The parameter that holds each projection.
    STACKS: ClassVar = {"gate_proj": "gate_up", "up_proj": "gate_up", "down_proj": "down"}
    PROJECTIONS = tuple(STACKS)

    def __init__(self, hidden: int, spec: MoeSpec) -> None:
        super().__init__()
        self.width, self.activation, self.storage = spec.width, spec.activation, DENSE
        self.gate_up = nn.Parameter(torch.empty(spec.router.experts, 2 * spec.width, hidden))
        self.down = nn.Parameter(torch.empty(spec.router.experts, hidden, spec.width))
        self.roles = {"gate_up": Role.EXPERT, "down": Role.EXPERT}
        self.gate_proj: Lora | None = None
        self.up_proj: Lora | None = None
        self.down_proj: Lora | None = None

    @property
    def any_lora(self) -> Lora | None:
        """The LoRA of any one projection. They all have the same rank, scale and dropout."""
        return self.gate_proj or self.up_proj or self.down_proj

    def forward(
        self, x_TD: Tensor, weights_TK: Tensor, experts_TK: Tensor, strategy: str, run: Run = run_experts
    ) -> Tensor:
        lora = self.any_lora
        scale, dropout = (lora.scale, lora.dropout if self.training else 0.0) if lora else (0.0, 0.0)
        parameters = [
            self.gate_up,
            self.down,
            *factors(self.gate_proj),
            *factors(self.up_proj),
            *factors(self.down_proj),
        ]
        return run(
            x_TD, weights_TK, experts_TK, Options(strategy, self.activation, self.storage, scale, dropout), parameters
        )

    def extra_repr(self) -> str:
        return f"{self.down.shape[0]} of width {self.width}"


def factors(lora: Lora | None) -> tuple[Tensor | None, Tensor | None]:
    return (None, None) if lora is None else (lora.a, lora.b)


def join_gate_up(
    gate_a_EAD: Tensor | None, gate_b_EFA: Tensor | None, up_a_EAD: Tensor | None, up_b_EFA: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """Returns one A and one B for the joint gate/up matrix, from factors of either half or both."""
    if gate_b_EFA is None:
        return up_a_EAD, None if up_b_EFA is None else F.pad(up_b_EFA, (0, 0, up_b_EFA.shape[1], 0))
    if up_b_EFA is None:
        return gate_a_EAD, F.pad(gate_b_EFA, (0, 0, 0, gate_b_EFA.shape[1]))
    if gate_a_EAD is None or up_a_EAD is None:
        return gate_a_EAD, torch.cat([gate_b_EFA, up_b_EFA], dim=1)
    # An A for each half is one A of twice the rank, with a block-diagonal B.
    rank = gate_b_EFA.shape[2]
    diagonal = [F.pad(gate_b_EFA, (0, rank)), F.pad(up_b_EFA, (rank, 0))]
    return torch.cat([gate_a_EAD, up_a_EAD], dim=1), torch.cat(diagonal, dim=1)
