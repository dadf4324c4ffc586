"""The two trainers. Each gives a function that takes a whole step and returns its loss, and the model."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import moezoo
from benchmark.cases import Case
from benchmark.inputs import Record
from moezoo.data.batching import Step
from moezoo.data.examples import Example
from moezoo.parallel.devices import pick_device
from moezoo.parallel.world import World
from moezoo.training.loop import Trainer
from moezoo.training.run_folder import RunFolder
from moezoo.training.setup import prepare

TakeStep = Callable[[list[list[Record]]], float]

LR = 1e-6  # low enough that the routing stays as it was set up


def ours(case: Case, inputs: dict[str, Any], device: str, dtype: str) -> tuple[TakeStep, torch.nn.Module]:
    """`moezoo train` on its default settings, apart from the size of a batch."""
    overrides = {
        "model.name": inputs["model"],
        "model.device": device,
        "model.dtype": dtype,
        "data.train": f"{inputs['folder']}/data.json",
        "optimizer.lr": LR,
        "optimizer.schedule": "constant",
        "optimizer.precision": dtype if case.narrow_state else "float32",
        "train.micro_batch_tokens": case.tokens,
        "train.balance_weight": 0,  # the peer computes none
        "train.steps": 1000,
    }
    recipe = moezoo.Recipe.load("lora" if case.lora else "full", overrides=overrides)
    trainer = Trainer(prepare(recipe, World(pick_device(device)), RunFolder(recipe)))

    def step(batches: list[list[Record]]) -> float:
        examples = [Example(*(np.array(x[key], np.int32) for key in Example._fields)) for b in batches for x in b]
        return trainer.step(1000, Step(examples, ends_epoch=False))["loss"]

    return step, trainer.job.model


def peer(case: Case, inputs: dict[str, Any], device: str, dtype: str, variant: str) -> tuple[TakeStep, torch.nn.Module]:
    """`transformers` with PEFT, on packed rows. A variant is an experts implementation, then perhaps "+compile"."""
    import peft
    import transformers

    compute = getattr(torch, dtype)
    experts, _, compiled = variant.partition("+")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        inputs["model"],
        dtype=compute if case.lora or case.narrow_state else torch.float32,
        **({"experts_implementation": experts} if case.experts_key else {}),
    )
    for parameter in model.parameters():
        parameter.data = parameter.data.to(device, copy=True)  # lets go of the mapped file, which counts as memory
    model.to(device)
    layers = model.model.layers
    if case.lora:
        linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
        stacks = [name for name, parameter in model.named_parameters() if parameter.ndim == 3]
        targets = [name for name in linears if "_proj" in name]
        config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=targets, target_parameters=stacks)
        model = peft.get_peft_model(model, config)
    for layer in layers if compiled else ():
        layer.compile()
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LR, weight_decay=0, fused=True)

    def step(batches: list[list[Record]]) -> float:
        label_tokens = sum(label != -100 for batch in batches for record in batch for label in record["labels"][1:])
        total = torch.zeros((), device=device)
        for batch in batches:
            row = {
                "input_ids": [token for record in batch for token in record["input_ids"]],
                "labels": [label for record in batch for label in (-100, *record["labels"][1:])],
                "position_ids": [position for record in batch for position in range(len(record["labels"]))],
            }
            tensors = {key: torch.tensor([values], device=device) for key, values in row.items()}
            with torch.autocast(device, compute, enabled=compute != torch.float32):
                loss = model(**tensors, use_cache=False, num_items_in_batch=label_tokens).loss
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total.item()

    return step, model
