"""Which step becomes the result, and what is told of it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.flop_counter import FlopCounterMode

import moezoo
from moezoo.data.batching import Step
from moezoo.data.examples import Examples
from moezoo.inference.evaluate import Evaluation
from moezoo.run import metrics
from moezoo.train.step import Trainer
from tests import tiny
from tests.runs import rewind

RUN = {"train__steps": 8, "train__eval_every": 1, "data__eval_fraction": 0.2, "output__dir": "run"}
RUN |= {"optimizer__schedule": "constant", "optimizer__lr": 0.01}


@pytest.fixture
def losses(monkeypatch):
    """What the next evaluations will give."""
    coming = []
    monkeypatch.setattr("moezoo.train.objectives.supervised.evaluate", lambda *_: Evaluation(coming.pop(0), 1))
    return coming


@pytest.mark.parametrize("recipe", ["full", "lora"])
def test_patience_stops_a_run_and_best_keeps_its_lowest_step_through_a_resume(train, losses, capsys, recipe):
    losses += [5, 6, 4]
    expected = tiny.tensors_in(train(recipe, **RUN | {"train__steps": 3, "output__dir": "three"}) / "final")
    settings = RUN | {"train__patience": 3, "output__best": True, "output__save_every": 1}
    losses += [5, 6, 4, 4, 7, 5]
    run = train(recipe, **settings)
    assert sorted(path.name for path in run.glob("checkpoints/*")) == ["step-3", "step-5", "step-6"]
    losses += [5]
    for folder in (run, rewind(run, 5, Path("again"))):
        train(recipe, resume=True, **settings | {"output__dir": folder})
        tiny.assert_close(tiny.tensors_in(folder / "final"), expected, 0)
        assert "4.0000 at step 3" in (folder / "final/README.md").read_text()
    assert not losses and capsys.readouterr().err.count("has not fallen since step 3") == 2
    with pytest.raises(moezoo.MoezooError, match=r"train\.eval_every"):
        train(recipe, resume=True, **settings | {"train__eval_every": 2})


def test_best_outlives_the_loss_of_its_checkpoint_and_refuses_other_held_out_data(train, losses, data, capsys):
    settings = RUN | {"train__steps": 4, "output__best": True, "output__save_every": 1, "data__eval_fraction": 0}
    settings |= {"data__eval": tiny.write_lines(Path("dev.jsonl"), tiny.tokenized_records(2, seed=1))}
    losses += [1, 4, 2, 3, 3]
    shutil.rmtree(rewind(train(**settings), 3) / "checkpoints/step-1")
    assert "2.0000 at step 3" in (train(resume=True, **settings) / "final/README.md").read_text()
    assert "step 1, the best so far, is gone" in capsys.readouterr().err
    shutil.copy(data, "dev.jsonl")
    with pytest.raises(moezoo.MoezooError, match=r"data\.eval has changed"):
        train(resume=True, **settings)


def test_a_best_checkpoint_that_is_damaged_gives_way_to_the_next_best(train, losses, monkeypatch, capsys):
    def evaluate(*_):
        if len(losses) == 1:
            Path("run/checkpoints/step-1/.metadata").write_bytes(b"")
        return Evaluation(losses.pop(0), 1)

    losses += [1, 4, 2, 3]
    monkeypatch.setattr("moezoo.train.objectives.supervised.evaluate", evaluate)
    run = train(**RUN | {"train__steps": 4, "output__best": True, "output__save_every": 1})
    assert "2.0000 at step 3" in (run / "final/README.md").read_text()
    assert "step-1 is damaged" in capsys.readouterr().err and (run / "checkpoints/step-1.damaged").exists()


def test_a_new_best_frees_the_checkpoint_of_the_old_one(train, losses):
    losses += [3, 2, 1]
    run = train(**RUN | {"train__steps": 3, "output__best": True, "output__save_every": 1, "output__keep": 1})
    assert [path.name for path in run.glob("checkpoints/*")] == ["step-3"]


def test_a_log_has_the_learning_rate_the_gradient_norm_and_the_time_left(train, capsys, monkeypatch):
    clock = iter([100, 110, 130])  # the first step is slow, as when it compiles
    monkeypatch.setattr("moezoo.console.time", SimpleNamespace(monotonic=lambda: 0))
    take_step = Trainer.step

    def step(*arguments):
        now = next(clock)
        monkeypatch.setattr("moezoo.console.time.monotonic", lambda: now)
        return take_step(*arguments)

    monkeypatch.setattr(Trainer, "step", step)
    run = train(train__steps=3, optimizer__schedule="constant", optimizer__lr=0.01)
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("step ")]
    norms = [line["grad_norm"] for line in tiny.read_lines(run / "metrics.jsonl")]
    for line, norm, left in zip(lines, norms, ("0:03:20", "0:00:10", "0:00:00"), strict=True):
        assert line.endswith(f"lr 0.01  grad norm {norm:.3g}  {left} left")


def test_patience_and_best_need_held_out_data(train):
    with pytest.raises(moezoo.MoezooError, match=r"output\.best needs held-out data"):
        train(output__best=True)


def test_a_result_has_a_card_without_local_paths_which_a_merge_keeps(train, command, tmp_path):
    text = (train("lora", **RUN) / "final/README.md").read_text()
    assert huggingface_hub.ModelCard(text).data.tags == ["moezoo"] and tmp_path.parent.name not in text
    assert f"{tiny.read_lines(Path('run/metrics.jsonl'))[-1]['eval_loss']:.4f} at step 8" in text
    assert 'train = "train.jsonl"' in text and "rank = 16" in text
    command("export", "run", "--merge", "--output", "out")
    assert Path("out/README.md").read_text() == text
    command("export", train("lora", train__steps=2), "--merge", "--output", "out", "--overwrite")
    edited = "My words.\n" + Path("out/README.md").read_text()
    assert "| steps | 2 |" in edited
    Path("out/README.md").write_text(edited)
    command("export", "run", "--merge", "--output", "out", "--overwrite")
    assert Path("out/README.md").read_text() == edited


def test_an_export_can_be_cast_and_sharded(train, command, checkpoint):
    train("lora", **RUN, model__name=checkpoint(dtype=torch.bfloat16))
    command("export", "run", "--merge", "--output", "out", "--dtype", "float32", "--shard-size", "60KB")
    files = list(Path("out").glob("*.safetensors"))
    assert len(files) > 3 and max(file.stat().st_size for file in files) < 65_000
    assert json.loads(Path("out/config.json").read_text())["torch_dtype"] == "float32"
    adapted = moezoo.from_pretrained("run", dtype=torch.float32)
    tiny.assert_close(tiny.peer("out")(tiny.token_ids()).logits, adapted(tiny.token_ids()).logits)
    assert "Add --merge" in command("export", "run", "--output", "other", "--dtype", "float16", status=2).err
    assert "500MB" in command("export", "out", "--output", "other", "--shard-size", "big", status=2).err


def test_tensorboard_gets_each_step_once_across_a_resume(train):
    settings = RUN | {"output__trackers": "tensorboard", "output__save_every": 6}
    rewind(train(**settings), 6)
    run = train(resume=True, **settings)
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    for key in ("loss", "eval_loss"):
        expected = [[line["step"], pytest.approx(line[key])] for line in tiny.outcome(run)[0] if key in line]
        assert [[event.step, event.value] for event in events.Scalars(key)] == expected


@pytest.mark.full
def test_weights_and_biases_offline_and_unable_to_start(train, monkeypatch, tmp_path, capsys):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_CACHE_DIR", str(tmp_path))
    (log,) = (run := train(**RUN, output__trackers=["wandb"])).glob("wandb/offline-run-*/*.wandb")
    assert str(tiny.read_lines(run / "metrics.jsonl")[0]["loss"]).encode() in log.read_bytes()
    monkeypatch.setattr(wandb, "init", Mock(side_effect=wandb.UsageError("No API key")))
    assert (train(**RUN | {"output__dir": "other"}, output__trackers=["wandb"]) / "final").exists()
    assert capsys.readouterr().err.count("warning: Cannot log to wandb") == 1


@pytest.mark.parametrize("lora", [False, True])
def test_the_count_of_flops_is_torchs_own(checkpoint, monkeypatch, lora):
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention", lambda q, k, v, *_, **__: q + k.sum() + v.sum()
    )
    model, ids = moezoo.from_pretrained(checkpoint("llama")).train(), tiny.token_ids(1, 20)
    if lora:
        moezoo.add_lora(model)
    with FlopCounterMode(display=False) as counter:
        model(ids, labels=ids).loss.backward()
    attention = 2 * 6 * (20 * 21 // 2) * 4 * 24  # layers, passes, pairs, heads, and a key's size plus a value's
    head_gradient = 0 if lora else 2 * 19 * 48 * tiny.VOCAB  # added in place, which the counter misses
    step = Step(Examples.of([ids.tolist() * 2]), False)
    counted = metrics.Utilization(model, torch.device("cpu"), "float32", 1).flops(step)
    assert counted == counter.get_total_flops() + attention + head_gradient


def test_the_peak_of_memory_is_the_runs_own_and_not_its_launchers():
    run = "import torch; from moezoo.run.metrics import _peak_memory; print(_peak_memory(torch.device('cpu')))"
    launcher = f"import subprocess, sys; held = b'x' * 2**30; subprocess.run([sys.executable, '-c', {run!r}])"
    assert 2**26 < int(subprocess.check_output([sys.executable, "-c", launcher])) < 2**30


def test_a_gpus_peak_is_found_by_its_name():
    names = ("NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-40GB", "Tesla T4")
    assert list(map(metrics.peak_flops, names)) == [989e12, 756e12, 312e12, None]


def test_a_checkpoint_exports_from_any_folder_and_into_the_current_one(train, command, tmp_path, monkeypatch):
    monkeypatch.chdir(train(train__steps=2).absolute() / "checkpoints")
    command("export", "step-2", "--output", tmp_path / "first")
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert "cd ." in command("export", "../first", "--output", ".").err
    assert "| training loss |" in Path("README.md").read_text()


def test_weights_that_overflow_their_stored_dtype_are_not_saved(checkpoint):
    model = moezoo.from_pretrained(checkpoint("llama", dtype=torch.float16), dtype="float32")
    model.norm.weight.data[3] = 1e5
    with pytest.raises(moezoo.MoezooError, match=r"model\.norm\.weight is not finite in torch\.float16"):
        moezoo.save_pretrained(model, "saved")
    assert not list(Path().glob("*saved*"))


def test_a_methods_key_is_only_warned_of_where_nothing_trains(command, checkpoint, data):
    assert "does not use lora.rank" in command("eval", checkpoint(), "--data", data, "--set", "lora.rank=8").err
