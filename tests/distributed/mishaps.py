"""Run under torchrun: `moezoo` with something amiss on the last rank alone. The first argument says what."""

import os
import signal
import sys
import time
from pathlib import Path

import torch

from moezoo import cli
from moezoo.distributed import sync
from moezoo.plan import placement
from moezoo.plan.search import Plan
from moezoo.train.step import Trainer

mishap, take_step = sys.argv.pop(1), Trainer.step
sync.SILENCE = 5 if mishap == "killed early" else sync.SILENCE


def step(self, number, *arguments):
    if number == 3 and mishap == "memory":
        raise torch.OutOfMemoryError
    if number == 3 and mishap in ("SIGTERM", "SIGKILL"):
        os.kill(os.getpid(), getattr(signal, mishap))
    return take_step(self, number, *arguments)


if mishap == "compiler":
    Plan.recompute_when_eager = lambda _: "full"  # as if memory were short
if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
    Trainer.step = step
    if mishap == "killed early":
        placement.on_world = lambda *_: (time.sleep(2), os.kill(os.getpid(), signal.SIGKILL))
    if mishap == "compiler":
        torch.compiler.set_stance(force_backend=lambda *_, **__: 1 / 0)
    if Path(mishap).is_dir():
        os.chdir(mishap)
cli.main()
