"""Converts chats as OpenAI, Anthropic, ShareGPT and other trainers spell them to the form that templates expect."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date
from decimal import Decimal
from functools import lru_cache
from typing import Any

from moezoo.data.files import Number, check_depth, parse_json
from moezoo.errors import DataError

Message = dict[str, Any]

ROLES = {
    "system": ("developer",),
    "user": ("human",),
    "assistant": ("gpt", "model", "bot", "function_call", "tool_call"),
    "tool": ("function", "observation", "ipython", "tool_response"),
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
KNOWN_KEYS = {
    *("role", "content", "name", "weight", *REASONING_KEYS),
    *("tool_calls", "function_call", "tool_call_id", "tool_responses", "response"),
}

_ROLE_OF = {alias: role for role, aliases in ROLES.items() for alias in (role, *aliases)}
_CALL_ROLES = ("function_call", "tool_call")  # their content is the call
_KEYS = {"from": "role", "value": "content"} | {key: key for key in KNOWN_KEYS}
# The keys that say whether an answer is learned, each with the value that means it is.
_FLAGS = {"masked": 0} | dict.fromkeys(
    ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "train", "training", "trainable"), 1
)
_LIKE_A_FLAG = re.compile(r"(?<![a-z])(loss|train|learn|mask|weight|ignore|skip|exclude|supervise)")
_SCHEMA_KEYS = ("input_schema", "inputSchema")  # as Anthropic and MCP name a tool's parameters
_THOUGHT_PARTS, _CALL_PARTS = ("reasoning", "thinking"), ("tool_call", "tool_use", "function_call")
_MEDIA_KEY = re.compile(r"(input_)?(image|audio|video)s?(_(url|path|file)s?)?|pixel_values(_videos)?")
_ONLY_TEXT = "and only text can be learned. Remove it, if the text makes sense without it."


def are_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and any(fold(str(key)) in ("role", "from") for key in first)


def is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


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
        messages += _in_turns(message, number)
    return messages


def _in_turns(message: Message, number: int) -> Iterator[Message]:
    """Gives the tools' replies inside a message turns of their own. What it says comes after them."""
    if not (inside := _listed(message.pop("tool_responses", None) or [])):
        yield message
        return
    if not all(isinstance(reply, dict) and "response" in reply for reply in inside):
        raise DataError(f'each of the "tool_responses" of message {number} must be an object with a "response".')
    thought, said = split_thought(message["content"]) if "tool_calls" in message else ("", message["content"])
    if "tool_calls" in message:  # Gemma 4's template reads the replies from here
        yield message | {"content": thought, "tool_responses": inside}
        message = {key: message[key] for key in ("role", "name", "weight") if key in message}
    for reply in inside:
        text = reply["response"]
        text = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False, default=str)
        yield reply | {"role": "tool", "content": text}
    if said:
        yield message | {"content": said}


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
    calls = _listed(calls or [])
    parts = content if isinstance(content, list) and all(isinstance(part, dict) for part in content) else []
    if parts:
        content = _take_parts(parts, message, calls, number)
    if calls:
        message["tool_calls"] = [_call(call, number) for call in calls]
    if content is None and (calls or role == "system" or reasoning_key(message) or message.get("tool_responses")):
        content = ""
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message["content"] = content if type(content) is str else text_of(content, f'"content" of message {number}')
    is_off = role == "assistant" and _is_switched_off(message, parts, number)
    message = {key: value for key, value in message.items() if fold(str(key)) not in _FLAGS}
    if is_off:
        message["weight"] = 0
    if role == "assistant":
        _check_reasoning(message, number)
    return message, spelled in _CALL_ROLES and "tool_calls" in message


def _take_parts(parts: list[dict[str, Any]], message: Message, calls: list[Any], number: int) -> list[dict[str, Any]]:
    """Moves the parts that are reasoning, calls or replies to where a plain message has them. Returns the others."""
    others, thoughts, replies, place = [], [], [], f"a part of message {number}"
    for part in parts:
        kind, is_answer = part.get("type"), message["role"] == "assistant"
        value = next((part[key] for key in (str(kind), "value", "text", "content") if part.get(key) is not None), None)
        if is_answer and kind in _THOUGHT_PARTS:
            thoughts.append(text_of(value, place))
        elif is_answer and kind in _CALL_PARTS and value is not None:
            calls += _listed(value)
        elif is_answer and kind in _CALL_PARTS:
            function = {"name": part.get("name"), "arguments": part.get("arguments", part.get("input"))}
            calls.append({"function": part.get("function", function)} | ({"id": part["id"]} if "id" in part else {}))
        elif kind == "tool_result":
            reply = {"response": value if isinstance(value, dict) else text_of("" if value is None else value, place)}
            replies.append(reply | ({"tool_call_id": part["tool_use_id"]} if "tool_use_id" in part else {}))
        else:
            others.append(part)
    if thoughts:  # under a key that is free, so that other reasoning beside it is noticed
        message[next((key for key in REASONING_KEYS if not message.get(key)), "thinking")] = "\n\n".join(thoughts)
    if replies:
        message["tool_responses"] = replies
    return others


def _is_switched_off(message: Message, parts: list[dict[str, Any]], number: int) -> bool:
    """Tells whether an answer, or each of its parts, is marked as not to be learned."""
    in_parts = {_says_off(part, f"a part of message {number}") for part in parts}
    is_off = _says_off(message, f"message {number}")
    if len(in_parts) > 1 and not is_off:
        raise DataError(f"only some parts of message {number} are to be learned. An answer is learned whole, or not.")
    return is_off or any(in_parts)


def _says_off(given: dict[Any, Any], place: str) -> bool:
    is_off = given.get("label") is False
    for key, value in given.items():
        if value is None or not _LIKE_A_FLAG.search(name := fold(str(key))):
            continue
        if isinstance(value, str) and re.fullmatch(r"true|false|\d*\.?\d+", text := fold(value)):
            value = text == "true" if text.isalpha() else float(text)
        if name in _FLAGS and value not in (0, 1):
            raise DataError(
                f'"{key}" of {place} must be true, false or a number that is 0 or 1, not {shown(value)}. '
                "An answer is learned in full, or not at all."
            )
        if name in _FLAGS:
            is_off |= value != _FLAGS[name]
        elif value in (0, 1) or (isinstance(value, list) and not all(isinstance(each, str) for each in value)):
            raise DataError(
                f'"{key}" of {place} may say what is learned, and its meaning is not known. Remove it, and give '
                '"weight": 0 to each answer that is not to be learned.'
            )
    return is_off


def take_record_flag(record: dict[str, Any]) -> str:
    """Takes the flags of a whole record out of it, and names one that switches it off."""
    keys = [key for key in _FLAGS if record.get(key) not in (None, "")]
    # A column with one of these names may well mean something else, unless it is false or 0.
    keys = [key for key in keys if key not in ("weight", "loss", "train", "training") or is_off(record[key])]
    return min((key for key in keys if _says_off({key: record.pop(key)}, "the record")), default="")


def _check_reasoning(message: Message, number: int) -> None:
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
    listed = list(map(structured, _listed(tools)))
    if not all(isinstance(tool, dict) for tool in listed):
        raise DataError(f'"tools" must be a list of objects, not {shown(tools)}.')
    return list(map(_tool, listed))


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Wraps a bare function as templates expect it. Any other kind of tool is left as it is."""
    if "function" not in tool and "name" in tool and tool.get("type", "function") in ("function", "custom"):
        tool = {"function": {key: value for key, value in tool.items() if key != "type"}}
    if not isinstance(function := tool.get("function"), dict):
        return tool
    function = {"parameters" if key in _SCHEMA_KEYS else key: value for key, value in function.items()}
    if isinstance(function.get("parameters"), str):
        function["parameters"] = structured(function["parameters"])
    return ({} if "type" in tool else {"type": "function"}) | tool | {"function": function}


def _listed(value: Any) -> list[Any]:
    value = structured(value)
    return list(value) if isinstance(value, list) else [value]


# Single values, however a file spells them.


@lru_cache(1024)
def fold(name: str) -> str:
    """Normalizes the spaces and letter case of a key, a header or a role."""
    return "_".join(name.replace("\ufeff", "").casefold().split())


def text_of(value: Any, place: str) -> str:
    """Returns the text of a string, of a number as it was spelled, or of a list of parts."""
    if isinstance(value, str):
        return value
    if isinstance(value, Number):
        return value.text
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | Decimal | date) and value == value:  # NaN stands for a missing value
        return str(value)
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        return "".join(_part(part, place) for part in value)
    raise DataError(f"{place} must be a string, not {shown(value)}.")


def _part(part: dict[str, Any], place: str) -> str:
    if part.get("type", "text") not in ("text", "input_text", "output_text"):
        raise DataError(f"{place} has a part of type {shown(part['type'])}, {_ONLY_TEXT}")
    refuse_media(part, f"a part of {place}")
    return text_of(part.get("value") if part.get("text") is None else part["text"], f'"text" in {place}')


def refuse_media(value: Mapping[Any, Any], place: str) -> None:
    """Refuses an object that holds an image, a sound or a video, as its text would be learned without them."""
    for key, item in value.items():
        if _MEDIA_KEY.fullmatch(fold(str(key))) and not isinstance(item, int | float) and structured(item):
            raise DataError(f'{place} has an image, a sound or a video in "{key}", {_ONLY_TEXT}')


def is_off(flag: Any) -> bool:
    """Tells whether a flag is false or 0, also as a table's cell spells those."""
    return fold(flag) in ("false", "0", "0.0") if isinstance(flag, str) else flag == 0


def structured(value: Any) -> Any:
    """Parses a list or an object that a table's cell holds as text, in JSON or as pandas writes it."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("[", "{")):
        with suppress(DataError):
            return parse_json(value)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            check_depth(literal := ast.literal_eval(value.strip()))
            return literal
    return value if value.strip() else None


def shown(value: Any) -> str:
    text = "null" if value is None else repr(value)  # repr escapes control codes
    return text if len(text) <= 80 else f"{text[:77]}..."


def check_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DataError(
            f"after {text[max(0, error.start - 20) : error.start]!r} comes a byte that the file's encoding does not "
            "have, or half of a \\u surrogate pair. Repair it, save the file as UTF-8, or name its encoding. "
            "That of Excel on Western Windows is --set data.encoding=cp1252."
        ) from None
    return text
