"""Reads records as prompts to generate from. A last answer is held back, and other keys are kept for rewards."""

import json
from array import array
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from moezoo.data.encoder import Encoder, Fitted
from moezoo.data.examples import Examples
from moezoo.data.messages import (
    Message,
    are_messages,
    check_unicode,
    fold,
    is_learned,
    read_messages,
    read_tools,
    refuse_media,
    shown,
    split_thought,
    structured,
    text_of,
)
from moezoo.data.preferences import PairEncoder
from moezoo.data.records import Conversation, Document, Shape, Shapes, Tokens, is_marked_bad, read_pair
from moezoo.data.replies import Parser
from moezoo.errors import DataError, some
from moezoo.recipe import DataSettings, Recipe
from moezoo.spec import IGNORE

_KNOWN = (  # the first that fits is taken
    Shape("tokens", ("input_ids",)),
    *(Shape("chat", (key,)) for key in ("messages", "conversations", "conversation")),
    *(Shape("pair", (key,)) for key in ("prompt", "question", "instruction", "query", "problem", "input")),
    Shape("pair", ("source", "target")),
    Shape("text", ("text",)),
    Shape("pair", ("source",)),  # beside any of those, it says where the record comes from
)
_ANSWERS: tuple[str, ...] = ("answer", "completion", "target", "output", "response", "solution", "ground_truth")
_ANSWERS += ("reward_model.ground_truth",)  # as verl has it
_STAND_IN = {"role": "assistant", "content": ""}


class Task(NamedTuple):
    """Holds what an episode with tools needs of its record."""

    turns: list[Message]
    tools: list[dict[str, Any]]
    options: dict[str, Any] | None  # for the template
    record: dict[str, Any]  # as an environment's `reset` gets it
    environment: str  # which of several it runs in


class Prompt(NamedTuple):
    ids: list[int]  # with the template's generation prompt
    prompt: str | list[Message]  # a string if the record's is one, and otherwise its turns
    answer: str | None
    columns: dict[str, Any]  # the record's other keys
    line: int
    task: Task | None = None

    @property
    def tools(self) -> Any:
        if self.task:
            return self.task.tools
        with suppress(DataError):  # beside a pair, it may be just another column
            return read_tools(next((value for key, value in self.columns.items() if fold(key) == "tools"), None))
        return None

    def __str__(self) -> str:
        text = self.prompt if isinstance(self.prompt, str) else self.prompt[-1]["content"]
        return f"the record on line {self.line} ({shown(text)})"


class Prompts(Examples):
    """Stores the rest of each example's `Prompt` after it, as a count of int32s and that many holding JSON."""

    @classmethod
    def in_order(cls, store: NDArray[np.int32], lengths_N: NDArray[np.int64], labelled_N: NDArray[np.int64]) -> Self:
        starts, stop = [], 0
        for length in lengths_N.tolist():
            starts.append(stop + 1)
            stop += 2 * length + 2 + int(store[stop + 2 * length + 1])
        return cls(store, np.array(starts, np.int64), lengths_N, labelled_N)


def prompts_in(examples: Examples) -> list[Prompt]:
    return list(each_prompt(examples))


def each_prompt(*examples: Examples) -> Iterator[Prompt]:
    """Unpacks examples that a `PromptEncoder` made, one at a time, so that the others stay in the mapped file."""
    for part in examples:
        for (ids, _), place in zip(part, part.starts_N + 2 * part.lengths_N, strict=True):
            rest = part.store[place + 1 : place + 1 + part.store[place]]
            prompt, answer, columns, line, *task = json.loads(rest.tobytes())
            yield Prompt(ids.tolist(), prompt, answer, columns, line, Task(*task) if task else None)


class Asked(NamedTuple):
    context: Conversation | Document | Tokens
    prompt: str | list[Message] | None  # None for tokens
    answer: str | list[int] | None
    columns: dict[str, Any]
    task: Task | None = None


class PromptShapes(Shapes):
    def __init__(self, settings: DataSettings) -> None:
        super().__init__(settings)
        columns = {"chat": settings.messages_column, "text": settings.text_column, "pair": settings.prompt_column}
        named = [Shape(kind, (fold(name),)) for kind, name in columns.items() if name]
        self._shapes, self._is_answer_named = named or list(_KNOWN), bool(settings.completion_column)
        self._answers = [fold(settings.completion_column)] if settings.completion_column else _ANSWERS
        if not named:
            self.advice = "Use prompt, question or messages, or name your own with --set data.prompt_column=NAME."

    def parse(self, value: Any) -> tuple[Shape, Any, list[str]]:
        if isinstance(value, Document):
            return Shape("text", ("text",)), Asked(value, value.text, None, {}), []
        shape, rest = self._shape_of(value)
        key, given = shape.keys[0], value.items() if isinstance(value, dict) else ()
        columns = {str(name): item for name, item in given if fold(name) != key}
        answered = next((name for name in self._answers if _column(rest, name) not in (None, "")), "")
        is_bad = answered != "label" and is_marked_bad(rest, Shape(shape.kind, (key, answered)))
        answer = _text(_column(rest, answered), answered) if answered and not is_bad else None
        refuse_media({name: item for name, item in rest.items() if name != key}, "the record")
        if shape.kind == "chat" or (shape.kind == "pair" and are_messages(structured(rest[key]))):
            turns = read_messages(rest[key], key)
            if turns and turns[-1]["role"] == "assistant":
                if (last := turns.pop()).get("tool_calls"):
                    columns.setdefault("tool_calls", last["tool_calls"])
                if not (self._is_answer_named or is_bad):
                    answer = _reference(last) or answer
            return shape, Asked(self._chat(turns, rest, key), turns, answer, columns), []
        if shape.kind == "pair":
            turns = read_pair(rest | {"": ""}, key, "")[:-1]
            return shape, Asked(self._chat(turns, rest, key), turns[-1]["content"], answer, columns), []
        has_labels, record = rest.get("labels") is not None, self._record(shape, rest)
        if isinstance(record, Document):
            return shape, Asked(record, record.text, answer, columns), []
        assert isinstance(record, Tokens)
        context, held_back = _without_last_answer(record) if has_labels else (record, [])
        return shape, Asked(context, None, held_back or answer, columns), []

    def _chat(self, turns: list[Message], rest: dict[str, Any], key: str) -> Conversation:
        if not turns or turns[-1]["role"] not in ("user", "tool"):
            raise DataError(f'"{key}" must end with a turn of the user or of a tool, or with one answer after that.')
        whole = self._record(Shape("chat", (key,)), rest | {key: [*turns, _STAND_IN]})
        assert isinstance(whole, Conversation)
        return whole._replace(messages=whole.messages[:-1])


def _column(record: dict[str, Any], name: str) -> Any:
    """Looks up a folded name, in which a dot may lead into an object."""
    outer, dot, inner = name.partition(".")
    if name in record or not dot or not isinstance(value := structured(record.get(outer)), dict):
        return record.get(name)
    return _column({fold(str(key)): item for key, item in value.items()}, inner)


def _text(answer: Any, key: str) -> str | None:
    """Returns an answer's text. One that is neither text nor turns is left to a reward of the user's own."""
    if are_messages(answer):
        return _reference(read_messages(answer, key)[-1])
    return None if isinstance(answer, list | dict) or answer != answer else text_of(answer, f'"{key}"')


def _reference(turn: Message) -> str | None:
    """Returns what an answer says after its reasoning, unless it is switched off or says nothing, as a call may."""
    return (split_thought(turn["content"])[1] or None) if is_learned(turn) else None


def _without_last_answer(tokens: Tokens) -> tuple[Tokens, list[int]]:
    """Splits tokens at the start of their last run of labels, if anything comes before that."""
    is_learned = np.array([False, *(label != IGNORE for label in tokens.labels), False])
    *_, start, stop = 0, 0, *np.flatnonzero(np.diff(is_learned)).tolist()
    if not start:
        return tokens, []
    return Tokens(tokens.input_ids[:start], tokens.labels[:start]), tokens.input_ids[start:stop]


class PromptEncoder(Encoder):
    EXAMPLES = Prompts

    @cached_property
    def shapes(self) -> Shapes:
        return PromptShapes(self.settings)

    @cached_property
    def _parser(self) -> Parser:
        return Parser(self.tokenizer, self.files)

    def _is_chat(self, record: Any) -> bool:
        return isinstance(record.context, Conversation)

    def _examples(self, record: Any, fates: dict[str, str], unused: list[str]) -> list[list[Fitted]]:
        if isinstance(context := record.context, Conversation):
            ids = self.chat.prompt(*context, fates)
        elif isinstance(context, Document):
            ids = self.tokenizer.encode(check_unicode(context.text))
        else:
            ids = context.input_ids
        self._check_range(ids)
        if not ids:
            raise DataError("the prompt is empty, so there is nothing to go on from.")
        if len(ids) <= self.limit:
            return [[(array("i", ids), array("i", [IGNORE]) * len(ids), 0)]]
        if self.settings.on_long != "drop":
            raise DataError(
                f"the prompt has {len(ids):,} tokens, over the limit of {self.limit:,}, and a prompt is never cut. "
                "Raise data.max_length, or leave such records out with --set data.on_long=drop."
            )
        fates["dropped"] = ""
        return []

    def _attached(self, record: Any, line: int) -> "array[int]":
        context, prompt, answer, columns, task = record
        if prompt is None:
            prompt = self.tokenizer.decode(context.input_ids)
        if isinstance(answer, list):
            answer = self._parser.parse(context.input_ids, answer).content or None
        text = json.dumps([prompt, answer, columns, line, *(task or ())], default=str)
        ints = array("i", (text + " " * (-len(text) % 4)).encode())
        return array("i", [len(ints)]) + ints


class TaskShapes(PromptShapes):
    """Gives each record the recipe's tools. With an environment, whose `reset` can ask, it needs no prompt."""

    def __init__(self, settings: DataSettings, schemas: Mapping[str, list[dict[str, Any]]], may_be_bare: bool) -> None:
        super().__init__(settings)
        self._schemas, self._may_be_bare = schemas, may_be_bare

    def parse(self, value: Any) -> tuple[Shape, Any, list[str]]:
        is_bare = self._may_be_bare and isinstance(value, dict) and not self.fit(tuple(value))
        shape, asked, _ = super().parse(value | {"messages": [{"role": "user", "content": ""}]} if is_bare else value)
        if not isinstance(chat := asked.context, Conversation):
            raise DataError('with tools, a record is a "prompt", a "question" or a chat, and not text or tokens.')
        record = {"prompt": chat.messages} | (value if isinstance(value, dict) else {})
        name: Any = "" if "" in self._schemas or not self._schemas else record.pop("environment", None)
        if self._schemas and not (isinstance(name, str) and name in self._schemas):
            raise DataError(f'"environment" is {shown(name)}, and grpo.environment has {some(self._schemas)}.')
        task = Task(chat.messages, self._schemas.get(name, []), chat.options, record, name)
        return shape, asked._replace(context=chat._replace(tools=task.tools), task=task), ["tools"] * bool(chat.tools)


@dataclass(eq=False)
class TaskEncoder(PromptEncoder):
    # The tools of each environment by its name, or under "" those of all records. Only `train` knows them.
    schemas: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    has_environment: bool = True

    @cached_property
    def shapes(self) -> Shapes:
        return TaskShapes(self.settings, self.schemas, self.has_environment)

    @property
    def identity(self) -> object:
        return type(self), self.schemas, self.has_environment


# The encoder for each objective's table. A recipe with none of them uses `Encoder`.
ENCODERS: dict[str, type[Encoder]] = {"dpo": PairEncoder, "grpo": PromptEncoder}


def encoder_for(recipe: Recipe) -> type[Encoder]:
    if recipe.grpo and recipe.grpo.has_tools:
        return TaskEncoder
    if recipe.distill and recipe.distill.on_policy == 1:  # the student writes every answer
        return PromptEncoder
    return next((encoder for table, encoder in ENCODERS.items() if getattr(recipe, table)), Encoder)
