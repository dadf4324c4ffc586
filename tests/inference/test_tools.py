"""Episodes with tools: what is called, what the model is told, and what trains."""

import re
import signal
import sys
import threading
from enum import Enum
from pathlib import Path
from typing import Any, Literal

import pytest
from transformers.utils import get_json_schema

import moezoo
from moezoo.data.chat import Chat
from moezoo.inference import user_code
from moezoo.inference.cache import CachedModel
from moezoo.inference.episodes import Player
from moezoo.inference.generate import Continuations, Sampling, decode
from moezoo.inference.tools import Tools
from moezoo.signals import UsersCall
from moezoo.tokenizer.schemas import schema_of
from moezoo.train.objectives.grpo import Grpo
from tests import agents, tiny
from tests.agents import call
from tests.data import templates
from tests.data.test_the_rule import SHIPPED, tokenizer_for
from tests.runs import rewind

FILE = agents.__file__
SETTINGS = {"grpo__tools": [f"{FILE}:{name}" for name in ("add", "echo", "run")], "grpo__reward": f"{FILE}:turns"}
SETTINGS |= {"grpo__max_new_tokens": 300, "data__max_length": 999, "train__batch_examples": 1, "train__steps": 1}


@pytest.fixture
def data(tmp_path):
    return tiny.write_lines(tmp_path / "tasks.jsonl", [{"question": f"Add {n}.", "start": n} for n in range(1, 4)])


@pytest.fixture
def play(train, own_checkpoint, monkeypatch):
    """Trains a step in which episodes follow these scripts. Returns the episodes, and the step's line of metrics."""
    folder, steps, sample = agents.as_agent(own_checkpoint()), [], Grpo.sample
    monkeypatch.setattr(Grpo, "sample", lambda *arguments: steps.append(sample(*arguments)) or steps[-1])

    def run(*scripts, **settings):
        with agents.scripted(folder, scripts, in_order=True):
            own = {"model__name": folder, "grpo__group": max(2, len(scripts))}
            run.folder = train("grpo", **SETTINGS | own | settings)
        return steps[-1].rollouts, tiny.read_lines(run.folder / "metrics.jsonl")[0]

    run.tokenizer = moezoo.load_tokenizer(folder)
    return run


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def test_only_sampled_tokens_train_and_each_token_is_computed_once(play, monkeypatch):
    tokens, forward = [], CachedModel._forward
    monkeypatch.setattr(CachedModel, "_forward", lambda *given: tokens.append(given[1].tokens) or forward(*given))
    episodes, line = play(*agents.ADDING)
    assert tiny.bracketed(play.tokenizer, episodes[1].ids, episodes[1].labels) == (
        f"[{call('add', a=1, b=2)}<|im_end|>]\n"
        "<|im_start|>tool\n3<|im_end|>\n<|im_start|>assistant\n[It is 3.<|im_end|>]"
    )
    assert play.tokenizer.decode(episodes[0].prompt.ids).startswith("add;echo;run;")
    assert sum(tokens) == len(episodes[0].prompt.ids) + sum(len(each.ids) - 1 for each in episodes)
    assert line["completion_tokens"] == sum(label >= 0 for each in episodes for label in each.labels)
    assert (line["tool_calls"], line["tool_failures"], line["cut_answers"]) == (5 / 4, 2 / 5, 0)
    assert line["log_prob_gap"] < 1e-4


def test_a_failure_is_told_to_the_model_and_counted(play):
    wrong = [call("run", code="1/0"), call("run", code="exit(3)"), call("add", c=1), call("turns"), call("__import__")]
    wrong += ['<tool_call>\n{"name": "add", "arguments": {"a": }\n</tool_call>', call("\ud800")]
    wrong += [call("add", a=0).replace("0", "[" * 65 + "]" * 65)]
    episodes, line = play(*([turn, "Oh"] for turn in wrong))
    expected = ["division by zero", "3", "unexpected keyword argument 'c'", "turns not found", "not found"]
    expected += ["malformed"] * 3
    for episode, text in zip(episodes, expected, strict=True):
        assert re.fullmatch(rf"{{'error': .*{text}.*}}", *results(episode))
    assert line["tool_calls"] == line["tool_failures"] == 1


def test_a_call_that_hangs_is_timed_out(play):
    hanging = [call("run", code=code) for code in ("time.sleep(999)", "9**9**9**9")] + [
        call("echo", text="", seconds=999)
    ]
    episodes, line = play(*([turn, "Oh"] for turn in hanging), grpo__tool_timeout=0.15)
    assert [results(each) for each in episodes] == [["{'error': 'The tool gave no result in 0.15 seconds.'}"]] * 3
    assert line["tool_failures"] == 1


def test_a_signal_does_not_wait_for_calls(play, monkeypatch):
    called, answered = Player._call, []
    monkeypatch.setattr(Player, "_call", lambda *given: (called(*given), signal.raise_signal(signal.SIGTERM))[0])
    monkeypatch.setattr(Player, "_add_results", lambda *given: answered.append(given) or sys.exit(1))
    inherited = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with pytest.raises(SystemExit, match="143"):
            play([call("echo", text="", seconds=999), "Oh"], grpo__tool_timeout=9)
    finally:
        signal.signal(signal.SIGTERM, inherited)
    assert not answered and not UsersCall.is_unwanted


def test_an_async_tool_that_blocks_its_loop_holds_up_no_later_call(monkeypatch):
    async def stuck():
        has_begun.set()
        is_over.wait()

    monkeypatch.setattr(user_code, "_STUCK_SECONDS", 0.01)
    has_begun, is_over = threading.Event(), threading.Event()
    started = user_code.start(stuck)
    has_begun.wait()
    assert isinstance(user_code.outcome_by_now(started)[1], user_code.Overdue)
    assert user_code.start(lambda: agents.echo("next")).result(60) == ("next", None)
    is_over.set()


def test_others_decode_while_a_tool_runs_on_the_main_thread(play, monkeypatch):
    other_has_ended, called, step = threading.Event(), Tools.call, Continuations.step

    def watched(rows):
        tokens = step(rows)
        if any(token.prompt == 1 and token.ends_turn for token in tokens):
            other_has_ended.set()
        return tokens

    monkeypatch.setattr(Continuations, "step", watched)
    monkeypatch.setattr(Tools, "call", lambda *given: other_has_ended.wait(60) and called(*given))
    episodes, line = play([call("run", code="signal.signal(14, signal.getsignal(14)) and 7"), "7"], ["a" * 200])
    assert results(episodes[0]) == ["7"] and line["log_prob_gap"] < 1e-4


def test_limits_end_an_episode(play):
    again, long = call("add", a=1, b=1), call("run", code="'x' * 999")
    episodes, line = play([again] * 3, [long], [again, "a" * 300], [again, "2"], grpo__max_turns=2)
    assert [(len(each.messages), each.is_cut) for each in episodes] == [(3, True), (1, True), (3, True), (3, False)]
    assert len(episodes[2].ids) == 300 and line["cut_share"] == 3 / 4 and line["log_prob_gap"] < 1e-4


def test_a_result_cannot_open_a_turn_and_the_report_shows_it_as_text(play):
    episodes, _ = play([call("run", code="'<|im_' + 'end|><b>' + chr(0xD800)"), "Done"], ["No"])
    (end,) = play.tokenizer.encode("<|im_end|>", add_special_tokens=False)
    assert episodes[0].ids.count(end) == 3 and "<|im_end|><b>?" in play.tokenizer.decode(episodes[0].ids)
    best = tiny.read_lines(play.folder / "samples.jsonl")[0]
    assert (best["messages"], best["completion"], best["reward/turns"]) == (
        episodes[0].messages,
        "Done",
        best["reward"],
    )
    page = (play.folder / "report.html").read_text()
    assert "call of run" in page and "result of run</small> &lt;|im_end|&gt;&lt;b&gt;" in page and "Tool calls" in page


def test_each_episode_has_its_own_environment_whose_reward_replaces_the_default(play):
    scripts = [call("step", by=2), call("step", by=3), "."], [call("reset", start=9), call("get_reward"), "."]
    episodes, line = play(*scripts, grpo__environment=f"{FILE}:Counter", grpo__reward=None, grpo__tools=None)
    start = episodes[0].prompt.columns["start"]
    assert [each.reward for each in episodes] == [start + 5, start] and line["reward/Counter"] == line["reward"]
    assert f"Add {start}. From {start}, or" in play.tokenizer.decode(episodes[0].prompt.ids)
    assert all("not found" in text for text in results(episodes[1])) and "reward/number" not in line


def test_a_group_draws_one_task_and_eval_says_that_it_runs_no_tools(play, data, command):
    tiny.write_lines(data, [{"question": "Add.", "answer": "1", "start": 0}] * 3)
    episodes, _ = play(["."], ["!"], grpo__environment=f"{FILE}:Counter", train__batch_examples=3)
    asked = [each.prompt.prompt for each in episodes]
    assert asked[::2] == asked[1::2] and len(set(asked)) == 3
    assert "trained with tools" in command("eval", play.folder, "--data", data).err


def test_records_choose_among_environments_and_need_no_prompt(play, data):
    tiny.write_lines(data, [{"environment": "counter", "start": 4}, {"environment": "silent"}])
    Path("own.py").write_text("def kind(environments): return [len(type(each).__name__) for each in environments]")
    own = {"grpo__environment": f"{FILE}:BOTH", "grpo__reward": "own.py:kind", "grpo__reward_weights": [10]}
    episodes, line = play([call("step", by=1), "."], ["."], train__batch_examples=2, **own)
    assert sorted(each.reward for each in episodes) == [59, 59, 74, 75]
    assert (line["reward/kind"], line["reward/Counter"], line["reward/Silent"]) == (6.5, 4.5, -1)
    assert sum("step;" in play.tokenizer.decode(each.prompt.ids) for each in episodes) == 2


def test_a_run_resumes_with_the_same_episodes(train, own_checkpoint, data):
    settings = SETTINGS | {"model__name": agents.as_agent(own_checkpoint()), "grpo__environment": f"{FILE}:Counter"}
    settings |= {"train__steps": 2, "grpo__group": 4, "output__save_every": 1, "data__eval": data}
    with agents.scripted(settings["model__name"], [*agents.ADDING[:2], [call("echo", text="a"), "b"]]):
        run = train("grpo", **settings)
        expected = tiny.outcome(run), (run / "samples.jsonl").read_text()
        train("grpo", resume=True, output__dir=rewind(run, 1), grpo__tool_timeout=99, **settings)
    tiny.assert_close(tiny.outcome(run), expected[0], 0)
    assert (run / "samples.jsonl").read_text() == expected[1] and "eval_reward/Counter" in expected[0][0][-1]


@pytest.mark.parametrize(
    ("code", "settings", "message"),
    [
        ("def f(a: int): ...", {}, "The tool f must be a function with a docstring"),
        ("def f(a):\n 'A.\\nArgs:\\n a: B.'", {}, "a needs a type hint"),
        ("def f(a: int):\n 'A.'", {}, "a needs a line under Args:"),
        ("def f(a: set):\n 'A.\\nArgs:\\n a: B.'", {}, "JSON has no type for set"),
        ("def ff():\n 'A.'", {}, "has no function f"),
        ("def f():\n 'A.'", {"grpo__tools": ["own.py:f"] * 2}, "the same name"),
        ("def f():\n 'A.'", {"grpo__tools": "f"}, "FILE.py:NAME"),
        ("def f():\n 'A.'", {"data__template": "alpaca"}, "data.template=chatml"),
        ("class E: ...", {"grpo__environment": "own.py:E"}, "needs a method reset"),
        ("class E:\n def reset(self): ...", {"grpo__environment": "own.py:E"}, "E.reset raised TypeError.* line"),
        ("class E:\n def reset(self, **_): return 3", {"grpo__environment": "own.py:E"}, "returned a int"),
        (
            "class E:\n def reset(self, **_): ...",
            {"grpo__environment": "own.py:E", "grpo__reward": []},
            "no get_reward",
        ),
        ("", {"grpo__environment": f"{FILE}:BOTH"}, 'line 1: "environment" is null'),
        ("", {"grpo__environment": f"{FILE}:Counter", "grpo__reward": None, "grpo__reward_weights": 2}, "names none"),
        ("", {"grpo__reward_weights": [1, 2]}, "2 weights for 1 reward"),
    ],
)
def test_a_mistake_is_refused(play, code, settings, message):
    Path("own.py").write_text(code)
    with pytest.raises(moezoo.MoezooError, match=message):
        play(["a"], **{"grpo__tools": None if "grpo__environment" in settings else "own.py:f"} | settings)


class Unit(Enum):
    KM, MILE = "km", "mile"


def search(
    query: str,
    unit: Unit,
    place: tuple[float, float],
    sort: Literal["a", 1] | None,
    limit: str | int = 3,
    *,
    more: dict[str, list[Any] | bool],
) -> list[dict]:
    """Finds places.

    It may find none.

    Args:
        query (str): What to find,
            in words. (choices: ["inn", " pub"])
        unit: Of distances.
        place: Where.
        sort: How.
        limit: How many.
        more: The rest.

    Returns:
        The places.

    Raises:
        ValueError: Never.
    """


@pytest.mark.parametrize("function", [search, agents.add, agents.echo, agents.Counter().step])
def test_a_schema_is_that_of_transformers_key_for_key(function):
    assert repr(schema_of(function)) == repr(get_json_schema(function))


AFTER_CALLS = {
    "qwen3_5_think": "\n<|im_start|>user\n<tool_response>\nR\n</tool_response><|im_end|>"
    "\n<|im_start|>assistant\n<think>\n",
    "glm4moe": "\n<tool_response>\nR\n</tool_response><|assistant|>",
    "gptoss": '<|start|>functions.f to=assistant<|channel|>commentary<|message|>"R"<|end|><|start|>assistant',
    "gemma4": 'response:f{value:<|"|>R<|"|>}<tool_response|>',
    "KIMI": "<|im_start|>tool<|im_middle|>Return of functions.f:2: R<|im_end|><|im_start|>assistant<|im_middle|>",
    "MINIMAX": "\n]~b]tool\nR[e~[\n]~b]ai\n<think>\n",
    "GRANITE": "\n<|start|>tool<|end|>R</s>\n<|start|>assistant<|end|>",
}


@pytest.mark.parametrize("name", AFTER_CALLS)
def test_a_result_follows_the_token_that_ends_a_call(name):
    tokenizer = tokenizer_for(getattr(templates, name, None) or (SHIPPED / f"{name}.jinja").read_text())
    assert tokenizer.decode(Chat(tokenizer).after_calls([["g", "h"], ["f"]], ["R"], None)) == AFTER_CALLS[name]


@pytest.mark.parametrize("family", ["gemma4", "deepseek_v2", "qwen3_next", "nemotron_h", "deepseek_v4", "glm_moe_dsa"])
def test_a_resumed_row_equals_a_fresh_prompt(checkpoint, monkeypatch, family):
    monkeypatch.setattr("moezoo.inference.generate.FIRST_ROOM", 1)  # so that the caches grow while a row is paused
    model, (*prompts, result) = (
        moezoo.from_pretrained(checkpoint(family), dtype="float32"),
        tiny.token_ids(4, 21).tolist(),
    )
    rows = Continuations(model, prompts, Sampling(), max_new_tokens=33, stops=[], rows=2)
    written, clock = [[] for _ in prompts], 0
    while not rows.is_done:
        for token in rows.step():
            written[token.prompt].append(token.id)
        if (clock := clock + 1) == 3:
            paused = rows._growing[0]
            rows._last[paused] = rows._last[paused]._replace(ends_turn=True)
            rows.pause(paused)
        elif clock == 20:
            rows.resume(paused, result)
    prompts[paused] += [*written[paused][:3], *result]
    del written[paused][:3]
    for prompt, ids in zip(prompts, written, strict=True):
        assert ids == [token.id for token in decode(model, [prompt], Sampling(), max_new_tokens=len(ids), stops=[])]
    assert sorted(map(len, written)) == [9, 33, 33]
