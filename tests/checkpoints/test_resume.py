"""Resumed = uninterrupted, and what --resume refuses."""

import json
import shlex
import shutil
import signal
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest

import moezoo
from moezoo.checkpoint import _checksum
from moezoo.nn import backends
from moezoo.train import datasets, setup
from moezoo.train.step import Trainer
from tests import tiny
from tests.runs import rewind

RUN = {"train__steps": 6, "train__batch_examples": 4, "optimizer__lr": 0.01, "train__balance_weight": 0.5}
RUN |= {"output__dir": "run", "output__save_every": 2, "output__keep": 3}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("recipe", "family", "more"),
    [
        ("full", "qwen2_moe", {}),
        ("full", "llama", {"optimizer__precision": "bfloat16"}),
        ("lora", "deepseek_v2", {"lora__dropout": 0.2}),
        ("lora", "granitemoe", {"model__dtype": "bfloat16", "data__eval_fraction": 0.2}),
    ],
)
def test_a_resumed_run_equals_the_uninterrupted_one(train, capsys, recipe, family, more):
    expected = tiny.outcome(run := train(recipe, family, **RUN, **more))
    with (rewind(run, 2) / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 7, "lo')
    capsys.readouterr()
    tiny.assert_close(tiny.outcome(train(recipe, family, resume=True, **RUN, **more)), expected, 0)
    said = capsys.readouterr().err
    assert "from run/checkpoints/step-2" in said and "step 3/6" in said and "step 2/6  loss" not in said


@pytest.fixture
def ctrl_c():
    """A job that is started in the background ignores it."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.parametrize("stop", [3, 6])
def test_ctrl_c_saves_at_the_end_of_the_step_and_its_evaluation_is_made_up(train, data, monkeypatch, stop):
    settings, take_step = RUN | {"data__eval": data, "output__save_every": 500}, Trainer.step

    def step(self, number, *arguments):
        if number == stop:
            signal.raise_signal(signal.SIGINT)
        return take_step(self, number, *arguments)

    expected = tiny.outcome(train(**settings | {"output__dir": "whole"}))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "step", step)
        train(**settings)
    assert Path(f"run/checkpoints/step-{stop}").exists() and not Path("run/final").exists()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    tiny.assert_close(tiny.outcome(train(resume=True, **settings)), expected, 0)


def test_resume_can_always_be_passed(train, checkpoint, capsys):
    expected = tiny.outcome(run := train(resume=True, **RUN))
    tiny.assert_close(tiny.outcome(train(resume=True, **RUN | {"output__dir": rewind(run, 0)})), expected, 0)
    assert capsys.readouterr().err.count("from the beginning") == 2
    for _ in ("with its checkpoints", "without"):
        before = contents(run)
        train(resume=True, **RUN)
        with pytest.raises(moezoo.MoezooError, match=r"model\.name"):
            train(resume=True, **RUN, model__name=checkpoint(tie_word_embeddings=True))
        assert "finished" in capsys.readouterr().err and contents(run) == before
        shutil.rmtree(run / "checkpoints", ignore_errors=True)
    for change, message in (({"train__steps": 8}, "no checkpoint to go on from"), ({"train__seed": 1}, "train.seed")):
        with pytest.raises(moezoo.MoezooError, match=message):
            train(resume=True, **RUN | change)
    assert contents(run) == before


def test_a_finished_run_takes_more_steps_and_keeps_its_earlier_result(train, capsys):
    constant = RUN | {"optimizer__schedule": "constant"}
    expected = tiny.outcome(train(**constant | {"output__dir": "whole"}))
    earlier = tiny.tensors_in((run := train(**constant | {"train__steps": 3})) / "final")
    tiny.assert_close(tiny.outcome(train(resume=True, **constant)), expected, 0)
    tiny.assert_close(tiny.tensors_in(run / "final-step-3"), earlier, 0)
    assert "stretched from 3 steps to 6" in capsys.readouterr().err
    assert moezoo.Recipe.load(run / "recipe.toml").train.steps == 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer__lr": 0.02}, "optimizer.lr was 0.01 and is now 0.02"),
        ({"train__seed": 1, "lora__rank": 4}, "lora.rank was 16 and is now 4; train.seed"),
        ({"train__batch_examples": 5}, "train.batch_examples"),
        ({"data__eval_fraction": 0.2}, "data.eval_fraction"),
        ({"model__dtype": "bfloat16"}, "model.dtype"),
        ({"train__steps": 5}, "train.steps now gives 5"),
        ({"data__train": "other.jsonl"}, r"data.train \(other.jsonl\)"),
        ({"model__name": "own"}, "model.name .*own.* are not those"),
        ({"recipe": "full"}, r"has a \[lora\] table"),
    ],
)
def test_a_change_that_alters_the_result_is_refused_by_name(train, own_checkpoint, data, change, message):
    records = tiny.read_lines(data)
    records[7]["labels"][-1] += 1
    tiny.write_lines(Path("other.jsonl"), records)
    tiny.edit_tensors(own_checkpoint() / "model.safetensors", lambda tensors: tensors["lm_head.weight"][9, 9].add_(1))
    before = contents(rewind(train("lora", **RUN), 4))
    with pytest.raises(moezoo.MoezooError, match=message):
        train(**{"recipe": "lora", "resume": True} | RUN | change)
    assert contents("run") == before


def test_files_may_move_and_what_leaves_the_result_alone_may_change(train, own_checkpoint, data):
    expected = tiny.outcome(run := train("lora", **RUN))
    changes = {"model__name": own_checkpoint(), "data__train": shutil.copy(data, "moved.jsonl")}
    changes |= {"output__dir": rewind(run, 4).rename("moved"), "output__keep": 1, "train__recompute": "full"}
    changes |= {"train__micro_batch_tokens": 40, "lora__targets": ["experts", "mlp", "attention"]}
    tiny.assert_close(tiny.outcome(train("lora", resume=True, **RUN | changes)), expected, 1e-3)
    assert [path.name for path in Path("moved/checkpoints").iterdir()] == ["step-6"]


def test_a_resumed_run_keeps_its_dtype_its_timed_backend_and_its_templates_date(train, monkeypatch):
    class Later(datetime):
        now = classmethod(lambda cls: cls(2099, 1, 1))

    def on_machine(native, faster):
        monkeypatch.setattr("moezoo.kernels.gemm.cpu_has_native", lambda dtype: native)
        monkeypatch.setattr(backends, "_winners", {})
        monkeypatch.setattr(backends, "_seconds", lambda *arguments: arguments[-1] != faster)

    Path("dated.jinja").write_text('{{ strftime_now("%Y") }}' + tiny.CHATML)
    chats = tiny.write_lines(Path("chats.jsonl"), [{"prompt": "2+2", "completion": "four"}])
    settings = RUN | {"data__train": chats, "data__template": "dated.jinja", "model__dtype": "auto"}
    monkeypatch.setattr(backends, "backends", lambda *_: ("bmm", "fused"))
    on_machine(False, "fused")
    expected = tiny.outcome(run := train(**settings))
    rewind(run, 2)
    on_machine(True, "bmm")
    monkeypatch.setattr(setup, "datetime", Later)
    tiny.assert_close(tiny.outcome(train(resume=True, **settings)), expected, 0)
    assert "fused experts" in (run / "recipe.toml").read_text()


def edit_manifest(checkpoint, changes):
    content = json.loads((file := checkpoint / "checkpoint.json").read_text()) | changes
    del content["checksum"]
    file.write_text(json.dumps(content | {"checksum": _checksum(content)}))


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("file", ["__0_0.distcp", ".metadata", "checkpoint.json", "model/config.json"])
@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:-9])])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(train, command, capsys, file, damage):
    expected = tiny.outcome(run := train(**RUN))
    damage(rewind(run, 4) / "checkpoints/step-4" / file)
    assert "step-4 is damaged" in command("export", run / "checkpoints/step-4", "--output", "out", status=2).err
    tiny.assert_close(tiny.outcome(train(resume=True, **RUN)), expected, 0)
    said = capsys.readouterr().err
    assert f"step-4 is damaged: {file}" in said and "from run/checkpoints/step-2" in said
    assert (run / "checkpoints/step-4.damaged").exists()


@pytest.mark.parametrize(
    ("later", "message"), [({"format": 3}, "has format 3"), ({"recipe": {"train": {"new": 1}}}, "recipe.train.new")]
)
def test_a_later_releases_checkpoint_is_refused_and_left_alone(train, later, message):
    run = rewind(train(**RUN), 4)
    edit_manifest(run / "checkpoints/step-4", later)
    before = contents(run)
    with pytest.raises(moezoo.MoezooError, match=f"{message}.*Upgrade"):
        train(resume=True, **RUN)
    assert contents(run) == before


def test_a_run_stored_in_format_1_goes_on_as_it_first_did(tmp_path):
    """The folder is never written again: it stands for what users have on their disks."""
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path, dirs_exist_ok=True)
    expected = tiny.outcome(tmp_path / "run")[0]  # its metrics run on past its checkpoint
    assert json.loads(Path("run/checkpoints/step-2/checkpoint.json").read_text())["format"] == 1
    run = moezoo.finetune(moezoo.Recipe.load("run/recipe.toml"), resume=True)
    lines = zip(tiny.outcome(run)[0], expected, strict=True)
    tiny.assert_close([{key: line[key] for key in stored} for line, stored in lines], expected)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-2", "step-4"]


@pytest.mark.parametrize(("name", "number", "quantize"), [("format-1-nf4", 1, "nf4-all"), ("format-2", 2, "nf4")])
def test_a_stored_nf4_run_goes_on_with_the_same_weights_packed(command, tmp_path, name, number, quantize):
    """Both recipes say nf4. Their folders are never written again, and use the base and the data of format-1."""
    stored = Path(__file__).parent
    shutil.copytree(stored / "format-1", tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("run"))
    run = shutil.copytree(stored / name / "run", tmp_path / "run")
    assert json.loads((run / "checkpoints/step-2/checkpoint.json").read_text())["format"] == number

    def results():
        lines = tiny.read_lines(run / "metrics.jsonl")
        return [{key: line[key] for key in ("loss", "grad_norm", "eval_loss") if key in line} for line in lines]

    expected, recipe = results(), moezoo.Recipe.load(run / "recipe.toml")
    command("export", run / "checkpoints/step-2", "--merge", "--output=merged")
    for _ in range(2):  # the second time from a checkpoint of today's format
        moezoo.finetune(recipe, resume=True)
        tiny.assert_close(results(), expected)
    assert moezoo.Recipe.load(run / "recipe.toml").model.quantize == quantize
    settings = ("--set=model.dtype=float32", f"--set=model.quantize={quantize}")
    evaluated = json.loads(command("eval", run, "--data=train.jsonl", "--json", *settings).out)
    assert evaluated["loss"] == pytest.approx(expected[-1]["eval_loss"], abs=1e-4)


def test_other_examples_are_described_and_need_check_data_to_be_false(train, command, data, capsys):
    settings = {key: value for key, value in RUN.items() if key != "train__steps"} | {"train__epochs": 2}
    edit_manifest((run := rewind(train(**settings), 2)) / "checkpoints/step-2", {"split_digest": None})
    tiny.write_lines(data, [{key: ids[:-1] for key, ids in each.items()} for each in tiny.read_lines(data)[:8]])
    tokens = tiny.read_lines(run / "metrics.jsonl")[0]["tokens"]
    with pytest.raises(moezoo.MoezooError, match=rf"(?s)Step 1 had {tokens} tokens.*earlier moezoo.*check_data=false"):
        train(resume=True, **settings)
    command("export", run / "checkpoints/step-2", "--output=out")
    train(resume=True, **settings, train__check_data=False)
    said = capsys.readouterr().err
    assert "examples are not those" in said and "shortened from 6 steps to 4" in said and "step 4/4" in said
    train(resume=True, **settings)
    assert "finished  already" in capsys.readouterr().err


def test_a_run_keeps_the_first_releases_split_and_notices_any_other_change_of_it(train, monkeypatch):
    def hold_out(indices):
        monkeypatch.setattr(datasets, "held_out_mask", lambda *_: np.isin(np.arange(10), indices))

    settings = RUN | {"data__eval_fraction": 0.2}
    hold_out([3, 7])  # as the first release did with this seed
    expected = tiny.outcome(run := train(**settings))
    edit_manifest(run / "checkpoints/step-2", {"split_digest": None})
    hold_out([3, 5])
    for step in (2, 4):  # the second was saved by the resumed run
        tiny.assert_close(
            tiny.outcome(train(resume=True, **settings | {"output__dir": rewind(run, step)})), expected, 0
        )
    rewind(train(**settings | {"output__dir": "later"}), 2)
    hold_out([3, 6])
    with pytest.raises(moezoo.MoezooError, match="now holds out others"):
        train(resume=True, **settings | {"output__dir": "later"})


def test_a_moved_run_goes_on_where_it_is_and_asks_for_what_else_has_moved(train, command, own_checkpoint, data):
    expected = tiny.outcome(run := train(**RUN, model__name=(base := own_checkpoint())))
    rewind(run, 4).rename("moved"), base.rename("base"), data.rename("data.jsonl")
    resume = ["train", "moved/recipe.toml", "--resume"]
    for flag, place in (("--model", "base"), ("--data", "data.jsonl")):
        assert f"its new place with {flag}" in command(*resume, status=2).err
        resume += [flag, place]
    assert "from moved/checkpoints/step-4" in command(*resume).err and not run.exists()
    tiny.assert_close(tiny.outcome(Path("moved")), expected, 0)


@pytest.mark.parametrize(
    ("recipe", "name"),
    [("full", "model.safetensors"), ("full", "tokenizer.json"), ("lora", "adapter_model.safetensors")],
)
def test_a_damaged_result_is_written_again(train, command, data, recipe, name):
    expected = contents(final := train(recipe, **RUN | {"output__dir": "my run"}) / "final")
    (final / name).write_bytes(expected[final / name][:-9])
    resume = shlex.split(command("eval", "my run", "--data", data, status=2).err.partition("anew with: moezoo")[2])
    assert f"{name} is truncated" in command(*resume).err and contents(final) == expected
    assert (final.with_suffix(".damaged") / name).exists()
    (final / name).unlink()
    assert f"{name} is missing" in command(*resume).err and contents(final) == expected
    (final / name).unlink(), shutil.rmtree("my run/checkpoints")
    assert "No checkpoint is left" in command(*resume, status=2).err


def test_a_finished_run_writes_its_result_again_in_another_dtype(train):
    train(**RUN)
    run = train(resume=True, **RUN, output__dtype="bfloat16")
    dtypes = [str(tiny.tensors_in(run / name)["lm_head.weight"].dtype) for name in ("final-step-6", "final")]
    assert dtypes == ["torch.float32", "torch.bfloat16"]


@pytest.mark.parametrize("recipe", ["lora", "dpo"])
def test_a_run_that_went_on_from_an_adapter_resumes_only_from_that_one(train, checkpoint, recipe):
    first = train("lora", **RUN | {"output__dir": "first", "train__steps": 2})
    settings = RUN | {"model__name": first}
    if recipe == "dpo":
        settings["data__train"] = tiny.write_lines(Path("pairs.jsonl"), tiny.preference_records(8))
    expected = tiny.outcome(run := train(recipe, **settings))
    train("lora", resume=True, **RUN | {"output__dir": "first", "train__steps": 3})
    before = contents(rewind(run, 4))
    for other in (first, checkpoint()):
        with pytest.raises(moezoo.MoezooError, match="the adapter that was then in first"):
            train(recipe, resume=True, **settings | {"model__name": other})
    assert contents(run) == before
    train(recipe, resume=True, **settings | {"model__name": "first/final-step-2"})
    tiny.assert_close(tiny.outcome(run), expected, 0)


def test_a_reward_is_known_by_its_file_and_not_by_how_that_is_named(train, monkeypatch, capsys):
    def resume(reward):
        return train("grpo", resume=True, **settings, grpo__reward=reward)

    code = "def f(completions, **_):\n    return [float(len(str(each))) for each in completions]\n"
    (reward := Path("reward.py").absolute()).write_text(code + "g = f\n")
    settings = {"data__train": tiny.write_lines(Path("a.jsonl").absolute(), [{"prompt": "1+1"}]), "train__steps": 2}
    settings |= {"grpo__max_new_tokens": 3, "output__save_every": 1, "output__dir": Path("run").absolute()}
    expected = tiny.outcome(run := resume("reward.py:f"))
    Path("elsewhere").mkdir(), monkeypatch.chdir("elsewhere"), shutil.copy(reward, ".")
    for name in ("../reward.py:f", "./reward.py:f"):
        rewind(run, 1)
        tiny.assert_close(tiny.outcome(resume(name)), expected, 0)
    rewind(run, 1), Path("reward.py").write_text(code), reward.write_text(code + "g = f  # mended\n")
    for name, message in (("reward.py:f", "no copy of the run's"), ("../reward.py:g", r"grpo\.reward was")):
        with pytest.raises(moezoo.MoezooError, match=message):
            resume(name)
    resume("../reward.py:f")
    assert "has been edited since step 1" in capsys.readouterr().err


def test_a_setting_that_has_no_effect_may_change(train, data, capsys):
    expected = tiny.outcome(run := train("lora", **RUN))
    idle = {"train__batch_tokens": 99, "optimizer__decay": 0.5, "lora__expert_rank": 16, "data__max_length": 99}
    train("lora", resume=True, **RUN | idle | {"output__dir": rewind(run, 4)})
    tiny.assert_close(tiny.outcome(run), expected, 0)
    shutil.rmtree(run / "checkpoints")
    train("lora", resume=True, **RUN | idle, data__train=f"./{data.name}")
    assert "finished  already" in capsys.readouterr().err


def test_a_run_of_only_warm_up_can_end_where_it_is(train, data):
    rewind(train(**RUN, optimizer__warmup=1.0), 4)
    tiny.write_lines(data, tiny.read_lines(data)[:8])
    run = train(resume=True, **RUN | {"train__steps": 4}, optimizer__warmup=1.0, train__check_data=False)
    assert (run / "final").exists() and len(tiny.read_lines(run / "metrics.jsonl")) == 4
