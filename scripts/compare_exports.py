"""Measures how much of a fine-tune's gain in held-out loss a packed export keeps.

For each format it packs the model, trains LoRA on that base, and merges the adapter into the base's own format: as
`moezoo export` does, and with simpler roundings. Runs and losses are kept, and the packed models are deleted.
"""

import argparse
import json
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from compare_formats import batches_of, row
from torch import Tensor

import moezoo
from moezoo.cli import tune
from moezoo.cli.export import export
from moezoo.hf.write import ExportOptions
from moezoo.nn.roles import Role
from moezoo.quant.int4 import CompressedInt4, Int4

_IN_GROUPS_OF_128 = CompressedInt4(Int4(128, torch.bfloat16, has_zeros=False))
BASES: dict[str, tuple[str, dict[str, Any]]] = {  # --quantize, and what is patched while the base is written
    **{name: (name, {}) for name in ("fp8", "mxfp4", "nvfp4", "int4")},
    "int4-all": (  # the layers and the groups of most GPTQ and AWQ releases
        "int4",
        {
            "moezoo.hf.packed._packed_roles": lambda model: (Role.EXPERT, Role.PROJECTION),
            "moezoo.quant.int4.CompressedInt4.sized_for": lambda *_: _IN_GROUPS_OF_128,
        },
    ),
}


def _stochastic(rounding: Any, update: Tensor, generator: torch.Generator) -> Tensor:
    moves = torch.rand(rounding.gaps_OBV.shape, generator=generator) * rounding.gaps_OBV < rounding.error_OBV.abs()
    return rounding.packed_with(moves.flatten(1))


ROUNDINGS: dict[str, dict[str, Any]] = {
    "export": {},
    "stochastic": {"moezoo.quant.rounding._Rounding.keeping": _stochastic},
    "nearest": {"moezoo.quant.rounding._Rounding.keeping": lambda rounding, *_: rounding.packed_with(None)},
}


def write(source: Any, folder: Path, quantize: str, patched: dict[str, Any]) -> Path:
    with ExitStack() as stack:
        for name, value in patched.items():
            stack.enter_context(patch(name, value))
        export(str(source), ExportOptions(folder, merge=True, overwrite=True, quantize=quantize), None)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    add("--train", type=Path, required=True, help="JSON Lines")
    add("--test", required=True)
    add("--train-examples", type=int, default=36, help="from the start of the file")
    add("--test-examples", type=int, default=24)
    add("--bases", nargs="+", choices=BASES, default=list(BASES))
    add("--roundings", nargs="*", choices=ROUNDINGS, default=list(ROUNDINGS))
    add("--output", type=Path, default=Path("runs/exports"), help="what is finished there is not done again")
    add("--keep-bases", action="store_true")
    options = parser.parse_args()
    tune()

    (output := options.output).mkdir(parents=True, exist_ok=True)
    with options.train.open() as lines:
        (data := output / "train.jsonl").write_text("".join(islice(lines, options.train_examples)))
    batches = batches_of(options.model, options.test, options.test_examples)
    labels = sum(len(batch.targets_N) for batch in batches)

    def loss(name: str, make: Callable[[], Path]) -> float:
        if not (kept := output / f"{name}.json").exists():
            model = moezoo.from_pretrained(make(), dtype="bfloat16").requires_grad_(False)
            kept.write_text(json.dumps(sum(float(model.loss_sums(batch)[0]) for batch in batches) / labels))
        return json.loads(kept.read_text())

    def train(base: Path, run: Path) -> Path:
        settings = {"model.name": base, "model.dtype": "bfloat16", "data.train": data}
        settings |= {"train.batch_examples": 3, "train.compile": False, "output.dir": run}
        return moezoo.finetune(moezoo.Recipe.load("lora", overrides=settings), resume=True)

    def compare(name: str) -> list[str]:
        base, run, merged = (output / f"{name}-{each}" for each in ("base", "run", "merged"))
        if not base.exists():
            write(options.model, base, *BASES[name])
        before, after = loss(base.name, lambda: base), loss(run.name, lambda: train(base, run))
        cells = [name, f"{before:.3f}", f"{after:.3f}"]
        for rounding in options.roundings:
            packed = loss(f"{name}-{rounding}", partial(write, run, merged, "stored", ROUNDINGS[rounding]))
            cells.append(f"{packed:.3f} ({(before - packed) / (before - after):.0%})")
        for folder in [merged] if options.keep_bases else [merged, base]:
            shutil.rmtree(folder, ignore_errors=True)
        return cells

    table = list(map(compare, options.bases))
    print(f"{labels:,} held-out answer tokens\n")
    for cells in (["base", "loss", "with the adapter", *options.roundings], ["---"] * len(table[0]), *table):
        row(*cells)


if __name__ == "__main__":
    main()
