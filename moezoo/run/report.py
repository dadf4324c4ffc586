"""Lays out a run's report as one HTML page.

Positions in a chart are percentages of the plot, so that it stretches and its text does not.
"""

import json
import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

from jinja2 import Environment, StrictUndefined, Template

from moezoo.console import printable, size
from moezoo.data.messages import REASONING_KEYS

# The metrics that only some objectives have, each with its title and its note.
_OF_OBJECTIVES = {
    "reward": ("Reward", "of sampled answers in training, and of greedy ones in evaluation"),
    "reward_margin": ("Reward margin", "of the chosen answer over the rejected one"),
    "reward_accuracy": ("Reward accuracy", "share of pairs with a margin above zero"),
    "teacher_agreement": ("Teacher agreement", "share of label tokens with the teacher's top token"),
}
_OF_ANSWERS = {
    "tokens_per_answer": ("Length", "tokens that the model wrote, for each answer"),
    "cut_share": ("Cut answers", "share that reached a limit"),
    "tool_calls": ("Tool calls", "for each episode"),
    "tool_failures": ("Failed calls", "share of the calls"),
}
_SIDES = ("chosen", "rejected")
_SAMPLED_STEPS, _SAMPLE_CHARACTERS = 4, 4000  # that the page shows
_MAX_POINTS = 500
_MAX_DOTS = 30
# Each colour's upper end, in multiples of an even load. The scale is fixed, so that any two maps can be compared.
_LIMITS = (0, 0.25, 0.5, 0.8, 1.25, 2, 4)
HEAT_LEVELS = ("idle", *(f"{low}\N{EN DASH}{high}" for low, high in pairwise(_LIMITS)), f"over {_LIMITS[-1]}")

Points = Sequence[tuple[int, float]]


@cache
def _template() -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))


def render(
    title: str,
    facts: Mapping[str, str],
    recipe: str,
    metrics: Sequence[Mapping[str, Any]],
    routing: Mapping[str, Any] | None,
    samples: Sequence[Mapping[str, Any]] = (),
) -> str:
    """Returns the page for the lines of metrics.jsonl. `routing` is None for a dense model.

    Otherwise its "layers" numbers the MoE layers, and for each of them "start" and "end" hold the experts' shares of
    the choices, and "tuned" the experts that were trained. "end" and "tuned" may be absent.
    """
    page = _template().render(
        title=title,
        facts=facts,
        recipe=recipe.replace("\r\n", "\n").strip(),
        figures=list(_figures(metrics)),
        charts=list(_charts(metrics)),
        samples=list(_samples(samples)),
        routing=routing and _routing(routing),
    )
    return printable(page)


def _series(metrics: Sequence[Mapping[str, Any]], key: str) -> Points:
    return [(line["step"], line[key]) for line in metrics if key in line and math.isfinite(line[key])]


def _speed(metrics: Sequence[Mapping[str, Any]]) -> Points:
    """Returns the run's speed, leaving out the first step, which includes compilation, unless it is the only one."""
    timed = [line for line in metrics if line.get("seconds")]
    speed = [(line["step"], line.get("tokens_per_second", line["tokens"] / line["seconds"])) for line in timed]
    return speed[1:] or speed


def _figures(metrics: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, str, str]]:
    """Gives the report's headline figures, each as a label, a value and a note."""
    trained = [line for line in metrics if "loss" in line]
    if trained:
        note = f"from {trained[0]['loss']:.4f}" if len(trained) > 1 else ""
        yield "Training loss", f"{trained[-1]['loss']:.4f}", note
    if evaluated := [line for line in metrics if "eval_loss" in line]:
        step, best = min(_series(evaluated, "eval_loss"), key=lambda point: point[1], default=(None, None))
        note = f"at step {evaluated[-1]['step']:,}"
        note += f"; best {best:.4f} at {step:,}" if step not in (None, evaluated[-1]["step"]) else ""
        yield "Evaluation loss", f"{evaluated[-1]['eval_loss']:.4f}", note
    for key, (title, _) in _OF_OBJECTIVES.items():
        held_out = _series(metrics, f"eval_{key}")
        for step, value in (held_out or _series(metrics, key))[-1:]:
            yield title, f"{value:.3f}", f"{'held out' if held_out else 'in training'}, at step {step:,}"
    if trained:
        tokens, seconds = (sum(line[key] for line in trained) for key in ("tokens", "seconds"))
        yield "Steps", f"{trained[-1]['step']:,}", f"{tokens:,} tokens in {_duration(seconds)}"
    if speed := [value for _, value in _speed(metrics)]:
        note = "median" if len(trained) > 1 else "with any compilation"
        if mfu := [value for _, value in _series(metrics, "mfu")]:
            note += f"; {median(mfu[1:] or mfu):.1%} MFU"
        yield "Tokens a second", f"{median(speed):,.0f}", note
    if memory := _series(metrics, "peak_gib"):
        yield "Peak memory", size(max(value for _, value in memory) * 2**30), "on the first rank"


def _duration(seconds: float) -> str:
    length, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{seconds / length:,.1f} {unit}"


@dataclass(frozen=True)
class Axis:
    ticks: list[float]
    low: float
    high: float

    def place(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    def labels(self) -> list[tuple[float, str]]:
        size, suffix = (1e6, "M") if self.high >= 1e7 else (1e3, "k") if self.high >= 1e4 else (1, "")
        texts = [f"{tick / size:,.7g}{suffix}" if tick else "0" for tick in self.ticks]
        if not 0.01 <= self.high < 1e10:
            texts = ["{:g}e{:.0f}".format(*map(float, f"{tick:e}".split("e"))) if tick else "0" for tick in self.ticks]
        return list(zip(map(self.place, self.ticks), texts, strict=True))


@dataclass(frozen=True)
class Curve:
    name: str
    line: str
    band: str
    dots: list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    x: Axis
    y: Axis
    curves: list[Curve]


def _charts(metrics: Sequence[Mapping[str, Any]]) -> Iterator[Chart]:
    def both(key: str) -> dict[str, Points]:
        return {"training": _series(metrics, key), "evaluation": _series(metrics, f"eval_{key}")}

    balance = {
        name: [(line["step"], 100 * pick(line["balance"])) for line in metrics if line.get("balance")]
        for name, pick in (("mean", fmean), ("worst layer", min))
    }
    rewards = dict.fromkeys(key for line in metrics for key in line if key.startswith("reward/"))
    last_step = max((line["step"] for line in metrics), default=0)
    charts: tuple[tuple[str, str, Mapping[str, Points]], ...] = (
        ("Loss", "", both("loss")),
        *((title, note, both(key)) for key, (title, note) in _OF_OBJECTIVES.items()),
        *((f"Reward: {key.removeprefix('reward/')}", "before its weight", both(key)) for key in rewards),
        ("Rewards of the answers", "in training", {side: _series(metrics, f"{side}_reward") for side in _SIDES}),
        *((title, note, {key: _series(metrics, key)}) for key, (title, note) in _OF_ANSWERS.items()),
        ("Speed", "tokens a second" + ", after the first step" * (last_step > 1), {"speed": _speed(metrics)}),
        ("Memory", "peak so far, GiB", {"memory": _series(metrics, "peak_gib")}),
        ("Learning rate", "", {"rate": _series(metrics, "lr")}),
        ("Gradient norm", "before clipping", {"norm": _series(metrics, "grad_norm")}),
        ("Balance", "effective share of experts in use, %", balance),
    )
    for title, note, series in charts:
        if any(series.values()):
            yield chart(title, note, series, last_step, from_zero=title.partition(":")[0] not in ("Loss", "Reward"))


def _samples(samples: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """Gives the answers of a few steps, from the first to the last. Of a chat, the prompt is its last turn."""
    steps = sorted({sample["step"] for sample in samples})
    shown = {steps[(len(steps) - 1) * n // (_SAMPLED_STEPS - 1)] for n in range(_SAMPLED_STEPS) if steps}
    for sample in (sample for sample in samples if sample["step"] in shown):
        prompt = sample["prompt"] if isinstance(sample["prompt"], str) else sample["prompt"][-1]["content"]
        last = {"role": "assistant", "content": sample["completion"], "tool_calls": sample.get("tool_calls", ())}
        rewards = {key.removeprefix("reward/"): each for key, each in sample.items() if key.startswith("reward/")}
        turns = [turn for message in sample.get("messages", [last]) for turn in _turns(message)]
        yield {**sample, "prompt": _shortened(prompt), "turns": turns, "rewards": rewards}


def _turns(message: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Gives the parts of a message, each with a heading unless it is what the model says."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    if thought := next(filter(None, map(message.get, REASONING_KEYS)), None):
        yield "reasoning", _shortened(thought)
    if message["content"] or not calls:
        yield f"result of {message['name']}" if message["role"] == "tool" else "", _shortened(message["content"])
    for call in calls:
        yield f"call of {call['name']}", _shortened(json.dumps(call["arguments"], ensure_ascii=False))


def _shortened(text: str) -> str:
    half = _SAMPLE_CHARACTERS // 2
    return text if len(text) <= _SAMPLE_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def _routing(routing: Mapping[str, Any]) -> dict[str, Any]:
    maps = {name: routing[key] for name, key in (("First step", "start"), ("Last step", "end")) if routing.get(key)}
    layers, experts = routing["layers"], max(map(len, routing["start"]))
    return {
        "layers": layers,
        "layer_stride": int(round_stride(max(len(layers) / 12, 1))),
        "experts": experts,
        "levels": HEAT_LEVELS,
        "tuned": heat_marks(routing.get("tuned") or []),
        "maps": [(name, _extremes(shares), heat_cells(shares)) for name, shares in maps.items()],
    }


def _extremes(shares: Sequence[Sequence[float]]) -> str:
    loads = [share * len(layer) for layer in shares for share in layer]
    return f"{loads.count(0):,} of {len(loads):,} experts idle; the busiest has {max(loads):.1f} times an even load"


def chart(title: str, note: str, series: Mapping[str, Points], last_step: int, *, from_zero: bool = True) -> Chart:
    values = [value for points in series.values() for _, value in points]
    x = Axis([*range(0, last_step + 1, int(round_stride(max(last_step / 5, 1))))], 0, max(last_step, 1))
    y = _around(min(0, *values) if from_zero else min(values), max(values))
    return Chart(title, note, x, y, [_curve(name, points, x, y) for name, points in series.items()])


def round_stride(least: float) -> float:
    """Returns the first of 1, 2, 5, 10, 20 and so on, at any scale, that reaches `least`."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least * (1 - 1e-9))


def _around(low: float, high: float) -> Axis:
    if math.isclose(low, high, rel_tol=1e-4):
        low, high = (low - abs(low) / 20, high + abs(high) / 20) if high else (0, 1)
    stride = round_stride((high - low) / 5)
    ticks = [n * stride for n in range(math.floor(low / stride + 1e-9), math.ceil(high / stride - 1e-9) + 1)]
    return Axis(ticks, ticks[0], ticks[-1])


def _curve(name: str, points: Points, x: Axis, y: Axis) -> Curve:
    """Draws a series. A long one is binned, with a line through the means and a band that shows any spike."""
    count = min(len(points), _MAX_POINTS)
    edges = [n * len(points) // count for n in range(count + 1)] if points else []
    bins = [tuple(zip(*points[start:stop], strict=True)) for start, stop in pairwise(edges)]
    means, lows, highs = (
        [(x.place(fmean(steps)), round(100 - y.place(pick(values)), 2)) for steps, values in bins]
        for pick in (fmean, min, max)
    )
    band = _joined(highs + lows[::-1]) if count < len(points) else ""
    return Curve(name, _joined(means), band, means if count <= _MAX_DOTS else [])


def _joined(places: list[tuple[float, float]]) -> str:
    return " ".join(f"{across:g},{down:g}" for across, down in places)


def heat_cells(shares: Sequence[Sequence[float]]) -> list[str]:
    """Returns an SVG path for each colour level."""
    paths: list[list[str]] = [[] for _ in HEAT_LEVELS]
    for row, layer in enumerate(shares):
        for expert, share in enumerate(layer):
            paths[bisect_left(_LIMITS, share * len(layer))].append(f"M{expert} {row}.5h1")
    return ["".join(path) for path in paths]


def heat_marks(experts: Sequence[Sequence[int]]) -> str:
    """Returns a path of zero-length lines, which a round cap draws as dots."""
    return "".join(f"M{expert}.5 {row}.5h0" for row, layer in enumerate(experts) for expert in layer)
