"""Compares what `eval` has measured, and writes it as lines, as a table or as JSON.  N answers or pairs."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moezoo.console import printable, warn
from moezoo.errors import counted
from moezoo.inference.evaluate import Evaluation
from moezoo.inference.intervals import Estimate, difference_of, independent_count, mean_of


class Marks(NamedTuple):
    """Holds a value for each answer, or for each pair."""

    noun: str  # for one of them
    keys: Sequence[object]  # equal for the same question to another source
    records_N: NDArray[np.int64]  # equal for the turns of one chat
    values_N: NDArray[np.float64]

    def estimate(self) -> Estimate:
        return mean_of(self.values_N, independent_count(self.records_N))


class Result(NamedTuple):
    source: str
    evaluation: Evaluation | None  # if the records are also examples to learn
    preferences: Marks | None
    answers: Marks | None

    @property
    def marks(self) -> dict[str, Marks]:
        """Returns what was marked, by its name in the output. The last has the intervals."""
        return {name: each for name, each in (("accuracy", self.preferences), ("score", self.answers)) if each}


def figures(results: Sequence[Result]) -> Iterator[dict[str, Any]]:
    """Yields each source's line of JSON."""
    for number, result in enumerate(results):
        line: dict[str, Any] = {"source": result.source, "loss": None, "perplexity": None, "label_tokens": 0}
        if evaluation := result.evaluation:
            line |= {"loss": evaluation.loss, "perplexity": _perplexity(evaluation)}
            line["label_tokens"] = evaluation.label_tokens
        for name, marks in result.marks.items():
            line[name] = marks.estimate().mean
        if result.marks:
            line["interval"] = marks.estimate().interval
        if result.marks and number:
            line["difference"], line["difference_interval"] = _difference(result, results[0], name) or (None, None)
        yield line


def _perplexity(evaluation: Evaluation) -> float:
    return math.exp(min(evaluation.loss, 700))  # beyond that, it is no float


def _difference(result: Result, first: Result, name: str) -> Estimate | None:
    if (theirs := first.marks.get(name)) is None:
        return None
    ours, values = result.marks[name], dict(zip(theirs.keys, theirs.values_N, strict=True))
    common = [number for number, key in enumerate(ours.keys) if key in values]
    if len(common) < (total := len({*ours.keys, *values})):
        warn(
            f"{result.source} and {first.source} have only {len(common):,} of {counted(total, ours.noun)} in common, "
            "and their difference is over those. Give both the same columns and limits with --set data.KEY=VALUE."
        )
    if not common:
        return None
    first_N = np.array([values[ours.keys[number]] for number in common])
    return difference_of(ours.values_N[common], first_N, independent_count(ours.records_N[common]))


def in_words(result: Result) -> Iterator[str]:
    if evaluation := result.evaluation:
        loss, label_tokens = evaluation
        yield f"loss {loss:.4f}  perplexity {_perplexity(evaluation):,.3f}  over {label_tokens:,} label tokens"
    for name, marks in result.marks.items():
        mean, interval = marks.estimate()
        sure = f"  95% interval {_span(interval, '.4f')}" * bool(interval)
        yield f"{name} {mean:.4f}  over {counted(len(marks.keys), marks.noun)}{sure}"


def table(results: Sequence[Result]) -> Iterator[str]:
    lines = list(figures(results))
    for line, result in zip(lines, results, strict=True):
        for marks in result.marks.values():
            line["count"] = len(marks.keys)
        line["label_tokens"] = line["label_tokens"] or None
    nouns = [marks.noun for result in results for marks in result.marks.values()]
    columns = {
        "loss": ("loss", ".4f"),
        "perplexity": ("perplexity", ",.3f"),
        "label_tokens": ("label tokens", ","),
        "count": (f"{nouns[-1]}s" if nouns else "", ","),
        "accuracy": ("accuracy", ".4f"),
        "score": ("score", ".4f"),
        "interval": ("95% interval", ".4f"),
        "difference": ("difference", "+.4f"),
        "difference_interval": ("95% interval", "+.4f"),
    }
    columns = {key: column for key, column in columns.items() if any(line.get(key) is not None for line in lines)}
    rows = [["source", *(title for title, _ in columns.values())]]
    rows += [
        [printable(line["source"]), *(_span(line.get(k), form) for k, (_, form) in columns.items())] for line in lines
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for source, *cells in rows:
        yield "  ".join([source.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
    if "difference" in columns:
        yield "\nA difference is from the first source. Where its interval includes 0, it may be noise."


def _span(value: float | tuple[float, float] | None, form: str) -> str:
    """Formats a number, or the two ends of an interval."""
    ends = () if value is None else value if isinstance(value, tuple) else (value,)
    return " to ".join(format(end, form) for end in ends)
