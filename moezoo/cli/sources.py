"""Opens, plans and loads a stored model for the commands that do not train."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from moezoo.cli.run_settings import date_of_run
from moezoo.data.cache import load_data
from moezoo.data.encoder import Encoder
from moezoo.data.examples import Examples
from moezoo.distributed.sync import leaders_first, on_rank_zero
from moezoo.distributed.world import World
from moezoo.errors import DivergenceError
from moezoo.hf.source import Source, source_with_base
from moezoo.inference.evaluate import Evaluation, evaluate
from moezoo.load.api import build, make_encoder
from moezoo.load.meta_model import BaseWeights, MetaModel, fetch_weights
from moezoo.nn.decoder import Decoder
from moezoo.plan import placement
from moezoo.plan.costs import Needs
from moezoo.plan.search import Plan
from moezoo.recipe import Recipe, changed


def open_model(name: str, adapter: str | None, recipe: Recipe, world: World) -> MetaModel:
    return open_frozen(partial(source_with_base, name, adapter, recipe.model.name, recipe.model.revision), world)


def open_frozen(open_source: Callable[[], Source], world: World) -> MetaModel:
    return leaders_first(lambda: MetaModel(open_source(), world.device, frozen=True))


def plan_for(
    meta_model: MetaModel,
    recipe: Recipe,
    world: World,
    tokens: int,
    longest: int,
    *,
    answer_tokens: int = 0,
    rows: int = 1,
    is_alone: bool = False,
) -> Plan:
    """Plans the memory for forward passes over so many tokens in all, and for `rows` answers at once on a rank."""
    recipe = changed(recipe, {"model.name": meta_model.source.base.name, "train.compile": False})
    recipe = changed(recipe, {"train.batch_examples": rows * world.size} if answer_tokens else {})
    problem = placement.on_world(meta_model, recipe, world, Needs(answer_tokens=answer_tokens), is_alone=is_alone)
    return placement.choose_plan(replace(problem, largest_step=tokens, longest_example=longest + answer_tokens))


def read_examples(meta_model: MetaModel, files: Sequence[str], recipe: Recipe) -> Examples:
    return leaders_first(partial(read_on_this_rank, meta_model, encoder_for_loss(meta_model, recipe), files, recipe))


def encoder_for_loss(meta_model: MetaModel, recipe: Recipe) -> Encoder:
    return make_encoder(meta_model, recipe, on_rank_zero(partial(date_of_run, meta_model.source)))


def read_on_this_rank(meta_model: MetaModel, encoder: Encoder, files: Sequence[str], recipe: Recipe) -> Examples:
    examples = load_data(files, encoder).examples.for_model(meta_model.model.spec, meta_model.device.type != "cpu")
    encoder.warn_past_context(examples)
    examples.check_fit("train.micro_batch_tokens", recipe.train.micro_batch_tokens)
    return examples


def load(
    meta_model: MetaModel, recipe: Recipe, world: World, plan: Plan, weights: BaseWeights | None = None
) -> Decoder:
    weights = weights or leaders_first(partial(fetch_weights, meta_model))
    recipe = changed(recipe, {"model.quantize": plan.settings.quantize})
    settings, may_compile = plan.settings, recipe.train.compile is not False
    return build(weights, recipe, world, settings.sharding, settings.streaming, may_compile=may_compile)


def loss_of(name: str, model: Decoder, examples: Examples, recipe: Recipe, world: World, plan: Plan) -> Evaluation:
    share = recipe.train.share_prefixes
    result = evaluate(model, examples, world, plan.settings.pass_limit, share=share)
    if not math.isfinite(result.loss):
        raise DivergenceError(f"The loss of {name} is not finite ({result.loss}). Its weights may be damaged.")
    return result
