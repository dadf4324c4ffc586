"""Judges each format of frozen weights by how far its predictions of the answers are from the unquantized model's.

A format is judged as it runs where the hardware has its GEMMs, and as it runs where it only saves memory, whatever this
machine has: missing GEMMs are done on the same codes in float32.  N answer tokens, V vocab.
"""

import argparse
from collections.abc import Sequence
from itertools import islice
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

import moezoo
from moezoo.data.overview import read
from moezoo.kernels.gemm import linear
from moezoo.nn.batch import Batch

FORMATS = {  # model.quantize, the dtype, and whether 8-bit GEMMs are used
    "bfloat16": ("none", "bfloat16", False),
    "int8": ("int8", "float32", True),
    "int8-memory": ("int8", "float32", False),
    "fp8": ("fp8", "float32", True),
    "fp8-memory": ("fp8", "float32", False),
    "nf4": ("nf4", "float32", False),
    "nf4-all": ("nf4-all", "float32", False),
}
_EXAMPLES_AT_ONCE = 8


def batches_of(model: str, data: str, count: int) -> list[Batch]:
    recipe = moezoo.Recipe.load("full", overrides={"model.name": model})
    examples, batches = islice(read([data], recipe)[0].examples, count), []
    while group := list(islice(examples, _EXAMPLES_AT_ONCE)):
        ids, labels = (torch.cat([torch.tensor(each) for each in column]) for column in zip(*group, strict=True))
        batches.append(Batch.pack(ids, labels, [len(each) for each, _ in group]))
    return batches


@torch.no_grad()
def log_probabilities(
    name: str, device: str, batches: Sequence[Batch], quantize: str, dtype: str, multiplies: bool
) -> Tensor:
    with patch("moezoo.quant.gains", return_value=multiplies):
        model = moezoo.from_pretrained(name, device=device, quantize=quantize)
    model.compute_dtype = getattr(torch, dtype)
    moved = (batch.to(model.device) for batch in batches)
    hidden = torch.cat([model.hidden_states(batch)[0][batch.predictors_N] for batch in moved])
    return linear(hidden, model.head_VD).float().log_softmax(dim=-1).cpu()


def judged(actual_NV: Tensor, expected_NV: Tensor, targets_N: Tensor) -> list[str]:
    divergence = F.kl_div(actual_NV, expected_NV, log_target=True, reduction="batchmean")
    same = (actual_NV.argmax(dim=-1) == expected_NV.argmax(dim=-1)).float().mean()
    return [f"{F.nll_loss(actual_NV, targets_N):.3f}", f"{divergence:.4f}", f"{same:.1%}"]


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--data", required=True)
    parser.add_argument("--examples", type=int, default=24, help="from the start of the file")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    batches = batches_of(options.model, options.data, options.examples)
    targets_N = torch.cat([batch.targets_N for batch in batches])
    expected_NV = log_probabilities(options.model, options.device, batches, "none", "float32", False)
    print(f"{len(targets_N):,} answer tokens\n")
    row("format", "loss", "KL divergence a token", "same top token")
    row(*["---"] * 4)
    row("float32", *judged(expected_NV, expected_NV, targets_N))
    for name in options.formats:
        actual_NV = log_probabilities(options.model, options.device, batches, *FORMATS[name])
        row(name, *judged(actual_NV, expected_NV, targets_N))


if __name__ == "__main__":
    main()
