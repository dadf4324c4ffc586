"""A checkpoint's tokenizer and chat template."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from moezoo.data import sentencepiece_bpe
from moezoo.data.templates import BUILT_IN, PLAIN, compile_template
from moezoo.data.words import Words
from moezoo.errors import ModelError, UsageError
from moezoo.weights.repository import parse_object
from moezoo.weights.source import TEMPLATE_FILE, Name, Source
from moezoo.weights.stopping import generation_config, stop_tokens

Messages = Sequence[Mapping[str, Any]]


def load_tokenizer(source: Name, *, revision: str | None = None, token: str | bool | None = None) -> "Tokenizer":
    """The tokenizer of a hub id, a model's folder, an adapter or a run."""
    return Tokenizer(Source(source, revision=revision, token=token).files, str(source))


class Tokenizer:
    """Users hold this object, so what only `data/` shares begins with an underscore."""

    def __init__(
        self, files: Mapping[str, bytes], name: str, template: str = "auto", now: datetime | None = None
    ) -> None:
        """`template` is as the recipe's `data.template`."""
        config: dict[str, Any] = {}
        for file in ("special_tokens_map.json", "tokenizer_config.json"):
            config |= parse_object(files[file], f"{file} of {name}") if file in files else {}
        self._backend = _backend(files, config, name)
        if "tokenizer.json" not in files:
            config = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"} | config
        try:
            self._add_listed_tokens(config.get("added_tokens_decoder") or _older_added_tokens(files))
            self._special = {
                key: str(token["content"] if isinstance(token, dict) else token)
                for key in ("bos_token", "eos_token", "pad_token", "unk_token")
                if (token := config.get(key))
            }
            if "tokenizer.json" not in files:
                self._backend.add_special_tokens([t for t in self._special.values() if t not in self._added()])
                sentencepiece_bpe.set_ends(self._backend, config, self._special)
            self._own_template = _own_template(files, config)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ModelError(
                f"tokenizer_config.json of {name} has a malformed token or template ({error!r})."
            ) from error
        stops = stop_tokens(generation_config(files, {}))
        if "eos_token" not in self._special and stops and (eos := self._backend.id_to_token(stops[0])):
            self._special["eos_token"] = eos
        self.bos_token_id, self.eos_token_id, self.pad_token_id = map(self._id, ("bos_token", "eos_token", "pad_token"))
        self._template = (self._own_template or PLAIN) if template == "auto" else chosen_template(template)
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

    @cached_property
    def _words(self) -> Words:
        return Words(self._backend)

    def _added(self) -> set[str]:
        return {token.content for token in self._backend.get_added_tokens_decoder().values()}

    def _id(self, key: str) -> int | None:
        return self._backend.token_to_id(self._special[key]) if key in self._special else None

    def _add_listed_tokens(self, listed: Mapping[str, dict[str, Any]]) -> None:
        """Some checkpoints list tokens in their config alone."""
        for _, token in sorted(listed.items(), key=lambda entry: int(entry[0])):
            if self._backend.token_to_id(token["content"]) is None:
                flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
                options = {flag: token[flag] for flag in flags if flag in token}
                self._backend.add_tokens([tokenizers.AddedToken(token["content"], **options)])


def _backend(files: Mapping[str, bytes], config: Mapping[str, Any], name: str) -> tokenizers.Tokenizer:
    if (file := next((file for file in ("tokenizer.json", "tokenizer.model") if file in files), None)) is None:
        if "tiktoken.model" in files:
            raise ModelError(
                f"{name} has only a tiktoken vocabulary, whose pattern is in Python that moezoo does not run. In a "
                "copy of its folder, write a tokenizer.json with transformers.integrations.tiktoken."
                "convert_tiktoken_to_fast(encoding, folder), where encoding is its tokenizer's tiktoken.Encoding."
            )
        raise ModelError(
            f"{name} has no tokenizer.json or tokenizer.model. Copy the model's own into it, or write one with "
            "AutoTokenizer.save_pretrained of transformers."
        )
    try:
        if file == "tokenizer.model":
            return sentencepiece_bpe.convert(files[file], config)
        backend = tokenizers.Tokenizer.from_buffer(files[file])
    except Exception as error:  # the libraries raise nothing narrower
        raise ModelError(f"{file} of {name} is damaged or not supported ({error}). Get its tokenizer.json.") from error
    backend.no_truncation()
    backend.no_padding()
    # For Llama's own kind, transformers takes the treatment of spaces from the config and not from the file.
    is_llamas = str(config.get("tokenizer_class")).startswith("LlamaTokenizer")
    if is_llamas and getattr(backend.model, "byte_fallback", False) and backend.pre_tokenizer is None:
        sentencepiece_bpe.set_spaces(backend, config)
    return backend


def _older_added_tokens(files: Mapping[str, bytes]) -> dict[str, Any]:
    if "tokenizer.json" in files or "added_tokens.json" not in files:
        return {}
    listed = parse_object(files["added_tokens.json"], "added_tokens.json")
    return {index: {"content": content} for content, index in listed.items()}


def _own_template(files: Mapping[str, bytes], config: Mapping[str, Any]) -> str | None:
    if TEMPLATE_FILE in files:
        return files[TEMPLATE_FILE].decode(errors="replace")
    template = config.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    return template.get("default") if isinstance(template, dict) else template


def chosen_template(choice: str) -> str:
    try:
        return BUILT_IN.get(choice) or Path(choice).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UsageError(
            f"data.template must be auto, none, alpaca or a Jinja file in UTF-8, and {choice} cannot be read: {error}."
        ) from error
