"""However a run ends, its good steps are saved. Users' functions run as they would in any other process."""

import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import moezoo
from moezoo.cli import own_process
from moezoo.run import metrics, saver
from moezoo.train.step import Trainer
from tests import tiny


@pytest.fixture
def finetune(checkpoint, data):
    """A run of four steps in run/, each of one micro-batch. Its balance loss needs each step's load of the experts."""

    def run(settings=(), **how):
        overrides = {"model.name": checkpoint(), "data.train": data, "model.dtype": "float32", "train.compile": False}
        overrides |= {"train.steps": 4, "train.batch_examples": 3, "train.balance_weight": 0.5, "optimizer.lr": 0.01}
        overrides |= {"output.dir": "run", **dict(settings)}
        return moezoo.finetune(moezoo.Recipe.load("full", overrides=overrides), **how)

    return run


@pytest.fixture
def sigterm(monkeypatch):
    """Exits on SIGTERM, as the command line does."""
    monkeypatch.setattr(saver, "TICK", 0.02)
    monkeypatch.setattr(saver, "_STUCK", float("inf"))  # which would end this process
    inherited = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    yield
    signal.signal(signal.SIGTERM, inherited)


def saved():
    return sorted(int(path.name.removeprefix("step-")) for path in Path("run/checkpoints").glob("step-*"))


def at_third_call(mishap):
    """Returns a function that gives back its argument, and so serves as `loss` and as `on_step`."""
    calls = count(1)
    return lambda given: mishap(given) if next(calls) == 3 else given


def assert_goes_on_as_if_uninterrupted(finetune, **how):
    assert not Path("run/final").exists()
    expected = tiny.outcome(finetune({"output.dir": "whole"}, **how))
    tiny.assert_close(tiny.outcome(finetune(resume=True, **how)), expected, 0)


def same(losses):
    return losses


@pytest.mark.parametrize(
    ("name", "mishap", "error", "step"),
    [
        ("on_step", lambda _: sys.exit(), SystemExit, 3),
        ("loss", lambda _: sys.exit(), SystemExit, 2),
        ("loss", lambda _: 1 / 0, ZeroDivisionError, 2),
        ("loss", torch.mean, moezoo.MoezooError, 2),
        ("loss", lambda losses: losses * torch.nan, moezoo.MoezooError, 2),
        ("loss", lambda losses: (losses * 0).sqrt(), moezoo.MoezooError, 2),  # only its gradient is not finite
    ],
)
def test_the_last_good_step_is_saved_and_the_error_goes_on(finetune, name, mishap, error, step):
    with pytest.raises(error):
        finetune(**{name: at_third_call(mishap)})
    assert saved() == [step] and "failed: " in Path("run/report.html").read_text()
    assert_goes_on_as_if_uninterrupted(finetune, **{name: same})


def test_running_out_of_memory_saves_the_step_before(finetune, monkeypatch):
    def step(self, number, *arguments, take=Trainer.step):
        if number == 3:
            raise MemoryError
        return take(self, number, *arguments)

    with monkeypatch.context() as patch, pytest.raises(moezoo.MoezooError, match="ran out of memory"):
        patch.setattr(Trainer, "step", step)
        finetune()
    assert saved() == [2]
    assert_goes_on_as_if_uninterrupted(finetune)


def test_weights_that_are_not_finite_never_take_a_checkpoints_place(finetune, monkeypatch):
    monkeypatch.setattr("moezoo.train.step.learning_rate", lambda _, step, steps: 1e300 if step == 2 else 0.01)
    with pytest.raises(moezoo.MoezooError, match="After step 2 the trained weights are not finite"):
        finetune({"output.save_every": 1, "output.keep": 1})
    assert saved() == [1]


def signal_soon():
    threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGTERM]).start()


def blocks(_):
    signal_soon()
    threading.Event().wait(60)
    pytest.fail("It was never interrupted")


def backtracks(_):
    """It holds the GIL, so no thread can send the signal."""
    (reader, writer), parent = os.pipe(), os.getpid()

    def send():
        os.read(reader, 1)  # not during the fork, whose hooks would swallow the handler's exception
        os.kill(parent, signal.SIGTERM)

    multiprocessing.get_context("fork").Process(target=send).start()
    os.write(writer, b".")
    re.match("(a+)+b", "a" * 64)


def blocks_again(given):
    try:
        blocks(given)
    finally:
        threading.Event().wait(60)
        pytest.fail("It was interrupted only once")


@pytest.mark.usefixtures("sigterm")
@pytest.mark.parametrize(
    ("name", "hang", "step"), [("loss", blocks, 2), ("on_step", backtracks, 3), ("on_step", blocks_again, 3)]
)
def test_a_signal_ends_a_function_that_hangs(finetune, name, hang, step):
    with pytest.raises(SystemExit) as ended:
        finetune(**{name: at_third_call(hang)})
    assert ended.value.code == 143 and saved() == [step]
    assert_goes_on_as_if_uninterrupted(finetune, **{name: same})


@pytest.mark.usefixtures("sigterm")
def test_a_thread_saves_when_a_function_catches_every_interruption(finetune, monkeypatch):
    def retries_for_ever(_):
        signal_soon()
        while True:
            try:
                while not ends:
                    time.sleep(0.01)
                break
            except BaseException:
                continue

    ends = []
    monkeypatch.setattr(saver, "_STUCK", 6)
    monkeypatch.setattr(saver, "os", SimpleNamespace(_exit=lambda status: ends.append((status, saved()))))
    with pytest.raises(SystemExit):
        finetune(on_step=at_third_call(retries_for_ever))
    assert ends[0] == (143, [3])


@pytest.mark.parametrize("is_command", [False, True])
def test_a_forked_worker_can_be_terminated_at_once(finetune, monkeypatch, is_command):
    def fork_and_terminate(line):
        (worker := multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])).start()
        time.sleep(0.02 * (line["step"] - 1))
        worker.terminate()
        worker.join(20)
        statuses.append(worker.exitcode)
        worker.kill()

    statuses = []
    monkeypatch.setattr("moezoo.cli.tune", lambda: None)
    with own_process() if is_command else nullcontext():
        finetune(on_step=fork_and_terminate)
    assert statuses == [-signal.SIGTERM] * 4 and Path("run/final").exists()


def test_a_function_may_change_the_working_directory(finetune):
    def wander(given):
        os.chdir(elsewhere)
        time.sleep(0.05)  # while a checkpoint is being written
        return given

    (elsewhere := Path("elsewhere").absolute()).mkdir()
    expected = tiny.outcome(finetune({"output.dir": "whole"}, loss=same))
    tiny.assert_close(tiny.outcome(finetune({"output.save_every": 1}, on_step=wander, loss=wander)), expected, 0)
    assert saved() == [3, 4] and not any(elsewhere.iterdir())


def test_by_default_a_run_saves_by_the_clock(finetune, monkeypatch):
    clock = [0]
    monkeypatch.setattr(saver, "time", SimpleNamespace(monotonic=lambda: clock[-1]))
    monkeypatch.setattr(saver, "spare_memory", lambda: 0)  # so that each save ends within its step
    finetune({"train.steps": 9, "output.keep": 9}, on_step=lambda line: clock.append(120 * line["step"]))
    assert saved() == [4, 8, 9]


def test_settings_at_their_extremes_train_or_stop_with_a_message(train):
    assert (train("esft", esft__gate_mass=1e-320, optimizer__clip=1e-40) / "final").exists()
    with pytest.raises(moezoo.MoezooError, match="not finite"):
        train(optimizer__lr=1e30, optimizer__weight_decay=1e30, optimizer__precision="bfloat16", output__dir="run")


@pytest.mark.parametrize(
    "reporter",
    [
        "train.loop.announce",
        "run.folder.describe_step",
        "run.metrics._listed",
        "run.metrics._peak_memory",
        "run.metrics.Utilization._flops",
        "run.metrics.CollapseWatch._collapsed",
        "train.objectives.grpo.Sampler.reply",
        "doctor.profile.profile",
        "doctor.profile.attribute",
        "run.metrics._flat",
        "run.folder.RunFolder._write_routing",
        "run.folder.render",
        "run.result.model_card",
    ],
)
def test_a_reporter_that_fails_warns_once_and_the_run_finishes(finetune, monkeypatch, capsys, reporter):
    monkeypatch.setattr(f"moezoo.{reporter}", lambda *_, **__: 1 / 0)
    monkeypatch.setitem(metrics._OPEN, "tensorboard", lambda *_: nullcontext(len))
    Path("reward.py").write_text("def f(completions, **_): return [*range(len(completions))]")
    settings = {"data.train": tiny.write_lines(Path("a.jsonl"), [{"prompt": f"{n}?"} for n in range(4)])}
    settings |= {"grpo.reward": "reward.py:f", "grpo.group": 2, "grpo.max_new_tokens": 2, "train.steps": 2}
    run = finetune(
        settings | {"data.eval_fraction": 0.25, "output.trackers": "tensorboard"}, profile="prof" in reporter
    )
    warnings = re.findall(r"warning: Cannot .*", capsys.readouterr().err)
    assert len(warnings) == 1 and "ZeroDivisionError" in warnings[0]
    assert [line["step"] for line in tiny.read_lines(run / "metrics.jsonl")] == [1, 1, 2, 2] and saved() == [2]
    moezoo.from_pretrained(run)


def test_a_run_ends_if_it_cannot_keep_its_metrics(finetune):
    def block(_):
        (file := Path("run/metrics.jsonl")).rename("run/aside")
        file.mkdir()

    with pytest.raises(moezoo.MoezooError, match="Cannot write to run"):
        finetune(on_step=at_third_call(block))
