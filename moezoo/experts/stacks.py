"""Routed experts that are divided among several stacks.  T tokens, K experts per token, D hidden size, E experts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moezoo.experts import STRATEGIES, on_rows, sort_by_expert
from moezoo.experts.rows import Stack


def over_stacks(
    x_TD: Tensor, weights_TK: Tensor, choices: Sequence[Tensor], stacks: Sequence[Stack], *, strategy: str
) -> Tensor:
    """Does the work of `routed_experts`. Each stack has its own `choices`, negative where another has the expert."""
    orders, counts = zip(*(_sort(*each) for each in zip(choices, stacks, strict=True)), strict=True)
    on_host = torch.cat(counts).cpu().split(list(map(len, counts)))  # the layer's one wait for the device
    y_TD = torch.zeros_like(x_TD)
    for experts_TK, stack, order_R, counts_E, known_E in zip(choices, stacks, orders, counts, on_host, strict=True):
        rows = order_R[: int(known_E.sum())], known_E if STRATEGIES[strategy].reads_counts else counts_E
        y_TD = y_TD + on_rows(x_TD, weights_TK * (experts_TK >= 0), experts_TK, *rows, stack, strategy)
    return y_TD


def _sort(experts_TK: Tensor, stack: Stack) -> tuple[Tensor, Tensor]:
    """Sorts the choices of one stack by expert. Those of other stacks go last, and are not counted."""
    absent = len(stack.down.weight_EOI)
    experts_TK = torch.where(experts_TK < 0, absent, experts_TK)
    experts_TK[0, 0] %= absent  # one row is always computed, if with no weight, so that each rank has a gradient
    order_R, counts_E = sort_by_expert(experts_TK, absent + 1)
    return order_R, counts_E[:absent]
