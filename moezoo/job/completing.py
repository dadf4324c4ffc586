"""Answers the records of some files in batches, to write the answers or to score them."""

import hashlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, redirect_stdout
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

from moezoo.console import progress, say, warn
from moezoo.data.cache import load_data
from moezoo.data.encoder import Encoder
from moezoo.data.examples import Examples
from moezoo.data.prompts import Prompt, PromptEncoder, each_prompt, prompts_in
from moezoo.data.replies import Parser
from moezoo.errors import DataError, RewardError, counted
from moezoo.experts import few
from moezoo.inference.evaluation import Evaluation
from moezoo.inference.generation import Sampling, decode
from moezoo.inference.rewards import Answer, Rewards
from moezoo.job.answer_file import AnswerFile
from moezoo.job.answering import stops_of
from moezoo.job.inference import loss_of
from moezoo.job.stored import encoder_for_loss, load, open_model, plan_for, read_on_this_rank
from moezoo.loading.base_weights import BaseWeights, fetch_weights
from moezoo.loading.blueprint import Blueprint
from moezoo.loading.building import make_encoder
from moezoo.nn.decoder import Decoder
from moezoo.parallel.fsdp import gathered_whole
from moezoo.parallel.world import World, joined
from moezoo.planning.search import Plan
from moezoo.ranks import exchange, leaders_first, on_first_rank
from moezoo.recipe import Recipe
from moezoo.weights.capacity import explain_out_of_memory
from moezoo.weights.repository import ADAPTER_CONFIG
from moezoo.weights.source import adapter_file

_CACHED_TOKENS = 2**15  # over all rows, unless the user chooses the batch
_BATCHES_A_ROUND = 16  # at the end of a round, rows stand idle until the last has finished


@dataclass(frozen=True)
class Request:
    name: str
    adapter: str | None
    files: Sequence[str]
    recipe: Recipe
    max_new_tokens: int
    batch: int | None


class Score(NamedTuple):
    mean: float
    records: int  # that the metric applies to
    evaluation: Evaluation | None  # if the records are also examples to learn


def write_answers(request: Request, sampling: Sampling, path: Path) -> None:
    recipe = request.recipe
    with joined(recipe.model.device, needs_group=recipe.parallel.offload) as world, ExitStack() as stack:
        file = AnswerFile(path)
        started = on_first_rank(lambda: stack.enter_context(file.claimed()))
        blueprint = open_model(request.name, request.adapter, recipe, world)
        questions = _Questions(request, blueprint, world, started)
        examples, plan = questions.examples, plan_for(blueprint, recipe, world, questions.examples.tokens)
        weights = leaders_first(partial(fetch_weights, blueprint))
        causes = on_first_rank(lambda: _causes(request, weights, sampling) | {"the prompts": questions.digest})
        done = on_first_rank(lambda: file.begin(causes, each_prompt(examples), len(examples)))
        with _explaining():
            model = load(blueprint, recipe, world, plan, weights)
            for answers in questions.answered(model, plan, sampling, done, at_once=True):
                on_first_rank(partial(file.write, answers))
    say(f"wrote {counted(len(examples), 'answer')} to {path}")


def _causes(request: Request, weights: BaseWeights, sampling: Sampling) -> dict[str, Any]:
    """Returns what answers depend on beside their prompts, by the names that a message gives them."""
    model, hashes = request.recipe.model, list[Any]([weights.files.digest()])
    if adapter := weights.blueprint.source.adapter:
        with adapter_file(adapter).open("rb") as file:
            hashes += [hashlib.file_digest(file, "sha256").hexdigest(), adapter.json(ADAPTER_CONFIG)]
    options = asdict(sampling) | {"max_new_tokens": request.max_new_tokens}
    flags = {f"--{name.replace('_', '-')}": value for name, value in options.items()}
    return {"the model": hashes, "model.dtype": model.dtype, "model.quantize": model.quantize, **flags}


def score_answers(request: Request, metric: str, for_loss: Recipe) -> Score:
    recipe, values = request.recipe, []
    with joined(recipe.model.device, needs_group=recipe.parallel.offload) as world, _printing_to_stderr():
        rewards = Rewards(metric)
        blueprint = open_model(request.name, request.adapter, recipe, world)
        questions = _Questions(request, blueprint, world)
        rewards.check(each_prompt(questions.examples))
        examples = leaders_first(partial(_examples_if_any, blueprint, encoder_for_loss(blueprint, for_loss), request))
        plan = plan_for(blueprint, recipe, world, max(questions.examples.tokens, examples.tokens if examples else 0))
        with _explaining():
            model = load(blueprint, recipe, world, plan)
            evaluation = loss_of(request.name, model, examples, recipe, world, plan) if examples else None
            for answers in questions.answered(model, plan, Sampling()):
                values += on_first_rank(partial(rewards.score, answers))
    if not (scored := [value for value in values if value is not None]):
        raise RewardError(f"{metric} returned None for every record, so there is no score.")
    if missing := len(values) - len(scored):
        warn(f"{metric} returned None for {missing:,} of {len(values):,} records, which the score leaves out.")
    return Score(fmean(scored), len(scored), evaluation)


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Keeps what the user's function and its child processes print out of the figures."""
    stdout, saved = sys.stdout, os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _examples_if_any(blueprint: Blueprint, encoder: Encoder, request: Request) -> Examples | None:
    try:
        return read_on_this_rank(blueprint, encoder, request.files, request.recipe)
    except DataError as error:
        say(f"No loss is measured, as training would refuse these records: {str(error).splitlines()[0]}")
        return None


class _Questions:
    """Holds the prompts of some files. With several ranks, each answers a share, and all get every answer."""

    def __init__(self, request: Request, blueprint: Blueprint, world: World, now: datetime | None = None) -> None:
        encoder = PromptEncoder.like(make_encoder(blueprint, request.recipe, now))
        data = leaders_first(partial(load_data, request.files, encoder))
        encoder.warn_past_context(data.examples)
        self.examples, self.digest = data.examples, data.digest
        self._stops = stops_of(blueprint, encoder, is_chat=data.report.has_chats)
        self._parser = Parser(encoder.tokenizer, encoder.files, self._stops)
        self._world, self._limit = world, request.max_new_tokens
        fitting = max(1, _CACHED_TOKENS // (data.examples.longest() + self._limit))
        self._rows = min(request.batch or fitting, few.MOST_ON_GPU)

    def answered(
        self, model: Decoder, plan: Plan, sampling: Sampling, done: int = 0, *, at_once: bool = False
    ) -> Iterator[list[Answer]]:
        """Yields the answers after the first `done`, in order: a round at a time, or `at_once` as they are finished."""
        ranks, total, cut, unanswered = self._world.size, len(self.examples), 0, 0
        batch = self._rows * ranks
        size = batch * (1 if at_once and ranks > 1 else _BATCHES_A_ROUND)  # ranks can meet only between rounds
        gathers = plan.has_room_to_gather(self._rows, self.examples.longest() + self._limit)
        with gathered_whole(model) if gathers else nullcontext(), progress("generating", total - done) as advance:
            for start in range(done, total, size):
                prompts, ended, given = prompts_in(self.examples[start : start + size]), dict[int, list[int]](), 0
                for number, ids in self._ended(model, sampling, prompts, start, at_once):
                    ended[number], count = ids, min(start + (len(ended) + 1) * ranks, total)
                    advance(ranks, "" if len(ended) % self._rows else f"answered {count:,} of {total:,}")
                    while at_once and ranks == 1 and given in ended:
                        yield [Answer.of(prompts[given], ended[given], self._parser)]
                        given += 1
                for others in exchange(ended):
                    ended |= others
                answers = [Answer.of(prompt, ended[number], self._parser) for number, prompt in enumerate(prompts)]
                for reply in (each.reply for each in answers if each.ids[-1] not in self._stops):
                    cut, unanswered = cut + 1, unanswered + (bool(reply.reasoning) and not reply.content)
                yield answers[given:]
        if cut:
            inside = f", {unanswered:,} of them inside their reasoning" * bool(unanswered)
            total -= done
            warn(f"{cut:,} of {total:,} answers were cut at {self._limit:,} tokens{inside}. Raise --max-new-tokens.")

    def _ended(
        self, model: Decoder, sampling: Sampling, prompts: list[Prompt], start: int, in_order: bool
    ) -> Iterator[tuple[int, list[int]]]:
        """Yields each of this rank's answers as it ends, after its place among the prompts."""
        numbers, draws = range(self._world.rank, len(prompts), self._world.size), None
        if sampling.temperature:  # a record's draws follow from its place, so that a stop or a batch changes none
            seeds = [None if sampling.seed is None else (sampling.seed, start + number) for number in numbers]
            draws = torch.from_numpy(np.array([np.random.default_rng(seed).random(self._limit) for seed in seeds]))
        own, answers = [prompts[number].ids for number in numbers], [list[int]() for _ in numbers]
        limits: dict[str, Any] = {"max_new_tokens": self._limit, "stops": self._stops, "rows": self._rows}
        for token in decode(model, own, sampling, draws=draws, in_order=in_order, **limits):
            (ids := answers[token.prompt]).append(token.id)
            if token.id in self._stops or len(ids) == self._limit:
                yield numbers[token.prompt], ids


def _explaining() -> AbstractContextManager[None]:
    return explain_out_of_memory(lambda: "Try a smaller --batch, fewer --max-new-tokens, or --set model.quantize=nf4.")
