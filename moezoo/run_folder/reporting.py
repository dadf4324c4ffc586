"""Writes a run's routing.json and report.html, on the first rank.  L layers, E experts."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from moezoo.checkpoints.metrics import SAMPLES_FILE, read_metrics
from moezoo.data.overview import in_brief
from moezoo.job.job import PlannedJob
from moezoo.nn.parts import tuned_experts
from moezoo.planning.advice import devices
from moezoo.run_folder.report.page import render
from moezoo.weights.atomic import replace_file
from moezoo.weights.source import RECIPE_FILE

ROUTING_FILE = "routing.json"
REPORT_FILE = "report.html"


def write_routing(run: Path, job: PlannedJob, load_LE: Tensor, is_start: bool) -> None:
    """Records the experts' load, as the start of the run or as its end."""
    if not job.model.moes:
        return
    shares = [[round(share, 6) for share in row] for row in (load_LE / load_LE.sum(dim=-1, keepdim=True)).tolist()]
    routing: dict[str, Any] = {"layers": list(job.model.moes)}
    routing |= {"start": shares} if is_start else _read_routing(run) | {"end": shares}
    routing |= {"tuned": list(tuned.values())} if (tuned := tuned_experts(job.model)) else {}
    replace_file(run / ROUTING_FILE, json.dumps(routing) + "\n")


def write_report(run: Path, job: PlannedJob, state: str) -> None:
    facts = {
        "model": job.recipe.model.name or "",
        "method": f"{job.method.NAME}, {job.trained_values:,} parameters",
        "data": in_brief(job.data),
        "compute": f"{devices(job.plan)}, {job.recipe.model.dtype}",
        "state": state,
    }
    recipe, routing = (run / RECIPE_FILE).read_text(encoding="utf-8"), _read_routing(run)
    metrics, samples = read_metrics(run), read_metrics(run, SAMPLES_FILE)
    page = render(run.resolve().name, facts, recipe, metrics, routing if "start" in routing else None, samples)
    replace_file(run / REPORT_FILE, page)


def _read_routing(run: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((run / ROUTING_FILE).read_bytes()))
    return {}
