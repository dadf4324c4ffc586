"""Resolves the `auto` settings that the planner does not, and states the planner's problem for `train` and `plan`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from glob import glob
from pathlib import Path

import torch

from moezoo.console import say
from moezoo.data.batching import Step, drawn, plan_steps, with_batch
from moezoo.data.cache import Data
from moezoo.data.examples import Examples
from moezoo.data.prompts import each_prompt
from moezoo.distributed.sync import on_rank_zero
from moezoo.distributed.world import pick_device
from moezoo.errors import ResourceError, UsageError
from moezoo.hf.source import Source
from moezoo.hf.tensors import dtype_name
from moezoo.inference.matching import BUILT_IN
from moezoo.inference.rewards import Rewards, reward_path
from moezoo.kernels.compile import missing_compiler
from moezoo.load.api import compute_dtype, make_encoder
from moezoo.load.meta_model import MetaModel, Vocabulary
from moezoo.methods import extended_vocabulary, method_for, trainable_meta_model
from moezoo.nn.decoder import Decoder
from moezoo.plan import machine as machines
from moezoo.plan.placement import on_machine
from moezoo.plan.search import Problem
from moezoo.recipe import BATCH_KEYS, Recipe, Share, changed, data_files, value_of
from moezoo.tokenizer.tokenizer import chosen_template
from moezoo.train.datasets import read_datasets
from moezoo.train.objectives import objective_for
from moezoo.train.teacher import open_teacher


def resolved(recipe: Recipe, model: Decoder, device: torch.device, earlier: Recipe | None) -> Recipe:
    """Returns the recipe with a value for each `auto` that bears on the result. A resumed run keeps its own."""
    dtype = dtype_name(compute_dtype(earlier if earlier and recipe.model.dtype == "auto" else recipe, device))
    weight = recipe.train.balance_weight
    if weight == "auto":
        routers_train = any(each.requires_grad for moe in model.moes.values() for each in moe.router.parameters())
        weight = model.spec.balance.weight if routers_train else 0.0
    values = {"train.balance_weight": weight, "train.share_prefixes": _share_prefixes(recipe)}
    if earlier and recipe.train.has_default_batch:  # a new run's is chosen once its data is read
        values |= {key: value_of(earlier, key) for key in BATCH_KEYS}
    return changed(recipe, {"model.dtype": on_rank_zero(lambda: dtype), **values})


def _share_prefixes(recipe: Recipe) -> Share:
    return False if method_for(recipe).has_dropout else recipe.train.share_prefixes


def check_together(recipe: Recipe) -> None:
    """Refuses settings with which no data and no machine could train."""
    for key in ("train.patience", "train.eval_at_start", "output.best"):
        if value_of(recipe, key) and not (recipe.data.eval or recipe.data.eval_fraction):
            raise UsageError(f"{key} needs held-out data. Set data.eval or data.eval_fraction.")


def compiles(recipe: Recipe, device: torch.device) -> bool:
    if recipe.train.compile is False:
        return False
    if missing := missing_compiler(device.type):
        if recipe.train.compile is True:
            raise ResourceError(f"train.compile is true, but {missing}. Install it, or use --set train.compile=false.")
        say(f"Running eagerly, without torch.compile: {missing}.")
    return not missing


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
    shares = bool(_share_prefixes(problem.recipe))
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
        step_examples=sum(len(step.examples) for step in steps) / len(steps),
    ), steps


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
    machine = machine.within(recipe.train.max_memory_gib)
    tokens = (*recipe.model.add_tokens, *recipe.model.add_special_tokens)
    vocabulary = Vocabulary(named=dict.fromkeys(tokens, 0))  # no tokenizer is read, and any row costs the same
    source = Source(recipe.model.name, revision=recipe.model.revision)
    meta_model, recipe = trainable_meta_model(source, torch.device("meta"), vocabulary, recipe)
    needs = objective_for(recipe).needs(recipe)
    teacher = open_teacher(needs.teacher, meta_model) if needs.teacher else None
    return on_machine(meta_model, recipe, machine, needs, teacher)


def as_train_would(problem: Problem) -> Problem:
    """Checks a plan's settings against the recipe's data if that is on this machine, or else against its length."""
    recipe, needs = problem.recipe, problem.cost.objective
    check_together(recipe)
    if recipe.data.template != "auto":
        chosen_template(recipe.data.template)
    reward_files = [reward_path(name) for name in needs.rewards if name not in BUILT_IN]
    files = [*data_files(recipe.data.train), *data_files(recipe.data.eval)]
    if recipe.data.train and all(_is_here(file.path) for file in files):
        source = Source(recipe.model.name or "", revision=recipe.model.revision)
        meta_model = MetaModel(source, torch.device("cpu"), extended_vocabulary(source, recipe.model))
        if needs.teacher:
            open_teacher(needs.teacher, meta_model)
        data, examples, held_out, eval_data = read_datasets(recipe, make_encoder(meta_model, recipe))
        examples, held_out = (
            each.for_model(problem.cost.spec, problem.machine.is_gpu) for each in (examples, held_out)
        )
        if recipe.grpo and not (reward_files or recipe.grpo.environment):  # which only `train` may run
            Rewards(needs.rewards).check(each_prompt(examples, held_out))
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
    if needs.batch_examples and recipe.train.has_default_batch:
        return problem.given({"train.batch_examples": needs.batch_examples})
    return problem


def _is_here(name: str) -> bool:
    path = Path(name).expanduser()
    return path.exists() or bool(glob(str(path), recursive=True))  # noqa: PTH207
