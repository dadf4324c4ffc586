"""What a run does, writes and refuses."""

import json
import math
import tomllib

import pytest
import torch

import moezoo
from moezoo.kernels.compile import missing_compiler
from moezoo.recipe import OptimizerSettings
from moezoo.run.job import learning_rate
from moezoo.train import settings as choices
from moezoo.train.optimizer import Optimizer
from tests import tiny


def metrics(run, *keys):
    return [[line[key] for key in keys] for line in tiny.read_lines(run / "metrics.jsonl") if keys[-1] in line]


@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v2"])
def test_the_split_into_micro_batches_changes_nothing(train, family):
    settings = {
        "train__epochs": 2,
        "train__batch_tokens": 120,
        "train__balance_weight": 1.0,
        "optimizer__lr": 0.003,
        "optimizer__eps": 1e-4,
    }
    one, many = (train("full", family, train__micro_batch_tokens=tokens, **settings) for tokens in (120, 30))
    tiny.assert_close(*(metrics(run, "loss", "aux_loss", "grad_norm", "tokens") for run in (one, many)))
    tiny.assert_close(tiny.tensors_in(one / "final"), tiny.tensors_in(many / "final"))


def test_micro_batches_are_weighted_by_their_labels(train, checkpoint, tmp_path):
    ids = tiny.token_ids(2, 10)
    labels = ids.clone()
    labels[0, :-1] = -100
    records = [{"input_ids": row, "labels": marks} for row, marks in zip(ids.tolist(), labels.tolist(), strict=True)]
    run = train(data__train=tiny.write_lines(tmp_path / "two.jsonl", records), train__micro_batch_tokens=10)
    one, nine = (moezoo.from_pretrained(checkpoint())(ids[[i]], labels=labels[[i]]).loss.item() for i in (0, 1))
    assert abs(one - nine) > 0.1
    assert metrics(run, "loss") == [[pytest.approx((one + 9 * nine) / 10)]]


def test_one_step_is_told_in_the_singular(train, capsys):
    train("lora", train__batch_examples=100)
    assert "1 step, at 1 step an epoch" in capsys.readouterr().err


def test_a_runs_folder(train, command, data, capsys):
    run = train("lora", data__eval=data, train__epochs=2, train__batch_examples=4)
    said = capsys.readouterr().err
    assert all(
        part in said for part in ("attention", "experts", "mlp", "3.3 examples a step", "3 steps an epoch", "tokens/s")
    )
    assert run.parent.name == "runs"
    assert {path.name for path in run.iterdir()} == {
        "recipe.toml",
        "metrics.jsonl",
        "checkpoints",
        "final",
        "routing.json",
        "report.html",
    }
    first = tiny.read_lines(run / "metrics.jsonl")[0]
    assert list(first)[:8] == ["step", "loss", "aux_loss", "lr", "grad_norm", "seconds", "tokens", "label_tokens"]
    assert first["tokens_per_second"] == first["tokens"] / first["seconds"] and 0.1 < first["peak_gib"] < 20
    (step, _), (last_step, last_loss) = metrics(run, "step", "eval_loss")
    assert (step, last_step) == (3, 6)
    evaluated = json.loads(command("eval", run, "--data", data, "--json", "--set", "model.dtype=float32").out)
    labels = sum(count for (count,) in metrics(run, "label_tokens")) // 2
    assert evaluated.pop("source") == str(run)
    assert evaluated == pytest.approx({"loss": last_loss, "perplexity": math.exp(last_loss), "label_tokens": labels})

    assert tomllib.loads((run / "recipe.toml").read_text())["train"]["balance_weight"] == "auto"
    command("train", run / "recipe.toml", "--output", "again")
    tiny.assert_close(tiny.tensors_in(run.parent.parent / "again/final"), tiny.tensors_in(run / "final"), 0)


def test_a_fraction_is_held_out_and_evaluated_as_often_as_asked(train):
    run = train(data__eval_fraction=0.2, train__batch_examples=1, train__eval_every=3)
    assert len(metrics(run, "loss")) == 8
    assert [step for step, _ in metrics(run, "step", "eval_loss")] == [3, 6, 8]


@pytest.mark.parametrize(
    ("recipe", "more", "expected"),
    [("full", {}, 0.001), ("lora", {}, 0.0), ("lora", {"lora__also_train": "routers"}, 0.001), ("esft", {}, 0.0)],
)
def test_the_balance_loss_counts_only_if_routers_train(train, recipe, more, expected):
    assert f'balance_weight = "auto"  # chose {expected}\n' in (train(recipe, **more) / "recipe.toml").read_text()


@pytest.mark.parametrize("recipe", ["full", "lora"])
@pytest.mark.parametrize("native", [False, True])
def test_bfloat16_compute_follows_float32_from_a_float16_source(train, checkpoint, monkeypatch, recipe, native):
    monkeypatch.setattr("moezoo.kernels.gemm.cpu_has_native", lambda dtype: native)
    settings = {"model__name": checkpoint(dtype=torch.float16), "train__steps": 4, "optimizer__lr": 0.002}
    narrow, wide = (train(recipe, model__dtype=dtype, **settings) for dtype in ("bfloat16", "float32"))
    assert metrics(narrow, "loss") != metrics(wide, "loss")
    tiny.assert_close(metrics(narrow, "loss"), metrics(wide, "loss"), 0.02)
    dtypes = {tensor.dtype for tensor in tiny.tensors_in(narrow / "final").values()}
    assert dtypes == {torch.float16 if recipe == "full" else torch.float32}


@pytest.mark.parametrize(("native", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_auto_avoids_emulated_bfloat16(monkeypatch, native, expected):
    monkeypatch.setattr("moezoo.kernels.gemm.cpu_has_native", lambda dtype: native)
    assert choices.compute_dtype(moezoo.Recipe.load("lora"), torch.device("cpu")) == expected


@pytest.mark.parametrize(
    ("schedule", "warmup", "expected"),
    [
        ("constant", 0.3, [0.5, 1, 1, 1, 1, 1]),
        ("linear", 0.3, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", 0.5, [1 / 3, 2 / 3, 1, 1, 0.75, 0.25]),
        ("linear", 0.0, [1, 0.5]),
        ("cosine", 0.03, [1]),
        ("constant", 0.07, [step / 7 for step in range(1, 8)] + [1] * 93),
    ],
)
def test_schedules(schedule, warmup, expected):
    settings, steps = OptimizerSettings(lr=1.0, schedule=schedule, warmup=warmup), len(expected)
    assert [learning_rate(settings, step, steps) for step in range(1, steps + 1)] == pytest.approx(expected)


def test_a_loss_that_is_not_finite_stops_the_run_before_the_update(train, own_checkpoint, tmp_path, monkeypatch):
    broken = own_checkpoint()
    tiny.edit_tensors(broken / "model.safetensors", lambda tensors: tensors["model.norm.weight"].fill_(math.inf))
    monkeypatch.setattr(Optimizer, "step", lambda *_: pytest.fail("the weights were touched"))
    with pytest.raises(moezoo.MoezooError, match="step 1 the loss is not finite"):
        train(model__name=broken, output__dir="run")
    assert not (tmp_path / "run/final").exists()


def test_weights_that_overflow_their_dtype_are_not_exported(train, checkpoint, tmp_path):
    with pytest.raises(moezoo.MoezooError, match="weights are not finite"):
        train(model__name=checkpoint(dtype=torch.float16), optimizer__lr=1e5, output__dir="run")
    assert not (tmp_path / "run/final").exists()


def test_running_out_of_memory_names_what_to_try(train, monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Optimizer, "step", exhaust)
    with pytest.raises(moezoo.MoezooError, match="recompute=full"):
        train()


def test_without_a_compiler_auto_says_so_once_and_true_is_refused(train, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(choices, "missing_compiler", missing_compiler.__wrapped__)  # which has no cache
    run = train(train__compile="auto", train__steps=2)
    assert capsys.readouterr().err.count("no C++ compiler") == 1
    assert 'compile = "auto"  # chose false' in (run / "recipe.toml").read_text()
    with pytest.raises(moezoo.MoezooError, match=r"train\.compile is true, but no C"):
        train(train__compile=True)


def test_tokenized_data_needs_no_tokenizer(train, own_checkpoint):
    bare = own_checkpoint()
    for file in bare.glob("tokenizer*"):
        file.unlink()
    assert (train(model__name=bare) / "final/model.safetensors").exists()
