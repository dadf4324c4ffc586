"""A row of tokens as a tree, so that documents which start alike hold their common tokens once.

The row is in depth-first order. So token j is an ancestor of token i, or is i, if `j <= i < end[j]`, and a token's
position is its depth.  T tokens in the row, S spans, Q queries in a block, U its keys, X earlier tokens.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

ROOT = -1
_KEY_MULTIPLE = 32  # oneDNN generates a kernel for each shape
_GPU_BLOCK = 512  # queries


class Tokens(NamedTuple):
    """Describes a row, or a stretch of it after the `earlier` tokens that it looks back on."""

    depths_T: NDArray[np.int64]
    ends_T: NDArray[np.int64]  # the place after a token's last descendant among these
    parents_T: NDArray[np.int64]  # ROOT if it is not among these
    earlier: int = 0

    def looked_back_on(self, rows: slice, window: int | None) -> NDArray[np.int64]:
        """Returns the places before a stretch that it sees. They are all ancestors of its first token."""
        path_X = np.flatnonzero(self.ends_T[: rows.start] > rows.start)
        if window is None:
            return path_X
        parents = self.parents_T[rows]
        branches = np.unique(self.depths_T[rows][(parents != ROOT) & (parents < rows.start)])
        depths_X = self.depths_T[path_X]
        return path_X[branches[branches.searchsorted(depths_X, side="right")] - depths_X < window]

    def stretch(self, rows: slice, earlier_X: NDArray[np.int64]) -> "Tokens":
        places = np.concatenate([earlier_X, np.arange(rows.start, rows.stop)])
        parents = places.searchsorted(self.parents_T[places])
        parents = np.where(places[parents] == self.parents_T[places], parents, ROOT)
        return Tokens(self.depths_T[places], places.searchsorted(self.ends_T[places]), parents, len(earlier_X))


class Ancestors(NamedTuple):
    """Finds a token's ancestor at any depth, on the device. It is the latest token so far at that depth."""

    sorted_T: Tensor  # each token's `depth * T + place`
    own: Tensor  # the places of the tokens after the earlier ones

    @classmethod
    def of(cls, tokens: Tokens, device: torch.device) -> Self:
        count = len(tokens.depths_T)
        sorted_T = torch.from_numpy(np.sort(tokens.depths_T * count + np.arange(count))).to(device, non_blocking=True)
        return cls(sorted_T, torch.arange(tokens.earlier, count, device=device))

    def at(self, rows: slice, depths: Tensor) -> Tensor:
        """Takes a list of depths for each of these tokens, and returns the places. A negative depth gives -1."""
        count = len(self.sorted_T)
        found = torch.searchsorted(self.sorted_T, depths * count + self.own[rows, None], right=True)
        return (self.sorted_T[found - 1] % count).where(depths >= 0, -1)


class Tree(NamedTuple):
    spans: tuple[int, ...]  # the lengths of the row's stretches with no fork
    parents: tuple[int, ...]  # for each, the earlier span whose last token it follows, or ROOT

    @classmethod
    def flat(cls, lengths: Sequence[int]) -> Self:
        return cls(tuple(lengths), (ROOT,) * len(lengths))

    @classmethod
    def grow(cls, lengths: Sequence[int], shared: Sequence[int]) -> tuple[Self, NDArray[np.int64]]:
        """Joins documents, of which each starts with `shared` tokens of the one before it.

        Also returns the place in the row of every token of every document.
        """
        paths, stop = [np.arange(0)], 0
        follows: dict[int, int] = {}  # by the first token of a span, the token before it
        for length, common in zip(lengths, shared, strict=True):
            start, stop = stop, stop + length - common
            fork = int(paths[-1][common - 1]) if common else ROOT
            if start < stop:
                follows[start] = fork
            if fork + 1 < start:
                follows.setdefault(fork + 1, fork)
            paths.append(np.concatenate([paths[-1][:common], np.arange(start, stop)]))
        starts_S = sorted(follows)
        parents_S = np.searchsorted(starts_S, [follows[start] for start in starts_S], side="right") - 1
        return cls(tuple(np.diff([*starts_S, stop]).tolist()), tuple(parents_S.tolist())), np.concatenate(paths)

    @property
    def is_flat(self) -> bool:
        return all(parent == ROOT for parent in self.parents)

    def positions(self) -> NDArray[np.int64]:
        depths_S: list[int] = []
        for parent in self.parents:
            depths_S.append(0 if parent == ROOT else depths_S[parent] + self.spans[parent])
        starts_S = np.cumsum(self.spans) - self.spans
        return np.arange(sum(self.spans)) + np.repeat(depths_S - starts_S, self.spans)

    def ends(self) -> NDArray[np.int64]:
        """Returns, for each token, the place after its last descendant."""
        ends_S = np.cumsum(self.spans).tolist()
        for span, parent in reversed(list(enumerate(self.parents))):
            if parent != ROOT:
                ends_S[parent] = max(ends_S[parent], ends_S[span])
        return np.repeat(ends_S, self.spans)

    def tokens(self) -> Tokens:
        stops_S, parents_T = np.cumsum(self.spans), np.arange(sum(self.spans)) - 1
        for span, parent in enumerate(self.parents):
            if self.spans[span]:
                parents_T[stops_S[span] - self.spans[span]] = ROOT if parent == ROOT else stops_S[parent] - 1
        return Tokens(self.positions(), self.ends(), parents_T)


class QueryBlock(NamedTuple):
    rows: slice
    keys_U: Tensor  # places in the row. Some are repeated as padding
    stops_U: Tensor  # the place of the first query that is not below a key
    depths_U: Tensor
    window: int | None
    earlier: int  # the keys before the first query
    depths_Q: Tensor

    def visible(self) -> Tensor:
        """Returns which keys each query sees, [Q, U]."""
        queries_Q1 = torch.arange(self.rows.start, self.rows.stop, device=self.keys_U.device)[:, None] + self.earlier
        visible_QU = (self.keys_U <= queries_Q1) & (queries_Q1 < self.stops_U)
        if self.window is not None:
            visible_QU &= self.depths_Q[:, None] - self.window < self.depths_U
        return visible_QU

    def split(self, keys: int) -> list["QueryBlock"]:
        """Returns the same queries with a few of the keys at a time."""
        parts = zip(*(each.split(keys) for each in (self.keys_U, self.stops_U, self.depths_U)), strict=True)
        return [self._replace(keys_U=places, stops_U=stops, depths_U=depths) for places, stops, depths in parts]


def query_blocks(tokens: Tokens, window: int | None, device: torch.device, every: int = 1) -> Iterator[QueryBlock]:
    """Cuts a row into blocks of queries, each with the keys that it needs: its own, and its first token's ancestors.

    So a window, or a prefix that many short branches share, costs no more than the keys that are seen. With `every`,
    the keys are only the tokens that finish a block of that many.
    """
    depths_T, ends_T, _, earlier = tokens
    size = _cpu_block(depths_T[earlier:].clip(max=window or len(ends_T)).mean()) if device.type == "cpu" else _GPU_BLOCK
    for start in range(earlier, len(ends_T), size):
        stop = min(start + size, len(ends_T))
        keys_U = np.flatnonzero(ends_T[:stop] > start)
        keys_U = keys_U[depths_T[keys_U] % every == every - 1]
        if window is not None:
            # Of the queries below a key, the shallowest is the last to lose sight of it.
            shallowest_Q = np.minimum.accumulate(depths_T[start:stop])
            keys_U = keys_U[shallowest_Q[ends_T[keys_U].clip(max=stop) - start - 1] - depths_T[keys_U] < window]
        listed_3U = np.pad([keys_U, ends_T[keys_U], depths_T[keys_U]], ((0, 0), (-len(keys_U) % _KEY_MULTIPLE, 0)))
        keys, stops, depths = torch.from_numpy(listed_3U).to(device, non_blocking=True)
        yield QueryBlock(
            slice(start - earlier, stop - earlier), keys, stops, depths, window, earlier, depths[start - stop :]
        )


def _cpu_block(keys_seen: float) -> int:
    """Half of a block's own keys are hidden from a query, so larger blocks pay only where many more are seen."""
    return 96 if keys_seen < 256 else 128 if keys_seen < 512 else 256
