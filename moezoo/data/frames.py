"""Labels a plain chat from one rendering, where the general way takes two for each answer.

Most chats render as their contents within a frame that depends on the roles alone. The rule is applied once, to a probe
with those roles, and gives the spans of every chat that renders in the same frame.
"""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, Self

from moezoo.data.dialect import PROBE
from moezoo.data.messages import Message

Span = tuple[int, int]  # of characters

_CONTENT = re.compile(rf"{PROBE}\d{{3}}")
_MOST_MESSAGES = 32


class Frame(NamedTuple):
    between: list[str]  # the texts around the contents
    answers: list[tuple[int, int, int]]  # each one's index, and how far its span reaches before and after its content

    @classmethod
    def of(cls, roles: Sequence[str], text: str, spans: list[Span]) -> Self:
        """Makes a frame from a probe's rendering and the spans of its answers."""
        contents = list(_CONTENT.finditer(text))
        answers = zip((index for index, role in enumerate(roles) if role == "assistant"), spans, strict=True)
        reaches = [(i, contents[i].start() - start, end - contents[i].end()) for i, (start, end) in answers]
        return cls(_CONTENT.split(text), reaches)

    def spans(self, messages: list[Message], text: str) -> list[Span] | None:
        """Returns the spans of a chat's answers, or None if it has reasoning or does not render in this frame."""
        parts = [""] * (2 * len(messages) + 1)
        parts[::2], parts[1::2] = self.between, [message["content"] for message in messages]
        if "".join(parts) != text or any("think>" in parts[2 * index + 1] for index, _, _ in self.answers):
            return None
        ends = list(accumulate(map(len, parts)))
        return [(ends[2 * i] - before, ends[2 * i + 1] + after) for i, before, after in self.answers]


def is_plain(messages: list[Message]) -> bool:
    """Tells whether a chat is short, and each message has only a role and a content."""
    return len(messages) <= _MOST_MESSAGES and sum(map(len, messages)) == 2 * len(messages)


def probe(roles: Sequence[str]) -> list[Message]:
    return [{"role": role, "content": f"{PROBE}{index:03}"} for index, role in enumerate(roles)]


def shows_in_order(chat: list[Message], text: str) -> bool:
    return _CONTENT.findall(text) == [message["content"] for message in chat]
