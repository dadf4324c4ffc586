"""Turns a recipe and a machine into a problem for the search."""

from dataclasses import replace

import torch

from moezoo.errors import UsageError
from moezoo.loading.blueprint import Blueprint, Vocabulary
from moezoo.methods import trainable_blueprint
from moezoo.parallel.devices import pick_device
from moezoo.planning import machine as machines
from moezoo.planning.machine import Machine
from moezoo.planning.search import Problem
from moezoo.planning.work import Work
from moezoo.recipe import Recipe
from moezoo.weights.dtypes import DTYPES
from moezoo.weights.source import Source


def problem_for(blueprint: Blueprint, recipe: Recipe, machine: Machine) -> Problem:
    """Returns the search problem for a blueprint to which the recipe's method has been applied."""
    dtype = DTYPES.get(recipe.model.dtype, machine.dtype)
    compiled = machine.compiles and recipe.train.compile is not False
    frozen = blueprint.frozen_dtype(dtype, machine.is_gpu)
    return Problem(Work(blueprint, recipe, dtype, frozen, compiled), recipe, machine)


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
    return problem_for(*trainable_blueprint(source, torch.device("meta"), vocabulary, recipe), machine)
