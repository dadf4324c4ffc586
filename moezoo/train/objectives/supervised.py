"""Supervised fine-tuning: the mean cross-entropy of a step's label tokens, or of a function of it.  M labels."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from torch import Tensor

from moezoo.data.batching import Step, micro_batches
from moezoo.data.examples import Examples
from moezoo.errors import UsageError
from moezoo.inference.evaluate import Means, evaluate
from moezoo.kernels.loss import Balance
from moezoo.nn.batch import Batch
from moezoo.run.job import Job, Loss


class Supervised:
    METRICS: tuple[str, ...] = ("loss",)

    def __init__(self, job: Job) -> None:
        self._job, self._world = job, job.world

    def begin(self, folder: Path, resumes: bool) -> None:
        pass

    def sample(self, number: int, step: Step) -> Step:
        return step

    def micro_batches(self, step: Step) -> list[Batch]:
        job, world, share = self._job, self._world, self._job.recipe.train.share_prefixes
        return micro_batches(step.examples, job.micro_batch_tokens, world.rank, world.size, share)

    def forward(self, step: Step, batch: Batch) -> tuple[list[Tensor], Balance | None]:
        model, batch = self._job.model, batch.to(self._world.device)
        if self._job.loss is None:
            summed, balance = model.loss_sums(batch)
        else:
            losses_M, balance = model.label_losses(batch)
            values_M = self._job.caller.call(partial(_applied, self._job.loss, losses_M))
            # If it failed, the step is given up only at its end, as the other ranks wait for this one's gradients.
            summed = (losses_M if values_M is None else values_M).sum()
        return [summed / step.label_tokens], balance

    def evaluate(self, examples: Examples, wants_to_stop: Callable[[], bool]) -> Means:
        job, share = self._job, self._job.requested.train.share_prefixes  # as there is no dropout here
        loss, label_tokens = evaluate(job.model, examples, job.world, job.micro_batch_tokens, wants_to_stop, share)
        return Means({"loss": loss}, label_tokens)


def _applied(loss: Loss, losses_M: Tensor) -> Tensor:
    if not len(losses_M):  # this rank's share of the step is empty
        return losses_M
    values_M = loss(losses_M)
    if not (isinstance(values_M, Tensor) and values_M.shape == losses_M.shape):
        given = f"the shape {list(values_M.shape)}" if isinstance(values_M, Tensor) else f"a {type(values_M).__name__}"
        raise UsageError(
            f"loss returned {given} for {len(losses_M):,} label tokens. Return a tensor with one value for each, "
            "with no sum or mean."
        )
    if not values_M.requires_grad:
        raise UsageError("loss returned values with no gradient. Compute them from its argument, with torch.")
    return values_M.float()
