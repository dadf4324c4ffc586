"""The weights of a layer's routed experts, and their LoRA.

T tokens, D hidden size, E experts, K experts per token, R rows, F expert width, A LoRA's rank.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moezoo.experts import by_token, on_rows, routed_experts
from moezoo.experts.room import ALIGNMENT, with_room
from moezoo.experts.rows import Projection, Stack
from moezoo.nn.linear import Lora
from moezoo.nn.roles import Role
from moezoo.ops.activations import inputs_of
from moezoo.spec import MoeSpec
from moezoo.storage import DENSE

_GATED = {"gate_proj": "gate_up", "up_proj": "gate_up", "down_proj": "down"}
_UNGATED = {"up_proj": "up", "down_proj": "down"}


class Options(NamedTuple):
    strategy: str
    activation: str
    storage: str
    lora_scale: float
    lora_dropout: float


def run_experts(
    x_TD: Tensor, weights_TK: Tensor, experts_TK: Tensor, options: Options, parameters: Sequence[Any], *ordered: Tensor
) -> Tensor:
    """A caller that has already sorted the choices gives their order and their counts as `ordered`."""
    stack = make_stack(options, parameters, x_TD.dtype)
    if len(ordered) > 0:
        order_R, counts_E = ordered
        return on_rows(x_TD, weights_TK, experts_TK, order_R, counts_E, stack, options.strategy, options.lora_dropout)
    return routed_experts(x_TD, weights_TK, experts_TK, stack, strategy=options.strategy, dropout=options.lora_dropout)


def make_stack(options: Options, parameters: Sequence[Any], dtype: torch.dtype) -> Stack:
    """`parameters` has the two stacks, their biases, and then A and B of gate, up and down. Any absent one is None."""

    def projection(weight: Tensor, bias_EO: Tensor | None, a: Tensor | None, b: Tensor | None) -> Projection:
        bias_EO1 = None if bias_EO is None else bias_EO[..., None].to(dtype)
        return Projection(weight, bias_EO1=bias_EO1) if a is None or b is None else Projection(weight, a, b, bias_EO1)

    def cast(a: Tensor | None, b: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        scale = options.lora_scale / (1 - options.lora_dropout)
        return None if a is None else a.to(dtype), None if b is None else (b * scale).to(dtype)

    # Cast before they are joined, so that each gets a gradient of its own and not a slice, which autograd would copy.
    gate, up, down = cast(*parameters[4:6]), cast(*parameters[6:8]), cast(*parameters[8:])
    first = join_gate_up(*gate, *up) if inputs_of(options.activation) == 2 else up
    gate_up = projection(parameters[0], parameters[2], *first)
    return Stack(gate_up, projection(parameters[1], parameters[3], *down), options.activation, options.storage)


Run = Callable[..., Tensor]  # `run_experts`, or what stands in for it


class Experts(nn.Module):
    """The routed experts of one layer, stacked. Gate and up are the two halves of one matrix."""

    STACKS: Mapping[str, str] = _GATED  # the parameter that holds each projection
    PROJECTIONS = tuple(_GATED)
    down: nn.Parameter

    def __init__(self, hidden: int, spec: MoeSpec) -> None:
        super().__init__()
        self.width, self.storage = spec.width, DENSE
        self.activation = " ".join(map(str, (spec.activation, *spec.constants)))
        inputs = inputs_of(spec.activation)
        self.STACKS = _GATED if inputs == 2 else _UNGATED
        self.roles: dict[str, Role] = {}
        for name, shape in ((self.STACKS["up_proj"], (inputs * spec.width, hidden)), ("down", (hidden, spec.width))):
            bias = nn.Parameter(torch.empty(spec.router.experts, shape[0])) if spec.bias else None
            self.register_parameter(name, nn.Parameter(torch.empty(spec.router.experts, *shape)))
            self.register_parameter(f"{name}_bias", bias)
            self.roles |= {name: Role.EXPERT, f"{name}_bias": Role.EXPERT_BIAS}
        self.gate_proj: Lora | None = None
        self.up_proj: Lora | None = None
        self.down_proj: Lora | None = None

    @property
    def stacks(self) -> dict[str, Tensor]:
        """The weights before and after the activation, by name."""
        return {name: getattr(self, name) for name in (self.STACKS["up_proj"], "down")}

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
            *self.stacks.values(),
            *[getattr(self, f"{name}_bias") for name in self.stacks],
            *factors(self.gate_proj),
            *factors(self.up_proj),
            *factors(self.down_proj),
        ]
        return run(
            x_TD, weights_TK, experts_TK, Options(strategy, self.activation, self.storage, scale, dropout), parameters
        )

    @torch.no_grad()
    def make_room(self, top_k: int, dtype: torch.dtype) -> None:
        """Lays frozen stacks out so that their GEMMs also apply a factor of LoRA, if that pays."""
        (first, down), last = self.stacks.values(), self.down_proj
        a_EAD = join_gate_up(*factors(self.gate_proj), *factors(self.up_proj))[0]
        if a_EAD is None or last is None or last.dropout or down.requires_grad or down.dtype != dtype:
            return
        experts, rank, hidden = a_EAD.shape
        is_aligned = all(size % ALIGNMENT == 0 for size in (last.rank, hidden, self.width))
        if is_aligned and by_token.pays(experts, rank, top_k, dtype.itemsize):  # or the rows would be copied to join it
            first.data = with_room(first, -1, rank)
            down.data = with_room(down, -2, last.rank)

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
