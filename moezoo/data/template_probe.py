"""Finds how a chat template wants its messages and how it ends an answer, by rendering small probes."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count, product
from os.path import commonprefix
from typing import Any, NamedTuple

from moezoo.data.messages import REASONING_KEYS, Message, reasoning_key, split_thought
from moezoo.errors import DataError
from moezoo.hf.hub import (
    GENERATION_CONFIG,
    TEMPLATE_FILE,
    TOKENIZER_CONFIG,
    TOOL_TEMPLATE_FILE,
    json_bytes,
    parse_object,
)
from moezoo.hf.source import generation_config, stop_tokens
from moezoo.tokenizer.templates import as_defaults
from moezoo.tokenizer.tokenizer import Tokenizer

OTHER_TEMPLATE = "Choose another with --set data.template=chatml (or a Jinja file)"
PROBE, _ASKED, _THOUGHT = "ANSWER5e1f0c", "QUESTION5e1f0c", "THOUGHT5e1f0c"

_QUESTION = {"role": "user", "content": _ASKED}
_ANSWER = {"role": "assistant", "content": PROBE}
_REPLY = {"role": "tool", "content": _ASKED, "tool_call_id": "call00001", "name": "probe"}
PROBE_CALL: dict[str, Any] = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "probe", "arguments": {"x": PROBE}},
}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}, "required": ["x"]}
PROBE_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "Probe.", "parameters": _PARAMETERS}}]
_TAG_OR_CHARACTER = re.compile(r"<[^<>\s]*>|.", re.DOTALL)
_THINK_TAGS_AT_END = re.compile(r"(<think>\s*)?(</think>\s*)?\Z")


class Ending(NamedTuple):
    token: int | None  # that ends an answer, if the template has one
    text: str
    trailer: str  # what follows it at the end of a chat
    replaces: str | None = None  # if the template writes no such token: the space at its end, whose place EOS takes


class TemplateProbe:
    """Renders chats with one template and one set of options, either with tools or without."""

    def __init__(self, tokenizer: Tokenizer, has_tools: bool, options: Mapping[str, Any]) -> None:
        self._tokenizer, self._tools, self._options = tokenizer, PROBE_TOOLS if has_tools else None, options
        self._wants_parts = False  # as templates for images do
        if PROBE not in self._probe(_ANSWER):
            self._wants_parts = True
            self._wants_parts = PROBE in self._probe(_ANSWER)

    def render(self, messages: list[Message], tools: Any, *, prompt: bool = False) -> str:
        try:
            return self._apply(map(self._spell, messages), tools, prompt)
        except DataError as error:
            if not (tools or any("tool_calls" in each or each["role"] == "tool" for each in messages)):
                raise
            raise DataError(f"{error} It may not know tools. {OTHER_TEMPLATE}.") from error

    def _apply(self, given: Iterable[Message], tools: Any, prompt: bool = False) -> str:
        messages = list(given)
        if messages and "tool_responses" in messages[-1]:  # they have not come yet
            messages[-1] = _without_replies(messages[-1])
        if self._wants_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        return self._tokenizer._apply(messages, tools, prompt, self._options)

    def attempt(self, messages: list[Message], tools: Any, *, prompt: bool = False) -> str | None:
        """Renders a chat, or returns None if the template refuses it, as some do the start of a valid one."""
        try:
            return self.render(messages, tools, prompt=prompt)
        except DataError:
            return None

    def prompt(self, messages: list[Message], tools: Any) -> str:
        """Returns the text from which the next answer is generated."""
        if messages and (text := self.attempt(messages, tools, prompt=True)) is not None:
            return text
        # For an empty chat, templates fail or leave out their default system prompt.
        before = self.render([*messages, _ANSWER], tools).rpartition(PROBE)[0]
        return before.removesuffix(self.alone(_ANSWER, tools)[0].partition(PROBE)[0])

    def alone(self, answer: Message, tools: Any, tags: str = "") -> tuple[str, bool]:
        """Writes an answer to one question. Also returns whether it goes on from a prompt with these think tags."""
        prompt, turn = self._generation_prompt, self.render([_QUESTION, answer], tools).split(_ASKED)[-1]
        units = [_TAG_OR_CHARACTER.findall(text) for text in (prompt, turn[: len(prompt) + 32])]
        shared = sum(map(len, commonprefix(units)))  # noqa: RUF071
        return turn[shared:], shared == len(prompt) and tags == self.think_tags(prompt)

    def think_tags(self, prompt: str) -> str:
        """Returns the tags with which a generation prompt opens or closes a think block."""
        match = _THINK_TAGS_AT_END.search(prompt[-64:]) if "think>" in self._generation_prompt else None
        return match[0] if match else ""

    def _spell(self, message: Message) -> Message:
        """Puts a message's reasoning and calls where this template looks for them."""
        if len(message) == 2 or message["role"] != "assistant":
            return message
        if (key := reasoning_key(message)) and (self.reads_reasoning_key(message) or self.thought_of_calls):
            message = message | dict.fromkeys(REASONING_KEYS, message[key])
        elif key:
            message = without_reasoning(message, think_block(message[key]) + message["content"])
        return _with_calls(message, *self._call_style) if "tool_calls" in message else message

    def prepare(self, messages: list[Message]) -> list[Message]:
        """Gives a chat's reasoning, calls and replies the form in which this template prints them all.

        Mistral's insists on ids, and Gemma 4's finds a reply's tool by them. Kimi's prints the id in place of the
        tool's name, which the id must therefore hold.
        """
        messages = [self._with_own_reasoning(each) if each["role"] == "assistant" else each for each in messages]
        if not any("tool_calls" in message for message in messages):
            return messages
        if any("tool_responses" in message for message in messages) and self._prints_replies_twice:
            messages = list(map(_without_replies, messages))
        if self._prints_ids_for_names:
            numbers = count()
            return _with_ids(messages, lambda place, call: f"functions.{call['function']['name']}:{next(numbers)}")
        if self._needs_call_ids:
            return _with_ids(messages, _own_or_made_id)
        if self._hides_call_ids:
            return _with_ids(messages, lambda place, call: "call{}_{}".format(*place))
        return _with_ids(messages, lambda place, call: call.get("id"))

    def _with_own_reasoning(self, answer: Message) -> Message:
        """Makes a think block the answer's reasoning, where the template has other markup for that."""
        key = reasoning_key(answer)
        if not key and "think>" in answer["content"] and (self.thought_of_calls or self._has_own_markup(answer)):
            thought, said = split_thought(answer["content"])
            answer = answer | {"content": said}
            if reasoning := inside_tags(thought).strip():
                answer[key := REASONING_KEYS[0]] = reasoning
        if key and answer["content"] and "tool_calls" in answer and self._takes_one_text_beside_call:
            return without_reasoning(answer, "") | {key: f"{answer[key]}\n\n{answer['content']}"}
        return answer

    def after_calls(self, called: Sequence[Sequence[str]], results: Sequence[str]) -> str | None:
        """Returns what follows the token that ends a turn of calls: their results, and the next generation prompt.

        `called` has the names in each turn so far, as a template may print a result's name or number. The rest of
        the chat is a stand-in, because a template may rewrite earlier turns.
        """
        for content in ("", PROBE):  # Granite 3's template prints no calls, but only a turn's content
            messages: list[Message] = [_QUESTION]
            for turn, names in enumerate(called, 1):
                texts = results if turn == len(called) else ["-"] * len(names)
                calls = [{"type": "function", "function": PROBE_CALL["function"] | {"name": name}} for name in names]
                messages.append({"role": "assistant", "content": content, "tool_calls": calls})
                messages += [{"role": "tool", "name": n, "content": text} for n, text in zip(names, texts, strict=True)]
            text = self.attempt(messages := self.prepare(messages), self._tools, prompt=True) or ""
            if PROBE in text:
                after, ending = text.rpartition(PROBE)[2], self._call_ending
                closing = (self.attempt(messages[: -len(results)], self._tools) or "").rpartition(PROBE)[2]
                return after.partition(ending.text)[2] if ending.replaces is None else after.removeprefix(closing)
        return None

    @cached_property
    def shows_results(self) -> bool:
        return _THOUGHT in (self.after_calls([["probe"]], [_THOUGHT]) or "")

    def ending(self, answer: Message) -> Ending:
        return self._call_ending if "tool_calls" in answer else self._answer_ending

    @cached_property
    def end_tokens(self) -> list[int]:
        return [each.token for each in (self._answer_ending, self._call_ending) if each.token is not None]

    def reads_reasoning_key(self, answer: Message) -> bool:
        return _THOUGHT in self._thinking_in(answer)

    def _has_own_markup(self, answer: Message) -> bool:
        return self.reads_reasoning_key(answer) and "think>" not in self._thinking_in(answer)

    def _thinking_in(self, answer: Message) -> str:
        """Renders reasoning in an answer of this kind. Gemma 4's template prints it only before a call."""
        return (
            self._thinking_before_call if "tool_calls" in answer and _THOUGHT not in self._thinking else self._thinking
        )

    @cached_property
    def thought_of_calls(self) -> tuple[str, str] | None:
        """Returns the markup around reasoning, where a template has its own and prints it only before a call."""
        if _THOUGHT in self._thinking or not self._has_own_markup(call := _calling(1, self._call_style)):
            return None
        thinking, bare = (self._probe(call | dict.fromkeys(REASONING_KEYS, text)) for text in (_THOUGHT, ""))
        turn = self.alone(_ANSWER, self._tools)[0]
        start = self._probe(_ANSWER).removesuffix(turn)
        before, _, after = thinking.removeprefix(start).removesuffix(bare.removeprefix(start)).partition(_THOUGHT)
        return None if _ASKED in before or PROBE in after else (before, after)

    def closing_of_thought(self, prompt: str) -> str | None:
        """Returns what closes a thought in the template's own markup, if this prompt has opened one."""
        opening, closing = self.thought_of_calls or self._thought_of_answers
        return closing if opening and prompt.endswith(opening) else None

    @cached_property
    def _thought_of_answers(self) -> tuple[str, str]:
        if not self._has_own_markup(_ANSWER):
            return "", ""
        before, _, after = self._thinking.partition(_THOUGHT)
        return before.removeprefix(self._probe(_ANSWER).partition(PROBE)[0]), after.partition(PROBE)[0]

    @cached_property
    def _takes_one_text_beside_call(self) -> bool:
        """Tells whether the template refuses a call with both reasoning and text, as gpt-oss's does."""
        both = _calling(1, self._call_style) | dict.fromkeys(REASONING_KEYS, _THOUGHT) | {"content": PROBE}
        return _THOUGHT in self._thinking_before_call and not self._probe(both)

    @cached_property
    def prints_text_beside_call(self) -> bool:
        return _THOUGHT in self._probe(
            self._spell({"role": "assistant", "content": _THOUGHT, "tool_calls": [PROBE_CALL]})
        )

    @cached_property
    def shows_tools(self) -> bool:
        return self.attempt([_QUESTION], self._tools) != self.attempt([_QUESTION], None)

    @cached_property
    def _generation_prompt(self) -> str:
        return (self.attempt([_QUESTION], self._tools, prompt=True) or "").split(_ASKED)[-1]

    @cached_property
    def _thinking(self) -> str:
        return self._probe(_ANSWER | dict.fromkeys(REASONING_KEYS, _THOUGHT))

    @cached_property
    def _thinking_before_call(self) -> str:
        return self._probe(_calling(1, self._call_style) | dict.fromkeys(REASONING_KEYS, _THOUGHT))

    @cached_property
    def _call_style(self) -> tuple[bool, bool]:
        """Tells whether the template knows a call by a content of None, and whether it wants the arguments as text."""
        for style in product((False, True), (False, True)):
            text = self._probe(_calling(1, style))
            if PROBE in text and str(PROBE_CALL["function"]["arguments"]) not in text:
                return style
        return False, False

    @cached_property
    def _needs_call_ids(self) -> bool:
        answer = _calling(1, self._call_style)
        bare = [{key: value for key, value in call.items() if key != "id"} for call in answer["tool_calls"]]
        return not self._probe(answer | {"tool_calls": bare})

    @cached_property
    def _prints_replies_twice(self) -> bool:
        """Tells whether the template prints the replies inside a call as well as their own turns."""
        call = _calling(1, self._call_style) | {"tool_responses": [{"name": "probe", "response": _THOUGHT}]}
        return self._probe(call, _REPLY | {"content": _THOUGHT}).count(_THOUGHT) > 1

    @cached_property
    def _hides_call_ids(self) -> bool:
        return "call00001" not in (self._probe(_calling(1, self._call_style), _REPLY) or "call00001")

    @cached_property
    def _prints_ids_for_names(self) -> bool:
        turn = self._probe(_calling(1, self._call_style)).rpartition(_ASKED)[2]
        return "call00001" in turn and "probe" not in turn

    @cached_property
    def _answer_ending(self) -> Ending:
        """Finds the first special token after an answer that does not also end its reasoning, or else takes EOS."""
        _, found, after = self.render([_QUESTION, _ANSWER], self._tools).rpartition(PROBE)
        if not found:
            raise DataError(f"the chat template leaves out the assistant's turns. {OTHER_TEMPLATE}.")
        inner = self._special_in(self._thinking.partition(_THOUGHT)[2].partition(PROBE)[0])
        tokens = sorted(self._special_in(after), key=inner.__contains__)
        return self._ending(tokens if after.strip() else self._next_turn(_ANSWER, _QUESTION), after)

    @cached_property
    def _call_ending(self) -> Ending:
        """Finds the token that ends a call: an answer's, if that follows calls too, or else the last special one."""
        plain, (two, one) = self._answer_ending, (_calling(calls, self._call_style) for calls in (2, 1))
        _, found, after = (self._probe(two) or self._probe(one)).rpartition(PROBE)
        if not found or plain.replaces is not None or plain.text in after:
            return plain
        is_open = plain.text not in self._probe(_ANSWER).rpartition(PROBE)[2]
        tokens = self._next_turn(one, _REPLY) if is_open else self._special_in(after)[-1:]
        return self._ending(tokens, after) if tokens else plain

    def _next_turn(self, answer: Message, then: Message) -> list[int]:
        """Returns the tokens that open the next turn, which end an answer where a template closes none, as GLM's."""
        last, followed = (self._probe(*turns).rpartition(PROBE)[2] for turns in ([answer], [answer, then]))
        return self._special_in(followed.removeprefix(last).partition(_ASKED)[0])

    def _ending(self, tokens: Iterable[int], after: str) -> Ending:
        if (token := next(iter(tokens), None)) is None:
            eos = self._tokenizer.eos_token_id
            if eos is None:
                return Ending(None, "", "", "")
            return Ending(eos, self._tokenizer._backend.id_to_token(eos) or "", "", after[len(after.rstrip()) :])
        text = self._tokenizer._backend.id_to_token(token) or ""
        return Ending(token, text, after.partition(text)[2])

    def _special_in(self, text: str) -> list[int]:
        added, eos = self._tokenizer._backend.get_added_tokens_decoder(), self._tokenizer.eos_token_id
        tokens = self._tokenizer._ids(text)
        return [token for token in tokens if token == eos or (token in added and added[token].content.strip())]

    def _probe(self, *messages: Message) -> str:
        """Renders a question and these messages as they are spelled, or returns nothing if the template refuses."""
        try:
            return self._apply([_QUESTION, *messages], self._tools)
        except DataError:
            return ""


def think_block(reasoning: str) -> str:
    return "<think>\n" + reasoning.strip("\n") + "\n</think>\n\n"


def inside_tags(thought: str) -> str:
    return thought.strip().removeprefix("<think>").removesuffix("</think>")


def without_reasoning(message: Message, content: str) -> Message:
    return {key: value for key, value in message.items() if key not in REASONING_KEYS} | {"content": content}


def _without_replies(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_responses"}


def _with_ids(messages: list[Message], id_of: Callable[[tuple[int, int], dict[str, Any]], Any]) -> list[Message]:
    """Gives each call any id made from it and its place, and each reply its call's id and name.

    A reply answers the call with its id, or else the first with its name, or else the first that has no reply yet.
    """
    filled: list[Message] = []
    waiting: list[tuple[Any, Any, str]] = []  # each unanswered call's own id, its new id and its name
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            waiting = [(c.get("id"), id_of((index, n), c), c["function"]["name"]) for n, c in enumerate(calls)]
            named = [call | {"id": new} if new else call for call, (_, new, _) in zip(calls, waiting, strict=True)]
            message = message | {"tool_calls": named}
        elif message["role"] == "tool" and waiting:
            own, name = message.get("tool_call_id"), message.get("name")
            waiting.remove(
                call := min(waiting, key=lambda each: (not own or str(each[0]) != str(own), each[2] != name))
            )
            message = {"name": call[2]} | message | ({"tool_call_id": call[1]} if call[1] else {})
        filled.append(message)
    return filled


def _own_or_made_id(place: tuple[int, int], call: dict[str, Any]) -> str:
    return call.get("id") or hashlib.sha256(repr((*place, call)).encode()).hexdigest()[:9]


def _calling(calls: int, style: tuple[bool, bool]) -> Message:
    return _with_calls({"role": "assistant", "content": "", "tool_calls": [PROBE_CALL] * calls}, *style)


def _with_calls(message: Message, no_content: bool, as_text: bool) -> Message:
    def spelled(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": arguments}}

    content = None if no_content else message["content"]
    return message | {"content": content, "tool_calls": list(map(spelled, message["tool_calls"]))}


def files_after_training(
    tokenizer: Tokenizer,
    files: Mapping[str, bytes],
    config: Mapping[str, Any],
    options: Mapping[str, Any] | None = None,
) -> dict[str, bytes]:
    """Changes a model's companion files to carry the template and its options, and to stop where answers end."""
    changed, options = dict(files), {**tokenizer._options, **(options or {})}
    if options or tokenizer._template != tokenizer._own_template:
        defaults = as_defaults(options)
        changed = {name: content for name, content in files.items() if "chat_template" not in name}
        listed: Any = defaults + tokenizer._template
        changed[TEMPLATE_FILE] = listed.encode()
        if tokenizer._tool_template:
            named = {"default": listed, "tool_use": defaults + tokenizer._tool_template}
            changed[TOOL_TEMPLATE_FILE] = named["tool_use"].encode()
            listed = [{"name": name, "template": template} for name, template in named.items()]
        settings = parse_object(files.get(TOKENIZER_CONFIG, b"{}"), TOKENIZER_CONFIG)
        changed[TOKENIZER_CONFIG] = json_bytes(settings | {"chat_template": listed})
    settings, ends = generation_config(files, config), TemplateProbe(tokenizer, False, {}).end_tokens
    with suppress(DataError):  # a template may refuse all tools
        ends += TemplateProbe(tokenizer, True, {}).end_tokens
    if set(ends) - set(stop_tokens(settings)):
        stops = stop_tokens(settings) or stop_tokens(generation_config({}, config))
        settings["eos_token_id"] = list(dict.fromkeys([*stops, *ends]))
        settings.pop("_from_model_config", None)  # with it, transformers may prefer config.json's tokens
        changed[GENERATION_CONFIG] = json_bytes(settings)
    return changed
