"""Reads preference records: a prompt with a chosen and a rejected answer, two whole chats, or two rows of tokens."""

import re
from array import array
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from moezoo.data.encoder import Encoder, Fitted
from moezoo.data.examples import Pairs
from moezoo.data.messages import Message, are_messages, fold, read_messages, shown, structured
from moezoo.data.records import ANSWERS, SIDES, Conversation, Excluded, Record, Shape, Shapes, read_pair, read_turns
from moezoo.errors import DataError
from moezoo.recipe import DataSettings

_PROMPTS = ("prompt", "conversations", "conversation", "messages", "question", "instruction", "query", "input")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # as Anthropic's HH writes a chat
_BETWEEN_SIDES: Fitted = array("i"), array("i"), 0


class Preference(NamedTuple):
    chosen: list[Record]  # one chat, or the tokens of each of its examples
    rejected: list[Record]


class PreferenceShapes(Shapes):
    def __init__(self, settings: DataSettings) -> None:
        super().__init__(settings)
        named = [fold(name) for name in (settings.prompt_column, settings.messages_column) if name]
        prompts = [*((key,) for key in named or _PROMPTS), ()]
        self._shapes = [
            Shape("pair", (*prompt, *keys)) for keys in SIDES for prompt in ([()] if "messages" in keys else prompts)
        ]
        self.advice = (
            'DPO needs "chosen" and "rejected": two answers beside a "prompt", two whole chats, or two objects with '
            '"input_ids" and "labels". Name another column for the prompt with --set data.prompt_column=NAME.'
        )

    def parse(self, value: Any) -> tuple[Shape, Any, list[str]]:
        if not isinstance(value, dict):
            raise DataError(f"a record must be a JSON object, not {shown(value)}. {self.advice}")
        return super().parse(value)

    def _record(self, shape: Shape, rest: dict[str, Any]) -> Any:
        keys = shape.keys[-2:]
        given = [rest.pop(key) for key in keys]
        if all(rows := list(map(_token_rows, given))):
            tokens = Shape("tokens", ("input_ids",))
            return Preference(*([Shapes._record(self, tokens, dict(row)) for row in side] for side in rows))
        if keys == ("messages", "rejected_response"):  # which stands for all that follows the user's last turn
            chosen = read_messages(given[0], keys[0])
            asked = max((number for number, turn in enumerate(chosen, 1) if turn["role"] == "user"), default=0)
            chats = [chosen, chosen[:asked] + _turns(given[1], keys[1])]
        else:
            chats = self._chats(shape, rest, given)
        sides = []
        for key, chat in zip(keys, _with_prompt_unlearned(chats, keys), strict=True):
            sides.append([self._conversation(chat, Shape("chat", (key,)), left := dict(rest))])
        for key in rest.keys() - left.keys():
            del rest[key]
        return Preference(*sides)

    def _chats(self, shape: Shape, rest: dict[str, Any], given: list[Any]) -> list[list[Message]]:
        """Returns the two whole chats. A prompt beside ones that are whole already only repeats their start."""
        sides, prompt = [_turns(value, key) for key, value in zip(shape.keys[-2:], given, strict=True)], []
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


def _token_rows(value: Any) -> list[dict[str, Any]]:
    rows = inner if isinstance(inner := structured(value), list) else [inner]
    return rows if all(isinstance(row, dict) and "input_ids" in row for row in rows) else []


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


def _with_prompt_unlearned(chats: list[list[Message]], keys: tuple[str, ...]) -> list[list[Message]]:
    """Switches off the answers in the common start of two chats."""
    chosen, rejected = chats
    common = len(list(takewhile(lambda both: both[0] == both[1], zip(chosen, rejected, strict=False))))
    if chosen == rejected:
        common -= 1
    for key, chat in zip(keys, chats, strict=True):
        are_answers = (turn["role"] == "assistant" and "tool_calls" not in turn for turn in chat[common:])
        if any(map(all, pairwise(are_answers))):
            raise DataError(f'"{key}" has several answers in a row. Give each pair of answers a record of its own.')
    if any([turn["role"] for turn in chat[common : common + 1]] != ["assistant"] for chat in chats):
        raise DataError(
            f'"{keys[0]}" and "{keys[1]}" part at message {common + 1}, where each must have an assistant turn. '
            "Give both the same prompt, and an answer of its own."
        )
    prompt = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in chosen[:common]]
    return [prompt + chat[common:] for chat in chats]


class PairEncoder(Encoder):
    EXAMPLES = Pairs

    @cached_property
    def shapes(self) -> Shapes:
        return PreferenceShapes(self.settings)

    def _is_chat(self, record: Any) -> bool:
        return isinstance(record, Preference) and isinstance(record.chosen[0], Conversation)

    def _examples(self, record: Any, fates: dict[str, str], unused: list[str]) -> list[list[Fitted]]:
        """Returns the pair as one example. Each side has the documents that supervised tuning would make of it."""
        if isinstance(record, Excluded):
            return super()._examples(record, fates, unused)
        labelled = iter(self._label_all([*record.chosen, *record.rejected], fates, unused))
        whole = [[piece for _ in side for piece in next(labelled)] for side in record]
        chosen, rejected = (self._fit(side[0], pieces, fates) for side, pieces in zip(record, whole, strict=True))
        if "dropped" in fates:
            fates["dropped"] = ""
        elif chosen and rejected and chosen != rejected:
            return [chosen + [_BETWEEN_SIDES] * (len(chosen + rejected) > 2) + rejected]
        elif chosen and rejected:
            fates["equal" if whole[0] == whole[1] else "equal_when_cut"] = ""
        fates.pop("cut", None)
        return []

    def _stored(self, documents: list[Fitted]) -> "array[int]":
        stored = super()._stored(documents)
        if len(documents) > 2:
            stored[0] = -len(documents)
            stored.extend(len(ids) for ids, _, _ in documents)
        return stored
