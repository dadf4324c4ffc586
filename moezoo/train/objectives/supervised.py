"""Supervised fine-tuning: the mean cross-entropy of a step's label tokens, or of a function of it.  M labels."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from torch import Tensor

from moezoo.data.batching import Step, micro_batches
from moezoo.data.examples import Examples
from moezoo.errors import UsageError
from moezoo.inference.evaluate import Means, evaluate
from moezoo.nn.batch import Batch
from moezoo.plan.costs import Needs
from moezoo.recipe import Recipe
from moezoo.run.job import Job, Loss


class Supervised:
    METRICS: tuple[str, ...] = ("loss",)

    def __init__(self, job: Job) -> None:
        self._job, self._world = job, job.teams

    @staticmethod
    def needs(recipe: Recipe) -> Needs:
        return Needs()

    def begin(self, folder: Path, resumes: bool) -> None:
        pass

    def sample(self, number: int, step: Step) -> Step:
        return step

    def micro_batches(self, step: Step) -> list[Batch]:
        job, world, share = self._job, self._world, self._job.recipe.train.share_prefixes
        return micro_batches(step.examples, job.micro_batch_tokens, world.rank, world.size, share)

    def loss(self, step: Step, batch: Batch, hidden_TD: Tensor) -> list[Tensor]:
        job = self._job
        if job.loss is None:
            return [job.model.summed_loss(batch, hidden_TD) / step.label_tokens]
        losses_M = job.model.label_losses(batch, hidden_TD)
        values_M = job.caller.call(partial(_applied, job.loss, losses_M))
        # If it failed, the step is given up only at its end, as the other ranks wait for this one's gradients.
        return [(losses_M if values_M is None else values_M).sum() / step.label_tokens]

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
