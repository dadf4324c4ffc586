"""Holds preference pairs, each as one example of two documents.  N pairs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moezoo.data.examples import Examples
from moezoo.data.prefixes import shared_lengths
from moezoo.data.records import ANSWERS
from moezoo.spec import IGNORE


class Pairs(Examples):
    """The store has a pair's chosen document as it would an example, and then the rejected one's ids and labels.

    A pair's length and its labelled tokens are those of both.
    """

    DOCUMENTS, ROLES = 2, ANSWERS

    @property
    def documents(self) -> Examples:
        lengths_N = self.store[self.starts_N - 1].astype(np.int64)
        places = zip((self.starts_N + lengths_N).tolist(), lengths_N.tolist(), strict=True)
        labelled_N = np.fromiter((np.count_nonzero(self.store[at + 1 : at + n] != IGNORE) for at, n in places), int)
        chosen = self.starts_N, lengths_N, labelled_N
        rejected = self.starts_N + 2 * lengths_N, self.lengths_N - lengths_N, self.labelled_N - labelled_N
        return Examples(self.store, *(np.column_stack(both).ravel() for both in zip(chosen, rejected, strict=True)))

    def records(self) -> Iterator[dict[str, Any]]:
        documents = self.documents.records()
        return ({role: next(documents) for role in self.ROLES} for _ in range(len(self)))

    def trunks(self) -> tuple[Examples, NDArray[np.int64]]:
        documents = self.documents
        common_N = np.array(shared_lengths(documents)[1::2], np.int64)
        return replace(documents[::2], lengths_N=common_N), self.lengths_N - common_N
