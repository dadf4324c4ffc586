"""Plans a run for the devices that it has been started on."""

from dataclasses import replace

import torch

from moezoo.checkpoint import Manifest
from moezoo.distributed.world import World, pick_device
from moezoo.errors import ResourceError, UsageError
from moezoo.hf.source import Source
from moezoo.hf.tensors import DTYPES
from moezoo.load.meta_model import MetaModel, Vocabulary
from moezoo.methods import trainable_meta_model
from moezoo.plan import machine as machines
from moezoo.plan.advice import refusal
from moezoo.plan.costs import ModelCost
from moezoo.plan.machine import Machine, of_world
from moezoo.plan.search import Plan, Problem
from moezoo.recipe import Recipe, value_of

_SUM_ORDER = ("train.micro_batch_tokens", "parallel.replicas", "parallel.expert_degree", "parallel.reshard")


def on_world(meta_model: MetaModel, recipe: Recipe, world: World, *, is_alone: bool = False) -> Problem:
    """Returns the problem for these ranks, which all call this. A model that fits with no data at all is refused.

    The problem's recipe has `model.quantize = "stored"` if the model fits only so.
    """
    machine = of_world(world, measure=recipe.parallel.reshard == "auto")
    problem = replace(problem_for(meta_model, recipe, machine), is_alone=is_alone)
    problem = problem.kept_packed() or problem
    if not replace(problem, largest_step=1).fastest().fits:
        choose_plan(problem)
    return problem


def choose_plan(problem: Problem, earlier: Manifest | None = None) -> Plan:
    """Returns the fastest plan that fits. A resumed run keeps the choices that affect the order of its sums."""
    if earlier and earlier.chosen["ranks"] == problem.machine.ranks:
        now, then = problem.recipe, earlier.recipe
        is_open = [key for key in _SUM_ORDER if value_of(now, key) == value_of(then, key) == "auto"]
        if now.parallel == then.parallel:
            plan = problem.given({key: earlier.chosen[key] for key in is_open}).fastest()
            if (plan := Plan(problem, replace(plan.settings, reduce_once=earlier.chosen["reduce_once"]))).fits:
                return plan
    plan = problem.fastest()
    if not plan.fits and problem.recipe.train.check_memory:
        raise ResourceError(refusal(plan))
    return plan


# Turns a recipe and a machine into a problem for the search.


def problem_for(meta_model: MetaModel, recipe: Recipe, machine: Machine) -> Problem:
    """Returns the search problem for a meta model to which the recipe's method has been applied."""
    dtype = DTYPES.get(recipe.model.dtype, machine.dtype)
    compiled = machine.compiles and recipe.train.compile is not False
    frozen = meta_model.frozen_dtype(dtype, machine.is_gpu)
    return Problem(ModelCost(meta_model, recipe, dtype, frozen, compiled), recipe, machine)


def from_config_alone(
    recipe: Recipe, gpu: str | None, ranks: int | None, nodes: int | None, host_gib: float | None
) -> Problem:
    """Returns the search problem for `moezoo plan`. Without a `gpu`, it is for this machine's devices."""
    if recipe.model.name is None:
        raise UsageError("A plan needs model.name. Set it in the recipe, or give --model.")
    machine = machines.published(gpu) if gpu else machines.here(pick_device(recipe.model.device))
    present = torch.cuda.device_count() if machine.is_gpu and not gpu else 1
    machine = machine.sized(ranks or present * (nodes or 1), nodes)
    if host_gib is not None:
        if not 0 < host_gib < 2**20:
            raise UsageError(f"--host-memory is a node's memory in GiB, and cannot be {host_gib}.")
        host = int(host_gib * 2**30)
        machine = replace(machine, host_memory=host, memory=machine.memory if machine.is_gpu else host)
    tokens = (*recipe.model.add_tokens, *recipe.model.add_special_tokens)
    vocabulary = Vocabulary(named=dict.fromkeys(tokens, 0))  # no tokenizer is read, and any row costs the same
    source = Source(recipe.model.name, revision=recipe.model.revision)
    return problem_for(*trainable_meta_model(source, torch.device("meta"), vocabulary, recipe), machine)
