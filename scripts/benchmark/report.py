"""Results as Markdown, and as a chart."""

from collections import Counter
from typing import Any
from xml.sax.saxutils import escape

Results = dict[str, Any]

# An operator's kind, by the first of these that its name contains.
_KINDS = (
    ("CPU experts", ("_experts",)),
    ("attention", ("attention", "flash", "aten::_softmax", "aten::bmm", "Blockwise")),
    ("other GEMMs", ("aten::mm", "addmm", "gemm", "cutlass", "nvjet")),
    ("optimizer", ("adam", "Optimizer", "vector_norm")),
    ("compiled kernels", ("compiled regions", "triton")),
    ("other", ("",)),
)


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))


def _speed(side: dict[str, Any]) -> str:
    return f"{side['tokens_per_second']:,.0f} ({side['slowest']:,.0f} to {side['fastest']:,.0f})"


def _ratio(result: dict[str, Any], key: str, other: str = "peer", side: str = "moezoo") -> float:
    return result[side][key] / result[other][key]


def _against(ratio: float, target: float | None, higher_is_better: bool) -> str:
    if target is None:
        return f"{ratio:.2f}"
    met = ratio >= target if higher_is_better else ratio <= target
    return f"**{ratio:.2f}** (aim {target}{'' if met else ', missed'})"


def _title(result: dict[str, Any]) -> str:
    return ", cut to ".join([result["case"]["title"], *result["case"]["cuts"][-1:]])


def _ratios(cases: list[dict[str, Any]], twin_target: float) -> str:
    rows = []
    for result in cases:
        twin = ""
        if "twin" in result:
            target = twin_target if result["rows_an_expert"] >= 256 else None
            twin = _against(_ratio(result, "tokens_per_second", "twin"), target, True)
            twin += f" at {result['rows_an_expert']:.0f} rows an expert"
        for side, changes in {"moezoo": {}, **result["case"]["others"]}.items():
            case, is_first = result["case"] | changes, side == "moezoo"
            speed = _against(_ratio(result, "tokens_per_second", side=side), case["speed_target"], True)
            memory = _against(_ratio(result, "peak_gib", side=side), case["memory_target"], False)
            shared = f"{1 - result[side]['computed']:.0%}"
            rows.append([_title(result) if is_first else f"with {side}", shared, speed, memory, twin * is_first])
    header = ["work", "tokens shared", "tokens/s against the peer", "peak memory against the peer", "against the twin"]
    return _table(header, rows)


def _figures(cases: list[dict[str, Any]]) -> str:
    rows = []
    for result in cases:
        for name in ("moezoo", *result["case"]["others"], "peer", "unsloth", "twin"):
            if side := result.get(name):
                measured = [_speed(side), f"{side['peak_gib']:.1f}", "{:.0f} to {:.0f}".format(*side["warm_up"])]
                rows.append([_title(result) * (name == "moezoo"), name, *measured, f"{side['first_loss']:.4f}"])
    return _table(["work", "side", "tokens/s: median (range)", "peak GiB", "first step, s from launch", "loss"], rows)


def _conditions(cases: list[dict[str, Any]]) -> str:
    rows = []
    for result in cases:
        data = result["data"] + (f"; busiest expert {result['skew']:.1f} times the mean" if result["skew"] else "")
        tried = (f"{v} {f'{t:.2f} s' if isinstance(t, float) else t}" for v, t in result["peer_trials"].items())
        rows.append([_title(result), data, result["moezoo"]["settings"], "; ".join(tried)])
    return _table(["work", "data", "moezoo", "a step of each variant of the peer"], rows)


def _shares(cases: list[dict[str, Any]]) -> str:
    rows = []
    for result in cases:
        by_kind: Counter[str] = Counter()
        for operator, seconds in result["moezoo"]["profile"].items():
            by_kind[next(kind for kind, parts in _KINDS if any(part in operator for part in parts))] += seconds
        rows.append([_title(result), *(f"{by_kind[kind] / by_kind.total():.0%}" for kind, _ in _KINDS)])
    return _table(["moezoo's step", *(kind for kind, _ in _KINDS)], rows)


def _scaling(sides: dict[str, Any]) -> str:
    rows = []
    for small, large, tokens, measure, aim in (
        ("tokens x1", "tokens x10", 10, "a step's time", 11),
        ("8 experts", "128 experts", 1, "time per token", 1.2),
    ):
        growth = tokens * sides[small]["tokens_per_second"] / sides[large]["tokens_per_second"]
        for name, verdict in ((small, ""), (large, f"{measure} {_against(growth, aim, False)}")):
            rows.append([name, _speed(sides[name]), f"{sides[name]['peak_gib']:.2f}", verdict])
    return _table(["scaling", "tokens/s: median (range)", "peak GiB", "growth"], rows)


def _quantized(sides: dict[str, Any]) -> str:
    ratio = _against(sides["nf4"]["tokens_per_second"] / sides["none"]["tokens_per_second"], 0.7, True)
    rows = [[name, _speed(side), f"{side['peak_gib']:.1f}", ratio * (name == "nf4")] for name, side in sides.items()]
    return _table(["`model.quantize`", "tokens/s: median (range)", "peak GiB", "speed kept"], rows)


def twins(sides: dict[str, Any], target: float) -> str:
    ratio = _against(_ratio(sides, "tokens_per_second", "twin"), target, True)
    rows = [[name, side["settings"], _speed(side), ratio * (name == "moezoo")] for name, side in sides.items()]
    return _table(["side", "paths", "tokens/s: median (range)", "against the twin"], rows)


def markdown(results: Results, twin_target: float) -> str:
    cases = list(results["cases"].values())
    sections = ["; ".join(results["machine"].values()) + ".", _ratios(cases, twin_target)]
    sections += [table(cases) for table in (_figures, _conditions, _shares)]
    sections += [table(results[key]) for key, table in (("scaling", _scaling), ("nf4", _quantized)) if key in results]
    return "\n\n".join(sections) + "\n"


def chart(results: Results) -> str:
    """An SVG with two bars a case, each against the peer's 1."""
    cases, machine = list(results["cases"].values()), results["machine"]
    bottom = 44 + 30 * len(cases)
    margin = 32 + 7 * max(len(_title(result)) for result in cases)  # for the labels, at 7 pixels a letter

    def text(x: float, y: float, words: str, style: str = "") -> str:
        return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'

    parts = [text(16, 64 + 30 * row, _title(result)) for row, result in enumerate(cases)]
    panels = (
        ("tokens_per_second", "Tokens/s (more is better)", margin, 270, "#2563eb"),
        ("peak_gib", "Peak memory (less is better)", margin + 340, 180, "#0d9488"),
    )
    for key, heading, left, width, colour in panels:
        ratios = [_ratio(result, key) for result in cases]
        unit = width / max([1, *ratios])
        parts.append(text(left, 28, heading, 'font-weight="bold"'))
        for row, ratio in enumerate(ratios):
            parts.append(
                f'<rect x="{left}" y="{50 + 30 * row}" width="{ratio * unit:.0f}" height="20" fill="{colour}"/>'
            )
            parts.append(text(left + 6, 64 + 30 * row, f"{ratio:.2f}x", 'fill="white" font-weight="bold"'))
        parts.append(f'<path d="M{left + unit:.0f} 42V{bottom + 4}" stroke="#111" stroke-dasharray="3 3"/>')
        parts.append(text(left + unit, bottom + 18, "transformers + PEFT", 'text-anchor="middle" font-size="11"'))
    parts.append(text(16, bottom + 18, f"{machine['hardware']}, {machine['dtype']}", 'font-size="11" fill="#555"'))
    frame = f'viewBox="0 0 {margin + 590} {bottom + 32}" font-family="sans-serif" font-size="13"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def profiles(results: Results) -> str:
    """The costliest operators of one of moezoo's steps, for each case."""
    tables = []
    for result in results["cases"].values():
        costliest = Counter(result["moezoo"]["profile"]).most_common(12)
        tables.append(_table([_title(result), "ms"], [[f"`{name[:80]}`", f"{1000 * t:,.1f}"] for name, t in costliest]))
    return "\n" + "\n\n".join(tables) + "\n"
