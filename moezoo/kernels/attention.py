"""Causal attention within the documents of one row, which may be a tree.

T tokens, U keys, H query heads, G key-value heads, S head size, V value size, B blocks of tokens.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint

from moezoo.console import warn
from moezoo.kernels.compile import cause_of, compile_apart, is_compiler_error
from moezoo.kernels.cpu_attention import BlockwiseAttention
from moezoo.kernels.gemm import Card, card_of, gemm_dtype
from moezoo.kernels.tree import QueryBlock, Tokens, Tree, query_blocks
from moezoo.spec import HeadShapes

FLEX_BLOCK = 128
FLEX_HEAD_SIZES = range(16, 257)  # the tiles of a larger head overflow a GPU's shared memory
_failed_kinds: set[tuple[object, ...]] = set()  # of calls for which FlexAttention did not compile


class Attend(Protocol):
    """One is made for each micro-batch and window, and shared by the layers."""

    def __call__(
        self, q_THS: Tensor, k_TGS: Tensor, v_TGV: Tensor, scale: float, sinks_H: Tensor | None = None
    ) -> Tensor: ...


def _heads_first(x_THS: Tensor) -> Tensor:
    return x_THS.transpose(0, 1)[None]


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Turns off cuDNN's attention, which torch prefers on an H100 and which builds a plan for every new length."""
    was_enabled = cuda.cudnn_sdp_enabled()
    cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(was_enabled)


def _with_sinks(q_THS: Tensor, k_UGS: Tensor, v_UGV: Tensor, sinks_H: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Adds a first key, with no value, whose product with each query is its head's sink.

    The sink rides in 8 more columns of the queries, as a rounded part and the rest. SDPA's own mask could hold it, but
    then needs a gradient as large as all the scores.
    """
    rounded_H = sinks_H.to(q_THS.dtype)
    columns_H8 = F.pad(torch.stack([rounded_H, (sinks_H - rounded_H).to(q_THS.dtype)], dim=-1), (0, 6))
    k_UGS = F.pad(k_UGS, (0, 8, 0, 0, 1, 0))
    k_UGS[0, :, -8:] = 1
    return torch.cat([q_THS, columns_H8.expand(len(q_THS), -1, -1)], dim=-1), k_UGS, F.pad(v_UGV, (0, 0, 0, 0, 1, 0))


def sdpa(
    q_THS: Tensor, k_UGS: Tensor, v_UGV: Tensor, scale: float, window: int | None, sinks_H: Tensor | None = None
) -> Tensor:
    """Attends within one document, whose last T tokens are the queries."""
    queries, keys, mask_TU = len(q_THS), len(k_UGS), None
    if 1 < queries < keys or (window is not None and window < keys):
        mask_TU = q_THS.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        mask_TU = mask_TU.triu(keys - queries - (window or keys) + 1)
    return _masked(q_THS, k_UGS, v_UGV, scale, mask_TU, sinks_H)


def _masked(
    q_THS: Tensor, k_UGS: Tensor, v_UGV: Tensor, scale: float, mask_TU: Tensor | None, sinks_H: Tensor | None
) -> Tensor:
    """Calls SDPA. With no mask, a single query sees all keys, and several are causal."""
    queries, value_size = len(q_THS), v_UGV.shape[-1]
    is_causal = mask_TU is None and queries > 1
    if sinks_H is not None:
        q_THS, k_UGS, v_UGV = _with_sinks(q_THS, k_UGS, v_UGV, sinks_H.float() / scale)
        mask_TU = None if mask_TU is None else F.pad(mask_TU, (1, 0), value=True)
        q_THS = F.pad(q_THS, (0, 0, 0, 0, int(is_causal), 0))  # a causal kernel pairs the first query and key
    if value_size < q_THS.shape[-1]:  # the fast kernels want one size
        v_UGV = F.pad(v_UGV, (0, q_THS.shape[-1] - value_size))
    dtype = gemm_dtype(q_THS.dtype, q_THS.device.type)
    q, k, v = (_heads_first(x.to(dtype)) for x in (q_THS, k_UGS, v_UGV))
    is_grouped = q.is_cuda and k.shape[1] < q.shape[1]
    if is_grouped and not cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, mask_TU, 0.0, is_causal, True)):
        # Only the flash kernel shares key heads. Where it cannot run, as in float32, torch would hold every score.
        # They are copied, as the other kernel misreads its mask if the heads have a stride of 0 (pytorch#191937).
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    with without_cudnn() if q.is_cuda else nullcontext():
        gqa = q.shape[1] != k.shape[1]
        out = F.scaled_dot_product_attention(q, k, v, mask_TU, is_causal=is_causal, scale=scale, enable_gqa=gqa)
    return out.squeeze(0).transpose(0, 1)[-queries:, :, :value_size].to(q_THS.dtype)


def without_flex(row: Tree | Tokens, window: int | None) -> Attend:
    """Returns attention that calls SDPA on each document, or works in blocks of queries where that is better."""
    blocks = cache(lambda device: list(query_blocks(row.tokens() if isinstance(row, Tree) else row, window, device)))
    spans = list(row.spans) if isinstance(row, Tree) and row.is_flat else []
    is_causal = bool(spans) and (window is None or window >= max(spans))

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # traced, each new set of lengths would compile again
    def attend(q_THS: Tensor, k_TGS: Tensor, v_TGV: Tensor, scale: float, sinks_H: Tensor | None = None) -> Tensor:
        trains_narrow = q_THS.itemsize < 4 and torch.is_grad_enabled()
        if q_THS.is_cpu and (not is_causal or trains_narrow or sinks_H is not None):
            plain = spans if is_causal else ()
            return BlockwiseAttention.apply(blocks(q_THS.device), plain, q_THS, k_TGS, v_TGV, scale, sinks_H)
        if not spans:
            return _in_blocks(blocks(q_THS.device), q_THS, k_TGS, v_TGV, scale, sinks_H)
        documents = zip(*(x.split(spans) for x in (q_THS, k_TGS, v_TGV)), strict=True)
        return torch.cat([sdpa(q, k, v, scale, window, sinks_H) for q, k, v in documents])

    return attend


def _in_blocks(
    blocks: Sequence[QueryBlock], q_THS: Tensor, k_TGS: Tensor, v_TGV: Tensor, scale: float, sinks_H: Tensor | None
) -> Tensor:
    """Backward gathers each block's keys again, or a shared prefix would be saved once for each block below it."""

    def attend(block: QueryBlock, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        return _masked(q, k[block.keys_U], v[block.keys_U], scale, block.visible(), sinks)

    parts = zip(blocks, q_THS.split(blocks[0].rows.stop), strict=True)
    return torch.cat([checkpoint(attend, *part, k_TGS, v_TGV, sinks_H, use_reentrant=False) for part in parts])


def suits_flex(heads: HeadShapes) -> bool:
    return all(size in FLEX_HEAD_SIZES for _, size in heads)


def _window_starts(positions_T: Tensor, window: int) -> Tensor:
    """Finds each token's furthest ancestor within the window. It is the latest token so far at that depth."""
    tokens = len(positions_T)
    index_T = torch.arange(tokens, device=positions_T.device)
    sorted_T, order_T = (positions_T * tokens + index_T).sort()
    depths_T = (positions_T - window + 1).clamp(min=0)
    return order_T[torch.searchsorted(sorted_T, depths_T * tokens + index_T, right=True) - 1]


class DocumentMask(NamedTuple):
    """A block mask as plain tensors, so that one compiled graph takes it at any length."""

    ends_U: Tensor  # a key is seen by the queries before this one
    earliest_T: Tensor  # and a query sees the keys from this one on
    blocks: list[Tensor]  # the lists of partial and of whole blocks, by query and then by key
    starts_U: Tensor | None = None  # the first query that sees a key, if some keys come before all the queries

    def for_tokens(self, queries: int, keys: int) -> BlockMask:
        ends_U, earliest_T, blocks, starts_U = self

        def is_seen(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            start = key if starts_U is None else starts_U[key]
            return (start <= query) & (query < ends_U[key]) & (key >= earliest_T[query])

        listed: list[Any] = [each[None, None] for each in blocks]
        return BlockMask((queries, keys), *listed, BLOCK_SIZE=(FLEX_BLOCK, FLEX_BLOCK), mask_mod=is_seen)  # type: ignore[misc]


def document_mask(
    positions_U: Tensor, window: int | None, ends_U: Tensor | None = None, earlier: int = 0
) -> DocumentMask:
    """Builds the block mask from each block's extremes, and not from all pairs.

    A tree gives its `ends`. The first `earlier` tokens are keys and no queries.
    """
    keys, device = len(positions_U), positions_U.device
    if ends_U is None:
        documents_U = (positions_U == 0).cumsum(dim=0)
        ends_U = torch.searchsorted(documents_U, documents_U, right=True)
    ends_U = F.pad(ends_U - earlier, (0, -keys % FLEX_BLOCK)).int()
    earliest_T = (torch.zeros_like(positions_U) if window is None else _window_starts(positions_U, window))[earlier:]
    earliest_T = F.pad(earliest_T, (0, -len(earliest_T) % FLEX_BLOCK), value=keys).int()
    least_end_B, most_end_B = ends_U.view(-1, FLEX_BLOCK).aminmax(dim=1)
    least_earliest_B1, most_earliest_B1 = earliest_T.view(-1, FLEX_BLOCK).aminmax(dim=1, keepdim=True)
    keys_B = torch.arange(0, keys, FLEX_BLOCK, device=device)  # the first of each block
    queries_B1 = keys_B[: len(most_earliest_B1), None]
    touched_BB = (queries_B1 < most_end_B) & (least_earliest_B1 < keys_B + FLEX_BLOCK)
    whole_BB = (queries_B1 + FLEX_BLOCK <= least_end_B) & (most_earliest_B1 <= keys_B)
    touched_BB, whole_BB = touched_BB.tril(-(-earlier // FLEX_BLOCK)), whole_BB.tril(earlier // FLEX_BLOCK - 1)
    blocks = []
    for chosen_BB in (touched_BB & ~whole_BB, whole_BB, (touched_BB & ~whole_BB).T, whole_BB.T):
        chosen_BB = chosen_BB.int().contiguous()
        blocks += [chosen_BB.sum(dim=-1).int(), chosen_BB.argsort(dim=-1, descending=True, stable=True).int()]
    starts = [torch.arange(-earlier, len(ends_U) - earlier, dtype=torch.int32, device=device)] if earlier else []
    _of_any_size(ends_U, earliest_T, *blocks, *starts)
    return DocumentMask(ends_U, earliest_T, blocks, *starts)


def _of_any_size(*tensors: Tensor, dims: int = 2) -> None:
    for tensor in () if torch.compiler.is_compiling() else tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, list(range(min(dims, tensor.ndim))))


def _flex(
    q_THS: Tensor,
    k_TGS: Tensor,
    v_TGV: Tensor,
    scale: float,
    sinks_H: Tensor | None,
    mask: DocumentMask,
    card: Card | None,
) -> Tensor:
    q, k, v = map(_heads_first, (q_THS, k_TGS, v_TGV))
    tiles = card.flex_tiles(max(q.shape[-1], v.shape[-1]), q.dtype) if card else None
    options: dict[str, Any] = {"scale": scale, "enable_gqa": True, "kernel_options": tiles}
    options["block_mask"] = mask.for_tokens(q.shape[2], k.shape[2])
    if sinks_H is None:
        out = flex_attention(q, k, v, **options)
    else:
        out, aux = flex_attention(q, k, v, **options, return_aux=AuxRequest(lse=True))
        assert aux.lse is not None
        out = (out * (aux.lse - sinks_H[:, None]).sigmoid()[..., None]).to(q.dtype)
    return out.squeeze(0).transpose(0, 1).contiguous()


@cache
def _compiled_flex(*kind: object) -> Callable[..., Tensor]:
    """Gives each kind of call its own graph, in which only the number of tokens varies."""
    return compile_apart(_flex)


class Flex:
    """FlexAttention over a row, which gives way to `otherwise` if it does not compile."""

    def __init__(
        self,
        positions_U: Tensor,
        window: int | None,
        otherwise: Attend | None = None,
        ends_U: Tensor | None = None,
        earlier: int = 0,
    ) -> None:
        self._mask, self._card = document_mask(positions_U, window, ends_U, earlier), card_of(positions_U.device)
        self._otherwise = otherwise

    def __call__(
        self, q_THS: Tensor, k_TGS: Tensor, v_TGV: Tensor, scale: float, sinks_H: Tensor | None = None
    ) -> Tensor:
        arguments = q_THS, k_TGS, v_TGV, scale, sinks_H
        if torch.compiler.is_compiling():
            return _flex(*arguments, self._mask, self._card)
        _of_any_size(q_THS, k_TGS, v_TGV, dims=1)
        tensors = [(x.shape[1:], x.dtype, x.device, x.requires_grad) for x in arguments if isinstance(x, Tensor)]
        kind = (*tensors, scale, torch.is_grad_enabled(), q_THS.is_inference(), len(q_THS) < len(k_TGS))
        if self._otherwise is None or kind not in _failed_kinds:
            try:
                return _compiled_flex(*kind)(*arguments, self._mask, self._card)
            except Exception as error:
                if self._otherwise is None or not is_compiler_error(error):
                    raise
                _failed_kinds.add(kind)
                warn(f"FlexAttention did not compile ({cause_of(error)}), so SDPA is used.", any_rank=True)
        return self._otherwise(*arguments)


# Attention over the keys and values that decoding keeps, which are [R, G, C, S] and [R, G, C, V].
# A row's slots form a ring, so a layer with a window needs no more of them than that. Slot 0 is not part of the ring
# and stays zero, so that a bias on its score is an attention sink.
# R rows, C slots, U those that are looked at, T tokens, H query heads, G key-value heads, S head size, V value size.


def empty_kv_cache(rows: int, tokens: int, heads: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns room for this many keys or values in each row. `heads` gives their number and size."""
    return torch.zeros(rows, heads[0], 1 + tokens, heads[1], dtype=gemm_dtype(dtype, device.type), device=device)


class CachePlaces(NamedTuple):
    """Where each token of a step is written, and what it sees."""

    rows_T: Tensor
    slots_T: Tensor
    bias_T11U: Tensor


def cache_places(positions_T: Tensor, max_position: int, keys: Tensor) -> CachePlaces:
    """Places token i in row i. Every position is below `max_position`."""
    ring, device = keys.shape[2] - 1, keys.device
    order_U = torch.arange(-1, min(max_position, ring), device=device)
    is_seen_TU = (order_U >= 0) & (order_U <= positions_T[:, None])
    bias_TU = keys.new_full(is_seen_TU.shape, -torch.inf).masked_fill_(is_seen_TU, 0)
    return CachePlaces(torch.arange(len(positions_T), device=device), 1 + positions_T % ring, bias_TU[:, None, None])


def decode_step(keys: Tensor, values: Tensor, at: CachePlaces) -> Attend:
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


def prefill(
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
