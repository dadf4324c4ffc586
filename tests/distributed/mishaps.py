"""Run under torchrun: `moezoo` with something amiss on the last rank alone. The first argument says what."""

import os
import signal
import sys
from pathlib import Path

import torch

from moezoo import cli
from moezoo.training.step import Trainer

mishap, take_step = sys.argv.pop(1), Trainer.step


def step(self, number, *arguments):
    if number == 3 and mishap == "memory":
        raise torch.OutOfMemoryError
    if number == 3 and mishap in ("SIGTERM", "SIGKILL"):
        os.kill(os.getpid(), getattr(signal, mishap))
    return take_step(self, number, *arguments)


if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
    Trainer.step = step
    if Path(mishap).is_dir():
        os.chdir(mishap)
cli.main()
