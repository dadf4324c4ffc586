"""Finds the assistant's tokens in a conversation, under any template, and the token that ends its turns."""

import json
import math
import re
from array import array
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from moezoo.data.messages import Message
from moezoo.data.tokenizer import Tokenizer
from moezoo.errors import DataError
from moezoo.spec import IGNORE
from moezoo.weights.repository import json_bytes, parse_object
from moezoo.weights.source import TEMPLATE_FILE
from moezoo.weights.stopping import GENERATION_CONFIG, generation_config, stop_tokens

_PROBE = "ANSWER5e1f0c"
_QUESTION = {"role": "user", "content": "Question"}
_OTHER_TEMPLATE = "Choose another with --set data.template=FILE"


class Turn(NamedTuple):
    """Characters of the rendered chat."""

    start: int
    said: int  # where its content ends
    end: int  # and what the template adds to it, of which the end-of-turn token is the last to be learned


class Labelled(NamedTuple):
    input_ids: "array[int]"
    labels: "array[int]"
    text: str


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._render = tokenizer.apply_chat_template

    @cached_property
    def end_of_turn(self) -> int | None:
        """The first special token that the template writes after an answer."""
        return self._first_special(self._probed[1])

    def encode(self, messages: list[Message], tools: Any = None, limit: float = math.inf) -> Labelled:
        """The text is tokenized as a whole, and a token that touches an answer is labelled, at least up to `limit`."""
        if any("tool_calls" in message for message in messages):
            messages = self._with_calls_as_wanted(messages, tools)
        text = self._render(messages, tools=tools)
        check_unicode(text)
        ids, tokens_by = self._tokenizer._words.encode(text)
        labels = array("i", [IGNORE]) * len(ids)
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and message.get("weight") != 0:
                turn = self._locate(messages, index, tools, text)
                first, last = tokens_by(turn.start), tokens_by(turn.end)
                if turn.start < turn.said == turn.end:
                    last = max(last, tokens_by(turn.said - 1) + 1)
                with suppress(ValueError):
                    last = ids.index(self.end_of_turn, tokens_by(turn.said), last) + 1  # type: ignore[arg-type]
                labels[first:last] = ids[first:last]
                if last >= limit:  # each turn costs two renders of the chat before it
                    break
        return Labelled(ids, labels, text)

    def shows_tools(self, tools: Any) -> bool:
        return self._try([_QUESTION], tools) != self._try([_QUESTION], None)

    def _locate(self, messages: list[Message], index: int, tools: Any, text: str) -> Turn:
        """A turn lies between the chat before it, with the generation prompt, and the chat up to its end."""
        message, prompt = messages[index], self._try(messages[:index], tools, add_generation_prompt=True)
        closed = text if index == len(messages) - 1 else self._try(messages[: index + 1], tools)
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
        parts = (self._try([*messages[:index], stand_in, *messages[index + 1 :]], tools) or "").split(_PROBE)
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
        asked = (self._try([_QUESTION | {"content": _PROBE}], None) or "").rpartition(_PROBE)[2]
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
        prompt = self._try([_QUESTION], None, add_generation_prompt=True)
        return before[len(prompt) :] if prompt is not None and before.startswith(prompt) else "", after

    def _first_special(self, text: str) -> int | None:
        tokens = self._tokenizer._words.encode(text).ids
        return next((token for token in tokens if token in self._special), None)

    @cached_property
    def _special(self) -> set[int | None]:
        added = self._tokenizer._backend.get_added_tokens_decoder()
        return {self._tokenizer.eos_token_id, *(index for index, token in added.items() if token.content.strip())}

    def _try(self, messages: list[Message], tools: Any, add_generation_prompt: bool = False) -> str | None:
        """A template may refuse a part of a chat that it takes whole."""
        try:
            return self._render(messages, tools=tools, add_generation_prompt=add_generation_prompt)
        except DataError:
            return None

    def _with_calls_as_wanted(self, messages: list[Message], tools: Any) -> list[Message]:
        """Most templates take a call's arguments as an object. Some want text, and know a call by its None."""

        def spelled(call: dict[str, Any]) -> dict[str, Any]:
            arguments = call["function"]["arguments"]
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
            return call | {"function": call["function"] | {"arguments": text}}

        if re.search(r"\bcontent\W*\sis (not )?none", self._tokenizer._template):
            messages = [m | {"content": m["content"] or None} if "tool_calls" in m else m for m in messages]
        arguments = (call["function"]["arguments"] for m in messages for call in m.get("tool_calls", ()))
        text = self._try(messages, tools)
        if text is not None and not any(isinstance(each, dict) and each and str(each) in text for each in arguments):
            return messages
        return [m | {"tool_calls": list(map(spelled, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]

    def files_after_training(self, files: Mapping[str, bytes], config: Mapping[str, Any]) -> dict[str, bytes]:
        """A model's companion files, changed to carry this template and to stop at its end-of-turn token too."""
        changed, template = dict(files), self._tokenizer._template
        if template != self._tokenizer._own_template:
            settings = parse_object(files.get("tokenizer_config.json", b"{}"), "tokenizer_config.json")
            changed["tokenizer_config.json"] = json_bytes(settings | {"chat_template": template})
            changed[TEMPLATE_FILE] = template.encode()
            changed.pop("chat_template.json", None)
        settings = generation_config(files, config)
        stops = stop_tokens(settings) or stop_tokens(config)
        if self.end_of_turn not in (None, *stop_tokens(settings)):
            settings["eos_token_id"] = list(dict.fromkeys([*stops, self.end_of_turn]))
            settings.pop("_from_model_config", None)  # with it, transformers may prefer config.json's tokens
            changed[GENERATION_CONFIG] = json_bytes(settings)
        return changed


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DataError(
            f"after {text[max(0, error.start - 20) : error.start]!r} comes a byte that the file's encoding does not "
            "have, or half of a \\u surrogate pair. Repair it, or name the encoding with --set data.encoding=NAME."
        ) from None
