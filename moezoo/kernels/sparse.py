"""Attention in which each query sees its own list of rows, and the scoring that makes such lists.

Neighbouring queries pick different keys, so a block mask would skip little. The rows are gathered instead, for a few
queries at a time, and again in backward. Compiled for a GPU, each gather and the scatter join the GEMM beside them.

T tokens, Q queries in a chunk, U rows of the table, K rows that a query sees, G key heads, H query heads, R = H / G,
B = Q * G, W a row's size, S a query's size, V a value's size.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from moezoo.kernels.compile import force_save, fusing_gemms, set_within
from moezoo.kernels.gemm import gemm_dtype, matmul, wide_matmul

CPU_CHUNK_VALUES, GPU_CHUNK_VALUES = 2**24, 2**28  # that a chunk gathers or scores
_MIN_QUERIES = 16  # in a chunk, each of which reads the matrices that fold a latent
_WIDTH_MULTIPLE = 64  # of K on a GPU
_IS_WANTED = ContextVar("is_attention_wanted", default=True)

Compiled = Callable[..., Callable[..., Any]]  # gives what stands for a function, for its calls of one kind


def uncompiled(function: Callable[..., Any], kind: object = None) -> Callable[..., Any]:
    return function


class Seen(NamedTuple):
    """Says what the queries see. The first S columns of a row are its key, and the last `value_size` its value."""

    places: Callable[[slice], Tensor]  # gives some queries' rows of the table, [Q, K], with -1 for none
    scale: float
    value_size: int
    compiled: Compiled = uncompiled


def attend(
    seen: Seen,
    q_THS: Tensor,
    table_UGW: Tensor,
    sinks_H: Tensor | None = None,
    key_HSW: Tensor | None = None,
    value_HWV: Tensor | None = None,
) -> Tensor:
    """With the two matrices, a row is a latent from which they would expand each head's key and value.

    They are folded into the queries and the output, so that one product with the rows serves all the heads.
    """
    if sinks_H is None:  # one that takes no weight from any key, and leaves zeros for a query that sees none
        sinks_H = q_THS.new_full((q_THS.shape[1] // table_UGW.shape[1],), -1e30, dtype=torch.float32)
    return _Attention.apply(seen, q_THS, table_UGW, sinks_H.float(), key_HSW, value_HWV)


def recomputed(function: Callable[..., Any], *inputs: Any) -> Any:
    """Calls a function that ends in `attend`. Backward calls it again for what that saves, and skips its output."""
    calls = itertools.count()

    def call(*inputs: Any) -> Any:
        with set_within(_IS_WANTED, next(calls) == 0):
            return function(*inputs)

    return checkpoint(call, *inputs, use_reentrant=False)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, seen: Seen, *tensors: Any) -> Tensor:
        ctx.seen = seen
        ctx.save_for_backward(*tensors)
        q_THS, table_UGW, sinks_R, key_HSW, value_HWV = _detached(tensors)
        out_THV = q_THS.new_empty(*q_THS.shape[:2], seen.value_size if value_HWV is None else value_HWV.shape[-1])
        for rows, places_BK in _chunks(seen, q_THS, table_UGW) if _IS_WANTED.get() else ():
            q_BRS = _by_group(_folded(q_THS[rows], key_HSW), places_BK)
            forward = seen.compiled(_forward, (q_BRS.shape[1:], places_BK.shape[1]))
            mixed_BRV = forward(q_BRS, table_UGW.flatten(0, 1), places_BK, sinks_R, seen.scale, seen.value_size)
            out_THV[rows] = _folded(_by_head(mixed_BRV, q_THS), value_HWV)
        return out_THV

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy_THV: Tensor) -> tuple[Tensor | None, ...]:
        seen, saved = ctx.seen, _detached(ctx.saved_tensors)
        q_THS, table_UGW, sinks_R, key_HSW, value_HWV = saved
        dq_THS, d_table = torch.empty_like(q_THS), table_UGW.new_zeros(table_UGW.flatten(0, 1).shape, dtype=torch.float)
        d_sinks_R, d_key, d_value = (
            torch.zeros_like(each, dtype=torch.float) if is_needed else None
            for each, is_needed in zip(saved[2:], ctx.needs_input_grad[3:], strict=True)
        )
        for rows, places_BK in _chunks(seen, q_THS, table_UGW):
            q_BRS = _by_group(_folded(q_THS[rows], key_HSW), places_BK)
            dy_BRV = _by_group(_folded(dy_THV[rows], value_HWV, back=True), places_BK)
            backward = seen.compiled(_backward, (q_BRS.shape[1:], places_BK.shape[1]))
            inputs = q_BRS, table_UGW.flatten(0, 1), places_BK, sinks_R, seen.scale
            dq_BRS, d_sinks_BR, mixed_BRV = backward(*inputs, dy_BRV, d_table, d_value is not None)
            dq_THS[rows] = _folded(dq_QHS := _by_head(dq_BRS, q_THS), key_HSW, back=True)
            if d_sinks_R is not None:
                d_sinks_R += d_sinks_BR.sum(dim=0)
            if d_key is not None:
                d_key += matmul(q_THS[rows].permute(1, 2, 0), dq_QHS.transpose(0, 1))
            if d_value is not None:
                d_value += matmul(_by_head(mixed_BRV, q_THS).permute(1, 2, 0), dy_THV[rows].transpose(0, 1))
        return None, dq_THS, d_table.view_as(table_UGW), d_sinks_R, d_key, d_value


def _detached(tensors: Iterable[Tensor | None]) -> list[Any]:
    """Lets one graph serve whichever of the inputs train."""
    return [each if each is None else each.detach() for each in tensors]


def _chunks(seen: Seen, q_THS: Tensor, table_UGW: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields some queries at a time, with the places that each of their groups sees among the U * G rows."""
    (_, groups, size), width = table_UGW.shape, seen.places(slice(1)).shape[1]
    gathered = width * groups * size if seen.compiled is uncompiled else 0
    count = max(_MIN_QUERIES, _chunk_values(q_THS) // (gathered + 4 * q_THS.shape[1] * (width + size)))
    for start in range(0, len(q_THS), count):
        places_QK = seen.places(rows := slice(start, start + count))
        if q_THS.is_cuda:
            places_QK = F.pad(places_QK, (0, -width % _WIDTH_MULTIPLE), value=-1)
        groups_G1 = torch.arange(groups, device=q_THS.device)[:, None]
        yield rows, (places_QK[:, None] * groups + groups_G1).flatten(0, 1).int()


def _chunk_values(x: Tensor) -> int:
    return CPU_CHUNK_VALUES if x.is_cpu else GPU_CHUNK_VALUES


def _folded(x_QHS: Tensor, matrix_HSW: Tensor | None, back: bool = False) -> Tensor:
    if matrix_HSW is None:
        return x_QHS
    dtype = gemm_dtype(x_QHS.dtype, x_QHS.device.type)
    x_HQS, matrix_HSW = x_QHS.transpose(0, 1).to(dtype), (matrix_HSW.mT if back else matrix_HSW).to(dtype)
    y_QHW = x_HQS.new_empty(*x_QHS.shape[:2], matrix_HSW.shape[-1])
    torch.bmm(x_HQS, matrix_HSW, out=y_QHW.transpose(0, 1))  # in the order that the next product reads
    return y_QHW.to(x_QHS.dtype)


def _by_group(x_QHS: Tensor, places_BK: Tensor) -> Tensor:
    """Makes the heads that share a key the rows of one matrix. A CPU goes on in float32."""
    x_BRS = x_QHS.reshape(len(places_BK), -1, x_QHS.shape[-1]).contiguous().detach()
    return x_BRS.float() if x_BRS.is_cpu else x_BRS


def _by_head(x_BRS: Tensor, q_THS: Tensor) -> Tensor:
    return x_BRS.view(-1, q_THS.shape[1], x_BRS.shape[-1]).to(q_THS.dtype)


def _softmax(q_BRS: Tensor, table_UW: Tensor, places_BK: Tensor, sinks_R: Tensor, scale: float) -> tuple[Tensor, ...]:
    """Returns the places that were read, their rows, their probabilities, and the probability of the sink."""
    # Hidden places are spread over the table, or backward's atomic sums would all wait for one row.
    spread_K = torch.arange(places_BK.shape[1], device=places_BK.device) % table_UW.shape[0]
    read_BK = places_BK.where(places_BK >= 0, spread_K)
    rows_BKW = F.embedding(read_BK, table_UW).to(q_BRS.dtype)
    # A trained model's scores reach the thousands, so they and their softmax stay in float32.
    scores_BRK = wide_matmul(q_BRS, rows_BKW[..., : q_BRS.shape[-1]].mT) * scale
    scores_BRK = force_save(scores_BRK.masked_fill(places_BK[:, None] < 0, -torch.inf))  # or they are stored narrow
    top_BR1 = scores_BRK.amax(dim=-1, keepdim=True).maximum(sinks_R[:, None])
    weights_BRK, sink_BR1 = (scores_BRK - top_BR1).exp(), (sinks_R[:, None] - top_BR1).exp()
    total_BR1 = weights_BRK.sum(dim=-1, keepdim=True) + sink_BR1
    return read_BK, rows_BKW, weights_BRK / total_BR1, sink_BR1 / total_BR1


@fusing_gemms
def _forward(q_BRS: Tensor, table_UW: Tensor, places_BK: Tensor, sinks_R: Tensor, scale: float, size: int) -> Tensor:
    _, rows_BKW, probs_BRK, _ = _softmax(q_BRS, table_UW, places_BK, sinks_R, scale)
    return probs_BRK.to(q_BRS.dtype) @ rows_BKW[..., -size:]


@fusing_gemms
def _backward(
    q_BRS: Tensor,
    table_UW: Tensor,
    places_BK: Tensor,
    sinks_R: Tensor,
    scale: float,
    dy_BRV: Tensor,
    d_table_UW: Tensor,
    wants_output: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Adds to the table's gradient. Returns those of the queries and the sinks, and the output if it is wanted."""
    read_BK, rows_BKW, probs_BRK, sink_BR1 = _softmax(q_BRS, table_UW, places_BK, sinks_R, scale)
    size, key_size, value_size = table_UW.shape[1], q_BRS.shape[-1], dy_BRV.shape[-1]
    d_probs_BRK = wide_matmul(dy_BRV, rows_BKW[..., -value_size:].mT)
    mean_BR1 = (probs_BRK * d_probs_BRK).sum(dim=-1, keepdim=True)
    d_scores_BRK, probs_BRK = (probs_BRK * (d_probs_BRK - mean_BR1) * scale).to(q_BRS.dtype), probs_BRK.to(q_BRS.dtype)
    # One product gives a row's gradient as a key and as a value, so it is added to the table once.
    sources = torch.cat([F.pad(q_BRS, (0, size - key_size)), F.pad(dy_BRV, (size - value_size, 0))], dim=1)
    d_rows_BKW = wide_matmul(torch.cat([d_scores_BRK, probs_BRK], dim=1).mT, sources)
    d_table_UW.index_add_(0, read_BK.flatten(), d_rows_BKW.flatten(0, 1))
    output_BRV = probs_BRK @ rows_BKW[..., -value_size:] if wants_output else None
    return d_scores_BRK @ rows_BKW[..., :key_size], -(sink_BR1 * mean_BR1)[..., 0], output_BRV


def choose(q_QHS: Tensor, weights_QH: Tensor, keys: Tensor, blocks_QU: Tensor, top: int, compiled: Compiled) -> Tensor:
    """Returns the numbers of each query's best blocks, [Q, top]. Here too, -1 stands for none.

    The keys are [U, S], or [Q, U, S] if each query has its own.
    """
    count = len(q_QHS) if keys.ndim == 3 else max(2, _chunk_values(q_QHS) // (q_QHS.shape[1] * max(len(keys), 1)))
    parts = zip(q_QHS.split(count), weights_QH.split(count), strict=True)
    scores_QU = torch.cat([compiled(_scores)(q.detach(), weights.detach(), keys) for q, weights in parts])
    # Scores tie at 0. As an integer with the block's number below it, a score ranks alike in any row, tile or cache.
    bits_QU = (scores_QU + 0.0).view(torch.int32)  # the sum turns -0 into 0
    ranks_QU = (bits_QU ^ ((bits_QU >> 31) & (2**31 - 1))).long() * 2**32 - blocks_QU
    best = ranks_QU.masked_fill_(blocks_QU < 0, -(2**63)).topk(min(top, ranks_QU.shape[1]), sorted=False).indices
    return F.pad(blocks_QU.gather(1, best).int(), (0, top - best.shape[1]), value=-1)


def _scores(q_QHS: Tensor, weights_QH: Tensor, keys: Tensor) -> Tensor:
    return (matmul(q_QHS, keys.mT).relu() * weights_QH[..., None]).sum(dim=1)
