"""A run that is asked to stop saves at once, whatever it is doing and whoever was reading its output."""

import os
import signal
import sys
from pathlib import Path

import pytest

from moezoo.nn.decoder import Decoder
from moezoo.train.step import Trainer
from tests import tiny

RUN = {"train__steps": 4, "train__batch_examples": 4, "train__micro_batch_tokens": 40, "output__dir": "run"}


@pytest.fixture(params=[signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def number(request):
    """A signal whose handler exits as the command line's does."""
    inherited = signal.signal(request.param, lambda number, _: sys.exit(128 + number))
    yield request.param
    signal.signal(request.param, inherited)


@pytest.mark.parametrize("open_output", [os.pipe, os.openpty], ids=["tee", "terminal"])
def test_a_signal_that_also_ends_the_reader_of_the_output_saves(train, monkeypatch, number, open_output):
    (reader, writer), take_step = open_output(), Trainer.step

    def step(self, step_number, *arguments):
        if step_number == 2:
            os.close(reader)
            signal.raise_signal(number)
        return take_step(self, step_number, *arguments)

    with os.fdopen(writer, "w") as output, monkeypatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(Trainer, "step", step)
        patch.setattr(sys, "stderr", output)
        train(**RUN)
    assert ended.value.code == 128 + number and Path("run/checkpoints/step-2").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM], indirect=True)
@pytest.mark.parametrize("how", ["signal", "crash"])
def test_an_evaluation_neither_delays_a_save_nor_loses_one_that_is_due(train, data, monkeypatch, number, how):
    settings = RUN | {"data__eval": data, "train__eval_every": 2, "output__save_every": 2 if how == "crash" else 500}
    loss_sums, passes = Decoder.loss_sums, []

    def evaluate_one_batch(self, *arguments):
        if not self.training:
            passes.append(how)
            if how == "crash":
                raise OSError
            signal.raise_signal(number)
        return loss_sums(self, *arguments)

    expected = tiny.outcome(train(**settings | {"output__dir": "whole"}))
    with monkeypatch.context() as patch, pytest.raises(OSError if how == "crash" else SystemExit):
        patch.setattr(Decoder, "loss_sums", evaluate_one_batch)
        train(**settings)
    assert len(passes) == 1 and [path.name for path in Path("run/checkpoints").iterdir()] == ["step-2"]
    tiny.assert_close(tiny.outcome(train(resume=True, **settings)), expected, 0)
