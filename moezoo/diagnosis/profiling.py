"""Traces a few steps, and says where their time went."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from statistics import fmean
from typing import Self

import torch
from torch.profiler import ProfilerActivity, profile

from moezoo.console import Harmless, say
from moezoo.diagnosis.attribution import attribute
from moezoo.job.job import Job
from moezoo.ops.marks import PARTS, STEP, marked
from moezoo.parallel.links import clock
from moezoo.ranks import exchange

STEPS = 3


class Profiler:
    def __init__(self, job: Job, run: Path, done: int, is_stopping: Callable[[], bool], *, enabled: bool) -> None:
        """`done` counts the steps of earlier processes. The next one compiles, so it is traced only if no other is."""
        self._is_stopping, self._job, self._done = is_stopping, job, done
        self._path = run / "profile" / f"rank-{job.world.rank}.json"
        total = len(job.steps)
        first = min(done + 2, total)
        self._numbers = range(first, min(first + STEPS, total + 1)) if enabled else range(0)
        self._tracing, self._harmless = ExitStack(), Harmless(f"write the trace {self._path}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._harmless:
            self._tracing.close()

    def step(self, number: int) -> AbstractContextManager[None]:
        """Goes around the making of a step's batches and the step itself."""
        return self._traced(number) if number in self._numbers else nullcontext()

    @contextmanager
    def _traced(self, number: int) -> Iterator[None]:
        if number == self._numbers[0]:
            with self._harmless:
                self._begin()
        # Or a rank that was slow to start its profiler, or to save, would count as communication on the others.
        self._job.world.sum(torch.zeros(1, device=self._job.world.device)).item()
        with marked(STEP):
            yield
            clock(self._job.world.device)  # the optimizer's kernels belong to this step
        # An evaluation could outweigh all the steps in the trace, and may end the run.
        if number == self._numbers[-1] or self._is_stopping() or self._job.evaluates(number):
            seconds = None
            with self._harmless:
                seconds = self._end()
            ranks = [each for each in exchange(seconds) if each]
            with self._harmless:
                self._report(self._numbers[0], number, ranks)
            self._numbers = range(0)

    def _begin(self) -> None:
        on_device = [ProfilerActivity.CUDA] if self._job.world.device.type == "cuda" else []
        self._profile = self._tracing.enter_context(profile(activities=[ProfilerActivity.CPU, *on_device]))

    def _end(self) -> dict[str, float]:
        """Writes this rank's trace, and returns the seconds of each part."""
        self._tracing.close()
        self._path.parent.mkdir(exist_ok=True)
        self._path.unlink(missing_ok=True)  # torch only logs a failure to write, which would leave an earlier trace
        self._profile.export_chrome_trace(str(self._path))
        del self._profile
        return attribute(json.loads(self._path.read_text(errors="replace"), strict=False)["traceEvents"])

    def _report(self, first: int, last: int, ranks: list[dict[str, float]]) -> None:
        if not ranks:
            return
        steps = f"step {first}" if first == last else f"steps {first} to {last}"
        note = ", with the first step's warm-up and any compiling" * (first == self._done + 1)
        say(f"profile   {steps}: {fmean(sum(each.values()) for each in ranks):,.3f} s{note}")
        for part in PARTS:
            shares = [each[part] / sum(each.values()) for each in ranks]
            spread = f"  {min(shares):.1%} to {max(shares):.1%} by rank" * (len(ranks) > 1)
            say(f"          {part:<17}{fmean(shares):>6.1%}{fmean(each[part] for each in ranks):>9.3f} s{spread}")
        say(f"trace     {self._path}")
