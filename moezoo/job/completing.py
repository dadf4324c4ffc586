"""Answers the records of some files in batches, to write the answers or to score them."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from moezoo.console import progress, say, warn
from moezoo.data.cache import load_data
from moezoo.data.encoder import Encoder
from moezoo.data.examples import Examples
from moezoo.data.prompts import Prompt, PromptEncoder, prompts_in
from moezoo.errors import DataError, RewardError, counted
from moezoo.experts import few
from moezoo.inference.evaluation import Evaluation
from moezoo.inference.generation import Sampling, decode
from moezoo.inference.rewards import Answer, Rewards
from moezoo.job.answer_file import AnswerFile
from moezoo.job.answering import stops_of
from moezoo.job.inference import loss_of
from moezoo.job.stored import load, open_model, plan_for, read_on_this_rank
from moezoo.loading.blueprint import Blueprint
from moezoo.loading.building import make_encoder
from moezoo.nn.decoder import Decoder
from moezoo.parallel.world import World, joined
from moezoo.ranks import exchange, leaders_first, on_first_rank
from moezoo.recipe import Recipe
from moezoo.weights.capacity import explain_out_of_memory

_CACHED_TOKENS = 2**15  # over all rows, unless the user chooses the batch
_BATCHES_A_ROUND = 16  # a round's answers are kept together. At its end, rows stand idle until the last has finished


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
        on_first_rank(lambda: stack.enter_context(file))
        blueprint = open_model(request.name, request.adapter, recipe, world)
        questions = _Questions(request, blueprint, world)
        plan, file.expected = plan_for(blueprint, recipe, world, questions.tokens), len(questions.prompts)
        with _explaining():
            for answers in questions.answered(load(blueprint, recipe, world, plan), sampling):
                on_first_rank(partial(file.write, answers))
    say(f"wrote {counted(file.expected, 'answer')} to {path}")


def score_answers(request: Request, metric: str) -> Score:
    recipe, values = request.recipe, []
    # What the user's function prints must not end up in the JSON.
    with joined(recipe.model.device, needs_group=recipe.parallel.offload) as world, redirect_stdout(sys.stderr):
        rewards = Rewards(metric)
        blueprint = open_model(request.name, request.adapter, recipe, world)
        questions = _Questions(request, blueprint, world)
        rewards.check(questions.prompts)
        examples = leaders_first(partial(_examples_if_any, make_encoder(blueprint, recipe), request))
        plan = plan_for(blueprint, recipe, world, max(questions.tokens, examples.tokens if examples else 0))
        with _explaining():
            model = load(blueprint, recipe, world, plan)
            evaluation = loss_of(request.name, model, examples, recipe, world, plan) if examples else None
            for answers in questions.answered(model, Sampling()):
                values += on_first_rank(partial(rewards.score, answers))
    if not (scored := [value for value in values if value is not None]):
        raise RewardError(f"{metric} returned None for every record, so there is no score.")
    if missing := len(values) - len(scored):
        warn(f"{metric} returned None for {missing:,} of {len(values):,} records, which the score leaves out.")
    return Score(fmean(scored), len(scored), evaluation)


def _examples_if_any(encoder: Encoder, request: Request) -> Examples | None:
    try:
        return read_on_this_rank(encoder, request.files, request.recipe)
    except DataError as error:
        say(f"No loss is measured, as training would refuse these records: {str(error).splitlines()[0]}")
        return None


class _Questions:
    """Holds the prompts of some files. With several ranks, each answers a share, and all get every answer."""

    def __init__(self, request: Request, blueprint: Blueprint, world: World) -> None:
        encoder = PromptEncoder.like(make_encoder(blueprint, request.recipe))
        data = leaders_first(partial(load_data, request.files, encoder))
        encoder.warn_past_context(data.examples)
        self.prompts, self.tokens = prompts_in(data.examples), data.examples.tokens
        self._tokenizer, self._stops = encoder.tokenizer, stops_of(blueprint, encoder, is_chat=data.report.has_chats)
        self._world, self._limit = world, request.max_new_tokens
        fitting = max(1, _CACHED_TOKENS // (data.examples.longest() + self._limit))
        self._rows = min(request.batch or fitting, few.MOST_ON_GPU)

    def answered(self, model: Decoder, sampling: Sampling) -> Iterator[list[Answer]]:
        """Yields the answers in the records' order, a round at a time."""
        ranks, total, cut = self._world.size, len(self.prompts), 0
        size = _BATCHES_A_ROUND * self._rows * ranks
        with progress("generating", total) as advance:
            for start in range(0, total, size):
                prompts, first = self.prompts[start : start + size], start + self._world.rank
                own = [prompt.ids for prompt in prompts[self._world.rank :: ranks]]
                seeded = sampling if sampling.seed is None else replace(sampling, seed=(sampling.seed + first) % 2**63)
                answers, done = [list[int]() for _ in own], start
                for token in decode(model, own, seeded, max_new_tokens=self._limit, stops=self._stops, rows=self._rows):
                    answers[token.prompt].append(token.id)
                    if token.id in self._stops or len(answers[token.prompt]) == self._limit:
                        done += (more := min(ranks, total - done))
                        advance(more, "" if done % (self._rows * ranks) else f"answered {done:,} of {total:,}")
                by_rank = exchange(answers)
                in_order = [by_rank[number % ranks][number // ranks] for number in range(len(prompts))]
                cut += sum(ids[-1] not in self._stops for ids in in_order)
                yield list(map(self._answer, prompts, in_order))
        if cut:
            warn(f"{cut:,} of {total:,} answers were cut at {self._limit:,} tokens. Raise --max-new-tokens.")

    def _answer(self, prompt: Prompt, ids: list[int]) -> Answer:
        text = self._tokenizer.decode([token for token in ids if token not in self._stops], skip_special_tokens=True)
        return Answer.of(prompt, text, ids, self._tokenizer)


def _explaining() -> AbstractContextManager[None]:
    return explain_out_of_memory(lambda: "Try a smaller --batch, fewer --max-new-tokens, or --set model.quantize=nf4.")
