"""Converts chats as OpenAI, ShareGPT and `transformers` spell them to the form that templates expect."""

import json
import re
from typing import Any

from moezoo.data.values import fold, refuse_media, shown, structured, text_of
from moezoo.errors import DataError

Message = dict[str, Any]

ROLES = {
    "system": ("developer",),
    "user": ("human",),
    "assistant": ("gpt", "model", "bot", "function_call", "tool_call"),
    "tool": ("function", "observation", "ipython", "tool_response"),
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
FLAGS = ("weight", "loss", "train")
KNOWN_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "function_call", *REASONING_KEYS, *FLAGS}

_ROLE_OF = {alias: role for role, aliases in ROLES.items() for alias in (role, *aliases)}
_CALL_ROLES = ("function_call", "tool_call")  # their content is the call
_KEYS = {"from": "role", "value": "content"} | {key: key for key in KNOWN_KEYS}


def are_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and any(fold(str(key)) in ("role", "from") for key in first)


def is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and (len(message) == 2 or all(message.get(flag, 1) for flag in FLAGS))


def reasoning_key(message: Message) -> str | None:
    return next((key for key in REASONING_KEYS if message.get(key)), None)


def split_thought(content: str) -> tuple[str, str]:
    """Splits a content into its think block, with the tags and the space after them, and the rest.

    The block may lack its opening tag, as where a prompt wrote that, or its closing tag, as where it was cut short.
    """
    before, closing, after = content.rpartition("</think>")
    if not content.lstrip().startswith("<think>") and (not closing or "<think>" in before):
        return "", content
    rest = after.lstrip() if closing else ""
    return content[: len(content) - len(rest)], rest


def read_messages(value: Any, key: str) -> list[Message]:
    listed = structured(value)
    if not isinstance(listed, list) or not all(isinstance(message, dict) for message in listed):
        raise DataError(f'"{key}" must be a list of objects, each with a "role" and a "content".')
    messages: list[Message] = []
    for number, given in enumerate(listed, 1):
        if (
            len(given) == 2
            and given.get("role") in ("system", "user", "assistant")
            and type(given.get("content")) is str
        ):
            messages.append(given)
            continue
        message, is_call = _message(given, number)
        if is_call and messages and _continues(messages[-1], message):
            earlier = messages.pop()
            message = earlier | {"tool_calls": earlier.get("tool_calls", []) + message["tool_calls"]}
        messages.append(message)
    return messages


def _continues(earlier: Message, call: Message) -> bool:
    """Tells whether a turn that is only a call belongs to the answer before it."""
    is_bare = not call["content"] and not reasoning_key(call)
    return is_bare and earlier["role"] == "assistant" and is_learned(earlier) == is_learned(call)


def _message(given: dict[Any, Any], number: int) -> tuple[Message, bool]:
    """Returns a message in the standard form, and whether its role was that of a call."""
    refuse_media(given, f"message {number}")
    message = {_KEYS.get(fold(str(key)), key): value for key, value in given.items() if value is not None}
    message |= {key: given[key] for key in ("role", "content") if given.get(key) is not None}
    spelled, content = fold(str(message.get("role"))), message.get("content")
    if spelled not in _ROLE_OF:
        raise DataError(f"message {number} has role {shown(message.get('role'))}. Use one of: {', '.join(ROLES)}.")
    role = message["role"] = _ROLE_OF[spelled]
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if spelled in _CALL_ROLES and not calls:
        content, calls = _written_calls(content)
    if calls and (calls := _listed(calls)):
        message["tool_calls"] = [_call(call, number) for call in calls]
    if content is None and (calls or role == "system" or reasoning_key(message)):
        content = ""
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message["content"] = content if type(content) is str else text_of(content, f'"content" of message {number}')
    if role == "assistant":
        _check_answer(message, number)
    return message, spelled in _CALL_ROLES and "tool_calls" in message


def _check_answer(message: Message, number: int) -> None:
    for flag in FLAGS:
        if isinstance(value := message.get(flag, 1), str) and re.fullmatch(
            r"true|false|\d*\.?\d+", text := fold(value)
        ):
            message[flag] = text == "true" if text.isalpha() else float(text)
        elif not isinstance(value, int | float):
            raise DataError(f'"{flag}" of message {number} must be true, false or a number, not {shown(value)}.')
    for key in REASONING_KEYS:
        if message.get(key) is True:  # a switch, with no text to learn
            del message[key]
    if keys := [key for key in REASONING_KEYS if message.get(key)]:
        message |= {key: text_of(message[key], f'"{key}" of message {number}') for key in keys}
        thought, rest = split_thought(message["content"])
        is_inline = thought.lstrip().startswith("<think>")
        texts = [message[key] for key in keys] + [re.sub("</?think>", "", thought)] * is_inline
        if len({text.strip() for text in texts} - {""}) > 1:
            raise DataError(f'message {number} has other reasoning beside that in "{keys[0]}". Keep one of them.')
        message["content"] = rest if is_inline else message["content"]


def _written_calls(content: Any) -> tuple[str | None, Any]:
    """Splits a call's content into any think block or text, and the JSON of the calls, which may be in tags."""
    if not isinstance(content, str) or not isinstance(calls := structured(content), str):
        return None, calls if isinstance(content, str) else content
    thought, rest = split_thought(content)
    text, *tagged = rest.split("<tool_call>")
    if tagged:
        return thought + text.rstrip(), [structured(each.strip().removesuffix("</tool_call>")) for each in tagged]
    return thought, rest or content


def _call(call: Any, number: int) -> dict[str, Any]:
    """Returns a call in the standard form. Arguments in a string are parsed, or a template would quote them twice."""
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
