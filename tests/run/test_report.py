"""A run's HTML report."""

import math
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moezoo
from moezoo.run import report
from moezoo.run.report import chart, render

ROUTING = {
    "layers": [11, 13],
    "start": [[0, 0.25, 0.1, 0.65], [0.25] * 4],
    "end": [[0.25] * 4, [0, 0, 1, 0]],
    "tuned": [[3], [0, 2]],
}


class Page(HTMLParser):
    def __init__(self, metrics=(), routing=None, text="run"):
        super().__init__()
        self.tags, self.texts = [], []
        self.source = render(text, {text: text}, text, metrics, routing).encode().decode()
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def after(self, label):
        """The two texts that follow it."""
        return [text for text in self.texts[self.texts.index(label) + 1 :] if text][:2]

    def paths(self, name):
        return [attrs["d"] for tag, attrs in self.tags if tag == "path" and name in attrs["class"].split()]


def old_step(number, **changes):
    line = {"step": number, "loss": 3 / number, "aux_loss": 0, "lr": 2e-5, "grad_norm": 0.5, "seconds": 2}
    return line | {"tokens": 3000, "label_tokens": 900} | changes


def step(number, **changes):
    return old_step(number, tokens_per_second=1500, peak_gib=12.5, mfu=0.25, balance=[0.5, 0.9]) | changes


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("</title></pre><script>alert(1)</script>", None),
        ("\"'><img src=x onerror=alert(1)><!-- &amp;", None),
        ("{{ 7 * 7 }} {% raw %} 数据", None),
        ("a\x00\x1b[2J\u202e\udc80", r"a\x00\x1b[2J\u202e\udc80"),
    ],
)
def test_hostile_text_stays_text(text, shown):
    page = Page([step(1)], ROUTING, text)
    assert page.tags == Page([step(1)], ROUTING).tags
    assert page.texts.count(shown or text) == 5


def test_nothing_is_fetched_or_run():
    page = Page([step(1), step(2), {"step": 2, "eval_loss": 1}], ROUTING)
    assert not {tag for tag, _ in page.tags} & {"script", "link", "img", "image", "iframe", "object", "embed"}
    assert not re.search(r"//|url\(|@import|href|src=| on\w+=", page.source)


def test_the_headline_figures():
    metrics = [step(1, tokens_per_second=7, mfu=0.01), {"step": 1, "eval_loss": 1.25}]
    page = Page([*metrics, step(2), {"step": 2, "eval_loss": 1.75}])
    assert page.after("Training loss") == ["1.5000", "from 3.0000"]
    assert page.after("Evaluation loss") == ["1.7500", "at step 2; best 1.2500 at 1"]
    assert page.after("Steps") == ["2", "6,000 tokens in 4.0 s"]
    assert page.after("Tokens a second") == ["1,500", "median; 25.0% MFU"]
    assert page.after("Peak memory")[0] == "12.5 GiB"


@pytest.mark.parametrize(
    ("metrics", "titles"),
    [
        ([], []),
        ([{"step": 0, "eval_loss": 2}], ["Loss"]),
        ([old_step(1, lr=0, grad_norm=0)], ["Loss", "Speed", "Learning rate", "Gradient norm"]),
        (
            [old_step(1), step(2), {"step": 2, "eval_loss": math.nan}, step(3, grad_norm=math.inf)],
            ["Loss", "Speed", "Memory", "Learning rate", "Gradient norm", "Balance"],
        ),
    ],
)
def test_only_what_was_recorded_is_drawn(metrics, titles):
    page = Page(metrics)
    drawn = [attrs["aria-label"] for _, attrs in page.tags if "aria-label" in attrs]
    assert drawn == [f"{title} by step" for title in titles]
    assert not re.search(r"\b(nan|inf)\b", str(page.tags))
    assert any(tag == "circle" for tag, _ in page.tags) == bool(metrics)


@given(st.lists(st.floats(0, 2.0**100, width=32), min_size=1, max_size=4), st.booleans())
def test_an_axis_holds_every_value_and_its_labels_differ(values, from_zero):
    axis = chart("", "", {"": list(enumerate(values, 1))}, len(values), from_zero=from_zero).y
    assert all(0 <= axis.place(value) <= 100 for value in values)
    assert 2 <= len({label for _, label in axis.labels()}) == len(axis.ticks) <= 7


@pytest.mark.parametrize(("top", "labels"), [(1.9e-5, "0 5e-6 1e-5 1.5e-5 2e-5"), (52_341, "0 20k 40k 60k")])
def test_ticks_are_round(top, labels):
    assert [label for _, label in chart("", "", {"": [(1, top)]}, 1).y.labels()] == labels.split()


def test_a_long_run_stays_small_and_keeps_its_spike():
    page = Page([step(number, loss=10 if number == 12_345 else 0) for number in range(1, 20_001)])
    band = next(attrs["points"] for tag, attrs in page.tags if tag == "polygon")
    (across,) = (float(point.split(",")[0]) for point in band.split() if point.endswith(",0"))
    assert across == pytest.approx(100 * 12_345 / 20_000, abs=0.2)
    assert len(page.source) < 150_000


def test_both_maps_share_a_scale_and_set_idle_experts_apart():
    page = Page([step(1)], ROUTING)
    assert page.paths("level0") == ["M0 0.5h1", "M0 1.5h1M1 1.5h1M3 1.5h1"]
    assert [path.count("M") for path in page.paths("level4")] == [5, 4]
    assert page.paths("tuned") == ["M3.5 0.5h0M0.5 1.5h0M2.5 1.5h0"] * 2
    assert page.after("Last step")[0] == "3 of 8 experts idle; the busiest has 4.0 times an even load"
    assert {"11", "13", *report.HEAT_LEVELS} <= set(page.texts)


def test_a_map_needs_only_the_start():
    page = Page(routing={key: ROUTING[key] for key in ("layers", "start")})
    assert "First step" in page.texts
    assert not {"Last step", "tuned"} & set(page.texts)


def test_torch_is_not_imported():
    code = "import sys, moezoo.run.report; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(moezoo.__file__).parents[1], check=True)
