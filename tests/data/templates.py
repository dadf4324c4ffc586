"""Chat templates in the styles of published ones, on the tiny tokenizer's special tokens."""

from tests.tiny import CHATML

LLAMA_2 = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}{{ bos_token }}(INST) "
    "{% if loop.first and messages[0].role == 'system' %}<<SYS>>\n{{ messages[0].content }}\n<</SYS>>\n\n{% endif %}"
    "{{ m.content | trim }} (/INST){% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
)
LLAMA_3 = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n\n{{ m.content | trim }}<|end|>{% endfor %}"
    "{{ '<|start|>assistant\n\n' if add_generation_prompt }}"
)
DEEPSEEK = (
    "{{ bos_token }}{% for m in messages %}{{ {'user': 'User: ', 'assistant': 'Assistant: '}.get(m.role, '') }}"
    "{{ m.content }}{{ eos_token if m.role == 'assistant' else '\n\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
GRANITE = (
    "{% for m in messages %}<|start|>{{ m.role }}<|end|>{{ m.content }}</s>\n"
    "{{ '<|start|>assistant<|end|>' if loop.last and add_generation_prompt }}{% endfor %}"
)

# These rewrite what came before, or write a turn otherwise than they prompt for it.
SYSTEM_LAST = (
    "{{ bos_token }}{% set asked = messages | selectattr('role', '==', 'user') | list %}{% for m in messages %}"
    "{% if m.role == 'user' %}({{ messages[0].content + ': ' if messages[0].role == 'system' and "
    "m is sameas asked[-1] }}{{ m.content }}){% elif m.role == 'assistant' %} {{ m.content }}</s>{% endif %}"
    "{% endfor %}"
)
OPENS_A_THOUGHT = (
    "{% for m in messages %}{{ {'user': 'Q: ', 'assistant': ' A:'}.get(m.role, '') }}{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}{% endfor %}{{ ' A:<think>' if add_generation_prompt }}"
)
LAST_ENDS_ANOTHER_WAY = (
    "{% for m in messages %}<|start|>{{ m.content }}{{ '</s>' if loop.last and m.role == 'assistant' else '<|end|>' }}"
    "{% endfor %}{{ '<|start|>' if add_generation_prompt }}"
)
FORGETS_THOUGHTS = CHATML.replace(
    "{{ m.content }}",
    "{% if m.role == 'assistant' and loop.last %}{{ '<think></think>' if '</think>' not in m.content }}{{ m.content }}"
    "{% else %}{{ m.content.split('</think>')[-1].lstrip() }}{% endif %}",
)
STRIPS_THOUGHTS = CHATML.replace("m.content", "m.content.split('</think>')[-1].lstrip()")
KEYED_THOUGHTS = STRIPS_THOUGHTS.replace(
    "{{ m.content", "{{ '<think>\n' + m.thinking + '\n</think>\n\n' if loop.last and m.thinking }}{{ m.content"
)

_CALLS = (
    "{% for tool in tools or () %}{{ tool.function.name }};{% endfor %}{% for m in messages %}{{ m.role }}:"
    "{% if IS_CALL %}{% for call in m.tool_calls %}{{ call.function.name + '(' + ARGUMENTS + ')' }}{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}</s>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)
CALLS_AS_OBJECTS = _CALLS.replace("IS_CALL", "m.tool_calls").replace("ARGUMENTS", "call.function.arguments | tojson")
CALLS_AS_TEXT = _CALLS.replace("IS_CALL", "m['content'] is none").replace("ARGUMENTS", "call.function.arguments")

# The prompt opens a think block, which an answer has only if it has reasoning and no question follows.
MINIMAX = (
    "{% for m in messages %}]~b]{{ 'ai' if m.role == 'assistant' else m.role }}\n"
    "{% if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content.split('</think>')[-1].lstrip() }}"
    "{% for call in m.tool_calls or () %}<invoke {{ call.function.name }}>"
    "{% for key, value in call.function.arguments.items() %}{{ key }}={{ value }}{% endfor %}</invoke>{% endfor %}"
    "[e~[\n{% endfor %}{{ ']~b]ai\n<think>\n' if add_generation_prompt }}"
)
# A call is known by its id alone.
KIMI = (
    "{% for m in messages %}<|im_start|>{{ m.role }}<|im_middle|>"
    "{{ 'Return of ' ~ m.tool_call_id ~ ': ' if m.role == 'tool' }}{{ m.content }}{% for call in m.tool_calls or () %}"
    "<|call_begin|>{{ call.id }}{{ call.function.arguments | tojson }}<|call_end|>{% endfor %}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant<|im_middle|>' if add_generation_prompt }}"
)
GRANITE_4 = (
    "{% for m in messages %}<|start_of_role|>{{ 'user' if m.role == 'tool' else m.role }}<|end_of_role|>{{ m.content }}"
    "{% for call in m.tool_calls or () %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|end_of_text|>\n{% endfor %}{{ '<|start_of_role|>assistant<|end_of_role|>' if add_generation_prompt }}"
)
