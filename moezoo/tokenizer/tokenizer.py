"""Loads a checkpoint's tokenizer and chat template."""

import re
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from moezoo.errors import ModelError, UsageError
from moezoo.tokenizer import sentencepiece_bpe
from moezoo.tokenizer.parts import Encoded, PartEncoder
from moezoo.tokenizer.sandbox import compile_template
from moezoo.tokenizer.templates import BUILT_IN, PLAIN
from moezoo.weights import tiktoken_bpe
from moezoo.weights.repository import parse_object
from moezoo.weights.source import TEMPLATE_FILE, Name, Source, has_template
from moezoo.weights.stopping import generation_config, stop_tokens
from moezoo.weights.tokenizer_files import set_ends, special_ends, token_text

Messages = Sequence[Mapping[str, Any]]

_CONVERTERS = {"tokenizer.model": sentencepiece_bpe.convert, tiktoken_bpe.FILE: tiktoken_bpe.convert}
VOCABULARIES = ("tokenizer.json", *_CONVERTERS)  # the first that a model has is read


def load_tokenizer(source: Name, *, revision: str | None = None, token: str | bool | None = None) -> "Tokenizer":
    """Loads the tokenizer of a hub id, a model's folder, an adapter or a run."""
    opened = Source(source, revision=revision, token=token)
    return Tokenizer(opened.files, str(source), template_fault=template_fault(opened))


def template_fault(source: Source) -> str:
    """Says why the hub cannot tell whether a model has a chat template, or nothing if that is known."""
    if has_template(source.files):
        return ""
    repositories = [source.adapter] if source.adapter else []
    with suppress(ModelError):  # an adapter's own tokenizer needs no base
        repositories.append(source.base)
    return next((each.fault for each in repositories if each.may_hide_template), "")


class Tokenizer:
    """Encodes text and renders chats. Members that begin with an underscore are internal to moezoo."""

    def __init__(
        self,
        files: Mapping[str, bytes],
        name: str,
        template: str = "auto",
        now: datetime | None = None,
        options: Mapping[str, Any] | None = None,
        template_fault: str = "",
    ) -> None:
        """Reads a model's files. `template` and `options` are as `data.template` and `data.template_options`."""
        config: dict[str, Any] = {}
        for file in ("special_tokens_map.json", "tokenizer_config.json"):
            config |= parse_object(files[file], f"{file} of {name}") if file in files else {}
        self._backend = _backend(files, config, name)
        if is_sentencepiece := "tokenizer.json" not in files and "tokenizer.model" in files:
            config = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"} | config
        try:
            self._add_listed_tokens(config.get("added_tokens_decoder") or _older_added_tokens(files))
            self._special = {
                key: token_text(token)
                for key in ("bos_token", "eos_token", "pad_token", "unk_token")
                if (token := config.get(key))
            }
            if is_sentencepiece:
                self._backend.add_special_tokens([t for t in self._special.values() if t not in self._added()])
            own = _own_templates(files, config)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ModelError(
                f"tokenizer_config.json of {name} has a malformed token or template ({error!r})."
            ) from error
        self._stops = stops = stop_tokens(generation_config(files, {}))
        if "eos_token" not in self._special and stops and (eos := self._backend.id_to_token(stops[0])):
            self._special["eos_token"] = eos
        self.bos_token_id, self.eos_token_id, self.pad_token_id = map(self._id, ("bos_token", "eos_token", "pad_token"))
        before, after = special_ends(self._backend, config | self._special)
        set_ends(self._backend, before, after)
        self._ends = array("i", before), array("i", after)
        self._missing_spaces = sentencepiece_bpe.missing_spaces(self._backend, self._special.get("bos_token"))
        self._parts = PartEncoder(self._backend)
        self._own_template = own.get("default")
        self._template = (self._own_template or PLAIN) if template == "auto" else chosen_template(template)
        self._tool_template = own.get("tool_use") if template == "auto" else None
        self._template_fault = template_fault if template == "auto" and not own else ""
        self._options = dict(options or {})
        self._template_place = f"The chat template of {name}" if template == "auto" else template
        self._now = now or datetime.now()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise UsageError(f"encode takes one string, not a {type(text).__name__}.")
        if re.search("[\ud800-\udfff]", text):
            raise UsageError("The text is not valid Unicode. Give it in UTF-8.")
        ids = self._ids(text)
        return list(self._ends[0] + ids + self._ends[1] if add_special_tokens else ids)

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        return self._backend.decode([int(token) for token in ids], skip_special_tokens=skip_special_tokens)

    def apply_chat_template(
        self, messages: Messages, *, tools: Sequence[Any] | None = None, add_generation_prompt: bool = False
    ) -> str:
        """Renders a chat as text. Encode it with `add_special_tokens=False`, as the template writes its own."""
        return self._apply(messages, tools, add_generation_prompt, {})

    def _apply(self, messages: Messages, tools: Any, add_generation_prompt: bool, options: Mapping[str, Any]) -> str:
        if self._template_fault:
            raise ModelError(
                f"{self._template_place} is not in the cache, and {self._template_fault} Or name a template with "
                "--set data.template=FILE, or data.template=plain if the model has none."
            )
        render = self._render_tools if tools and self._tool_template else self._render
        given = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        return render(**{"documents": None, **self._special, **self._options, **options, **given})

    @cached_property
    def _render(self) -> Callable[..., str]:
        return compile_template(self._template, self._template_place, self._now)

    @cached_property
    def _render_tools(self) -> Callable[..., str]:
        return compile_template(self._tool_template or self._template, self._template_place, self._now)

    def _ids(self, text: str) -> "array[int]":
        return self._encode(text)[0]

    def _encode(self, text: str, marks: Sequence[int] = ()) -> Encoded:
        """Returns a text's ids with no special tokens added, and how many have ended by each character in `marks`."""
        if self._missing_spaces and (spaces := [match.start() for match in self._missing_spaces.finditer(text)]):
            text, marks = self._missing_spaces.sub(" ", text), [mark + bisect_left(spaces, mark) for mark in marks]
        return self._parts.encode(text, marks)

    def _added(self) -> set[str]:
        return {token.content for token in self._backend.get_added_tokens_decoder().values()}

    def _id(self, key: str) -> int | None:
        return self._backend.token_to_id(self._special[key]) if key in self._special else None

    def _add_listed_tokens(self, listed: Mapping[str, dict[str, Any]]) -> None:
        """Adds the tokens that a checkpoint lists in its config alone."""
        for _, token in sorted(listed.items(), key=lambda entry: int(entry[0])):
            if self._backend.token_to_id(token["content"]) is None:
                flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
                options = {flag: token[flag] for flag in flags if flag in token}
                self._backend.add_tokens([tokenizers.AddedToken(token["content"], **options)])


def _backend(files: Mapping[str, bytes], config: Mapping[str, Any], name: str) -> tokenizers.Tokenizer:
    if (file := next((file for file in VOCABULARIES if file in files), None)) is None:
        raise ModelError(
            f"{name} has no tokenizer.json or tokenizer.model. Copy the model's own into it, or write one with "
            "AutoTokenizer.save_pretrained of transformers."
        )
    try:
        if file in _CONVERTERS:
            return _CONVERTERS[file](files[file], config)
        backend = tokenizers.Tokenizer.from_buffer(files[file])
    except Exception as error:  # the libraries raise nothing narrower
        raise ModelError(f"{file} of {name} is damaged or not supported ({error}). Get its tokenizer.json.") from error
    backend.no_truncation()
    backend.no_padding()
    # Llama 2's file puts a space after every special token, whatever its config says.
    is_llamas = str(config.get("tokenizer_class")).startswith("LlamaTokenizer")
    if is_llamas and getattr(backend.model, "byte_fallback", False) and backend.pre_tokenizer is None:
        sentencepiece_bpe.set_spaces(backend, config, backend.encode("a", add_special_tokens=False).tokens != ["a"])
    return backend


def _older_added_tokens(files: Mapping[str, bytes]) -> dict[str, Any]:
    if "tokenizer.json" in files or "added_tokens.json" not in files:
        return {}
    listed = parse_object(files["added_tokens.json"], "added_tokens.json")
    return {index: {"content": content} for content, index in listed.items()}


def _own_templates(files: Mapping[str, bytes], config: Mapping[str, Any]) -> dict[str, str]:
    """Returns the chat templates by name. Files of their own overrule those in the config."""
    paths = {"default": TEMPLATE_FILE, "tool_use": "additional_chat_templates/tool_use.jinja"}
    in_files = {name: files[path].decode() for name, path in paths.items() if path in files}
    listed = {} if "default" in in_files else config.get("chat_template") or {}
    if not (listed or in_files) and "chat_template.json" in files:  # where a model with images may keep its only one
        listed = parse_object(files["chat_template.json"], "chat_template.json").get("chat_template") or {}
    if isinstance(listed, list):
        listed = {entry["name"]: entry["template"] for entry in listed}
    return (listed if isinstance(listed, dict) else {"default": listed}) | in_files


def chosen_template(choice: str) -> str:
    try:
        return BUILT_IN.get(choice) or Path(choice).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UsageError(
            f"data.template must be auto, {', '.join(BUILT_IN)} or a Jinja file in UTF-8, "
            f"and {choice} cannot be read: {error}."
        ) from error
