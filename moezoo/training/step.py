"""One update: forward, backward and the optimizer, on this rank's share of a step.  L MoE layers, E experts."""

import math
import time
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moezoo.checkpoints.tensors import weight_key
from moezoo.data.batching import Step
from moezoo.errors import DivergenceError
from moezoo.job.job import Job
from moezoo.job.schedule import learning_rate
from moezoo.nn.batch import Batch
from moezoo.parallel.fsdp import before_pass
from moezoo.training.collapse import balance
from moezoo.training.compilation import compile_model, stop_compiling
from moezoo.training.optimizer import Optimizer
from moezoo.training.utilization import Utilization


class Trainer:
    def __init__(self, job: Job, wants_to_stop: Callable[[], bool] = lambda: False) -> None:
        self.job, self._wants_to_stop = job, wants_to_stop
        self.must_stop = False  # whether any rank wanted to, by the end of the last step
        self._compiler = compile_model(job)
        self.optimizer = Optimizer(job.model, job.recipe.optimizer, self._compiler)
        self.utilization = Utilization(job.model, job.world.device, job.recipe.model.dtype, job.world.size)
        # The balance loss multiplies two means over the batch, so it would depend on how a step is split. With the
        # load taken from the step before, it is a sum over tokens and does not.
        uniform = [[moe.router.top_k / moe.router.experts] * moe.router.experts for moe in job.model.spec.moes]
        self.load_LE = torch.tensor(uniform, device=job.world.device)

    def state(self) -> dict[str, Tensor]:
        """All that a step leaves for the next, under its keys in a checkpoint. The rest follows from its number."""
        state = {"expert_load": self.load_LE} if len(self.load_LE) else {}
        for name, buffer in (model := self.job.model).named_buffers():
            if name in model.replaced or model.trains_all:  # so that an export needs no base
                state[weight_key(name)] = buffer
        for name, weight in self.optimizer.weights.items():
            state[weight_key(name)] = weight.detach()
            state[f"means/{name}"], state[f"squares/{name}"] = (
                self.optimizer.exp_avgs[name],
                self.optimizer.exp_avg_sqs[name],
            )
        return state

    def step(self, number: int, step: Step, batches: list[Batch]) -> dict[str, Any]:
        """Returns the step's metrics. `batches` is this rank's share of its examples."""
        started, job, world = time.perf_counter(), self.job, self.job.world
        self._seed("dropout", number, world.rank)
        losses = self._accumulate(step, batches)
        squared_norm = self.optimizer.squared_norm().to(world.device) / job.sharding.replicas
        flags = self._wants_to_stop(), bool(self._compiler and self._compiler.has_failed)
        sums = world.sum(torch.stack([*losses, squared_norm, *(torch.full_like(squared_norm, flag) for flag in flags)]))
        readings = torch.cat([sums, balance(self.load_LE)]) if len(self.load_LE) else sums
        loss, aux_loss, grad_norm, stops, failures, *balances = readings.tolist()  # the step's one wait for the device
        grad_norm, self.must_stop = math.sqrt(grad_norm), stops > 0
        if failures >= 1 and self._compiler:
            stop_compiling(job, self._compiler)
            self._compiler = None
        check_finite(number, "loss", loss)
        check_finite(number, "gradient", grad_norm)
        lr = learning_rate(job.recipe.optimizer, number, len(job.steps))
        self._seed("rounding", number, world.rank % job.sharding.shards)  # replicas must round alike
        self.optimizer.step(number, lr, grad_norm)
        return {
            "step": number,
            "loss": loss,
            "aux_loss": aux_loss,
            "lr": lr,
            "grad_norm": grad_norm,
            "seconds": (seconds := time.perf_counter() - started),
            "tokens": step.tokens,
            "label_tokens": step.label_tokens,
            **self.utilization.read(step, seconds),
            **({"balance": [round(each, 4) for each in balances]} if balances else {}),
        }

    def _seed(self, *purpose: str | int) -> None:
        torch.manual_seed(zlib.crc32(repr((self.job.recipe.train.seed, *purpose)).encode()))

    def _accumulate(self, step: Step, batches: list[Batch]) -> Tensor:
        """Leaves the step's gradients on the model, and returns this rank's share of its loss and balance loss."""
        job, model, world = self.job, self.job.model, self.job.world
        tokens, label_tokens = step.tokens, step.label_tokens
        losses, counts_LE = torch.zeros(2, device=world.device), torch.zeros_like(self.load_LE)
        for index, batch in enumerate(batches, 1):
            before_pass(model, job.sharding, last=index == len(batches), reduce_once=job.plan.settings.reduce_once)
            summed, routed = model.loss_sums(batch.to(world.device))
            loss, aux_loss = summed / label_tokens, torch.zeros_like(summed)
            if routed is not None:
                aux_loss = routed.loss(model.spec.balance, self.load_LE, tokens, len(step.examples))
                counts_LE += routed.counts_LE
            (loss + job.balance_weight * aux_loss if job.balance_weight else loss).backward()
            losses += torch.stack([loss, aux_loss]).detach()
        if model.spec.moes:
            self.load_LE = world.sum(counts_LE) / tokens
        return losses


def check_finite(number: int, what: str, value: float) -> None:
    if not math.isfinite(value):
        raise DivergenceError(
            f"At step {number} the {what} is not finite ({value}), so the run stopped with no further update. "
            "Lower optimizer.lr, or try --set model.dtype=float32. At step 1, suspect the model's own weights."
        )
