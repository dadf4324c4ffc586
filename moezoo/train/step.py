"""One update: forward, backward and the optimizer, on this rank's share of a step.  L MoE layers, E experts."""

import math
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from moezoo.checkpoint import weight_key
from moezoo.console import warn
from moezoo.data.batching import Step
from moezoo.distributed.fsdp import before_pass
from moezoo.distributed.sync import local
from moezoo.errors import DivergenceError, ResourceError
from moezoo.experts import BACKENDS
from moezoo.inference.evaluate import StoppedError
from moezoo.kernels import loss
from moezoo.kernels.compile import Compiler, cause_of
from moezoo.nn import backends
from moezoo.nn.batch import Batch
from moezoo.nn.decoder import Decoder
from moezoo.nn.transforms import compile_blocks, set_recompute
from moezoo.run.job import Job, learning_rate
from moezoo.run.metrics import Utilization, balance
from moezoo.train.objectives import objective_of
from moezoo.train.optimizer import Optimizer


class Trainer:
    def __init__(
        self, job: Job, wants_to_stop: Callable[[], bool] = bool, wants_to_save: Callable[[], bool] = bool
    ) -> None:
        self.job, self._wants_to_stop, self._wants_to_save = job, wants_to_stop, wants_to_save
        self.must_stop = self.must_save = False  # whether any rank wanted to, by the end of the last step
        self.updated = 0  # the last step whose update has begun
        self.objective, self._compiler = objective_of(job), compile_model(job)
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

    def step(self, number: int, step: Step, batches: Sequence[Batch]) -> dict[str, Any]:
        """Takes one step on this rank's micro-batches of it, and returns its line for metrics.jsonl.

        A step that fails before its update leaves the state of the step before.
        """
        started, job = time.perf_counter() - step.seconds, self.job
        self._seed("dropout", number, job.world.rank)
        losses, load_LE = self._accumulate(step, batches)
        totals, balances = self._read(losses, load_LE, batches)
        if totals.pop("callers_failures"):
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
            "computed_tokens": step.examples.tokens - saved_tokens,
            **self.utilization.read(step, seconds, saved_flops),
            **({"balance": [round(each, 4) for each in balances]} if balances and batches else {}),
        }

    def _accumulate(self, step: Step, batches: Sequence[Batch]) -> tuple[dict[str, Tensor], Tensor]:
        """Leaves the step's gradients on the model. Returns this rank's share of its losses, and the experts' load."""
        job, model, names = self.job, self.job.model, (*self.objective.METRICS, "aux_loss")
        totals, counts_LE = torch.zeros(len(names), device=job.world.device), torch.zeros_like(self.load_LE)
        tokens, documents = step.examples.tokens, len(step.examples.documents)
        for index, batch in enumerate(batches, 1):
            before_pass(model, job.sharding, last=index == len(batches), reduce_once=job.plan.settings.reduce_once)
            (loss, *others), routed = self.objective.forward(step, batch)
            aux_loss = torch.zeros_like(loss)
            if routed is not None:
                aux_loss = routed.loss(model.spec.balance, self.load_LE, tokens, documents)
                counts_LE += routed.counts_LE
            (loss + job.balance_weight * aux_loss if job.balance_weight else loss).backward()
            totals += torch.stack([loss, *others, aux_loss]).detach()
        if not batches:  # the gradient is zero, and the moments still take their step
            for weight in self.optimizer.weights.values():
                weight.grad = torch.zeros_like(weight)
        load_LE = job.world.sum(counts_LE) / tokens if batches and model.spec.moes else self.load_LE
        return dict(zip(names, totals, strict=True)), load_LE

    def _read(
        self, losses: dict[str, Tensor], load_LE: Tensor, batches: Sequence[Batch]
    ) -> tuple[dict[str, float], list[float]]:
        """Sums all that the host needs over the ranks, and reads it in the step's one wait for the device."""
        squared_norm = self.optimizer.squared_norm().to(self.job.world.device) / self.job.sharding.replicas
        on_host = {
            "stops": self._wants_to_stop(),
            "saves": self._wants_to_save(),
            "callers_failures": self.job.caller.error is not None,
            "compiler_failures": bool(self._compiler and self._compiler.has_failed),
            "saved_tokens": sum(batch.tokens - batch.computed_tokens for batch in batches),
            "saved_flops": self.utilization.saved_flops(batches),
        }
        mine = {**losses, "squared_norm": squared_norm}
        mine |= {name: torch.full_like(squared_norm, value) for name, value in on_host.items()}
        sums = self.job.world.sum(torch.stack(list(mine.values())))
        values = (torch.cat([sums, balance(load_LE)]) if len(load_LE) else sums).tolist()
        return dict(zip(mine, values, strict=False)), values[len(mine) :]

    def _seed(self, *purpose: str | int) -> None:
        torch.manual_seed(zlib.crc32(repr((self.job.recipe.train.seed, *purpose)).encode()))


def are_finite(tensors: Iterable[Tensor]) -> bool:
    """Checks this rank's part of each tensor by its extremes, which needs no copy of it."""
    return all(bool(torch.stack(part.aminmax()).isfinite().all()) for part in map(local, tensors) if part.numel())


def check_finite(number: int, what: str, value: float) -> None:
    if not math.isfinite(value):
        raise DivergenceError(
            f"At step {number} the {what} is not finite ({value}), so the run stopped with no further update. "
            "Lower optimizer.lr, or try --set model.dtype=float32. At step 1, suspect the model's own weights."
        )


# Compiles a run's model, and goes on eagerly if the compiler fails under `train.compile = "auto"`.


def compile_model(job: Job) -> Compiler | None:
    """Has the model's regions compile on their first use.

    A rank whose compiler fails finishes that step eagerly, with the same collectives as the others. They all hear of it
    at the end of the step, and call `stop_compiling`.
    """

    def on_failure(error: Exception) -> None:
        failed = f"torch.compile failed ({cause_of(error)})"
        if job.recipe.train.compile is True:
            raise ResourceError(f"train.compile is true, but {failed}. Use --set train.compile=false.") from error
        warn(f"{failed}, so the run goes on eagerly. moezoo doctor checks the compiler.", any_rank=True)
        if job.sharding.expert_degree == 1:  # or this rank would repeat all-to-alls that the others do not
            set_recompute(job.model.blocks, job.plan.recompute_when_eager())

    if not job.model.may_compile:
        return None
    context = job.model.context_for(job.model.dtype_in_use(), job.micro_batch_tokens)
    compile_blocks(job.model.blocks, compiler := Compiler(on_failure), context)
    if job.world.device.type == "cuda":  # a CPU's softmax already stays in cache
        job.model.fused_softmax = compiler.for_any_length(loss.fused_softmax, eager=loss.softmax_in_pieces)
        if not job.sharding.uses_fsdp:  # which lays the weights out itself
            fold_lora(job.model)
    return compiler


def fold_lora(model: Decoder) -> None:
    """Has the experts' large GEMMs take two of LoRA's products with them, where the backend can."""
    adapted, dtype = [moe for moe in model.moes.values() if moe.experts.any_lora], model.dtype_in_use()
    can_fold = adapted and BACKENDS[model.backend].is_traced
    if can_fold and backends.experts_work(model.backend, model.device, dtype, folded=True):
        for moe in adapted:
            moe.experts.make_room(moe.spec.router.top_k, dtype)
            torch.cuda.empty_cache()  # the old stacks are a little too small to hold the next layer's


def stop_compiling(job: Job, compiler: Compiler) -> None:
    compiler.is_off, job.model.may_compile, job.model.fused_softmax = True, False, None
    set_recompute(job.model.blocks, job.plan.recompute_when_eager())
