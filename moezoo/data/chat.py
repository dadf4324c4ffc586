"""Finds the assistant's tokens in a conversation, under any template, and the token that ends its turns."""

from collections.abc import Mapping
from functools import cached_property
from os.path import commonprefix
from typing import Any

from moezoo.data.tokenizer import Messages, Tokenizer
from moezoo.errors import DataError
from moezoo.nn.batch import IGNORE
from moezoo.weights.origin import GENERATION_CONFIG, generation_config, stop_tokens
from moezoo.weights.repository import json_bytes, parse_object
from moezoo.weights.source import TEMPLATE_FILE

_PROBE = "ANSWER"


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._render = tokenizer.apply_chat_template

    @cached_property
    def end_of_turn(self) -> int | None:
        """The first special token that the template writes after an answer."""
        text = self._render([{"role": "user", "content": "Question"}, {"role": "assistant", "content": _PROBE}])
        added = self._tokenizer._backend.get_added_tokens_decoder()
        special = {self._tokenizer.eos_token_id, *(index for index, token in added.items() if token.content.strip())}
        tail = self._tokenizer.encode(text.rpartition(_PROBE)[2], add_special_tokens=False)
        return next((token for token in tail if token in special), None)

    def encode(self, messages: Messages, tools: Any = None) -> tuple[list[int], list[int]]:
        """Token ids and labels. The text is tokenized whole, and a token that touches an answer is labelled."""
        text = self._render(messages, tools=tools)
        encoding = self._tokenizer._backend.encode(text, add_special_tokens=False)
        ids, offsets = encoding.ids, encoding.offsets
        labels = [IGNORE] * len(ids)
        for turn, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            start, said, end = self._locate(messages, turn, tools, text)
            for index, (first, last) in enumerate(offsets):
                if last > start and (first < said or last <= end):
                    labels[index] = ids[index]
                    if ids[index] == self.end_of_turn and last > said:
                        break
        return ids, labels

    def _locate(self, messages: Messages, turn: int, tools: Any, text: str) -> tuple[int, int, int]:
        """Where in `text` a turn starts, where its content ends, and where all that the template adds to it ends."""
        prompt = self._render(messages[:turn], tools=tools, add_generation_prompt=True)
        closed = text if turn == len(messages) - 1 else self._render(messages[: turn + 1], tools=tools)
        end = len(commonprefix([closed, text]))  # noqa: RUF071
        content = messages[turn]["content"].strip()
        found = text.find(content, len(prompt), end)
        if not text.startswith(prompt) or found < 0:
            raise DataError(
                f"message {turn + 1} cannot be found in the rendered chat, as the template rewrites turns. "
                "Choose another with --set data.template=FILE, or give input_ids and labels."
            )
        return len(prompt), found + len(content), end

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
