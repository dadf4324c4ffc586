"""Expert parallelism: each rank keeps some of a layer's experts, and tokens travel to them and back by all-to-all.

A token goes once to each rank that has any of its experts, and that rank returns their weighted sum.

T tokens, K experts per token, R tokens sent, S tokens received, D hidden size, E experts, P ranks, N = E / P.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from moezoo.experts import BACKENDS, combine, count_choices, inverse, order_by_expert, sort_by_expert
from moezoo.nn.experts import Experts, Options, Run
from moezoo.nn.moe import Moe

Meanwhile = Callable[[], Tensor | None]

SPARE_ROWS = 2  # of zeros, after those received: the compiler would treat no row, and one, as cases of their own


def divide_experts(moe: Moe, mesh: DeviceMesh) -> None:
    """Splits the stacks, and their LoRA, along the experts. Tuned ones stay with the block, as they fall unevenly."""
    if moe.tuned:
        own = moe.router.spec.experts // mesh.size()
        moe.tuned.among = range(mesh.get_local_rank() * own, (mesh.get_local_rank() + 1) * own)
    for module in moe.experts.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            share = distribute_tensor(parameter.detach(), mesh, [Shard(0)], src_data_rank=None)
            setattr(module, name, nn.Parameter(share, parameter.requires_grad))
    moe.make_dispatcher = partial(AllToAllDispatcher, moe.router.spec.experts, mesh.get_group())


class _Counts(NamedTuple):
    """How many tokens go to each rank and come from it, and how many rows each local expert gets, on the host."""

    sent: list[int]  # tokens, to each rank
    received: list[int]
    rows_N: Tensor  # of each of this rank's experts, the spare ones included


class AllToAllDispatcher:
    """Sends one micro-batch's tokens to the ranks that hold their experts. Recomputation uses it again.

    The host waits once, for the counts. They leave first, so that the device sorts and gathers the tokens meanwhile.
    """

    def __init__(self, count: int, group: dist.ProcessGroup, experts_TK: Tensor) -> None:
        self._experts_TK, self._group, self._own = experts_TK, group, count // group.size()
        (tokens, top_k), ranks = experts_TK.shape, group.size()
        rank_TK = experts_TK // self._own
        rank_TK.masked_fill_((rank_TK[:, :, None] == rank_TK[:, None]).tril(-1).any(dim=-1), ranks)  # the repeats
        tokens_P = count_choices(rank_TK, ranks + 1)[:ranks]
        sent = torch.cat([tokens_P[:, None], count_choices(experts_TK, count).view(ranks, -1)], dim=1)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        self._on_host = self._read(torch.stack([sent, received]))
        self._arrival = torch.cuda.current_stream(sent.device).record_event() if sent.is_cuda else None
        order = order_by_expert(rank_TK, ranks + 1)
        self._token_R = order[: tokens * min(top_k, ranks)] // top_k  # the most that can be sent, until that is known
        self._row_TK = inverse(order, experts_TK).minimum(tokens_P.sum())

    def __call__(
        self, x_TD: Tensor, weights_TK: Tensor, experts: Experts, backend: str, run: Run, meanwhile: Meanwhile
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the experts' output, and the result of `meanwhile`, which runs while the tokens travel."""
        x_SD, result = self._spread_during(x_TD, meanwhile)
        # After the tokens, so that in backward too they do not hold the shared expert up.
        weights_SK = LinearMap.apply(weights_TK, self._spread, self._collect)
        choices_SK, order, counts_N = self._sorted_choices
        counts_N = self._counts.rows_N if BACKENDS[backend].reads_counts else counts_N

        def run_locally(x: Tensor, weights: Tensor, choices: Tensor, options: Options, parameters: Any) -> Tensor:
            local = [None if each is None else each.to_local() for each in parameters]
            return run(x, weights, choices, options, local, order, counts_N)

        y_SD = experts(x_SD, weights_SK, choices_SK, backend, run_locally)
        return LinearMap.apply(y_SD, self._collect, self._spread), result

    def _read(self, counts: Tensor) -> Tensor:
        return counts.to("cpu", non_blocking=True)

    @cached_property
    def _counts(self) -> _Counts:
        """Waits for the counts to reach the host, and then cuts `_token_R` to the tokens that are sent."""
        if self._arrival:
            self._arrival.synchronize()
        sent, received = self._on_host
        rows_N = received[:, 1:].sum(dim=0)
        rows_N[0] += SPARE_ROWS
        counts = _Counts(sent[:, 0].tolist(), received[:, 0].tolist(), rows_N)
        self._token_R = self._token_R[: sum(counts.sent)]
        return counts

    @cached_property
    def _sorted_choices(self) -> tuple[Tensor, Tensor, Tensor]:
        """The received tokens' experts, negative on other ranks, with the order and the counts of this rank's.

        Its first use is a collective.
        """
        choices_SK = self._spread(self._experts_TK) - self._group.rank() * self._own
        # The spare tokens choose the first expert alone.
        choices_SK[-SPARE_ROWS:] = -torch.arange(choices_SK.shape[1], device=choices_SK.device)
        is_foreign_SK = (choices_SK < 0) | (choices_SK >= self._own)
        order, counts_N = sort_by_expert(choices_SK.masked_fill(is_foreign_SK, self._own), self._own + 1)
        order = order[: int(self._counts.rows_N.sum())].clone()  # compiled code would guard on a view's base
        return choices_SK.masked_fill_(is_foreign_SK, -1), order, counts_N[: self._own].clone()

    def _spread_during(self, x_TD: Tensor, meanwhile: Meanwhile) -> tuple[Tensor, Tensor | None]:
        """Starts the exchange before `meanwhile` and waits after it. Autograd does the same in reverse."""
        travelling: list[tuple[Tensor, Any]] = []

        def start(send: Callable[..., tuple[Tensor, Any]], x: Tensor) -> Tensor:
            travelling.append(send(x, async_op=True))
            return travelling[-1][0]

        def arrive(_: Tensor) -> Tensor:
            x, work = travelling.pop()
            work.wait()
            return x

        def start_back(dx_SD: Tensor) -> Tensor:
            start(self._back, dx_SD)
            return dx_SD

        x_SD = LinearMap.apply(x_TD, partial(start, self._there), lambda dx_SD: self._sum(arrive(dx_SD)))
        result = meanwhile()
        return LinearMap.apply(x_SD, lambda x_SD: arrive(x_SD).detach(), start_back), result

    def _spread(self, x_TD: Tensor) -> Tensor:
        return self._there(x_TD)[0]

    def _collect(self, y_SD: Tensor) -> Tensor:
        return self._sum(self._back(y_SD)[0])

    def _there(self, x_TD: Tensor, async_op: bool = False) -> tuple[Tensor, Any]:
        x_RD = x_TD.index_select(0, self._token_R)
        sent, received, _ = self._counts  # which is where the host first waits
        return self._exchange(x_RD[: sum(sent)], sent, received, async_op)

    def _back(self, y_SD: Tensor, async_op: bool = False) -> tuple[Tensor, Any]:
        return self._exchange(y_SD[:-SPARE_ROWS].contiguous(), self._counts.received, self._counts.sent, async_op)

    def _sum(self, y_RD: Tensor) -> Tensor:
        return combine(y_RD, self._row_TK)  # a choice that sent nothing reads the first spare row

    def _exchange(self, x: Tensor, sent: list[int], received: list[int], async_op: bool) -> tuple[Tensor, Any]:
        arrived = x.new_empty(sum(received) + SPARE_ROWS, x.shape[1])
        arrived[-SPARE_ROWS:] = 0
        return arrived, dist.all_to_all_single(arrived[:-SPARE_ROWS], x, received, sent, self._group, async_op)


class LinearMap(torch.autograd.Function):
    """A linear map, given with its transpose. Autograd's own transpose of a gather is a scatter-add."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, move: Callable[[Tensor], Tensor], transpose: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.transpose = transpose
        return move(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(grad), None, None
