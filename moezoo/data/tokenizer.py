"""A checkpoint's tokenizer and chat template."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from moezoo.data.templates import BUILT_IN, PLAIN, compile_template
from moezoo.errors import ModelError, UsageError
from moezoo.weights.origin import generation_config, stop_tokens
from moezoo.weights.repository import parse_object
from moezoo.weights.source import TEMPLATE_FILE, Name, Source

Messages = Sequence[Mapping[str, Any]]


def load_tokenizer(source: Name, *, revision: str | None = None, token: str | bool | None = None) -> "Tokenizer":
    """The tokenizer of a hub id, a model's folder, an adapter or a run."""
    return Tokenizer(Source(source, revision=revision, token=token).files, str(source))


class Tokenizer:
    def __init__(
        self, files: Mapping[str, bytes], name: str, template: str = "auto", now: datetime | None = None
    ) -> None:
        """`template` is as the recipe's `data.template`."""
        if "tokenizer.json" not in files:
            raise ModelError(
                f"{name} has no tokenizer.json. Copy the model's own into it, or write one with "
                "AutoTokenizer.save_pretrained of transformers."
            )
        try:
            self._backend = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"tokenizer.json of {name} is damaged ({error}). Download it again.") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        config: dict[str, Any] = {}
        for file in ("special_tokens_map.json", "tokenizer_config.json"):
            config |= parse_object(files[file], f"{file} of {name}") if file in files else {}
        try:
            self._add_listed_tokens(config.get("added_tokens_decoder") or {})
            self._special = {
                key: str(token["content"] if isinstance(token, dict) else token)
                for key in ("bos_token", "eos_token", "pad_token", "unk_token")
                if (token := config.get(key))
            }
            self._own_template = _own_template(files, config)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ModelError(
                f"tokenizer_config.json of {name} has a malformed token or template ({error!r})."
            ) from error
        stops = stop_tokens(generation_config(files, {}))
        if "eos_token" not in self._special and stops and (eos := self._backend.id_to_token(stops[0])):
            self._special["eos_token"] = eos
        self.bos_token_id, self.eos_token_id, self.pad_token_id = map(self._id, ("bos_token", "eos_token", "pad_token"))
        self._template = (self._own_template or PLAIN) if template == "auto" else _chosen_template(template)
        self._template_place = f"The chat template of {name}" if template == "auto" else template
        self._now = now or datetime.now()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise UsageError(f"encode takes one string, not a {type(text).__name__}.")
        if re.search("[\ud800-\udfff]", text):
            raise UsageError("The text is not valid Unicode. Give it in UTF-8.")
        return self._backend.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        return self._backend.decode([int(token) for token in ids], skip_special_tokens=skip_special_tokens)

    def apply_chat_template(
        self, messages: Messages, *, tools: Sequence[Any] | None = None, add_generation_prompt: bool = False
    ) -> str:
        """The conversation as text. Encode it with `add_special_tokens=False`, as the template writes its own."""
        return self._render(
            messages=messages, tools=tools, documents=None, add_generation_prompt=add_generation_prompt, **self._special
        )

    @cached_property
    def _render(self) -> Callable[..., str]:
        return compile_template(self._template, self._template_place, self._now)

    def _id(self, key: str) -> int | None:
        return self._backend.token_to_id(self._special[key]) if key in self._special else None

    def _add_listed_tokens(self, listed: Mapping[str, dict[str, Any]]) -> None:
        """Some checkpoints list tokens in their config alone."""
        for _, token in sorted(listed.items(), key=lambda entry: int(entry[0])):
            if self._backend.token_to_id(token["content"]) is None:
                flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
                options = {flag: token[flag] for flag in flags if flag in token}
                self._backend.add_tokens([tokenizers.AddedToken(token["content"], **options)])


def _own_template(files: Mapping[str, bytes], config: Mapping[str, Any]) -> str | None:
    if TEMPLATE_FILE in files:
        return files[TEMPLATE_FILE].decode(errors="replace")
    template = config.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    return template.get("default") if isinstance(template, dict) else template


def _chosen_template(choice: str) -> str:
    try:
        return BUILT_IN.get(choice) or Path(choice).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UsageError(
            f"data.template must be auto, none, alpaca or a Jinja file in UTF-8, and {choice} cannot be read: {error}."
        ) from error
