"""The two trainers."""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import count
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import moezoo
from benchmark.cases import Case
from benchmark.inputs import Record
from moezoo.data.batching import Step, micro_batches
from moezoo.data.examples import Examples
from moezoo.distributed.world import World, pick_device
from moezoo.train.setup import load, prepare
from moezoo.train.step import Trainer


class Side(NamedTuple):
    # Takes a whole step on some micro-batches, and returns its loss and the tokens that it computed.
    step: Callable[[list[list[Record]]], tuple[float, int]]
    model: torch.nn.Module
    settings: str


LR = 1e-6  # low enough that the routing stays as it was set up


def ours(case: Case, inputs: dict[str, Any], device: str, dtype: str) -> Side:
    """`moezoo train` on its default settings, apart from the size of a batch."""
    overrides = {
        "model.name": inputs["model"],
        "model.device": device,
        "model.dtype": dtype,
        "model.quantize": case.quantize,
        "data.train": f"{inputs['folder']}/data.json",
        "optimizer.lr": LR,
        "optimizer.schedule": "constant",
        "optimizer.precision": dtype if case.narrow_state else "float32",
        "optimizer.warmup": 0,
        "train.batch_tokens": 16384,  # or the kernels would be chosen for the small steps of so little data
        "train.micro_batch_tokens": case.own_tokens or case.tokens,
        "train.share_prefixes": "auto" if case.shares else False,
        "train.balance_weight": 0,  # the peer computes none
        "train.steps": 1000,
    }
    recipe = moezoo.Recipe.load("lora" if case.lora else "full", overrides=overrides)
    trainer = Trainer(load(prepare(recipe, World(pick_device(device)))))
    numbers = count(1)

    def step(batches: list[list[Record]]) -> tuple[float, int]:
        groups = [[(record["input_ids"], record["labels"]) for record in batch] for batch in batches]
        whole = Step(Examples.of(pair for group in groups for pair in group), ends_epoch=False)
        if case.own_tokens or case.shares:
            packed = trainer.objective.micro_batches(whole)
        else:  # the peer's own micro-batches, which are exactly full
            packed = [batch for group in groups for batch in micro_batches(Examples.of(group), case.tokens)]
        line = trainer.step(next(numbers), whole, packed)
        return line["loss"], line["computed_tokens"]

    job = trainer.job
    settings = ["compiled" if job.model.may_compile else "eager", f"recompute {job.plan.settings.recompute}"]
    return Side(step, job.model, ", ".join(settings + job.paths))


def _with_peft(case: Case, inputs: dict[str, Any], device: str, dtype: torch.dtype, variant: str) -> tuple[Any, Any]:
    """Returns the base model, and the model that trains."""
    import peft
    import transformers

    experts, *extras = variant.split("+")
    base: Any = transformers.AutoModelForCausalLM.from_pretrained(
        inputs["model"],
        dtype=dtype,
        attn_implementation="flex_attention" if "flex" in extras else None,
        **({"experts_implementation": experts} if case.experts_key else {}),
    )
    _move(base, device)
    model = peft.get_peft_model(base, peft.LoraConfig(**_lora_of(base))) if case.lora else base
    for layer in base.model.layers if "compile" in extras else ():
        layer.compile()
    return base, model


def _with_unsloth(case: Case, inputs: dict[str, Any], device: str, dtype: torch.dtype, variant: str) -> tuple[Any, Any]:
    os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", UNSLOTH_CPU_COMPILE=str(int("+compile" in variant)))
    os.environ["UNSLOTH_COMPILE_LOCATION"] = f"{inputs['folder']}/unsloth"
    unsloth = import_module("unsloth").FastLanguageModel  # before the libraries that it patches
    base = unsloth.from_pretrained(inputs["model"], dtype=dtype, load_in_4bit=False)[0]
    _move(base, device)
    return base, unsloth.get_peft_model(base, **_lora_of(base), use_gradient_checkpointing=False)


def _move(model: torch.nn.Module, device: str) -> None:
    for parameter in model.parameters():
        parameter.data = parameter.data.to(device, copy=True)  # lets go of the mapped file, which counts as memory
    model.to(device)


def _lora_of(model: torch.nn.Module) -> dict[str, Any]:
    linears = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear) and "_proj" in name]
    stacks = [name for name, parameter in model.named_parameters() if parameter.ndim == 3 and "experts" in name]
    return {"r": 16, "lora_alpha": 32, "target_modules": linears, "target_parameters": stacks}


def peer(case: Case, inputs: dict[str, Any], device: str, dtype: str, variant: str) -> Side:
    """A variant is "unsloth" or the experts of `transformers`, plus one of `_ROWS`, "flex" or "compile"."""
    compute, (experts, *extras) = getattr(torch, dtype), variant.split("+")
    stored = compute if case.lora or case.narrow_state else torch.float32
    base, model = (_with_unsloth if experts == "unsloth" else _with_peft)(case, inputs, device, stored, variant)
    import peft.helpers

    logits_scaling = getattr(base.config, "logits_scaling", 1)
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LR, weight_decay=0, fused=True)

    # Under autocast, widening each input for LoRA's float32 weights would be wasted work.
    no_casts = partial(peft.helpers.disable_input_dtype_casting, model)

    arrange = next((_ROWS[extra] for extra in extras if extra in _ROWS), _packed)

    def step(batches: list[list[Record]]) -> tuple[float, int]:
        label_tokens = sum(label != -100 for batch in batches for record in batch for label in record["labels"][1:])
        total, tokens = torch.zeros((), device=device), 0
        for rows in (rows for batch in batches for rows in arrange(batch)):
            ids, positions, targets = (tensor.to(device) for tensor in rows)
            with torch.autocast(device, compute, enabled=compute != torch.float32), no_casts():
                hidden = base.model(input_ids=ids, position_ids=positions, use_cache=False).last_hidden_state
                logits = base.lm_head(hidden[targets != -100])  # the peer, too, computes logits for its labels alone
                logits = logits if logits_scaling == 1 else logits / logits_scaling
            loss = F.cross_entropy(logits.float(), targets[targets != -100], reduction="sum") / label_tokens
            del logits
            loss.backward()
            total, tokens = total + loss.detach(), tokens + ids.numel()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total.item(), tokens

    return Side(step, model, variant)


Rows = tuple[Tensor, Tensor, Tensor]  # tokens, positions and targets


def _tensors(record: Record) -> Rows:
    ids = torch.tensor(record["input_ids"])
    return ids, torch.arange(len(ids)), torch.tensor([*record["labels"][1:], -100])


def _packed(batch: list[Record]) -> list[Rows]:
    ids, positions, targets = (torch.cat(parts)[None] for parts in zip(*map(_tensors, batch), strict=True))
    return [(ids, positions, targets)]


def _padded(batch: list[Record], passes: int) -> list[Rows]:
    """Groups documents of like lengths. Padding on the right needs no mask, as no real token sees it."""
    ordered, size = sorted(map(_tensors, batch), key=lambda rows: len(rows[0])), -(-len(batch) // passes)
    groups = []
    for start in range(0, len(ordered), size):
        ids, positions, targets = map(list, zip(*ordered[start : start + size], strict=True))
        padded = pad_sequence(ids, batch_first=True), pad_sequence(targets, batch_first=True, padding_value=-100)
        groups.append((padded[0], positions[-1].expand_as(padded[0]), padded[1]))
    return groups


_ROWS: dict[str, Callable[[list[Record]], list[Rows]]] = {
    "packed": _packed,
    "padded": partial(_padded, passes=1),
    "halves": partial(_padded, passes=2),
    "alone": lambda batch: _padded(batch, len(batch)),
}
