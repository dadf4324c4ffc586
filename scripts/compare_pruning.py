"""Prunes a model by REAP, by frequency and at random, and heals REAP's results by distilling from the whole model.

It prints each model's held-out loss, and its divergence from the whole model. What is finished in the output folder
is not done again.  L MoE layers, E experts, N labels, D hidden size, V vocab.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from compare_formats import row
from torch import Tensor

import moezoo
from moezoo.cli import tune
from moezoo.cli.overrides import read_overrides
from moezoo.cli.prune import pruner_for
from moezoo.data.batching import micro_batches
from moezoo.data.examples import Examples
from moezoo.data.overview import read
from moezoo.distributed.world import World
from moezoo.hf.source import Source
from moezoo.hf.write import ExportOptions
from moezoo.inference.pruning import best_experts, only_experts, score_experts
from moezoo.kernels.gemm import linear
from moezoo.load.meta_model import MetaModel, fetch_weights
from moezoo.nn.batch import Batch
from moezoo.nn.decoder import Decoder

_CPU, _AT_ONCE = torch.device("cpu"), 2048  # tokens
HEALING = {"train.batch_examples": 3, "optimizer.lr": 6e-4, "lora.also_train": ["routers"], "train.compile": False}


def loaded(name: str | Path) -> Decoder:
    return moezoo.from_pretrained(name, dtype="bfloat16").requires_grad_(False)


def predictions(model: Decoder, batches: Sequence[Batch]) -> Tensor:
    return torch.cat([model.hidden_states(batch)[0][batch.predictors_N] for batch in batches])


def judged(hidden_ND: Tensor, whole_ND: Tensor, head_VD: Tensor, targets_N: Tensor) -> list[float]:
    """Returns the loss, KL(whole model || this one) and the share of equal top tokens. The two have one head."""
    sums = torch.zeros(3)
    for *both, targets in zip(*(each.split(_AT_ONCE // 8) for each in (hidden_ND, whole_ND, targets_N)), strict=True):
        own_NV, whole_NV = (linear(each, head_VD).float().log_softmax(dim=-1) for each in both)
        sums[0] += F.nll_loss(own_NV, targets, reduction="sum")
        sums[1] += F.kl_div(own_NV, whole_NV, log_target=True, reduction="sum")
        sums[2] += (own_NV.argmax(dim=-1) == whole_NV.argmax(dim=-1)).sum()
    return (sums / len(targets_N)).tolist()


def first_lines(source: Path, count: int, file: Path) -> str:
    with source.open() as lines:
        file.write_text("".join(islice(lines, count)))
    return str(file)


def examples_in(file: str, model: str) -> Examples:
    return read([file], moezoo.Recipe.load("full", overrides={"model.name": model}))[0].examples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    add("--train", type=Path, required=True, help="JSON Lines")
    add("--test", type=Path, required=True)
    add("--scoring-examples", type=int, default=128, help="from the start of the file, as are the next two")
    add("--healing-examples", type=int, default=240)
    add("--test-examples", type=int, default=32)
    add("--keep", type=int, nargs="+", default=[24, 16])
    add("--others", nargs="*", choices=("frequency", "random"), default=["frequency", "random"], help="beside REAP")
    add("--heal", type=int, nargs="*", help="some of the counts to keep; all by default")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="for the healing's recipe")
    add("--output", type=Path, default=Path("runs/pruning"))
    options = parser.parse_args()
    tune()

    (output := options.output).mkdir(parents=True, exist_ok=True)
    test = examples_in(first_lines(options.test, options.test_examples, output / "test.jsonl"), options.model)
    batches = micro_batches(test, _AT_ONCE, share=True)
    targets_N = torch.cat([batch.targets_N for batch in batches])
    whole = cache(partial(loaded, options.model))

    def kept(name: str, make: Callable[[], Any]) -> Any:
        if not (file := output / f"{name}.pt").exists():
            torch.save(make(), file)
        return torch.load(file)

    def score() -> dict[str, Tensor]:
        data = first_lines(options.train, options.scoring_examples, output / "scoring.jsonl")
        saliency_LE, tokens_LE, _ = score_experts(whole(), examples_in(data, options.model), World(_CPU), _AT_ONCE)
        drawn_LE = torch.rand(tokens_LE.shape, generator=torch.Generator().manual_seed(0))
        return {"REAP": saliency_LE, "frequency": tokens_LE, "random": drawn_LE}

    def judge(model: Decoder) -> list[float]:
        return judged(predictions(model, batches), whole_ND, model.head_VD, targets_N)

    def pruned(method: str, count: int) -> list[float]:
        with only_experts(whole(), best_experts(whole(), scores[method], count)):
            return judge(whole())

    def healed(count: int) -> list[float]:
        whole.cache_clear()
        if not (student := output / f"reap-{count}").exists():
            weights = fetch_weights(meta_model := MetaModel(Source(options.model), _CPU))
            pruner_for(weights).write(best_experts(meta_model.model, scores["REAP"], count), ExportOptions(student))
        data = first_lines(options.train, options.healing_examples, output / "healing.jsonl")
        settings = {"model.name": student, "distill.teacher": options.model, "model.dtype": "bfloat16"}
        settings |= {"data.train": data, "output.dir": output / f"healed-{count}"}
        recipe = moezoo.Recipe.load("distill", overrides=settings | HEALING | read_overrides(options.set))
        return judge(loaded(moezoo.finetune(recipe, resume=True)))

    scores, whole_ND = kept("scores", score), kept("hidden", lambda: predictions(whole(), batches))
    table = {"whole": kept("whole", lambda: judged(whole_ND, whole_ND, whole().head_VD, targets_N))}
    for count, method in product(options.keep, ("REAP", *options.others)):
        table[f"{method} {count}"] = kept(f"{method}-{count}", partial(pruned, method, count))
    for count in options.keep if options.heal is None else options.heal:
        table[f"REAP {count}, healed"] = kept(f"healed-{count}", partial(healed, count))

    print(f"{len(targets_N):,} held-out answer tokens\n")
    row("model", "loss", "KL divergence a token", "same top token", "loss won back")
    row(*["---"] * 5)
    for name, (loss, divergence, agreement) in table.items():
        before = table[name.removesuffix(", healed")][0]
        won = f"{(before - loss) / (before - table['whole'][0]):.0%}" if name.endswith("healed") else ""
        row(name, f"{loss:.3f}", f"{divergence:.3f}", f"{agreement:.1%}", won)


if __name__ == "__main__":
    main()
