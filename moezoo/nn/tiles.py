"""Cuts a row of tokens into tiles that pass a block in turn, and carries what a mixer needs from one to the next.

A tile looks back only on the ancestors of its first token, such as their keys and values. Forward takes the tiles in
order and keeps those rows. Backward takes them in reverse, so a row's gradient is complete by its own tile's turn.

T tokens in a tile, X earlier tokens that it looks back on, U = X + T, N tokens that are kept, S any further sizes.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise, starmap
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moezoo.kernels.scan import Chunks, Recur
from moezoo.kernels.tree import Tokens, Tree

PARENTS = 2  # the window in which a token sees only the one before it


class Part(Protocol):
    """Stands for a `Tile` where the rest of the row is computed at the same time, on other ranks.

    So all parts of a row must call `with_earlier` alike, whatever tokens they have.
    """

    rows: slice

    def tokens(self, window: int | None) -> Tokens: ...

    def with_earlier(self, key: Hashable, window: int | None, *tensors: Tensor) -> tuple[Tensor, ...]: ...

    def scan(self, kernel_size: int) -> tuple[Chunks, Recur]:
        """Returns the part's chunks, of the rows that `with_earlier` gives, and what stands for `recur` on them."""


class Tiles:
    def __init__(self, tree: Tree, size: int, device: torch.device, most: int | None = None) -> None:
        """Cuts the row into tiles of `size` tokens. If `most` limits their number, the last takes all the rest."""
        self.tokens, self.device, length = tree.tokens(), device, sum(tree.spans)
        self.rows = rows = list(starmap(slice, pairwise([*range(0, length, size)[:most], length])))
        tokens = self.tokens

        @cache
        def kept(window: int | None) -> NDArray[np.int64]:
            is_kept = np.zeros(length, bool)
            for each in rows:
                is_kept[tokens.looked_back_on(each, window)] = True
            return np.flatnonzero(is_kept)

        self.kept = kept  # gives the places of the tokens that any tile looks back on


@dataclass
class Carry:
    """Holds the rows that one block's mixers keep for later tiles, and in backward their gradients."""

    values: dict[Hashable, Tensor] = field(default_factory=dict)
    gradients: dict[Hashable, Tensor] = field(default_factory=dict)


class _Reach(NamedTuple):
    tokens: Tokens
    taken_X: Tensor  # among the kept tokens
    given: slice  # likewise
    own_N: NDArray[np.int64]  # the same tokens, among the tile's


class Tile:
    """One tile on its way through one block. A `window` counts the token itself, and None has no limit."""

    def __init__(self, tiles: Tiles, rows: slice, carry: Carry) -> None:
        self.rows, self._tiles, self._carry = rows, tiles, carry
        self._reaches: dict[int | None, _Reach] = {}
        self._taken: list[tuple[Hashable, Tensor, Tensor]] = []
        self._given: list[tuple[Hashable, slice, Tensor]] = []

    def tokens(self, window: int | None) -> Tokens:
        """Describes the rows that `with_earlier` returns."""
        return self._reach(window).tokens

    def kept(self, window: int | None) -> NDArray[np.int64]:
        """Lists the tile's tokens that later tiles look back on."""
        return self._reach(window).own_N

    def with_earlier(self, key: Hashable, window: int | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Puts the rows of the earlier tokens before the tile's own, in each of these tensors."""
        own_N, joined = self._sent(self.kept(window)), []
        for number, x_TS in enumerate(tensors):
            x_XS = self.take((key, number), window, x_TS)
            self.give((key, number), window, x_TS.index_select(0, own_N))
            joined.append(torch.cat([x_XS, x_TS]) if len(x_XS) else x_TS)
        return tuple(joined)

    def take(self, key: Hashable, window: int | None, like_TS: Tensor) -> Tensor:
        """Returns the rows that earlier tiles gave for the tokens that this one looks back on."""
        if key not in self._carry.values:
            self._carry.values[key] = like_TS.new_empty(len(self._tiles.kept(window)), *like_TS.shape[1:])
        taken_X = self._reach(window).taken_X
        x_XS = self._carry.values[key].index_select(0, taken_X)
        if len(x_XS) and like_TS.requires_grad and torch.is_grad_enabled():
            self._taken.append((key, taken_X, x_XS.requires_grad_()))
        return x_XS

    def give(self, key: Hashable, window: int | None, x_NS: Tensor) -> None:
        """Keeps a row for each token of `kept`. It must follow the `take` of its key."""
        given = self._reach(window).given
        self._carry.values[key][given] = x_NS.detach()
        if len(x_NS) and x_NS.requires_grad:
            self._given.append((key, given, x_NS))

    def backward(self, outputs: list[Tensor], gradients: list[Tensor]) -> None:
        """Runs the tile's backward pass, with the gradients of what it gave. It adds to those of what it took."""
        sums = self._carry.gradients
        later = {x_NS: sums[key][given].to(x_NS.dtype) for key, given, x_NS in self._given if key in sums}
        torch.autograd.backward([*outputs, *later], [*gradients, *later.values()])
        for key, taken_X, x_XS in self._taken:
            if x_XS.grad is not None:
                if key not in sums:
                    sums[key] = torch.zeros_like(self._carry.values[key], dtype=torch.float32)
                sums[key].index_add_(0, taken_X, x_XS.grad.float())

    def _reach(self, window: int | None) -> _Reach:
        if window not in self._reaches:
            row, kept_N = self._tiles.tokens, self._tiles.kept(window)
            earlier_X = row.looked_back_on(self.rows, window)
            given = slice(*kept_N.searchsorted([self.rows.start, self.rows.stop]).tolist())
            taken_X, own_N = self._sent(kept_N.searchsorted(earlier_X)), kept_N[given] - self.rows.start
            self._reaches[window] = _Reach(row.stretch(self.rows, earlier_X), taken_X, given, own_N)
        return self._reaches[window]

    def _sent(self, places: NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(places).to(self._tiles.device, non_blocking=True)
