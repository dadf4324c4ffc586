"""When checkpoints are written, what they hold, and what a failed one leaves."""

import pickle
import shutil
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import moezoo
from moezoo import checkpoint as tensors
from moezoo.run import saver
from moezoo.train.step import Trainer
from tests import tiny

RUN = {"train__steps": 5, "train__batch_examples": 4, "optimizer__lr": 0.01, "output__dir": "run"}


def saved(run="run"):
    return sorted(path.name for path in Path(run, "checkpoints").glob("*"))


@pytest.mark.parametrize(
    ("every", "keep", "steps"), [(2, 9, [2, 4, 5]), ("epoch", 9, [3, 5]), (1, 2, [4, 5]), (500, 2, [5])]
)
def test_the_due_steps_and_the_last_are_saved_and_the_newest_kept(train, every, keep, steps):
    assert saved(train(**RUN, output__save_every=every, output__keep=keep)) == [f"step-{step}" for step in steps]


@pytest.mark.parametrize("memory", [10**12, 0])
def test_a_slow_save_holds_its_own_step_and_is_waited_for(train, command, monkeypatch, memory):
    write, in_background, present = tensors.write_tensors, [], []

    def slowly(*arguments, **options):
        in_background.append(threading.current_thread() is not threading.main_thread())
        time.sleep(0.2)
        write(*arguments, **options)
        present.append([name for name in saved() if name.startswith("step")])

    constant = RUN | {"optimizer__schedule": "constant"}
    expected = tiny.tensors_in(train(**constant | {"train__steps": 4, "output__dir": "four"}) / "final")
    monkeypatch.setattr(saver, "write_tensors", slowly)
    monkeypatch.setattr(saver, "spare_memory", lambda: memory)
    train(**constant, output__save_every=1)
    assert in_background == [memory > 0] * 5
    assert present == [[], ["step-1"], ["step-1", "step-2"], ["step-2", "step-3"], ["step-3", "step-4"]]
    command("export", "run/checkpoints/step-4", "--output", "out")
    tiny.assert_close(tiny.tensors_in(Path("out")), expected, 0)


def test_a_lora_checkpoint_holds_only_what_it_trains(train):
    index = tensors.TensorReader(train("lora", **RUN) / "checkpoints/step-5").read_metadata().state_dict_metadata
    assert {key.rpartition(".")[2] for key in index} == {"a", "b", "expert_load"}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("file", ["__0_0.distcp", ".metadata.tmp", "checkpoint.json"])
def test_a_full_disk_is_explained_and_leaves_the_last_checkpoint_whole(train, monkeypatch, file):
    settings, take_step = RUN | {"output__save_every": 2, "output__keep": 1}, Trainer.step

    def step(self, number, *arguments):
        if number == 4:
            (staging := Path("run/checkpoints/.step-4.partial")).mkdir(parents=True)
            (staging / file).symlink_to("/dev/full")
        return take_step(self, number, *arguments)

    expected = tiny.outcome(train(**settings | {"output__dir": "whole"}))
    with monkeypatch.context() as patch, pytest.raises(moezoo.MoezooError, match=r"step-4: No space left.*--resume"):
        patch.setattr(Trainer, "step", step)
        train(**settings)
    assert saved() == ["step-2"]
    tiny.assert_close(tiny.outcome(train(resume=True, **settings)), expected, 0)


def test_room_for_due_checkpoints_is_checked_first_and_the_last_gives_way_to_the_result(
    train, checkpoint, monkeypatch, capsys
):
    room = 2 * (checkpoint() / "model.safetensors").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=room))
    with pytest.raises(moezoo.MoezooError, match=r"with 3 checkpoints.*output\.keep"):
        train(**RUN, output__save_every=1)
    assert (train(**RUN) / "final").exists() and not saved()
    assert "gets no checkpoint" in capsys.readouterr().err


def test_two_runs_cannot_share_a_folder(train, monkeypatch):
    take_step, refusals = Trainer.step, []

    def step(self, *arguments):
        with pytest.raises(moezoo.MoezooError) as refusal:
            train(resume=True, **RUN)
        refusals.append(str(refusal.value))
        return take_step(self, *arguments)

    monkeypatch.setattr(Trainer, "step", step)
    train(**RUN)
    assert len(refusals) == 5 and all("still going" in refusal for refusal in refusals)
    with pytest.raises(moezoo.MoezooError, match="Go on with --resume"):
        train(**RUN)


def test_a_users_own_recipe_is_not_taken_for_a_run(train):
    Path("run").mkdir()
    Path("run/recipe.toml").write_text("[lora]  # mine")
    with pytest.raises(moezoo.MoezooError, match="already holds files"):
        train(resume=True, **RUN)


@pytest.mark.parametrize(("recipe", "family"), [("full", "deepseek_v2"), ("lora", "qwen2_moe"), ("lora", "granitemoe")])
def test_an_exported_checkpoint_equals_the_result(train, command, own_checkpoint, recipe, family):
    def files(folder):
        return {file.name: file.read_bytes() for file in Path(folder).iterdir()}

    chats = tiny.write_lines(Path("chats.jsonl"), [{"prompt": "2+2", "completion": "four"}])
    base = own_checkpoint(family, dtype=torch.bfloat16)
    train(recipe, **RUN, model__name=base, data__train=chats, data__template="alpaca")
    base.rename("moved")
    command("export", "run/checkpoints/step-5", "--output", "out")
    assert files("out") == files("run/final")
    ran = command("eval", "run/checkpoints/step-5", "--data", chats, status=2 * (recipe == "lora"))
    assert "model.name=BASE" in ran.err if recipe == "lora" else "loss" in ran.out
    if recipe == "lora":
        merge = ("export", "run/checkpoints/step-5", "--merge", "--output", "merged")
        assert "model.name=BASE" in command(*merge, status=2).err
        command(*merge, "--set", "model.name=moved")
        moezoo.merge_lora(model := moezoo.from_pretrained("moved", adapter="run"))
        moezoo.save_pretrained(model, "expected")
        assert files("merged") == files("expected") | {"README.md": files("out")["README.md"]}
        tiny.edit_tensors(Path("moved/model.safetensors"), lambda weights: weights["model.norm.weight"].add_(1))
        assert "are not those" in command(*merge, "--overwrite", "--set", "model.name=moved", status=2).err


def test_an_index_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return print, ("ran",)

    (tmp_path / ".metadata").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(moezoo.MoezooError, match=r"builtins\.print, which was not loaded"):
        tensors.TensorReader(tmp_path).fill({"x": torch.zeros(1)})


@pytest.mark.parametrize("is_readable", [True, False])
def test_the_index_of_a_later_torch_opens_or_names_both_versions(tmp_path, monkeypatch, is_readable):
    properties = torch.distributed.checkpoint.metadata.TensorProperties
    state = properties.__getstate__
    with monkeypatch.context() as later:
        later.setattr(torch, "__version__", "9.0")
        later.setattr(properties, "__getstate__", lambda self: (*state(self), (1,)) if is_readable else (1, 2))
        tensors.write_tensors({"weights/x": torch.ones(3)}, tmp_path, None, on_host=True)
    if is_readable:
        assert tensors.TensorReader(tmp_path).weight("x").tolist() == [1, 1, 1]
    else:
        with pytest.raises(moezoo.MoezooError, match=f"torch 9.0, and this is torch {torch.__version__[:4]}"):
            tensors.TensorReader(tmp_path).weight("x")
