"""Supervised fine-tuning: the mean cross-entropy of a step's label tokens."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from moezoo.data.batching import Step, micro_batches
from moezoo.data.examples import Examples
from moezoo.inference.evaluation import Evaluation, evaluate
from moezoo.job.job import Job
from moezoo.nn.batch import Batch
from moezoo.ops.balance import Balance


class Supervised:
    METRICS: tuple[str, ...] = ("loss",)

    def __init__(self, job: Job) -> None:
        self._job, self._world = job, job.world

    def begin(self, folder: Path, resumes: bool) -> None:
        pass

    def micro_batches(self, step: Step) -> list[Batch]:
        job, world, share = self._job, self._world, self._job.recipe.train.share_prefixes
        return micro_batches(step.examples, job.micro_batch_tokens, world.rank, world.size, share)

    def forward(self, step: Step, batch: Batch) -> tuple[list[Tensor], Balance | None]:
        summed, balance = self._job.model.loss_sums(batch.to(self._world.device))
        return [summed / step.label_tokens], balance

    def evaluate(self, examples: Examples, wants_to_stop: Callable[[], bool]) -> Evaluation:
        job, share = self._job, self._job.requested.train.share_prefixes  # as there is no dropout here
        return evaluate(job.model, examples, job.world, job.micro_batch_tokens, wants_to_stop, share)
