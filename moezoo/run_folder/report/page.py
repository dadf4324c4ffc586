"""Lays out the HTML page of a run's report."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

from jinja2 import Environment, StrictUndefined

from moezoo.console import printable, size
from moezoo.run_folder.report import heat_map
from moezoo.run_folder.report.charts import Chart, Points, chart, round_stride

# The metrics that only some objectives have, each with its title and its note.
_OF_OBJECTIVES = {
    "reward": ("Reward", "of sampled answers in training, and of greedy ones in evaluation"),
    "reward_margin": ("Reward margin", "of the chosen answer over the rejected one"),
    "reward_accuracy": ("Reward accuracy", "share of pairs with a margin above zero"),
}
_SAMPLED_STEPS, _SAMPLE_CHARACTERS = 4, 4000  # that the page shows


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
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    page = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8")).render(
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


def _charts(metrics: Sequence[Mapping[str, Any]]) -> Iterator[Chart]:
    def both(key: str) -> dict[str, Points]:
        return {"training": _series(metrics, key), "evaluation": _series(metrics, f"eval_{key}")}

    balance = {
        name: [(line["step"], 100 * pick(line["balance"])) for line in metrics if line.get("balance")]
        for name, pick in (("mean", fmean), ("worst layer", min))
    }
    last_step = max((line["step"] for line in metrics), default=0)
    charts: tuple[tuple[str, str, Mapping[str, Points]], ...] = (
        ("Loss", "", both("loss")),
        *((title, note, both(key)) for key, (title, note) in _OF_OBJECTIVES.items()),
        ("Speed", "tokens a second" + ", after the first step" * (last_step > 1), {"speed": _speed(metrics)}),
        ("Memory", "peak so far, GiB", {"memory": _series(metrics, "peak_gib")}),
        ("Learning rate", "", {"rate": _series(metrics, "lr")}),
        ("Gradient norm", "before clipping", {"norm": _series(metrics, "grad_norm")}),
        ("Balance", "effective share of experts in use, %", balance),
    )
    for title, note, series in charts:
        if any(series.values()):
            yield chart(title, note, series, last_step, from_zero=title not in ("Loss", "Reward"))


def _samples(samples: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """Gives the answers of a few steps, from the first to the last. Of a chat, the prompt is its last turn."""
    steps = sorted({sample["step"] for sample in samples})
    shown = {steps[(len(steps) - 1) * n // (_SAMPLED_STEPS - 1)] for n in range(_SAMPLED_STEPS) if steps}
    for sample in (sample for sample in samples if sample["step"] in shown):
        prompt = sample["prompt"] if isinstance(sample["prompt"], str) else sample["prompt"][-1]["content"]
        yield {**sample, "prompt": _shortened(prompt), "completion": _shortened(sample["completion"])}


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
        "levels": heat_map.LEVELS,
        "tuned": heat_map.marks(routing.get("tuned") or []),
        "maps": [(name, _extremes(shares), heat_map.cells(shares)) for name, shares in maps.items()],
    }


def _extremes(shares: Sequence[Sequence[float]]) -> str:
    loads = [share * len(layer) for layer in shares for share in layer]
    return f"{loads.count(0):,} of {len(loads):,} experts idle; the busiest has {max(loads):.1f} times an even load"
