"""What a run minimises. An objective makes a step's micro-batches and their losses, and the trainer runs the model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from moezoo.data.batching import Step
from moezoo.data.examples import Examples
from moezoo.inference.evaluate import Means
from moezoo.nn.batch import Batch
from moezoo.plan.costs import Needs
from moezoo.recipe import Recipe
from moezoo.run.job import Job
from moezoo.train.objectives.distill import Distill
from moezoo.train.objectives.dpo import Dpo
from moezoo.train.objectives.grpo import Grpo
from moezoo.train.objectives.supervised import Supervised


class Objective(Protocol):
    METRICS: tuple[str, ...]  # keys of a step's line in metrics.jsonl. The first is "loss"

    def __init__(self, job: Job) -> None: ...

    @staticmethod
    def needs(recipe: Recipe) -> Needs:
        """Says what the plan and the setup must provide for, before there is a model or any data."""

    def begin(self, folder: Path, resumes: bool) -> None:
        """Does any work that needs the starting model. The trainer calls this before it reads a checkpoint."""

    def sample(self, number: int, step: Step) -> Step:
        """Returns a step with the examples that train, which the model may have to write first."""

    def micro_batches(self, step: Step) -> Sequence[Batch]:
        """Returns this team's share of a step. Every rank must get as many. A subclass may carry more fields."""

    def loss(self, step: Step, batch: Any, hidden_TD: Tensor) -> Sequence[Tensor]:
        """Returns a micro-batch's share of each of `METRICS`, from the model's final hidden states.

        The shares are added up over micro-batches and `job.teams`, so each is divided by a count of the whole step.
        Where a team divides the tokens, the states are this rank's, and the model's losses are still of all labels.
        Only the states that predict a label are right, unless `needs` asks for `all_states`.
        """

    def evaluate(self, examples: Examples, wants_to_stop: Callable[[], bool], /) -> Means:
        """Returns the mean loss on some of the held-out examples, and the count that it is divided by."""


# By the recipe's table that asks for each. Every recipe has [train], so it comes last.
OBJECTIVES: dict[str, type[Objective]] = {"dpo": Dpo, "distill": Distill, "grpo": Grpo, "train": Supervised}


def objective_table(recipe: Recipe) -> str:
    return next(table for table in OBJECTIVES if getattr(recipe, table))


def objective_for(recipe: Recipe) -> type[Objective]:
    return OBJECTIVES[objective_table(recipe)]
