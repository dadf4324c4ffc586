"""Direct preference optimization (Rafailov et al. 2023).

N pairs, P of them in a micro-batch, D their documents, M their labels.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from moezoo.data import batching, prefixes
from moezoo.data.batching import Step
from moezoo.data.examples import Examples
from moezoo.data.pairs import Pairs
from moezoo.inference.evaluation import Means, evaluating, stop_if_wanted
from moezoo.job.job import Job
from moezoo.nn.batch import Batch
from moezoo.nn.disabling import without_lora
from moezoo.nn.linear import Lora
from moezoo.ops.balance import Balance
from moezoo.ranks import exchange
from moezoo.recipe import Share
from moezoo.training.references import References
from moezoo.weights.shards import local

_ROUNDING = 2e-6  # of a summed log-probability. A margin within it, as all are at the first step, is a tie


@dataclass(frozen=True, kw_only=True)
class PairBatch(Batch):
    bounds_D2: Tensor  # where each document's labels start and stop
    sides_D: Tensor  # as `Pairs.by_side` numbers them
    reference_P2: Tensor  # the log-probabilities of the chosen and of the rejected side under the starting model
    chosen_share: float  # one over the number of the step's chosen labels


class Dpo:
    METRICS: tuple[str, ...] = ("loss", "reward_margin", "reward_accuracy")

    def __init__(self, job: Job) -> None:
        assert job.recipe.dpo is not None
        self._job, self._world, self._settings = job, job.world, job.recipe.dpo
        self.references = References(job)

    def begin(self, folder: Path, resumes: bool) -> None:
        job = self._job
        pairs = job.data.examples.for_model(job.model.spec, job.world.device.type != "cpu")
        starts_N = np.concatenate([step.examples.starts_N for step in job.steps])
        planned = pairs[np.isin(pairs.starts_N, starts_N)]
        self.references.keep([planned, job.held_out], self.log_probabilities, folder, resumes)

    def sample(self, number: int, step: Step) -> Step:
        return step

    def micro_batches(self, step: Step) -> list[PairBatch]:
        reference_N2 = self.references.of(step.examples)
        return [batch for _, batch in self._batches(step.examples, reference_N2, self._job.recipe.train.share_prefixes)]

    def forward(self, step: Step, batch: PairBatch) -> tuple[list[Tensor], Balance | None]:
        return self._shares(batch, len(step.examples))

    def evaluate(self, pairs: Examples, wants_to_stop: Callable[[], bool]) -> Means:
        totals = torch.zeros(len(self.METRICS), dtype=torch.float64, device=self._world.device)
        with evaluating(self._job.model):
            for batch in self._passes(pairs):
                stop_if_wanted(wants_to_stop, self._world)
                totals += torch.stack(self._shares(batch, len(pairs))[0])
        return Means(dict(zip(self.METRICS, self._world.sum(totals).tolist(), strict=True)), len(pairs))

    def log_probabilities(self, pairs: Examples) -> Tensor:
        """Returns those of each pair's answers under the model as it is, [N, 2]."""
        found_N2 = torch.zeros(len(pairs), 2, dtype=torch.float64, device=self._world.device)
        with evaluating(self._job.model), nullcontext() if self._has_lora_learned() else without_lora(self._job.model):
            for places_P, batch in self._batches(pairs, found_N2.cpu(), self._job.requested.train.share_prefixes):
                found_N2[places_P] = self._scores(batch.to(self._world.device))[0]
        return self._world.sum(found_N2).cpu()

    def _has_lora_learned(self) -> bool:
        factors = [local(each.b.detach()) for each in self._job.model.modules() if isinstance(each, Lora)]
        return any(exchange(any(b.any() for b in factors)))

    def _scores(self, batch: PairBatch) -> tuple[Tensor, Balance | None]:
        losses_M, balance = self._job.model.label_losses(batch)
        before_D2 = F.pad(losses_M.double().cumsum(dim=0), (1, 0))[batch.bounds_D2]
        scores = before_D2.new_zeros(batch.reference_P2.numel())
        return scores.index_add(0, batch.sides_D, before_D2[:, 0] - before_D2[:, 1]).view(-1, 2), balance

    def _shares(self, batch: PairBatch, pairs: int) -> tuple[list[Tensor], Balance | None]:
        batch = batch.to(self._world.device)
        scores_P2, balance = self._scores(batch)
        chosen_P, rejected_P = (scores_P2 - batch.reference_P2).unbind(dim=1)
        margins_P = self._settings.beta * (chosen_P - rejected_P)
        wins_P = chosen_P - rejected_P > -_ROUNDING * batch.reference_P2.sum(dim=1)
        loss = -F.logsigmoid(margins_P).sum() / pairs
        loss = loss - self._settings.sft_weight * batch.chosen_share * scores_P2[:, 0].sum()
        return [each.float() for each in (loss, margins_P.sum() / pairs, wins_P.sum() / pairs)], balance

    def _passes(self, pairs: Examples) -> Iterator[PairBatch]:
        share, chosen_labels = self._job.requested.train.share_prefixes, _chosen_labels(pairs)
        for rows in batching.in_rounds(pairs, self._job.micro_batch_tokens, self._world.size, "evaluating"):
            for _, batch in self._batches(pairs[rows], self.references.of(pairs[rows]), share, chosen_labels):
                yield batch

    def _batches(
        self, pairs: Examples, reference_N2: Tensor, share: Share, chosen_labels: int = 0
    ) -> Iterator[tuple[list[int], PairBatch]]:
        """Yields this rank's micro-batches, each after the indices of its pairs."""
        limit, part = self._job.micro_batch_tokens, 1 / (chosen_labels or _chosen_labels(pairs))
        groups, shares = batching.divided(pairs, limit, self._world.size, share)
        for group in groups[self._world.rank :: self._world.size]:
            documents, sides = cast(Pairs, pairs[group]).by_side()
            order = prefixes.tree_order(documents)
            batch = batching.pack(documents[order], limit, shares)
            bounds_D2, sides_D = map(torch.from_numpy, (_bounds(documents.labelled_N, order), sides))
            own: dict[str, Any] = vars(batch) | {"bounds_D2": bounds_D2, "sides_D": sides_D}
            yield group, PairBatch(**own, reference_P2=reference_N2[group], chosen_share=part)


def _chosen_labels(pairs: Examples) -> int:
    documents, sides_D = cast(Pairs, pairs).by_side()
    return documents[sides_D % 2 == 0].label_tokens


def _bounds(lengths: NDArray[np.int64], order: list[int]) -> NDArray[np.int64]:
    """Returns where stretches of these lengths start and stop, when they are laid end to end in this order."""
    stops = np.empty_like(lengths)
    stops[order] = np.cumsum(lengths[order])
    return np.column_stack([stops - lengths, stops])
