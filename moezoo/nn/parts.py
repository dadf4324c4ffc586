"""What trains in a frozen model apart from LoRA: some rows of a parameter (a patch), or a few whole parameters."""

from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter

import torch
from torch import nn

from moezoo.errors import UsageError, suggest
from moezoo.nn.decoder import Decoder
from moezoo.nn.moe import Moe
from moezoo.nn.patch import Patch, TunedExperts
from moezoo.nn.roles import Role, slots

WHOLE_PARTS = ("routers", "embeddings")


def embedding_names(model: Decoder) -> list[str]:
    """Names the parameters that have a row for each token: the embedding, and the head unless it is tied."""
    return ["embed_tokens.weight", *["lm_head.weight"] * (model.lm_head is not None)]


def patch_names(model: Decoder) -> dict[str, str]:
    """Maps the name of each patched parameter to the name of the values that train in place of its rows."""
    names = {f"{table}.weight": f"patches.{table}.values" for table in model.patches}
    for path, moe in model.sublayers.items():
        if isinstance(moe, Moe) and moe.tuned:
            names |= {f"{path}.experts.{stack}": f"{path}.tuned.{stack}.values" for stack in moe.experts.stacks}
    return names


def patches(model: Decoder) -> dict[str, Patch]:
    """Maps the name of each patched parameter to its patch."""
    return {name: attrgetter(values.removesuffix(".values"))(model) for name, values in patch_names(model).items()}


def add_patches(model: Decoder, rows: Mapping[str, Sequence[int]]) -> None:
    """Makes these rows of each named parameter train, in place of any that did."""
    named, layers = model.slots(), {id(moe.experts): layer for layer, moe in model.moes.items()}
    for name, ids in rows.items():
        if (slot := named[name]).role is Role.EXPERT:
            tune_experts(model, {layers[id(slot.module)]: ids})
        elif name not in model.trained_whole:
            model.patches[name.removesuffix(".weight")] = Patch(slot.tensor, ids)


def tune_experts(model: Decoder, chosen: Mapping[int, Sequence[int]]) -> None:
    """Makes these experts of each layer train, in place of any that did."""
    for layer, ids in chosen.items():
        moe = model.moes[layer]
        moe.tuned = TunedExperts(moe.experts.stacks, ids)


def tuned_experts(model: Decoder) -> dict[int, list[int]]:
    return {layer: moe.tuned.down.ids for layer, moe in model.moes.items() if moe.tuned}


def whole_parts(model: Decoder, parts: Iterable[str]) -> list[str]:
    """Names the parameters that the values of `also_train` stand for."""
    names = []
    modules = [moe.router for moe in model.moes.values()]
    routers = [slot.name for slot in slots(model) if slot.module in modules and slot.role in (Role.ROUTER, Role.BIAS)]
    for part in [parts] if isinstance(parts, str) else parts:
        if part not in WHOLE_PARTS:
            raise UsageError(f"also_train cannot have {part!r}. {suggest(str(part), WHOLE_PARTS)}")
        if part == "routers" and not routers:
            raise UsageError("also_train has routers, but this model is dense. Leave them out.")
        names += embedding_names(model) if part == "embeddings" else routers
    if any(type(weight := model.get_parameter(n)) is not nn.Parameter and weight.itemsize < 4 for n in names):
        raise UsageError('A sharded weight cannot be widened for also_train. Load the model with dtype="float32".')
    return names


def train_whole(model: Decoder, names: Iterable[str]) -> None:
    """Makes these parameters of the base part of the adapter, and trainable in float32."""
    whole = dict.fromkeys([*model.trained_whole, *names])
    for name in list(whole):
        if isinstance(weight := attrgetter(name)(model), nn.Parameter):
            if weight.requires_grad_().dtype != torch.float32:
                weight.data = weight.data.float()
            # PEFT stores a module whole, and so a router's buffer with its weight.
            path = name.rpartition(".")[0]
            whole |= {slot.name: None for slot in slots(model.get_submodule(path), path) if slot.role is Role.STATE}
            if path in model.patches:
                del model.patches[path]
    model.trained_whole = list(whole)
