"""Finds calls of tools in what a model has written, in the syntax of its family."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

Call = dict[str, Any]  # {"type": "function", "function": {"name", "arguments"}}

SPELLED = "\udfff"  # breaks a marker that ordinary tokens spell. No decoder writes half of a surrogate pair

_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


def call(name: Any, arguments: Any) -> Call:
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("a call has a name and an object of arguments")
    return {"type": "function", "function": {"name": name.replace(SPELLED, ""), "arguments": arguments}}


def json_value(text: str) -> Any:
    """Raises ValueError for anything but JSON that can be written again."""
    try:
        json.dumps(value := json.loads(text.replace(SPELLED, ""), strict=False), allow_nan=False)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    return value


def _typed(text: str, schema: Any) -> Any:
    """Reads a value that is written with no quotes. Only its tool's schema tells the string "75001" from a number."""
    text = text.replace(SPELLED, "")
    allowed = json.dumps([schema.get(key) for key in ("type", "anyOf", "oneOf")] if isinstance(schema, dict) else [])
    for read in (json_value, _python_value):
        with suppress(ValueError):
            kind = _TYPES.get(type(value := read(text)))
            fits = f'"{kind}"' in allowed or (kind == "integer" and '"number"' in allowed)
            return value if kind and (fits or '"string"' not in allowed) else text
    return text


def _python_value(text: str) -> Any:
    """Reads a value as Jinja prints it, such as True or {'a': None}."""
    with suppress(SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
        if text in ("True", "False", "None") or text.startswith(("[", "{")):
            return json_value(json.dumps(ast.literal_eval(text)))
    raise ValueError("it is no literal")


def _tagged(name: str, body: str, argument: str, tools: Any) -> Call:
    """Reads a call whose arguments each match a pattern, with a key and a value."""
    schemas: Any = {}
    with suppress(AttributeError, LookupError, TypeError):
        functions = {each["name"]: each for each in (tool.get("function", tool) for tool in tools)}
        schemas = {**functions[name]["parameters"]["properties"]}
    written = _each(argument, body)
    return call(name, {key.replace(SPELLED, ""): _typed(text, schemas.get(key)) for key, text in written})


def _objects(body: str, tools: Any) -> list[Call]:
    """Reads one call or a list of them, in JSON."""
    listed = value if isinstance(value := json_value(body), list) else [value]
    if not all(isinstance(each, dict) for each in listed):
        raise ValueError("a call is an object")
    arguments = (each.get("arguments", each.get("parameters", {})) for each in listed)
    parsed = (json_value(each) if isinstance(each, str) else each for each in arguments)
    return list(map(call, (each.get("name") for each in listed), parsed))


def _named_json(pattern: str) -> Callable[[str, Any], list[Call]]:
    """Returns a reader of calls that match a pattern with a name, and then the arguments in JSON."""
    return lambda body, tools: [call(name, json_value(text)) for name, text in _each(pattern, body)]


def _each(pattern: str, body: str) -> Iterable[Any]:
    """Returns the groups of each match, and raises ValueError unless the matches make up the whole body."""
    if re.sub(pattern, "", body, flags=re.DOTALL).strip():
        raise ValueError("it is malformed")
    return re.findall(pattern, body, re.DOTALL)


def _functions(body: str, tools: Any) -> list[Call]:
    argument = r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>"
    return [_tagged(name, text, argument, tools) for name, text in _each(r"<function=([^>\n]+)>(.*?)</function>", body)]


def _glm(body: str, tools: Any) -> list[Call]:
    argument = r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>"
    return [_tagged(name, text, argument, tools) for name, text in _each(r"\A\s*([^\s<{]+)(.*)", body)]


def _minimax(body: str, tools: Any) -> list[Call]:
    invocation, argument = r'<invoke name="([^"]+)">(.*?)</invoke>', r'<parameter name="([^"]+)">(.*?)</parameter>'
    return [_tagged(name, text, argument, tools) for name, text in _each(invocation, body)]


def _gemma(body: str, tools: Any) -> list[Call]:
    """Gemma 4 writes JSON with bare keys, and strings between two quote tokens with nothing escaped."""

    def as_json(found: re.Match[str]) -> str:
        text = found[1] if found[2] is None else found[2].strip()
        return "null" if text is None else json.dumps(text.replace(SPELLED, ""))

    part = r'(?s)<\|"\|>(.*?)<\|"\|>|(?<=[{,])([^][{},:<"]+)(?=:)|\bNone\b'
    named = _each(r"\A\s*call:([^{]+)(\{.*\})", body)
    return [call(name, json_value(re.sub(part, as_json, text))) for name, text in named]


class _Syntax(NamedTuple):
    marker: str  # that a block starts with. The syntax is read only for a model that has it
    block: str  # a pattern for the rest, whose group is the body
    read: Callable[[str, Any], list[Call]]
    sign: str = ""  # another marker that the model must have


def _deepseek(name: str) -> str:
    return f"<\uff5ctool\u2581{name.replace(' ', chr(0x2581))}\uff5c>"


_BEGIN, _SEP, _END, _ALL_BEGIN, _ALL_END = map(_deepseek, ("call begin", "sep", "call end", "calls begin", "calls end"))
_DEEPSEEK = rf"{_BEGIN}(?:function{_SEP})?([^\s<]+)(?:{_SEP}|\n```json)(.*?)(?:```)?{_END}"
_KIMI = r"<\|tool_call_begin\|>\s*(?:functions\.)?([^\s<]+?)(?::\d+)?\s*"
_KIMI += r"<\|tool_call_argument_begin\|>(.*?)<\|tool_call_end\|>"
_MISTRAL = r"\A([^\s[]+)(?:\[CALL_ID\]\w+)?\[ARGS\](.*)"
_SYNTAXES = (
    _Syntax("<tool_call>", r"(.*?)(?:</tool_call>|\Z)", _objects),  # Qwen 2.5 and 3, Granite
    _Syntax("<tool_call>", r"(.*?)</tool_call>", _functions),  # Qwen3-Coder, Qwen3.5, Nemotron 3
    _Syntax("<tool_call>", r"(.*?)</tool_call>", _glm, "<arg_key>"),
    _Syntax("<|tool_call|>", r"(.*)", _objects),  # Granite 3
    _Syntax("<TOOLCALL>", r"(.*?)</TOOLCALL>", _objects),  # Nemotron 2
    _Syntax("[TOOL_CALLS]", r"(\s*\[.*)", _objects),
    _Syntax("[TOOL_CALLS]", r"(.*?)(?=\[TOOL_CALLS\]|\Z)", _named_json(_MISTRAL)),
    _Syntax("<|tool_call>", r"(.*?)<tool_call\|>", _gemma),
    _Syntax("<|tool_calls_section_begin|>", r"(.*?)(?:<\|tool_calls_section_end\|>|\Z)", _named_json(_KIMI)),
    _Syntax(_ALL_BEGIN, rf"(.*?)(?:{_ALL_END}|\Z)", _named_json(_DEEPSEEK)),
    _Syntax("<minimax:tool_call>", r"(.*?)</minimax:tool_call>", _minimax),
)
MARKERS = (
    *(syntax.marker for syntax in _SYNTAXES),
    *("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</TOOLCALL>", "[CALL_ID]", "[ARGS]"),
    *("<tool_call|>", '<|"|>', "</minimax:tool_call>", _BEGIN, _SEP, _END, _ALL_END),
    *(f"<|tool_call{name}|>" for name in ("_begin", "_argument_begin", "_end", "s_section_end")),
)


class Reader:
    def __init__(self, markers: Collection[str], template: str) -> None:
        self._syntaxes = [syntax for syntax in _SYNTAXES if {syntax.marker, syntax.sign} <= {"", *markers}]
        self._has_bare_calls = '"parameters": ' in template and not self._syntaxes  # Llama 3

    def split(self, text: str, tools: Any, is_whole: bool = True) -> tuple[str, list[Call]]:
        """Returns a text without its calls, and the calls. Unless `is_whole`, the text ends where they begin."""
        if self._has_bare_calls and tools and text.lstrip().startswith("{"):
            with suppress(ValueError):
                if '"parameters"' in text or not is_whole:
                    return "", _objects(text, tools) if is_whole else []
        said, called = [text], list[Call]()
        for marker, block, read, _ in self._syntaxes:
            if not is_whole:
                said = [said[0].partition(marker)[0].rstrip()]
                continue
            text, start = said.pop(), 0
            for found in re.finditer(re.escape(marker) + block, text, re.DOTALL):
                with suppress(ValueError):
                    if more := read(found[1], tools):
                        said, called, start = [*said, text[start : found.start()]], called + more, found.end()
            said.append(text[start:])
        return "\n".join(part.rstrip().lstrip("\n") for part in said if part.strip()) if called else said[0], called
