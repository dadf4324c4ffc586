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
from moezoo.data.examples import Encoder
from moezoo.nn.decoder import Decoder
from moezoo.nn.feed_forward import Router

Record = dict[str, list[int]]

SKEW = 3.0  # the busiest expert's load over the mean, as in a trained model
# The log-normal fit (mu, sigma) to the lengths of GSM8K's prompts and answers, under Granite's template.
GSM8K_PROMPT, GSM8K_ANSWER = (4.834, 0.183), (4.787, 0.423)


def write(case: Case, folder: Path, steps: int, data: Path | None, device: str) -> dict[str, Any]:
    """Returns the model's name, the data file, and the measured skew of a random router."""
    folder.mkdir()
    records = _real(case, data) if data and not case.layers else _synthetic(case.config["vocab_size"])
    batches = [_fill(records, case.tokens) for _ in range(steps * case.micro_batches)]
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
    tokenizer = moezoo.load_tokenizer(case.published["id"])
    examples = Encoder(lambda: tokenizer, case.config["vocab_size"], 2048).read(str(data))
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


@torch.no_grad()
def _skew_routers(model: Decoder, batch: list[Record]) -> float | None:
    """Spreads the norms of each router's rows until its load is as uneven as `SKEW`. Returns the mean that it got."""
    reached = []

    def calibrate(router: Router, inputs: tuple[Tensor]) -> None:
        x_TD, weight_ED = inputs[0].float(), router.weight.float()
        common_D = torch.nn.functional.normalize(x_TD.mean(dim=0), dim=0)
        weight_ED = weight_ED - torch.outer(weight_ED @ common_D, common_D)  # now the load starts even
        ranks_E1 = torch.randperm(len(weight_ED), generator=torch.Generator().manual_seed(0))[:, None].to(x_TD)

        def spread(power: float) -> Tensor:
            return weight_ED * (1 + ranks_E1) ** -power

        def skew(power: float) -> float:
            load_E = router.choose(x_TD @ spread(power).T).flatten().bincount(minlength=len(weight_ED)).float()
            return float(load_E.max() / load_E.mean())

        best = min((step / 50 for step in range(60)), key=lambda power: abs(skew(power) - SKEW))
        router.weight.copy_(spread(best))
        reached.append(skew(best))

    hooks = [router.register_forward_pre_hook(calibrate) for router in model.modules() if isinstance(router, Router)]
    if not hooks:
        return None
    ids = torch.tensor([[token for record in batch for token in record["input_ids"]]])
    documents = torch.tensor([[number for number, record in enumerate(batch) for _ in record["input_ids"]]])
    model(ids, labels=ids, document_ids=documents)
    return sum(reached) / len(reached)
