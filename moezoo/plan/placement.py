"""Plans a run for the devices that it has been started on."""

from dataclasses import replace

from moezoo.checkpoint import Manifest
from moezoo.distributed.world import World
from moezoo.errors import ResourceError
from moezoo.load.meta_model import MetaModel
from moezoo.plan.advice import refusal
from moezoo.plan.costs import ModelCost, Needs, teacher_recipe
from moezoo.plan.machine import Machine, of_world
from moezoo.plan.search import Plan, Problem
from moezoo.recipe import Recipe, value_of

_SUM_ORDER = (
    "train.micro_batch_tokens",
    *("parallel.replicas", "parallel.expert_degree", "parallel.context_degree", "parallel.reshard"),
)


def on_world(
    meta_model: MetaModel,
    recipe: Recipe,
    world: World,
    needs: Needs | None = None,
    teacher: MetaModel | None = None,
    *,
    is_alone: bool = False,
) -> Problem:
    """Returns the problem for these ranks, which all call this. It refuses a model too large for even one token.

    The problem's recipe has `model.quantize = "stored"` if the model fits only so.
    """
    machine = of_world(world, measure=recipe.parallel.reshard == "auto").within(recipe.train.max_memory_gib)
    problem = replace(on_machine(meta_model, recipe, machine, needs or Needs(), teacher), is_alone=is_alone)
    problem = problem.kept_packed() or problem
    if not replace(problem, largest_step=1).fastest().fits:
        choose_plan(problem)
    return problem


def on_machine(
    meta_model: MetaModel, recipe: Recipe, machine: Machine, needs: Needs, teacher: MetaModel | None = None
) -> Problem:
    of_teacher = ModelCost(teacher, teacher_recipe(recipe, needs), Needs(), machine) if teacher else None
    return Problem(ModelCost(meta_model, recipe, needs, machine), recipe, machine, teacher=of_teacher)


def choose_plan(problem: Problem, earlier: Manifest | None = None) -> Plan:
    """Returns the fastest plan that fits. A resumed run keeps the choices that affect the order of its sums."""
    fastest = problem.fastest()
    if earlier and earlier.chosen["ranks"] == problem.machine.ranks:
        now, then = problem.recipe, earlier.recipe
        is_open = [key for key in _SUM_ORDER if value_of(now, key) == value_of(then, key) == "auto"]
        if now.parallel == then.parallel and "train.tile_tokens" not in earlier.chosen and not problem.must_sweep:
            chosen = {"parallel.context_degree": 1} | earlier.chosen  # which older checkpoints lack
            settings = problem.given({key: chosen[key] for key in is_open}).fastest().settings
            settings = replace(settings, reduce_once=earlier.chosen["reduce_once"], teacher=fastest.settings.teacher)
            has_same_limit = now.train.max_memory_gib == then.train.max_memory_gib
            for folded_moes in (chosen.get("folded_moes") if has_same_limit else None, None):
                if (plan := Plan(problem, settings, folded_moes=folded_moes)).fits and not settings.streaming:
                    return plan
    if not fastest.fits and problem.recipe.train.check_memory:
        raise ResourceError(refusal(fastest))
    return fastest
