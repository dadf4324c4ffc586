"""Traces a few steps, and says where their time went."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Self

import torch
from torch.profiler import ProfilerActivity, profile

from moezoo.console import Harmless, say
from moezoo.distributed.links import clock
from moezoo.distributed.sync import exchange
from moezoo.kernels.compile import COMMUNICATION, DATA, LOSS, MARK, OPTIMIZER, PARTS, REST, STEP, marked
from moezoo.run.job import Job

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


# Divides the time of the steps in a Chrome trace among the parts of a step. Times are in microseconds.


Event = dict[str, Any]

_COMPILING = "compiling"
_BACKWARD = "autograd::engine::evaluate_function"
_BY_PREFIX = {"_CrossEntropySum": LOSS, "FSDP::": COMMUNICATION, "c10d::": COMMUNICATION}
_BY_PREFIX |= {f"{MARK}{part}": part for part in PARTS}
_LAUNCHES = ("cuda_runtime", "cuda_driver")
_ON_HOST = ("cpu_op", "user_annotation", *_LAUNCHES)
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")


class _Span(NamedTuple):
    start: float
    end: float
    part: str


class _Call(NamedTuple):
    event: Event
    span: _Span
    in_backward: bool


def attribute(events: Sequence[Event]) -> dict[str, float]:
    """Returns the seconds of each part. Each moment of a step goes to one, so they add up to the wall time."""
    calls = list(_calls(event for event in events if event.get("cat") in _ON_HOST))
    steps = [call for call in calls if call.event["name"] == MARK + STEP]
    layers = [list(_innermost(call for call in calls if call.event["tid"] == steps[0].event["tid"]))]
    if kernels := list(_kernels(events, calls)):
        # A collective counts only while no other kernel runs, and the host only while the device waits for its work.
        layers = [
            [span for span in kernels if span.part != COMMUNICATION],
            [span for span in kernels if span.part == COMMUNICATION],
            [span for span in layers[0] if span.part in (DATA, OPTIMIZER, COMMUNICATION)],
        ]
    totals = _topmost([step.span for step in steps], layers)
    return {part: totals[part] / 1e6 for part in PARTS}


def _calls(events: Iterable[Event]) -> Iterator[_Call]:
    """Yields the calls in order. Each has the part that its name gives, or its forward operator's, or its caller's."""
    stacks: dict[int, list[_Call]] = defaultdict(list)
    forward: dict[int, str] = {}
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        name, stack, arguments = event["name"], stacks[event["tid"]], event.get("args", {})
        number = arguments.get("Sequence number")
        while stack and stack[-1].span.end <= event["ts"]:
            stack.pop()
        part, in_backward = (stack[-1].span.part, stack[-1].in_backward) if stack else (REST, False)
        if part == _COMPILING or name.endswith("(dynamo_timed)"):
            part = _COMPILING
        elif name.startswith(_BACKWARD) or arguments.get("Fwd thread id"):  # at times only the node has the number
            part, in_backward = forward.get(number, REST), True
        else:
            part = next((each for prefix, each in _BY_PREFIX.items() if name.startswith(prefix)), part)
        # The last operator with a number made its autograd node. A GPU's backward thread counts on its own.
        if number is not None and not in_backward:
            forward[number] = part
        stack.append(_Call(event, _Span(event["ts"], event["ts"] + event["dur"], part), in_backward))
        yield stack[-1]


def _innermost(calls: Iterable[_Call]) -> Iterator[_Span]:
    """Divides one thread's time, giving each moment to the innermost call."""
    edges = sorted(
        (time, is_start, index, call)
        for index, call in enumerate(calls)
        for time, is_start in ((call.span.start, True), (call.span.end, False))
        if call.span.end > call.span.start
    )
    running: dict[int, str] = {}
    since, part = 0.0, REST
    for time, is_start, index, call in edges:
        yield _Span(since, time, part)
        if is_start:
            running[index] = call.span.part
        else:
            del running[index]
        # The operator only starts a collective. The wait for it comes next, and has no event.
        waits = not is_start and call.event["name"].startswith("c10d::")
        since, part = time, COMMUNICATION if waits else next(reversed(running.values()), REST)


def _kernels(events: Iterable[Event], calls: Iterable[_Call]) -> Iterator[_Span]:
    """Yields each kernel with the part of the call that launched it, as a compiled kernel's name says little."""
    launches = {call.event["args"]["correlation"]: call.span.part for call in calls if call.event["cat"] in _LAUNCHES}
    for event in events:
        if event.get("cat") in _ON_DEVICE:
            is_collective = event["name"].startswith("nccl")
            part = COMMUNICATION if is_collective else launches.get(event["args"].get("correlation"), REST)
            yield _Span(event["ts"], event["ts"] + event["dur"], part)


def _topmost(steps: list[_Span], layers: list[list[_Span]]) -> dict[str, float]:
    """Sums the time within the steps, giving each moment to the first layer that has a span there."""
    edges = sorted(
        (time, change, depth, span.part if span.part in PARTS else REST)
        for depth, spans in enumerate([*layers, steps])
        for span in spans
        for time, change in ((span.start, 1), (span.end, -1))
    )
    totals, since = dict.fromkeys(PARTS, 0.0), 0.0
    running: Counter[tuple[int, str]] = Counter()
    for time, change, depth, part in edges:
        if time > since and running[len(layers), REST]:
            totals[min(+running)[1]] += time - since
        running[depth, part] += change
        since = time
    return totals
