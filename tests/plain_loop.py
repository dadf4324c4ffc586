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
_SCORES = dict.fromkeys(
    ("deepseek_v3", "glm4_moe", "glm_moe_dsa", "glm5_next", "minimax_m2", "nemotron_h"), torch.sigmoid
)
_SCORES["deepseek_v4"] = lambda logits: F.softplus(logits).sqrt()
RATES = [LR / 2, LR, LR, LR * (1 + math.cos(math.pi / 2)) / 2]


def flags(**more):
    settings = SETTINGS | {f"train.{key}": value for key, value in more.items()}
    return [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]


def train(model, records):
    """Trains in place, and returns each step's metrics."""
    for table in (module for name, module in model.named_modules() if name.endswith("ngram_embedding")):
        table.requires_grad_(False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    decayed = {p for name, p in model.named_parameters() if p.ndim > 1 and not name.endswith("bias")}
    groups = [
        {"params": [p for p in trained if p in decayed], "weight_decay": DECAY},
        {"params": [p for p in trained if p not in decayed], "weight_decay": 0},
    ]
    optimizer, load, metrics = torch.optim.AdamW(groups, eps=EPS), None, []
    chosen, hashed = [], []
    for module in (module for module in model.modules() if hasattr(module, "tid2eid")):  # whose logits are not returned
        module.register_forward_hook(lambda _, inputs, output: hashed.append(output[0]))
    for module in (module for name, module in model.named_modules() if name.endswith(".experts")):
        module.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1]))
    for lr in RATES:
        summed, labels, scores = 0, 0, []
        chosen.clear()
        for record in records:
            routed = {"output_router_logits": True} if model.config.model_type in tiny.MOE_FAMILIES else {}
            hashed.clear()
            out = model(torch.tensor([record["input_ids"]]), **routed)
            targets = torch.tensor(record["labels"][1:])
            summed += F.cross_entropy(out.logits[0, :-1], targets, reduction="sum")
            labels += int((targets != -100).sum())
            scores += [[*hashed, *tiny.router_logits(model.config.model_type, out)]] if routed else []
        aux_loss, load = _balance(model.config.model_type, scores, chosen, load) if scores else (torch.zeros(()), None)
        (summed / labels + BALANCE * aux_loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, CLIP)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
        row = {"loss": summed.item() / labels, "aux_loss": aux_loss.item(), "grad_norm": norm.item(), "lr": lr}
        metrics.append(row | {"label_tokens": labels, "tokens": sum(len(record["input_ids"]) for record in records)})
    return metrics


def _balance(family, logits, chosen, previous_load):
    """`logits` has a [tokens, experts] for each document and MoE layer, and `chosen` the experts of those tokens."""
    top_k, experts = 2, logits[0][0].shape[-1]  # as in every tiny model
    score = _SCORES.get(family, torch.exp)
    scores = [F.normalize(score(rows), p=1, dim=-1) for layers in logits for rows in layers]
    loads = [F.one_hot(rows.flatten(0, -2), experts).sum(dim=1).float() for rows in chosen]
    if family in ("deepseek_v2", "deepseek_v3"):
        pairs = zip(loads, scores, strict=True)
        return sum(load.mean(dim=0) @ rows.mean(dim=0) for load, rows in pairs) * experts / top_k / len(logits), None
    before = top_k / experts if previous_load is None else previous_load
    return experts * (before * torch.cat(scores).mean(dim=0)).sum(), torch.cat(loads).mean(dim=0)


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
