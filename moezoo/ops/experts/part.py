"""Routed experts, of which this stack holds only some.  T tokens, K experts per token, D hidden size, E experts."""

import torch
from torch import Tensor

from moezoo.ops.experts import RoutedExperts, sort_by_expert
from moezoo.ops.experts.rows import Stack


def part_of_experts(x_TD: Tensor, weights_TK: Tensor, experts_TK: Tensor, stack: Stack, *, strategy: str) -> Tensor:
    """As `routed_experts`, less the choices that are negative, which cost nothing. The host reads their number."""
    absent = len(stack.down_EDF)
    weights_TK, experts_TK = weights_TK * (experts_TK >= 0), torch.where(experts_TK < 0, absent, experts_TK)
    # One row is always computed, if with no weight, so that every rank has a gradient to reduce.
    experts_TK[0, 0] %= absent
    order_R, counts_E = sort_by_expert(experts_TK, absent + 1)
    on_host_E = counts_E[:absent].cpu()
    order_R, counts_E = order_R[: int(on_host_E.sum())], counts_E[:absent] if strategy == "grouped" else on_host_E
    trained = tuple(weight is not None and weight.requires_grad for weight in stack)
    return RoutedExperts.apply(
        strategy, trained, x_TD, weights_TK.to(x_TD.dtype), order_R, counts_E, None, None, *stack
    )
