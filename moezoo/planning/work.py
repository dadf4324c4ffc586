"""A model as the planner sees it: how large its parameters are, and how a setting stores them."""

import math
from collections import Counter, defaultdict
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from moezoo.blueprint import Blueprint
from moezoo.nn.lora import adapted, quantizable
from moezoo.ops import nf4
from moezoo.parallel.sharding import Sharding
from moezoo.recipe import Recipe


@dataclass(frozen=True)
class Settings:
    """All that the planner can choose."""

    micro_batch_tokens: int
    recompute: str
    sharding: Sharding
    reduce_once: bool  # gradients stay whole on each rank until a step's last micro-batch
    precision: str
    quantize: str

    def by_key(self) -> dict[str, int | str | bool]:
        return {
            "train.micro_batch_tokens": self.micro_batch_tokens,
            "train.recompute": self.recompute,
            **{f"parallel.{key}": getattr(self.sharding, key) for key in ("replicas", "expert_degree", "reshard")},
            "parallel.offload": self.sharding.offload,
            "optimizer.precision": self.precision,
            "model.quantize": self.quantize,
        }


class Weight(NamedTuple):
    shape: tuple[int, ...]
    trained: bool
    routed: bool  # so that expert parallelism divides it
    packable: bool

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    def share(self, shards: int) -> float:
        """What one rank holds of it: it is cut along its first dimension alone, and padded."""
        return -(-self.shape[0] // shards) / self.shape[0]

    def in_group(self, sharding: Sharding) -> float:
        """What the ranks that gather it together hold of it, padding included."""
        return self.share(sharding.shards) * sharding.shards / (sharding.expert_degree if self.routed else 1)


Unit = tuple[Weight, ...]  # what FSDP gathers at once


class Work:
    def __init__(
        self, blueprint: Blueprint, recipe: Recipe, dtype: torch.dtype, frozen: torch.dtype | None, compiled: bool
    ) -> None:
        """`dtype` is the compute dtype, and `frozen` that of frozen weights, if not the stored one."""
        model = blueprint.model
        self.recipe, self.spec, self.compiled = recipe, model.spec, compiled
        self.compute_bytes, self.stored_bytes = dtype.itemsize, blueprint.stored_dtype.itemsize
        self.frozen_bytes, self.base_values = (frozen or blueprint.stored_dtype).itemsize, blueprint.parameter_count
        self.trains_head = model.head_VD.requires_grad or bool(model.patches)
        self.expert_rank = max(
            (s.lora.b.shape[-1] for s in adapted(model) if s.lora and s.group == "experts"), default=0
        )
        packable, units = {site.parameter for site in quantizable(model)}, defaultdict(list)
        for name, parameter in model.named_parameters():
            weight = Weight(tuple(parameter.shape), parameter.requires_grad, ".experts." in name, name in packable)
            units[name.split(".")[1] if name.startswith("layers.") else ""].append(weight)
        self.root: Unit = tuple(units.pop(""))
        self.blocks: Counter[Unit] = Counter(map(tuple, units.values()))  # most are alike
        self.weights: Counter[Weight] = Counter(weight for unit in (self.root, *units.values()) for weight in unit)
        self.trained_values = sum(weight.values * count for weight, count in self.weights.items() if weight.trained)
        self.is_full = all(weight.trained for weight in self.weights)

    def uncompiled(self) -> Self:
        eager = copy(self)
        eager.compiled = False
        return eager

    def held(self, weight: Weight, settings: Settings) -> int:
        """Its bytes, whole."""
        if weight.trained:
            return weight.values * state_bytes(settings)
        if weight.packable and settings.quantize == "nf4":
            return math.prod(nf4.packed_shape(weight.shape))
        return weight.values * self.frozen_bytes

    def gathered(self, weight: Weight, settings: Settings) -> float:
        """The bytes of it that a rank computes with."""
        whole = weight.values * self.compute_bytes if self.is_full else self.held(weight, settings)
        return whole * weight.in_group(settings.sharding)


def state_bytes(settings: Settings) -> int:
    """Of a trained value, and of each of its gradient and its two moments."""
    return 2 if settings.precision == "bfloat16" else 4


def computed_values(weight: Weight, settings: Settings) -> float:
    """How many values of its gradient a rank sends to be reduced."""
    return weight.values * weight.in_group(settings.sharding) if weight.trained else 0
