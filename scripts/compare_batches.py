"""Trains LoRA for one epoch on a few records of each file, with the default batch and with others.

It prints the loss on a held-out fifth of those records, as a mean over the seeds. A seed sets the split, the order and
the adapter's initial values.
"""

import argparse
from pathlib import Path
from statistics import fmean

import moezoo
from moezoo.run.metrics import read_metrics

BATCHES = {
    "the default": {},
    "1 example": {"train.batch_examples": 1},
    **{f"{tokens:,} tokens": {"train.batch_tokens": tokens} for tokens in (1024, 4096, 16384)},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--records", type=int, default=250, help="from the start of each file")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--output", type=Path, default=Path("runs/batches"), help="what is finished there is kept")
    options = parser.parse_args()

    def train(file: Path, batch: str, seed: int) -> tuple[float, int]:
        run = options.output / f"{file.stem}-{batch.replace(' ', '-')}-{seed}"
        settings = BATCHES[batch] | {
            "model.name": options.model,
            "data.train": {"path": file, "limit": options.records},
            "data.eval_fraction": 0.2,
            "train.seed": seed,
            "output.dir": run,
        }
        last = read_metrics(moezoo.finetune(moezoo.Recipe.load("lora", overrides=settings), resume=True))[-1]
        return last["eval_loss"], last["step"]

    def cell(file: Path, batch: str) -> str:
        losses, steps = zip(*(train(file, batch, seed) for seed in range(options.seeds)), strict=True)
        return f"{fmean(losses):.3f} in {fmean(steps):.0f} steps"

    print(f"| batch | {' | '.join(file.stem for file in options.files)} |\n{'| --- ' * (len(options.files) + 1)}|")
    for batch in BATCHES:
        print(f"| {batch} | {' | '.join(cell(file, batch) for file in options.files)} |", flush=True)


if __name__ == "__main__":
    main()
