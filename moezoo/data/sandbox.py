"""Runs a chat template in Jinja's sandbox, set up as published templates expect, within limits on time and memory."""

import json
import re
from collections.abc import Callable, Sized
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

MOST_SOURCE = 2**18  # characters of a template
MOST_STEPS = 2**22  # turns of loops in one rendering
MOST_CHARACTERS = 2**28  # of all the texts that one rendering builds on its way
MOST_OUTPUT = 2**25  # characters

_CALL_STEPS = 16  # a call takes about as long as so many turns of a loop
_MOST_BITS = 2**12  # of a number
# These filters and methods can return far more than they are given, so they are checked before they run.
_PADDING = {"center", "ljust", "rjust", "zfill", "batch", "slice", "round", "to_bytes"}
_REPEATING = {"replace", "join", "indent", "expandtabs", "wordwrap", "translate"}


class _LimitError(Exception):
    pass


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for `transformers`. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Metering(NodeTransformer):
    """Sends each loop's items, and each value that an expression builds, through a filter that counts them."""

    def visit(self, node: nodes.Node, parent: nodes.Node | None = None) -> Any:
        self.generic_visit(node, node)
        if isinstance(node, nodes.For):
            node.iter = nodes.Filter(node.iter, "_looped", [], [], None, None)
        is_sum = isinstance(node, nodes.Add) and not isinstance(parent, nodes.Add)
        is_filter = isinstance(node, nodes.Filter) and not isinstance(parent, nodes.FilterBlock | nodes.AssignBlock)
        is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        if is_sum or is_filter or is_slice or isinstance(node, nodes.Concat):
            return nodes.Filter(node, "_built", [], [], None, None, lineno=node.lineno)
        return node


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})
    _verdicts: ClassVar[dict[tuple[type, str], bool]] = {}

    def __init__(self, now: datetime) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        self.steps = self.characters = 0
        self.filters["tojson"] = _to_json
        for name in self.filters.keys() & {*_PADDING, *_REPEATING, "format"}:
            self.filters[name] = _checked(name, self.filters[name])
        self.filters |= {"_looped": self._looped, "_built": self._built}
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
        self._step(_CALL_STEPS)
        method = getattr(function, "__wrapped__", function)
        if isinstance(owner := getattr(method, "__self__", None), str | bytes | int):
            _check_call(method.__name__, [owner, *args, *kwargs.values()])
        return self._built(context, super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MOST_BITS:
                raise _LimitError(f"makes a number of over {_MOST_BITS:,} bits")
        elif operator == "*":
            _check_size(_size(left) * _size(right))
        elif isinstance(left, str):
            _check_call("format", [left, right])
        return self._built(context, super().call_binop(context, operator, left, right))

    def concat(self, parts: Any) -> str:
        parts = list(parts)
        _check_size(size := sum(map(len, parts)))
        self.characters += size
        return "".join(parts)

    @pass_context  # which keeps Jinja from running it while compiling
    def _looped(self, context: Context, items: Any) -> Any:
        items = items if isinstance(items, Sized) else list(items)
        self._step(len(items))
        return items

    @pass_context
    def _built(self, context: Context, value: Any) -> Any:
        if type(value) is str:
            self.characters += len(value)
        elif isinstance(value, list | tuple | bytes | str):
            self.characters += 8 * len(value)
        if self.characters > MOST_CHARACTERS:
            raise _LimitError(f"builds over {MOST_CHARACTERS:,} characters on the way to its output")
        return value

    def _step(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MOST_STEPS:
            raise _LimitError(f"loops over {MOST_STEPS:,} times")


def _size(value: Any) -> float:
    return abs(value) if isinstance(value, int) else len(value) if isinstance(value, Sized) else 0


def _check_size(size: float) -> None:
    if size > MOST_OUTPUT:
        raise _LimitError(f"writes a text of over {MOST_OUTPUT:,} characters")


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
        widths = map(int, re.findall(r"[%:][^\s\d]{0,3}(\d{1,20})", str(first)))
        _check_size(sum(widths) + sum(_size(value) for value in others))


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
    """`now` is fixed, so that a template which prints the date gives the same tokens on both sides of midnight."""
    too_much = partial("{} {}. Simplify it, or choose another with --set data.template=FILE.".format, place)
    if len(text) > MOST_SOURCE:
        raise ModelError(too_much(f"has over {MOST_SOURCE:,} characters"))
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
