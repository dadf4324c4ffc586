"""One answer as the model should generate it: whole, with its reasoning, up to the token on which it stops."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from os.path import commonprefix
from typing import Any, NamedTuple

from moezoo.data.dialect import OTHER_TEMPLATE, Dialect, think_block, without_reasoning
from moezoo.data.messages import Message, reasoning_key, split_thought
from moezoo.errors import DataError

Notes = dict[str, str]  # a record's fates in the report, each with a detail

_EMPTY_THOUGHT = re.compile(r"\A\s*(<think>\s*)?</think>\s*")


class Answer(NamedTuple):
    prompt: str  # the turns before it, with the generation prompt
    body: str = ""
    stop: str = ""
    trailer: str = ""  # what the template writes after the stop token, which is not learned
    reasoning: str | None = None

    def end_in(self, text: str, stops: Iterable[str]) -> int | None:
        """Where this answer ends in a text that holds it whole and in its own context."""
        if text.startswith(self.prompt):
            # Some templates give the last answer an empty think block, and nothing is lost without it.
            shorter = self.body if self.reasoning is not None else _EMPTY_THOUGHT.sub("", self.body)
            for written in (body + stop for body in (self.body, shorter) for stop in (self.stop, *stops)):
                if text.startswith(written, len(self.prompt)):
                    return len(self.prompt) + len(written)
        return None


def write_answer(
    dialect: Dialect, message: Message, number: int, tools: Any, prompt: str, closed: str | None, notes: Notes
) -> Answer:
    """Takes the template's wording, and puts back what it leaves out. `closed` is the chat up to this answer's end."""
    key, tags = reasoning_key(message), dialect.think_tags(prompt)
    thought, said = (think_block(message[key]), message["content"]) if key else split_thought(message["content"])
    reasoning = thought.strip().removeprefix("<think>").removesuffix("</think>") if thought else None
    if closed is not None and closed.startswith(prompt):
        text, follows_prompt = closed[len(prompt) :], True
    else:
        text, follows_prompt = dialect.alone(dialect.spell(message), tools)

    is_keyed = bool(key) and dialect.has_reasoning_key
    if reasoning is not None and follows_prompt and shows(text, reasoning):
        opens, closes = ((tags + text).count(tag) - said.count(tag) for tag in ("<think>", "</think>"))
        has_thought = opens <= max(1, thought.count("<think>")) and (is_keyed or closes == thought.count("</think>"))
    else:
        has_thought = False
    if thought and not has_thought:
        text = dialect.alone(dialect.spell(without_reasoning(message, said)), tools)[0]
    if "tool_calls" in message:
        _check_calls(message, number, text)
        if not has_thought and not shows(text, said):
            text = _before_call(dialect, said, tools, text)
    if not shows(text, said):
        notes.setdefault("beside" if "tool_calls" in message else "hidden", f"message {number}.")

    is_open = bool(tags) and "</think>" not in tags
    if thought and not has_thought:
        if is_open or not (tags or is_keyed):
            text = _after(tags, thought) + _EMPTY_THOUGHT.sub("", text)
        else:
            notes.setdefault("reasoning", f'"{key}" of message {number}.' if key else f"<think> in message {number}.")
    elif is_open and not thought and "</think>" not in text:
        text = _after(tags, think_block("")) + text
    return Answer(prompt, *_cut_at_stop(dialect, message, text), reasoning)


def shows(text: str, part: str) -> bool:
    """Whether a rendering holds a part of a message, which a template may respace or quote."""
    if part.strip() in text or "".join(part.split()) in "".join(text.split()):
        return True
    return json.dumps(part, ensure_ascii=False)[1:-1] in text


def _after(tags: str, thought: str) -> str:
    """What is left to write of a think block after a prompt that ends with these tags."""
    if not thought.lstrip().startswith("<think>"):
        return thought if tags else f"<think>\n{thought}"
    return thought.lstrip()[len(commonprefix([tags, thought.lstrip()])) :]  # noqa: RUF071


def _cut_at_stop(dialect: Dialect, message: Message, text: str) -> tuple[str, str, str]:
    _, stop, trailer = dialect.ending(message)
    if text.endswith(stop + trailer):
        return text.removesuffix(stop + trailer), stop, trailer
    return text.rpartition(stop) if stop in text else (text, stop, "")


def _before_call(dialect: Dialect, said: str, tools: Any, call: str) -> str:
    """Puts a text before a call, unless the template wraps a text in markup, which no call could follow."""
    lead, text, _ = dialect.alone({"role": "assistant", "content": said}, tools)[0].partition(said.strip())
    if not text or lead.strip():
        return call
    return lead + text + ("" if call.startswith(("<", "[")) else "\n\n") + call


def _check_calls(message: Message, number: int, text: str) -> None:
    names = Counter(call["function"]["name"] for call in message["tool_calls"])
    written = text.replace(message["content"].strip(), "", 1)  # the content may name the tool too
    if any(written.count(name) < count for name, count in names.items()):
        raise DataError(
            f"the chat template leaves out the tool call of message {number}, so it would not be learned. "
            f"{OTHER_TEMPLATE}, or write the call as the message's content."
        )
