"""One update: forward, backward and the optimizer, on this rank's share of a step.  L MoE layers, E experts."""

import math
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from moezoo.checkpoint import weight_key
from moezoo.data.batching import Step
from moezoo.distributed.fsdp import before_pass
from moezoo.errors import DivergenceError
from moezoo.inference.evaluate import StoppedError
from moezoo.nn.batch import Batch
from moezoo.run.job import Job, learning_rate
from moezoo.run.metrics import Utilization, balance
from moezoo.train.datasets import by_name
from moezoo.train.objectives import objective_for
from moezoo.train.optimizer import Optimizer
from moezoo.train.setup import compile_model, stop_compiling
from moezoo.train.trunks import Group, Trunk, by_trunk


class Trainer:
    def __init__(self, job: Job) -> None:
        self.job, self.objective, self._compiler = job, objective_for(job.recipe)(job), compile_model(job)
        self.must_stop = self.must_save = False  # whether any rank wanted to, by the end of the last step
        is_cut = job.plan.settings.streaming or job.sharding.context_degree > 1
        reads_all = self.objective.needs(job.recipe).all_states
        self._skips_rows = job.model.blocks[-1].ends_token_wise and not (is_cut or reads_all)
        self.updated = 0  # the last step whose update has begun
        self.optimizer = Optimizer(job.model, job.recipe.optimizer, self._compiler)
        self.utilization = Utilization(job.model, job.world.device, job.recipe.model.dtype, job.world.size)
        # The balance loss multiplies two means over the batch, so it would depend on how a step is split. With the
        # load taken from the step before, it is a sum over tokens and does not.
        uniform = [[moe.router.top_k / moe.router.experts] * moe.router.experts for moe in job.model.spec.moes]
        self.load_LE = torch.tensor(uniform, device=job.world.device)

    def state(self) -> dict[str, Tensor]:
        """Returns the tensors of a checkpoint, by their keys. All other state follows from the step's number."""
        state = {"expert_load": self.load_LE} if len(self.load_LE) else {}
        for name, buffer in (model := self.job.model).named_buffers():
            if name in model.trained_whole or model.trains_all:  # so that an export needs no base
                state[weight_key(name)] = buffer
        for name, weight in self.optimizer.weights.items():
            state[weight_key(name)] = weight.detach()
            state[f"means/{name}"] = self.optimizer.exp_avgs[name]
            state[f"squares/{name}"] = self.optimizer.exp_avg_sqs[name]
        return state

    def step(
        self,
        number: int,
        step: Step,
        batches: Sequence[Batch],
        wants_to_stop: Callable[[], bool] = lambda: False,
        wants_to_save: Callable[[], bool] = lambda: False,
    ) -> dict[str, Any]:
        """Takes one step on this rank's micro-batches of it, and returns its line for metrics.jsonl.

        A step that fails before its update leaves the state of the step before.
        """
        started, job = time.perf_counter() - step.seconds, self.job
        self._seed("dropout", number, job.world.rank)
        batches = [batch.for_labels() for batch in batches] if self._skips_rows else batches
        groups = by_trunk(batches) if self._keeps_trunks else [Group(list(batches))]
        losses, load_LE = self._accumulate(step, groups)
        totals, balances = self._read(losses, load_LE, batches, stops=wants_to_stop(), saves=wants_to_save())
        if totals.pop("callers_failures") >= 1:
            raise StoppedError
        saved_tokens, saved_flops = round(totals.pop("saved_tokens")), totals.pop("saved_flops")
        self.must_stop, self.must_save = totals.pop("stops") > 0, totals.pop("saves") > 0
        grad_norm = math.sqrt(totals.pop("squared_norm"))
        if totals.pop("compiler_failures") >= 1 and self._compiler and not self._compiler.is_off:
            stop_compiling(job, self._compiler)
        check_finite(number, "loss", totals["loss"])
        check_finite(number, "gradient", grad_norm)
        lr = learning_rate(job.recipe.optimizer, number, len(job.steps))
        self._seed("rounding", number, job.world.rank % job.sharding.shards)  # replicas must round alike
        self.updated, self.load_LE = number, load_LE
        self.optimizer.step(number, lr, grad_norm)
        return {
            "step": number,
            **totals,
            **step.metrics,
            "lr": lr,
            "grad_norm": grad_norm,
            "seconds": (seconds := time.perf_counter() - started),
            "tokens": step.tokens,
            "label_tokens": step.label_tokens,
            "computed_tokens": step.examples.tokens - saved_tokens - sum(each.saved_tokens for each in groups),
            **self.utilization.read(step, seconds, saved_flops),
            **({"balance": [round(each, 4) for each in balances]} if balances and batches else {}),
        }

    def evaluate(self, wants_to_stop: Callable[[], bool]) -> dict[str, Any]:
        """Returns the objective's metrics on the held-out examples, with the loss of each file if there are several."""
        data, evaluate = self.job.eval_data, self.objective.evaluate
        if data is None or len(data.sources) == 1:
            return {f"eval_{key}": value for key, value in evaluate(self.job.held_out, wants_to_stop).by_name.items()}
        results = {name: evaluate(examples, wants_to_stop) for name, examples in by_name(data).items()}
        found = defaultdict(list)  # a reward may apply to some of the files alone
        for means, weight in results.values():
            for key, mean in means.items():
                found[key].append((mean, weight))
        return {
            **{f"eval_{key}": fmean(*zip(*pairs, strict=True)) for key, pairs in found.items()},
            "eval_losses": {name: result.by_name["loss"] for name, result in results.items()},
        }

    @property
    def _keeps_trunks(self) -> bool:
        """Whether micro-batches may share a start. A GPU's blocks compile whole, and take no keys from another pass."""
        job, settings = self.job, self.job.plan.settings
        has_room = settings.recompute == "none" and not settings.streaming
        is_plain = job.world.device.type == "cpu" and job.world.size == 1 and not job.sharding.uses_fsdp
        return bool(job.recipe.train.share_prefixes) and has_room and is_plain

    def _accumulate(self, step: Step, groups: Sequence[Group]) -> tuple[dict[str, Tensor], Tensor]:
        """Leaves the step's gradients on the model. Returns this rank's share of its losses, and the experts' load."""
        job, model, names = self.job, self.job.model, (*self.objective.METRICS, "aux_loss")
        totals, counts_LE = torch.zeros(len(names), device=job.world.device), torch.zeros_like(self.load_LE)
        tokens, documents = step.examples.tokens, len(step.examples.documents)
        batches = [batch for group in groups for batch in group.batches]
        for group in groups:
            trunk = Trunk(model, group) if group.trunk_tokens else None
            for index, batch in enumerate(group.batches, 1):
                before_pass(model, job.sharding, last=index == len(batches), reduce_once=job.plan.settings.reduce_once)
                on_device = batch.to(job.world.device)
                loss_of = partial(self.objective.loss, step, on_device)
                (loss, *others), routed = (trunk or model).apply_loss(on_device, loss_of)
                aux_loss = torch.zeros_like(loss)
                if routed is not None:
                    aux_loss = routed.loss(model.spec.balance, self.load_LE, tokens, documents)
                    counts_LE += routed.counts_LE
                backward = trunk.backward if trunk else Tensor.backward
                backward(loss + job.balance_weight * aux_loss if job.balance_weight else loss)
                totals += torch.stack([loss, *others, aux_loss]).detach()
            if trunk:
                trunk.finish()
        if not batches:  # the gradient is zero, and the moments still take their step
            for weight in self.optimizer.weights.values():
                weight.grad = torch.zeros_like(weight)
        elif job.sharding.is_whole and job.world.size > 1:
            for weight in self.optimizer.weights.values():
                assert weight.grad is not None
                weight.grad.copy_(job.world.sum(weight.grad.to(job.world.device, torch.float32)))
        load_LE = job.teams.sum(counts_LE) / tokens if batches and model.spec.moes else self.load_LE
        return dict(zip(names, totals / job.sharding.context_degree, strict=True)), load_LE

    def _read(
        self, losses: dict[str, Tensor], load_LE: Tensor, batches: Sequence[Batch], **flags: bool
    ) -> tuple[dict[str, float], list[float]]:
        """Sums all that the host needs over the ranks, and reads it in the step's one wait for the device."""
        squared_norm = self.optimizer.squared_norm(self.job.world.device) / self.job.sharding.replicas
        degree = self.job.sharding.context_degree  # so many ranks have these batches
        on_host = {
            **flags,
            "callers_failures": self.job.caller.error is not None,
            "compiler_failures": bool(self._compiler and self._compiler.has_failed),
            "saved_tokens": sum(batch.tokens - batch.computed_tokens for batch in batches) / degree,
            "saved_flops": self.utilization.saved_flops(batches) / degree,
        }
        mine = {**losses, "squared_norm": squared_norm}
        mine |= {name: torch.full_like(squared_norm, value) for name, value in on_host.items()}
        sums = self.job.world.sum(torch.stack(list(mine.values())))
        values = (torch.cat([sums, balance(load_LE)]) if len(load_LE) else sums).tolist()
        return dict(zip(mine, values, strict=False)), values[len(mine) :]

    def _seed(self, *purpose: str | int) -> None:
        torch.manual_seed(zlib.crc32(repr((self.job.recipe.train.seed, *purpose)).encode()))


def check_finite(number: int, what: str, value: float) -> None:
    if not math.isfinite(value):
        raise DivergenceError(
            f"At step {number} the {what} is not finite ({value}), so the run stopped with no further update. "
            "Lower optimizer.lr, or try --set model.dtype=float32. At step 1, suspect the model's own weights."
        )
