"""Turns a chat into examples, by one rule: each answer is learned whole, in the context in which it will be generated.

That context is the template's rendering of the turns before it, with the generation prompt. Answers share an example
where the context of the later one holds the earlier one just so.
"""

import json
import math
import re
from array import array
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from moezoo.data.answers import Answer, Notes, shows, write_answer
from moezoo.data.dialect import PROBE, Dialect
from moezoo.data.messages import Message, is_learned
from moezoo.errors import DataError
from moezoo.spec import IGNORE
from moezoo.tokenizer.templates import as_defaults
from moezoo.tokenizer.tokenizer import Tokenizer
from moezoo.weights.repository import json_bytes, parse_object
from moezoo.weights.source import TEMPLATE_FILE
from moezoo.weights.stopping import GENERATION_CONFIG, generation_config, stop_tokens

Pair = tuple["array[int]", "array[int]"]  # ids and labels
Span = tuple[int, int]  # of characters

_NUMBERED_PROBE = re.compile(rf"{PROBE}\d{{3}}")
_MOST_FRAMED = 32  # messages
_CHARACTERS_A_TOKEN = 4  # a first guess, which only decides when a context's tokens are counted


class Labelled(NamedTuple):
    examples: list[Pair]
    notes: Notes


class _Piece(NamedTuple):
    """The text of one example, and the spans of it that are learned."""

    text: str
    spans: list[Span]


class _Frame(NamedTuple):
    """What a template writes around the contents of a plain chat with certain roles."""

    between: list[str]
    answers: list[tuple[int, int, int]]  # each one's index, and how far its span reaches before and after its content


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._dialect = lru_cache(256)(lambda has_tools, options: Dialect(tokenizer, has_tools, json.loads(options)))
        self._frame = lru_cache(256)(self._make_frame)

    @cached_property
    def end_of_turn(self) -> int | None:
        return self._dialect(False, "{}").ending({}).token

    def encode(
        self, messages: list[Message], tools: Any = None, options: Any = None, limit: float = math.inf
    ) -> Labelled:
        """Labels each token that touches an answer. Answers that start past `limit` tokens may be left unlabelled."""
        dialect = self._dialect(bool(tools), json.dumps(options, default=str) if options else "{}")
        messages = dialect.with_call_ids(messages)
        spelled = list(map(dialect.spell, messages))
        text, notes = dialect.render(spelled, tools), {"tools": ""} if tools and not dialect.shows_tools else {}
        if tools or not (pieces := self._framed(dialect, messages, text)):
            pieces = self._pieces(self._answers(dialect, messages, spelled, tools, text, limit, notes), text, notes)
        return Labelled(list(map(self._tokenized, pieces)), notes)

    def _answers(
        self,
        dialect: Dialect,
        messages: list[Message],
        spelled: list[Message],
        tools: Any,
        text: str,
        limit: float,
        notes: Notes,
    ) -> Iterator[Answer]:
        """Yields the answers to learn, at two renderings each. A context of over `limit` tokens has an empty one."""
        seen, is_long, long_from = 0, False, limit * _CHARACTERS_A_TOKEN
        for index, message in enumerate(messages):
            # A context shrinks only at a user's turn, where templates drop the reasoning so far.
            is_last, is_asked = index == len(messages) - 1, messages[index - 1]["role"] == "user"
            if not is_learned(message) or (is_long and not is_asked):
                continue
            prompt = dialect.prompt(spelled[:index], tools)
            for number, earlier in enumerate(messages[seen:index], seen + 1):
                if earlier["role"] != "assistant" and not shows(
                    prompt, earlier.get("instruction") or earlier["content"]
                ):
                    notes.setdefault("hidden", f"message {number}.")
            seen, is_long = index, False
            if len(prompt) > long_from and not is_last:
                tokens = len(self._tokenizer._ids(check_unicode(prompt)))
                is_long, long_from = tokens > limit, len(prompt) * limit / max(tokens, 1)
            if is_long:
                yield Answer(prompt)
                if is_asked:
                    return
            else:
                closed = text if is_last else dialect.attempt(spelled[: index + 1], tools)
                yield write_answer(dialect, message, index + 1, tools, prompt, closed, notes)

    def _pieces(self, answers: Iterator[Answer], text: str, notes: Notes) -> list[_Piece]:
        """Puts the answers into as few texts as hold them. The last is the whole chat's `text`, where that will do."""
        chains: list[tuple[list[Span], Answer]] = []  # an answer, after the spans of those in its context
        for answer in answers:
            inherited: list[Span] = []
            for place, (spans, earlier) in reversed(list(enumerate(chains))):
                if (end := earlier.end_in(answer.prompt, self._stops)) is not None:
                    inherited = [*spans, (len(earlier.prompt), end)]
                    del chains[place]
                    break
            chains.append((inherited, answer))
        if len(chains) > 1:
            notes[_why_split(chains[0][1], chains[-1][1].prompt)] = ""
        pieces = []
        for spans, answer in chains:
            start, own = len(answer.prompt), answer.prompt + answer.body + answer.stop
            end = answer.end_in(text, self._stops) if answer is chains[-1][1] and own != answer.prompt else None
            pieces.append(_Piece(text if end else own + answer.trailer, [*spans, (start, end or len(own))]))
        return pieces

    def _framed(self, dialect: Dialect, messages: list[Message], text: str) -> list[_Piece] | None:
        """A short cut for the common chat, whose rendering is just its contents in the frame that its roles have."""
        if len(messages) > _MOST_FRAMED or sum(map(len, messages)) != 2 * len(messages):
            return None
        if (frame := self._frame(dialect, *[message["role"] for message in messages])) is None:
            return None
        parts = [""] * (2 * len(messages) + 1)
        parts[::2], parts[1::2] = frame.between, [message["content"] for message in messages]
        if "".join(parts) != text or any("think>" in parts[2 * index + 1] for index, _, _ in frame.answers):
            return None
        ends = list(accumulate(map(len, parts)))
        return [_Piece(text, [(ends[2 * i] - before, ends[2 * i + 1] + after) for i, before, after in frame.answers])]

    def _make_frame(self, dialect: Dialect, *roles: str) -> _Frame | None:
        chat = [{"role": role, "content": f"{PROBE}{index:03}"} for index, role in enumerate(roles)]
        text = dialect.attempt(chat, None) or ""
        contents = list(_NUMBERED_PROBE.finditer(text))
        if [each[0] for each in contents] != [message["content"] for message in chat]:
            return None
        notes: Notes = {}
        pieces = self._pieces(self._answers(dialect, chat, chat, None, text, math.inf, notes), text, notes)
        if notes or [piece.text for piece in pieces] != [text]:
            return None
        spans = zip((index for index, role in enumerate(roles) if role == "assistant"), pieces[0].spans, strict=True)
        reaches = [(i, contents[i].start() - start, end - contents[i].end()) for i, (start, end) in spans]
        return _Frame(_NUMBERED_PROBE.split(text), reaches)

    def _tokenized(self, piece: _Piece) -> Pair:
        marks = [mark for start, end in piece.spans if start < end for mark in (start, end - 1, end)]
        ids, counts = self._tokenizer._encode(check_unicode(piece.text), marks)
        labels = array("i", [IGNORE]) * len(ids)
        for first, before_last, last in zip(counts[::3], counts[1::3], counts[2::3], strict=True):
            stop = max(last, before_last + 1)
            labels[first:stop] = ids[first:stop]
        return ids, labels

    @cached_property
    def _stops(self) -> list[str]:
        """The model's own stop tokens, any of which may end an answer."""
        tokens = {self._tokenizer.eos_token_id, *self._tokenizer._stops}
        return [text for token in tokens if token is not None and (text := self._tokenizer._backend.id_to_token(token))]

    def files_after_training(self, files: Mapping[str, bytes], config: Mapping[str, Any]) -> dict[str, bytes]:
        """Changes a model's companion files to carry this template and its options, and to stop where answers end."""
        changed, tokenizer = dict(files), self._tokenizer
        if tokenizer._options or tokenizer._template != tokenizer._own_template:
            defaults = as_defaults(tokenizer._options)
            changed = {name: content for name, content in files.items() if "chat_template" not in name}
            listed: Any = defaults + tokenizer._template
            changed[TEMPLATE_FILE] = listed.encode()
            if tokenizer._tool_template:
                named = {"default": listed, "tool_use": defaults + tokenizer._tool_template}
                changed["additional_chat_templates/tool_use.jinja"] = named["tool_use"].encode()
                listed = [{"name": name, "template": template} for name, template in named.items()]
            settings = parse_object(files.get("tokenizer_config.json", b"{}"), "tokenizer_config.json")
            changed["tokenizer_config.json"] = json_bytes(settings | {"chat_template": listed})
        settings, ends = generation_config(files, config), list(self._dialect(False, "{}").end_tokens)
        with suppress(DataError):  # a template may refuse all tools
            ends += self._dialect(True, "{}").end_tokens
        if set(ends) - set(stop_tokens(settings)):
            settings["eos_token_id"] = list(dict.fromkeys([*(stop_tokens(settings) or stop_tokens(config)), *ends]))
            settings.pop("_from_model_config", None)  # with it, transformers may prefer config.json's tokens
            changed[GENERATION_CONFIG] = json_bytes(settings)
        return changed


def check_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DataError(
            f"after {text[max(0, error.start - 20) : error.start]!r} comes a byte that the file's encoding does not "
            "have, or half of a \\u surrogate pair. Repair it, or name the encoding with --set data.encoding=NAME."
        ) from None
    return text


def _why_split(answer: Answer, later: str) -> str:
    """The fate of a chat in which a later context does not hold this answer."""
    if answer.reasoning and not shows(later, answer.reasoning):
        return "split_reasoning"
    return "split_answer" if later.startswith(answer.prompt) else "split_context"
