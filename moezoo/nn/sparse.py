"""Attention to the keys that an indexer picks. It is dense while every document of a micro-batch is within the budget.

T tokens, Q some of them, U those with any earlier ones, D hidden size, H query heads, G key-value heads, S head size,
V value size, W a kept row's size, K picked blocks.
"""

from functools import partial
from operator import call
from typing import Any

import torch
from torch import Tensor

from moezoo.kernels import sparse
from moezoo.nn.attention import Attention, GroupedQueryAttention
from moezoo.nn.batch import Cache, CacheShape, Context
from moezoo.nn.indexer import LatentIndexer, MeanIndexer, picked
from moezoo.nn.latent import LatentAttention
from moezoo.nn.past import Kept, Past, cache_for, past_of
from moezoo.spec import GroupedQuerySpec, LatentSpec, ModelSpec, SparseSpec


def sparse_attention(model: ModelSpec, spec: SparseSpec) -> Attention:
    if isinstance(spec.dense, LatentSpec):
        return SparseLatentAttention(model, spec.dense, spec)
    return SparseGroupedQueryAttention(model, spec.dense, spec)


class SparseLatentAttention(LatentAttention):
    """It gathers the latents, which all the heads share, and never expands them."""

    PARTS = (*LatentAttention.PARTS, "queries_and_rows")

    def __init__(self, model: ModelSpec, dense: LatentSpec, spec: SparseSpec) -> None:
        super().__init__(model, dense)
        assert dense.query_rank is not None
        self.sparse, self.chooser, self.kept = spec, spec.chooser, Kept(dense.kv_rank + dense.rotary_size)
        self.indexer = (
            None if spec.shares else LatentIndexer(model, spec.indexer, dense.query_rank).requires_grad_(False)
        )
        self.compiled: sparse.Compiled = sparse.uncompiled

    def prepare(self, context: Context) -> Any:
        return _prepare(self, context)

    def new_cache(self, shape: CacheShape) -> Cache:
        return cache_for(self, shape)._replace(fixed=self._expansions(shape.dtype, shape.device))

    def forward(self, x_TD: Tensor, inputs: Any = None) -> tuple[Tensor, None]:
        past = inputs or self.prepare(Context.of_one_document(x_TD))
        if not isinstance(past, Past):
            return super().forward(x_TD, past)
        q_THS, rows_TW, query_latent = self.queries_and_rows(x_TD, past.rope(self.rotary))
        decoding = past.context.decoding
        expansions = decoding.caches[self].fixed if decoding else self._expansions(x_TD.dtype, x_TD.device)
        seen, table_UW = _seen(self, x_TD, query_latent, past, rows_TW, self.kept.size)
        return self.output(sparse.attend(seen, q_THS, table_UW[:, None], None, *expansions)), None

    def queries_and_rows(self, x_TD: Tensor, rope: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        q_plain, q_rotary, latent_TC, k_rotary, query_latent = self._project(x_TD, rope)
        rows_TW = torch.cat([latent_TC, k_rotary[:, 0]], dim=-1)
        return torch.cat([q_plain, q_rotary], dim=-1), rows_TW, query_latent.detach()

    def _expansions(self, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns the matrices from a row to each head's key and value, with any LoRA in them."""
        identity_WW, rank = torch.eye(self.kept.size, dtype=dtype, device=device), self.spec.kv_rank
        k_WHS, v_WHV = LatentAttention.keys_and_values(self, identity_WW[:, :rank], identity_WW[:, None, rank:])
        return k_WHS.permute(1, 2, 0).contiguous(), v_WHV.transpose(0, 1).contiguous()


class SparseGroupedQueryAttention(GroupedQueryAttention):
    def __init__(self, model: ModelSpec, dense: GroupedQuerySpec, spec: SparseSpec) -> None:
        super().__init__(model, dense)
        self.sparse, self.chooser, self.kept = spec, spec.chooser, Kept(2 * dense.kv_heads * dense.head_size)
        self.indexer = None if spec.shares else MeanIndexer(model, spec.indexer).requires_grad_(False)
        self.compiled: sparse.Compiled = sparse.uncompiled

    def prepare(self, context: Context) -> Any:
        return _prepare(self, context)

    def new_cache(self, shape: CacheShape) -> Cache:
        return cache_for(self, shape)

    def forward(self, x_TD: Tensor, inputs: Any = None) -> tuple[Tensor, None]:
        past = inputs or self.prepare(Context.of_one_document(x_TD))
        if not isinstance(past, Past):
            return super().forward(x_TD, past)
        # Backward gathers again anyway, so it also projects again, and the queries are not saved.
        saves_less = past.context.tile is None and torch.is_grad_enabled()
        return self.output(*(sparse.recomputed if saves_less else call)(self._attend, x_TD, past)), None

    def _attend(self, x_TD: Tensor, past: Past) -> tuple[Tensor, ...]:
        q_THS, k_TGS, v_TGS, *gate = self.qkv(x_TD, past.rope(self.rotary))
        rows_TW = torch.cat([k_TGS, v_TGS], dim=-1).flatten(1)
        seen, table_UW = _seen(self, x_TD, None, past, rows_TW, self.spec.head_size)
        return sparse.attend(seen, q_THS, table_UW.unflatten(1, (self.spec.kv_heads, -1))), *gate


SparseAttention = SparseLatentAttention | SparseGroupedQueryAttention


def _prepare(layer: SparseAttention, context: Context) -> Any:
    is_dense = not context.decoding and layer.sparse.indexer.sees_all(max(context.batch.lengths, default=0))
    return Attention.prepare(layer, context) if is_dense else past_of(layer, context, layer.compiled)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # traced, each new set of lengths would compile again
def _seen(
    layer: SparseAttention, x_TD: Tensor, query_latent: Tensor | None, past: Past, rows_TW: Tensor, value_size: int
) -> tuple[sparse.Seen, Tensor]:
    """Returns what each token sees, and the table of the rows."""
    blocks_TK = picked(layer.indexer, layer.sparse.chooser, x_TD, query_latent, past)
    places = partial(_places, layer.sparse, layer.kept, past, blocks_TK)
    return sparse.Seen(places, layer.spec.scale, value_size, past.compiled), past.blocks(layer.kept, rows_TW)


def _places(spec: SparseSpec, kept: Kept, past: Past, blocks_TK: Tensor, rows: slice) -> Tensor:
    """Finds the tokens of some queries' picked blocks, and of the block that each has yet to finish."""
    ratio, seen_Q1 = spec.indexer.ratio, past.positions_T[rows, None] + 1
    if ratio == 1:
        return past.places(kept, rows, blocks_TK[rows])
    offsets = torch.arange(ratio, device=blocks_TK.device)
    tail = seen_Q1 // ratio * ratio + offsets[: (ratio - 1) * spec.indexer.tail]
    positions = [(blocks_TK[rows, :, None].long() * ratio + offsets).flatten(1), tail.where(tail < seen_Q1, -1)]
    return past.places(kept, rows, torch.cat(positions, dim=1))
