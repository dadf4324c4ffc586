"""A record becomes the prompt that training would put before its last answer, and rewards score what follows."""

from pathlib import Path

import pytest

from moezoo.data.prompts import Prompt, read_prompts
from moezoo.errors import DataError, RewardError, UsageError
from moezoo.inference.rewards import Answer, Rewards, number
from tests import tiny


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.fixture
def read(encoder):
    def run(*records, **settings):
        return read_prompts([str(tiny.write_lines(Path("prompts.jsonl"), records))], encoder(**settings))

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
    assert first[1:] == ("Qé", None, {"tests": [1, {"a": None}]}, 1)
    assert second[1:] == (chat("Q"), "0", {"answer": 0}, 2)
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


@pytest.mark.parametrize(
    ("text", "reference", "is_right"),
    [
        ("So 3 + 4 = 7.", "3 and 4\n#### 7", True),
        ("$1,200.00", "1200", True),
        ("1, 200", "1200", False),
        ("10-4", "4", True),
        ("It is -4", "4", False),
        ("about .5", "0.50", True),
        ("none", "none", False),
        ("答案是-5", "-5", True),
        (r"\boxed{70{,}000}", "70000", True),
        ("0.00001", "1e-05", True),
        ("x-5", "5", True),
    ],
)
def test_number_compares_the_last_numbers(text, reference, is_right):
    assert number(text, reference) is is_right


FUNCTIONS = """
def length(completions, size, **others):
    return [None if limit is None else len(text) / limit for text, limit in zip(completions, size)]
def chats(prompts, completions):
    return [float(prompts[0][0]["content"] + completions[0][0]["content"])]
def answered(answer, size):
    return [len(each) for each in answer]
def raises(size, **others):
    return [1 / each for each in size]
def short(**others):
    return [0]
def nan(size, **others):
    return [each or float("nan") for each in size]
"""


def answers(*sizes):
    Path("rewards.py").write_text(FUNCTIONS)
    return [Answer(Prompt([1], "Q", size and "ab", {"size": size}, line), " ab") for line, size in enumerate(sizes, 1)]


def test_rewards_are_summed_where_they_apply():
    given = answers(2, None)
    assert Rewards(["exact", "rewards.py:length"]).score(given) == [2.5, None]
    assert Rewards("rewards.py:chats").score([Answer(Prompt([1], chat("1"), None, {}, 1), "2")]) == [12]


def test_built_in_rewards_skip_the_reasoning():
    texts = "<think>\n\n</think>\n\n7", "<think>Is it 7"
    assert Rewards(["exact", "number"]).score([Answer(Prompt([1], "Q", "7", {}, 1), text) for text in texts]) == [2, 0]


def test_a_think_block_that_the_prompt_opens_must_be_closed(encoder):
    tokenizer = encoder().tokenizer
    prompt = Prompt(tokenizer.encode("Q<think>\n"), "Q", "7", {}, 1)
    given = [Answer.of(prompt, text, (), tokenizer) for text in ("Is it 7", "Is it 8</think>7")]
    assert Rewards("number").score(given) == [0, 1]


def test_a_function_gets_the_reference_and_the_columns_of_records_in_other_steps():
    given, plain = answers(1), Prompt([1], "Q", "abc", {}, 2)
    (rewards := Rewards("rewards.py:answered")).check([given[0].prompt, plain])
    assert rewards.score([Answer(plain, "")]) == [3]


def test_a_built_in_reward_beside_a_function_must_apply_to_some_record(capsys):
    prompts, rewards = [each.prompt for each in answers(None, 1)], Rewards(["rewards.py:length", "exact"])
    rewards.check(prompts)
    assert "exact does not apply to 1 of 2 records" in capsys.readouterr().err
    with pytest.raises(DataError, match="exact needs an answer"):
        rewards.check(prompts[:1])


@pytest.mark.parametrize(
    ("name", "message"),
    [("raises", "ZeroDivisionError.*line 2"), ("short", "1 values for 2 answers"), ("nan", "NaN for .*line 2")],
)
def test_a_failing_reward_is_named_with_its_record(name, message):
    given = answers(1, 0)
    with pytest.raises(RewardError, match=f"(?i)rewards.py:{name} .*{message}"):
        Rewards(f"rewards.py:{name}").score(given)


def test_a_reward_that_cannot_be_used_is_refused():
    given = answers(None, 1)
    for name, message in {"numbers": "mean number", "no.py:f": "there is no", "rewards.py:lenght": "length"}.items():
        with pytest.raises(UsageError, match=message):
            Rewards(name)
    for answer, message in zip(given, ["needs an answer", "compares numbers"], strict=True):
        with pytest.raises(DataError, match=message):
            Rewards("number").check([answer.prompt])
