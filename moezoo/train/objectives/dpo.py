"""Direct preference optimization (Rafailov et al. 2023).

N pairs, P of them in a micro-batch, D their documents, M their labels.
"""

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast
from zipfile import BadZipFile

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from moezoo.atomic import staged
from moezoo.console import progress
from moezoo.data import batching
from moezoo.data.batching import Step, runs_within
from moezoo.data.examples import Examples, Pairs, tree_order
from moezoo.distributed.sync import exchange, is_first, local, on_rank_zero
from moezoo.errors import DivergenceError, ResourceError
from moezoo.inference.evaluate import Means, evaluating, stop_if_wanted
from moezoo.nn.batch import Batch
from moezoo.nn.linear import Lora
from moezoo.nn.lora import without_lora
from moezoo.plan.costs import Needs
from moezoo.recipe import Recipe, Share
from moezoo.run.job import Job

FILE = "references.npz"
_PASSES = 8  # micro-batches of each rank, between two reports of progress
_WRITING = 0.02  # the largest share of the time that goes to keeping the file up to date
_ROUNDING = 2e-6  # of a summed log-probability. A margin within it is a tie


@dataclass(frozen=True, kw_only=True)
class PairBatch(Batch):
    bounds_D2: Tensor  # where each document's labels start and stop
    sides_D: Tensor  # as `Pairs.by_side` numbers them
    reference_P2: Tensor  # the log-probabilities of the chosen and of the rejected side under the starting model
    chosen_share: float  # one over the number of the step's chosen labels


class Dpo:
    METRICS: tuple[str, ...] = ("loss", "reward_margin", "reward_accuracy", "chosen_reward", "rejected_reward")

    def __init__(self, job: Job) -> None:
        assert job.recipe.dpo is not None
        self._job, self._world, self._settings = job, job.teams, job.recipe.dpo
        self.references = References(job)
        self._has_stepped = False

    @staticmethod
    def needs(recipe: Recipe) -> Needs:
        return Needs(documents=2, starting_model=True)

    def begin(self, folder: Path, resumes: bool) -> None:
        job, self._has_stepped = self._job, resumes
        pairs = job.data.examples.for_model(job.model.spec, job.world.device.type != "cpu")
        starts_N = np.concatenate([step.examples.starts_N for step in job.steps])
        planned = pairs[np.isin(pairs.starts_N, starts_N)]
        self.references.keep([planned, job.held_out], self.log_probabilities, folder, resumes)

    def sample(self, number: int, step: Step) -> Step:
        return step

    def micro_batches(self, step: Step) -> list[PairBatch]:
        reference_N2 = self.references.of(step.examples)
        return [batch for _, batch in self._batches(step.examples, reference_N2, self._job.recipe.train.share_prefixes)]

    def loss(self, step: Step, batch: PairBatch, hidden_TD: Tensor) -> list[Tensor]:
        self._has_stepped = True
        return self._shares(len(step.examples), step is self._job.steps[0], batch, hidden_TD)

    def evaluate(self, pairs: Examples, wants_to_stop: Callable[[], bool]) -> Means:
        totals = torch.zeros(len(self.METRICS), dtype=torch.float64, device=self._world.device)
        with evaluating(self._job.model):
            for batch in self._passes(pairs):
                stop_if_wanted(wants_to_stop, self._world)
                totals += torch.stack(self._run(batch, partial(self._shares, len(pairs), not self._has_stepped)))
        return Means(dict(zip(self.METRICS, self._world.sum(totals).tolist(), strict=True)), len(pairs))

    def log_probabilities(self, pairs: Examples) -> Tensor:
        """Returns the log-probabilities of each pair's two answers under the current model, [N, 2]."""
        found_N2 = torch.zeros(len(pairs), 2, dtype=torch.float64, device=self._world.device)
        with evaluating(self._job.model), nullcontext() if self._has_lora_learned() else without_lora(self._job.model):
            for places_P, batch in self._batches(pairs, found_N2.cpu(), self._job.requested.train.share_prefixes):
                found_N2[places_P] = self._run(batch, self._scores)
        return self._world.sum(found_N2).cpu()

    def _has_lora_learned(self) -> bool:
        factors = [local(each.b.detach()) for each in self._job.model.modules() if isinstance(each, Lora)]
        return any(exchange(any(b.any() for b in factors)))

    def _run(self, batch: PairBatch, measure: Callable[[PairBatch, Tensor], Any]) -> Any:
        batch = batch.to(self._world.device)
        return self._job.model.apply_loss(batch, partial(measure, batch))[0]

    def _scores(self, batch: PairBatch, hidden_TD: Tensor) -> Tensor:
        losses_M = self._job.model.label_losses(batch, hidden_TD)
        before_D2 = F.pad(losses_M.double().cumsum(dim=0), (1, 0))[batch.bounds_D2]
        scores = before_D2.new_zeros(batch.reference_P2.numel())
        return scores.index_add(0, batch.sides_D, before_D2[:, 0] - before_D2[:, 1]).view(-1, 2)

    def _shares(self, pairs: int, is_starting_model: bool, batch: PairBatch, hidden_TD: Tensor) -> list[Tensor]:
        scores_P2 = self._scores(batch, hidden_TD)
        chosen_P, rejected_P = (scores_P2 - batch.reference_P2).unbind(dim=1)
        margins_P = self._settings.beta * (chosen_P - rejected_P)
        wins_P = chosen_P - rejected_P > -_ROUNDING * batch.reference_P2.sum(dim=1)
        wins_P &= not is_starting_model  # which ties with itself, though in 16 bits its margins are far from zero
        loss = -F.logsigmoid(margins_P).sum() / pairs
        loss = loss - self._settings.sft_weight * batch.chosen_share * scores_P2[:, 0].sum()
        others = margins_P, wins_P, self._settings.beta * chosen_P, self._settings.beta * rejected_P
        return [loss.float(), *((each_P.sum() / pairs).float() for each_P in others)]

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
            order = tree_order(documents)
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


class References:
    """Keeps the starting model's log-probabilities of the pairs in a file, so that no step needs that model.

    A pair is known by a hash of its tokens, so the file stays right if a resumed run has other pairs.
    """

    def __init__(self, job: Job) -> None:
        self._job, self._keys_N, self._values_N2 = job, np.empty(0, np.int64), torch.empty(0, 2).double()
        self._next_write = 0.0
        # Before the run's first checkpoint, nothing else tells whether a resumed run has the same starting model.
        self._model = job.base.model_dump_json(exclude={"name", "revision"})
        self._model += job.recipe.model.model_dump_json(exclude={"name", "revision", "device"})

    def of(self, pairs: Examples) -> Tensor:
        return self._values_N2[self._keys_N.searchsorted(_keys(pairs))]

    def keep(
        self, sets: Sequence[Examples], compute: Callable[[Examples], Tensor], folder: Path, has_checkpoint: bool
    ) -> None:
        """Computes the values of these sets of pairs that the file lacks, and adds them to it along the way."""
        keys, path = [_keys(pairs) for pairs in sets], folder / FILE
        self._keys_N = np.unique(np.concatenate(keys))
        self._values_N2 = self._read(path, has_checkpoint)
        for pairs, keys_N in zip(sets, keys, strict=True):
            places_N, firsts_N = np.unique(self._keys_N.searchsorted(keys_N), return_index=True)
            if (missing_N := self._values_N2[places_N, 0].isnan().numpy()).any():
                self._compute(pairs[firsts_N[missing_N]], places_N[missing_N], len(places_N), compute, path)

    def _compute(
        self,
        pairs: Examples,
        places_N: NDArray[np.int64],
        total: int,
        compute: Callable[[Examples], Tensor],
        path: Path,
    ) -> None:
        done = 0
        with progress("starting model", pairs.tokens) as advance, ExitStack() as on_stop:
            if is_first():
                on_stop.callback(self._write, path, at_once=True)
            for some in runs_within(pairs, _PASSES * self._job.micro_batch_tokens * self._job.world.size):
                if not (values_N2 := compute(some)).isfinite().all():
                    raise DivergenceError(
                        "The starting model's log-probabilities are not finite. Its weights may be damaged."
                    )
                self._values_N2[places_N[done : (done := done + len(some))]] = values_N2
                on_rank_zero(partial(self._write, path, at_once=False))
                advance(some.tokens, f"scored {total - len(pairs) + done:,}/{total:,} pairs with the starting model")

    def _read(self, path: Path, has_checkpoint: bool) -> Tensor:
        """Gives every rank what the first one finds, with NaN for the rest. A damaged file fails the zip's checksum."""
        values_N2, world = np.full((len(self._keys_N), 2), np.nan if is_first() else 0.0), self._job.world
        if is_first():
            with suppress(OSError, EOFError, ValueError, KeyError, BadZipFile), np.load(path) as stored:
                if has_checkpoint or stored["model"] == self._model:
                    _, wanted, found = np.intersect1d(self._keys_N, stored["keys"], return_indices=True)
                    values_N2[wanted] = stored["values"][found]
        return world.sum(torch.from_numpy(values_N2).to(world.device)).cpu()

    def _write(self, path: Path, at_once: bool) -> None:
        if (start := time.monotonic()) < self._next_write and not at_once:
            return
        try:
            with staged(path) as staging, staging.open("wb") as file:
                np.savez(file, keys=self._keys_N, values=self._values_N2.numpy(), model=self._model)
        except OSError as error:
            raise ResourceError(f"Cannot write {path}: {error.strerror}. Make room, and use --resume.") from error
        self._next_write = start + (time.monotonic() - start) / _WRITING


def _keys(pairs: Examples) -> NDArray[np.int64]:
    places = zip(pairs.starts_N.tolist(), pairs.lengths_N.tolist(), strict=True)
    stored = (pairs.store[start - 1 : start + 2 * length].data for start, length in places)
    return np.frombuffer(b"".join(hashlib.blake2b(each, digest_size=8).digest() for each in stored), np.int64)
