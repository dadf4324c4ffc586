"""A record becomes the prompt that training would put before its last answer."""

import json
from pathlib import Path

import pytest

from moezoo.data.cache import load_data
from moezoo.data.prompts import PromptEncoder, prompts_in
from moezoo.errors import DataError
from tests import tiny


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.fixture
def read(encoder):
    def run(*records, **settings):
        file = tiny.write_lines(Path("prompts.jsonl"), records)
        return prompts_in(load_data(str(file), PromptEncoder.like(encoder(**settings))).examples)

    return run


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q", "completion": "A"},
        {"question": "Q", "answer": "A", "system": "S"},
        {"instruction": "Q", "input": "I", "output": "A", "history": [["P", "R"]]},
        {"messages": chat("P", "R", "Q", "A")},
        {"prompt": chat("Q"), "completion": chat("", "A")[1:]},
    ],
)
def test_a_prompt_is_the_training_example_up_to_its_last_answer(read, learned, encoder, record):
    (prompt,), (example,) = read(record), learned([record])
    assert encoder().tokenizer.decode(prompt.ids) == example.rpartition("[")[0].replace("[", "").replace("]", "")
    assert prompt.answer == "A"


def test_records_keep_their_order_their_form_and_their_other_keys(read):
    records = [
        {"prompt": "Qé", "tests": [1, {"a": None}]},
        {"messages": chat("Q"), "answer": 0},
        {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]},
    ]
    first, second, third = read(*records)
    assert first[1:] == ("Qé", None, {"tests": [1, {"a": None}]}, 1, None)
    assert second[1:] == (chat("Q"), "0", {"answer": 0}, 2, None)
    assert (third.ids, third.line) == ([5, 6], 3)


@pytest.mark.parametrize("asked", ["problem", "instruction", "text"])
def test_a_source_beside_a_question_is_only_a_column(read, asked):
    tagged, translated = read({"source": "amc", asked: "Q", "target": None}, {"source": "Q", "target": "A"})
    assert (tagged.prompt, tagged.columns, translated.prompt) == ("Q", {"source": "amc", "target": None}, "Q")


def test_a_bad_answer_or_a_bare_call_is_no_reference(read):
    calls = [{"type": "function", "function": {"name": "f", "arguments": {}}}]
    turns = {"role": "assistant", "content": "A", "weight": 0}, {"role": "assistant", "tool_calls": calls}
    marked = {"prompt": "Q", "completion": "A", "label": 0}, {"messages": chat("Q", "A"), "label": False}
    prompts = read(*marked, *({"messages": [*chat("Q"), turn]} for turn in turns))
    assert [prompt.answer for prompt in prompts] == [None] * 4
    assert prompts[-1].columns == {"tool_calls": calls}


def test_a_column_is_the_reference_if_it_is_a_label_or_the_chat_has_none(read):
    assert read({"question": "Q", "label": False}, completion_column="label")[0].answer.lower() == "false"
    assert read({"messages": [*chat("Q"), {"role": "assistant", "content": ""}], "answer": "42"})[0].answer == "42"


def test_a_named_column_is_the_reference_even_after_a_chats_answer(read):
    assert read({"messages": chat("Q", "long"), "final": "42"}, completion_column="final")[0].answer == "42"


def test_a_prompt_is_never_cut(read):
    records = [{"prompt": "Q"}, {"prompt": "long " * 100}]
    with pytest.raises(DataError, match=r"line 2: the prompt has \d+ tokens"):
        read(*records, max_length=50)
    assert len(read(*records, max_length=50, on_long="drop")) == 1


def test_a_reference_is_found_inside_an_object(read):
    record = {"prompt": chat("Q"), "reward_model": {"style": "rule", "ground_truth": "4"}, "extra_info": {"Sum": 5}}
    assert read(record)[0].answer == "4"
    assert read(record | {"reward_model": json.dumps(record["reward_model"])})[0].answer == "4"
    assert read(record, completion_column="extra_info.sum")[0].answer == "5"
    assert read(record | {"a.b": "6"}, completion_column="a.b")[0].answer == "6"


def test_a_tokenized_reference_is_its_answer_alone(read, encoder):
    asked, answered = (encoder().tokenizer.encode(text) for text in ("Q", "<think>5</think>4<|end|>"))
    assert read({"input_ids": asked + answered, "labels": [-100] * len(asked) + answered})[0].answer == "4"
