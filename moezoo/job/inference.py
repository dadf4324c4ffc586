"""Runs a stored model for `moezoo eval` and `routing`, with the trainer's device, dtype and template."""

import gc
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from moezoo.data.examples import Examples
from moezoo.errors import DivergenceError, UsageError
from moezoo.inference import routing
from moezoo.inference.evaluation import Evaluation, evaluate
from moezoo.job.stored import frozen, load, open_model, plan_for, read_examples
from moezoo.loading.blueprint import Blueprint, Vocabulary
from moezoo.nn.decoder import Decoder
from moezoo.parallel.world import World, joined
from moezoo.planning.advice import after_running_out
from moezoo.planning.search import Plan
from moezoo.recipe import Recipe
from moezoo.tokenizer.added_tokens import tokens_beyond
from moezoo.weights.capacity import explain_out_of_memory
from moezoo.weights.source import Source


def evaluate_file(name: str, adapter: str | None, files: Sequence[str], recipe: Recipe) -> Evaluation:
    with joined(recipe.model.device, needs_group=recipe.parallel.offload) as world:
        blueprint = open_model(name, adapter, recipe, world)
        examples = read_examples(blueprint, files, recipe)
        plan = plan_for(blueprint, recipe, world, examples.tokens)
        with explain_out_of_memory(partial(after_running_out, plan)):
            return loss_of(name, load(blueprint, recipe, world, plan), examples, recipe, world, plan)


def loss_of(name: str, model: Decoder, examples: Examples, recipe: Recipe, world: World, plan: Plan) -> Evaluation:
    share = recipe.train.share_prefixes
    result = evaluate(model, examples, world, plan.settings.micro_batch_tokens, share=share)
    if not math.isfinite(result.loss):
        raise DivergenceError(f"The loss of {name} is not finite ({result.loss}). Its weights may be damaged.")
    return result


def route_file(
    name: str, adapter: str | None, other: str | None, files: Sequence[str], recipe: Recipe
) -> list[dict[str, Any]]:
    """Returns routing statistics for each MoE layer. Drift is against `other`, or else an adapter's base."""
    with joined(recipe.model.device, needs_group=recipe.parallel.offload) as world:
        blueprints = [open_model(name, adapter, recipe, world)]
        source = blueprints[0].source
        if not blueprints[0].model.moes:
            raise UsageError(f"{name} is a dense model, so it has no routing to show. See moezoo models for MoEs.")
        if compares := bool(other or source.adapter):
            open_other = partial(Source, other) if other else source.without_adapter
            blueprints.append(_comparable(blueprints[0], frozen(open_other, world)))
        examples, usages = read_examples(blueprints[0], files, recipe), []
        plan = plan_for(blueprints[0], recipe, world, examples.tokens)
        tokens, share = plan.settings.micro_batch_tokens, recipe.train.share_prefixes
        with explain_out_of_memory(partial(after_running_out, plan)):
            while blueprints:
                model = load(blueprints.pop(0), recipe, world, plan)
                usages.append(routing.measure(model, examples, world, tokens, choices=compares, share=share))
                del model  # one is in memory at a time
                gc.collect()
        return routing.entries(usages[0], routing.drift(usages[0], usages[1], world) if compares else None)


def _comparable(one: Blueprint, other: Blueprint) -> Blueprint:
    """Returns `other` with rows for the tokens that only `one` has, as the tokenizer of `one` serves both."""
    routers = [
        {n: (moe.router.spec.experts, moe.router.spec.top_k) for n, moe in b.model.moes.items()} for b in (one, other)
    ]
    if routers[0] != routers[1]:
        raise UsageError(f"{other.source.base.name} does not have the same layers of experts, so nothing compares.")
    new = tokens_beyond(one.files, other.files, other.source.base.name)
    return Blueprint(other.source, other.device, Vocabulary(new=new, size=one.model.spec.vocab_size), frozen=True)
