"""The two trainers."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch

import moezoo
from benchmark.cases import Case
from benchmark.inputs import Record
from moezoo.data.batching import Step, micro_batches
from moezoo.data.examples import Examples
from moezoo.job.setup import load, prepare
from moezoo.parallel.devices import pick_device
from moezoo.parallel.world import World
from moezoo.training.step import Trainer


class Side(NamedTuple):
    step: Callable[[list[list[Record]]], float]  # takes a whole step on some micro-batches, and returns its loss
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
        "train.micro_batch_tokens": case.tokens,
        "train.balance_weight": 0,  # the peer computes none
        "train.steps": 1000,
    }
    recipe = moezoo.Recipe.load("lora" if case.lora else "full", overrides=overrides)
    trainer = Trainer(load(prepare(recipe, World(pick_device(device)))))
    numbers = count(1)

    def step(batches: list[list[Record]]) -> float:
        groups = [[(record["input_ids"], record["labels"]) for record in batch] for batch in batches]
        packed = [batch for group in groups for batch in micro_batches(Examples.of(group), case.tokens)]
        everything = Examples.of(pair for group in groups for pair in group)
        return trainer.step(next(numbers), Step(everything, ends_epoch=False), packed)["loss"]

    job = trainer.job
    settings = ["compiled" if job.model.may_compile else "eager", f"recompute {job.plan.settings.recompute}"]
    return Side(step, job.model, ", ".join(settings + job.paths))


def peer(case: Case, inputs: dict[str, Any], device: str, dtype: str, variant: str) -> Side:
    """`transformers` with PEFT, on packed rows. A variant is an experts implementation, plus "+flex" or "+compile"."""
    import peft.helpers
    import transformers

    compute = getattr(torch, dtype)
    experts, *extras = variant.split("+")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        inputs["model"],
        dtype=compute if case.lora or case.narrow_state else torch.float32,
        attn_implementation="flex_attention" if "flex" in extras else "sdpa",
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
    for layer in layers if "compile" in extras else ():
        layer.compile()
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LR, weight_decay=0, fused=True)

    # Under autocast, widening each input for LoRA's float32 weights would be wasted work.
    no_casts = partial(peft.helpers.disable_input_dtype_casting, model)

    def step(batches: list[list[Record]]) -> float:
        label_tokens = sum(label != -100 for batch in batches for record in batch for label in record["labels"][1:])
        total = torch.zeros((), device=device)
        for batch in batches:
            ids = [token for record in batch for token in record["input_ids"]]
            positions = [position for record in batch for position in range(len(record["labels"]))]
            targets = torch.tensor([label for record in batch for label in (*record["labels"][1:], -100)])
            kept = (targets != -100).nonzero().flatten()  # the peer, too, computes logits for its labels alone
            targets = targets[None, kept].to(device)
            with torch.autocast(device, compute, enabled=compute != torch.float32), no_casts():
                loss = model(
                    input_ids=torch.tensor([ids], device=device),
                    position_ids=torch.tensor([positions], device=device),
                    logits_to_keep=kept.to(device),
                    labels=targets,
                    shift_labels=targets,
                    num_items_in_batch=label_tokens,
                    use_cache=False,
                ).loss
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total.item()

    return Side(step, model, variant)
