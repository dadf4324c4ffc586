"""Holds examples or preference pairs in one flat array, which may be a mapped file.  N examples, D documents."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby, pairwise
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from moezoo.data.records import ANSWERS
from moezoo.errors import UsageError
from moezoo.spec import IGNORE, ModelSpec


class Example(NamedTuple):
    input_ids: NDArray[np.int32]
    labels: NDArray[np.int32]


@dataclass(frozen=True)
class Examples:
    DOCUMENTS: ClassVar[int] = 1  # in an example

    store: NDArray[np.int32]  # for each example: its length, its ids, its labels
    starts_N: NDArray[np.int64]  # of the ids
    lengths_N: NDArray[np.int64]
    labelled_N: NDArray[np.int64]  # how many tokens are learned
    branch_padding: int = 0  # what the model may add to each branch of a shared prefix, in tokens

    @classmethod
    def in_order(cls, store: NDArray[np.int32], lengths_N: NDArray[np.int64], labelled_N: NDArray[np.int64]) -> Self:
        return cls(store, np.cumsum(2 * lengths_N + 1) - 2 * lengths_N, lengths_N, labelled_N)

    @classmethod
    def of(cls, pairs: Iterable[tuple[Any, Any]]) -> Self:
        """Makes examples from ids and labels in memory."""
        listed = [Example(np.array(ids, np.int32), np.array(labels, np.int32)) for ids, labels in pairs]
        parts = [part for x in listed for part in ([len(x.input_ids)], *x)]
        counts = np.array([(len(x.input_ids), (x.labels[1:] != IGNORE).sum()) for x in listed], np.int64)
        return cls.in_order(np.concatenate([np.empty(0, np.int32), *parts], dtype=np.int32), *counts.reshape(-1, 2).T)

    def __len__(self) -> int:
        return len(self.starts_N)

    def __iter__(self) -> Iterator[Example]:
        for start, length in zip(self.starts_N, self.lengths_N, strict=True):
            yield Example(self.store[start : start + length], self.store[start + length : start + 2 * length])

    def __getitem__(self, chosen: slice | NDArray[Any] | list[int]) -> Self:
        starts_N, lengths_N, labelled_N = (x[chosen] for x in (self.starts_N, self.lengths_N, self.labelled_N))
        return replace(self, starts_N=starts_N, lengths_N=lengths_N, labelled_N=labelled_N)

    def for_model(self, spec: ModelSpec, is_gpu: bool) -> Self:
        """Returns examples that share a prefix only where that saves this model time and memory."""
        return replace(self, branch_padding=spec.branch_padding(is_gpu))

    @property
    def tokens(self) -> int:
        return int(self.lengths_N.sum())

    @property
    def label_tokens(self) -> int:
        return int(self.labelled_N.sum())

    @property
    def documents(self) -> "Examples":
        """Returns the sequences that the model reads, those of each example in turn."""
        return self

    def roles(self) -> list[str]:
        """Names what each of the documents is to its example."""
        return [""] * len(self)

    def records(self) -> Iterator[dict[str, Any]]:
        """Yields each example as a tokenized record, which reads as the same example again."""
        return ({"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in self)

    def trunks(self) -> tuple["Examples", NDArray[np.int64]]:
        """Returns the ids that each example's documents all start with, and its tokens if those count once."""
        return self, self.lengths_N

    def longest(self, shares: bool = False) -> int:
        """Returns the most tokens that one example needs computed."""
        return int((self.trunks()[1] if shares else self.lengths_N).max(initial=0))

    def check_fit(self, key: str, tokens: int | str, shares: bool = False, answer: int = 0) -> None:
        """Refuses a batch size, given by its recipe key, that the longest example does not fit in with its `answer`."""
        if answer and isinstance(tokens, int) and (longest := self.longest() + answer) > tokens:
            raise UsageError(
                f"{key} is {tokens}, but the longest prompt and its answer can have {longest} tokens. "
                f"Raise it to {longest}, or lower the recipe's max_new_tokens."
            )
        if isinstance(tokens, int) and (longest := self.longest(shares)) > tokens:
            raise UsageError(
                f"{key} is {tokens}, but the longest example has {longest} tokens and is never split. "
                f"Raise it to {longest} or leave it out, or {without_longer(tokens // self.DOCUMENTS)}."
            )


class Pairs(Examples):
    """Holds preference pairs, each as one example with the documents of both its sides.

    The store has a pair's chosen document as it would an example, and then the rejected one's ids and labels.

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
        shared_D = np.array(shared_lengths(documents), np.int64)
        firsts_N = sides_D.searchsorted(2 * np.arange(len(self)))
        shared_D[firsts_N] = 0
        saved_N = np.add.reduceat(np.array(least_savings(shared_D.tolist(), self.branch_padding), np.int64), firsts_N)
        shared_D[firsts_N] = documents.lengths_N[firsts_N]
        return replace(documents[firsts_N], lengths_N=np.minimum.reduceat(shared_D, firsts_N)), self.lengths_N - saved_N


def without_longer(tokens: int) -> str:
    """Completes a message with the settings that get rid of long examples."""
    return f"leave longer examples out with --set data.max_length={tokens} --set data.on_long=drop"


# Prefixes that examples have in common, and groups of examples in which few tokens are computed twice.


Group = tuple[int, list[int]]  # the tokens to compute, and the examples


def tree_order(examples: Examples) -> list[int]:
    """Returns an order in which examples with a common start are neighbours."""
    return sorted(range(len(examples)), key=list(_rows(examples)).__getitem__)


def shared_lengths(examples: Examples) -> list[int]:
    """Counts, for each example, the tokens at its start that it has in common with the one before it."""
    shared, bits = [], 8 * examples.store.itemsize
    for one, other in pairwise(chain([b""], _rows(examples))):
        size = min(len(one), len(other))
        difference = int.from_bytes(one[:size]) ^ int.from_bytes(other[:size])
        shared.append((8 * size - difference.bit_length()) // bits)
    return shared


def _rows(examples: Examples) -> Iterator[bytes]:
    for start, length in zip(examples.starts_N.tolist(), examples.lengths_N.tolist(), strict=True):
        yield examples.store[start : start + length].tobytes()


def worth_sharing(shared: Sequence[int], padding: int) -> list[int]:
    """Sets the shared lengths to 0 at each fork whose branches could add more `padding` than sharing saves."""
    forks = (list(fork) for _, fork in groupby(shared))
    return [depth if len(fork) * depth > (len(fork) + 1) * padding else 0 for fork in forks for depth in fork]


def least_savings(shared: Sequence[int], padding: int) -> list[int]:
    """Returns the tokens that each example saves at worst, when its fork has only two branches, both padded."""
    return [max(0, depth - 2 * padding) for depth in shared]


def grouped(lengths: Sequence[int], shared: Sequence[int], limit: int, ranks: int) -> list[list[int]]:
    """Divides examples in tree order into groups that compute at most `limit` tokens, as many for each rank."""
    groups = _filled(lengths, shared, limit)
    number = len(groups) + -len(groups) % ranks
    if ranks > 1:  # they wait for each other, so the largest group should be as small as can be
        least = max(*lengths, (sum(lengths) - sum(shared)) // number)
        limits = [*range(least, limit, 1 + least // 50), limit]
        fits = bisect_left(limits, True, key=lambda each: len(_filled(lengths, shared, each)) <= number)
        groups = _filled(lengths, shared, limits[fits])
    return [sorted(members) for _, members in sorted(groups, reverse=True)] + [[]] * (number - len(groups))


def _filled(lengths: Sequence[int], shared: Sequence[int], limit: int) -> list[Group]:
    """Merges groups from the leaves to the root, so that the examples which share most come together first."""
    forks: list[tuple[int, list[Group]]] = []  # above the current example: each one's depth, and the groups below it
    for index, (length, depth) in enumerate(zip(lengths, [*shared[1:], -1], strict=True)):
        groups = [(length, [index])]
        while forks and forks[-1][0] > depth:
            deeper, earlier = forks.pop()
            groups = _merged(earlier + groups, deeper, limit)
        if forks and forks[-1][0] == depth:
            forks[-1][1].extend(groups)
        else:
            forks.append((depth, groups))
    return forks[0][1]


def _merged(groups: list[Group], common: int, limit: int) -> list[Group]:
    """Joins groups that start with `common` tokens: the largest first, each to the fullest that has room for it."""
    merged: list[Group] = []
    for tokens, members in sorted(groups, reverse=True):
        if fitting := bisect_left(merged, (limit - tokens + common + 1, [])):
            more, others = merged.pop(fitting - 1)
            others += members
            insort(merged, (tokens + more - common, others))
        else:
            insort(merged, (tokens, members))
    return merged
