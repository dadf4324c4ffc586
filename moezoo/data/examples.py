"""Holds examples in one flat array, which may be a mapped file.  N examples."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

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
        """The sequences that the model reads, those of each example in turn."""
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
                f"Raise it to {longest}, or lower grpo.max_new_tokens."
            )
        if isinstance(tokens, int) and (longest := self.longest(shares)) > tokens:
            raise UsageError(
                f"{key} is {tokens}, but the longest example has {longest} tokens and is never split. "
                f"Raise it to {longest} or leave it out, or {without_longer(tokens // self.DOCUMENTS)}."
            )


def without_longer(tokens: int) -> str:
    """Completes a message with the settings that get rid of long examples."""
    return f"leave longer examples out with --set data.max_length={tokens} --set data.on_long=drop"
