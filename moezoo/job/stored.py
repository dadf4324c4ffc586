"""Opens, plans and loads a stored model for a command that does not train."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from moezoo.data.cache import load_data
from moezoo.data.encoder import Encoder
from moezoo.data.examples import Examples
from moezoo.job.run_settings import date_of_run
from moezoo.loading.base_weights import BaseWeights, fetch_weights
from moezoo.loading.blueprint import Blueprint
from moezoo.loading.building import build, make_encoder
from moezoo.nn.decoder import Decoder
from moezoo.parallel.world import World
from moezoo.planning import placement
from moezoo.planning.search import Plan
from moezoo.ranks import leaders_first, on_first_rank
from moezoo.recipe import Recipe, changed
from moezoo.weights.source import Source, source_with_base


def open_model(name: str, adapter: str | None, recipe: Recipe, world: World) -> Blueprint:
    return frozen(partial(source_with_base, name, adapter, recipe.model.name, recipe.model.revision), world)


def frozen(open_source: Callable[[], Source], world: World) -> Blueprint:
    return leaders_first(lambda: Blueprint(open_source(), world.device, frozen=True))


def plan_for(blueprint: Blueprint, recipe: Recipe, world: World, tokens: int, *, is_alone: bool = False) -> Plan:
    recipe = changed(recipe, {"model.name": blueprint.source.base.name, "train.compile": False})  # no block is compiled
    problem = placement.on_world(blueprint, recipe, world, is_alone=is_alone)
    return placement.choose_plan(replace(problem, largest_step=tokens))


def read_examples(blueprint: Blueprint, files: Sequence[str], recipe: Recipe) -> Examples:
    return leaders_first(partial(read_on_this_rank, blueprint, encoder_for_loss(blueprint, recipe), files, recipe))


def encoder_for_loss(blueprint: Blueprint, recipe: Recipe) -> Encoder:
    return make_encoder(blueprint, recipe, on_first_rank(partial(date_of_run, blueprint.source)))


def read_on_this_rank(blueprint: Blueprint, encoder: Encoder, files: Sequence[str], recipe: Recipe) -> Examples:
    examples = load_data(files, encoder).examples.for_model(blueprint.model.spec, blueprint.device.type != "cpu")
    encoder.warn_past_context(examples)
    examples.check_fit("train.micro_batch_tokens", recipe.train.micro_batch_tokens)
    return examples


def load(blueprint: Blueprint, recipe: Recipe, world: World, plan: Plan, weights: BaseWeights | None = None) -> Decoder:
    weights = weights or leaders_first(partial(fetch_weights, blueprint))
    recipe = changed(recipe, {"model.quantize": plan.settings.quantize})
    return build(weights, recipe, world, plan.settings.sharding, may_compile=recipe.train.compile is not False)
