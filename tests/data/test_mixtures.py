"""A mixture is the files that it stands for, repeated or cut."""

import math
from collections import Counter
from pathlib import Path

import pytest

import moezoo
from moezoo.cli.overrides import read_overrides
from moezoo.distributed.world import joined
from moezoo.train.setup import prepare
from tests import tiny
from tests.runs import rewind


def write(name, numbers):
    tiny.write_lines(Path(name), ({"input_ids": [number, 5, 6]} for number in numbers))


@pytest.fixture
def epochs(checkpoint):
    """Counts the examples of each of four epochs, and of the held-out ones, by their first token."""
    write("a.jsonl", range(10))
    write("b1.jsonl", range(10, 13))
    write("b2.jsonl", range(13, 20))

    def plan(files, **settings):
        overrides = {"model.name": checkpoint(), "data.train": files, "train.epochs": 4, "train.compile": False}
        overrides["train.batch_tokens"] = 16384  # so that a step is an epoch
        with joined("cpu") as world:
            job = prepare(moezoo.Recipe.load("full", overrides=overrides | settings), world)
        groups = [*(step.examples for step in job.steps), job.held_out]
        return [Counter(int(example.input_ids[0]) for example in group) for group in groups]

    return plan


def test_a_weight_repeats_and_a_limit_takes_the_first_records_of_a_glob(epochs):
    with Path("b2.jsonl").open("a") as file:
        file.write("past the limit, and never read\n")
    for limit in (2, 5):
        *each, _ = epochs([{"path": "a.jsonl", "weight": 2}, {"path": "b*.jsonl", "limit": limit}])
        assert each == [Counter([*range(10), *range(10 + limit)])] * 4


def test_a_fraction_is_drawn_by_the_seed_and_evens_out_over_the_epochs(epochs):
    files = [{"path": "a.jsonl", "weight": 1.5}, {"path": "b*.jsonl", "weight": 0.5}]
    *each, _ = epochs(files)
    for epoch in each:
        assert sorted(epoch[n] for n in range(10)) == [1] * 5 + [2] * 5
        assert sorted(epoch[n] for n in range(10, 20)) == [0] * 5 + [1] * 5
    assert sum(each, Counter()) == {n: 6 if n < 10 else 2 for n in range(20)}
    assert each[0] == epochs(files)[0] != epochs(files, **{"train.seed": 1})[0]


def test_a_held_out_example_is_not_repeated_into_training(epochs):
    *each, held = epochs({"path": "a.jsonl", "weight": 3}, **{"data.eval_fraction": 0.2})
    assert list(held.values()) == [1, 1]
    assert each[0] == {n: 3 for n in range(10) if n not in held}


def test_a_mixture_resumes_from_the_runs_recipe_and_refuses_another_weight(train, data, command):
    files = [{"path": data, "weight": 0.5}, {"path": str(data), "limit": 3}]
    settings = {"train__steps": 5, "train__batch_examples": 4, "output__save_every": 3}
    run = train(data__train=files, **settings)
    assert 'train = [{ path = "train.jsonl", weight = 0.5 }' in (run / "final/README.md").read_text()
    again = rewind(run, 3, Path("again"))
    other = f'data.train=[{{path="{data}", weight=0.8}}, {{path="{data}", limit=3}}]'
    assert "weight in data.train" in command("train", again / "recipe.toml", "--resume", "--set", other, status=2).err
    assert "5 examples an epoch" in command("train", again / "recipe.toml", "--resume").err
    tiny.assert_close(tiny.outcome(again), tiny.outcome(run), 0)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ('data.train=[{path="a", weight=0}]', "For weight: Input should be greater than 0"),
        ('data.train=[{path="a", limit=1.5}]', "For limit: Input should be a valid integer"),
        ('data.train=["b", {file="a"}]', "For path: Field required"),
        ('data.train={path="a", wieght=2}', "For wieght"),
        ('data.eval=[{path="a", weight=2}]', "data.eval takes no weight"),
    ],
)
def test_a_bad_entry_is_named(setting, message):
    with pytest.raises(moezoo.MoezooError, match=message):
        moezoo.Recipe.load("full", overrides=read_overrides([setting]))


def test_pairs_mix_as_other_examples_do(train, checkpoint):
    """Later epochs draw pairs that the first lacks, and a pair may meet its own copy in a micro-batch."""
    pairs = list(tiny.preference_records(6))
    files = [tiny.write_lines(Path(name), part) for name, part in (("a.jsonl", pairs[:2]), ("b.jsonl", pairs[2:]))]
    mixed = {"data__train": [{"path": files[0], "weight": 2}, {"path": files[1], "weight": 0.5}], "data__eval": files}
    run = train("dpo", train__epochs=2, optimizer__lr=1e-9, **mixed)
    first, _, second, last = tiny.read_lines(run / "metrics.jsonl")
    assert first["tokens"] + second["tokens"] == sum(
        len(s["input_ids"]) for p in pairs + pairs[:2] * 3 for s in p.values()
    )
    losses = [first["loss"], second["loss"], last["eval_loss"], *last["eval_losses"].values()]
    assert losses == pytest.approx([math.log(2)] * 5, abs=1e-4)
    overrides = {"model.name": checkpoint(), "model.dtype": "float32", "train.compile": False}
    again = moezoo.finetune(moezoo.Recipe.load("dpo", overrides=overrides), data=pairs[:2] * 2)
    assert tiny.read_lines(again / "metrics.jsonl")[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
