"""The yardstick for `moezoo train`: a plain AdamW loop over `transformers`, one unpacked example at a time."""

import json
import math
from functools import cache

import torch
import torch.nn.functional as F

from tests import tiny

STEPS, LR, DECAY, EPS, CLIP, BALANCE = 4, 3e-3, 0.1, 1e-4, 1.0, 0.05
# All the data fits one step, so the order of the examples does not matter. It takes several micro-batches.
SETTINGS = {
    "model.dtype": "float32",
    "optimizer.lr": LR,
    "optimizer.eps": EPS,
    "optimizer.weight_decay": DECAY,
    "optimizer.warmup": 0.3,
    "train.steps": STEPS,
    "train.batch_examples": 100,
    "train.micro_batch_tokens": 70,
    "train.balance_weight": BALANCE,
}
RATES = [LR / 2, LR, LR, LR * (1 + math.cos(math.pi / 2)) / 2]


def flags(**more):
    settings = SETTINGS | {f"train.{key}": value for key, value in more.items()}
    return [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]


def train(model, records):
    """Trains in place, and returns each step's metrics."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    decayed = {p for name, p in model.named_parameters() if p.ndim > 1 and not name.endswith("bias")}
    groups = [
        {"params": [p for p in trained if p in decayed], "weight_decay": DECAY},
        {"params": [p for p in trained if p not in decayed], "weight_decay": 0},
    ]
    optimizer, load, metrics = torch.optim.AdamW(groups, eps=EPS), None, []
    for lr in RATES:
        summed, labels, scores = 0, 0, []
        for record in records:
            routed = {"output_router_logits": True} if model.config.model_type in tiny.MOE_FAMILIES else {}
            out = model(torch.tensor([record["input_ids"]]), **routed)
            targets = torch.tensor(record["labels"][1:])
            summed += F.cross_entropy(out.logits[0, :-1], targets, reduction="sum")
            labels += int((targets != -100).sum())
            scores += [torch.stack(tiny.router_logits(model.config.model_type, out))] if routed else []
        aux_loss, load = _balance(model, scores, load) if scores else (torch.zeros(()), None)
        (summed / labels + BALANCE * aux_loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, CLIP)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
        row = {"loss": summed.item() / labels, "aux_loss": aux_loss.item(), "grad_norm": norm.item(), "lr": lr}
        metrics.append(row | {"label_tokens": labels, "tokens": sum(len(record["input_ids"]) for record in records)})
    return metrics


def _balance(model, logits, previous_load):
    """`logits` has a [layers, tokens, experts] for each document."""
    top_k, experts = 2, logits[0].shape[-1]  # as in every tiny model
    scores = [each.softmax(dim=-1) for each in logits]
    biases = [buffer for name, buffer in model.named_buffers() if name.endswith("bias")]

    def load(rows):
        return F.one_hot(rows.topk(top_k).indices, experts).sum(dim=1).float().mean(dim=0)

    def per_document(pairs):
        return sum((load(ranked) * experts / top_k * rows.mean(dim=0)).sum() for ranked, rows in pairs) / len(logits)

    if model.config.model_type == "deepseek_v2":
        return per_document((rows, rows) for layers in scores for rows in layers), None
    if model.config.model_type == "deepseek_v3":  # the tiny one closes the worst of three groups of two
        pairs = []
        for rows, bias in (pair for layers in logits for pair in zip(layers.sigmoid(), biases, strict=True)):
            groups = (rows + bias).view(-1, 3, 2)
            ranked = groups - 9 * F.one_hot(groups.sum(dim=-1).argmin(dim=-1), 3)[..., None]
            pairs.append((ranked.flatten(1), rows / rows.sum(dim=-1, keepdim=True)))
        return per_document(pairs), None
    ranked = rows = torch.cat([layers.flatten(0, 1) for layers in scores])
    if biases:  # the router takes sigmoids
        rows = torch.cat([layers.sigmoid().flatten(0, 1) for layers in logits])
        ranked = torch.cat([(layers.sigmoid() + torch.stack(biases)[:, None]).flatten(0, 1) for layers in logits])
        rows = rows / rows.sum(dim=-1, keepdim=True)
    before = top_k / experts if previous_load is None else previous_load
    return experts * (before * rows.mean(dim=0)).sum(), load(ranked)


def assert_same_metrics(run, expected):
    lines = [line for line in tiny.read_lines(run / "metrics.jsonl") if "loss" in line]
    assert [line["step"] for line in lines] == list(range(1, STEPS + 1))
    tiny.assert_close([{key: line[key] for key in expected[0]} for line in lines], expected)


def assert_run_matches(run, base, data):
    """For a full fine-tune of the checkpoint in `base`, which is one that never changes."""
    metrics, weights = _fine_tuned(base, data.read_text())
    assert_same_metrics(run, metrics)
    tiny.assert_close(tiny.peer(run / "final").state_dict(), weights)


@cache
def _fine_tuned(base, lines):
    model = tiny.peer(base)
    return train(model, list(map(json.loads, lines.splitlines()))), model.state_dict()
