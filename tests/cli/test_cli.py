"""The command line: its output, its messages and its exit statuses."""

import json
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch

import moezoo
from moezoo.distributed import world
from tests import tiny

EAGER = ("--set", "train.compile=false")


def test_help_and_a_recipe_need_no_torch():
    code = "import sys, moezoo.cli; moezoo.Recipe.load('lora'); assert 'torch' not in sys.modules; moezoo.cli.main()"
    assert "generate" in subprocess.check_output([sys.executable, "-c", code, "--help"], text=True)


def test_the_public_names():
    names = "MoezooError Recipe add_lora disable_adapter finetune from_config from_pretrained generate load_tokenizer"
    names += " merge_lora"
    assert dir(moezoo) == [*names.split(), "save_adapter", "save_pretrained"]
    assert all(callable(getattr(moezoo, name)) for name in dir(moezoo))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "lorra"], "Did you mean lora?"),
        (["train", "lora", "--data", "train.jsonl"], "needs model.name"),
        (["train", "lora", "--set", "lora.rnak=4"], "Did you mean lora.rank?"),
        (["train", "lora", "--set", "lora.rank"], "KEY=VALUE"),
        (["train", "lora", "--model", "own", "--data", "absent.jsonl"], "Cannot read absent.jsonl"),
        (["train", "lora", "--model", "own", "--data", "train.jsonl", "--output", "own"], "own is in use"),
        (["train", "lora", "--model", "own", "--data", "train.jsonl", "--output", "train.jsonl/run"], "is a file"),
        (["train", "lora", "--model", "own", "--data", "train.jsonl", "--set", "lora.targets=mlp,qproj"], "q_proj?"),
        (["train", "lora", "--model", "own", "--data", "train.jsonl", "--set", "train.batch_tokens=8"], "never split"),
        (["train", "lora", "--model", "own", "--data", "train.jsonl", "--set", "data.template=vicuna"], "Jinja file"),
        (["train", "lora", "--model", "own", "--data", "train.jsonl", "--set", "model.device=cuda"], "no NVIDIA GPU"),
        (["train", "lora", "--model", "own", "--data", "train.jsonl"], "no model.safetensors"),
        (["train", "lora", "--model", "own", "--data", "train.jsonl", "--resume"], "--resume needs output.dir"),
        (["train", "lora", "--model", "own", "--data", "train.jsonl", "--output", "own", "--resume"], "own is in use"),
        (["train", "lora", "--model", "own", "--data", "train.jsonl", "--set", "parallel.replicas=2"], "from: 1."),
        (["eval", ".", "--data", "train.jsonl"], "no config.json"),
        (["eval", "own", "--data", "train.jsonl", "--adapter", "own"], "no adapter_config.json"),
        (["generate", "own/config.json", "--prompt", "hi"], "is a file"),
        (["generate", "own", "--prompt", "\udcff"], "not valid Unicode"),
        (["eval", "x" * 300, "--data", "train.jsonl"], "too long"),
        (
            ["train", "lora", "--model", "own", "--data", "train.jsonl", "--set", "lora.rank=10000000000"],
            "equal to 8192",
        ),
        (["train", "lora", "--set", "lora.targets=" + "[" * 5000 + "1"], "lora.targets cannot be"),
        (["export", "own", "--output", "own"], "already holds a result"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_nothing_behind(
    command, own_checkpoint, data, tmp_path, arguments, message
):
    (own_checkpoint() / "model.safetensors").unlink()  # so any other message came before the weights were needed
    before = sorted(tmp_path.rglob("*"))
    ran = command(*arguments, status=2)
    assert ran.err.startswith("error: ") and message in ran.err
    assert (ran.out, sorted(tmp_path.rglob("*"))) == ("", before)


def test_export_copies_an_adapter_or_merges_it_into_a_base_that_has_moved(command, own_checkpoint, data, tmp_path):
    command(
        "train",
        "lora",
        "--model",
        own_checkpoint(),
        "--data",
        data,
        "--output",
        "run",
        "--set=optimizer.lr=.01",
        *EAGER,
    )
    command("export", "run", "--output", "adapter")
    tiny.assert_close(tiny.tensors_in(tmp_path / "adapter"), tiny.tensors_in(tmp_path / "run/final"), 0)
    (tmp_path / "own").rename("moved")
    assert "base of the adapter" in command("export", "adapter", "--merge", "--output", "merged", status=2).err
    command("export", "adapter", "--merge", "--output", "merged", "--set", "model.name=moved")
    base, adapted, merged = (
        json.loads(command("eval", *model, "--data", data, "--json", "--set", "model.dtype=float32").out)["loss"]
        for model in (["moved"], ["run", "--set", "model.name=moved"], ["merged"])
    )
    assert adapted == pytest.approx(merged)
    assert adapted < base
    ran = command(
        "eval", "moved", "--adapter", "run", "--data", data, "--set=model.dtype=float32", "--set=optimizer.lr=1"
    )
    assert f"loss {adapted:.4f}" in ran.out and "does not use optimizer.lr" in ran.err


def test_raw_generation_continues_the_prompt(command, checkpoint):
    tokenizer = moezoo.load_tokenizer(checkpoint())
    ids = moezoo.generate(
        moezoo.from_pretrained(checkpoint()), torch.tensor([tokenizer.encode("hi")]), max_new_tokens=5
    )
    ran = command(
        "generate", checkpoint(), "--prompt", "hi", "--raw", "--max-new-tokens", "5", "--set=model.dtype=float32"
    )
    assert ran.out == tokenizer.decode(ids[0, 3:], skip_special_tokens=True) + "\n"


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, "a\\x1b[2J\\x07\tb\n"), (False, "a\x1b[2J\x07\tb\n")])
def test_a_terminal_never_gets_a_models_control_characters(command, monkeypatch, is_terminal, shown):
    pieces = [(("a\x1b[2J", "\x1b[2J", ()), False), (("\x07\tb", "", ()), True)]
    monkeypatch.setattr("moezoo.cli.generate.Responder", lambda *_, **__: SimpleNamespace(answer=lambda *_: pieces))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    ran = command("generate", "any", "--prompt", "hi")
    assert ran.out == shown and "\x1b" not in ran.err


def test_gpus_that_torch_cannot_use_stop_a_run_unless_overruled(command, checkpoint, data, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA A100'\necho 'GPU 1: NVIDIA A100'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    train = ("train", "lora", "--model", checkpoint(), "--data", data, *EAGER)
    message = command(*train, status=2).err
    assert "2 NVIDIA GPUs that torch cannot use" in message and "model.device=cpu" in message
    command(*train, "--set", "model.device=cpu")


def test_idle_gpus_get_the_torchrun_line(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(sys, "argv", ["/usr/bin/moezoo", "train", "my recipe.toml"])
    world.warn_of_idle_gpus(torch.device("cuda"), 8)
    assert not capsys.readouterr().err
    world.warn_of_idle_gpus(torch.device("cuda"), 1)
    assert "torchrun --nproc-per-node 8 -m moezoo train 'my recipe.toml'" in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_saves_and_exits_with_its_signal_and_no_result(checkpoint, data, tmp_path, number):
    arguments = ["train", "full", "--model", checkpoint(), "--data", data, "--output", "run", "--set=train.steps=9999"]
    metrics, command = tmp_path / "run/metrics.jsonl", [sys.executable, "-m", "moezoo", *arguments, *EAGER]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.05)
        process.send_signal(number)
        said = process.communicate()[1]
    assert "Traceback" not in said and "--resume" in said
    assert process.returncode == 128 + number
    assert not (tmp_path / "run/final").exists()
    assert os.listdir(tmp_path / "run/checkpoints") == [f"step-{tiny.read_lines(metrics)[-1]['step']}"]  # noqa: PTH208
