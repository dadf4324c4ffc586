"""Turns a file's records into examples: token ids with their labels."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moezoo.console import warn
from moezoo.data.chat import Chat
from moezoo.data.reader import read_values
from moezoo.data.records import Conversation, Document, Tokens, parse, unused_keys
from moezoo.data.tokenizer import Tokenizer
from moezoo.errors import DataError, some
from moezoo.nn.batch import IGNORE


class Example(NamedTuple):
    input_ids: NDArray[np.int32]
    labels: NDArray[np.int32]

    @property
    def label_tokens(self) -> int:
        return int((self.labels[1:] != IGNORE).sum())  # nothing predicts the first token


def digest(examples: Iterable[Example]) -> str:
    """Equal only for the same examples in the same order. Checkpoints hold it, so it must never change."""
    hasher = hashlib.sha256()
    for input_ids, labels in examples:
        hasher.update(np.concatenate([[len(input_ids)], input_ids, labels], dtype="<i4").tobytes())
    return hasher.hexdigest()


@dataclass
class Encoder:
    """The tokenizer is loaded on first need, as data that is already tokenized needs none."""

    load_tokenizer: Callable[[], Tokenizer]
    vocab_size: int
    max_length: int
    saw_chat: bool = field(default=False, init=False)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.load_tokenizer()

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.tokenizer)

    def read(self, file: str) -> list[Example]:
        """The file's examples that have something to learn from, in order. Says what was cut or left out."""
        examples, cut, unusable, records = [], [], [], 0
        unused: set[str] = set()
        for line, value in read_values(file):
            records += 1
            try:
                record = parse(value)
                ids, labels = self._encode(record)
            except DataError as error:
                raise DataError(f"{file}, line {line}: {error}") from None
            unused |= unused_keys(value, record)
            # Each part of a long text starts at the last token of the one before, so every token is predicted once.
            starts = range(0, len(ids) - 1, self.max_length - 1) if isinstance(record, Document) else [0]
            parts = [
                Example(*(np.array(x[start : start + self.max_length], np.int32) for x in (ids, labels)))
                for start in starts
            ]
            if not any(part.label_tokens for part in parts):
                unusable.append(line)
                continue
            examples += parts
            cut += [line] if len(parts) == 1 and len(ids) > self.max_length else []
        limit = f"data.max_length ({self.max_length} tokens)"
        if not examples:
            reason = f"no record has a label within {limit}. Raise it, or add labels" if unusable else "it is empty"
            raise DataError(f"{file} has nothing to learn from: {reason}.")
        for lines, fate in (
            (cut, f"cut at {limit}"),
            (unusable, f"left out as unusable, with no label within {limit}"),
        ):
            if lines:
                warn(f"{file}: {len(lines):,} of {records:,} records {fate}. The first is on line {lines[0]}.")
        if unused:
            warn(f"{file}: the model will not see these keys: {some(map(repr, unused))}.")
        return examples

    def _encode(self, record: Conversation | Document | Tokens) -> tuple[list[int], list[int]]:
        if isinstance(record, Conversation):
            if not self.saw_chat and self.chat.end_of_turn is None:
                warn("The chat template ends an answer with no special token, so the model will not learn to stop.")
            self.saw_chat = True
            ids, labels = self.chat.encode(*record)
        elif isinstance(record, Document):
            ids = labels = self.tokenizer.encode(record.text)
            if self.tokenizer.eos_token_id is not None and ids[-1:] != [self.tokenizer.eos_token_id]:
                ids.append(self.tokenizer.eos_token_id)
        else:
            ids, labels = record
        for token in (*ids, *(label for label in labels if label != IGNORE)):
            if not 0 <= token < self.vocab_size:
                raise DataError(
                    f"token id {token} is outside the model's vocabulary of {self.vocab_size}. "
                    "Use the tokenizer that belongs to this model."
                )
        return ids, labels
