"""Tells a record's shape from its keys, and checks it."""

from itertools import compress
from typing import Any, NamedTuple

from moezoo.errors import DataError
from moezoo.nn.batch import IGNORE

ROLES = ("system", "user", "assistant", "tool")
PAIRS = (("prompt", "completion"), ("question", "answer"), ("source", "target"), ("instruction", "output"))


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]
    tools: Any = None


class Document(NamedTuple):
    text: str


class Tokens(NamedTuple):
    input_ids: list[int]
    labels: list[int]


def parse(record: Any) -> Conversation | Document | Tokens:
    if not isinstance(record, dict):
        raise DataError(f"a record must be a JSON object, not {_shown(record)}.")
    if "input_ids" in record:
        return _tokens(record)
    if "messages" in record:
        return Conversation(_messages(record["messages"]), record.get("tools"))
    for asked, answered in PAIRS:
        if asked in record and answered in record:
            return _pair(record, asked, answered)
    if "text" in record:
        if not _string(record, "text"):
            raise DataError('"text" is empty, so there is nothing to learn from. Remove the record.')
        return Document(record["text"])
    shapes = ", ".join(["messages", *map("/".join, PAIRS), "text", "input_ids/labels"])
    raise DataError(f"the keys {_shown(list(record))} fit no known shape. Use one of: {shapes}.")


def unused_keys(record: dict[str, Any], parsed: Conversation | Document | Tokens) -> set[str]:
    """The keys that hold something and play no part in the record's shape."""
    if isinstance(parsed, Tokens):
        used = {"input_ids", "labels", "attention_mask"}
    elif isinstance(parsed, Document):
        used = {"text"}
    elif "messages" in record:
        used = {"messages", "tools"}
    else:
        pair = next(pair for pair in PAIRS if set(pair) <= record.keys())
        used = {*pair, "system", *(["input"] if "instruction" in pair else [])}
    return {key for key, value in record.items() if value and key not in used}


def _pair(record: dict[str, Any], asked: str, answered: str) -> Conversation:
    user = {"role": "user", "content": _string(record, asked)}
    if asked == "instruction" and record.get("input") is not None and (given := _string(record, "input")):
        user |= {"content": f"{record[asked]}\n\n{given}", "instruction": record[asked], "input": given}
    system = [{"role": "system", "content": _string(record, "system")}] if record.get("system") else []
    return Conversation([*system, user, {"role": "assistant", "content": _string(record, answered)}])


def _messages(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise DataError('"messages" must be a list of objects, each with a "role" and a "content".')
    for number, message in enumerate(messages, 1):
        if message.get("role") not in ROLES:
            raise DataError(f"message {number} has role {_shown(message.get('role'))}. Use one of: {', '.join(ROLES)}.")
        _string(message, "content", f" of message {number}")
    if all(message["role"] != "assistant" for message in messages):
        raise DataError('"messages" has no assistant turn, so there is nothing to learn from. Add one.')
    return messages


def _tokens(record: dict[str, Any]) -> Tokens:
    tokens = Tokens(record["input_ids"], record.get("labels", record["input_ids"]))
    for key, ids in tokens._asdict().items():
        if not isinstance(ids, list) or not ids or any(type(token) is not int for token in ids):
            raise DataError(f'"{key}" must be a list of whole numbers, with at least one.')
    if len(tokens.labels) != len(tokens.input_ids):
        raise DataError(
            f'"labels" has {len(tokens.labels)} entries and "input_ids" has {len(tokens.input_ids)}. '
            f"Give one label for each token, and {IGNORE} where there is none."
        )
    mask = record.get("attention_mask")
    if mask is None:
        return tokens
    if not isinstance(mask, list) or len(mask) != len(tokens.input_ids) or any(kept not in (0, 1) for kept in mask):
        raise DataError('"attention_mask" must have a 0 or a 1 for each token.')
    return Tokens(*(list(compress(ids, mask)) for ids in tokens))


def _string(record: dict[str, Any], key: str, of: str = "") -> str:
    value = record.get(key)
    if not isinstance(value, str):
        raise DataError(f'"{key}"{of} must be a string, not {_shown(value)}.')
    try:
        value.encode()
    except UnicodeEncodeError:
        raise DataError(f'"{key}"{of} holds half of a \\u surrogate pair. Repair or remove that character.') from None
    return value


def _shown(value: Any) -> str:
    text = "null" if value is None else repr(value)  # repr escapes control codes
    return text if len(text) <= 80 else f"{text[:77]}..."
