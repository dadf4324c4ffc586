"""What trains in a frozen model apart from LoRA: some rows of a parameter, or a few whole ones."""

from collections.abc import Iterable, Sequence

import torch
from torch import nn

from moezoo.errors import UsageError, suggest
from moezoo.nn.decoder import Decoder
from moezoo.nn.moe import Moe
from moezoo.nn.patch import Patch, TunedExperts

WHOLE_PARTS = ("routers", "embeddings")


def tables(model: Decoder) -> list[str]:
    """The parameters that have a row for each token."""
    return ["embed_tokens.weight", *["lm_head.weight"] * (model.lm_head is not None)]


def patches(model: Decoder) -> dict[str, Patch]:
    """By the parameter that each lies over."""
    found: dict[str, nn.Module] = {f"{table}.weight": patch for table, patch in model.patches.items()}
    for index, moe in model.moes.items():
        for stack, patch in moe.tuned.named_children() if moe.tuned else ():
            found[f"layers.{index}.mlp.experts.{stack}"] = patch
    return {name: patch for name, patch in found.items() if isinstance(patch, Patch)}


def values_name(parameter: str) -> str:
    """The name of the values of a parameter's patch."""
    if ".experts." in parameter:
        return f"{parameter.replace('.experts.', '.tuned.')}.values"
    return f"patches.{parameter.removesuffix('.weight')}.values"


def add_patch(model: Decoder, parameter: str, ids: Sequence[int]) -> None:
    """In place of any that is there. Either stack of a layer's experts stands for both."""
    if ".experts." in parameter:
        moe: Moe = model.moes[int(parameter.split(".")[1])]
        moe.tuned = TunedExperts(moe.experts.gate_up, moe.experts.down, ids)
    elif parameter not in model.replaced:
        model.patches[parameter.removesuffix(".weight")] = Patch(model.get_parameter(parameter), ids)


def whole_parts(model: Decoder, parts: Iterable[str]) -> list[str]:
    """The names of their parameters."""
    names = []
    for part in [parts] if isinstance(parts, str) else parts:
        if part not in WHOLE_PARTS:
            raise UsageError(f"also_train cannot have {part!r}. {suggest(str(part), WHOLE_PARTS)}")
        if part == "routers" and not model.moes:
            raise UsageError("also_train has routers, but this model is dense. Leave them out.")
        names += tables(model) if part == "embeddings" else [f"layers.{i}.mlp.router.weight" for i in model.moes]
    if any(type(weight := model.get_parameter(n)) is not nn.Parameter and weight.itemsize < 4 for n in names):
        raise UsageError('A sharded weight cannot be widened for also_train. Load the model with dtype="float32".')
    return names


def train_whole(model: Decoder, names: Iterable[str]) -> None:
    """Makes these parameters the adapter's, in float32."""
    buffers = dict(model.named_buffers())
    model.replaced = list(dict.fromkeys([*model.replaced, *names]))
    for name in (name for name in model.replaced if name not in buffers):
        if (weight := model.get_parameter(name).requires_grad_()).dtype != torch.float32:
            weight.data = weight.data.float()
        if (table := name.removesuffix(".weight")) in model.patches:
            del model.patches[table]
    # PEFT stores a module whole, and so a router's bias with its weight.
    model.replaced += [
        n for n in buffers if n.removesuffix("bias") + "weight" in model.replaced and n not in model.replaced
    ]
