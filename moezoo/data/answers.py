"""Writes an answer as the model should generate it: whole, with its reasoning, up to the token on which it stops."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from os.path import commonprefix
from typing import Any, NamedTuple

from moezoo.data.dialect import OTHER_TEMPLATE, PROBE, Dialect, inside_tags, think_block, without_reasoning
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
        """Returns where this answer ends in a text, if that holds it whole and in its own context."""
        if text.startswith(self.prompt):
            # Some templates give the last answer an empty think block, and nothing is lost without it.
            shorter = self.body if self.reasoning is not None else _EMPTY_THOUGHT.sub("", self.body)
            for written in (body + stop for body in (self.body, shorter) for stop in (self.stop, *stops)):
                if text.startswith(written, len(self.prompt)):
                    return len(self.prompt) + len(written)
        return None

    def why_missing_from(self, later: str) -> str:
        """Returns the report's reason for splitting a chat whose later context does not hold this answer."""
        if self.reasoning and not shows(later, self.reasoning):
            return "split_reasoning"
        return "split_answer" if later.startswith(self.prompt) else "split_context"


def write_answer(
    dialect: Dialect, message: Message, number: int, tools: Any, prompt: str, closed: str | None, notes: Notes
) -> Answer:
    """Writes an answer as the template does, and puts back what that leaves out. `closed` is the chat through it."""
    key, tags = reasoning_key(message), dialect.think_tags(prompt)
    thought, said = (think_block(message[key]), message["content"]) if key else split_thought(message["content"])
    if "think>" in said:  # a template would take a mention of the tags for reasoning
        masked = message | {"content": message["content"].removesuffix(said) + PROBE}
        answer = write_answer(dialect, masked, number, tools, prompt, None, notes)
        return answer._replace(body=answer.body.replace(PROBE, said))

    if closed is not None and closed.startswith(prompt):
        text, follows_prompt = closed[len(prompt) :], True
    else:
        text, follows_prompt = dialect.alone(message, tools, tags)
    is_keyed = bool(key) and dialect.reads_reasoning_key(message)
    is_printed = follows_prompt and "</think>" not in tags and _has_thought(tags + text, thought, is_keyed)
    is_lost = bool(thought) and not is_printed
    if is_lost:
        text = dialect.alone(without_reasoning(message, said), tools)[0]

    is_dropped = bool(said.strip()) and "tool_calls" in message and not dialect.prints_text_beside_call
    _check_calls(message, number, text, ("" if is_lost else thought) + ("" if is_dropped else said))
    if is_dropped and (is_lost or not thought) and (lead := _before_call(dialect, said, tools, text)):
        text = lead + text
    elif is_dropped or not shows(text, said):
        notes.setdefault("beside" if is_dropped else "hidden", f"message {number}.")

    is_open = bool(tags) and "</think>" not in tags
    markup = dialect.thought_of_calls if key and not is_keyed else None
    closing = dialect.closing_of_thought(prompt)
    if closing is not None and not (closed or "").startswith(prompt):
        bare = dialect.alone(without_reasoning(message, said), tools)[0]
        text = (inside_tags(thought).strip("\n") + closing if thought else closing.lstrip()) + bare
    elif markup and follows_prompt:
        text = inside_tags(thought).strip("\n").join(markup) + text
    elif is_lost and (is_open or not (tags or is_keyed or markup)):
        text = _after(tags, thought) + _EMPTY_THOUGHT.sub("", text)
    elif is_lost:
        notes.setdefault("reasoning", f'"{key}" of message {number}.' if key else f"<think> in message {number}.")
    elif is_open and not thought and "</think>" not in text:
        text = _after(tags, think_block("")) + text
    return Answer(prompt, *_cut_at_stop(dialect, message, text), inside_tags(thought) if thought else None)


def shows(text: str, part: str) -> bool:
    """Tells whether a rendering holds a part of a message, which a template may respace or quote."""
    if part.strip() in text or "".join(part.split()) in "".join(text.split()):
        return True
    return json.dumps(part, ensure_ascii=False)[1:-1] in text


def _has_thought(turn: str, thought: str, is_keyed: bool) -> bool:
    """Tells whether a turn holds a think block once. A template that reads it from a key may have other tags for it."""
    is_closed = is_keyed or turn.count("</think>") == thought.count("</think>")
    return is_closed and turn.count("<think>") <= max(1, thought.count("<think>")) and shows(turn, inside_tags(thought))


def _after(tags: str, thought: str) -> str:
    """Returns what is left to write of a think block after a prompt that ends with these tags."""
    if not thought.lstrip().startswith("<think>"):
        return thought if tags else f"<think>\n{thought}"
    return thought.lstrip()[len(commonprefix([tags, thought.lstrip()])) :]  # noqa: RUF071


def _cut_at_stop(dialect: Dialect, message: Message, text: str) -> tuple[str, str, str]:
    _, stop, trailer, replaced = dialect.ending(message)
    if replaced is not None:
        return text.removesuffix(replaced), stop, ""
    if text.endswith(stop + trailer):
        return text.removesuffix(stop + trailer), stop, trailer
    return text.rpartition(stop) if stop in text else (text, stop, "")


def _before_call(dialect: Dialect, said: str, tools: Any, call: str) -> str:
    """Returns a text as it goes before a call, or nothing if the template wraps a text in markup of its own."""
    lead, text, _ = dialect.alone({"role": "assistant", "content": said}, tools)[0].partition(said.strip())
    return "" if lead.strip() else lead + text + ("" if call.startswith(("<", "[")) else "\n\n")


def _check_calls(message: Message, number: int, text: str, prose: str) -> None:
    """Refuses an answer whose text lacks one of its calls. The `prose` beside the calls may name their tools too."""
    names = Counter(call["function"]["name"] for call in message.get("tool_calls", ()))
    if any(text.count(name) < count + prose.count(name) for name, count in names.items()):
        raise DataError(
            f"the chat template leaves out the tool call of message {number}, so it would not be learned. "
            f"{OTHER_TEMPLATE}, or write the call as the message's content."
        )
