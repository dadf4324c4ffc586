"""Turns records into examples: token ids with their labels. It imports no torch, so that a worker starts quickly."""

import hashlib
import re
import sys
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import BaseModel

from moezoo.console import warn
from moezoo.data.chat import Chat, Pair
from moezoo.data.examples import Examples
from moezoo.data.files import parse_json
from moezoo.data.messages import KNOWN_KEYS, Message, check_unicode
from moezoo.data.reader import Raw
from moezoo.data.records import Conversation, Document, Excluded, Record, Shape, Shapes
from moezoo.errors import DataError, ModelError, some
from moezoo.families.config import Config
from moezoo.recipe import DataSettings
from moezoo.spec import IGNORE
from moezoo.tokenizer.tokenizer import Tokenizer

# An example's row of the index: its tokens, its labels, a hash of its ids, its place among the pieces of its chat, and
# the file and the line of its record.
ENTRY = np.dtype([(field, np.int64) for field in ("length", "labelled", "hash", "piece", "file", "line")])
TEXT_TOKENS = 2048  # in a part of plain text, unless data.max_length is a number
_SWITCHES = ("enable_thinking", "thinking")  # the options by which templates turn reasoning on
_READ_KEYS = KNOWN_KEYS | {"instruction", "input"}  # of a message
Fitted = tuple["array[int]", "array[int]", int]  # a document's ids, its labels, and how many are learned


# What can happen to a record, worded to follow "3 of 100 records".
FATES = {
    "skipped": "skipped as not valid",
    "long": "are longer than data.max_length ({limit} tokens)",
    "cut": "cut at data.max_length ({limit} tokens)",
    "dropped": "dropped as longer than data.max_length ({limit} tokens)",
    "unusable": "left out as unusable, with no label within data.max_length ({limit} tokens)",
    "rejected": "left out as marked not to be learned",
    "equal": "left out, as the chosen and the rejected answer are equal",
    "equal_when_cut": "left out, as the answers do not differ within data.max_length ({limit} tokens)",
    "split": "of text split into several examples",
    "split_reasoning": "split into several examples, as the chat template drops the reasoning of earlier answers",
    "split_context": "split into several examples, as the chat template changes an answer's context once turns follow",
    "split_answer": "split into several examples, as the chat template writes or ends earlier answers another way",
    "thinking": "have reasoning, and are learned with the chat template's option for thinking switched on",
    "special": "spell out a special token, which is encoded as that token",
    "empty": "have an empty prompt or answer",
    "hidden": "have text that the chat template leaves out or changes, so the model will not see it",
    "reasoning": "have reasoning that is not learned, as the chat template prompts for an answer without any. To learn "
    "it, switch thinking on in data.template_options",
    "beside": "have text beside a tool call, which the chat template cannot print, so it is not learned",
    "tools": "have tools that the chat template does not show to the model, as data.template=chatml would",
    "no_calls": "left out, as they have no call of a tool to score",
}
_MAX_KEYS = 20  # of the unused ones that a report names


class Chunk(NamedTuple):
    """Holds some records of one file, each with its line."""

    file: int
    name: str
    format: str
    records: list[tuple[int, Raw]]


def place(name: str, file_format: str, line: int) -> str:
    return f"{name}, {'row' if file_format == 'Parquet' else 'line'} {line}"


class Note(BaseModel):
    count: int
    file: int  # this and the rest are of the first such record
    line: int
    detail: str


class Report(BaseModel):
    """Counts the records that were cut, split or left out while some files were read."""

    records: int = 0
    shapes: Counter[str] = Counter()
    notes: dict[str, Note] = {}
    unused_keys: set[str] = set()
    has_chats: bool = False
    formats: list[str] = []  # by file

    def note(self, fate: str, file: int, line: int, detail: str = "", count: int = 1) -> None:
        if fate in self.notes:
            self.notes[fate].count += count
        else:
            self.notes[fate] = Note(count=count, file=file, line=line, detail=detail)

    def add(self, later: "Report") -> None:
        self.records += later.records
        self.shapes += later.shapes
        self.unused_keys = set(sorted(self.unused_keys | later.unused_keys)[:_MAX_KEYS])
        self.has_chats |= later.has_chats
        for fate, note in later.notes.items():
            self.note(fate, note.file, note.line, note.detail, note.count)

    def describe(self, fate: str, names: list[str], max_length: int) -> str:
        note = self.notes[fate]
        counts = f"{note.count:,} of {self.records:,} records {FATES[fate].format(limit=max_length)}"
        first = place(names[note.file], self.formats[note.file], note.line)
        return f"{counts}. The first is {first}" + (f": {note.detail}" if note.detail else ".")

    def warn(self, names: list[str], max_length: int) -> None:
        for fate in FATES:
            if fate in self.notes and not fate.startswith(("split", "thinking")):
                warn(self.describe(fate, names, max_length))
        if self.unused_keys:
            warn(f"{some(names)}: the model will not see these keys: {some(map(repr, self.unused_keys))}.")


class EncodedChunk(NamedTuple):
    tokens: bytes  # as int32s, for each example: its length, its ids, its labels
    entries: bytes  # an ENTRY for each example
    report: Report


@dataclass
class Encoder:
    """Encodes chunks of records. It loads the tokenizer on first need, as tokenized data needs none."""

    EXAMPLES: ClassVar[type[Examples]] = Examples

    files: Mapping[str, bytes]  # the model's
    model: str
    vocab_size: int
    settings: DataSettings
    now: datetime
    context: int = sys.maxsize  # the positions that the model was made for
    template_fault: str = ""  # why a missing chat template is an error

    @classmethod
    def like(cls, other: "Encoder") -> Self:
        return cls(**{field.name: getattr(other, field.name) for field in fields(Encoder)})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @property
    def identity(self) -> object:
        """Returns what decides the examples beside the model and the settings, for the cache's key."""
        return type(self)

    @property
    def limit(self) -> int:
        """Returns the most tokens that a document may have."""
        return self.settings.max_length if isinstance(self.settings.max_length, int) else self.context

    def checked(self) -> Self:
        """Tries a template that was asked for by name, even if no record needs it."""
        if self.settings.template != "auto":
            _ = self.chat.end_of_turn
        return self

    def warn_past_context(self, examples: Examples) -> None:
        """Warns if an example is longer than the model's context, or if `max_length` is and is not 2,048."""
        examples = examples.documents
        longer = int((examples.lengths_N > self.context).sum())
        if longer or self.context < self.limit != TEXT_TOKENS:
            warn(
                f"data.max_length ({self.limit:,}) is past the context of {self.model} ({self.context:,} tokens), and "
                f"{longer:,} of {len(examples):,} examples are longer than that. "
                f"Unless you mean to extend it, use --set data.max_length={self.context}."
            )

    def advice_on_long(self) -> str:
        """Lists the choices for records that are longer than the limit."""
        if self.limit < self.context:
            allow = 'Raise data.max_length, or set it to "auto".'
        else:
            allow = f"Shorten or split them, or go past the context of {self.model} with --set data.max_length=N."
        return f"{allow} To leave them out, use --set data.on_long=drop. To cut off their ends, --set data.on_long=cut."

    @cached_property
    def tokenizer(self) -> Tokenizer:
        template, options = self.settings.template, self.settings.template_options
        return Tokenizer(self.files, self.model, template, self.now, options, self.template_fault)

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
                shape, record, unused = self.shapes.parse(parse_json(raw) if isinstance(raw, str) else raw)
                examples = self._with_attachments(record, line, fates, unused)
            except DataError as error:
                if self.settings.on_error != "skip":
                    raise type(error)(
                        f"{place(chunk.name, chunk.format, line)}: {error}\n"
                        "To skip such records, use --set data.on_error=skip."
                    ) from None
                report.note("skipped", chunk.file, line, str(error))
                continue
            shapes[shape] += 1
            report.unused_keys.update(unused)
            report.has_chats |= self._is_chat(record)
            for fate, detail in fates.items():
                report.note(fate, chunk.file, line, detail)
            for piece, (documents, attached) in enumerate(examples):
                tokens += self._stored(documents) + attached
                hashed, length, labelled = hashlib.sha1(usedforsecurity=False), 0, 0
                for ids, _, count in documents:
                    hashed.update(ids)
                    length, labelled = length + len(ids), labelled + count
                digest = int.from_bytes(hashed.digest()[:7])
                number = piece if isinstance(record, Conversation) else 0
                index.extend((length, labelled, digest, number, chunk.file, line))
        report.shapes.update({str(shape): count for shape, count in shapes.items()})
        return EncodedChunk(tokens.tobytes(), index.tobytes(), report)

    def _is_chat(self, record: Record) -> bool:
        return isinstance(record, Conversation)

    def _with_attachments(
        self, record: Any, line: int, fates: dict[str, str], unused: list[str]
    ) -> list[tuple[list[Fitted], "array[int]"]]:
        return [(documents, self._attached(record, line)) for documents in self._examples(record, fates, unused)]

    def _examples(self, record: Record, fates: dict[str, str], unused: list[str]) -> list[list[Fitted]]:
        """Returns a record's examples, each as a list of its documents."""
        return [[document] for document in self._fit(record, self._label_all([record], fates, unused)[0], fates)]

    def _label_all(self, records: Sequence[Any], fates: dict[str, str], unused: list[str]) -> list[list[Pair]]:
        """Labels records with the same options, with thinking switched on if their reasoning would be lost."""
        labelled = [self._label(record, fates, unused) for record in records]
        if "reasoning" not in fates or not all(isinstance(record, Conversation) for record in records):
            return labelled
        options = records[0].options or {}
        is_chosen = any(switch in given for switch in _SWITCHES for given in (options, self.settings.template_options))
        for switch in () if is_chosen else filter(self._template_mentions, _SWITCHES):
            notes = {"thinking": switch}
            again = [self._label(each._replace(options=options | {switch: True}), notes, []) for each in records]
            if "reasoning" not in notes:
                fates.clear()
                fates |= notes
                return again
        return labelled

    def _stored(self, documents: list[Fitted]) -> "array[int]":
        return sum((ids + labels for ids, labels, _ in documents), array("i", [len(documents[0][0])]))

    def _attached(self, record: Record, line: int) -> "array[int]":
        """Returns what the store holds after each of a record's examples."""
        return array("i")

    def _label(self, record: Record, fates: dict[str, str], unused: list[str]) -> list[Pair]:
        if isinstance(record, Conversation):
            examples, notes = self.chat.encode(*record, self.limit)
            fates |= notes
            if self.chat.end_of_turn is None:
                raise ModelError(
                    f"The chat template ends an answer with no special token, and {self.model} has no EOS, so it "
                    'could not learn to stop. Name an "eos_token" in its tokenizer_config.json.'
                )
            texts = [message["content"] for message in record.messages]
            if not all(texts) and any(map(_is_empty, record.messages)):
                fates["empty"] = ""
            for message in (message for message in record.messages if len(message) > 2):
                unused += [
                    key for key in message.keys() - _READ_KEYS if message[key] and not self._template_mentions(str(key))
                ]
        elif isinstance(record, Document):
            check_unicode(record.text)
            (before, after), texts = self.tokenizer._ends, [record.text]
            ids = before + self.tokenizer._ids(record.text) + after
            if self.tokenizer.eos_token_id not in (None, *ids[-1:]):
                ids.append(self.tokenizer.eos_token_id)  # type: ignore[arg-type]
            examples = [(ids, ids)]
        elif isinstance(record, Excluded):
            fates["rejected"] = record.mark
            return []
        else:
            self._check_range([*record.input_ids, *(label for label in record.labels if label != IGNORE)])
            return [(array("i", record.input_ids), array("i", record.labels))]
        if spelled := next(filter(None, map(self._special.search, texts)), None):
            fates["special"] = f"{spelled[0]!r}."
        for ids, _ in examples if self._may_exceed else ():
            self._check_range(ids)
        return examples

    def _fit(self, record: Record, examples: list[Pair], fates: dict[str, str]) -> list[Fitted]:
        """Returns a record's examples within `max_length`, each with its number of labels."""
        limit, fitted = self.limit, []
        if isinstance(record, Document) and not isinstance(self.settings.max_length, int):
            limit = min(limit, TEXT_TOKENS)
        longest = max((len(ids) for ids, _ in examples), default=0)
        if (is_long := longest > limit) and isinstance(record, Document):
            # Each part starts at the last token of the one before, so every token is predicted once.
            ids, is_long, fates["split"] = examples[0][0], False, ""
            examples = [(part := ids[start : start + limit], part) for start in range(0, len(ids) - 1, limit - 1)]
        elif is_long and self.settings.on_long not in ("cut", "drop"):
            fates["long"] = f"it has at least {longest:,} tokens."  # a chat is not read far past the limit
            return []
        elif is_long and self.settings.on_long == "drop":
            examples, is_long = [pair for pair in examples if len(pair[0]) <= limit], False
            fates["dropped"] = "only the longer of its examples." if examples else ""
        for ids, labels in examples:
            part = labels[:limit]
            if count := int(np.count_nonzero(np.frombuffer(part, np.int32)[1:] != IGNORE)):  # none predicts the first
                fitted.append((ids[:limit], part, count))
        if examples and not fitted:
            fates["unusable"] = ""
        elif is_long:
            fates["cut"] = ""
        return fitted

    def _template_mentions(self, key: str) -> bool:
        """Tells whether a template has this word, and so may print a message's key of that name."""
        return key in self.tokenizer._template or key in (self.tokenizer._tool_template or "")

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
        texts = (token.content for token in added if token.special and token.content not in ("<think>", "</think>"))
        return re.compile("|".join(map(re.escape, texts)) or "(?!)")


def context_length(config: Config) -> int:
    """Returns a model's number of positions, which a config may give as it was before its rotary scaling."""
    rope, stated = config.rope_scaling, config.max_position_embeddings
    if rope is None or rope.rope_type not in ("linear", "yarn"):
        return stated
    original = config.original_max_position_embeddings or rope.original_max_position_embeddings or stated
    return max(stated, int(original * rope.factor))


def _is_empty(message: Message) -> bool:
    return message["role"] in ("user", "assistant") and not (message["content"] or "tool_calls" in message)
