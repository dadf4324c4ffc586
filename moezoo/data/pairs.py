"""Holds preference pairs, each as one example with the documents of both its sides.  N pairs, D documents."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from moezoo.data.examples import Examples
from moezoo.data.prefixes import least_savings, shared_lengths
from moezoo.data.records import ANSWERS
from moezoo.spec import IGNORE


class Pairs(Examples):
    """The store has a pair's chosen document as it would an example, and then the rejected one's ids and labels.

    Where a side has several documents, the pair starts with minus the size of a table, and ends with that table: the
    documents' lengths, with a 0 between the sides. A pair's length and its labelled tokens are those of all of them.
    """

    DOCUMENTS = 2

    @classmethod
    def in_order(cls, store: NDArray[np.int32], lengths_N: NDArray[np.int64], labelled_N: NDArray[np.int64]) -> Self:
        starts, stop = [], 0
        for length in lengths_N.tolist():
            starts.append(stop + 1)
            stop += 1 + 2 * length + max(0, -int(store[stop]))
        return cls(store, np.array(starts, np.int64), lengths_N, labelled_N)

    def by_side(self) -> tuple[Examples, NDArray[np.int64]]:
        """Returns the documents, and the side of each: 2n if pair n chose it, and 2n + 1 if it rejected it."""
        rows = []
        for number, (start, total) in enumerate(zip(self.starts_N.tolist(), self.lengths_N.tolist(), strict=True)):
            first, side = int(self.store[start - 1]), 2 * number
            table = [first, 0, total - first] if first > 0 else self.store[start + 2 * total :][:-first].tolist()
            for length in table:
                if length:
                    labels = self.store[start + length + 1 : start + 2 * length]
                    rows.append((start, length, np.count_nonzero(labels != IGNORE), side))
                start, side = start + 2 * length, side + (not length)
        starts_D, lengths_D, labelled_D, sides_D = np.array(rows, np.int64).reshape(-1, 4).T.copy()
        return Examples(self.store, starts_D, lengths_D, labelled_D, self.branch_padding), sides_D

    @property
    def documents(self) -> Examples:
        return self.by_side()[0]

    def roles(self) -> list[str]:
        return [ANSWERS[side % 2] for side in self.by_side()[1]]

    def records(self) -> Iterator[dict[str, Any]]:
        documents, sides_D = self.by_side()
        rows = documents.records()
        sides = ([next(rows) for _ in run] for _, run in groupby(sides_D))
        for both in zip(sides, sides, strict=True):
            yield {role: side if len(side) > 1 else side[0] for role, side in zip(ANSWERS, both, strict=True)}

    def trunks(self) -> tuple[Examples, NDArray[np.int64]]:
        documents, sides_D = self.by_side()
        shared_D, firsts_N = (
            np.array(shared_lengths(documents), np.int64),
            sides_D.searchsorted(2 * np.arange(len(self))),
        )
        shared_D[firsts_N] = 0
        saved_N = np.add.reduceat(np.array(least_savings(shared_D.tolist(), self.branch_padding), np.int64), firsts_N)
        shared_D[firsts_N] = documents.lengths_N[firsts_N]
        return replace(documents[firsts_N], lengths_N=np.minimum.reduceat(shared_D, firsts_N)), self.lengths_N - saved_N
