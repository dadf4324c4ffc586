"""Turns a conversation into tokens, with labels on the assistant's."""

import json
import math
import re
from array import array
from collections.abc import Mapping
from typing import Any, NamedTuple

from moezoo.data.messages import Message
from moezoo.data.tokenizer import Tokenizer
from moezoo.data.turns import Turns
from moezoo.errors import DataError
from moezoo.spec import IGNORE
from moezoo.weights.repository import json_bytes, parse_object
from moezoo.weights.source import TEMPLATE_FILE
from moezoo.weights.stopping import GENERATION_CONFIG, generation_config, stop_tokens


class Labelled(NamedTuple):
    input_ids: "array[int]"
    labels: "array[int]"
    hidden: int | None  # the number of the first message that the template leaves out or changes


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.turns = Turns(tokenizer)

    @property
    def end_of_turn(self) -> int | None:
        return self.turns.end_of_turn

    def encode(self, messages: list[Message], tools: Any = None, limit: float = math.inf) -> Labelled:
        """The text is tokenized as a whole, and a token that touches an answer is labelled, at least up to `limit`."""
        if any("tool_calls" in message for message in messages):
            messages = self._with_calls_as_wanted(messages, tools)
        text = self._tokenizer.apply_chat_template(messages, tools=tools)
        check_unicode(text)
        ids, tokens_by = self._tokenizer._words.encode(text)
        labels, framed = array("i", [IGNORE]) * len(ids), self.turns.framed(messages, text)
        for start, said, end in framed or self.turns.located(messages, tools, text):
            first, last = tokens_by(start), tokens_by(end)
            if start < said == end:
                last = max(last, tokens_by(said - 1) + 1)
            ending = ids[(after := tokens_by(said)) : last]
            if self.end_of_turn is not None and self.end_of_turn in ending:
                last = after + ending.index(self.end_of_turn) + 1
            labels[first:last] = ids[first:last]
            if last >= limit:
                break
        return Labelled(ids, labels, None if framed else _first_hidden(messages, text))

    def _with_calls_as_wanted(self, messages: list[Message], tools: Any) -> list[Message]:
        """Most templates take a call's arguments as an object. Some want text, and know a call by its None."""

        def spelled(call: dict[str, Any]) -> dict[str, Any]:
            arguments = call["function"]["arguments"]
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
            return call | {"function": call["function"] | {"arguments": text}}

        if re.search(r"\bcontent\W*\sis (not )?none", self._tokenizer._template):
            messages = [m | {"content": m["content"] or None} if "tool_calls" in m else m for m in messages]
        arguments = (call["function"]["arguments"] for m in messages for call in m.get("tool_calls", ()))
        text = self.turns.attempt(messages, tools)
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


def _first_hidden(messages: list[Message], rendered: str) -> int | None:
    """Templates may respace any message, quote a tool's reply, and shorten answers before the last."""
    for number, message in enumerate(messages, 1):
        content = message.get("instruction", message["content"])
        must_show = message["role"] in ("system", "user") or (message["role"], number) == ("assistant", len(messages))
        if must_show and isinstance(content, str) and content not in rendered:  # noqa: SIM102
            if "".join(content.split()) not in "".join(rendered.split()):
                return number
    return None
