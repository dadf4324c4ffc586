"""Reads a run's metrics.jsonl, which is never behind its newest checkpoint."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

METRICS_FILE = "metrics.jsonl"


def read_metrics(run: Path) -> list[dict[str, Any]]:
    lines = []
    for text in (run / METRICS_FILE).read_bytes().splitlines() if (run / METRICS_FILE).exists() else ():
        with suppress(ValueError):  # a kill or a full disk can tear a line
            if isinstance(line := json.loads(text), dict) and isinstance(line.get("step"), int):
                lines.append(line)
    return lines
