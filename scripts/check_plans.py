"""Holds `moezoo plan` against the resident peak of real `moezoo train` runs on this machine's CPU.

The models have their published widths, fewer layers and random weights. Each micro-batch is full.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from benchmark.cases import DEEPSEEK, GRANITE, Case
from benchmark.random_model import write_random_model

STEPS = 3


class Run(NamedTuple):
    entry: str
    layers: int
    recipe: str
    recompute: str
    ranks: int = 1
    tokens: int = 1024  # in a micro-batch
    passes: int = 2
    settings: tuple[str, ...] = ()


RUNS = {
    "llama-full": Run("smollm2-135m", 16, "full", "none", tokens=2048),
    "llama-full-2": Run("smollm2-135m", 16, "full", "full", ranks=2),
    "granite-lora": Run(GRANITE, 6, "lora", "none"),
    "granite-full": Run(GRANITE, 3, "full", "selective"),
    "granite-lora-2": Run(GRANITE, 4, "lora", "none", ranks=2),
    "granite-full-2": Run(GRANITE, 3, "full", "full", ranks=2, settings=("parallel.expert_degree=1",)),
    "deepseek-lora": Run(DEEPSEEK, 2, "lora", "full", passes=1),
    "qwen-nf4": Run("qwen1.5-moe-a2.7b", 2, "lora", "none", passes=1, settings=("model.quantize=nf4-all",)),
    "olmoe-eager": Run("olmoe-1b-7b", 2, "lora", "none", passes=1, settings=("train.compile=false",)),
    # All of it, which takes 30 GiB of disk, so only if asked for by name.
    "deepseek-whole": Run(DEEPSEEK, 27, "lora", "auto", 1, 512, 1, ("model.quantize=nf4-all", "lora.rank=8")),
}


def moezoo(*arguments: Any, ranks: int = 1) -> str:
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] * (ranks > 1)
    return subprocess.check_output([sys.executable, *launcher, "-m", "moezoo", *map(str, arguments)], text=True)


def planned_and_measured(run: Run, scratch: Path) -> tuple[float, float]:
    config = Case("", run.entry, layers=run.layers).config
    write_random_model(config, model := scratch / "model")
    documents = 4 * run.passes * run.ranks
    with (data := scratch / "data.jsonl").open("w") as file:
        for start in range(documents * STEPS):
            ids = [(start + 7 * place * (start + 1)) % config["vocab_size"] for place in range(run.tokens // 4)]
            print(json.dumps({"input_ids": ids}), file=file)
    settings = [f"train.recompute={run.recompute}", f"train.micro_batch_tokens={run.tokens}", "model.device=cpu"]
    settings += [f"train.batch_tokens={run.tokens * run.passes * run.ranks}", f"data.max_length={run.tokens}"]
    common = [run.recipe, "--model", model, *(f"--set={each}" for each in (*settings, *run.settings))]
    planned = json.loads(moezoo("plan", *common, "--gpus", run.ranks, "--json"))["peak_gib"]
    moezoo("train", *common, "--data", data, "--output", scratch / "run", ranks=run.ranks)
    shutil.rmtree(model)
    return planned, json.loads((scratch / "run/metrics.jsonl").read_text().splitlines()[-1])["peak_gib"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS)[:-1])
    print("| model | layers | recipe | recompute | ranks | planned GiB | measured GiB | error |\n" + "| --- " * 8 + "|")
    for run in map(RUNS.__getitem__, parser.parse_args().runs):
        with TemporaryDirectory() as scratch:
            planned, measured = planned_and_measured(run, Path(scratch))
        recipe = ", ".join([run.recipe, *(f"`{each}`" for each in run.settings)])
        cells = run.entry, run.layers, recipe, run.recompute, run.ranks, f"{planned:.2f}", f"{measured:.2f}"
        print(f"| {' | '.join(map(str, cells))} | {planned / measured - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
