"""Reads a run's metrics.jsonl, which is never behind its newest checkpoint."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

METRICS_FILE, SAMPLES_FILE = "metrics.jsonl", "samples.jsonl"


def read_metrics(run: Path, name: str = METRICS_FILE) -> list[dict[str, Any]]:
    """Returns the lines of a file in which each has a step."""
    lines = []
    for text in (run / name).read_bytes().splitlines() if (run / name).exists() else ():
        with suppress(ValueError):  # a kill or a full disk can tear a line
            if isinstance(line := json.loads(text), dict) and isinstance(line.get("step"), int):
                lines.append(line)
    return lines
