"""Lets a layer look along each token's ancestors: in a row, which may be a tree or a tile of one, or in a cache.

A layer declares what it looks back on as `Kept` attributes, and is then written once for training and for decoding.
Blocks of tokens are numbered from their document's start. A block belongs to its last token, so one that spans a fork
exists once in each branch that finishes it.

T tokens, N those that finish a block, Q some queries, U rows of a table, W tokens in a window, K blocks that a query
sees, S a row's size, R rows of a cache, D documents.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from moezoo.kernels import sparse
from moezoo.kernels.tree import Ancestors, Tokens, query_blocks
from moezoo.nn import backends
from moezoo.nn.attention import rotary_tables
from moezoo.nn.batch import Cache, CacheShape, Context, Decoding, Sublayer
from moezoo.spec import RotarySpec

_PROMPT_QUERIES = 256  # that are scored together


@dataclass(frozen=True, eq=False)
class Kept:
    """Declares a row of this size for each token in a `window`, or without one, for every block of `ratio` tokens."""

    size: int
    window: int | None = None
    ratio: int = 1
    dtype: torch.dtype | None = None  # by default, the one that the model computes in


def kept_in(layer: nn.Module) -> list[Kept]:
    return [each for module in layer.modules() for each in vars(module).values() if isinstance(each, Kept)]


def cache_for(layer: Sublayer, shape: CacheShape) -> Cache:
    def zeros(kept: Kept) -> Tensor:
        slots = shape.length // kept.ratio + 1 if kept.window is None else kept.window - 1
        return torch.zeros(shape.rows, slots, kept.size, dtype=kept.dtype or shape.dtype, device=shape.device)

    return Cache(tuple(map(zeros, kept_in(layer))))


def past_of(layer: Sublayer, context: Context, compiled: sparse.Compiled = sparse.uncompiled) -> "Past":
    past = _InCache(context, context.decoding, layer) if context.decoding else _InRow(context)
    past.compiled = backends.pick_sparse(context, compiled)  # its first-use check cannot run inside a recomputation
    return past


class Past(ABC):
    """Serves one layer in one pass. A place is the number of a row in a table, and -1 stands for none."""

    compiled: sparse.Compiled  # how the layer's sparse kernels run

    def __init__(self, context: Context, longest: int) -> None:
        self.context, self.positions_T = context, context.positions_T
        self.longest = longest  # a bound on the tokens in a document, which is the same in all the tiles of a row

    def rope(self, spec: RotarySpec | None, ratio: int = 0) -> tuple[Tensor, ...]:
        """Returns cosine and sine for each token, or with a `ratio`, for the first token of each finished block."""
        if spec is None:
            return ()

        def tables() -> tuple[Tensor, ...]:
            return rotary_tables(
                spec, self.positions_T[self.finishing(ratio)] + 1 - ratio if ratio else self.positions_T
            )

        return self.context.cached((spec, ratio), tables)

    def members(self, kept: Kept, x_TS: Tensor, ratio: int) -> tuple[Tensor, Tensor]:
        """Returns the window that ends with each finished block, [N, W, S], and which of its tokens exist."""
        table_US, places_TW = self.recent(kept, x_TS)
        places_NW = places_TW[self.finishing(ratio)].flip(1)
        return table_US.index_select(0, places_NW.clamp(min=0).flatten()).unflatten(0, places_NW.shape), places_NW >= 0

    def finishing(self, ratio: int) -> Tensor:
        """Lists the tokens that finish a block."""
        return self.context.cached((Past, ratio), partial(self._finishing, ratio))

    @abstractmethod
    def recent(self, kept: Kept, x_TS: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a table with the earlier tokens' rows, and the places of each token, its parent and so on, [T, W]."""

    @abstractmethod
    def blocks(self, kept: Kept, x_NS: Tensor) -> Tensor:
        """Returns a table with the rows of these finished blocks and of all the earlier ones."""

    @abstractmethod
    def places(self, kept: Kept, rows: slice, blocks_QK: Tensor) -> Tensor:
        """Finds blocks in that table by their numbers, for some of the tokens. A negative number is no block."""

    @abstractmethod
    def candidates(self, kept: Kept, table_US: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yields some tokens, rows of that table, and the number of each row's block for each token that sees it."""

    @abstractmethod
    def _finishing(self, ratio: int) -> Tensor: ...

    def _sent(self, numbers: np.ndarray) -> Tensor:
        return torch.from_numpy(numbers).to(self.context.device, non_blocking=True)


class _InRow(Past):
    def __init__(self, context: Context) -> None:
        super().__init__(context, max(context.batch.lengths, default=1))

    def recent(self, kept: Kept, x_TS: Tensor) -> tuple[Tensor, Tensor]:
        def places() -> Tensor:
            lags_W = torch.arange(kept.window or 1, device=x_TS.device)
            return self._ancestors(kept.window).at(slice(None), self.positions_T[:, None] - lags_W)

        return self._with_earlier(kept, x_TS), self.context.cached((Kept, kept.window), places)

    def blocks(self, kept: Kept, x_NS: Tensor) -> Tensor:
        if kept.ratio > 1:
            x_NS = x_NS.new_zeros(len(self.positions_T), kept.size).index_copy(0, self.finishing(kept.ratio), x_NS)
        return self._with_earlier(kept, x_NS)

    def places(self, kept: Kept, rows: slice, blocks_QK: Tensor) -> Tensor:
        return self._ancestors(None).at(rows, (blocks_QK.long() + 1) * kept.ratio - 1)

    def candidates(self, kept: Kept, table_US: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        for block in query_blocks(self._tokens(None), None, self.context.device, every=kept.ratio):
            yield block.rows, table_US[block.keys_U], (block.depths_U // kept.ratio).int().where(block.visible(), -1)

    def _finishing(self, ratio: int) -> Tensor:
        tokens = self._tokens(1)
        return self._sent(np.flatnonzero(tokens.depths_T[tokens.earlier :] % ratio == ratio - 1))

    def _with_earlier(self, kept: Kept, x_TS: Tensor) -> Tensor:
        return x_TS if self.context.tile is None else self.context.tile.with_earlier(kept, kept.window, x_TS)[0]

    def _tokens(self, window: int | None) -> Tokens:
        tile = self.context.tile
        return self.context.cached(Tokens, self.context.batch.tree.tokens) if tile is None else tile.tokens(window)

    def _ancestors(self, window: int | None) -> Ancestors:
        return self.context.cached((Ancestors, window), lambda: Ancestors.of(self._tokens(window), self.context.device))


class _InCache(Past):
    """In a step every token writes its block, finished or not, so that no shape depends on a position."""

    def __init__(self, context: Context, decoding: Decoding, layer: Sublayer) -> None:
        self._decoding, self._lengths = decoding, context.batch.lengths
        stops = (start + length for start, length in zip(decoding.starts, self._lengths, strict=False))
        super().__init__(context, max(stops, default=decoding.max_position))
        self._tensors = dict(zip(kept_in(layer), decoding.caches[layer].by_row, strict=True))
        self._rows_D, self._documents_T, self._offsets_T, self._lasts_D = context.cached(Decoding, self._layout)
        self._rows_T = self._rows_D[self._documents_T]

    def recent(self, kept: Kept, x_TS: Tensor) -> tuple[Tensor, Tensor]:
        history_RWS = self._tensors[kept]
        slots, table_US = history_RWS.shape[1], torch.cat([history_RWS[self._rows_D].flatten(0, 1), x_TS])
        lags_W = torch.arange(slots + 1, device=x_TS.device)
        own_T = torch.arange(len(table_US) - len(x_TS), len(table_US), device=x_TS.device)
        before_T = (self._documents_T + 1) * slots + self._offsets_T
        places_TW = own_T[:, None].where(lags_W <= self._offsets_T[:, None], before_T[:, None]) - lags_W
        history_RWS[self._rows_D] = table_US[places_TW[self._lasts_D, :slots].flip(1)]
        return table_US, places_TW.where(lags_W <= self.positions_T[:, None], -1)

    def blocks(self, kept: Kept, x_NS: Tensor) -> Tensor:
        tokens_N = self.finishing(kept.ratio)
        self._tensors[kept][self._rows_T[tokens_N], self.positions_T[tokens_N] // kept.ratio] = x_NS
        return self._tensors[kept].flatten(0, 1)

    def places(self, kept: Kept, rows: slice, blocks_QK: Tensor) -> Tensor:
        return (self._rows_T[rows, None] * self._tensors[kept].shape[1] + blocks_QK).where(blocks_QK >= 0, -1)

    def candidates(self, kept: Kept, table_US: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        def seen(rows: slice, keys: Tensor) -> tuple[slice, Tensor, Tensor]:
            blocks_U = torch.arange(keys.shape[-2], device=keys.device)
            return rows, keys, blocks_U.where(blocks_U < (self.positions_T[rows, None] + 1) // kept.ratio, -1)

        keys_RUS, decoding = self._tensors[kept], self._decoding
        if decoding.rows is None:
            yield seen(slice(None), keys_RUS[: len(self.positions_T), : self.longest // kept.ratio])
        firsts = accumulate(self._lengths, initial=0)
        for row, start, length, first in zip(decoding.rows or (), decoding.starts, self._lengths, firsts, strict=False):
            for done in range(0, length, _PROMPT_QUERIES):
                stop = min(done + _PROMPT_QUERIES, length)
                yield seen(slice(first + done, first + stop), keys_RUS[row, : (start + stop) // kept.ratio])

    def _finishing(self, ratio: int) -> Tensor:
        if self._decoding.rows is None:
            return self._documents_T
        parts = zip(self._decoding.starts, self._lengths, strict=True)
        positions_T = np.concatenate([start + np.arange(length) for start, length in parts])
        return self._sent(np.flatnonzero(positions_T % ratio == ratio - 1))

    def _layout(self) -> tuple[Tensor, ...]:
        """Returns each document's row, each token's document and its offset in that, and each document's last token."""
        if self._decoding.rows is None:
            tokens_T = torch.arange(len(self.positions_T), device=self.context.device)
            return tokens_T, tokens_T, torch.zeros_like(tokens_T), tokens_T
        lengths = self._lengths
        documents_T, offsets_T = np.arange(len(lengths)).repeat(lengths), np.concatenate(list(map(np.arange, lengths)))
        return tuple(map(self._sent, (np.array(self._decoding.rows), documents_T, offsets_T, np.cumsum(lengths) - 1)))
