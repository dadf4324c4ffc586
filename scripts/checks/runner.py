"""Runs each part in a process of its own, within a time limit, and writes the report whenever one ends."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Generator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from time import monotonic, sleep
from typing import Any

import psutil

from checks.parts import PARTS, Check

Outcome = dict[str, Any]


def run_together(names: Sequence[str], check: Check, scratch: Path, limit: float) -> Generator[tuple[str, Outcome]]:
    """Yields each part's outcome as it ends. No process of theirs is left running."""
    # Without these, each of a round's processes would start threads and compiler workers for every core.
    shares = dict.fromkeys(("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"), str(max(1, psutil.cpu_count() // 4)))
    running, started = {}, monotonic()
    with ExitStack() as stack:
        for name in names:
            (folder := scratch / name).mkdir()
            log = stack.enter_context((folder / "part.log").open("w"))
            command = [sys.executable, "-m", "checks.parts", name, json.dumps(asdict(check))]
            environment = (shares if PARTS[name].round else {}) | os.environ
            running[name] = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
            stack.callback(_end, running[name])
        while running:
            sleep(0.2)
            seconds = monotonic() - started
            for name, process in list(running.items()):
                if (status := process.poll()) is not None or seconds > limit * PARTS[name].limits:
                    _end(running.pop(name))
                    yield name, _outcome(scratch / name, status, seconds)
                    shutil.rmtree(scratch / name, ignore_errors=True)


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        parent = psutil.Process(process.pid)
        family = [parent, *parent.children(recursive=True)]  # torchrun's ranks leave the process group
        # SIGTERM comes first, so that a compiler removes its half-written file from the cache.
        for number in (signal.SIGTERM, signal.SIGKILL):
            for each in family:
                with suppress(psutil.Error):
                    each.send_signal(number)
            _, family = psutil.wait_procs(family, timeout=0.5)
        process.wait()


def _outcome(folder: Path, status: int | None, seconds: float) -> Outcome:
    logs = {file.stem: file.read_text(errors="replace").strip() for file in sorted(folder.glob("*.log"))}
    lines = file.read_text().split("\n")[:-1] if (file := folder / "records.jsonl").exists() else []
    records = [json.loads(line) for line in lines]
    faults = [fault for record in records for fault in record["faults"]]
    if status != 0:
        faults.append("It reached its time limit." if status is None else f"It ended with status {status}.")
        faults += [f"{name}: {text.splitlines()[-1]}" for name, text in logs.items() if text]
    return {
        "result": "out of time" if status is None else "failed" if faults else "passed",
        "seconds": round(seconds),
        "faults": faults,
        "text": "\n".join(record["text"] for record in records if record["text"]),
        "figures": {key: value for record in records for key, value in record["figures"].items()},
        "log": "".join(f"===== {folder.name}: {name}\n{text}\n\n" for name, text in logs.items() if text),
    }


def write_report(output: Path, machine: str, outcomes: dict[str, Outcome]) -> str:
    """Writes report.md, results.json and check.log, and returns the first."""
    lines = [f"# GPU check\n\n{machine}\n\n| part | result | seconds |\n| --- | --- | --- |"]
    lines += [f"| {name} | {each['result']} | {each.get('seconds', '')} |" for name, each in outcomes.items()]
    for name, outcome in outcomes.items():
        if "seconds" in outcome:
            lines += [f"\n## {name}: {PARTS[name].about}\n", outcome["text"]]
            lines += ["\n```", *outcome["faults"], "```"] if outcome["faults"] else []
    results = {name: {k: v for k, v in each.items() if k not in ("text", "log")} for name, each in outcomes.items()}
    (output / "results.json").write_text(json.dumps({"machine": machine, "parts": results}, indent=1))
    (output / "check.log").write_text("".join(each.get("log", "") for each in outcomes.values()))
    (output / "report.md").write_text(text := "\n".join(lines) + "\n")
    return text
