"""Tries a stored model with the trainer's own device, dtype and template, for `moezoo eval` and `moezoo generate`."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import torch

from moezoo.data.cache import load_data
from moezoo.errors import DivergenceError
from moezoo.generation import Sampling, decode, prompts
from moezoo.loading import Blueprint
from moezoo.nn.decoder import Decoder
from moezoo.parallel.devices import pick_device
from moezoo.parallel.sharding import Sharding, choose_sharding
from moezoo.parallel.world import World, joined
from moezoo.ranks import leaders_first
from moezoo.recipe import ParallelSettings, Recipe
from moezoo.training import choices
from moezoo.training.evaluation import Evaluation, evaluate
from moezoo.training.fit import check_fit
from moezoo.training.setup import build, make_encoder
from moezoo.weights.capacity import explain_out_of_memory
from moezoo.weights.source import rebased


def evaluate_file(name: str, adapter: str | None, files: Sequence[str], recipe: Recipe) -> Evaluation:
    with joined(recipe.model.device, needs_group=recipe.parallel.offload) as world, explain_out_of_memory():
        blueprint, sharding = _frozen(name, adapter, recipe, world)
        examples = leaders_first(partial(load_data, files, make_encoder(blueprint, recipe))).examples
        micro_batch_tokens = choices.micro_batch_tokens(recipe, world.device, examples)
        result = evaluate(_load(blueprint, recipe, world, sharding), examples, world, micro_batch_tokens)
    if not math.isfinite(result.loss):
        raise DivergenceError(f"The loss of {name} is not finite ({result.loss}). Its weights may be damaged.")
    return result


def answer(
    name: str, adapter: str | None, prompt: str, recipe: Recipe, sampling: Sampling, *, max_new_tokens: int, raw: bool
) -> Iterator[str]:
    """Yields the text as it comes."""
    world, recipe = World(pick_device(recipe.model.device)), recipe.model_copy(update={"parallel": ParallelSettings()})
    blueprint, sharding = _frozen(name, adapter, recipe, world)
    tokenizer = make_encoder(blueprint, recipe).tokenizer
    if not raw:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
    input_ids = torch.tensor([tokenizer.encode(prompt, add_special_tokens=raw)], dtype=torch.long)
    batch, ids, shown = prompts(blueprint.model, input_ids), [], 0  # checked before the weights load
    for column in islice(decode(_load(blueprint, recipe, world, sharding), batch, sampling), max_new_tokens):
        ids.append(int(column))
        text = tokenizer.decode(ids, skip_special_tokens=True).rstrip("\ufffd")  # a character may take several tokens
        yield text[shown:]
        shown = max(shown, len(text))
    yield tokenizer.decode(ids, skip_special_tokens=True)[shown:]


def _frozen(name: str, adapter: str | None, recipe: Recipe, world: World) -> tuple[Blueprint, Sharding]:
    blueprint = leaders_first(lambda: Blueprint(rebased(name, adapter, recipe.model.name), world.device))
    blueprint.model.requires_grad_(False)
    blueprint.model.may_compile = recipe.train.compile is not False
    sharding = choose_sharding(recipe.parallel, blueprint.model.spec, world)
    check_fit(blueprint, recipe, world, sharding)
    return blueprint, sharding


def _load(blueprint: Blueprint, recipe: Recipe, world: World, sharding: Sharding) -> Decoder:
    leaders_first(blueprint.fetch)
    return build(blueprint, recipe, world, sharding)
