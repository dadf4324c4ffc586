"""By default no example is cut, a small data set gets enough steps, and `plan` agrees with `train`."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moezoo
from moezoo.checkpoint import _checksum
from moezoo.data.batching import ENOUGH_STEPS, default_batch, epoch_steps
from moezoo.data.examples import Examples
from moezoo.distributed.world import joined
from moezoo.plan import machine, placement
from moezoo.recipe import TrainSettings
from moezoo.train.setup import prepare
from tests import tiny
from tests.runs import rewind


def of_lengths(lengths):
    return Examples.in_order(np.empty(0, np.int32), np.array(lengths), np.ones(len(lengths), np.int64))


def write_lengths(*lengths):
    return tiny.write_lines(Path("long.jsonl"), [{"input_ids": [7 + n % 90 for n in range(each)]} for each in lengths])


@pytest.fixture
def roomy(checkpoint):
    return checkpoint(max_position_embeddings=65536)


@given(st.lists(st.integers(2, 300) | st.integers(2, 40_000), min_size=1, max_size=20), st.integers(1, 60))
def test_the_default_batch_gives_enough_steps_of_whole_examples(lengths, copies):
    steps = epoch_steps(examples := of_lengths(lengths * copies), TrainSettings(), 0)
    assert len(steps) >= min(ENOUGH_STEPS, len(examples))
    assert sum(step.tokens for step in steps) == examples.tokens
    assert all(step.tokens <= 16384 or len(step.examples) == 1 for step in steps)


@pytest.mark.parametrize(
    ("lengths", "tokens"),
    [([50] * 16, 50), ([50] * 200, 78), ([50] * 200 + [100_000], 78), ([512] * 4096, 16384), ([512] * 9999, 16384)],
)
def test_the_default_batch_is_the_usual_one_or_the_largest_that_gives_enough_steps(lengths, tokens):
    assert default_batch(of_lengths(lengths)) == {"batch_tokens": tokens}


@pytest.mark.parametrize(
    ("recipe", "count", "steps"), [("lora", 16, 16), ("dpo", 64, 64), ("grpo", 160, 80), ("grpo", 800, 100)]
)
def test_no_stage_needs_a_batch_setting(checkpoint, recipe, count, steps):
    answers = {"chosen": "1", "rejected": "2"} if recipe == "dpo" else {"completion": "1"}
    data = tiny.write_lines(Path("a.jsonl"), [{"prompt": f"{1000 + n}?", **answers} for n in range(count)])
    with joined("cpu") as world:
        job = prepare(moezoo.Recipe.load(recipe, overrides={"model.name": checkpoint(), "data.train": data}), world)
    assert len(job.steps) == steps


def test_an_example_longer_than_the_usual_batch_is_planned_whole(roomy):
    overrides = {"model.name": roomy, "data.train": write_lengths(9, 20_000, 9), "train.check_memory": False}
    with joined("cpu") as world:
        job = prepare(moezoo.Recipe.load("lora", overrides=overrides), world)
    assert sorted(step.tokens for step in job.steps) == [9, 9, 20_000] and job.micro_batch_tokens == 20_000


def test_an_example_that_does_not_fit_the_device_is_named_by_train_and_by_plan(roomy, command, monkeypatch):
    def plan(*settings):
        return json.loads(command("plan", "lora", *named, "--json", *settings).out)

    named = ("--model", roomy, f"--set=data.train={write_lengths(9, 60_000, 9)}", "--set=train.compile=false")
    named += ("--set=train.recompute=none",)
    peaks = [plan(f"--set=data.max_length={n}", "--set=data.on_long=drop")["peak_gib"] for n in (9, 60_000)]
    assert peaks[0] < peaks[1]
    here, of_world, memory = machine.here, placement.of_world, int(2**29 * sum(peaks))

    def smaller(found):
        return replace(found, memory=int(memory * found.memory / found.room))

    monkeypatch.setattr(machine, "here", lambda *given: smaller(here(*given)))
    monkeypatch.setattr(placement, "of_world", lambda *given, **how: smaller(of_world(*given, **how)))
    said = command("train", "lora", *named, "--output=run", status=2).err
    assert "long.jsonl, line 2, with 60,000 tokens" in said and not Path("run").exists()
    assert not plan()["fits"] and "long.jsonl, line 2" in command("plan", "lora", *named).out
    fix = re.search(r"--set data\.max_length=\d+ --set data\.on_long=drop", said)[0].split()
    assert plan(*fix)["fits"] and "step 2/2" in command("train", "lora", *named, *fix).err


@pytest.mark.parametrize(
    "settings",
    [
        ["train.batch_tokens=99", "data.max_length=200"],
        ["train.micro_batch_tokens=99", "data.max_length=200"],
        ["train.micro_batch_tokens=99", "data.train=long.jsonl"],
        ["train.patience=1"],
        ["data.template=vicuna"],
        ["lora.dropout=0.1", "train.share_prefixes=true"],
    ],
    ids=" ".join,
)
def test_plan_refuses_the_settings_that_train_does(checkpoint, command, settings):
    given = ("lora", "--model", checkpoint(), *(f"--set={each}" for each in settings))
    errors = command("train", *given, "--data", write_lengths(200), status=2), command("plan", *given, status=2)
    assert all(settings[0].partition("=")[0] in each.err for each in errors)


@pytest.mark.parametrize(
    ("reward", "message"), [("numbr", "Did you mean number"), ("a.py:f", "there is no"), ("number", "has none")]
)
def test_plan_refuses_the_rewards_that_train_does(checkpoint, command, reward, message):
    data = tiny.write_lines(Path("a.jsonl"), [{"prompt": "Who?", "answer": "You"}])
    given = ("grpo", "--model", checkpoint(), f"--set=data.train={data}", f"--set=grpo.reward={reward}")
    assert all(message in command(name, *given, status=2).err for name in ("train", "plan"))


def test_a_run_keeps_the_batch_that_it_chose(train, data):
    settings = {
        "output__dir": "run",
        "output__save_every": 4,
        "train__epochs": 2,
        "output__keep": 9,
        "train__batch_tokens": None,
    }
    expected = tiny.outcome(run := train(**settings))
    recipe = (run / "recipe.toml").read_text()
    assert re.search(r'\nbatch_tokens = "auto"  # chose \d+', recipe)
    train(resume=True, **settings | {"output__dir": rewind(run, 4)})
    tiny.assert_close(tiny.outcome(run), expected, 0)
    assert (run / "recipe.toml").read_text() == recipe


@pytest.mark.parametrize("has_on_long", [True, False])
def test_a_run_begun_under_the_earlier_defaults_goes_on_from_its_original_command(train, roomy, capsys, has_on_long):
    command = {"model__name": roomy, "data__train": write_lengths(9, 2100, 9), "train__epochs": 2, "output__dir": "run"}
    command |= {"train__batch_tokens": None}
    earlier = {"data__max_length": 2048, "data__on_long": "cut", "train__batch_tokens": 16384, "output__save_every": 1}
    expected = tiny.outcome(run := train("lora", **command | earlier))
    content = json.loads((file := rewind(run, 1) / "checkpoints/step-1/checkpoint.json").read_text())
    del content["checksum"], content["rewards"], content["base"]["adapter"]
    if not has_on_long:
        del content["recipe"]["data"]["on_long"]
    file.write_text(json.dumps(content | {"checksum": _checksum(content)}))
    tiny.assert_close(tiny.outcome(train("lora", resume=True, **command)), expected, 0)
    shutil.rmtree(run / "checkpoints")
    train("lora", resume=True, **command)
    assert "finished  already" in capsys.readouterr().err
