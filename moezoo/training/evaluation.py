"""The loss on held-out examples."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from moezoo.console import warn
from moezoo.data.batching import in_passes
from moezoo.data.examples import Examples
from moezoo.nn.decoder import Decoder
from moezoo.parallel.world import World
from moezoo.weights.shards import reshard


class Evaluation(NamedTuple):
    loss: float
    label_tokens: int


class StoppedError(Exception):
    """An evaluation was given up, on every rank, because one of them wants to stop."""


class History(dict[int, float]):
    """A run's evaluation losses by step, in order."""

    _lost: set[int] | None = None  # None unless the result is to be the best step

    @property
    def best(self) -> int | None:
        return min(self, key=self.__getitem__, default=None)

    @property
    def choice(self) -> int | None:
        """Under output.best, the step with the lowest loss among those whose weights are still to be had."""
        if self._lost is None:
            return None
        return min((step for step in self if step not in self._lost), key=self.__getitem__, default=None)

    def choose_among(self, saved: list[int]) -> None:
        """From now on, `choice` is the best of these steps and of those to come."""
        self._lost = self.keys() - saved
        if self.best in self._lost:
            warn(f"The checkpoint of step {self.best:,}, the best so far, is gone. The best of the rest will be taken.")

    def has_stalled(self, patience: int) -> bool:
        return 0 < patience <= sum(step > (self.best or 0) for step in self)


@torch.no_grad()
def evaluate(
    model: Decoder,
    examples: Examples,
    world: World,
    micro_batch_tokens: int,
    wants_to_stop: Callable[[], bool] | None = None,
) -> Evaluation:
    """Returns the mean loss over the label tokens. `wants_to_stop` is asked before each micro-batch."""
    was_training = model.training
    model.eval()
    total = torch.zeros((), dtype=torch.float64, device=world.device)
    for batch in in_passes(examples, micro_batch_tokens, world.rank, world.size, "evaluating"):
        if wants_to_stop and world.sum(torch.full_like(total, wants_to_stop())):
            reshard(model.train(was_training))
            raise StoppedError
        total += model.loss_sums(batch.to(world.device))[0]
    reshard(model.train(was_training))
    return Evaluation(world.sum(total).item() / examples.label_tokens, examples.label_tokens)
