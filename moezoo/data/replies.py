"""Parses the tokens that a model has sampled into its answer, its reasoning and its calls of tools.

A marker that the tokenizer has as a token counts only as that token, and not where ordinary tokens spell it.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

from moezoo.data import calls
from moezoo.data.calls import SPELLED, Call
from moezoo.data.messages import REASONING_KEYS, Message, split_thought
from moezoo.errors import MoezooError
from moezoo.tokenizer.tokenizer import Tokenizer

# What opens reasoning, and what closes it.
_THOUGHTS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
_TAGS = ("<think>", "</think>")
_CHANNELS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>")
_MARKERS = (*_TAGS, "[THINK]", "[/THINK]", "<|channel>", "<channel|>", "<response>", "</response>", *calls.MARKERS)
_PROMPT_END = 32  # tokens, which hold any marker that a prompt ends with
_GAP = re.compile(r"\A(\s*\n| (?! ))")  # after reasoning. An answer keeps the indent of its first line


class Reply(NamedTuple):
    content: str
    reasoning: str = ""
    tool_calls: Sequence[Call] = ()

    def beside_content(self, reasoning_key: str = "reasoning") -> dict[str, Any]:
        """Returns the reasoning and the calls under their keys, where the model wrote them."""
        parts = {reasoning_key: self.reasoning, "tool_calls": list(self.tool_calls)}
        return {key: part for key, part in parts.items() if part}

    def message(self, reasoning_key: str = "reasoning_content") -> Message:
        return {"role": "assistant", "content": self.content, **self.beside_content(reasoning_key)}


class Parser:
    """Reads the markup that a model's tokenizer or chat template has. Any model may write a think block."""

    def __init__(self, tokenizer: Tokenizer, files: Mapping[str, bytes], stops: Collection[int] = ()) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        added = tokenizer._backend.get_added_tokens_decoder()
        self._own = tokenizer._added() | set(filter(_templates(tokenizer).__contains__, (*_MARKERS, *_CHANNELS)))
        markers = {*_MARKERS, *(_CHANNELS if "<|message|>" in self._own else ())} & {*self._own, *_TAGS}
        self._markers = {number: token.content for number, token in added.items() if token.content in markers}
        self._spelled = _any_of(self._markers.values())
        self._unseen = _any_of({text for n, text in self._markers.items() if added[n].special} - {*_TAGS})
        self._thoughts = {start: end for start, end in _THOUGHTS.items() if end in markers}
        self._calls = calls.Reader(self._own, _templates(tokenizer))
        self._asking, self._lead, self._closing = _frame(tokenizer)
        self._starts = [*markers, *self._thoughts, self._closing, *[" to="] * ("<|message|>" in markers)]
        config = json.loads(files.get("tokenizer_config.json", b"{}"))
        self._schema = config.get("response_template") or config.get("response_schema")

    def parse(self, prompt: Sequence[int], ids: Sequence[int], tools: Any = None, *, is_whole: bool = True) -> Reply:
        """An answer that ends inside its reasoning has no content, and a malformed call stays in the content.

        Unless `is_whole`, it leaves out an end that more tokens could make into something else.
        """
        before, text = self._marked(prompt[-_PROMPT_END:]), self._marked(self._without_stop(ids))
        if before.endswith(self._asking):
            text = text.removeprefix(self._lead).removesuffix(self._closing)
        if not is_whole:
            ends = (start[:length] for start in self._starts for length in range(1, len(start)))
            text = text.rstrip("\ufffd")  # a character may take several tokens
            text = text.removesuffix(max(filter(text.endswith, ends), key=len, default="")).rstrip()
        text = self._opening(before) + text
        if "<|message|>" in self._own and re.search(r"<\|(channel|message)\|>|\A to=", text):
            content, reasoning, called = _channels(text, is_whole)
        else:
            content, reasoning = self._split(text)
            content, called = self._calls.split(content, tools, is_whole)
        return Reply(self._plain(content), self._plain(reasoning).strip(), called)

    def reference(self, text: str, tools: Any = None) -> Reply:
        """Parses the answer that a record gives as text."""
        content, called = self._calls.split(split_thought(text)[1], tools)
        return Reply(content, "", called)

    def as_in_trl(self, prompt: Sequence[int], ids: Sequence[int], reply: Reply, is_chat: bool) -> str | list[Message]:
        """Returns a completion as TRL gives it to a reward: parsed if the tokenizer says how, and else with its tags.

        Where the markers are special tokens, which TRL would drop and so glue reasoning to answer, it is parsed too.
        """
        text, opening = self._marked(self._without_stop(ids)), self._opening(self._marked(prompt[-_PROMPT_END:]))
        if not ((self._schema and is_chat) or self._unseen.search(opening + text)):
            reply = Reply(self._plain(text))
        key = next((key for key in REASONING_KEYS if f'"{key}"' in json.dumps(self._schema)), REASONING_KEYS[0])
        return [reply.message(key)] if is_chat else reply.content

    def _without_stop(self, ids: Sequence[int]) -> Sequence[int]:
        return ids[:-1] if ids and ids[-1] in self._stops else ids

    def _marked(self, ids: Sequence[int]) -> str:
        """Decodes ids with no special tokens but the markers, and breaks each marker that is only spelled."""
        parts: list[str] = []
        for is_marker, run in groupby(ids, self._markers.__contains__):
            if is_marker:
                parts += map(self._markers.__getitem__, run)
            else:
                text = self._tokenizer.decode(run, skip_special_tokens=True)
                parts.append(self._spelled.sub(lambda found: found[0][0] + SPELLED + found[0][1:], text))
        return "".join(parts)

    def _plain(self, text: str) -> str:
        return self._unseen.sub("", text).replace(SPELLED, "")

    def _opening(self, prompt: str) -> str:
        """Returns the part of the answer's markup that its prompt has written."""
        if channel := re.search(r"<\|channel\|>\w+<\|message\|>\Z", prompt):
            return channel[0]
        for start, end in self._thoughts.items():
            if prompt.rstrip().endswith((start, end)):
                return start + end * prompt.rstrip().endswith(end)
        return ""

    def _split(self, text: str) -> tuple[str, str]:
        """Returns the content and the reasoning, which comes first. Tags further on are words of the content."""
        thoughts = []
        for start, end in self._thoughts.items():
            if end in self._own and end in text and start not in text.partition(end)[0]:
                text = start + text  # the model has left it out
        while start := next(filter(text.lstrip().startswith, self._thoughts), ""):
            thought, _, text = text.lstrip().removeprefix(start).partition(self._thoughts[start])
            thoughts.append(thought.strip().removeprefix(start))
            text = _GAP.sub("", text)
        if thoughts and "<response>" in self._own and text.startswith("<response>"):  # Granite 3.3
            text = text.removeprefix("<response>").rstrip().removesuffix("</response>").strip("\n")
        return text, "\n\n".join(filter(None, thoughts))


def _channels(text: str, is_whole: bool) -> tuple[str, str, list[Call]]:
    """Reads gpt-oss's messages. A header names a channel, and before or after that any function that is called."""
    said, thoughts, called = list[str](), list[str](), list[Call]()
    for message in re.split(r"<\|(?:end|call|return|start)\|>", text):
        header, has_body, body = message.partition("<|message|>")
        if not has_body:
            continue
        if recipient := re.search(r"\bto=(?:functions\.)?([^\s<]+)", header):
            with suppress(ValueError):
                called.append(calls.call(recipient[1], calls.json_value(body)))
                continue
            if not is_whole:
                break
        (thoughts if "<|channel|>analysis" in header else said).append(body)
    return "\n\n".join(said), "\n\n".join(thoughts), called


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")


def _templates(tokenizer: Tokenizer) -> str:
    return tokenizer._template + (tokenizer._tool_template or "")


def _frame(tokenizer: Tokenizer) -> tuple[str, str, str]:
    """Returns how a generation prompt ends, and the plain text that the template puts before and after an answer."""
    turns = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "content": "ANSWER"}]
    try:
        prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)
        before, _, after = tokenizer.apply_chat_template(turns).rpartition("ANSWER")
    except MoezooError:
        return "", "", ""
    asking = tokenizer.decode(tokenizer._ids(prompt), skip_special_tokens=True).rpartition("QUESTION")[2]
    added, ids = tokenizer._backend.get_added_tokens_decoder(), tokenizer._ids(after)
    is_plain = added.keys().isdisjoint(ids)
    closing = after.rstrip() if is_plain else after.partition(added[next(filter(added.__contains__, ids))].content)[0]
    return asking[-_PROMPT_END // 2 :], " " * (before == f"{prompt} "), closing
