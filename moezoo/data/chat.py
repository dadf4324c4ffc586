"""Turns a chat into examples, by one rule: each answer is learned whole, in the context in which it will be generated.

That context is the template's rendering of the turns before it, with the generation prompt. Two answers share an
example if the context of the later one holds the earlier one unchanged.
"""

import json
import math
from array import array
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from moezoo.data import frames
from moezoo.data.answers import Answer, Notes, shows, write_answer
from moezoo.data.dialect import Dialect
from moezoo.data.frames import Frame, Span
from moezoo.data.messages import Message, is_learned
from moezoo.data.values import check_unicode
from moezoo.spec import IGNORE
from moezoo.tokenizer.tokenizer import Tokenizer

Pair = tuple["array[int]", "array[int]"]  # ids and labels
Piece = tuple[str, list[Span]]  # an example's text, and what is learned of it

_CHARACTERS_A_TOKEN = 4  # a first guess, which only decides when a context's tokens are counted


class Labelled(NamedTuple):
    examples: list[Pair]
    notes: Notes


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._dialect = lru_cache(256)(lambda has_tools, options: Dialect(tokenizer, has_tools, json.loads(options)))
        self._frame = lru_cache(256)(self._make_frame)
        tokens = [token for token in {tokenizer.eos_token_id, *tokenizer._stops} if token is not None]
        self._stops = list(filter(None, map(tokenizer._backend.id_to_token, tokens)))  # any may end an answer

    @cached_property
    def end_of_turn(self) -> int | None:
        return self._dialect(False, "{}").ending({}).token

    def encode(
        self, messages: list[Message], tools: Any = None, options: Any = None, limit: float = math.inf
    ) -> Labelled:
        """Labels each token that touches an answer. Answers that start past `limit` tokens may be left unlabelled."""
        dialect = self._dialect_for(tools, options)
        messages = dialect.prepare(messages)
        text, notes = dialect.render(messages, tools), {"tools": ""} if tools and not dialect.shows_tools else {}
        frame = not tools and frames.is_plain(messages) and self._frame(dialect, *[each["role"] for each in messages])
        if frame and (spans := frame.spans(messages, text)):
            return Labelled([self._tokenize(text, spans)], notes)
        pieces = self._join(self._answers(dialect, messages, tools, text, limit, notes), text, notes)
        return Labelled([self._tokenize(*piece) for piece in pieces], notes)

    def prompt(self, messages: list[Message], tools: Any, options: Any, notes: Notes) -> list[int]:
        """Returns the ids from which the answer to these turns is generated."""
        dialect = self._dialect_for(tools, options)
        if tools and not dialect.shows_tools:
            notes["tools"] = ""
        text = dialect.prompt(dialect.prepare(messages), tools)
        return list(self._tokenizer._ids(check_unicode(text)))

    def _dialect_for(self, tools: Any, options: Any) -> Dialect:
        return self._dialect(bool(tools), json.dumps(options, default=str) if options else "{}")

    def _answers(
        self, dialect: Dialect, messages: list[Message], tools: Any, text: str, limit: float, notes: Notes
    ) -> Iterator[Answer]:
        """Yields the answers to learn, at two renderings each. A context of over `limit` tokens has an empty one."""
        seen, is_long, long_from = 0, False, limit * _CHARACTERS_A_TOKEN
        for index, message in enumerate(messages):
            # A context shrinks only at a user's turn, where templates drop the reasoning so far.
            is_last, is_asked = index == len(messages) - 1, messages[index - 1]["role"] == "user"
            if not is_learned(message) or (is_long and not is_asked):
                continue
            prompt = dialect.prompt(messages[:index], tools)
            # A template that moves the system prompt may drop it from a later context, so it is looked for in each.
            system = [(1, messages[0])] if messages[0]["role"] == "system" else []
            for number, turn in (*system, *enumerate(messages[seen:index], seen + 1)):
                is_text = turn["role"] != "assistant" and isinstance(turn.get("response", ""), str)
                if is_text and not shows(prompt, turn.get("instruction") or turn["content"]):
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
                closed = text if is_last else dialect.attempt(messages[: index + 1], tools)
                yield write_answer(dialect, message, index + 1, tools, prompt, closed, notes)

    def _join(self, answers: Iterable[Answer], text: str, notes: Notes) -> list[Piece]:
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
            notes[chains[0][1].why_missing_from(chains[-1][1].prompt)] = ""
        pieces = []
        for spans, answer in chains:
            start, own = len(answer.prompt), answer.prompt + answer.body + answer.stop
            end = answer.end_in(text, self._stops) if answer is chains[-1][1] and own != answer.prompt else None
            pieces.append((text if end else own + answer.trailer, [*spans, (start, end or len(own))]))
        return pieces

    def _make_frame(self, dialect: Dialect, *roles: str) -> Frame | None:
        chat, notes = frames.probe(roles), Notes()
        if not (text := dialect.attempt(chat, None)) or not frames.shows_in_order(chat, text):
            return None
        pieces = self._join(self._answers(dialect, chat, None, text, math.inf, notes), text, notes)
        return None if notes or [whole for whole, _ in pieces] != [text] else Frame.of(roles, text, pieces[0][1])

    def _tokenize(self, text: str, spans: list[Span]) -> Pair:
        marks = [mark for start, end in spans if start < end for mark in (start, end - 1, end)]
        ids, counts = self._tokenizer._encode(check_unicode(text), marks)
        labels = array("i", [IGNORE]) * len(ids)
        for first, before_last, last in zip(counts[::3], counts[1::3], counts[2::3], strict=True):
            stop = max(last, before_last + 1)
            labels[first:stop] = ids[first:stop]
        return ids, labels
