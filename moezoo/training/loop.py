"""The training loop: full or LoRA, in one process or many.  L MoE layers, E experts."""

import math
import time
from pathlib import Path

import torch
from torch import Tensor

from moezoo.console import progress, say
from moezoo.data.batching import Step, micro_batches
from moezoo.errors import DivergenceError, UsageError
from moezoo.nn.batch import Batch
from moezoo.parallel.world import joined
from moezoo.recipe import Recipe
from moezoo.training.evaluation import evaluate
from moezoo.training.optimizer import Optimizer, learning_rate
from moezoo.training.run_folder import RunFolder
from moezoo.training.setup import Job, prepare
from moezoo.training.summary import announce
from moezoo.weights.adapter import save_adapter
from moezoo.weights.capacity import explain_out_of_memory
from moezoo.weights.export import save_pretrained
from moezoo.weights.shards import local_rows


def finetune(recipe: Recipe) -> Path:
    """Runs a recipe and returns the run's folder, whose final/ holds the result. Under `torchrun`, every rank calls."""
    if not isinstance(recipe, Recipe):
        raise UsageError(f"finetune takes a recipe from moezoo.Recipe.load, not a {type(recipe).__name__}.")
    for key, flag, value in (("model.name", "--model", recipe.model.name), ("data.train", "--data", recipe.data.train)):
        if value is None:
            raise UsageError(f"Training needs {key}. Set it in the recipe, or give {flag}.")
    with joined(recipe.model.device) as world, explain_out_of_memory():
        folder = RunFolder(recipe)
        job = prepare(recipe, world, folder)
        folder.create(job.chosen, job.paths)
        announce(job)
        _train(job, folder)
        _check_result(job)
        (save_adapter if recipe.lora else save_pretrained)(job.model, folder.path / "final")
    say(f"result    {folder.path / 'final'}")
    return folder.path


def _train(job: Job, folder: RunFolder) -> None:
    trainer, eval_every = Trainer(job), job.recipe.train.eval_every
    with progress("training", len(job.steps)) as advance:
        for number, step in enumerate(job.steps, 1):
            batches = micro_batches(step.examples, job.micro_batch_tokens, job.world.rank, job.world.size)
            metrics = trainer.step(number, step, batches)
            folder.log(metrics)
            speed = step.tokens / metrics["seconds"]
            advance(1, f"step {number}/{len(job.steps)}  loss {metrics['loss']:.4f}  {speed:,.0f} tokens/s")
            due = step.ends_epoch if eval_every == "epoch" else number % eval_every == 0
            if job.held_out and (due or number == len(job.steps)):
                loss = evaluate(job.model, job.held_out, job.world, job.micro_batch_tokens).loss
                _check_finite(number, "evaluation loss", loss)
                folder.log({"step": number, "eval_loss": loss})
                say(f"step {number}/{len(job.steps)}  eval loss {loss:.4f}")


class Trainer:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.optimizer = Optimizer(job.model, job.recipe.optimizer, compiled=job.model.may_compile)
        # The balance loss multiplies two means over the batch, so it would depend on how a step is split. With the
        # load taken from the step before, it is a sum over tokens and does not.
        uniform = [[moe.router.top_k / moe.router.experts] * moe.router.experts for moe in job.model.spec.moes]
        self.load_LE = torch.tensor(uniform, device=job.world.device)

    def step(self, number: int, step: Step, batches: list[Batch]) -> dict[str, float]:
        """One update. `batches` is this rank's share of the step's examples."""
        started = time.perf_counter()
        losses = self._accumulate(step, batches)
        sums = self.job.world.sum(torch.cat([losses, self.optimizer.squared_norm()[None]]))
        loss, aux_loss, squared_norm = sums.tolist()  # the step's one wait for the device
        grad_norm = math.sqrt(squared_norm)
        _check_finite(number, "loss", loss)
        _check_finite(number, "gradient", grad_norm)
        lr = learning_rate(self.job.recipe.optimizer, number, len(self.job.steps))
        self.optimizer.step(lr, grad_norm)
        return {
            "step": number,
            "loss": loss,
            "aux_loss": aux_loss,
            "lr": lr,
            "grad_norm": grad_norm,
            "seconds": time.perf_counter() - started,
            "tokens": step.tokens,
            "label_tokens": step.label_tokens,
        }

    def _accumulate(self, step: Step, batches: list[Batch]) -> Tensor:
        """Leaves the step's gradients on the model, and returns this rank's share of its loss and balance loss."""
        job, model, world = self.job, self.job.model, self.job.world
        tokens, label_tokens = step.tokens, step.label_tokens
        losses, counts_LE = torch.zeros(2, device=world.device), torch.zeros_like(self.load_LE)
        for batch in batches:
            summed, balance = model.loss_sums(batch.to(world.device))
            loss, aux_loss = summed / label_tokens, torch.zeros_like(summed)
            if balance is not None:
                aux_loss = balance.loss(model.spec.balance, self.load_LE, tokens, len(step.examples))
                counts_LE += balance.counts_LE
            (loss + job.balance_weight * aux_loss if job.balance_weight else loss).backward()
            losses += torch.stack([loss, aux_loss]).detach()
        if model.spec.moes:
            self.load_LE = world.sum(counts_LE) / tokens
        return losses


def _check_result(job: Job) -> None:
    """No loss follows the last update, and a float16 export can overflow where float32 training did not."""
    spoiled = torch.zeros((), device=job.world.device)
    for name, parameter in job.model.named_parameters():
        if parameter.requires_grad:
            spoiled += ~local_rows(parameter)[0].to(job.model.origin.dtypes.get(name, torch.float32)).isfinite().all()
    if job.world.sum(spoiled):
        raise DivergenceError("The trained weights are not finite, so no result was written. Lower optimizer.lr.")


def _check_finite(number: int, what: str, value: float) -> None:
    if not math.isfinite(value):
        raise DivergenceError(
            f"At step {number} the {what} is not finite ({value}), so the run stopped with no further update. "
            "Lower optimizer.lr, or try --set model.dtype=float32. At step 1, suspect the model's own weights."
        )
