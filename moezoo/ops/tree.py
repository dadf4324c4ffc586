"""A row of tokens as a tree, so that documents which start alike hold their common tokens once.

The row is in depth-first order. So token j is an ancestor of token i, or is i, if `j <= i < end[j]`, and a token's
position is its depth.  T tokens in the row, U tokens of all the documents, S spans.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

ROOT = -1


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
