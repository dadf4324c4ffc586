"""Metrics score an answer alone, and a function of the user's is called as TRL calls it, whatever it then does."""

import itertools
import json
import signal
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from moezoo import cli
from moezoo.data.prompts import Prompt, Prompts, each_prompt
from moezoo.data.replies import Parser
from moezoo.errors import DataError, RewardError, UsageError
from moezoo.inference import rewards
from moezoo.inference.matching import number
from moezoo.inference.rewards import Answer, Rewards, Scoring
from tests import tiny
from tests.data.test_the_rule import tokenizer_for

TOKENIZER = tokenizer_for(tiny.CHATML + "{# <tool_call></tool_call> #}")


def answer(text, reference=None, prompt="Q", columns=None, line=1, asked="Q"):
    record = Prompt(TOKENIZER.encode(asked), prompt, reference, columns or {}, line)
    return Answer.of(record, TOKENIZER.encode(text), Parser(TOKENIZER, {}))


def scorer(source, name="f"):
    Path("own.py").write_text(source)
    return Rewards(f"own.py:{name}")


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
        ("1/4", "3/4", False),
        ("1/4", "0.25", True),
        ("1/4", "4", False),
        (r"It is $-\dfrac{1}{4}$.", r"\frac{-2}{8}", True),
        (r"\frac14", r"\frac{3}{4}", False),
        (r"2\frac{1}{2}", "2 1/2", True),
        ("2\u00bd cups", "2.5", True),
        (r"\boxed{3}, no: \boxed{\frac{1}{2}}, in 7 steps", r"So \boxed{0.5} by rule 9.", True),
        (r"\boxed{x} after 7 steps", "7", False),
        (r"\boxed{x_1 = 5}", "5", True),
        (r"\boxed{(1, 2)}", r"\boxed{(3, 2)}", False),
        (r"\boxed{12 \text{ cm}^2}", "12", True),
        (r"2\sqrt{3}", r"5\sqrt{3}", False),
        (r"\frac{\sqrt{3}}{2}", r"\dfrac{\sqrt 3}{2}", True),
        (r"4\pi", "4", False),
        (r"3 \times 10^{5}", "300,000", True),
        ("2^10", "10", False),
        ("at 3:45", "2:45", False),
        ("-$5", "-5", True),
        ("1/0", "2/0", False),
        ("9" * 5000, "9" * 5000 + ".0", True),
    ],
    ids=lambda value: str(value)[:20],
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
    return [answer(" ab", "ab" if size else None, "Q", {"size": size}, line) for line, size in enumerate(sizes, 1)]


def test_exact_takes_either_form_of_an_accent_and_never_a_cut_thought():
    assert Rewards("exact").score([answer("caf\u00e9", "cafe\u0301"), answer("<think>a", "<think>b")]) == [1, 0]


def test_rewards_are_summed_where_they_apply():
    given = answers(2, None)
    assert Rewards(["exact", "rewards.py:length"]).score(given) == [2.5, None]
    assert Rewards("rewards.py:chats").score([answer("2", prompt=[{"role": "user", "content": "1"}])]) == [12]


def test_built_in_rewards_skip_the_reasoning():
    texts = "<think>\n\n</think>\n\n7", "<think>Is it 7"
    assert Rewards(["exact", "number"]).score([answer(text, "7") for text in texts]) == [2, 0]


def test_a_think_block_that_the_prompt_opens_must_be_closed():
    given = [answer(text, "7", asked="Q<think>\n") for text in ("Is it 7", "Is it 8</think>7")]
    assert Rewards("number").score(given) == [0, 1]


def test_a_function_gets_the_reference_and_the_columns_of_records_in_other_steps():
    given, plain = answers(1), answer("", "abc")
    (function := Rewards("rewards.py:answered")).check([given[0].prompt, plain.prompt])
    assert function.score([plain]) == [3]


def test_checking_a_file_keeps_its_prompts_mapped():
    record = json.dumps(["Q", "4", {}, 1]).encode().ljust(20)
    one = np.concatenate([[500], np.arange(1000, 2000), [5], np.frombuffer(record, np.int32)], dtype=np.int32)
    examples = Prompts.in_order(np.tile(one, 200), np.full(200, 500), np.zeros(200, np.int64))
    tracemalloc.start()
    Rewards("number").check(each_prompt(examples))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * examples.tokens


def test_a_built_in_reward_beside_a_function_must_apply_to_some_record(capsys):
    prompts, both = [each.prompt for each in answers(None, 1)], Rewards(["rewards.py:length", "exact"])
    both.check(prompts)
    assert "exact does not apply to 1 of 2 records" in capsys.readouterr().err
    with pytest.raises(DataError, match="exact needs an answer"):
        both.check(prompts[:1])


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
    for each, message in zip(given, ["needs an answer", "compares numbers"], strict=True):
        with pytest.raises(DataError, match=message):
            Rewards("number").check([each.prompt])


def test_a_reference_that_is_a_call_is_compared_as_one():
    right, wrong = (f'<tool_call>{{"name": "f", "arguments": {{"a": {a}}}}}</tool_call>' for a in (1, 2))
    given = [answer(text, right) for text in (f"<think>So.</think>{right}", wrong, "")]
    assert Rewards("exact").score(given) == [1, 0, 0]


def test_a_function_gets_all_of_trls_keywords():
    function = scorer(
        "def f(prompts, completions, **kwargs):\n"
        "    state = kwargs['trainer_state']\n"
        "    kwargs['log_metric']('share', state.global_step / state.max_steps)\n"
        "    kwargs['log_extra']('text', completions)\n"
        "    return (len(ids) for ids in kwargs['completion_ids'])\n"
    )
    assert function.score([answer("ab"), answer("c")], scoring := Scoring(2, 8)) == [2, 1]
    assert (scoring.metrics, scoring.columns) == ({"share": [0.25]}, {"text": ["ab", "c"]})


def test_a_column_comes_as_it_is_spelled_and_in_lower_case():
    function = scorer("def f(size, Size, answer):\n    return [size[0] + Size[0] + answer[0]]\n")
    assert function.score([answer("a", "4", columns={"Size": 1, "Answer": 4})]) == [6]


def test_async_functions_run_together_and_always_on_one_loop():
    Path("own.py").write_text(
        "import asyncio\nloops, meeting = set(), asyncio.Barrier(2)\n"
        "async def f(**_):\n    loops.add(asyncio.get_running_loop())\n"
        "    await asyncio.wait_for(meeting.wait(), 60)\n    return [len(loops)]\n"
        "class Judge:\n    async def __call__(self, completions):\n        return await f()\ng = Judge()\n"
    )
    both = Rewards(["own.py:f", "own.py:g"])
    assert [both.score([answer("a")]) for _ in range(2)] == [[2], [2]]


@pytest.mark.parametrize("kind", ["", "async "])
def test_a_function_that_exits_is_named_and_the_next_call_works(kind):
    function = scorer(f"import sys\n{kind}def f(completions):\n    return [int(completions[0]) or sys.exit(0)]\n")
    with pytest.raises(RewardError, match=r"own.py:f called exit\(0\)"):
        function.score([answer("0")])
    assert function.score([answer("3")]) == [3]


def test_a_file_that_exits_is_refused():
    with pytest.raises(UsageError, match=r"own\.py raised SystemExit"):
        scorer("raise SystemExit")


def test_a_signal_during_a_function_keeps_its_status():
    function = scorer("import signal\ndef f():\n    signal.raise_signal(signal.SIGTERM)\n")
    before = signal.signal(signal.SIGTERM, cli._exit_on)
    try:
        with pytest.raises(SystemExit, match="143"):
            function.score([answer("a")])
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize(
    ("seconds", "most_calls", "where"), [(0, 8, "on the record on line 45 "), (5, 1, "on 64 answ")]
)
def test_the_search_for_a_failing_record_is_bounded(monkeypatch, seconds, most_calls, where):
    function = scorer("def f(size):\n    print(file=open('calls', 'a'))\n    return [1 / each for each in size]\n")
    monkeypatch.setattr(rewards, "time", SimpleNamespace(monotonic=itertools.count(0, seconds).__next__))
    with pytest.raises(RewardError, match=where):
        function.score([answer("a", columns={"size": line - 45}, line=line) for line in range(1, 65)])
    assert len(Path("calls").read_text()) <= most_calls


def test_a_function_has_a_working_directory_of_its_own():
    here = Path.cwd()
    Path("a/b").mkdir(parents=True)
    function = scorer("import os\nos.chdir('a')\ndef f():\n    os.chdir('b')\n    os.rmdir('../b')\n    return [1]\n")
    assert Path.cwd() == here and function.score([answer("a")]) == [1] and Path.cwd() == here


def test_a_spawned_worker_can_import_the_function(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("spawning_reward.py").write_text("def f():\n    return [float(__name__ == 'spawning_reward')]\n")
    assert Rewards("spawning_reward.py:f").score([answer("a")]) == [1]
