"""The built-in chat templates."""

from collections.abc import Mapping
from typing import Any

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


def as_defaults(options: Mapping[str, Any]) -> str:
    """Returns Jinja to put before a template, which gives it these options unless its caller has others."""
    names = (name for name in options if name.isidentifier())  # a template can read no other
    return "".join(f"{{%- set {name} = {name} if {name} is defined else {options[name]!r} %}}\n" for name in names)
