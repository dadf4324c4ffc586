"""Chat templates: the built-in ones, and Jinja's sandbox set up as published templates expect it."""

import json
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from moezoo.errors import DataError, ModelError

# For a model that has no template.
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


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for `transformers`. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    """The same rules, with short cuts: looking up attributes is most of the time that a chat takes to render."""

    _verdicts: ClassVar[dict[tuple[type, str], bool]] = {}

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and not hasattr(dict, attribute):
            return obj[attribute]
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (key := (type(obj), attr)) not in self._verdicts:  # on which alone the answer depends
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def compile_template(text: str, place: str, now: datetime) -> Callable[..., str]:
    """`now` is fixed, so that a template which prints the date gives the same tokens on both sides of midnight."""
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_raise_exception, strftime_now=lru_cache(now.strftime))
    try:
        template = sandbox.from_string(text)
    except TemplateSyntaxError as error:
        raise ModelError(f"{place}, line {error.lineno}: not valid Jinja. {error.message}") from error
    template.globals = dict(template.globals)  # a chain of mappings, which each render would copy slowly

    def render(**variables: Any) -> str:
        try:
            return template.render(**variables)
        except Exception as error:  # a template is a program, and can fail in any way
            raise DataError(f"the chat template refuses these messages ({error}).") from error

    return render
