"""Finds the assistant's turns in a rendered chat, under any template, and the token that ends them."""

import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import accumulate
from os.path import commonprefix
from typing import Any, NamedTuple

from moezoo.data.messages import Message
from moezoo.data.tokenizer import Tokenizer
from moezoo.errors import DataError

_PROBE = "ANSWER5e1f0c"
_NUMBERED_PROBE = re.compile(rf"{_PROBE}\d{{3}}")
_QUESTION = {"role": "user", "content": "Question"}
_MOST_FRAMED = 32  # messages
_OTHER_TEMPLATE = "Choose another with --set data.template=FILE"


class Turn(NamedTuple):
    """Characters of the rendered chat."""

    start: int
    said: int  # where its content ends
    end: int  # and what the template adds to it, of which the end-of-turn token is the last to be learned


class _Frame(NamedTuple):
    """What a template writes around the contents of a chat with certain roles."""

    between: list[str]
    turns: list[tuple[int, int, int]]  # an answer's index, and how far its turn reaches before and after its content


class Turns:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._render = tokenizer.apply_chat_template
        self._frame = lru_cache(256)(self._make_frame)

    @cached_property
    def end_of_turn(self) -> int | None:
        """The first special token that the template writes after an answer."""
        return self._first_special(self._probed[1])

    def framed(self, messages: list[Message], text: str) -> list[Turn] | None:
        """The quick way, for a text that is just the contents in the frame that other chats of these roles have."""
        if len(messages) > _MOST_FRAMED or sum(map(len, messages)) != 2 * len(messages):
            return None
        if (frame := self._frame(*[message["role"] for message in messages])) is None:
            return None
        parts = [""] * (2 * len(messages) + 1)
        parts[::2], parts[1::2] = frame.between, [message["content"] for message in messages]
        if "".join(parts) != text:
            return None
        ends = list(accumulate(map(len, parts)))
        return [
            Turn(ends[2 * i] - before, ends[2 * i + 1], ends[2 * i + 1] + after) for i, before, after in frame.turns
        ]

    def located(self, messages: list[Message], tools: Any, text: str) -> Iterator[Turn]:
        """The way that always works. Each turn costs two renders of the chat before it."""
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and message.get("weight") != 0:
                yield self._locate(messages, index, tools, text)

    def _make_frame(self, *roles: str) -> _Frame | None:
        chat = [{"role": role, "content": f"{_PROBE}{index:03}"} for index, role in enumerate(roles)]
        text = self.attempt(chat, None) or ""
        contents = list(_NUMBERED_PROBE.finditer(text))
        if [each[0] for each in contents] != [message["content"] for message in chat]:
            return None
        answers = [index for index, role in enumerate(roles) if role == "assistant"]
        try:
            turns = list(zip(answers, self.located(chat, None, text), strict=True))
        except DataError:
            return None
        reaches = [(i, contents[i].start() - turn.start, turn.end - contents[i].end()) for i, turn in turns]
        return _Frame(_NUMBERED_PROBE.split(text), reaches)

    def shows_tools(self, tools: Any) -> bool:
        return self.attempt([_QUESTION], tools) != self.attempt([_QUESTION], None)

    def _locate(self, messages: list[Message], index: int, tools: Any, text: str) -> Turn:
        """A turn lies between the chat before it, with the generation prompt, and the chat up to its end."""
        message, prompt = messages[index], self.attempt(messages[:index], tools, add_generation_prompt=True)
        closed = text if index == len(messages) - 1 else self.attempt(messages[: index + 1], tools)
        start = len(prompt) if prompt is not None and text.startswith(prompt) else None
        turn = None
        if start is not None and closed is not None:
            end = len(closed) if text.startswith(closed) else len(commonprefix([closed, text]))  # noqa: RUF071
            content = (message["content"] or "").strip()
            found = text.find(content, start, end)
            # A template may add to the last turn alone, but must not write this one another way once more follow.
            if found >= 0 and (end == len(closed) or self._ends_turn(text[found + len(content) : end])):
                turn = Turn(start, found + len(content), end)
        turn = turn or self._locate_by_difference(messages, index, tools, text, start)
        for call in message.get("tool_calls", ()):
            if call["function"]["name"] not in text[turn.start : turn.end]:
                raise DataError(
                    f"the chat template leaves out the tool call of message {index + 1}, so it would not be learned. "
                    f"{_OTHER_TEMPLATE}, or write the call as the message's content."
                )
        return turn

    def _locate_by_difference(
        self, messages: list[Message], index: int, tools: Any, text: str, start: int | None
    ) -> Turn:
        """For templates that rewrite turns: this one is what changes when a stand-in takes its place."""
        stand_in = {"role": "assistant", "content": _PROBE}
        parts = (self.attempt([*messages[:index], stand_in, *messages[index + 1 :]], tools) or "").split(_PROBE)
        if len(parts) == 2 and text.endswith(after := parts[1]):
            before, said = parts[0], len(text) - len(after)
            if (start is None or not text.startswith(before[:start])) and text.startswith(before):
                start = len(before.removesuffix(self._probed[0]))
            if start is not None and start <= min(said, len(before)):
                return Turn(start, said, said + self._ending(after))
        raise DataError(
            f"message {index + 1} cannot be found in the rendered chat, as the template drops or rewrites too much. "
            f"{_OTHER_TEMPLATE}, or give input_ids and labels."
        )

    def _ending(self, after: str) -> int:
        """How much of the text after an answer closes it: a token that ends turns, with any white space before it."""
        return match.end() if (match := self._closers.match(after)) else 0

    def _ends_turn(self, tail: str) -> bool:
        return self.end_of_turn is not None and self._first_special(tail) == self.end_of_turn

    @cached_property
    def _closers(self) -> re.Pattern[str]:
        asked = (self.attempt([_QUESTION | {"content": _PROBE}], None) or "").rpartition(_PROBE)[2]
        ids = (self.end_of_turn, self._tokenizer.eos_token_id, self._first_special(asked))
        tokens = [self._tokenizer.decode([each]) for each in ids if each is not None]
        if self.end_of_turn is not None:  # also with whatever the template writes before it
            tokens.append("".join(self._probed[1].partition(tokens[0])[:2]))
        endings = map(re.escape, tokens)
        return re.compile(rf"\s*?(?:{'|'.join(endings) or '(?!)'})")

    @cached_property
    def _probed(self) -> tuple[str, str]:
        """What the template writes between its generation prompt and an answer, and after the answer."""
        before, _, after = self._render([_QUESTION, {"role": "assistant", "content": _PROBE}]).rpartition(_PROBE)
        prompt = self.attempt([_QUESTION], None, add_generation_prompt=True)
        return before[len(prompt) :] if prompt is not None and before.startswith(prompt) else "", after

    def _first_special(self, text: str) -> int | None:
        tokens = self._tokenizer._words.encode(text).ids
        return next((token for token in tokens if token in self._special), None)

    @cached_property
    def _special(self) -> set[int | None]:
        added = self._tokenizer._backend.get_added_tokens_decoder()
        return {self._tokenizer.eos_token_id, *(index for index, token in added.items() if token.content.strip())}

    def attempt(self, messages: list[Message], tools: Any, add_generation_prompt: bool = False) -> str | None:
        """A template may refuse a part of a chat that it takes whole."""
        try:
            return self._render(messages, tools=tools, add_generation_prompt=add_generation_prompt)
        except DataError:
            return None
