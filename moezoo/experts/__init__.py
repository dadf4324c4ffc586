"""Routed experts: sort the tokens by expert, run a backend on the rows, and sum each token's results.

T tokens, K experts per token, R = T * K rows, D hidden size, E experts, A LoRA's rank.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.experts import by_token, decode
from moezoo.experts.bmm import BMM
from moezoo.experts.fused import FUSED
from moezoo.experts.grouped import GROUPED
from moezoo.experts.rows import Rows, Stack, stack_of

BACKENDS = {"grouped": GROUPED, "bmm": BMM, "fused": FUSED}


def routed_experts(
    x_TD: Tensor,
    weights_TK: Tensor,
    experts_TK: Tensor,
    stack: Stack,
    *,
    backend: str,
    dropout: float = 0.0,
) -> Tensor:
    """Returns the weighted sum of each token's experts. `dropout` zeroes LoRA's inputs; its rescaling belongs in B."""
    if not dropout and decode.suits(x_TD, stack, backend):  # a few tokens, with no gradient
        return decode.routed_experts(x_TD, weights_TK, experts_TK, stack)
    order_R, counts_E = sort_by_expert(experts_TK, stack.down.weight_EOI.shape[0])
    if BACKENDS[backend].reads_counts:
        counts_E = counts_E.cpu()  # the layer's one wait for the device, shared by both passes
    return on_rows(x_TD, weights_TK, experts_TK, order_R, counts_E, stack, backend, dropout)


def on_rows(
    x_TD: Tensor,
    weights_TK: Tensor,
    experts_TK: Tensor,
    order_R: Tensor,
    counts_E: Tensor,
    stack: Stack,
    backend: str,
    dropout: float = 0,
) -> Tensor:
    """Runs the experts on choices that are already sorted. Any that `order` leaves out add nothing."""
    rows, choices, arrange = order_R.shape[0], experts_TK.numel(), BACKENDS[backend].arrange
    keeps = [
        torch.rand(rows, a.shape[-1], device=a.device) >= dropout if dropout and a is not None else None
        for a in (stack.gate_up.a_EAI, stack.down.a_EAI)
    ]
    if arrange is not None:  # bmm pads each expert's rows
        source_R, counts_E = arrange(order_R, counts_E, stack.storage)
        order_R = F.pad(order_R, (0, 1), value=-1)[source_R]
        keeps = [None if keep is None else keep[source_R % rows] for keep in keeps]
    row_TK = inverse(order_R, experts_TK)

    def run(stack: Stack, lora_RA: Tensor | None = None) -> tuple[Tensor, ...]:
        trained = tuple(x is not None and x.requires_grad for x in stack.tensors())
        options = backend, stack.activation, stack.storage, trained, bool(rows < choices)
        tensors = x_TD, weights_TK.to(x_TD.dtype), lora_RA, order_R, row_TK, counts_E, *keeps, *stack.tensors()
        return _RoutedExperts.apply(options, *tensors)

    if BACKENDS[backend].is_traced and not dropout and by_token.suits(stack, experts_TK.shape[1]):
        # Two of LoRA's factors are cheaper as dense GEMMs over the tokens.
        return by_token.around(run, x_TD, stack, experts_TK, order_R, row_TK)
    return run(stack)[0]


def over_stacks(
    x_TD: Tensor, weights_TK: Tensor, choices: Sequence[Tensor], stacks: Sequence[Stack], *, backend: str
) -> Tensor:
    """Runs experts that are divided among stacks. Each has its own `choices`, negative for another's experts."""
    orders, counts = zip(*(_sort_own(*each) for each in zip(choices, stacks, strict=True)), strict=True)
    on_host = torch.cat(counts).cpu().split(list(map(len, counts)))  # the layer's one wait for the device
    y_TD = torch.zeros_like(x_TD)
    for experts_TK, stack, order_R, counts_E, known_E in zip(choices, stacks, orders, counts, on_host, strict=True):
        rows = order_R[: int(known_E.sum())], known_E if BACKENDS[backend].reads_counts else counts_E
        y_TD = y_TD + on_rows(x_TD, weights_TK * (experts_TK >= 0), experts_TK, *rows, stack, backend)
    return y_TD


def _sort_own(experts_TK: Tensor, stack: Stack) -> tuple[Tensor, Tensor]:
    """Sorts the choices of one stack by expert. Those of other stacks go last, and are not counted."""
    absent = len(stack.down.weight_EOI)
    experts_TK = torch.where(experts_TK < 0, absent, experts_TK)
    experts_TK[0, 0] %= absent  # one row is always computed, if with no weight, so that each rank has a gradient
    order_R, counts_E = sort_by_expert(experts_TK, absent + 1)
    return order_R, counts_E[:absent]


def sort_by_expert(experts_TK: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Returns the choice that each sorted row stands for, and how many rows each expert has."""
    return order_by_expert(experts_TK, experts), count_choices(experts_TK, experts)


def order_by_expert(experts_TK: Tensor, experts: int) -> Tensor:
    narrowest = torch.uint8 if experts <= 2**8 else torch.int16 if experts <= 2**15 else torch.int32  # sorts fastest
    return _stable_order(experts_TK.flatten().to(narrowest))


def count_choices(experts_TK: Tensor, experts: int) -> Tensor:
    experts_R = experts_TK.flatten()
    return experts_R.new_zeros(experts).scatter_add_(0, experts_R, torch.ones_like(experts_R))


# As an operator of its own, because Inductor's sort guards on 32,767 rows and would compile again past them.
@torch.library.custom_op("moezoo::stable_order", mutates_args=())
def _stable_order(keys_R: Tensor) -> Tensor:
    return keys_R.argsort(stable=True)


_stable_order.register_fake(lambda keys_R: torch.empty_like(keys_R, dtype=torch.long))


def inverse(order_R: Tensor, choices_TK: Tensor) -> Tensor:
    """Returns each choice's row, or the one after the last if it has none. In `order`, -1 marks a row of padding."""
    row_R = torch.arange(order_R.shape[0], device=order_R.device)
    by_choice = row_R.new_full((1 + choices_TK.numel(),), order_R.shape[0])
    return by_choice.index_put((1 + order_R,), row_R)[1:].view(choices_TK.shape)


def combine(y_RD: Tensor, row_TK: Tensor, is_partial: bool = False) -> Tensor:
    """Sums each token's rows by a gather: a scatter-add needs atomics on a GPU, and is not repeatable.

    If it `is_partial`, some choices point past the last row.
    """
    y_RD = _with_zeros(y_RD, is_partial)
    # The other form is 25 times slower on a CPU, and uncompiled it writes K copies of the tokens.
    if y_RD.is_cpu or not torch.compiler.is_compiling():
        return F.embedding_bag(row_TK, y_RD, mode="sum")
    return y_RD[row_TK].sum(dim=1)


def _with_zeros(y_RD: Tensor, is_partial: bool) -> Tensor:
    return F.pad(y_RD, (0, 0, 0, 1)) if is_partial else y_RD


class _RoutedExperts(torch.autograd.Function):
    """Saves the tokens before they are gathered, which takes K times less memory than after.

    Given the gate/up LoRA's hidden state, it also returns the down projection's. Dynamo fails on a None in its place.
    """

    @staticmethod
    def forward(
        ctx: Any,
        options: tuple[str, str, str, tuple[bool, ...], bool],
        x_TD: Tensor,
        weights_TK: Tensor,
        lora_RA: Tensor | None,
        order_R: Tensor,
        row_TK: Tensor,
        counts_E: Tensor,
        keep_RD: Tensor | None,
        keep_RF: Tensor | None,
        *tensors: Tensor | None,
    ) -> tuple[Tensor, ...]:
        backend, activation, storage, _, is_partial = ctx.options = options
        weight_R1 = F.pad(weights_TK.flatten(), (1, 0))[1 + order_R, None]
        rows = Rows(order_R.clamp(min=0) // weights_TK.shape[1], weight_R1, keep_RD, keep_RF, lora_RA)
        y_RD, *saved = BACKENDS[backend].forward(x_TD, rows, stack_of(tensors, activation, storage), counts_E)
        ctx.save_for_backward(x_TD, row_TK, counts_E, *rows[:4], *saved, *tensors)
        y_TD = combine(y_RD, row_TK, is_partial)
        return (y_TD,) if lora_RA is None else (y_TD, saved[-1])

    @staticmethod
    def backward(ctx: Any, dy_TD: Tensor, d_lora_RA: Tensor | None = None) -> tuple[Tensor | None, ...]:
        backend, activation, storage, trained, is_partial = ctx.options
        x_TD, row_TK, counts_E, token_R, weight_R1, keep_RD, keep_RF, *rest = ctx.saved_tensors
        rows = Rows(token_R, weight_R1, keep_RD, keep_RF, d_lora_RA)
        saved, stack = list(rest[: -len(trained)]), stack_of(rest[-len(trained) :], activation, storage)
        dx_RD, d_weight_R1, *grads = BACKENDS[backend].backward(
            x_TD, rows, stack, counts_E, dy_TD, saved, list(trained)
        )
        remaining = iter(grads)  # torch 2.11 compiles a starred target as a tuple, which has no pop
        stack_grads = [next(remaining) if wanted else None for wanted in trained]
        dx_TD, d_weights_TK = combine(dx_RD, row_TK, is_partial), _with_zeros(d_weight_R1, is_partial)[row_TK, 0]
        return None, dx_TD, d_weights_TK, None if d_lora_RA is None else grads[-1], *[None] * 5, *stack_grads
