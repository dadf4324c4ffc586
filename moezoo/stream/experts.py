"""Runs routed experts a group at a time, for a block that is too large for the device, and for decoding.

Each choice of an expert is one row, and all the rows of a group are computed while it is on the device.
T tokens, K experts per token, R rows in a tile, D hidden size, E experts.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moezoo.experts import sort_by_expert
from moezoo.kernels.compile import IS_OUTPUT_WANTED, output_unwanted
from moezoo.nn.experts import Experts, Run, TunedExperts
from moezoo.nn.roles import ParamRef
from moezoo.stream.link import Parking
from moezoo.stream.weights import Unit, Weights


@dataclass(frozen=True)
class Groups:
    """Says how one MoE's experts visit the device."""

    weights: Weights
    slots: Sequence[ParamRef]  # all the weights that have a row for each expert
    experts: int
    size: int
    tile_tokens: int
    parking: Parking | None = None  # for the output, if recomputation will need it

    def __call__(self, experts_TK: Tensor) -> "GroupDispatcher":
        return GroupDispatcher(self, experts_TK)

    def units(self, experts: Iterable[int]) -> list[Unit]:
        ids = list(experts)
        return [Unit(self.slots, ids[start : start + self.size]) for start in range(0, len(ids), self.size)]


class GroupDispatcher:
    """Takes one pass's rows through the groups. Recomputation uses it again, and fetches no weight."""

    def __init__(self, groups: Groups, experts_TK: Tensor) -> None:
        self._groups, self._top_k, self._has_run = groups, experts_TK.shape[1], False
        order, counts_E = sort_by_expert(experts_TK, groups.experts)
        counts = counts_E.tolist()  # the layer's one wait for the device
        # Every expert needs a gradient, even one of zeros. Otherwise only those that were chosen are fetched.
        wanted = [expert for expert, count in enumerate(counts) if count or torch.is_grad_enabled()]
        self._units = groups.units(wanted)
        sizes = [sum(counts[expert] for expert in unit.experts or ()) for unit in self._units]
        place_E = torch.arange(groups.experts, device=order.device) if torch.is_grad_enabled() else _ranks(counts_E)
        self._choices, self._places = order.split(sizes), (place_E % groups.size)[experts_TK.flatten()]
        self._seed = int(torch.randint(2**31, ())) if torch.is_grad_enabled() else None

    def __call__(
        self, x_TD: Tensor, weights_TK: Tensor, experts: Experts, backend: str, run: Run, meanwhile: Callable[[], Any]
    ) -> tuple[Tensor, Any]:
        self._reseed(-2)  # as recomputation draws nothing for the experts, and must draw the same around them
        result, self._compute, self._run = meanwhile(), partial(experts, backend=backend, run=run), run
        y_TD = _InGroups.apply(self, x_TD, weights_TK)
        self._reseed(-1)
        return y_TD, result

    def forward(self, x_TD: Tensor, weights_TK: Tensor) -> Tensor:
        parking = self._groups.parking
        if self._has_run:
            return parking.pop() if parking and IS_OUTPUT_WANTED.get() else torch.zeros_like(x_TD)
        y_TD = torch.zeros_like(x_TD, dtype=torch.float32)
        self._each_tile(x_TD, weights_TK, lambda choices_R, y_RD, *_: _add(y_TD, choices_R // self._top_k, y_RD))
        self._has_run, output_TD = True, y_TD.to(x_TD.dtype)
        if parking:
            parking.push(output_TD.detach())
        return output_TD

    def backward(self, x_TD: Tensor, weights_TK: Tensor, dy_TD: Tensor) -> tuple[Tensor, Tensor]:
        dx_TD, d_weights_TK = torch.zeros_like(x_TD, dtype=torch.float32), torch.empty_like(weights_TK)

        def add(choices_R: Tensor, y_RD: Tensor, x_RD: Any, weights_R1: Any) -> None:
            y_RD.backward(dy_TD.index_select(0, choices_R // self._top_k))
            _add(dx_TD, choices_R // self._top_k, x_RD.grad)
            d_weights_TK.view(-1, 1).index_copy_(0, choices_R, weights_R1.grad)

        with output_unwanted():
            self._each_tile(x_TD, weights_TK, add)
        return dx_TD.to(x_TD.dtype), d_weights_TK

    def _each_tile(self, x_TD: Tensor, weights_TK: Tensor, use: Callable[..., None]) -> None:
        """Both passes build the graph, so that they run the same compiled code and draw the same dropout."""
        trains, rows = self._seed is not None, self._groups.tile_tokens * self._top_k

        def visit(number: int) -> None:
            self._tell_tuned(self._units[number].experts)
            self._reseed(number)
            choices = self._choices[number]
            for choices_R in choices.chunk(-(-len(choices) // rows)) if len(choices) else ():
                x_RD = x_TD.detach().index_select(0, choices_R // self._top_k).requires_grad_(trains)
                weights_R1 = weights_TK.detach().reshape(-1, 1).index_select(0, choices_R).requires_grad_(trains)
                with torch.set_grad_enabled(trains):
                    y_RD = self._compute(x_RD, weights_R1, self._places[choices_R[:, None]])
                use(choices_R, y_RD, x_RD, weights_R1)
                del y_RD  # and its graph, before the next tile's

        try:
            self._groups.weights.each(self._units, visit)
        finally:
            self._tell_tuned(None)

    def _tell_tuned(self, ids: Sequence[int] | None) -> None:
        if isinstance(self._run, TunedExperts):
            self._run.among = ids

    def _reseed(self, number: int) -> None:
        if self._seed is not None:
            torch.manual_seed(self._seed + 2 + number)


class _InGroups(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dispatcher: GroupDispatcher, x_TD: Tensor, weights_TK: Tensor) -> Tensor:
        ctx.save_for_backward(x_TD, weights_TK)
        ctx.dispatcher = dispatcher
        return dispatcher.forward(x_TD, weights_TK)

    @staticmethod
    def backward(ctx: Any, dy_TD: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.dispatcher.backward(*ctx.saved_tensors, dy_TD)


def _ranks(counts_E: Tensor) -> Tensor:
    """Numbers the experts that have rows."""
    return (counts_E > 0).cumsum(dim=0) - 1


def _add(sums_TD: Tensor, tokens_R: Tensor, x_RD: Tensor) -> None:
    """Adds each row to its token's, in whichever way is repeatable on the device."""
    if sums_TD.is_cpu:
        sums_TD.index_add_(0, tokens_R, x_RD.detach().float())
    else:
        sums_TD.index_put_((tokens_R,), x_RD.detach().float(), accumulate=True)
