"""What `finetune` takes from Python, its evaluations, and its schedules."""

import json
from pathlib import Path

import datasets
import pytest
import torch
import transformers

import moezoo
from moezoo.recipe import OptimizerSettings
from moezoo.run.job import learning_rate
from tests import tiny
from tests.runs import rewind

RECORDS, HELD_OUT = list(tiny.tokenized_records(10)), list(tiny.tokenized_records(5, seed=1))


@pytest.fixture
def recipe(checkpoint):
    def make(**settings):
        overrides = {"model.name": checkpoint(), "model.dtype": "float32", "train.compile": False, "train.steps": 3}
        overrides |= {"train.batch_examples": 4, "optimizer.lr": 1e-3}
        return moezoo.Recipe.load("lora", overrides=overrides | {k.replace("__", "."): v for k, v in settings.items()})

    return make


def test_records_train_as_their_file_does_and_the_command_line_resumes_them(recipe, data, command):
    held = tiny.write_lines(Path("held.jsonl"), HELD_OUT)
    expected, seen = tiny.outcome(moezoo.finetune(recipe(data__train=data, data__eval=held))), []
    records, tensors = datasets.Dataset.from_list(RECORDS), datasets.Dataset.from_list(HELD_OUT).with_format("torch")
    run = moezoo.finetune(recipe(output__save_every=2), data=records, eval_data=tensors, on_step=seen.append)
    tiny.assert_close(tiny.outcome(run), expected, 0)
    assert seen == tiny.read_lines(run / "metrics.jsonl")
    command("train", rewind(run, 2) / "recipe.toml", "--resume")
    tiny.assert_close(tiny.outcome(run), expected, 0)
    with pytest.raises(moezoo.MoezooError, match="not those of the run"):
        moezoo.finetune(recipe(output__dir=run), data=RECORDS[::-1], resume=True)


def focal(losses):
    return (1 - (-losses).exp()) ** 2 * losses.square()


@pytest.mark.parametrize("share", [False, True])
def test_a_loss_function_gets_each_examples_labels_and_gives_the_gradient(checkpoint, share):
    records = list(tiny.related_records(8))
    model, losses = moezoo.from_pretrained(checkpoint()), []
    for record in records:
        ids, labels = (torch.tensor([record[key]]) for key in ("input_ids", "labels"))
        losses.append(model(ids, labels=labels, output_token_losses=True).token_losses[:, 1:][labels[:, 1:] >= 0])
    (expected := focal(torch.cat(losses)).mean()).backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters() if weight.grad is not None])
    overrides = {"model.name": checkpoint(), "model.dtype": "float32", "train.compile": False}
    overrides |= {"train.balance_weight": 0, "train.share_prefixes": share, "train.micro_batch_tokens": 64}
    overrides |= {"train.batch_examples": len(records)}
    lines = []
    moezoo.finetune(moezoo.Recipe.load("full", overrides=overrides), data=records, loss=focal, on_step=lines.append)
    assert (lines[0]["loss"], lines[0]["grad_norm"]) == pytest.approx((expected.item(), norm.item()), rel=1e-4)
    assert (lines[0]["computed_tokens"] < lines[0]["tokens"]) == share


def test_a_run_with_a_loss_function_resumes_only_with_one(recipe, command):
    asked = recipe(output__save_every=2, output__dir="run")
    expected = tiny.outcome(run := moezoo.finetune(asked, data=RECORDS, loss=focal))
    assert "of its own (focal)" in command("train", rewind(run, 2) / "recipe.toml", "--resume", status=2).err
    tiny.assert_close(tiny.outcome(moezoo.finetune(asked, data=RECORDS, loss=focal, resume=True)), expected, 0)
    with pytest.raises(moezoo.MoezooError, match=r"\[dpo\] has a loss of its own"):
        moezoo.finetune(moezoo.Recipe.load("dpo"), data=RECORDS, loss=focal)


def test_on_step_makes_a_step_the_last(recipe):
    given = {"data": RECORDS, "eval_data": HELD_OUT}
    settings = {"optimizer__schedule": "constant", "optimizer__warmup": 0}
    stopped = moezoo.finetune(recipe(**settings), on_step=lambda line: line["step"] == 2 or 1, **given)
    tiny.assert_close(tiny.outcome(stopped), tiny.outcome(moezoo.finetune(recipe(train__steps=2, **settings), **given)))
    assert (stopped / "checkpoints/step-2").exists()
    at_once = moezoo.finetune(recipe(train__eval_at_start=True), on_step=lambda line: True, **given)
    assert [line["step"] for line in tiny.read_lines(at_once / "metrics.jsonl")] == [0]
    assert (at_once / "report.html").exists()


def test_a_step_is_saved_before_an_error_in_on_step_ends_the_run(recipe):
    with pytest.raises(ZeroDivisionError):
        moezoo.finetune(recipe(output__dir="run"), data=RECORDS, on_step=lambda line: 1 / (2 - line["step"]))
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-2"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"data": "train.jsonl"}, "Name a file in the recipe"),
        ({"data": {"train": RECORDS}}, "Choose a split"),
        ({"data": iter(RECORDS)}, "Make a list"),
        ({"data": []}, "it is empty"),
        ({"data": [RECORDS[0], "text"]}, "data, record 2: it is a str"),
        ({"data": [{"text": b"a"}]}, "data, record 1: it holds a bytes"),
        ({"data": RECORDS, "eval_data": [RECORDS[0], {"a": 1}]}, "eval_data.jsonl, line 2"),
        ({"data": RECORDS, "on_step": 3}, "on_step must be a function"),
        ({"data": RECORDS, "loss": "focal"}, "loss must be a function"),
        ({"data": RECORDS, "loss": torch.mean}, r"the shape \[\] for .* with no sum or mean"),
        ({"data": RECORDS, "loss": torch.Tensor.detach}, "no gradient"),
    ],
)
def test_a_bad_argument_is_named(recipe, given, message):
    with pytest.raises(moezoo.MoezooError, match=message):
        moezoo.finetune(recipe(), **given)


def test_each_file_has_its_own_loss_from_the_start(recipe, data, checkpoint, command):
    names = ["a.jsonl", "./b.jsonl"]
    for name, records in zip(names, (HELD_OUT[:1], HELD_OUT[1:]), strict=True):
        tiny.write_lines(Path(name), records)
    settings = {"data__eval": names, "train__eval_at_start": True, "output__best": True, "output__dir": "run"}
    run = moezoo.finetune(asked := recipe(data__train=data, **settings))
    first, *_, last = tiny.read_lines(run / "metrics.jsonl")

    def loss(model, *files):
        options = [part for file in files for part in ("--data", file)]
        printed = command("eval", model, *options, "--json", "--set", "model.dtype=float32").out
        return pytest.approx(json.loads(printed)["loss"], rel=1e-5)

    for step, line, model in ((0, first, checkpoint()), (3, last, run)):
        by_name = {name: loss(model, name) for name in names}
        assert line == {"step": step, "eval_loss": loss(model, *names), "eval_losses": by_name}
    expected = tiny.outcome(run)
    moezoo.finetune(recipe(data__train=data, **settings | {"output__dir": rewind(run, 0)}), resume=True)
    tiny.assert_close(tiny.outcome(Path(asked.output.dir)), expected, 0)


@pytest.mark.parametrize(
    ("schedule", "name", "options"),
    [
        ("cosine", "cosine_with_min_lr", {"min_lr_rate": 0.2}),
        ("wsd", "warmup_stable_decay", {"min_lr_ratio": 0.2, "num_decay_steps": 7, "decay_type": "linear"}),
    ],
)
def test_a_schedule_is_that_of_transformers(schedule, name, options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    (theirs,) = transformers.get_scheduler(name, optimizer, 5, 100, options).lr_lambdas
    settings = OptimizerSettings(lr=1.0, min_lr=0.2, schedule=schedule, warmup=0.05, decay=0.07)
    ours = [learning_rate(settings, step, 100) for step in range(6, 101)]
    assert ours == pytest.approx([theirs(done) for done in range(5, 100)])


def test_a_least_rate_above_the_peak_is_refused(recipe):
    with pytest.raises(moezoo.MoezooError, match=r"min_lr .* is above optimizer\.lr"):
        recipe(optimizer__min_lr=0.1)
