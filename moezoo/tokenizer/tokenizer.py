"""Loads a checkpoint's tokenizer and chat template, encodes text, and adds a recipe's tokens."""

import json
import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken

from moezoo.console import warn
from moezoo.errors import ModelError, UsageError, some
from moezoo.hf.hub import CONFIG, TEMPLATE_FILE, TOKENIZER_CONFIG, TOOL_TEMPLATE_FILE, json_bytes, parse_object
from moezoo.hf.source import Source, generation_config, has_template, stop_tokens
from moezoo.hf.tokenizer_files import (
    TIKTOKEN_FILE,
    convert_sentencepiece,
    convert_tiktoken,
    missing_spaces,
    set_ends,
    set_spaces,
    special_ends,
    token_text,
)
from moezoo.recipe import ModelSettings
from moezoo.tokenizer.templates import BUILT_IN, PLAIN, compile_template

Messages = Sequence[Mapping[str, Any]]
Encoded = tuple["array[int]", list[int]]  # the ids, and how many of them have ended by each mark

_CONVERTERS = {"tokenizer.model": convert_sentencepiece, TIKTOKEN_FILE: convert_tiktoken}
VOCABULARIES = ("tokenizer.json", *_CONVERTERS)  # the first that a model has is read
WINDOW = 2**16  # characters
_LONGEST_HEADER = 64  # characters
_INERT = "\U0010fffd"  # a private character, which merges with no other

_FORMATTED_BY_CODE = ("deepseek_v32", "deepseek_v4")


def template_fault(source: Source) -> str:
    """Says why a model that has no chat template must not fall back to the plain one, or nothing if it may."""
    if has_template(source.files):
        return ""
    repositories = [source.adapter] if source.adapter else []
    with suppress(ModelError):  # an adapter's own tokenizer needs no base
        repositories.append(source.base)
        if source.base.has(CONFIG) and source.base.json(CONFIG).get("model_type") in _FORMATTED_BY_CODE:
            return "is not published: its makers format chats with Python code. Name one that writes their format with"
    hidden = (each.fault for each in repositories if each.may_hide_template)
    return next((f"is not in the cache, and {fault} Or name a template with" for fault in hidden), "")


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
        for file in ("special_tokens_map.json", TOKENIZER_CONFIG):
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
        self._missing_spaces = missing_spaces(self._backend, self._special.get("bos_token"))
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
                f"{self._template_place} {self._template_fault} "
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
                self._backend.add_tokens([AddedToken(token["content"], **options)])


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
        set_spaces(backend, config, backend.encode("a", add_special_tokens=False).tokens != ["a"])
    return backend


def _older_added_tokens(files: Mapping[str, bytes]) -> dict[str, Any]:
    if "tokenizer.json" in files or "added_tokens.json" not in files:
        return {}
    listed = parse_object(files["added_tokens.json"], "added_tokens.json")
    return {index: {"content": content} for content, index in listed.items()}


def _own_templates(files: Mapping[str, bytes], config: Mapping[str, Any]) -> dict[str, str]:
    """Returns the chat templates by name. Files of their own overrule those in the config."""
    paths = {"default": TEMPLATE_FILE, "tool_use": TOOL_TEMPLATE_FILE}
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


class PartEncoder:
    """Tokenizes a text in parts, with the same result as for the whole.

    No merge crosses an added token, so a text is cut before each, and a part that recurs, such as a system prompt, is
    tokenized once. A long part goes a window at a time: `tokenizers` needs about 200 bytes of memory for each
    character, and its regular expressions panic on a run of millions.
    """

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend, self._short = backend, lru_cache(256)(self._encode_short)
        added = [token for token in backend.get_added_tokens_decoder().values() if not token.normalized]
        longest_first = sorted((token.content for token in added), key=len, reverse=True)
        can_cut = added and not any(token.lstrip or token.rstrip or token.single_word for token in added)
        self._added = re.compile("|".join(map(re.escape, longest_first)) if can_cut else "(?!)")

    def encode(self, text: str, marks: Sequence[int] = ()) -> Encoded:
        """Returns a text's ids, and how many have ended by each of the ascending character positions in `marks`."""
        ids, counts = array("i"), list[int]()
        for start, stop in pairwise([0, *(match.start() for match in self._added.finditer(text)), len(text)]):
            inside = [mark - start for mark in marks[len(counts) : bisect_left(marks, stop)]]
            encode = self._short if stop - start <= WINDOW else self._encode_long
            part, part_counts = encode(text[start:stop], *inside)
            counts += [len(ids) + count for count in part_counts]
            ids += part
        return ids, counts + [len(ids)] * (len(marks) - len(counts))

    def _encode_short(self, text: str, *marks: int) -> Encoded:
        # Offsets are a quarter of the cost, and are not needed to find where a header such as a role's name ends.
        if len(marks) <= 1 and sum(marks) <= _LONGEST_HEADER:
            ids = array("i", self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)
            headers = [self._short(text[:mark])[0] for mark in marks]
            if all(header == ids[: len(header)] for header in headers):
                return ids, list(map(len, headers))
        encoded: Any = self._backend.encode(text, add_special_tokens=False)
        tokens = range(len(encoded))
        counts = [bisect_right(tokens, mark, key=lambda token: encoded.token_to_chars(token)[1]) for mark in marks]
        return array("i", encoded.ids), counts

    def _encode_long(self, text: str, *marks: int) -> Encoded:
        ids, ends = array("i"), array("i")
        for window_ids, window_ends in _windows(self._backend, text):
            ids.fromlist(window_ids)
            ends.fromlist(window_ends)
        return ids, [bisect_right(ends, mark) for mark in marks]


def _windows(backend: tokenizers.Tokenizer, text: str) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the ids of each window, and the character at which each token ends."""
    start, lead, skipped = 0, "", 0
    while True:
        encoded = backend.encode(lead + text[start : start + WINDOW], add_special_tokens=False)
        offsets, shift, is_last = encoded.offsets, start - len(lead), start + WINDOW >= len(text)
        stop = len(offsets) if is_last else _cut(encoded, backend)
        yield encoded.ids[skipped:stop], [shift + end for _, end in offsets[skipped:stop]]
        if is_last:
            return
        start = shift + offsets[stop][0] if stop < len(offsets) else start + WINDOW
        if backend.encode("a", add_special_tokens=False).tokens != ["a"]:  # it starts a text with a space
            lead, skipped = _INERT, len(backend.encode(_INERT, add_special_tokens=False))


def _cut(encoded: tokenizers.Encoding, backend: tokenizers.Tokenizer) -> int:
    """Returns the token that starts the next window. No merge crosses the start of a token, so none is lost there."""
    ids, offsets, words, added = encoded.ids, encoded.offsets, encoded.word_ids, backend.get_added_tokens_decoder()
    # The last tokens may change with the text that follows them, and the first of a word is the safest.
    between = [
        index
        for index in range(1, len(ids))
        if WINDOW // 2 <= offsets[index][0] == offsets[index - 1][1] <= WINDOW * 15 // 16
        if ids[index - 1] not in added or ids[index] in added
    ]
    return max(between, key=lambda index: (words[index] != words[index - 1], index), default=len(ids))


class Added(NamedTuple):
    files: Mapping[str, bytes]
    ids: dict[str, int]  # of all that were asked for
    new: list[int]  # those that the tokenizer did not have


def add_tokens(files: Mapping[str, bytes], name: str, settings: ModelSettings) -> Added:
    """Adds a recipe's tokens to a tokenizer's files. They get the ids after its last, which are often spare rows."""
    if both := set(settings.add_tokens) & set(settings.add_special_tokens):
        raise UsageError(f"model.add_tokens and model.add_special_tokens both have {some(both)}. Keep it in one.")
    is_special = dict.fromkeys(settings.add_tokens, False) | dict.fromkeys(settings.add_special_tokens, True)
    if not is_special:
        return Added(files, {}, [])
    tokenizer = Tokenizer(files, name)
    backend, known, whole = tokenizer._backend, tokenizer._backend.get_vocab(), tokenizer._added()
    backend.add_tokens([AddedToken(t, special=s, normalized=False) for t, s in is_special.items() if t not in whole])
    vocab = backend.get_vocab()
    ids = {token: vocab[token] for token in is_special}
    if taken := {token for token in ids.keys() - known.keys() if ids[token] <= max(known.values())}:
        raise UsageError(f"The ids in the tokenizer of {name} have gaps, so {some(taken)} cannot be given its own.")
    config = parse_object(files.get(TOKENIZER_CONFIG, b"{}"), TOKENIZER_CONFIG)
    listed = json.loads(saved := backend.to_str())["added_tokens"]
    config["added_tokens_decoder"] = {str(entry.pop("id")): entry for entry in listed}
    changed = {"tokenizer.json": saved.encode(), TOKENIZER_CONFIG: json_bytes(config)}
    if "added_tokens.json" in files:
        changed["added_tokens.json"] = json_bytes(parse_object(files["added_tokens.json"], "added_tokens.json") | ids)
    return Added({**files, **changed}, ids, [index for token, index in ids.items() if token not in known])


def tokens_beyond(files: Mapping[str, bytes], other: Mapping[str, bytes], name: str) -> list[int]:
    """Returns the ids that one tokenizer has and the `other` lacks, and warns of ids whose text differs."""
    if not all(each.keys() & set(VOCABULARIES) for each in (files, other)):
        return []
    ours, theirs = (
        {index: token for token, index in Tokenizer(each, name)._backend.get_vocab().items()} for each in (files, other)
    )
    if differing := [theirs[index] for index in ours.keys() & theirs.keys() if ours[index] != theirs[index]]:
        warn(f"The tokenizer of {name} differs in {some(differing)}, so those ids are other text to it.")
    return sorted(ours.keys() - theirs.keys())
