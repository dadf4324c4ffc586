"""Measures whole runs that go a block at a time: under a limit, larger than memory, and on one long example."""

import json
import random
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import moezoo
from benchmark.cases import DEEPSEEK, GRANITE, Case
from benchmark.race import Track
from benchmark.worker import apart, peak_memory

Figures = dict[str, dict[str, Any]]  # by the name of a run

STEP_TOKENS, LONG = 4096, 32768


def limited(track: Track) -> Figures:
    """Trains the real Granite with a limit of 2 GiB and with none, in turns."""
    case = Case("", GRANITE)
    with TemporaryDirectory() as scratch:
        data = track.data or _random_records(Path(scratch), case, 256, (track.steps + 1) * STEP_TOKENS)
        run = partial(_run, track, case.published["id"], data, track.steps + 1, {"lora.rank": 4})
        sides = {"no limit": {}, "2 GiB": {"train.max_memory_gib": 2}}
        rounds = [{name: run(settings) for name, settings in sides.items()} for _ in range(track.rounds)]
    return {name: sorted((each[name] for each in rounds), key=_speed)[len(rounds) // 2] for name in sides}


def larger_than_memory(track: Track) -> Figures:
    """Trains the whole DeepSeek-V2-Lite in 8 GiB. Its random weights take 29 GiB of the temporary folder."""
    case = Case("", DEEPSEEK)
    with TemporaryDirectory() as scratch:
        apart(_write_model, case, model := Path(scratch, "model"))
        data = _random_records(Path(scratch), case, 256, track.steps * STEP_TOKENS)
        return {"8 GiB": _run(track, model, data, track.steps, {}, {"train.max_memory_gib": 8})}


def long_example(track: Track) -> Figures:
    """Takes one step on one example with two layers of Granite, whole and in tiles, and on a tenth of it in tiles."""
    case, tiles = Case("", GRANITE, layers=2), {"train.tile_tokens": 1024}
    sides = {"whole": (LONG, {}), "in tiles": (LONG, tiles), "a tenth, in tiles": (LONG // 10, tiles)}
    with TemporaryDirectory() as scratch:
        apart(_write_model, case, model := Path(scratch, "model"))
        return {
            name: _run(track, model, _random_records(Path(scratch), case, n, n), 1, {"train.batch_tokens": n}, settings)
            for name, (n, settings) in sides.items()
        }


CASES: dict[str, Callable[[Track], Figures]] = {"limit": limited, "larger": larger_than_memory, "long": long_example}


def markdown(results: dict[str, Any]) -> str:
    rows = [
        f"| {case} | {name} | {_speed(run):,.1f} | {run['peak_gib']:.2f} | {run['loaded_gib']:.2f} | "
        f"{run['waiting']:.1%} | {', '.join(f'{loss:.4f}' for loss in run['losses'])} |\n"
        for case, runs in results.get("streaming", {}).items()
        for name, run in runs.items()
    ]
    header = "\n| case | run | tokens/s | peak, GiB | before step 1, GiB | waiting for weights | losses |\n"
    return header + "| --- " * 7 + "|\n" + "".join(rows) if rows else ""


def _speed(run: dict[str, Any]) -> float:
    return run["tokens_per_second"]


def _write_model(case: Case, folder: Path) -> None:
    from benchmark.random_model import write_random_model

    write_random_model(case.config, folder)


def _random_records(folder: Path, case: Case, length: int, tokens: int) -> Path:
    draw, ids, path = random.Random(0), range(case.config["vocab_size"]), folder / "data.jsonl"
    path.write_text("\n".join(json.dumps({"input_ids": draw.choices(ids, k=length)}) for _ in range(tokens // length)))
    return path


def _run(track: Track, model: Path | str, data: Path, steps: int, *settings: dict[str, Any]) -> dict[str, Any]:
    overrides: dict[str, Any] = {"model.name": model, "model.device": track.device, "model.dtype": track.dtype}
    overrides |= {"data.train": data, "train.steps": steps, "train.batch_tokens": STEP_TOKENS}
    return apart(_train, overrides | {key: value for each in settings for key, value in each.items()})


def _train(overrides: dict[str, Any]) -> dict[str, Any]:
    """The peak is the process's, from its start to the written result. The first of several steps is not timed."""
    from moezoo.train.step import Trainer

    lines: list[dict[str, Any]] = []
    waits, loaded, result, step = [0.0], [], Future.result, Trainer.step

    def timed(future: Future[Any], timeout: float | None = None) -> Any:
        started, value = time.perf_counter(), result(future, timeout)
        waits[0] += (time.perf_counter() - started) * isinstance(
            value, tuple
        )  # not the results of the experts' threads
        return value

    def noted(trainer: Trainer, *arguments: Any) -> dict[str, Any]:
        loaded.append(peak_memory("cpu"))
        return step(trainer, *arguments)

    with TemporaryDirectory() as folder, patch.object(Future, "result", timed), patch.object(Trainer, "step", noted):
        moezoo.finetune(moezoo.Recipe.load("lora", overrides=overrides | {"output.dir": folder}), on_step=lines.append)
    return {
        "tokens_per_second": median(line["tokens"] / line["seconds"] for line in lines[1:] or lines),
        "peak_gib": peak_memory("cpu") / 2**30,
        "loaded_gib": loaded[0] / 2**30,
        "waiting": waits[0] / sum(line["seconds"] for line in lines),
        "losses": [line["loss"] for line in lines],
    }
