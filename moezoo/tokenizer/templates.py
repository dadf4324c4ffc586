"""Runs chat templates in a sandbox that limits their time and memory, and holds the built-in ones."""

import json
import re
import time
from collections.abc import Callable, Mapping, Sized
from datetime import datetime
from functools import lru_cache, partial, wraps
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from moezoo.errors import DataError, ModelError

MAX_SOURCE = 2**18  # characters of a template
MAX_STEPS = 2**21  # turns of loops, and calls, in one rendering
MAX_SECONDS = 3  # of CPU time for one rendering
MAX_CHARACTERS = 2**28  # of all the texts that one rendering builds on its way
MAX_OUTPUT = 2**25  # characters

_STEPS_UNTIMED = 256  # between looks at the clock
_MAX_BITS = 2**12  # of a number
# These filters and methods can return far more than they are given, so they are checked before they run.
_PADDING = {"center", "ljust", "rjust", "zfill", "batch", "slice", "round", "to_bytes"}
_REPEATING = {"replace", "join", "indent", "expandtabs", "wordwrap", "translate"}


class _LimitError(Exception):
    pass


class _GenerationTag(Extension):
    """Renders the body of a `{% generation %}` tag, with which `transformers` marks the assistant's words."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Metering(NodeTransformer):
    """Adds filters to a template that count each turn of a loop and measure each value that an expression builds."""

    def visit(self, node: nodes.Node, parent: nodes.Node | None = None) -> Any:
        self.generic_visit(node, node)
        if isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(0, lineno=node.lineno), "_step")))
            node.test = node.test and _filtered(node.test, "_step")
        if isinstance(node, nodes.List | nodes.Dict) or (isinstance(node, nodes.Tuple) and node.ctx == "load"):
            is_constant = not any(node.find_all(nodes.Name))
            return node if is_constant else _filtered(node, "_nested")
        is_sum = isinstance(node, nodes.Add) and not isinstance(parent, nodes.Add)
        is_filter = isinstance(node, nodes.Filter) and not isinstance(parent, nodes.FilterBlock | nodes.AssignBlock)
        is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        return _filtered(node, "_built") if is_sum or is_filter or is_slice or isinstance(node, nodes.Concat) else node


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})
    _verdicts: ClassVar[dict[tuple[type, str], bool]] = {}

    def __init__(self, now: datetime) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        self.steps, self.characters, self._deadline = 0, 0, 0.0
        self.finalize = lambda value: value if type(value) is str else self._built(None, str(value))
        self.filters["tojson"] = _to_json
        for name in self.filters.keys() & {*_PADDING, *_REPEATING, "format"}:
            self.filters[name] = _checked(name, self.filters[name])
        self.filters |= {"_step": self._step, "_nested": self._nested, "_built": self._built}
        self.globals.update(raise_exception=_raise_exception, strftime_now=lru_cache(now.strftime))
        del self.globals["lipsum"]

    # Looking up attributes is most of the time that a chat takes to render, so these two take short cuts.
    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and not hasattr(dict, attribute):
            return obj[attribute]
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (key := (type(obj), attr)) not in self._verdicts:  # on which alone the answer depends
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._step(context, None)
        method = getattr(function, "__wrapped__", function)
        if isinstance(owner := getattr(method, "__self__", None), str | bytes | int):
            _check_call(method.__name__, [owner, *args, *kwargs.values()])
        return self._built(context, super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_BITS:
                raise _LimitError(f"makes a number of over {_MAX_BITS:,} bits")
        elif operator == "*":
            _check_size(_size(left) * _size(right))
        elif isinstance(left, str):
            _check_call("format", [left, *(right if isinstance(right, tuple) else [right])])
        return self._built(context, super().call_binop(context, operator, left, right))

    def concat(self, parts: Any) -> str:
        parts = list(parts)
        _check_size(size := sum(map(len, parts)))
        self.characters += size
        return "".join(parts)

    @pass_context  # which keeps Jinja from running it while compiling
    def _step(self, context: Context, value: Any) -> Any:
        self.steps += 1
        if self.steps % _STEPS_UNTIMED == 0:
            if self.steps == _STEPS_UNTIMED:
                self._deadline = time.thread_time() + MAX_SECONDS
            if self.steps > MAX_STEPS or time.thread_time() > self._deadline:
                raise _LimitError(f"loops over {MAX_STEPS:,} times or for over {MAX_SECONDS} seconds")
        return value

    @pass_context
    def _nested(self, context: Context, value: Any) -> Any:
        """Measures a list or a mapping as it would be printed, as it may hold one large value many times."""
        self._built(context, repr(value).encode())
        return value

    @pass_context
    def _built(self, context: Context | None, value: Any) -> Any:
        if type(value) is str:
            self.characters += len(value)
            _check_size(len(value))
        elif isinstance(value, list | tuple | bytes | str):
            self.characters += 8 * len(value)
        if self.characters > MAX_CHARACTERS:
            raise _LimitError(f"builds over {MAX_CHARACTERS:,} characters on the way to its output")
        return value


def _size(value: Any) -> float:
    return abs(value) if isinstance(value, int) else len(value) if isinstance(value, Sized) else 0


def _check_size(size: float) -> None:
    if size > MAX_OUTPUT:
        raise _LimitError(f"writes a text of over {MAX_OUTPUT:,} characters")


def _check_call(name: str, values: list[Any]) -> None:
    """Refuses a filter or a method whose result may be too large. The first value is the one that it works on."""
    first, *others = values
    if name in _PADDING:
        _check_size(max(map(_size, others), default=0))
    elif name == "replace" and len(others) > 1:
        _check_size(str(first).count(str(others[0])) * len(str(others[1])))
    elif name == "join":
        parts = max(values, key=lambda value: isinstance(value, list | tuple))
        _check_size(sum(len(str(part)) for part in parts) if isinstance(parts, list | tuple) else 0)
        _check_size(_size(first) * max(map(_size, others), default=0))
    elif name in _REPEATING:
        _check_size(_size(first) * max(map(_size, others), default=0) / 8)
    elif name == "format":
        widths = re.findall(r"(?:%|\{[^{}:]*:)[^\s\d]{0,3}(\d{1,20})", str(first))
        takes_widths = re.search(r"%\S?\*|:\S{0,2}\{", str(first))
        _check_size(sum(map(int, widths)) + (sum(map(_size, others)) if takes_widths else 0))


def _checked(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = int(hasattr(function, "jinja_pass_arg"))

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        _check_call(name, [*args[skipped:], *kwargs.values()])
        return function(*args, **kwargs)

    return checked


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    _check_size(_size(options.get("indent")) * 2**10)
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def compile_template(text: str, place: str, now: datetime) -> Callable[..., str]:
    """Compiles a template with a fixed date, so that it gives the same tokens on both sides of midnight."""
    too_much = partial("{} {}. Simplify it, or choose another with --set data.template=FILE.".format, place)
    if len(text) > MAX_SOURCE:
        raise ModelError(too_much(f"has over {MAX_SOURCE:,} characters"))
    sandbox = _Sandbox(now)
    try:
        template = sandbox.from_string(_Metering().visit(sandbox.parse(text)).set_environment(sandbox))
    except TemplateSyntaxError as error:
        raise ModelError(f"{place}, line {error.lineno}: not valid Jinja. {error.message}") from error
    except (RecursionError, SyntaxError, MemoryError, ValueError) as error:  # from Python's own compiler
        raise ModelError(too_much("is nested too deeply: loops may be 16 deep, and anything else 40")) from error
    template.globals = dict(template.globals)  # a chain of mappings, which each render would copy slowly

    def render(**variables: Any) -> str:
        sandbox.steps = sandbox.characters = 0
        try:
            return template.render(**variables)
        except _LimitError as error:
            raise ModelError(too_much(f"{error} for one chat")) from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise DataError(f"the chat template refuses these messages ({error}).") from error

    return render


def as_defaults(options: Mapping[str, Any]) -> str:
    """Returns Jinja to put before a template, which gives it these options unless its caller has others."""
    names = (name for name in options if name.isidentifier())  # a template can read no other
    return "".join(f"{{%- set {name} = {name} if {name} is defined else {options[name]!r} %}}\n" for name in names)


# The built-in template for a model that has none of its own.
PLAIN = """\
{{- bos_token }}
{{- 'Tools: ' + tools | tojson + '\\n\\n' if tools }}
{%- for message in messages %}
    {{- message.role | capitalize }}: {{ message.content }}
    {%- for call in message.tool_calls or () %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
    {{- eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}
{%- endfor %}
{{- 'Assistant:' if add_generation_prompt }}"""

NONE = """\
{{- bos_token }}
{%- for message in messages %}
    {{- message.content }}{{ eos_token if message.role == 'assistant' }}
{%- endfor %}"""

# The prompt format of Stanford Alpaca (Taori et al. 2023). A turn may carry its instruction and input apart.
ALPACA = """\
{{- bos_token }}
{%- for message in messages %}
    {%- if message.role == 'assistant' %}
        {{- message.content + eos_token }}
    {%- elif message.role == 'user' %}
        {{- 'Below is an instruction that describes a task' }}
        {{- ', paired with an input that provides further context' if message.input }}
        {{- '. Write a response that appropriately completes the request.\\n\\n### Instruction:\\n' }}
        {{- message.instruction + '\\n\\n### Input:\\n' + message.input if message.input else message.content }}
        {{- '\\n\\n### Response:' }}
    {%- else %}
        {{- message.content + '\\n\\n' }}
    {%- endif %}
{%- endfor %}"""

# With tools and calls in the form of Hermes and Qwen, which the serving engines parse.
CHATML = """\
{%- if tools %}
    {{- '<|im_start|>system\\n' }}
    {{- messages[0].content + '\\n\\n' if messages and messages[0].role == 'system' }}
    {{- '<tools>\\n' + tools | map('tojson') | join('\\n') + '\\n</tools><|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if not (tools and loop.first and message.role == 'system') %}
        {{- '<|im_start|>' + message.role + '\\n' + message.content }}
        {%- for call in message.tool_calls or () %}
            {{- '\\n' if message.content or not loop.first }}
            {{- '<tool_call>\\n' + call.function | tojson + '\\n</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\\n' }}
    {%- endif %}
{%- endfor %}
{{- '<|im_start|>assistant\\n' if add_generation_prompt }}"""

BUILT_IN = {"none": NONE, "alpaca": ALPACA, "plain": PLAIN, "chatml": CHATML}
