"""Trains one MoE on the same tokens with ESFT, with LoRA on attention, and with LoRA on its experts too.

It prints each result's loss on held-out data of the task and on other data, where a rise is forgetting. It needs a
machine that is doing nothing else.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

from moezoo.run.metrics import read_metrics

METHODS = {
    "ESFT": ("esft",),
    "LoRA on attention": ("lora", "--set=lora.targets=attention"),
    "LoRA with experts": ("lora",),
}


def moezoo(*arguments: Any) -> str:
    return subprocess.check_output([sys.executable, "-m", "moezoo", *map(str, arguments)], text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--train", required=True, help="the task, for one epoch")
    parser.add_argument("--test", required=True, help="held-out data of the task")
    parser.add_argument("--other", required=True, help="data of other tasks")
    parser.add_argument("--batch-tokens", type=int, default=2048)
    parser.add_argument("--output", type=Path, default=Path("runs/compare"), help="what is finished there is kept")
    options = parser.parse_args()

    def losses(name: str, model: Any) -> list[str]:
        if not (kept := options.output / f"{name}.json").exists():
            results = [moezoo("eval", model, "--data", data, "--json") for data in (options.test, options.other)]
            kept.write_text(json.dumps([json.loads(result)["loss"] for result in results]))
        return [f"{loss:.3f}" for loss in json.loads(kept.read_text())]

    def row(*cells: str) -> None:
        print(f"| {' | '.join(cells)} |", flush=True)

    options.output.mkdir(parents=True, exist_ok=True)
    row("method", "held-out loss", "loss on other tasks", "tokens/s", "peak GiB")
    row(*["---"] * 5)
    row("none", *losses("base", options.model), "", "")
    for number, (name, recipe) in enumerate(METHODS.items(), 1):
        run, batch = options.output / f"method-{number}", f"--set=train.batch_tokens={options.batch_tokens}"
        moezoo("train", *recipe, "--model", options.model, "--data", options.train, batch, "--output", run, "--resume")
        steps = read_metrics(run)
        speed = median(step["tokens_per_second"] for step in steps[1:] or steps)
        row(name, *losses(run.name, run), f"{speed:,.0f}", f"{steps[-1]['peak_gib']:.1f}")


if __name__ == "__main__":
    main()
