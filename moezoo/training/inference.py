"""Tries a stored model with the trainer's own device, dtype and template, for `moezoo eval` and `moezoo generate`."""

import math

import torch

from moezoo.errors import DivergenceError
from moezoo.generation import generate
from moezoo.loading import Blueprint
from moezoo.nn.batch import unpad
from moezoo.parallel.devices import pick_device
from moezoo.parallel.world import World, joined
from moezoo.recipe import Recipe
from moezoo.training import choices
from moezoo.training.evaluation import Evaluation, evaluate
from moezoo.training.setup import check_fit, load_weights, make_encoder
from moezoo.weights.capacity import explain_out_of_memory
from moezoo.weights.source import rebased


def evaluate_file(name: str, adapter: str | None, file: str, recipe: Recipe) -> Evaluation:
    with joined(recipe.model.device) as world, explain_out_of_memory():
        blueprint = _frozen(name, adapter, recipe, world)
        examples = make_encoder(blueprint, recipe).read(file)
        micro_batch_tokens = choices.micro_batch_tokens(recipe, world.device, examples)
        result = evaluate(load_weights(blueprint, recipe, world), examples, world, micro_batch_tokens)
    if not math.isfinite(result.loss):
        raise DivergenceError(f"The loss of {name} is not finite ({result.loss}). Its weights may be damaged.")
    return result


def answer(name: str, adapter: str | None, prompt: str, recipe: Recipe, *, max_new_tokens: int, raw: bool) -> str:
    world = World(pick_device(recipe.model.device))
    blueprint = _frozen(name, adapter, recipe, world)
    tokenizer = make_encoder(blueprint, recipe).tokenizer
    if not raw:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
    input_ids = torch.tensor([tokenizer.encode(prompt, add_special_tokens=raw)], dtype=torch.long)
    unpad(blueprint.model.spec.vocab_size, input_ids)  # checks the ids before the weights load
    output_ids = generate(load_weights(blueprint, recipe, world), input_ids, max_new_tokens=max_new_tokens)
    return tokenizer.decode(output_ids[0, input_ids.shape[1] :].tolist(), skip_special_tokens=True)


def _frozen(name: str, adapter: str | None, recipe: Recipe, world: World) -> Blueprint:
    blueprint = Blueprint(rebased(name, adapter, recipe.model.name), world.device)
    blueprint.model.requires_grad_(False)
    blueprint.model.may_compile = recipe.train.compile is not False
    check_fit(blueprint, recipe, world)
    return blueprint
