"""A run, with everything checked and chosen."""

import hashlib
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from moezoo.checkpoints.checkpoint import Base, Manifest
from moezoo.data.batching import Step
from moezoo.data.cache import Data
from moezoo.data.encoder import Encoder
from moezoo.data.examples import Examples
from moezoo.loading.blueprint import Blueprint
from moezoo.nn.decoder import Decoder
from moezoo.nn.parts import patches
from moezoo.parallel.sharding import Sharding
from moezoo.parallel.world import World
from moezoo.planning.memory import result_bytes
from moezoo.planning.search import Plan
from moezoo.recipe import Recipe
from moezoo.weights.dtypes import DTYPES


def split_digest(examples: Examples) -> str:
    """Identifies which of the data's examples these are."""
    return hashlib.sha256(examples.starts_N.astype("<i8").tobytes()).hexdigest()


@dataclass(frozen=True)
class Job:
    recipe: Recipe  # with the compute dtype and the balance weight resolved
    world: World
    plan: Plan
    blueprint: Blueprint
    added_tokens: dict[str, int]
    encoder: Encoder
    data: Data
    started: datetime
    examples: Examples  # to train on
    steps: list[Step]
    held_out: Examples
    eval_digest: str | None  # if they have files of their own
    base: Base | None = None  # this and the next are known once the weights are loaded
    attention: str | None = None  # the kernel

    @property
    def model(self) -> Decoder:
        return self.blueprint.model

    @property
    def sharding(self) -> Sharding:
        return self.plan.settings.sharding

    @property
    def micro_batch_tokens(self) -> int:
        return self.plan.settings.micro_batch_tokens

    @property
    def balance_weight(self) -> float:
        return float(self.recipe.train.balance_weight)

    @property
    def chosen(self) -> dict[str, Any]:
        """What each `auto` came to, by recipe key, and the choices that have no key."""
        return {
            "model.device": self.world.device.type,
            "model.dtype": self.recipe.model.dtype,
            "train.balance_weight": self.balance_weight,
            "train.compile": self.model.may_compile,
            **self.plan.settings.by_key(),
            "ranks": self.world.size,
            "reduce_once": self.plan.settings.reduce_once,
            "experts": self.model.strategy,
        }

    @property
    def paths(self) -> list[str]:
        """The kernels that the device takes."""
        return [
            *filter(None, [self.attention]),
            *[f"{self.model.strategy} experts"] * bool(self.model.strategy),
        ]

    @property
    def result_bytes(self) -> int:
        return result_bytes(self.plan.problem.work)

    @property
    def checkpoint_bytes(self) -> int:
        return self.trained * 3 * DTYPES[self.recipe.optimizer.precision].itemsize

    @property
    def trained(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)

    def is_due(self, every: int | str, number: int) -> bool:
        return number % every == 0 if isinstance(every, int) else self.steps[number - 1].ends_epoch

    def evaluates(self, number: int) -> bool:
        is_last = number == len(self.steps)
        return bool(self.held_out and number) and (is_last or self.is_due(self.recipe.train.eval_every, number))

    def manifest(self, step: int) -> Manifest:
        assert self.base is not None
        return Manifest(
            step=step,
            steps=len(self.steps),
            recipe=self.recipe,
            chosen=self.chosen,
            started=self.started,
            data_digest=self.data.digest,
            eval_digest=self.eval_digest,
            split_digest=split_digest(self.examples),
            base=self.base,
            patches={name: patch.ids for name, patch in patches(self.model).items()},
        )
