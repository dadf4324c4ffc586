"""Chats as OpenAI, ShareGPT and `transformers` spell them, brought to the form that templates expect."""

import json
from typing import Any

from moezoo.data.values import fold, shown, structured, text_of
from moezoo.errors import DataError

Message = dict[str, Any]

ROLES = {
    "system": ("developer",),
    "user": ("human",),
    "assistant": ("gpt", "model", "bot", "function_call"),
    "tool": ("function", "observation", "ipython"),
}
_ROLE_OF = {alias: role for role, aliases in ROLES.items() for alias in (role, *aliases)}
_KEYS = {"from": "role", "value": "content"} | {
    key: key for key in ("role", "content", "weight", "name", "tool_calls", "tool_call_id", "function_call")
}


def are_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "role" in value[0]


def read_messages(value: Any, key: str) -> list[Message]:
    messages = structured(value)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise DataError(f'"{key}" must be a list of objects, each with a "role" and a "content".')
    return [_message(message, number) for number, message in enumerate(messages, 1)]


def _message(given: dict[Any, Any], number: int) -> Message:
    if len(given) == 2 and given.get("role") in ("system", "user", "assistant") and type(given.get("content")) is str:
        return given
    message = {_KEYS.get(fold(str(key)), key): value for key, value in given.items() if value is not None}
    message |= {key: given[key] for key in ("role", "content") if given.get(key) is not None}
    spelled, content = fold(str(message.get("role"))), message.get("content")
    if spelled not in _ROLE_OF:
        raise DataError(f"message {number} has role {shown(message.get('role'))}. Use one of: {', '.join(ROLES)}.")
    role = message["role"] = _ROLE_OF[spelled]
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if spelled == "function_call" and not calls:  # ShareGPT's, whose content is the call
        calls, content = content, None
    if calls:
        message["tool_calls"] = [_call(call, number) for call in _listed(calls)]
    if content is None and (calls or role == "system"):
        content = ""
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message["content"] = content if type(content) is str else text_of(content, f'"content" of message {number}')
    return message


def _call(call: Any, number: int) -> dict[str, Any]:
    """OpenAI gives a call's arguments as a string of JSON, which a template would quote a second time."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise DataError(f'message {number} has a tool call with no "name": {shown(call)}.')
    arguments = structured(function.get("arguments"))
    outer = call if "function" in call else {}
    return {"type": "function", **outer, "function": function | {"arguments": {} if arguments is None else arguments}}


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    if not (tools := structured(value)):
        return None
    if not all(isinstance(tool, dict) for tool in _listed(tools)):
        raise DataError(f'"tools" must be a list of objects, not {shown(tools)}.')
    return _listed(tools)


def _listed(value: Any) -> list[Any]:
    value = structured(value)
    return value if isinstance(value, list) else [value]
