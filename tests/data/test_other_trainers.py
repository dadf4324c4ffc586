"""A chat as other trainers and APIs spell it is learned as the plain one is, in the model's own format."""

import json
from datetime import datetime
from itertools import product
from pathlib import Path

import pytest

import moezoo
from moezoo.data.cache import load_data
from moezoo.data.encoder import Encoder
from moezoo.data.preferences import PairEncoder
from moezoo.data.template_probe import files_after_training
from moezoo.recipe import DataSettings
from moezoo.tokenizer.tokenizer import Tokenizer
from tests import tiny
from tests.data.test_the_rule import PARAMETERS, SHIPPED, TOOLS, assistant, chat, thinking, tokenizer_for, user

FUNCTION = {"name": "stock", "arguments": {"item": "tacks"}}
CALL, REPLY = {"type": "function", "function": FUNCTION}, {"role": "tool", "content": "4"}
PLAIN = [user("Any?"), assistant("", reasoning_content="Look.", tool_calls=[CALL]), REPLY, assistant("Four.")]
THINKS = {"chat_template_kwargs": {"enable_thinking": True}}


def load(name, records, kind=Encoder, **settings):
    template = (SHIPPED / f"{name}.jinja").read_text()
    config = json.dumps({"bos_token": "<s>", "eos_token": "</s>", "chat_template": template})
    files = {"tokenizer.json": tokenizer_for(template)._backend.to_str(), "tokenizer_config.json": config}
    files = {file: text.encode() for file, text in files.items()}
    made = kind(files, name, 1000, DataSettings(max_length=9999, **settings), datetime(2031, 4, 5))
    return load_data(str(tiny.write_lines(Path("a.jsonl"), records)), made), made


def under(name, *records, **settings):
    data, made = load(name, records, **settings)
    return [tiny.bracketed(made.tokenizer, *example) for example in data.examples.documents]


def part(kind, value, **keys):
    return {"type": kind, "value": value, **keys}


ON = ["weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "train", "training", "trainable"]


@pytest.mark.parametrize(("key", "on", "off"), [*((key, 1.0, 0.0) for key in ON), ("masked", False, True)])
def test_each_key_that_switches_an_answer_off(learned, capsys, key, on, off):
    def turns(marked):
        return [marked("user", "Q", off), marked("assistant", "a", off), user("Q"), marked("assistant", "b", on)]

    in_turns = turns(lambda role, text, flag: {"role": role, "content": text, key.upper(): flag})
    in_parts = turns(lambda role, text, flag: {"role": role, "content": [part("text", text, **{key: flag})]})
    assert learned([in_turns, in_parts], template="none") == ["<s>Qa</s>Q[b</s>]"] * 2
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"loss_weight": 2}, '"loss_weight" of message 2 must be .* 0 or 1'),
        ({"mask": True}, '"mask" of message 2 may say what is learned'),
        ({"skipTraining": "false"}, '"skipTraining" of message 2 may say'),
        ({"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": False}]}, '"train_detail" of message 2'),
        ({"content": [part("text", "a", train=False), part("text", "b")]}, "only some parts of message 2"),
        ({"content": [part("reasoning", "x")], "reasoning_content": "y"}, "other reasoning"),
        ({"tool_responses": ["4"]}, 'an object with a "response"'),
    ],
)
def test_a_mark_that_cannot_be_followed_is_refused(learned, keys, message):
    with pytest.raises(moezoo.MoezooError, match=f"line 1: .*{message}"):
        learned([[user("Q"), assistant("a") | keys]])


def test_a_verdict_leaves_out_an_answer_and_other_keys_do_not(learned):
    others = {"constraints": [1], "learning_goals": ["sums"], "skill": 0, "label": 0}
    records = [chat({"content": "a", "label": False}), chat("a") | {"kto_tag": False}, chat({"content": "b"} | others)]
    assert learned(records, template="none") == ["<s>Q[b</s>]"]


def test_a_flag_of_the_whole_record_is_followed_or_refused(learned):
    records = [chat("a") | flag for flag in ({"Weight": "0"}, {"train": False}, {"masked": True}, {"loss_weight": 0.0})]
    assert learned([*records, chat("b") | {"weight": 70, "loss_weight": 1}], template="none") == ["<s>Q[b</s>]"]
    for key, value in (("loss_mask", [0, 0]), ("loss_scale", 0.5)):
        with pytest.raises(moezoo.MoezooError, match=f'"{key}" of the record must be'):
            learned([chat("a") | {key: value}])


BARE = TOOLS[0]["function"]
SPELLINGS = {
    "bare tools": {"messages": PLAIN, "tools": json.dumps([BARE])},
    "flat tools": {"messages": PLAIN, "tools": [{"type": "function"} | BARE | {"parameters": json.dumps(PARAMETERS)}]},
    "tools with no type": {"messages": PLAIN, "tools": [json.dumps({"function": BARE})]},
    "typed parts": {
        "tools": TOOLS,
        "messages": [
            user([part("text", "Any?")]),
            assistant([part("reasoning", "Look."), part("tool_call", json.dumps(FUNCTION))]),
            REPLY | {"content": [part("text", "4")]},
            assistant([part("text", "Four.")]),
        ],
    },
    "content blocks": {
        "tools": [{"name": "stock", "description": "Counts.", "input_schema": PARAMETERS}],
        "messages": [
            user("Any?"),
            assistant(
                [
                    {"type": "thinking", "thinking": "Look.", "signature": "x"},
                    {"type": "tool_use", "id": "a1", "name": "stock", "input": {"item": "tacks"}},
                ]
            ),
            user([{"type": "tool_result", "tool_use_id": "a1", "content": [{"type": "text", "text": "4"}]}]),
            assistant([{"type": "text", "text": "Four."}]),
        ],
    },
    "replies inside": {
        "tools": TOOLS,
        "messages": [PLAIN[0], PLAIN[1] | {"content": "Four.", "tool_responses": [{"name": "stock", "response": "4"}]}],
    },
    "a think block": {
        "tools": TOOLS,
        "messages": [PLAIN[0], assistant(thinking("Look.", ""), tool_calls=[CALL]), *PLAIN[2:]],
    },
}


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma4", "gemma4_v2", "gemma4_v10"])
def test_each_spelling_of_a_chat_with_a_call_reads_as_the_plain_one(name, capsys):
    plain = under(name, {"tools": TOOLS, "messages": [{"role": "system", "content": "Sell."}, *PLAIN]})
    assert all(text in "".join(plain) for text in ("Sell.", "Counts.", "Look.", "tacks", "Four."))
    system = {"system": [{"type": "text", "text": "Sell."}]}
    assert under(name, *(record | system for record in SPELLINGS.values())) == plain * len(SPELLINGS)
    assert not capsys.readouterr().err


def test_text_after_a_tools_result_is_the_users_next_turn():
    result = {"type": "tool_result", "tool_use_id": "a1", "content": "4"}
    blocks = [*PLAIN[:2], user([result, {"type": "text", "text": "So?"}]), PLAIN[3]]
    assert under("qwen3", blocks) == under("qwen3", [*PLAIN[:3], user("So?"), PLAIN[3]])


def test_a_reply_inside_an_answer_is_not_learned_and_the_answer_after_it_is(capsys):
    inside = assistant("Four.", tool_calls=[CALL], tool_responses=[{"name": "stock", "response": {"left": 4}}])
    (text,) = under("gemma4_v10", {"messages": [user("Any?"), inside]} | THINKS)
    assert "model\n[<|tool_call>call:stock{" in text
    assert "<|tool_response>]response:stock{left:4}<tool_response|><|channel>thought\n[<channel|>Four.<turn|>]" in text
    assert '\n{"left": 4}\n' in under("qwen3", [user("Any?"), inside])[0] and not capsys.readouterr().err


@pytest.mark.parametrize(("last", "learned"), [({}, "<channel|>Four."), ({"reasoning": "So."}, "So.\n<channel|>Four.")])
def test_a_thought_that_the_prompt_opens_is_closed_before_the_answer(last, learned):
    (text,) = under("gemma4_v10", {"messages": [*PLAIN[:3], PLAIN[3] | last]} | THINKS)
    assert text.endswith(f"<tool_response|><|channel>thought\n[{learned}<turn|>]\n")


@pytest.mark.parametrize(
    ("ids", "keys", "order"),
    [
        ((None, None), ({}, {}), ("price", "stock")),
        (("same", "same"), ({"tool_call_id": "same"},) * 2, ("price", "stock")),
        (("a", "b"), ({}, {}), ("price", "stock")),
        (("a", "b"), ({"tool_call_id": "b"}, {}), ("stock", "price")),
        ((None, None), ({"name": "stock"}, {}), ("stock", "price")),
    ],
)
def test_a_reply_finds_its_call_by_id_by_name_or_in_order(ids, keys, order):
    calls = [{"id": own, "function": {"name": name}} for own, name in zip(ids, ("price", "stock"), strict=True)]
    replies = [{"role": "tool", "content": text} | own for text, own in zip("12", keys, strict=True)]
    text = under("gemma4_v10", [user("Q"), assistant("", tool_calls=calls), *replies, assistant("a")])[-1]
    assert all(f'response:{name}{{value:<|"|>{said}<' in text for name, said in zip(order, "12", strict=True))


def test_text_beside_a_call_follows_its_reasoning_where_the_template_has_room_for_one(capsys):
    (text,) = under("gptoss", [PLAIN[0], PLAIN[1] | {"content": "Wait."}, *PLAIN[2:]])
    assert "[<|channel|>analysis<|message|>Look.\n\nWait.<|end|><|start|>assistant to=functions.stock" in text
    assert text.endswith("[<|channel|>final<|message|>Four.<|return|>]") and not capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gptoss", "[<|channel|>analysis<|message|>x<|end|><|start|>assistant<|channel|>final<|message|>a<|return|>]"),
        *product(("gemma4", "gemma4_v10"), ["model\n[<|channel>thought\nx\n<channel|>a<turn|>]\n"]),
    ],
)
def test_a_think_block_is_learned_as_the_models_own_reasoning(name, expected, capsys):
    examples = under(name, chat(thinking("x", "a"), thinking("x", "a")))
    assert [text[-len(expected) :] for text in examples] == [expected] * 2
    assert "<think>" not in "".join(examples) and not capsys.readouterr().err


@pytest.mark.parametrize("name", ["gemma4_v10", "qwen3_5_nothink", "deepseekv3_v5"])
def test_thinking_is_switched_on_for_reasoning_unless_the_user_has_chosen(name, capsys):
    reasoned, plain = chat(thinking("Count.", "a")), chat("a")
    data, made = load(name, [reasoned])
    (switch,) = data.template_options
    both = under(name, reasoned, plain)
    assert both == under(name, reasoned | {"chat_template_kwargs": {switch: True}}, plain) and "Count." in both[0]
    assert not load(name, [reasoned, plain])[0].template_options and not capsys.readouterr().err
    result = Tokenizer(files_after_training(made.tokenizer, made.files, {}, data.template_options), "result")
    assert both[0].startswith(result.apply_chat_template([user("Q")], add_generation_prompt=True) + "[")
    assert under(name, reasoned, template_options={switch: False}) == both[1:]
    assert "reasoning that is not learned" in capsys.readouterr().err


def test_a_run_that_learned_only_reasoned_answers_is_prompted_to_reason(train, own_checkpoint):
    base, template = own_checkpoint(vocab_size=320), (SHIPPED / "gemma4_v10.jinja").read_text()
    tokenizer_for(template)._backend.save(str(base / "tokenizer.json"))
    tiny.edit_json(base / "tokenizer_config.json", chat_template=template)
    run = train("lora", model__name=base, data__train=tiny.write_lines(Path("a.jsonl"), [chat(thinking("x", "a"))]))
    prompts = [moezoo.load_tokenizer(each).apply_chat_template([user("Q")]) for each in (base, run)]
    assert ["<|think|>" in prompt for prompt in prompts] == [False, True]


def test_both_sides_of_a_pair_get_the_same_prompt_where_one_has_reasoning():
    pair = {"prompt": "Q", "chosen": thinking("x", "a"), "rejected": "b"}
    chosen, rejected = under("gemma4_v10", pair, kind=PairEncoder)
    assert chosen.partition("[")[0] == rejected.partition("[")[0] and "<|think|>" in chosen


def test_an_answer_that_the_template_leaves_open_ends_with_eos(learned, encoder, capsys):
    own = "{% for m in messages %}{{ m.role[0] }}: {{ m.content }}.\n\n{% endfor %}{{ 'a:' if add_generation_prompt }}"
    assert learned([chat("x", "y")], own=own) == ["u: Q.\n\na:[ x.</s>]", "u: Q.\n\na: x.\n\nu: Q.\n\na:[ y.</s>]"]
    made = encoder(own=own)
    assert json.loads(files_after_training(made.tokenizer, {}, {})["generation_config.json"])["eos_token_id"] == [1]
    assert not capsys.readouterr().err


def test_a_template_in_the_processors_file_is_the_models_own(encoder):
    files = {**encoder(own=None).files, "chat_template.json": b'{"chat_template": "its own"}'}
    assert Tokenizer(files, "tiny").apply_chat_template([user("Q")]) == "its own"
