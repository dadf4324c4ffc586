"""Measures a model on some examples: its loss, and the experts that it chooses.

L MoE layers, T tokens, E experts, K experts per token, N examples, M labels.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.data.batching import divided, in_passes, in_rounds, pack
from moezoo.data.examples import Examples, tree_order
from moezoo.distributed.context import team_of, teams
from moezoo.distributed.sync import reshard, whole
from moezoo.distributed.world import World
from moezoo.errors import DivergenceError
from moezoo.nn.decoder import Decoder
from moezoo.recipe import Share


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
    total, world = torch.zeros((), dtype=torch.float64, device=world.device), teams(model, world)
    with evaluating(model):
        for batch in in_passes(examples, micro_batch_tokens, world.rank, world.size, "evaluating", share):
            stop_if_wanted(wants_to_stop, world)
            total += model.loss_sums(batch.to(world.device))[0]
    return Evaluation(world.sum(total).item() / examples.label_tokens, examples.label_tokens)


def log_probabilities(
    model: Decoder, examples: Examples, world: World, micro_batch_tokens: int, share: Share
) -> Tensor:
    """Returns the summed log-probability of each example's labels."""
    found_N, world = torch.zeros(len(examples), dtype=torch.float64, device=world.device), teams(model, world)
    with evaluating(model):
        for rows in in_rounds(examples, micro_batch_tokens, world.size, "evaluating"):
            groups, shares = divided(examples[rows], micro_batch_tokens, world.size, share)
            for group in groups[world.rank :: world.size]:
                places = [rows.start + group[index] for index in tree_order(examples[rows][group])]
                batch = pack(examples[places], micro_batch_tokens, shares).to(world.device)
                losses_M = model.apply_loss(batch, partial(model.label_losses, batch))[0]
                bounds = np.cumsum([0, *examples[places].labelled_N]).tolist()
                found_N[places] = -F.pad(losses_M.double().cumsum(dim=0), (1, 0))[bounds].diff()
    return world.sum(found_N).cpu()


class Usage(NamedTuple):
    """How much a model uses each expert on some data."""

    layers: list[int]
    load_LE: Tensor  # each expert's share of the choices
    mass_LE: Tensor  # and of the routing weights, as they are applied
    choices_LT: Tensor  # for this rank's tokens, a number that stands for each one's set of experts


@torch.no_grad()
def measure_routing(
    model: Decoder,
    examples: Examples,
    world: World,
    micro_batch_tokens: int,
    *,
    choices: bool = False,
    share: Share = "auto",
) -> Usage:
    """Measures the experts' use over all the examples' tokens, on all ranks."""
    routers = [moe.router for moe in model.moes.values()]
    sums_2LE = torch.zeros(2, len(routers), routers[0].spec.experts, dtype=torch.float64, device=world.device)
    keys_E = torch.randint(2**31 - 1, sums_2LE.shape[-1:], generator=torch.Generator().manual_seed(0))
    kept = [torch.zeros(len(routers), 0, dtype=torch.int32)]
    takers = teams(model, world)
    for batch in in_passes(examples, micro_batch_tokens, takers.rank, takers.size, "routing", share):
        copies_T = torch.ones(batch.tokens, dtype=torch.long) if batch.sharing is None else batch.sharing.copies_T
        copies_T = copies_T[: batch.computed_tokens][team_of(model).rows(batch)]
        routings, real = model.routings(batch.to(world.device)), slice(len(copies_T))
        factors_T = copies_T.to(sums_2LE)
        for layer, (_, scores_TE, experts_TK, _) in enumerate(routings):
            weights_TK, zeros_TE = routers[layer].weigh(scores_TE, experts_TK), torch.zeros_like(scores_TE)
            for sums_LE, values_TK in zip(sums_2LE, (torch.ones_like(weights_TK), weights_TK), strict=True):
                sums_LE[layer] += factors_T @ zeros_TE.scatter(1, experts_TK, values_TK)[real].double()
        if choices:
            keys_LT = torch.stack([keys_E[each.experts_TK[real].cpu()].sum(dim=1).int() for each in routings])
            kept.append(keys_LT.repeat_interleave(copies_T, dim=1))
    reshard(model)
    for router, mass_E in zip(routers, sums_2LE[1], strict=True):
        if router.per_expert_scale is not None:
            mass_E *= whole(router.per_expert_scale).to(mass_E)
    if not world.sum(sums_2LE).isfinite().all():
        raise DivergenceError("The routing weights are not finite. The model's weights may be damaged.")
    load_LE, mass_LE = (sums_2LE / sums_2LE.sum(dim=-1, keepdim=True)).cpu()
    return Usage(list(model.moes), load_LE, mass_LE, torch.cat(kept, dim=1))


def routing_drift(one: Usage, other: Usage, world: World) -> list[float]:
    """Returns, for each layer, the share of tokens whose experts differ."""
    changed_L = (one.choices_LT != other.choices_LT).sum(dim=1)
    *changed, tokens = world.sum(torch.tensor([*changed_L, one.choices_LT.shape[1]], device=world.device)).tolist()
    return [count / tokens for count in changed]


def routing_entries(usage: Usage, drifts: list[float] | None) -> list[dict[str, Any]]:
    """Lists the layers as `moezoo routing --json` prints them."""
    rows = zip(usage.layers, usage.load_LE.tolist(), usage.mass_LE.tolist(), strict=True)
    listed = [{"layer": layer, "load": load, "gate_mass": mass} for layer, load, mass in rows]
    return [entry | {"drift": share} for entry, share in zip(listed, drifts, strict=True)] if drifts else listed
