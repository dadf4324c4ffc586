"""Draws curves and axes. Positions are percentages of the plot, so a chart stretches and its text does not."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

Points = Sequence[tuple[int, float]]
_MOST_POINTS = 500
_MOST_DOTS = 30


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
    count = min(len(points), _MOST_POINTS)
    edges = [n * len(points) // count for n in range(count + 1)] if points else []
    bins = [tuple(zip(*points[start:stop], strict=True)) for start, stop in pairwise(edges)]
    means, lows, highs = (
        [(x.place(fmean(steps)), round(100 - y.place(pick(values)), 2)) for steps, values in bins]
        for pick in (fmean, min, max)
    )
    band = _joined(highs + lows[::-1]) if count < len(points) else ""
    return Curve(name, _joined(means), band, means if count <= _MOST_DOTS else [])


def _joined(places: list[tuple[float, float]]) -> str:
    return " ".join(f"{across:g},{down:g}" for across, down in places)
