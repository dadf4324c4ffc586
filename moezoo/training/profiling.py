"""Traces a few steps, and says where their time went.

The ranges that name a step's parts are put on from outside, around what is compiled, and only for those steps.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from moezoo.console import say, warn
from moezoo.nn.block import Block, Regions
from moezoo.nn.feed_forward import Moe
from moezoo.parallel.links import clock
from moezoo.ranks import exchange
from moezoo.training.attribution import ATTENTION, DATA, EXPERTS, MARK, OPTIMIZER, PARTS, REST, STEP, attribute
from moezoo.training.step import Trainer

STEPS = 3


class Profiler:
    def __init__(self, trainer: Trainer, run: Path, done: int, *, enabled: bool) -> None:
        """`done` steps were taken before this process began. Its own first one compiles, so that is a last resort."""
        self._trainer, self._job, self._folder, self._done = trainer, trainer.job, run / "profile", done
        total = len(trainer.job.steps)
        first = min(done + 2, total)
        self._numbers = range(first, min(first + STEPS, total + 1)) if enabled else range(0)
        self._tracing, self._waiting = ExitStack(), ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._tracing.close()

    def step(self, number: int) -> AbstractContextManager[None]:
        """Goes around the making of a step's batches and the step itself."""
        return self._traced(number) if number in self._numbers else nullcontext()

    @contextmanager
    def _traced(self, number: int) -> Iterator[None]:
        if number == self._numbers[0]:
            self._begin()
        # Or a rank that was slow to start its profiler, or to save, would count as communication on the others.
        self._job.world.sum(torch.zeros(1, device=self._job.world.device)).item()
        with record_function(MARK + STEP), self._waiting:
            self._waiting.enter_context(record_function(MARK + DATA))
            yield
            clock(self._job.world.device)  # the optimizer's kernels belong to this step
        # An evaluation could outweigh all the steps in the trace, and may end the run.
        if number == self._numbers[-1] or self._trainer.must_stop or self._job.evaluates(number):
            self._tracing.close()
            self._report(self._numbers[0], number)
            self._numbers = range(0)
            del self._profile

    def _begin(self) -> None:
        trainer, undo, take_step = self._trainer, self._tracing, self._trainer.step

        def step(*arguments: Any, **options: Any) -> dict[str, float]:
            self._waiting.close()
            return take_step(*arguments, **options)

        _replace(undo, trainer, "step", step)
        for name in ("squared_norm", "step"):
            _replace(undo, trainer.optimizer, name, _marked(OPTIMIZER, getattr(trainer.optimizer, name)))
        for block in self._job.model.blocks:
            _mark_block(undo, block)
        on_device = [ProfilerActivity.CUDA] if self._job.world.device.type == "cuda" else []
        self._profile = undo.enter_context(profile(activities=[ProfilerActivity.CPU, *on_device]))

    def _report(self, first: int, last: int) -> None:
        path, seconds = self._folder / f"rank-{self._job.world.rank}.json", None
        try:
            self._folder.mkdir(exist_ok=True)
            path.unlink(missing_ok=True)  # torch only logs a failure to write, which would leave an earlier trace
            self._profile.export_chrome_trace(str(path))
            seconds = attribute(json.loads(path.read_text(errors="replace"), strict=False)["traceEvents"])
        except (OSError, RuntimeError, ValueError) as error:  # the run is worth more than its profile
            warn(f"Cannot write the trace {path}: {error}", any_rank=True)
        if not (ranks := [each for each in exchange(seconds) if each]):
            return
        steps = f"step {first}" if first == last else f"steps {first} to {last}"
        note = ", with the first step's warm-up and any compiling" * (first == self._done + 1)
        say(f"profile   {steps}: {fmean(sum(each.values()) for each in ranks):,.3f} s{note}")
        for part in PARTS:
            shares = [each[part] / sum(each.values()) for each in ranks]
            spread = f"  {min(shares):.1%} to {max(shares):.1%} by rank" * (len(ranks) > 1)
            say(f"          {part:<17}{fmean(shares):>6.1%}{fmean(each[part] for each in ranks):>9.3f} s{spread}")
        say(f"trace     {path}")


def _mark_block(undo: ExitStack, block: Block) -> None:
    feed_forward = EXPERTS if isinstance(block.mlp, Moe) else REST
    parts = (ATTENTION if "attention" in name else feed_forward for name in Regions._fields)
    _replace(undo, block, "training_regions", Regions(*map(_marked, parts, block.training_regions)))

    def mark_attend(_: Block, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(_marked(ATTENTION, each) if callable(each) else each for each in arguments)

    undo.enter_context(block.register_forward_pre_hook(mark_attend))
    if isinstance(block.mlp, Moe) and (tuned := block.mlp.tuned):
        _replace(undo, tuned, "forward", _marked(EXPERTS, tuned.forward))
    if isinstance(block.mlp, Moe) and (dispatcher := block.mlp.dispatcher):
        marked = _marked(EXPERTS, lambda *arguments: _marked(EXPERTS, dispatcher(*arguments)))
        _replace(undo, block.mlp, "dispatcher", marked)


def _marked(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        with record_function(MARK + part):
            return function(*arguments, **options)

    return call


def _replace(undo: ExitStack, owner: object, name: str, value: object) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, getattr(owner, name))
    else:  # a method: bound and stored, it would keep its owner's tensors in a cycle
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)
