"""Measures stored models on some files."""

from collections.abc import Sequence
from functools import partial

from moezoo.cli.sources import load, loss_of, open_model, plan_for, read_examples
from moezoo.distributed.memory import explain_out_of_memory
from moezoo.distributed.world import joined_for
from moezoo.inference.evaluate import Evaluation
from moezoo.plan.advice import after_running_out
from moezoo.recipe import Recipe


def evaluate_file(name: str, adapter: str | None, files: Sequence[str], recipe: Recipe) -> Evaluation:
    with joined_for(recipe) as world:
        meta_model = open_model(name, adapter, recipe, world)
        examples = read_examples(meta_model, files, recipe)
        plan = plan_for(meta_model, recipe, world, examples.tokens, examples.longest())
        with explain_out_of_memory(partial(after_running_out, plan)):
            return loss_of(name, load(meta_model, recipe, world, plan), examples, recipe, world, plan)
