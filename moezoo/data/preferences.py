"""Reads preference records: a prompt with a chosen and a rejected answer, two whole chats, or two rows of tokens."""

import re
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from moezoo.data.encoder import Encoder, Fitted
from moezoo.data.messages import Message, are_messages, read_messages
from moezoo.data.pairs import Pairs
from moezoo.data.records import ANSWERS, Conversation, Record, Rejected, Shape, Shapes, read_pair, read_turns
from moezoo.data.values import fold, shown, structured
from moezoo.errors import DataError
from moezoo.recipe import DataSettings

_PROMPTS = ("prompt", "conversations", "conversation", "messages", "question", "instruction", "query", "input")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # as Anthropic's HH writes a chat


class Preference(NamedTuple):
    chosen: Record
    rejected: Record


class PreferenceShapes(Shapes):
    def __init__(self, settings: DataSettings) -> None:
        super().__init__(settings)
        named = [fold(name) for name in (settings.prompt_column, settings.messages_column) if name]
        self._shapes = [*(Shape("pair", (key, *ANSWERS)) for key in named or _PROMPTS), Shape("pair", ANSWERS)]
        self.advice = (
            'DPO needs "chosen" and "rejected": two answers beside a "prompt", two whole chats, or two objects with '
            '"input_ids" and "labels". Name another column for the prompt with --set data.prompt_column=NAME.'
        )

    def parse(self, value: Any) -> tuple[Shape, Any, list[str]]:
        if not isinstance(value, dict):
            raise DataError(f"a record must be a JSON object, not {shown(value)}. {self.advice}")
        return super().parse(value)

    def _record(self, shape: Shape, rest: dict[str, Any]) -> Any:
        given = [rest.pop(key) for key in ANSWERS]
        if all(isinstance(tokens := structured(each), dict) and "input_ids" in tokens for each in given):
            rows = [dict(structured(each)) for each in given]
            return Preference(*(Shapes._record(self, Shape("tokens", ("input_ids",)), row) for row in rows))
        chats, sides = self._chats(shape, rest, given), []
        for key, chat in zip(ANSWERS, _with_prompt_unlearned(*chats), strict=True):
            sides.append(super()._record(Shape("chat", (key,)), left := rest | {key: chat}))
        for key in rest.keys() - left.keys():
            del rest[key]
        return Preference(*sides)

    def _chats(self, shape: Shape, rest: dict[str, Any], given: list[Any]) -> list[list[Message]]:
        """Returns the two whole chats. A prompt beside ones that are whole already only repeats their start."""
        sides, prompt = [_turns(value, key) for key, value in zip(ANSWERS, given, strict=True)], []
        if has_prompt := len(shape.keys) > len(ANSWERS):
            asked = shape.keys[0]
            if _is_transcript(rest[asked]) and all(isinstance(each, str) for each in given):
                # It may stop anywhere in the last answer, as where a pair was split at its common start.
                opening = rest.pop(asked)
                opening += "\n\nAssistant:" * (_SPEAKER.findall(opening)[-1] == "Human")
                return [_turns(each if _is_transcript(each) else opening + each, asked) for each in given]
            rest |= {asked: _parsed(rest[asked]), "chosen": ""}
            prompt = read_pair(rest, asked, "chosen")[:-1]
        if all(side[0]["role"] != "assistant" for side in sides):
            prompt = [turn for turn in prompt[:1] if turn["role"] == "system" != sides[0][0]["role"]]
            rest.pop("messages", None)  # UltraFeedback repeats the chosen chat there
        elif not has_prompt:
            raise DataError(f"the answers have no prompt. {self.advice}")
        return [prompt + side for side in sides]


def _parsed(value: Any) -> Any:
    """Returns the turns that a value holds, even as one object or as JSON in a table's cell, or else the value."""
    inner = structured(value)
    return next((turns for turns in (inner, [inner]) if are_messages(turns)), value)


def _is_transcript(value: Any) -> bool:
    return isinstance(value, str) and (speaker := _SPEAKER.match(value)) is not None and speaker[1] == "Human"


def _turns(value: Any, key: str) -> list[Message]:
    if _is_transcript(value):
        parts = _SPEAKER.split(value)[1:]
        return read_messages([{"role": r, "content": t} for r, t in zip(parts[::2], parts[1::2], strict=True)], key)
    return read_turns(_parsed(value), key, "assistant")


def _with_prompt_unlearned(chosen: list[Message], rejected: list[Message]) -> list[list[Message]]:
    """Switches off the answers in the common start of two chats."""
    common = len(list(takewhile(lambda both: both[0] == both[1], zip(chosen, rejected, strict=False))))
    if chosen == rejected:
        common -= 1
    if any([turn["role"] for turn in chat[common : common + 1]] != ["assistant"] for chat in (chosen, rejected)):
        raise DataError(
            f'"chosen" and "rejected" part at message {common + 1}, where each must have an assistant turn. '
            "Give both the same prompt, and an answer of its own."
        )
    prompt = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in chosen[:common]]
    return [prompt + chat[common:] for chat in (chosen, rejected)]


class PairEncoder(Encoder):
    EXAMPLES = Pairs

    @cached_property
    def shapes(self) -> Shapes:
        return PreferenceShapes(self.settings)

    def _is_chat(self, record: Any) -> bool:
        return isinstance(record, Preference) and isinstance(record.chosen, Conversation)

    def _examples(self, record: Any, fates: dict[str, str], unused: list[str]) -> list[list[Fitted]]:
        if isinstance(record, Rejected):
            return super()._examples(record, fates, unused)
        whole = [self._label(side, fates, unused) for side in record]
        for key, pieces in zip(ANSWERS, whole, strict=True):
            if len(pieces) > 1:
                raise DataError(
                    f'"{key}" has several answers after the prompt, and the chat template cannot show them in one '
                    "text. Keep only the first."
                )
        fitted = [each for side, pieces in zip(record, whole, strict=True) for each in self._fit(side, pieces, fates)]
        if len(fitted) == 2 and fitted[0] != fitted[1]:
            return [fitted]
        if len(fitted) == 2:
            fates["equal" if whole[0] == whole[1] else "equal_when_cut"] = ""
        fates.pop("cut", None)
        return []
