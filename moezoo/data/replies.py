"""Parses the tokens that a model has sampled into its answer, its reasoning and its calls of tools.

A marker that the tokenizer has as a token counts only as that token, and not where ordinary tokens spell it.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

from moezoo.data.messages import REASONING_KEYS, Message, split_thought
from moezoo.errors import MoezooError
from moezoo.tokenizer.tokenizer import Tokenizer

SPELLED = "\udfff"  # breaks a marker that ordinary tokens spell. No decoder writes half of a surrogate pair
# What opens reasoning, and what closes it.
_THOUGHTS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
_TAGS = ("<think>", "</think>")
_CHANNELS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>")
_PROMPT_END = 32  # tokens, which hold any marker that a prompt ends with
_MAX_DEPTH = 64  # of a call's JSON. Copying or pickling a value takes a few of Python's frames for each level
_GAP = re.compile(r"\A(\s*\n| (?! ))")  # after reasoning. An answer keeps the indent of its first line
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


Call = dict[str, Any]  # {"type": "function", "function": {"name", "arguments"}}


def call(name: Any, arguments: Any) -> Call:
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("a call has a name and an object of arguments")
    return {"type": "function", "function": {"name": name.replace(SPELLED, ""), "arguments": arguments}}


def json_value(text: str) -> Any:
    """Parses JSON, and raises ValueError if it is not valid or cannot be written again as UTF-8."""
    with suppress(RecursionError):
        if _depth(value := json.loads(text.replace(SPELLED, ""), strict=False)) <= _MAX_DEPTH:
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
            return value
    raise ValueError("it is nested too deeply")


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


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


def _argument_schemas(name: str, tools: Any) -> dict[str, Any]:
    with suppress(AttributeError, LookupError, TypeError):
        functions = {each["name"]: each for each in (tool.get("function", tool) for tool in tools)}
        return {**functions[name]["parameters"]["properties"]}
    return {}


def unquoted(written: Call, tools: Any) -> Call:
    """Reads a string as a value where the tool takes no string, so that "1" and "2" add up to 3."""
    name, arguments = written["function"]["name"], dict(written["function"]["arguments"])
    for key, schema in _argument_schemas(name, tools).items():
        if isinstance(arguments.get(key), str) and "string" not in schema.get("type", "string"):
            arguments[key] = _typed(arguments[key], schema)
    return call(name, arguments)


def _tagged(name: str, body: str, argument: str, tools: Any) -> Call:
    """Reads a call whose arguments each match a pattern, with a key and a value."""
    schemas, written = _argument_schemas(name, tools), _each(argument, body)
    return call(name, {key.replace(SPELLED, ""): _typed(text, schemas.get(key)) for key, text in written})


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
    """Reads Gemma 4's calls: JSON with bare keys, and strings between two quote tokens with nothing escaped."""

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
CALL_MARKERS = (
    *(syntax.marker for syntax in _SYNTAXES),
    *("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</TOOLCALL>", "[CALL_ID]", "[ARGS]"),
    *("<tool_call|>", '<|"|>', "</minimax:tool_call>", _BEGIN, _SEP, _END, _ALL_END),
    *(f"<|tool_call{name}|>" for name in ("_begin", "_argument_begin", "_end", "s_section_end")),
)


class CallReader:
    """Finds calls of tools in what a model has written, in the syntax of its family."""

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

    def malformed(self, rest: str) -> int:
        """Counts the calls that were begun in what `split` has left of a text."""
        is_bare = self._has_bare_calls and rest.lstrip().startswith("{") and '"name"' in rest
        return is_bare + sum(map(rest.count, {syntax.marker for syntax in self._syntaxes}))


_MARKERS = (*_TAGS, "[THINK]", "[/THINK]", "<|channel>", "<channel|>", "<response>", "</response>", *CALL_MARKERS)


class Reply(NamedTuple):
    content: str
    reasoning: str = ""
    tool_calls: Sequence[Call] = ()

    def beside_content(self, reasoning_key: str = "reasoning") -> dict[str, Any]:
        """Returns the reasoning and the calls under their keys, where the model wrote them."""
        parts = {reasoning_key: self.reasoning, "tool_calls": list(self.tool_calls)}
        return {key: part for key, part in parts.items() if part}

    def message(self, reasoning_key: str = "reasoning_content") -> Message:
        return {"role": "assistant", "content": self.content, **self.beside_content(reasoning_key)}


class Parser:
    """Reads the markup that a model's tokenizer or chat template has. Any model may write a think block."""

    def __init__(self, tokenizer: Tokenizer, files: Mapping[str, bytes], stops: Collection[int] = ()) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        added = tokenizer._backend.get_added_tokens_decoder()
        self._own = tokenizer._added() | set(filter(_templates(tokenizer).__contains__, (*_MARKERS, *_CHANNELS)))
        self._own |= {"<tool_call>"} if "<|tool_call|>" in self._own else set()  # which Granite 3.1 spells in its place
        markers = {*_MARKERS, *(_CHANNELS if "<|message|>" in self._own else ())} & {*self._own, *_TAGS}
        self._markers = {number: token.content for number, token in added.items() if token.content in markers}
        self._spelled = _any_of(self._markers.values())
        self._unseen = _any_of({text for n, text in self._markers.items() if added[n].special} - {*_TAGS})
        self._thoughts = {start: end for start, end in _THOUGHTS.items() if end in markers}
        self._calls = CallReader(self._own, _templates(tokenizer))
        self._asking, self._lead, self._closing = _frame(tokenizer)
        self._starts = [*markers, *self._thoughts, self._closing, *[" to="] * ("<|message|>" in markers)]
        config = json.loads(files.get("tokenizer_config.json", b"{}"))
        self._schema = config.get("response_template") or config.get("response_schema")

    def parse(self, prompt: Sequence[int], ids: Sequence[int], tools: Any = None, *, is_whole: bool = True) -> Reply:
        """Splits sampled ids into content, reasoning and calls.

        An answer that ends inside its reasoning has no content, and a malformed call stays in the content.
        Unless `is_whole`, it leaves out an end that more tokens could make into something else.
        """
        return self._read(prompt, ids, tools, is_whole)[0]

    def malformed_calls(self, prompt: Sequence[int], ids: Sequence[int], tools: Any) -> int:
        return self._read(prompt, ids, tools, True)[1]

    def _read(self, prompt: Sequence[int], ids: Sequence[int], tools: Any, is_whole: bool) -> tuple[Reply, int]:
        before, text = self._marked(prompt[-_PROMPT_END:]), self._marked(self._without_stop(ids))
        if before.endswith(self._asking):
            text = text.removeprefix(self._lead).removesuffix(self._closing)
        if not is_whole:
            ends = (start[:length] for start in self._starts for length in range(1, len(start)))
            text = text.rstrip("\ufffd")  # a character may take several tokens
            text = text.removesuffix(max(filter(text.endswith, ends), key=len, default="")).rstrip()
        text = self._opening(before) + text
        if "<|message|>" in self._own and re.search(r"<\|(channel|message)\|>|\A to=", text):
            content, reasoning, called, malformed = _channels(text, is_whole)
        else:
            content, reasoning = self._split(text)
            content, called = self._calls.split(content, tools, is_whole)
            malformed = self._calls.malformed(content)
        return Reply(self._plain(content), self._plain(reasoning).strip(), called), malformed

    def reference(self, text: str, tools: Any = None) -> Reply:
        """Parses the answer that a record gives as text."""
        content, called = self._calls.split(split_thought(text)[1], tools)
        return Reply(content, "", called)

    def as_in_trl(self, prompt: Sequence[int], ids: Sequence[int], reply: Reply, is_chat: bool) -> str | list[Message]:
        """Returns a completion as TRL gives it to a reward: parsed if the tokenizer says how, and else with its tags.

        Where the markers are special tokens, which TRL would drop and so glue reasoning to answer, it is parsed too.
        """
        text, opening = self._marked(self._without_stop(ids)), self._opening(self._marked(prompt[-_PROMPT_END:]))
        if not ((self._schema and is_chat) or self._unseen.search(opening + text)):
            reply = Reply(self._plain(text))
        return [self.message(reply)] if is_chat else reply.content

    def message(self, reply: Reply) -> Message:
        """Returns a reply as a turn, with its reasoning under the key that the tokenizer's schema has for it."""
        keys = (key for key in REASONING_KEYS if f'"{key}"' in json.dumps(self._schema))
        return reply.message(next(keys, REASONING_KEYS[0]))

    def _without_stop(self, ids: Sequence[int]) -> Sequence[int]:
        return ids[:-1] if ids and ids[-1] in self._stops else ids

    def _marked(self, ids: Sequence[int]) -> str:
        """Decodes ids with no special tokens but the markers, and breaks each marker that is only spelled."""
        parts: list[str] = []
        for is_marker, run in groupby(ids, self._markers.__contains__):
            if is_marker:
                parts += map(self._markers.__getitem__, run)
            else:
                text = self._tokenizer.decode(run, skip_special_tokens=True)
                parts.append(self._spelled.sub(lambda found: found[0][0] + SPELLED + found[0][1:], text))
        return "".join(parts)

    def _plain(self, text: str) -> str:
        return self._unseen.sub("", text).replace(SPELLED, "")

    def _opening(self, prompt: str) -> str:
        """Returns the part of the answer's markup that its prompt has written."""
        if channel := re.search(r"<\|channel\|>\w+<\|message\|>\Z", prompt):
            return channel[0]
        for start, end in self._thoughts.items():
            if prompt.rstrip().endswith((start, end)):
                return start + end * prompt.rstrip().endswith(end)
        return ""

    def _split(self, text: str) -> tuple[str, str]:
        """Returns the content and the reasoning, which comes first. Tags further on are words of the content."""
        thoughts = []
        for start, end in self._thoughts.items():
            if end in self._own and end in text and start not in text.partition(end)[0]:
                text = start + text  # the model has left it out
        while start := next(filter(text.lstrip().startswith, self._thoughts), ""):
            thought, _, text = text.lstrip().removeprefix(start).partition(self._thoughts[start])
            thoughts.append(thought.strip().removeprefix(start))
            text = _GAP.sub("", text)
        if thoughts and "<response>" in self._own and text.startswith("<response>"):  # Granite 3.3
            text = text.removeprefix("<response>").rstrip().removesuffix("</response>").strip("\n")
        return text, "\n\n".join(filter(None, thoughts))


def _channels(text: str, is_whole: bool) -> tuple[str, str, list[Call], int]:
    """Reads gpt-oss's messages. A header names a channel, and before or after that any function that is called."""
    said, thoughts, called, malformed = list[str](), list[str](), list[Call](), 0
    for message in re.split(r"<\|(?:end|call|return|start)\|>", text):
        header, has_body, body = message.partition("<|message|>")
        if not has_body:
            continue
        if recipient := re.search(r"\bto=(?:functions\.)?([^\s<]+)", header):
            with suppress(ValueError):
                called.append(call(recipient[1], json_value(body)))
                continue
            if not is_whole:
                break
            malformed += 1
        (thoughts if "<|channel|>analysis" in header else said).append(body)
    return "\n\n".join(said), "\n\n".join(thoughts), called, malformed


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")


def _templates(tokenizer: Tokenizer) -> str:
    return tokenizer._template + (tokenizer._tool_template or "")


def _frame(tokenizer: Tokenizer) -> tuple[str, str, str]:
    """Returns how a generation prompt ends, and the plain text that the template puts before and after an answer."""
    turns = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "content": "ANSWER"}]
    try:
        prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)
        before, _, after = tokenizer.apply_chat_template(turns).rpartition("ANSWER")
    except MoezooError:
        return "", "", ""
    asking = tokenizer.decode(tokenizer._ids(prompt), skip_special_tokens=True).rpartition("QUESTION")[2]
    added, ids = tokenizer._backend.get_added_tokens_decoder(), tokenizer._ids(after)
    is_plain = added.keys().isdisjoint(ids)
    closing = after.rstrip() if is_plain else after.partition(added[next(filter(added.__contains__, ids))].content)[0]
    return asking[-_PROMPT_END // 2 :], " " * (before == f"{prompt} "), closing
