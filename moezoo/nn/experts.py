"""The weights of a layer's routed experts, their LoRA, and rows that train in place of frozen ones.

T tokens, D hidden size, E experts, K experts per token, R rows, F expert width, A LoRA's rank, N trained rows, V vocab.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moezoo.experts import by_token, on_rows, over_stacks, routed_experts
from moezoo.experts.rows import ALIGNMENT, Projection, Stack, with_room
from moezoo.kernels.activations import inputs_of
from moezoo.kernels.gemm import matmul
from moezoo.nn.linear import Lora, scaled
from moezoo.nn.roles import Role
from moezoo.quant import DENSE
from moezoo.spec import MoeSpec

_GATED = {"gate_proj": "gate_up", "up_proj": "gate_up", "down_proj": "down"}
_UNGATED = {"up_proj": "up", "down_proj": "down"}


class Options(NamedTuple):
    backend: str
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
        return on_rows(x_TD, weights_TK, experts_TK, order_R, counts_E, stack, options.backend, options.lora_dropout)
    return routed_experts(x_TD, weights_TK, experts_TK, stack, backend=options.backend, dropout=options.lora_dropout)


def make_stack(options: Options, parameters: Sequence[Any], dtype: torch.dtype) -> Stack:
    """`parameters` has the two stacks, their biases, and then A and B of gate, up and down. Any absent one is None."""

    def projection(weight: Tensor, bias_EO: Tensor | None, a: Tensor | None, b: Tensor | None) -> Projection:
        bias_EO1 = None if bias_EO is None else bias_EO[..., None].to(dtype)
        return Projection(weight, bias_EO1=bias_EO1) if a is None or b is None else Projection(weight, a, b, bias_EO1)

    def cast(a: Tensor | None, b: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        scale = options.lora_scale / (1 - options.lora_dropout)
        return None if a is None else a.to(dtype), None if b is None else scaled(b, scale).to(dtype)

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
        self, x_TD: Tensor, weights_TK: Tensor, experts_TK: Tensor, backend: str, run: Run = run_experts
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
            x_TD, weights_TK, experts_TK, Options(backend, self.activation, self.storage, scale, dropout), parameters
        )

    def room(self, top_k: int, itemsize: int) -> list[tuple[Tensor, int, int]]:
        """Lists the frozen stacks whose GEMMs can apply LoRA's factors too, each with the rows and columns to add."""
        (first, down), last = self.stacks.values(), self.down_proj
        a_EAD = join_gate_up(*factors(self.gate_proj), *factors(self.up_proj))[0]
        if a_EAD is None or last is None or last.dropout or down.requires_grad:
            return []
        experts, rank, hidden = a_EAD.shape
        if any(size % ALIGNMENT for size in (last.rank, hidden, self.width)):
            return []
        spare = by_token.room_beside(experts, rank, last.rank, top_k, itemsize)
        return [(first, *spare[0]), (down, *spare[1])]

    @torch.no_grad()
    def make_room(self, top_k: int, dtype: torch.dtype) -> None:
        if self.down.dtype == dtype:
            for stack, rows, columns in self.room(top_k, dtype.itemsize):
                stack.data = with_room(stack, rows, columns)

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


class TrainableRows(nn.Module):
    """Holds trainable `values` that stand in for the rows `ids` of a frozen embedding or stack.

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

    down: TrainableRows

    def __init__(self, stacks: Mapping[str, Tensor], ids: Sequence[int]) -> None:
        super().__init__()
        for name, stack in stacks.items():
            self.add_module(name, TrainableRows(stack, ids, Role.TUNED_EXPERTS))
        self.among: Sequence[int] | None = None  # the experts in the frozen stack that it is given, if not all

    def forward(
        self, x_TD: Tensor, weights_TK: Tensor, experts_TK: Tensor, options: Options, parameters: Sequence[Any], *_: Any
    ) -> Tensor:
        """Takes the place of `run_experts`, for experts that have no LoRA."""
        frozen, count = make_stack(options, parameters, x_TD.dtype), len(parameters[1])
        among, slots = self.among or range(count), {expert: slot for slot, expert in enumerate(self.down.ids)}
        places = [among.index(expert) if expert in among else 0 for expert in slots]  # an absent one gets no rows

        def projection(patch: Any, bias_EO1: Tensor | None) -> Projection:
            bias_NO1 = None if bias_EO1 is None else bias_EO1[_sent(places, x_TD.device)]
            return Projection(patch.stacked(), bias_EO1=bias_NO1)

        gate_up, down = map(projection, self.children(), (frozen.gate_up.bias_EO1, frozen.down.bias_EO1))
        tuned = Stack(gate_up, down, options.activation)
        slot_of = [slots.get(expert, -1) for expert in among]
        slots_TK = _sent([*slot_of, -1], x_TD.device)[experts_TK]  # the last is for another rank's experts
        choices = experts_TK.masked_fill(slots_TK >= 0, -1), slots_TK
        return over_stacks(x_TD, weights_TK, choices, (frozen, tuned), backend=options.backend)


def _sent(numbers: list[int], device: torch.device) -> Tensor:
    return torch.tensor(numbers, device="cpu").to(device, non_blocking=True)
