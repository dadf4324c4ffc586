"""Attention over the keys and values that decoding keeps, which are [R, G, C, S] and [R, G, C, V].

A row's slots form a ring, so a layer with a window needs no more of them than that. Slot 0 is not part of the ring and
stays zero, so that a bias on its score is an attention sink.

R rows, C slots, U those that are looked at, T tokens, H query heads, G key-value heads, S head size, V value size.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.ops.attention import Attend, sdpa, without_cudnn
from moezoo.ops.gemm import gemm_dtype


def empty(rows: int, tokens: int, heads: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns room for this many keys or values in each row. `heads` gives their number and size."""
    return torch.zeros(rows, heads[0], 1 + tokens, heads[1], dtype=gemm_dtype(dtype, device.type), device=device)


class Places(NamedTuple):
    """Where each token of a step is written, and what it sees."""

    rows_T: Tensor
    slots_T: Tensor
    bias_T11U: Tensor


def places(positions_T: Tensor, reach: int, keys: Tensor) -> Places:
    """Places token i in row i. Every position is below `reach`."""
    ring, device = keys.shape[2] - 1, keys.device
    order_U = torch.arange(-1, min(reach, ring), device=device)
    is_seen_TU = (order_U >= 0) & (order_U <= positions_T[:, None])
    bias_TU = keys.new_full(is_seen_TU.shape, -torch.inf).masked_fill_(is_seen_TU, 0)
    return Places(torch.arange(len(positions_T), device=device), 1 + positions_T % ring, bias_TU[:, None, None])


def for_step(keys: Tensor, values: Tensor, at: Places) -> Attend:
    """Returns attention for one new token in each of the first rows, as one call. The keys may be the values too."""

    def attend(q_THS: Tensor, k_TGS: Tensor, v_TGV: Tensor, scale: float, sinks_H: Tensor | None = None) -> Tensor:
        keys[at.rows_T, :, at.slots_T] = k_TGS.to(keys.dtype)
        if values is not keys:
            values[at.rows_T, :, at.slots_T] = v_TGV.to(keys.dtype)
        # The heads that share a key are one matrix of queries, so each key is read once.
        q, bias = q_THS.unflatten(1, (keys.shape[1], -1)).to(keys.dtype), at.bias_T11U
        if sinks_H is not None:
            bias = bias.repeat(1, *q.shape[1:3], 1)
            bias[..., 0] = sinks_H.view(q.shape[1:3])
        k, v = (x[: len(q), :, : bias.shape[-1]] for x in (keys, values))
        with without_cudnn():
            return F.scaled_dot_product_attention(q, k, v, bias, scale=scale).flatten(1, 2).to(q_THS.dtype)

    return attend


def for_prompts(
    keys: Tensor, values: Tensor, window: int | None, rows: Sequence[int], starts: Sequence[int], lengths: Sequence[int]
) -> Attend:
    """Returns attention for documents that each continue one of `rows`, from a position in `starts`."""
    ring = keys.shape[2] - 1

    def last_slots(start: int, stop: int) -> Tensor:
        return 1 + torch.arange(max(start, stop - ring), stop, device=keys.device) % ring

    def extend(kept_GCS: Tensor, new_TGS: Tensor, start: int) -> Tensor:
        """Stores the new tokens, and returns them after the earlier ones."""
        past_UGS, slots = kept_GCS[:, last_slots(0, start)].transpose(0, 1), last_slots(start, start + len(new_TGS))
        kept_GCS[:, slots] = new_TGS[-ring:].transpose(0, 1).to(kept_GCS.dtype)
        return torch.cat([past_UGS.to(new_TGS.dtype), new_TGS])

    def attend(q_THS: Tensor, k_TGS: Tensor, v_TGV: Tensor, scale: float, sinks_H: Tensor | None = None) -> Tensor:
        outputs, parts = [], (x.split(list(lengths)) for x in (q_THS, k_TGS, v_TGV))
        for row, start, q, k, v in zip(rows, starts, *parts, strict=True):
            k = extend(keys[row], k, start)
            v = k if values is keys else extend(values[row], v, start)
            outputs.append(sdpa(q, k, v, scale, window, sinks_H))
        return torch.cat(outputs)

    return attend
