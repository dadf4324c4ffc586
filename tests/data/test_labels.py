"""From a record to tokens, with labels on exactly what is to be learned."""

import json

import pytest

import moezoo
from tests import tiny
from tests.data import templates

PAIR = {"prompt": "Q", "completion": "B"}
YES = [{"role": role, "content": "yes"} for role in ("system", "user", "assistant", "user", "assistant")]


@pytest.mark.parametrize(
    "record",
    [
        PAIR,
        {"question": "Q", "answer": "B", "id": 7},
        {"source": "Q", "target": "B"},
        {"instruction": "Q", "input": "", "output": "B", "text": "rendered by someone else"},
        {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "B"}]},
    ],
    ids=lambda record: next(iter(record)),
)
def test_a_pair_is_one_turn_each_with_no_added_wording(learned, record):
    assert learned([record]) == ["<|start|>user\nQ<|end|>\n<|start|>assistant\n[B<|end|>]\n"]


def test_alpacas_input_follows_its_instruction(learned):
    records = [{"instruction": "Q", "input": "I", "output": "B"}, {"instruction": "Q", "output": "B"}]
    assert learned(records, template="none") == ["<s>Q\n\nI[B</s>]", "<s>Q[B</s>]"]
    task = "<s>Below is an instruction that describes a task"
    request = ". Write a response that appropriately completes the request.\n\n### Instruction:\nQ\n\n"
    assert learned(records, template="alpaca") == [
        f"{task}, paired with an input that provides further context{request}### Input:\nI\n\n### Response:[B</s>]",
        f"{task}{request}### Response:[B</s>]",
    ]


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        (
            tiny.CHATML,
            "<|start|>system\nyes<|end|>\n" + "<|start|>user\nyes<|end|>\n<|start|>assistant\n[yes<|end|>]\n" * 2,
        ),
        (None, "<s>System: yes\n\n" + "User: yes\n\nAssistant:[ yes</s>]\n\n" * 2),
        (
            "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{% generation %} {{ m.content }} "
            "{{ eos_token }}{% endgeneration %}{% else %}({{ m.content }}){% endif %}{% endfor %}",
            "<s>(yes)" + "(yes)[ yes </s>]" * 2,
        ),
        (
            "{% for m in messages %}<|start|>{{ m.content }}<|end|>{% endfor %}"
            "{{ '<|start|>' if add_generation_prompt else eos_token }}",
            "<|start|>yes<|end|>" + "<|start|>yes<|end|><|start|>[yes<|end|>]" * 2 + "</s>",
        ),
    ],
    ids=["chatml", "plain", "generation tag", "closing token"],
)
def test_labels_are_on_the_assistants_turns_and_their_end(learned, own, expected):
    assert learned([{"messages": YES}], own=own) == [expected]


def test_a_token_that_spans_prompt_and_answer_is_labelled(learned):
    assert learned([{"prompt": "Q:", "completion": "A"}], template="none") == ["<s>Q[:A</s>]"]


def test_a_template_is_sandboxed_and_sees_one_date(learned):
    assert learned([PAIR], own="{{ strftime_now('%Y') }}" + tiny.CHATML)[0].startswith("2031")
    with pytest.raises(moezoo.MoezooError, match="unsafe"):
        learned([PAIR], own="{{ messages.append(1) }}")


def test_a_text_has_eos_only_at_its_true_end(learned):
    assert learned([{"text": "abc"}]) == ["[<s>abc</s>]"]
    assert learned([{"text": "abcdefg"}], max_length=4) == ["[<s>abc]", "[cdef]", "[fg</s>]"]


def test_tokens_are_used_as_given(learned):
    assert learned([{"input_ids": [2, 3, 1], "labels": [-100, 0, -100]}, {"input_ids": [2, 3]}]) == [
        "<|start|>[<s>]</s>",
        "[<|start|><|end|>]",
    ]


def test_padding_in_tokenized_records_is_dropped(learned):
    assert learned([{"input_ids": [2, 3, 1, 1], "attention_mask": [1, 1, 0, 0]}]) == ["[<|start|><|end|>]"]


def test_keys_that_the_model_will_not_see_are_named(learned, capsys):
    learned([PAIR | {"context": "C", "notes": ""}, {"instruction": "Q", "input": "I", "output": "B"}])
    assert capsys.readouterr().err.endswith("will not see these keys: 'context'.\n")


def test_long_examples_are_cut_or_left_out_and_counted(learned, capsys):
    records = [PAIR, {"prompt": "Q" * 9, "completion": "B"}, {"prompt": "Q", "completion": "B" * 9}]
    assert learned(records, template="none", max_length=5, on_long="cut") == ["<s>Q[B</s>]", "<s>Q[BBB]"]
    cut, unusable = capsys.readouterr().err.splitlines()
    assert "cut" in cut and "1 of 3" in cut and "line 3" in cut
    assert "unusable" in unusable and "1 of 3" in unusable and "line 2" in unusable
    with pytest.raises(moezoo.MoezooError, match="nothing to learn from"):
        learned(records[1:2], template="none", max_length=5, on_long="cut")


def test_long_examples_can_be_dropped(learned, capsys):
    records = [PAIR, {"prompt": "Q", "completion": "B" * 9}, {"text": "abcdef"}]
    assert learned(records, template="none", max_length=5, on_long="drop") == ["<s>Q[B</s>]", "[<s>abcd]", "[def</s>]"]
    assert "1 of 3 records dropped" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("LLAMA_2", "<s>(INST) <<SYS>>\nyes\n<</SYS>>\n\nyes (/INST)[ yes </s>]<s>(INST) yes (/INST)[ yes </s>]"),
        (
            "LLAMA_3",
            "<s><|start|>system\n\nyes<|end|>" + "<|start|>user\n\nyes<|end|><|start|>assistant\n\n[yes<|end|>]" * 2,
        ),
        ("DEEPSEEK", "<s>yes\n\n" + "User: yes\n\nAssistant:[ yes</s>]" * 2),
        (
            "GRANITE",
            "<|start|>system<|end|>yes</s>\n" + "<|start|>user<|end|>yes</s>\n<|start|>assistant<|end|>[yes</s>]\n" * 2,
        ),
    ],
)
@pytest.mark.parametrize("name", [None, "x"], ids=["framed", "turn by turn"])
def test_the_styles_of_published_templates(learned, style, expected, name):
    assert learned([{"messages": [m | {"name": name} for m in YES]}], own=getattr(templates, style)) == [expected]


@pytest.mark.parametrize(
    "record",
    [
        {"system": "yes", "conversations": [{"from": who, "value": "yes"} for who in ("human", "gpt") * 2]},
        {" Messages ": [{"Role ": f" {m['role'].upper()}", "CONTENT": "yes", "name": None} for m in YES]},
        {"messages": [m | {"content": [{"type": "text", "text": part} for part in ("y", "es")]} for m in YES]},
        {"messages": json.dumps([YES[0] | {"role": "developer"}, *YES[1:]]), "tools": "[]"},
        {"messages": str(YES), "input_ids": None},
        {"prompt": YES[:2], "completion": YES[2:]},
        {"messages": [m | {"content": [{"type": "text", "text": None, "value": "yes"}]} for m in YES]},
        {"system": "yes", "instruction": "yes", "output": "yes", "history": [["yes", "yes"]]},
        {"query": "yes", "response": "yes", "history": json.dumps(YES[:3])},
        YES,
    ],
    ids=["sharegpt", "case", "parts", "string", "pandas", "pair", "values", "history", "history of turns", "bare"],
)
def test_a_chat_in_another_spelling(learned, record):
    assert learned([record]) == learned([{"messages": YES}])


def test_numbers_keep_their_spelling_and_a_null_that_may_be_absent_is(learned):
    line = b'{"instruction": 12, "input": null, "system": NaN, "output": 1.50}\n{"prompt": true, "completion": 0}'
    assert learned(line, template="none") == ["<s>12[1.50</s>]", "<s>true[0</s>]"]


def test_recipe_keys_map_other_columns(learned):
    record = {"Ask": "Q", "reply": "B", "mood": "S", "text": "T", "log": YES, "completion": "C"}
    mapped = {"prompt_column": "ask", "completion_column": "Reply", "system_column": "mood"}
    assert learned([record], template="none", **mapped) == ["<s>SQ[B</s>]"]
    assert learned([record], template="none", prompt_column="ask") == ["<s>Q[C</s>]"]
    assert learned([record], text_column="reply") == ["[<s>B</s>]"]
    assert learned([record], messages_column="log") == learned([{"messages": YES}])
    with pytest.raises(moezoo.MoezooError, match="call for absent"):
        learned([record], text_column="absent")


TOOLS = [{"type": "function", "function": {"name": "add"}}]
OPENAI_CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"x": 1.5}'}}
OPENAI = [YES[1], {"role": "assistant", "content": None, "tool_calls": [OPENAI_CALL]}, {"role": "tool", "content": "2"}]
SHAREGPT = [("human", "yes"), ("function_call", '{"name": "add", "arguments": {"x": 1.5}}'), ("observation", "2")]


@pytest.mark.parametrize("style", ["CALLS_AS_OBJECTS", "CALLS_AS_TEXT"])
@pytest.mark.parametrize(
    "record",
    [
        {"messages": [*OPENAI, YES[2]], "tools": TOOLS},
        {
            "conversations": [{"from": f, "value": v} for f, v in (*SHAREGPT, ("gpt", "yes"))],
            "tools": json.dumps(TOOLS),
        },
    ],
    ids=["openai", "sharegpt"],
)
def test_a_tool_call_is_learned_and_its_result_is_not(learned, record, style):
    expected = 'add;user:yes</s>assistant:[add({"x": 1.5})</s>]tool:2</s>assistant:[yes</s>]'
    assert learned([record], own=getattr(templates, style)) == [expected]


def test_tools_under_templates_that_know_none(learned, capsys):
    assert learned([{"messages": OPENAI, "tools": TOOLS}], own=None) == [
        f"<s>Tools: {json.dumps(TOOLS)}\n\nUser: yes\n\nAssistant:"
        '[ <tool_call>{"name": "add", "arguments": {"x": 1.5}}</tool_call></s>]\n\nTool: 2\n\n'
    ]
    with pytest.raises(moezoo.MoezooError, match="leaves out the tool call of message 2"):
        learned([{"messages": OPENAI}])
    learned([{"messages": YES, "tools": TOOLS}])
    assert "have tools that the chat template does not show" in capsys.readouterr().err


def test_arguments_that_a_template_prints_as_they_are_stay_json(learned):
    bare = templates.CALLS_AS_OBJECTS.replace("call.function.arguments | tojson", "call.function.arguments | string")
    assert learned([{"messages": OPENAI}], own=bare) == learned([{"messages": OPENAI}], own=templates.CALLS_AS_OBJECTS)


def test_a_call_has_empty_content_unless_the_template_looks_for_none(learned):
    own = "{% for m in messages if m.reasoning_content is not none and 'x' in m.content %}{% endfor %}"
    assert "[add(" in learned([{"messages": OPENAI}], own=own + templates.CALLS_AS_OBJECTS)[0]


@pytest.mark.parametrize(
    ("own", "number"),
    [
        (tiny.CHATML.replace("in messages", "in messages if m.role != 'system'"), 1),
        (tiny.CHATML.replace("in messages", "in messages if m.role != 'tool'"), 3),
        (tiny.CHATML.replace("m.content", "m.content.split('#')[-1]"), 4),
    ],
)
def test_text_that_the_template_leaves_out_is_counted(learned, capsys, own, number):
    turns = {"system": "Be brief", "user": "Q", "tool": "R", "assistant": "why#B"}
    learned([{"messages": [{"role": role, "content": text} for role, text in turns.items()]}], own=own)
    assert f"so the model will not see it. The first is data.jsonl, line 1: message {number}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "record",
    [
        *(
            {"messages": [*YES[:2], YES[2] | flag, *YES[3:]]}
            for flag in ({"weight": 0}, {"Weight ": 0.0}, {"loss": False}, {"train": 0}, {"loss": "False", "weight": 1})
        ),
        {"prompt": YES[:-1], "completion": YES[-1:]},
        {"prompt": YES[:-1], "completion": "yes", "label": True},
    ],
)
def test_an_answer_that_is_switched_off_or_in_the_prompt_is_not_learned(learned, capsys, record):
    assert learned([record], template="none") == ["<s>yesyesyes</s>yes[yes</s>]"]
    assert not capsys.readouterr().err


def test_a_flag_that_cannot_be_honoured_is_named(learned, capsys):
    learned([{"messages": [YES[1], YES[2] | {"mood": "calm"}]}])
    assert "'mood'" in capsys.readouterr().err
    with pytest.raises(moezoo.MoezooError, match=r'"weight" of message 2 must be .* 0 or 1, not 0\.5'):
        learned([{"messages": [YES[1], YES[2] | {"weight": 0.5}]}])
    with pytest.raises(moezoo.MoezooError, match='"loss" of message 2 must be true, false or a number'):
        learned([{"messages": [YES[1], YES[2] | {"loss": "no"}]}])


def test_a_record_labelled_false_is_left_out_but_a_class_is_no_verdict(learned, capsys):
    bad = [PAIR | {"completion": "X", "label": label} for label in (False, 0, "False")]
    assert learned([*bad, PAIR, {"text": "T", "label": 0}], template="none") == ["<s>Q[B</s>]", "[<s>T</s>]"]
    assert "3 of 5 records left out" in (said := capsys.readouterr().err) and '"label" is false' in said


@pytest.mark.parametrize("key", ["completion_mask", "assistant_masks", "assistant_mask", "loss_mask", "label_mask"])
def test_a_mask_beside_tokens_says_which_are_learned(learned, key):
    record = {"input_ids": [0, 2, 3, 1, 1], key: [0, 1, 0, 1, 1], "attention_mask": [1, 1, 1, 1, 0]}
    assert learned([record, record | {"labels": [0, -100, 3, 1, 1]}]) == [
        "<s>[<|start|>]<|end|>[</s>]",
        "<s><|start|><|end|>[</s>]",
    ]
    with pytest.raises(moezoo.MoezooError, match=f'"{key}" must have a 0 or a 1 for each token'):
        learned([record | {key: [1]}])


def test_turns_that_are_calls_join_the_answer_before_them(learned):
    call, reply = ("tool_call", SHAREGPT[1][1]), ("tool_response", "2")
    turns = [
        ("user", "yes"),
        ("assistant", "Wait."),
        call,
        (call[0], f"<tool_call>{call[1]}</tool_call>"),
        reply,
        reply,
    ]
    written = f"<tool_call>{call[1]}</tool_call>"
    assert learned([[{"role": role, "content": text} for role, text in turns]], template="plain") == [
        f"<s>User: yes\n\nAssistant:[ Wait.{written * 2}</s>]\n\nTool: 2\n\nTool: 2\n\n"
    ]


def test_columns_that_only_share_a_name_with_a_chats_are_ignored(learned):
    assert learned([PAIR | {"system": False, "tools": "hammer", "history": "long"}]) == learned([PAIR])


def test_a_spelled_special_token_is_that_token_and_is_counted(learned, capsys):
    records = [PAIR, {"prompt": "Q", "completion": "a</s>b"}, {"text": "<|end|>"}]
    assert learned(records, template="none", max_length=6)[1] == "<s>Q[a</s>b</s>]"
    assert "2 of 3 records spell out a special token" in (said := capsys.readouterr().err)
    assert "line 2: '</s>'" in said
