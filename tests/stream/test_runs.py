"""Runs and commands that stream from a checkpoint's files = those that hold the model."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import moezoo
from moezoo.stream.schedule import Schedule
from tests import agents, plain_loop, quantized, tiny
from tests.runs import rewind

SETTINGS = plain_loop.SETTINGS | {"train.batch_examples": 5, "train.steps": 3, "output.save_every": 2}
STREAMED = {"model.stream": True, "train.tile_tokens": 24}
FLAGS = [f"--set={key}={json.dumps(value)}" for key, value in STREAMED.items()]


@pytest.fixture
def streams(monkeypatch):
    """Lists, for each model that is given the schedule, whether any of its weights are in files."""
    seen, make = [], Schedule.__init__
    monkeypatch.setattr(
        Schedule, "__init__", lambda own, model, *rest: (seen.append(model.streams), make(own, model, *rest))[1]
    )
    return seen


@pytest.fixture
def both_ways(train, streams, tmp_path):
    def run(recipe, records=None, **settings):
        data = tiny.write_lines(tmp_path / "own.jsonl", records or tiny.related_records(10))
        settings = SETTINGS | {"data.train": data, "data.eval": data} | settings
        expected = tiny.outcome(train(recipe, **settings))
        assert not streams
        tiny.assert_close(tiny.outcome(train(recipe, **settings | STREAMED)), expected)
        assert streams[0] == (recipe != "full")

    return run


@pytest.mark.parametrize("recipe", ["lora", "esft", "full"])
def test_each_method_gives_the_same_run(both_ways, recipe):
    both_ways(recipe, train__balance_weight=0.5)


def test_dpo_gives_the_same_run(both_ways):
    both_ways("dpo", tiny.preference_records(10))


def test_grpo_gives_the_same_run(both_ways):
    Path("rewards.py").write_text(
        "def evens(completion_ids, **_):\n    return [ids[0] % 2 for ids in completion_ids]\n"
    )
    settings = {"grpo.reward": "rewards.py:evens", "grpo.group": 4, "grpo.max_new_tokens": 3, "grpo.beta": 0.1}
    both_ways("grpo", [{"prompt": f"What is {n}?"} for n in range(5)], **settings)


@pytest.mark.full
def test_episodes_give_the_same_run(both_ways, own_checkpoint):
    own = {"grpo.tools": f"{agents.__file__}:add", "grpo.reward": f"{agents.__file__}:turns", "grpo.group": 3}
    own |= {"model.name": agents.as_agent(own_checkpoint()), "grpo.max_new_tokens": 90, "train.steps": 1}
    with agents.scripted(own["model.name"]):
        both_ways("grpo", [{"prompt": "Add."}], **own | {"train.micro_batch_tokens": 200, "data.eval": None})


@pytest.mark.parametrize("quantize", ["nf4", "int8", "fp8"])
def test_weights_are_packed_on_their_way(both_ways, quantize):
    both_ways("lora", model__quantize=quantize)


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
@pytest.mark.parametrize("quantize", ["none", "stored"])
def test_a_quantized_checkpoint_streams(both_ways, checkpoint, tmp_path, family, quantize):
    packed, _ = quantized.write(checkpoint(family, hidden_size=64, intermediate_size=32), tmp_path, scales_apart=True)
    both_ways("lora", model__name=packed, model__quantize=quantize)


def test_a_pickled_checkpoint_in_bfloat16_streams(both_ways, own_checkpoint):
    folder = own_checkpoint(dtype=torch.bfloat16)
    torch.save(tiny.tensors_in(folder), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    both_ways("lora", model__name=folder)


@pytest.mark.parametrize(("first", "then"), [({}, STREAMED), (STREAMED, {"model.stream": False})])
def test_a_run_resumes_with_streaming_switched(train, streams, first, then):
    expected = tiny.outcome(run := train("lora", **SETTINGS | first))
    train("lora", resume=True, output__dir=rewind(run, 2), **SETTINGS | then)
    tiny.assert_close(tiny.outcome(run), expected)
    assert streams == [True]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(os.remove, "cannot be read any more"), (lambda file: os.truncate(file, 9000), "has changed")],
    ids=["vanishes", "changes"],
)
def test_a_file_that_is_spoiled_in_mid_run_stops_it_with_its_last_step_saved(own_checkpoint, data, spoil, message):
    file = own_checkpoint() / "model.safetensors"
    settings = SETTINGS | STREAMED | {"model.name": file.parent, "data.train": data, "train.compile": False}
    recipes = [moezoo.Recipe.load("lora", overrides=settings | {"output.dir": name}) for name in ("whole", "run")]
    expected, copy = tiny.outcome(moezoo.finetune(recipes[0])), shutil.copy(file, "copy")
    with pytest.raises(moezoo.MoezooError, match=f"model.safetensors {message}.* Step 1 is saved"):
        moezoo.finetune(recipes[1], on_step=lambda line: spoil(file))
    shutil.copy(copy, file)
    tiny.assert_close(tiny.outcome(moezoo.finetune(recipes[1], resume=True)), expected, 0)


def test_a_table_of_ngrams_that_is_written_over_stops_the_run(own_checkpoint, data):
    file = own_checkpoint("qwen4_exp") / "model.safetensors"
    settings = SETTINGS | {"model.name": file.parent, "data.train": data, "train.compile": False}
    with pytest.raises(moezoo.MoezooError, match=r"has changed.* Step 1 is saved"):
        moezoo.finetune(moezoo.Recipe.load("lora", overrides=settings), on_step=lambda _: os.truncate(file, 100))


def test_the_commands_give_the_same_results(command, train, data, streams):
    run, exact = train("lora", **SETTINGS), "--set=model.dtype=float32"
    for name in ("eval", "routing"):
        outs = (command(name, run, "--data", data, "--json", exact, *flags).out for flags in ([], FLAGS))
        tiny.assert_close(*(json.loads(out) | {"source": 0} for out in outs))
    outs = {
        command("generate", run, "--prompt=Hi", "--max-new-tokens=6", exact, *flags).out for flags in ([], FLAGS[:1])
    }
    assert len(outs) == 1
    assert streams == 4 * [True]


def test_a_merge_holds_no_more_than_its_share_of_a_limit(command, train):
    run = train("lora", **SETTINGS)
    command("export", run, "--merge", "--output=whole")
    command("export", run, "--merge", "--output=cut", "--set=train.max_memory_gib=0.0003")
    assert len(files := list(Path("cut").glob("*.safetensors"))) > 1 and all(x.stat().st_size < 90_000 for x in files)
    tiny.assert_close(tiny.tensors_in(Path("cut")), tiny.tensors_in(Path("whole")), 0)


def test_eval_makes_room_for_its_longest_example(command, checkpoint, tmp_path):
    data = tiny.write_lines(tmp_path / "long.jsonl", [{"input_ids": [7] * 2100}])
    ran = command("eval", checkpoint(max_position_embeddings=4096), "--data", data, "--json")
    assert json.loads(ran.out)["label_tokens"] == 2099


def test_a_layout_that_shards_the_model_is_refused(command, checkpoint):
    flags = "--gpus=2", "--gpu=h100-80g", "--set=parallel.expert_degree=2", *FLAGS
    assert (
        "parallel.expert_degree cannot be 2" in command("plan", "lora", "--model", checkpoint(), *flags, status=2).err
    )
