"""Asks a model for calls of tools: the turns of a chat that have some, a file of tools, and the comparison."""

import json
from array import array
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from moezoo.data.encoder import Encoder, Fitted
from moezoo.data.messages import check_unicode, is_learned, read_tools, shown
from moezoo.data.prompts import Asked, PromptEncoder
from moezoo.data.records import Conversation, Shapes
from moezoo.data.replies import Call, call
from moezoo.data.template_probe import OTHER_TEMPLATE, PROBE_CALL, PROBE_TOOLS
from moezoo.errors import DataError, UsageError
from moezoo.spec import IGNORE

_QUESTION = {"role": "user", "content": "Hello"}


class CallEncoder(PromptEncoder):
    """Makes a prompt of the true history before each answer with calls. Those are its column "tool_calls"."""

    @cached_property
    def shapes(self) -> Shapes:
        return Shapes(self.settings)

    def _is_chat(self, record: Any) -> bool:
        return isinstance(record, Conversation)

    def _with_attachments(
        self, record: Any, line: int, fates: dict[str, str], unused: list[str]
    ) -> list[tuple[list[Fitted], "array[int]"]]:
        asked = self._turns_with_calls(record) if isinstance(record, Conversation) else []
        if not asked:
            fates["no_calls"] = ""
        examples = []
        for each in asked:
            examples += super()._with_attachments(each, line, fates, unused)
        if "tools" in fates:
            raise _hides_tools(self)
        return examples

    def _turns_with_calls(self, chat: Conversation) -> list[Asked]:
        asked = []
        for number, turn in enumerate(chat.messages):
            if "tool_calls" in turn and not self._carries_calls:
                raise UsageError(
                    f"The chat template of {self.model} does not print calls of tools in a form that can be read "
                    f"back, so they cannot be scored. {OTHER_TEMPLATE}."
                )
            if is_learned(turn) and (
                calls := turn.get("tool_calls") or self._parser.reference(turn["content"], chat.tools).tool_calls
            ):
                history = chat.messages[:number]
                columns = {"tools": chat.tools, "tool_calls": list(map(_plain, calls))}
                asked.append(Asked(chat._replace(messages=history), history, None, columns))
        return asked

    @cached_property
    def _carries_calls(self) -> bool:
        """Tells whether a call comes back from the tokens that training would teach for it."""
        with suppress(DataError):
            answer = {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}
            ids, labels = self.chat.encode([_QUESTION, answer], PROBE_TOOLS).examples[0]
            learned = [place for place, label in enumerate(labels) if label != IGNORE]
            reply = self._parser.parse(ids[: learned[0]], ids[learned[0] : learned[-1]], PROBE_TOOLS)
            return are_same_calls(reply.tool_calls, [PROBE_CALL])
        return False


def _plain(given: Call) -> Call:
    """Leaves out a call's id, and refuses one that no model could match."""
    name, arguments = given["function"]["name"], given["function"]["arguments"]
    try:
        return call(name, arguments)
    except ValueError:
        raise DataError(f"a call needs a name and an object of arguments, not {name!r}: {shown(arguments)}.") from None


def are_same_calls(written: Sequence[Call], expected: Sequence[Call]) -> bool:
    """Compares names and arguments. Neither the order of a turn's calls nor that of their keys counts."""
    ours, theirs = (
        Counter((each["function"]["name"], _as_value(each["function"]["arguments"])) for each in calls)
        for calls in (written, expected)
    )
    return ours == theirs


def _as_value(value: Any) -> Any:
    """Returns JSON in a form that can be hashed, in which 1.0 is 1, and true is not."""
    if isinstance(value, dict):
        return frozenset((key, _as_value(item)) for key, item in value.items())
    if isinstance(value, list):
        return "list", tuple(map(_as_value, value))
    return ("bool", value) if isinstance(value, bool) else value


def check_shows_tools(encoder: Encoder, tools: list[dict[str, Any]]) -> None:
    encoder.chat.prompt([_QUESTION], tools, None, notes := dict[str, str]())
    if "tools" in notes:
        raise _hides_tools(encoder)


def _hides_tools(encoder: Encoder) -> UsageError:
    return UsageError(f"The chat template of {encoder.model} does not show tools to the model. {OTHER_TEMPLATE}.")


def read_tools_file(path: Path) -> list[dict[str, Any]]:
    """Reads a JSON list of tools, one tool, or an object with "tools" such as a record or a request."""
    example = '[{"name": "search", "description": "...", "parameters": {...}}]'
    try:
        given = json.loads(path.read_bytes())
        check_unicode(json.dumps(given, ensure_ascii=False))
        tools = read_tools(given.get("tools", given) if isinstance(given, dict) else given)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError, DataError) as error:
        raise DataError(f"{path}: {str(error).rstrip('.')}. Give plain JSON in UTF-8, as in {example}.") from None
    if not tools:
        raise DataError(f"{path} has no tools. List them as in {example}.")
    for number, tool in enumerate(tools, 1):
        if not (isinstance(function := tool.get("function"), dict) and isinstance(function.get("name"), str)):
            raise DataError(f'{path}: tool {number} has no "name": {shown(tool)}. List them as in {example}.')
    return tools
