"""What is learned under each family's template, up to which token, and where the result stops."""

import json
import re

import pytest

from moezoo.data.chat import Chat
from moezoo.data.messages import read_messages
from moezoo.data.template_probe import files_after_training
from moezoo.hf.source import generation_config
from tests.data import templates
from tests.data.test_the_rule import CALL, REPLY, SHIPPED, TOOLS, assistant, tokenizer_for, user

AS_TEXT = CALL | {"function": CALL["function"] | {"arguments": '{"item": "tacks"}'}}
IM_END, GLM = ["<|im_end|>"] * 2, ["<|user|>", "<|observation|>"]
# The bodies of a plain answer and of one with reasoning, and then the tokens that end an answer and a call.
EXPECTED = {
    "qwen3_5_think": ["\n</think>\n\na", "x\n</think>\n\na", *IM_END],
    "qwen3_instruct_2507": ["a", "<think>\nx\n</think>\n\na", *IM_END],
    "gptoss": [
        "<|channel|>final<|message|>a",
        "<|channel|>analysis<|message|>x<|end|><|start|>assistant<|channel|>final<|message|>a",
        "<|return|>",
        "<|call|>",
    ],
    "glm4moe": ["\n<think></think>\na", "\n<think>x</think>\na", *GLM],
    "glm4_7": ["</think>a", "x</think>a", *GLM],
    "gemma4": ["a", "<|channel>thought\nx\n<channel|>a", "<turn|>", "<|tool_response>"],
    "gemma4_v10": ["a", "<|channel>thought\nx\n<channel|>a", "<turn|>", "<|tool_response>"],
    "nemotron_3_nano": ["</think>a", "x\n</think>\na", *IM_END],
    "GRANITE_4": ["a", "<think>\nx\n</think>\n\na", "<|end_of_text|>", "<|end_of_text|>"],
    "MINIMAX": ["\n</think>\n\na", "x\n</think>\n\na", "[e~[", "[e~["],
    "KIMI": ["a", "<think>\nx\n</think>\n\na", *IM_END],
}


@pytest.mark.parametrize("name", EXPECTED)
def test_answers_and_calls_are_learned_up_to_a_token_at_which_the_result_stops(name):
    tokenizer = tokenizer_for(getattr(templates, name, None) or (SHIPPED / f"{name}.jinja").read_text())
    plain, reasoned, end, call_end = EXPECTED[name]

    def learned(*turns, tools=None, **options):
        examples, _ = Chat(tokenizer).encode(read_messages([user("Q"), *turns], "messages"), tools, options)
        return [tokenizer.decode(label for label in labels if label >= 0) for _, labels in examples]

    assert "".join(learned(assistant("a"), user("Q"), assistant("a"))) == (plain + end) * 2
    thinking = assistant("a", reasoning="x")
    assert "".join(learned(thinking, user("Q"), thinking, enable_thinking=True)) == (reasoned + end) * 2
    with_tools = learned(assistant("", tool_calls=[AS_TEXT]), REPLY, assistant("a"), tools=TOOLS)
    call, _, answer = "".join(with_tools).partition(call_end)
    assert "stock" in call and "tacks" in call and "\\" not in call and answer == plain + end

    eos, ends = tokenizer.eos_token_id, [tokenizer.encode(text)[0] for text in dict.fromkeys([end, call_end])]
    for config, stops in (({}, ends), ({"text_config": {"eos_token_id": eos}}, [eos, *ends])):
        assert generation_config(files_after_training(tokenizer, {}, config), {})["eos_token_id"] == stops
    published = {"generation_config.json": json.dumps({"eos_token_id": [*ends, eos]}).encode()}
    assert files_after_training(tokenizer, published, {"eos_token_id": eos}) == published


def test_the_outer_config_overrules_a_nested_one_where_it_has_an_id():
    config = {"eos_token_id": [1, 6], "bos_token_id": None, "text_config": {"eos_token_id": 1, "bos_token_id": 2}}
    assert generation_config({}, config) == {"eos_token_id": [1, 6], "bos_token_id": 2}


def test_a_call_is_named_in_its_id_where_the_template_prints_no_name(learned):
    calls = [CALL, {"id": "other", "function": {"name": "price"}}]
    replies = [REPLY | {"tool_call_id": "other"}, REPLY]
    later = [assistant("", tool_calls=[CALL["function"]]), {"role": "tool", "content": "R"}]
    own = templates.KIMI.replace("<|im_end|>", "<|end|>")
    (text,) = learned([[user("Q"), assistant("", tool_calls=calls), *replies, *later]], own=own)
    assert re.findall(r"call_begin\|>functions.(\w+:\d)", text) == ["stock:0", "price:1", "stock:2"]
    assert re.findall(r"Return of functions.(\w+:\d)", text) == ["price:1", "stock:0", "stock:2"]
