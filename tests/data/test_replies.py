"""A message that a template writes is parsed back to itself, whole or as it streams."""

import json
import re
from functools import cache

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from moezoo.data.chat import Chat
from moezoo.data.replies import Parser, Reply
from moezoo.tokenizer.templates import BUILT_IN
from moezoo.tokenizer.tokenizer import Tokenizer
from tests.data import templates
from tests.data.test_the_rule import MARKERS, SHIPPED, tokenizer_for

# As in the published tokenizers, these are tokens, and decoding keeps them.
ORDINARY = r"</?(?:think|(?:minimax:)?tool_call|arg_key|arg_value)>"
OWN = {
    "minimax": templates.MINIMAX.partition("{% for call")[0]
    + "{{ '\n<minimax:tool_call>\n' if m.tool_calls }}{% for call in m.tool_calls or () %}"
    '<invoke name="{{ call.function.name }}">\n{% for key, value in call.function.arguments.items() %}'
    '<parameter name="{{ key }}">{{ value if value is string else value | tojson }}</parameter>\n{% endfor %}'
    "</invoke>\n{% endfor %}{{ '</minimax:tool_call>' if m.tool_calls }}[e~[" + templates.MINIMAX.partition("[e~[")[2],
    "kimi": templates.KIMI.partition("{% for call")[0]
    + "{{ '<|tool_calls_section_begin|>' if m.tool_calls }}{% for call in m.tool_calls or () %}<|tool_call_begin|>"
    "{{ call.id }}<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "{{ '<|tool_calls_section_end|>' if m.tool_calls }}<|im_end|>" + templates.KIMI.partition("<|im_end|>")[2],
    "granite_4": templates.GRANITE_4,
    "granite_3": templates.GRANITE + "{# <|tool_call|> <think></think> <response></response> #}",
    "nemotron_2": templates.GRANITE + "{# <TOOLCALL></TOOLCALL> #}",
    "llama_2": templates.LLAMA_2,
    "no_tokens": "{% for m in messages %}{{ m.role }}:{{ m.content }} END\n{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}",
    **{name: BUILT_IN[name] for name in ("plain", "chatml")},
}
PUBLISHED = [
    *("qwen2_5", "qwen3", "qwen3_thinking_2507", "qwen3_coder", "qwen3_coder_v2", "qwen3_5_think", "qwen3_6"),
    *("glm4moe", "glm4_7", "gptoss", "gemma4", "gemma4_v10", "nemotron_3_nano", "nemotron_3_ultra", "llama3_1"),
    *("deepseekv3", "deepseekv3_v4", "deepseekv3_v6", "mistral_7b_v0_3", "mistral_medium_3_5"),
]
ARGUMENTS = {"zip": "75001", "note": ' a "b", {c}: None\n\\d ', "n": 3, "on": True, "at": [1.5, {"k": None, "s": "é"}]}
TYPES = {"zip": "string", "note": "string", "n": "integer", "on": "boolean", "at": "array"}
PARAMETERS = {"type": "object", "properties": {k: {"type": t, "description": "It."} for k, t in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": PARAMETERS}}]


def call(**arguments):
    return {"type": "function", "function": {"name": "find", "arguments": arguments}}


@cache
def files_of(name):
    """One token a byte, and one for each marker in the template."""
    template = OWN.get(name) or (SHIPPED / f"{name}.jinja").read_text()
    backend = tokenizers.Tokenizer.from_str(tokenizer_for("")._backend.to_str())
    ordinary = set(re.findall(ORDINARY, template))
    special = set(re.findall(rf'{MARKERS}|<\|"\|>|\[(?:/?THINK|/?INST|TOOL_CALLS|ARGS)\]', template)) - ordinary
    backend.add_special_tokens(sorted(special | ({"<|constrain|>"} if name == "gptoss" else set())))
    backend.add_tokens(sorted(ordinary))
    config = json.dumps({"bos_token": "<s>", "eos_token": "</s>", "chat_template": template})
    return {"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": config.encode()}


@cache
def model(name):
    tokenizer = Tokenizer(files_of(name), name)
    return tokenizer, Chat(tokenizer), Parser(tokenizer, files_of(name))


def written(name, reply, tools=None):
    """Returns the prompt and the answer's tokens, as training has them."""
    turns, options = [{"role": "user", "content": "Q"}], {"enable_thinking": True, "thinking": True}
    ((ids, labels),), _ = model(name)[1].encode([*turns, reply.message()], tools, options)
    learned = [place for place, label in enumerate(labels) if label >= 0]
    return list(ids[: learned[0]]), list(ids[learned[0] : learned[-1]])


@pytest.mark.parametrize("name", [*PUBLISHED, "minimax", "kimi", "granite_4", "plain", "chatml"])
def test_a_message_comes_back_as_it_was(name):
    one, two = [call(**ARGUMENTS)], [call(**ARGUMENTS), call()]
    replies = [Reply("The final thought: analysis, 4"), Reply("4\n\né", "Maybe 5.\n\nNo."), Reply("", "", one)]
    if name not in ("gptoss", "llama3_1"):  # which write one call, and no text beside it
        replies += [Reply("", "", two), Reply("I will look.", "", one)]
    if name != "llama3_1":
        replies += [Reply("", "Look it up.", one)]
    parser = model(name)[2]
    for reply in replies:
        prompt, ids = written(name, reply, TOOLS)
        parsed = parser.parse(prompt, ids, TOOLS)
        assert parsed.message() == reply.message()
        for stop in range(0, len(ids), 1 + len(ids) // 100 * 4):
            so_far = parser.parse(prompt, ids[:stop], TOOLS, is_whole=False)
            assert parsed.content.startswith(so_far.content) and parsed.reasoning.startswith(so_far.reasoning)


WORDS = st.lists(st.sampled_from([*"ab4{}\"'\\<>:,\n é", "final", "thought", "to=", "None"]), min_size=1).map("".join)


@given(st.sampled_from(["qwen3", "qwen3_6", "glm4_7", "gptoss", "gemma4_v10", "kimi", "minimax"]), WORDS, WORDS, WORDS)
def test_any_words_come_back(name, content, reasoning, note):
    for reply in (Reply(f"a{content}b", f"c{reasoning}d"), Reply("", f"c{reasoning}d", [call(note=note)])):
        assert model(name)[2].parse(*written(name, reply, TOOLS), TOOLS).message() == reply.message()


THOUGHT, FOUR, CALLED = Reply("", "Maybe 5."), Reply("4", "Maybe 5."), Reply("", "", [call(n=1)])
ANALYSIS, JSON = "<|channel|>analysis<|message|>Maybe 5.", '{"name": "find", "arguments": {"n": 1}}'
GLM = "<tool_call>find<arg_key>n</arg_key><arg_value>1</arg_value>"


@pytest.mark.parametrize(
    ("name", "prompt", "text", "expected"),
    [
        ("gptoss", "", f"{ANALYSIS}<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>", FOUR),
        ("gptoss", "", ANALYSIS, THOUGHT),
        ("gptoss", "", f"{ANALYSIS}<|end|><|start|>assistant<|channel|>fin", THOUGHT),
        ("gptoss", "", '<|channel|>commentary to=functions.find <|constrain|>json<|message|>{"n": 1}<|call|>', CALLED),
        ("gptoss", "", "<|channel|>final<|message|>Use </think>.", Reply("Use </think>.")),
        ("gemma4_v10", "", "<|channel>thought\nMaybe 5.\n<channel|>4<turn|>", FOUR),
        ("gemma4_v10", "<|channel>thought\n", "Maybe 5.\n<channel|>4<turn|>", FOUR),
        ("gemma4_v10", "<|channel>thought\n", "Maybe 5.", THOUGHT),
        ("gemma4_v10", "<|channel>thought\n<channel|>", "thought 4", Reply("thought 4")),
        ("qwen3", "", "<think>\nMaybe 5.\n</think>\n\n4<|im_end|>", FOUR),
        ("qwen3", "", "Maybe 5.\n</think>\n\n4", FOUR),
        ("qwen3", "<think>\n", "<think>\nMaybe 5.", THOUGHT),
        ("qwen3", "<think>\n\n</think>\n\n", "End with </think>.", Reply("End with </think>.")),
        ("qwen3", "", "Write <think>a</think> first.", Reply("Write <think>a</think> first.")),
        ("qwen3", "", "<think>Maybe 5.</think>\n    return 4", Reply("    return 4", "Maybe 5.")),
        ("qwen3", "", f"<think>{JSON}<tool_call>{JSON}</tool_call>", Reply("", f"{JSON}<tool_call>{JSON}</tool_call>")),
        ("qwen3", "", '<tool_call>{"name": "find", "argu', Reply('<tool_call>{"name": "find", "argu')),
        ("qwen3", "", ANALYSIS, Reply(ANALYSIS)),
        ("qwen3", "", "In <tool_call>tags</tool_call>.", Reply("In <tool_call>tags</tool_call>.")),
        ("glm4_7", "</think>", GLM, Reply(GLM)),
        ("granite_3", "", f"<|tool_call|>[{JSON}]", CALLED),
        ("granite_3", "", f"<tool_call>[{JSON}]", CALLED),
        ("granite_3", "", "<think>Maybe 5.</think><response>4</response>", FOUR),
        ("granite_4", "", f"<tool_call>[{JSON}]", CALLED),
        ("nemotron_2", "", f"<TOOLCALL>[{JSON}]</TOOLCALL>", CALLED),
        ("llama3_1", "", '{"name": "Ann", "parameters": {}}', Reply('{"name": "Ann", "parameters": {}}')),
        ("llama_2", "(INST) Q (/INST)", " 4 </s>", Reply("4")),
        ("no_tokens", "user:Q END\nassistant:", "4 END</s>", Reply("4")),
        ("plain", "Once", " upon a time", Reply(" upon a time")),
    ],
)
def test_what_a_model_writes(name, prompt, text, expected):
    tokenizer, _, parser = model(name)
    assert parser.parse(tokenizer.encode(prompt), tokenizer.encode(text)).message() == expected.message()


@pytest.mark.parametrize(
    ("name", "start", "marker", "end"),
    [
        ("qwen3", "<think>", "</think>", "</think>4"),
        ("gemma4_v10", "<|channel>thought\n", "<channel|>", "<channel|>4"),
        ("gptoss", "<|channel|>analysis<|message|>", "<|end|>", "<|end|><|channel|>final<|message|>4"),
    ],
)
def test_a_marker_that_ordinary_tokens_spell_is_text(name, start, marker, end):
    tokenizer, _, parser = model(name)
    ids = [token for text in (start, *marker, end) for token in tokenizer.encode(text)]
    assert parser.parse([], ids).message() == Reply("4", marker).message()


@given(st.sampled_from([*PUBLISHED, "minimax", "kimi"]), st.data())
def test_a_damaged_answer_still_gives_a_message_that_json_can_hold(name, data):
    prompt, ids = written(name, Reply("", "", [call(**ARGUMENTS)]), TOOLS)
    start, stop = (data.draw(st.integers(0, len(ids))) for _ in range(2))
    message = model(name)[2].parse(prompt, ids[:start] + ids[stop:], TOOLS).message()
    assert json.loads(json.dumps(message, allow_nan=False, ensure_ascii=False).encode()) == message


@pytest.mark.parametrize(
    ("name", "schema"),
    [("qwen3", None), ("qwen3_6", None), ("qwen3", "qwen3"), ("qwen3_6", "qwen3_5"), ("gptoss", "gptoss")],
)
def test_a_reward_gets_the_completion_that_trl_gives(name, schema, tmp_path):
    import transformers
    from trl import chat_template_utils as trl

    files = files_of(name)
    own = {"response_template": getattr(trl, f"{schema}_template")} if schema else {}
    files = files | {"tokenizer_config.json": json.dumps(json.loads(files["tokenizer_config.json"]) | own).encode()}
    for file, content in files.items():
        (tmp_path / file).write_bytes(content)
    peer, parser = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path), Parser(model(name)[0], files)
    for reply in (FOUR, Reply("", "Look.", [call(zip="1", n=2)])):
        prompt, ids = written(name, reply, TOOLS)
        ids += peer.encode({"gptoss": "<|call|>" if reply.tool_calls else "<|return|>"}.get(name, "<|im_end|>"))
        text = peer.decode(ids, skip_special_tokens=True)
        message = {"role": "assistant", "content": text}
        expected = trl.parse_response(peer, ids, prefix=prompt, tools=TOOLS) if schema else message
        assert parser.as_in_trl(prompt, ids, reply, is_chat=True) == [expected]
        assert parser.as_in_trl(prompt, ids, reply, is_chat=False) == (reply.content if name == "gptoss" else text)


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v10"])
def test_a_reward_never_gets_reasoning_glued_to_the_answer(name):
    assert model(name)[2].as_in_trl(*written(name, FOUR), FOUR, is_chat=True) == [FOUR.message()]
