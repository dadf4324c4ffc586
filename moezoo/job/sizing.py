"""Tells the planner what a run's data asks of it. `train` and `plan` share this, so that they give one verdict."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from glob import glob
from pathlib import Path

import torch

from moezoo.data.batching import USUAL_PROMPTS, Step, plan_steps, with_batch
from moezoo.data.cache import Data
from moezoo.data.encoder import Encoder
from moezoo.data.examples import Examples
from moezoo.data.mixture import drawn
from moezoo.data.prompts import each_prompt
from moezoo.errors import UsageError
from moezoo.inference.metrics import BUILT_IN
from moezoo.inference.rewards import Rewards, reward_path
from moezoo.job.choices import check_together
from moezoo.job.datasets import read_datasets
from moezoo.loading.blueprint import Blueprint
from moezoo.loading.building import make_encoder
from moezoo.methods.added_tokens import extended_vocabulary
from moezoo.planning.search import Problem
from moezoo.recipe import Recipe, data_files, value_of
from moezoo.tokenizer.tokenizer import chosen_template
from moezoo.weights.source import Source


def with_data(
    problem: Problem,
    sets: Sequence[tuple[Data, Examples]],
    first_epoch: Examples,
    draw: Callable[[int], Examples],
    *,
    is_resumed: bool = False,
) -> tuple[Problem, list[Step]]:
    """Returns the problem with its batch chosen, and the run's steps. `sets` are all that it trains or evaluates on."""
    train, answer = problem.recipe.train, problem.answer_tokens
    shares = bool(train.share_prefixes) and not value_of(problem.recipe, "lora.dropout")
    if not (train.batch_examples or is_resumed):  # the default batch gives a longer example a step of its own
        sets[0][1].check_fit("train.batch_tokens", train.batch_tokens)
    for _, examples in sets:
        examples.check_fit("train.micro_batch_tokens", train.micro_batch_tokens, shares, answer)
    data, examples = max(sets, key=lambda each: each[1].longest(shares))
    steps = plan_steps(first_epoch, train := with_batch(train, first_epoch), draw)
    longest = examples.longest(shares) + answer
    return replace(
        problem,
        recipe=problem.recipe.model_copy(update={"train": train}),
        longest_example=longest,
        longest_record=data.longest_record(examples, shares),
        largest_step=max(longest, *(problem.with_answers(step.tokens, len(step.examples)) for step in steps)),
    ), steps


def as_train_would(problem: Problem) -> Problem:
    """Checks a plan's settings against the recipe's data if that is on this machine, or else against its length."""
    recipe = problem.recipe
    check_together(recipe)
    if recipe.data.template != "auto":
        chosen_template(recipe.data.template)
    reward_files = [reward_path(name) for name in value_of(recipe, "grpo.reward") or () if name not in BUILT_IN]
    files = [*data_files(recipe.data.train), *data_files(recipe.data.eval)]
    if recipe.data.train and all(_is_here(file.path) for file in files):
        data, examples, held_out, eval_data = read_datasets(recipe, _encoder(recipe))
        examples, held_out = (
            each.for_model(problem.work.spec, problem.machine.is_gpu) for each in (examples, held_out)
        )
        if recipe.grpo and not reward_files:  # which only `train` may run
            Rewards(recipe.grpo.reward).check(each_prompt(examples, held_out))
        draw = partial(drawn, data, examples, recipe.train.seed)
        return with_data(problem, [(data, examples), (eval_data or data, held_out)], draw(0), draw)[0]
    if recipe.data.max_length != "auto":
        needed = {"train.micro_batch_tokens": problem.longest}
        if not recipe.train.batch_examples:
            needed["train.batch_tokens"] = problem.longest - problem.answer_tokens
        for key, tokens in needed.items():
            if isinstance(given := value_of(recipe, key), int) and given < tokens:
                raise UsageError(
                    f"{key} is {given}, but with data.max_length = {recipe.data.max_length} one example can need "
                    f"{tokens} tokens. Raise it, or leave it out. To plan for your own data, set data.train."
                )
    return problem.given(
        {"train.batch_examples": USUAL_PROMPTS} if recipe.grpo and recipe.train.has_default_batch else {}
    )


def _encoder(recipe: Recipe) -> Encoder:
    source = Source(recipe.model.name or "", revision=recipe.model.revision)
    return make_encoder(Blueprint(source, torch.device("cpu"), extended_vocabulary(source, recipe.model)), recipe)


def _is_here(name: str) -> bool:
    path = Path(name).expanduser()
    return path.exists() or bool(glob(str(path), recursive=True))  # noqa: PTH207
