"""A case's checkpoint and tokens, written once and read by both sides.  T tokens, D hidden size, E experts."""

import json
import random
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import moezoo
from benchmark.cases import Case
from moezoo.data.overview import read
from moezoo.nn.decoder import Decoder
from moezoo.nn.moe import Router

Record = dict[str, list[int]]

SKEW = 3.0  # the busiest expert's load over the mean, as in a trained model
# The log-normal fit (mu, sigma) to the lengths of GSM8K's prompts and answers, under Granite's template.
GSM8K_PROMPT, GSM8K_ANSWER = (4.834, 0.183), (4.787, 0.423)


def write(case: Case, folder: Path, steps: int, data: Path | None, device: str) -> dict[str, Any]:
    """Returns the model's name, the data file, and the measured skew of a random router."""
    folder.mkdir()
    records = _real(case, data) if data and not case.layers else _synthetic(case.config["vocab_size"])
    batches = [_fill(records, case.tokens) for _ in range(steps * case.micro_batches)]
    if case.prefix:
        prefix = _joined(_fill(records, case.prefix))["input_ids"]
        start = {"input_ids": prefix, "labels": [-100] * case.prefix}
        batches = [[_joined([start, *_fill(records, case.tokens - case.prefix)])] for _ in batches]
    (folder / "batches.json").write_text(json.dumps(batches))
    (folder / "data.json").write_text(json.dumps([record for batch in batches for record in batch]))
    if not case.layers:
        return {"model": case.published["id"], "folder": str(folder), "skew": None}
    (folder / "config.json").write_text(json.dumps(case.config))
    model = moezoo.from_config(folder, dtype=torch.bfloat16, device=device)
    skew = _skew_routers(model, batches[0])
    moezoo.save_pretrained(model, folder / "model")
    return {"model": str(folder / "model"), "folder": str(folder), "skew": skew}


def _real(case: Case, data: Path) -> Iterator[Record]:
    examples = read([str(data)], moezoo.Recipe.load("full", overrides={"model.name": case.published["id"]}))[0].examples
    return ({"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in cycle(examples))


def _synthetic(vocab_size: int) -> Iterator[Record]:
    draw = random.Random(0)
    while True:
        prompt, answer = (round(draw.lognormvariate(*fit)) for fit in (GSM8K_PROMPT, GSM8K_ANSWER))
        ids = [draw.randrange(vocab_size) for _ in range(prompt + answer)]
        yield {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


def _fill(records: Iterator[Record], tokens: int) -> list[Record]:
    """Exactly `tokens` tokens, so that the peer has no padding and one shape. The last record loses its start."""
    batch = []
    while tokens:
        batch.append({key: values[-tokens:] for key, values in next(records).items()})
        tokens -= len(batch[-1]["input_ids"])
    return batch


def _joined(records: list[Record]) -> Record:
    return {key: [value for record in records for value in record[key]] for key in records[0]}


@torch.no_grad()
def _skew_routers(model: Decoder, batch: list[Record]) -> float | None:
    """Biases each router until its load is as uneven as `SKEW`. Returns the mean that it reached.

    A router has no bias of its own. As in a trained model, it gets one from a direction that all tokens share.
    """
    reached, draw = [], torch.Generator().manual_seed(0)

    def calibrate(router: Router, inputs: tuple[Tensor]) -> None:
        x_TD, weight_ED = inputs[0].float(), router.weight.float()
        mean_D = x_TD.mean(dim=0)
        one_D = mean_D / mean_D.square().sum()  # its product with any token is near 1
        weight_ED = weight_ED - torch.outer(weight_ED @ mean_D, one_D)
        spread_E1 = (x_TD @ weight_ED.T).std(dim=0)[:, None]
        weight_ED = weight_ED * spread_E1.mean() / spread_E1  # now the load starts even
        quantiles_E = (torch.randperm(len(weight_ED), generator=draw) + 0.5) / len(weight_ED)
        bias_ED = torch.outer(torch.special.ndtri(quantiles_E).to(x_TD) * (x_TD @ weight_ED.T).std(), one_D)

        def skew(strength: float) -> float:
            chosen = router.choose(x_TD @ (weight_ED + strength * bias_ED).T)
            load_E = chosen.flatten().bincount(minlength=len(weight_ED)).float()
            return float(load_E.max() / load_E.mean())

        best = min((step / 50 for step in range(100)), key=lambda strength: abs(skew(strength) - SKEW))
        router.weight.copy_(weight_ED + best * bias_ED)
        reached.append(skew(best))

    hooks = [router.register_forward_pre_hook(calibrate) for router in model.modules() if isinstance(router, Router)]
    if not hooks:
        return None
    embedding_VD = model.embed_tokens.weight
    embedding_VD += model.spec.init_std * torch.randn(embedding_VD.shape[1], generator=draw).to(embedding_VD)
    ids = torch.tensor([[token for record in batch for token in record["input_ids"]]])
    documents = torch.tensor([[number for number, record in enumerate(batch) for _ in record["input_ids"]]])
    model(ids, labels=ids, document_ids=documents)
    return sum(reached) / len(reached)
