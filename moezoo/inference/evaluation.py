"""The loss on held-out examples."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from moezoo.data.batching import in_passes
from moezoo.data.examples import Examples
from moezoo.nn.decoder import Decoder
from moezoo.parallel.world import World
from moezoo.recipe import Share
from moezoo.weights.shards import reshard


class Evaluation(NamedTuple):
    loss: float
    label_tokens: int


class Means(NamedTuple):
    """Holds an objective's metrics on held-out examples."""

    by_name: dict[str, float]  # "loss", and any others
    weight: int  # how many tokens or examples they are means of


class StoppedError(Exception):
    """An evaluation was given up, on every rank, because one of them wants to stop."""


@contextmanager
def evaluating(model: Decoder) -> Iterator[None]:
    """Turns off gradients and dropout, and then leaves the model as training needs it."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        reshard(model.train(was_training))


def stop_if_wanted(wants_to_stop: Callable[[], bool] | None, world: World) -> None:
    if wants_to_stop and world.sum(torch.full((), float(wants_to_stop()), device=world.device)):
        raise StoppedError


def evaluate(
    model: Decoder,
    examples: Examples,
    world: World,
    micro_batch_tokens: int,
    wants_to_stop: Callable[[], bool] | None = None,
    share: Share = "auto",
) -> Evaluation:
    """Returns the mean loss over the label tokens. `wants_to_stop` is asked before each micro-batch."""
    total = torch.zeros((), dtype=torch.float64, device=world.device)
    with evaluating(model):
        for batch in in_passes(examples, micro_batch_tokens, world.rank, world.size, "evaluating", share):
            stop_if_wanted(wants_to_stop, world)
            total += model.loss_sums(batch.to(world.device))[0]
    return Evaluation(world.sum(total).item() / examples.label_tokens, examples.label_tokens)
