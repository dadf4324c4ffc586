"""Runs a stored model for `moezoo eval`, `routing` and `generate`, with the trainer's device, dtype and template."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from moezoo.data.cache import load_data
from moezoo.data.examples import Examples
from moezoo.errors import DivergenceError, UsageError
from moezoo.inference import routing
from moezoo.inference.evaluation import Evaluation, evaluate
from moezoo.inference.generation import Sampling, decode, unpadded
from moezoo.loading.base_weights import fetch_weights
from moezoo.loading.blueprint import Blueprint, Vocabulary
from moezoo.loading.building import build, make_encoder
from moezoo.nn.decoder import Decoder
from moezoo.parallel.devices import pick_device
from moezoo.parallel.world import World, joined
from moezoo.planning import placement
from moezoo.planning.advice import after_running_out
from moezoo.planning.search import Plan
from moezoo.ranks import leaders_first
from moezoo.recipe import ParallelSettings, Recipe, changed
from moezoo.tokenizer.added_tokens import tokens_beyond
from moezoo.weights.capacity import explain_out_of_memory
from moezoo.weights.repository import CONFIG
from moezoo.weights.source import Source, source_with_base
from moezoo.weights.stopping import GENERATION_CONFIG, generation_config, stop_tokens


def evaluate_file(name: str, adapter: str | None, files: Sequence[str], recipe: Recipe) -> Evaluation:
    with joined(recipe.model.device, needs_group=recipe.parallel.offload) as world:
        blueprint = _frozen(partial(source_with_base, name, adapter, recipe.model.name, recipe.model.revision), world)
        examples = _examples(blueprint, files, recipe)
        plan = _plan(blueprint, recipe, world, examples.tokens)
        with explain_out_of_memory(partial(after_running_out, plan)):
            model, share = _load(blueprint, recipe, world, plan), recipe.train.share_prefixes
            result = evaluate(model, examples, world, plan.settings.micro_batch_tokens, share=share)
    if not math.isfinite(result.loss):
        raise DivergenceError(f"The loss of {name} is not finite ({result.loss}). Its weights may be damaged.")
    return result


def route_file(
    name: str, adapter: str | None, other: str | None, files: Sequence[str], recipe: Recipe
) -> list[dict[str, Any]]:
    """Returns routing statistics for each MoE layer. Drift is against `other`, or else an adapter's base."""
    with joined(recipe.model.device, needs_group=recipe.parallel.offload) as world:
        blueprints = [
            _frozen(partial(source_with_base, name, adapter, recipe.model.name, recipe.model.revision), world)
        ]
        source = blueprints[0].source
        if not blueprints[0].model.moes:
            raise UsageError(f"{name} is a dense model, so it has no routing to show. See moezoo models for MoEs.")
        if compares := bool(other or source.adapter):
            open_other = partial(Source, other) if other else source.without_adapter
            blueprints.append(_comparable(blueprints[0], _frozen(open_other, world)))
        examples, usages = _examples(blueprints[0], files, recipe), []
        plan = _plan(blueprints[0], recipe, world, examples.tokens)
        tokens, share = plan.settings.micro_batch_tokens, recipe.train.share_prefixes
        with explain_out_of_memory(partial(after_running_out, plan)):
            while blueprints:
                model = _load(blueprints.pop(0), recipe, world, plan)
                usages.append(routing.measure(model, examples, world, tokens, choices=compares, share=share))
                del model  # one is in memory at a time
                gc.collect()
        return routing.entries(usages[0], routing.drift(usages[0], usages[1], world) if compares else None)


def answer(
    name: str, adapter: str | None, prompt: str, recipe: Recipe, sampling: Sampling, *, max_new_tokens: int, raw: bool
) -> Iterator[str]:
    """Yields a model's answer to a prompt, a piece at a time."""
    world, recipe = World(pick_device(recipe.model.device)), recipe.model_copy(update={"parallel": ParallelSettings()})
    blueprint = _frozen(partial(source_with_base, name, adapter, recipe.model.name, recipe.model.revision), world)
    encoder, config = make_encoder(blueprint, recipe), blueprint.source.base.json(CONFIG)
    tokenizer, stops = encoder.tokenizer, stop_tokens(generation_config(blueprint.files, config))
    if not raw:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        if GENERATION_CONFIG not in blueprint.files and (end := encoder.chat.end_of_turn) is not None:
            stops.append(end)  # config.json often names only the end of a document, or no token at all
    input_ids = torch.tensor([tokenizer.encode(prompt, add_special_tokens=raw)], dtype=torch.long)
    prompts, ids, shown = unpadded(blueprint.model, input_ids), [], 0  # checked before the weights load
    plan = _plan(blueprint, recipe, world, len(prompts[0]), is_alone=True)
    with explain_out_of_memory(lambda: "Try --set model.quantize=nf4, a shorter prompt, or fewer --max-new-tokens."):
        model = _load(blueprint, recipe, world, plan)
        for token in decode(model, prompts, sampling, max_new_tokens=max_new_tokens, stops=stops):
            ids.append(token.id)
            text = tokenizer.decode(ids, skip_special_tokens=True).rstrip("\ufffd")  # a character may take several
            yield text[shown:]
            shown = max(shown, len(text))
    yield tokenizer.decode(ids, skip_special_tokens=True)[shown:]


def _frozen(open_source: Callable[[], Source], world: World) -> Blueprint:
    return leaders_first(lambda: Blueprint(open_source(), world.device, frozen=True))


def _comparable(one: Blueprint, other: Blueprint) -> Blueprint:
    """Returns `other` with rows for the tokens that only `one` has, as the tokenizer of `one` serves both."""
    routers = [
        {n: (moe.router.spec.experts, moe.router.spec.top_k) for n, moe in b.model.moes.items()} for b in (one, other)
    ]
    if routers[0] != routers[1]:
        raise UsageError(f"{other.source.base.name} does not have the same layers of experts, so nothing compares.")
    new = tokens_beyond(one.files, other.files, other.source.base.name)
    return Blueprint(other.source, other.device, Vocabulary(new=new, size=one.model.spec.vocab_size), frozen=True)


def _plan(blueprint: Blueprint, recipe: Recipe, world: World, tokens: int, *, is_alone: bool = False) -> Plan:
    recipe = changed(recipe, {"model.name": blueprint.source.base.name, "train.compile": False})  # no block is compiled
    problem = placement.on_world(blueprint, recipe, world, is_alone=is_alone)
    return placement.choose_plan(replace(problem, largest_step=tokens))


def _examples(blueprint: Blueprint, files: Sequence[str], recipe: Recipe) -> Examples:
    encoder = make_encoder(blueprint, recipe)
    examples = leaders_first(partial(load_data, files, encoder)).examples
    encoder.warn_past_context(examples)
    examples.check_fit("train.micro_batch_tokens", recipe.train.micro_batch_tokens)
    return examples


def _load(blueprint: Blueprint, recipe: Recipe, world: World, plan: Plan) -> Decoder:
    weights = leaders_first(partial(fetch_weights, blueprint))
    recipe = changed(recipe, {"model.quantize": plan.settings.quantize})
    return build(weights, recipe, world, plan.settings.sharding, may_compile=recipe.train.compile is not False)
