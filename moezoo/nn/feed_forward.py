"""Dense and mixture-of-experts feed-forward layers.

T tokens, D hidden size, E experts, K experts per token, F expert width, A LoRA's rank, N groups of experts.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moezoo.nn.linear import Linear, Lora
from moezoo.nn.patch import TunedExperts
from moezoo.ops.compiled import not_kept
from moezoo.ops.experts import routed_experts
from moezoo.ops.experts.rows import Stack
from moezoo.spec import MlpSpec, MoeSpec, RouterSpec


class Mlp(nn.Module):
    def __init__(self, hidden: int, spec: MlpSpec) -> None:
        super().__init__()
        self.gate_proj = Linear(hidden, spec.width, spec.bias)
        self.up_proj = Linear(hidden, spec.width, spec.bias)
        self.down_proj = Linear(spec.width, hidden, spec.bias)

    def forward(self, x_TD: Tensor) -> Tensor:
        return self.down_proj(not_kept(_swiglu, self.gate_proj(x_TD), self.up_proj(x_TD)))


def _swiglu(gate_TF: Tensor, up_TF: Tensor) -> Tensor:
    return F.silu(gate_TF) * up_TF


class Router(nn.Module):
    """Logits, scores, choice and weights are separate steps, so that recomputation can keep the choice."""

    def __init__(self, hidden: int, spec: RouterSpec) -> None:
        super().__init__()
        self.spec = spec
        self.weight = nn.Parameter(torch.empty(spec.experts, hidden))
        self.bias = nn.Buffer(torch.empty(spec.experts)) if spec.sigmoid else None  # no gradient moves it
        self.inputs = hidden
        self.lora: Lora | None = None

    def forward(self, x_TD: Tensor) -> Tensor:
        # In bfloat16, close scores tie and the choice of expert flips.
        logits_TE = F.linear(x_TD.float(), self.weight.float())
        return logits_TE if self.lora is None else logits_TE + self.lora(x_TD.float())

    def score(self, logits_TE: Tensor) -> Tensor:
        return logits_TE.sigmoid() if self.spec.sigmoid else logits_TE.softmax(dim=-1)

    def choose(self, scores_TE: Tensor) -> Tensor:
        scores_TE = scores_TE.detach() if self.bias is None else scores_TE.detach() + self.bias
        if self.spec.top_groups < self.spec.groups:
            grouped = scores_TE.unflatten(-1, (self.spec.groups, -1))
            best_TN = grouped.topk(2 if self.spec.sigmoid else 1).values.sum(dim=-1)
            best_groups = best_TN.topk(self.spec.top_groups).indices
            closed_TN = torch.ones_like(best_TN, dtype=torch.bool).scatter(1, best_groups, False)
            scores_TE = grouped.masked_fill(closed_TN[..., None], -torch.inf).flatten(1)
        return scores_TE.topk(self.spec.top_k).indices

    def weigh(self, scores_TE: Tensor, experts_TK: Tensor) -> Tensor:
        weights_TK = scores_TE.gather(1, experts_TK)
        if self.spec.normalize:
            weights_TK = weights_TK / weights_TK.sum(dim=-1, keepdim=True).clamp(min=1e-20)  # sigmoids can all be 0
        return weights_TK * self.spec.scale


def run_experts(
    x_TD: Tensor,
    weights_TK: Tensor,
    experts_TK: Tensor,
    strategy: str,
    scale: float,
    dropout: float,
    parameters: Sequence[Any],
) -> Tensor:
    """`parameters` has the two stacks, then LoRA's A and B, or None, for gate, up and down."""

    def ready(a: Tensor | None, b: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        if a is None or b is None:
            return None, None
        return a.to(x_TD.dtype), (b * (scale / (1 - dropout))).to(x_TD.dtype)

    stack = Stack(parameters[0], *ready(*join_gate_up(*parameters[2:6])), parameters[1], *ready(*parameters[6:]))
    return routed_experts(x_TD, weights_TK, experts_TK, stack, strategy=strategy, dropout=dropout)


class Experts(nn.Module):
    """The routed experts of one layer, stacked. Gate and up are the two halves of one matrix."""

    PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

    def __init__(self, hidden: int, experts: int, width: int) -> None:
        super().__init__()
        self.hidden, self.width = hidden, width
        self.gate_up = nn.Parameter(torch.empty(experts, 2 * width, hidden))
        self.down = nn.Parameter(torch.empty(experts, hidden, width))
        self.gate_proj: Lora | None = None
        self.up_proj: Lora | None = None
        self.down_proj: Lora | None = None

    @property
    def lora_rank(self) -> int:
        lora = self.gate_proj or self.up_proj or self.down_proj
        return lora.b.shape[-1] if lora else 0

    def forward(
        self,
        x_TD: Tensor,
        weights_TK: Tensor,
        experts_TK: Tensor,
        strategy: str,
        run: Callable[..., Tensor] = run_experts,
    ) -> Tensor:
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        lora = gate or up or down
        scale, dropout = (lora.scale, lora.dropout if self.training else 0.0) if lora else (0.0, 0.0)
        parameters = [self.gate_up, self.down, *factors(gate), *factors(up), *factors(down)]
        return run(x_TD, weights_TK, experts_TK, strategy, scale, dropout, parameters)

    def extra_repr(self) -> str:
        return f"{self.down.shape[0]} of width {self.width}"


def factors(lora: Lora | None) -> tuple[Tensor | None, Tensor | None]:
    return (None, None) if lora is None else (lora.a, lora.b)


def join_gate_up(
    gate_a_EAD: Tensor | None, gate_b_EFA: Tensor | None, up_a_EAD: Tensor | None, up_b_EFA: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """One A and one B for the joint gate/up matrix, from factors of either half or both."""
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


class Moe(nn.Module):
    def __init__(self, hidden: int, spec: MoeSpec) -> None:
        super().__init__()
        self.router = Router(hidden, spec.router)
        self.experts = Experts(hidden, spec.router.experts, spec.width)
        self.tuned: TunedExperts | None = None
        self.shared = Mlp(hidden, spec.shared) if spec.shared else None
        self.shared_gate = Linear(hidden, 1) if spec.shared_gate else None
        # Set where other ranks hold some of the experts. From a batch's choice of experts, it makes a route: a
        # function of the tokens, their routing weights, the strategy and `run_experts` that stands in for `experts`.
        self.dispatcher: Callable[[Tensor], Callable[..., Tensor]] | None = None

    def forward(self, x_TD: Tensor, scores_TE: Tensor, experts_TK: Tensor, strategy: str) -> Tensor:
        return self.add_shared(x_TD, self.experts(x_TD, self.router.weigh(scores_TE, experts_TK), experts_TK, strategy))

    def add_shared(self, x_TD: Tensor, y_TD: Tensor) -> Tensor:
        if self.shared is None:
            return y_TD
        shared_TD = self.shared(x_TD)
        return y_TD + (shared_TD if self.shared_gate is None else shared_TD * self.shared_gate(x_TD).sigmoid())
