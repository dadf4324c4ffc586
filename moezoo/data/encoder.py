"""Turns records into examples: token ids with their labels. It imports no torch, so that a worker starts quickly."""

import hashlib
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from moezoo.data import json_files
from moezoo.data.chat import Chat, check_unicode
from moezoo.data.messages import Message
from moezoo.data.reader import Raw
from moezoo.data.records import Conversation, Document, Record, Shape, Shapes
from moezoo.data.report import Report, place
from moezoo.data.tokenizer import Tokenizer
from moezoo.errors import DataError
from moezoo.recipe import DataSettings
from moezoo.spec import IGNORE

Pair = tuple["array[int]", "array[int]"]  # ids and labels
ENTRY = np.dtype([(field, np.int64) for field in ("length", "labelled", "hash")])  # an example's row of the index


class Chunk(NamedTuple):
    """Some records of one file, each with its line."""

    file: int
    name: str
    format: str
    records: list[tuple[int, Raw]]


class EncodedChunk(NamedTuple):
    tokens: bytes  # as int32s, for each example: its length, its ids, its labels
    entries: bytes  # as int64s, for each example: its length, its number of labels, a hash of its ids
    report: Report


@dataclass
class Encoder:
    """The tokenizer is loaded on first need, as data that is already tokenized needs none."""

    files: Mapping[str, bytes]  # the model's
    model: str
    vocab_size: int
    settings: DataSettings
    now: datetime

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, (self.files, self.model, self.vocab_size, self.settings, self.now)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.files, self.model, self.settings.template, self.now)

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.tokenizer)

    @cached_property
    def shapes(self) -> Shapes:
        return Shapes(self.settings)

    def encode(self, chunk: Chunk) -> EncodedChunk:
        tokens, index, report = array("i"), array("q"), Report(records=len(chunk.records))
        shapes: Counter[Shape] = Counter()
        for line, raw in chunk.records:
            fates: dict[str, str] = {}
            try:
                if isinstance(raw, DataError):
                    raise raw
                shape, record, unused = self.shapes.parse(json_files.parse(raw) if isinstance(raw, str) else raw)
                parts = list(self._fit(record, *self._label(record, fates), fates))
            except DataError as error:
                if self.settings.on_error != "skip":
                    raise DataError(
                        f"{place(chunk.name, chunk.format, line)}: {error}\n"
                        "To skip such records, use --set data.on_error=skip."
                    ) from None
                report.note("skipped", chunk.file, line, str(error))
                continue
            shapes[shape] += 1
            report.unused_keys.update(unused)
            if not report.has_chats and isinstance(record, Conversation):
                report.has_chats, report.never_stops = True, self.chat.end_of_turn is None
            for fate, detail in fates.items():
                report.note(fate, chunk.file, line, detail)
            for ids, labels, count in parts:
                tokens.append(len(ids))
                tokens += ids + labels
                index.extend((len(ids), count, int.from_bytes(hashlib.sha1(ids, usedforsecurity=False).digest()[:7])))
        report.shapes.update({str(shape): count for shape, count in shapes.items()})
        return EncodedChunk(tokens.tobytes(), index.tobytes(), report)

    def _label(self, record: Record, fates: dict[str, str]) -> Pair:
        if isinstance(record, Conversation):
            ids, labels, hidden = self.chat.encode(*record, self.settings.max_length)
            texts = [message["content"] for message in record.messages]
            if not all(texts) and any(map(_is_empty, record.messages)):
                fates["empty"] = ""
            if record.tools and not self.chat.turns.shows_tools(record.tools):
                fates["tools"] = ""
            if hidden:
                fates["hidden"] = f"message {hidden}."
        elif isinstance(record, Document):
            check_unicode(record.text)
            (before, after), texts = self._ends, [record.text]
            ids = labels = before + self.tokenizer._words.encode_long(record.text) + after
            if self.tokenizer.eos_token_id not in (None, *ids[-1:]):
                ids.append(self.tokenizer.eos_token_id)  # type: ignore[arg-type]
        else:
            self._check_range([*record.input_ids, *(label for label in record.labels if label != IGNORE)])
            return array("i", record.input_ids), array("i", record.labels)
        if spelled := next(filter(None, map(self._special.search, texts)), None):
            fates["special"] = f"{spelled[0]!r}."
        if self._may_exceed:
            self._check_range(ids)
        return ids, labels

    def _fit(
        self, record: Record, ids: "array[int]", labels: "array[int]", fates: dict[str, str]
    ) -> Iterator[tuple["array[int]", "array[int]", int]]:
        """The record's examples within `max_length`, each with its number of labels."""
        limit, starts = self.settings.max_length, range(1)
        if len(ids) > limit and isinstance(record, Document):
            # Each part starts at the last token of the one before, so every token is predicted once.
            starts, fates["split"] = range(0, len(ids) - 1, limit - 1), ""
        elif len(ids) > limit and self.settings.on_long == "drop":
            fates["dropped"] = ""
            return
        for start in starts:
            part = labels[start : start + limit]
            if count := int(np.count_nonzero(np.frombuffer(part, np.int32)[1:] != IGNORE)):  # none predicts the first
                yield ids[start : start + limit], part, count
                if len(ids) > limit and len(starts) == 1:
                    fates["cut"] = ""
            else:
                fates["unusable"] = ""

    def _check_range(self, ids: Any) -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.vocab_size:
                raise DataError(
                    f"token id {token} is outside the model's vocabulary of {self.vocab_size}. "
                    "Use the tokenizer that belongs to this model."
                )

    @cached_property
    def _may_exceed(self) -> bool:
        return max(self.tokenizer._backend.get_vocab().values()) >= self.vocab_size

    @cached_property
    def _special(self) -> re.Pattern[str]:
        added = self.tokenizer._backend.get_added_tokens_decoder().values()
        return re.compile("|".join(re.escape(token.content) for token in added if token.special) or "(?!)")

    @cached_property
    def _ends(self) -> Pair:
        """What the tokenizer adds before a text, and after it."""
        probe = self.tokenizer._backend.encode("a")
        own = [index for index, added in enumerate(probe.special_tokens_mask) if not added] or [len(probe.ids)]
        return array("i", probe.ids[: own[0]]), array("i", probe.ids[own[-1] + 1 :])


def _is_empty(message: Message) -> bool:
    return message["role"] in ("user", "assistant") and not (message["content"] or "tool_calls" in message)
