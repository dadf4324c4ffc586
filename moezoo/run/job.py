"""A run's checked settings, data and plan, and its learning-rate schedule.

A run is a `PlannedJob` before its weights load, and a `Job` after.
"""

import hashlib
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor

from moezoo.checkpoint import Base, Manifest, RewardFile
from moezoo.data.batching import Step
from moezoo.data.cache import Data
from moezoo.data.encoder import Encoder
from moezoo.data.examples import Examples
from moezoo.distributed.context import teams
from moezoo.distributed.fsdp import Sharding, gathered_whole
from moezoo.distributed.sync import barrier, exchange, raising_together
from moezoo.distributed.world import World
from moezoo.errors import ChangedFileError, UsageError
from moezoo.hf.source import generation_config, stop_tokens
from moezoo.inference.evaluate import StoppedError, evaluating
from moezoo.inference.rewards import Rewards
from moezoo.inference.tools import Tools
from moezoo.load.meta_model import MetaModel
from moezoo.methods import method_for
from moezoo.methods.method import Method
from moezoo.nn.decoder import Decoder
from moezoo.nn.lora import patches
from moezoo.plan import memory
from moezoo.plan.costs import Needs
from moezoo.plan.search import Plan
from moezoo.recipe import OptimizerSettings, Recipe, value_of
from moezoo.signals import Signalled, interruptible

Loss = Callable[[Tensor], Tensor]  # from the cross-entropies of label tokens to a value for each
OnStep = Callable[[dict[str, Any]], object]


def split_digest(examples: Examples) -> str:
    """Returns a hash that says which of the data's examples these are."""
    return hashlib.sha256(examples.starts_N.astype("<i8").tobytes()).hexdigest()


class Caller:
    """Calls the functions that `finetune` was given. It keeps their first error, so that all ranks can save first."""

    def __init__(self, on_step: OnStep | None = None) -> None:
        self._on_step = on_step
        self.error: BaseException | None = None
        self.has_ended_run = False  # `on_step` has returned True, on any rank

    def call(self, function: Callable[[], Any]) -> Any:
        """Returns the function's result, or None once any has raised, exited or been ended by a signal."""
        try:
            return interruptible(function) if self.error is None else None
        except BaseException as error:
            self.error = error
            return None

    def on_step(self, line: dict[str, Any]) -> None:
        """Passes on a line of metrics. Every rank calls this, and all stop if the function raises on any."""
        if not self._is_watching:
            return
        answer = self.call(partial(self._on_step, deepcopy(line))) if self._on_step is not None else None
        # Only True counts, as a lambda may pass on whatever it called, such as the count of a `write`.
        ends, errors = zip(*exchange((answer is True or answer is np.True_, self.error is not None)), strict=True)
        if any(errors):
            raise StoppedError
        self.has_ended_run |= any(ends)

    def raise_error(self, step: int) -> None:
        """Raises what a function raised on this rank, and ends the other ranks too."""
        error = None if isinstance(self.error, Signalled) else self.error
        kinds = exchange(None if error is None else "error" if isinstance(error, Exception) else "exit")
        if error is not None:
            raise error
        if "error" in kinds:
            barrier()  # which raises it here, once its rank has told the others
        if "exit" in kinds:
            raise UsageError(f"On rank {kinds.index('exit')}, on_step or loss exited after step {step:,}.")

    @cached_property
    def _is_watching(self) -> bool:
        return any(exchange(self._on_step is not None))


@dataclass(frozen=True)
class PlannedJob:
    requested: Recipe  # with the rank and the scale of any adapter that the run continues
    recipe: Recipe  # the same, with the compute dtype, the balance weight, sharing and the batch resolved
    world: World
    meta_model: MetaModel
    teacher: MetaModel | None
    compiles: bool
    started: datetime
    encoder: Encoder
    data: Data
    examples: Examples  # to train on, as the first epoch holds them
    held_out: Examples
    eval_data: Data | None  # if the held-out examples have files of their own
    steps: list[Step]
    plan: Plan
    rewards: Rewards | None
    tools: Tools | None
    adapter_digest: str  # of the adapter that the run goes on from, if any
    reward_files: list[RewardFile | None]
    loss: Loss | None = field(default=None, kw_only=True)  # the caller's own
    caller: Caller = field(default_factory=Caller, kw_only=True)

    @property
    def eval_digest(self) -> str | None:
        return self.eval_data.digest if self.eval_data else None

    @property
    def method(self) -> Method:
        return method_for(self.recipe)

    @property
    def needs(self) -> Needs:
        return self.plan.problem.cost.objective

    @property
    def model(self) -> Decoder:
        return self.meta_model.model

    @property
    def sharding(self) -> Sharding:
        return self.plan.settings.sharding

    @property
    def micro_batch_tokens(self) -> int:
        return self.plan.settings.pass_limit

    @property
    def balance_weight(self) -> float:
        return float(self.recipe.train.balance_weight)

    @property
    def result_bytes(self) -> int:
        return self.plan.problem.cost.result_bytes

    @property
    def checkpoint_bytes(self) -> int:
        return memory.checkpoint_bytes(self.trained_values, self.plan.settings)

    @property
    def trained_values(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)

    def is_due(self, every: int | str, number: int) -> bool:
        if isinstance(every, int):
            return number % every == 0
        return every == "epoch" and self.steps[number - 1].ends_epoch

    def evaluates(self, number: int) -> bool:
        if not number:
            return self.recipe.train.eval_at_start
        is_last = number == len(self.steps)
        return bool(self.held_out) and (is_last or self.is_due(self.recipe.train.eval_every, number))


@dataclass(frozen=True)
class Job(PlannedJob):
    base: Base
    teacher_base: Base | None
    kernels: dict[str, str]  # for "attention", "experts" and "teacher_experts"

    @property
    def teams(self) -> World:
        """The ranks as they take micro-batches: those that divide one count as one."""
        return teams(self.model, self.world)

    @property
    def stops(self) -> list[int]:
        """Returns the tokens that end an answer."""
        return stop_tokens(generation_config(self.model.metadata.files, self.model.metadata.config))

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Readies the model to write answers, whole on each rank if the plan has room. Every rank enters this."""
        gathered = gathered_whole(self.model) if self.plan.gathers_once else nullcontext()
        with raising_together(ChangedFileError, Signalled), evaluating(self.model), gathered:
            yield

    @property
    def chosen(self) -> dict[str, Any]:
        """The value that each `auto` resolved to, by recipe key, and the choices that have no key."""
        batch = "train.batch_examples" if self.recipe.train.batch_examples else "train.batch_tokens"
        return {
            "model.device": self.world.device.type,
            "model.dtype": self.recipe.model.dtype,
            "train.balance_weight": self.balance_weight,
            "train.share_prefixes": self.recipe.train.share_prefixes is not False,
            "train.compile": self.model.may_compile,
            **({batch: value_of(self.recipe, batch)} if self.requested.train.has_default_batch else {}),
            **self.plan.settings.by_key(),
            "ranks": self.world.size,
            "reduce_once": self.plan.settings.reduce_once,
            **({"folded_moes": len(self.plan.room_for_lora)} if self.plan.problem.machine.is_gpu else {}),
            "experts": self.kernels.get("experts", ""),
            **({"teacher_experts": self.kernels["teacher_experts"]} if self.teacher else {}),
            **({} if self.loss is None else {"loss": getattr(self.loss, "__name__", type(self.loss).__name__)}),
        }

    @property
    def paths(self) -> list[str]:
        """The kernels in words, for the run's summary."""
        words = {"attention": "{}", "experts": "{} experts"}
        return [words[part].format(self.kernels[part]) for part in words if part in self.kernels]

    def manifest(self, step: int) -> Manifest:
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
            teacher=self.teacher_base,
            patches={name: patch.ids for name, patch in patches(self.model).items()},
            rewards=self.reward_files,
        )


def warmup_steps(settings: OptimizerSettings, steps: int) -> int:
    return _share_of(steps, settings.warmup)


def _share_of(steps: int, share: float) -> int:
    return math.ceil(round(share * steps, 9))  # 0.07 * 100 is just over 7


def learning_rate(settings: OptimizerSettings, step: int, steps: int) -> float:
    """Returns the learning rate of a step, counted from 1. It is above zero at the first step and at the last."""
    if step <= (warmup := warmup_steps(settings, steps)):
        return settings.lr * step / warmup
    done = (step - warmup - 1) / max(steps - warmup, 1)
    shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    decaying = min(_share_of(steps, settings.decay), steps - warmup)
    shares["wsd"] = min(1, (steps - step + 1) / max(decaying, 1))
    return settings.min_lr + (settings.lr - settings.min_lr) * shares[settings.schedule]
