"""Answers the records of some files in batches."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from moezoo.checkpoint import manifest_bytes
from moezoo.cli.answer_file import AnswerFile, answer_line
from moezoo.cli.generate import stops_of
from moezoo.cli.sources import Stored, load, open_stored, plan_for
from moezoo.console import progress, say, warn
from moezoo.data.cache import load_data
from moezoo.data.encoder import Encoder
from moezoo.data.examples import Examples
from moezoo.data.prompts import Prompt, PromptEncoder, each_prompt, prompts_in
from moezoo.data.replies import Parser
from moezoo.distributed.fsdp import gathered_whole
from moezoo.distributed.memory import explain_out_of_memory
from moezoo.distributed.sync import exchange, leaders_first, on_rank_zero
from moezoo.distributed.world import World, joined_for
from moezoo.errors import counted
from moezoo.experts.decode import MAX_ON_GPU
from moezoo.hf.hub import ADAPTER_CONFIG
from moezoo.hf.source import adapter_file
from moezoo.inference.generate import Sampling, decode
from moezoo.inference.rewards import Answer
from moezoo.load.api import make_encoder
from moezoo.load.meta_model import BaseWeights, MetaModel, StoredWeights
from moezoo.nn.decoder import Decoder
from moezoo.plan.search import Plan
from moezoo.recipe import Recipe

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


def write_answers(request: Request, sampling: Sampling, path: Path) -> None:
    with joined_for(request.recipe) as world, ExitStack() as stack:
        file = AnswerFile(path)
        started = on_rank_zero(lambda: stack.enter_context(file.claimed()))
        stored = open_stored(request.name, request.adapter, request.recipe, world, request.files)
        meta_model, recipe = stored.meta_model, stored.recipe
        encoder = PromptEncoder.like(make_encoder(meta_model, recipe, started))
        questions = Questions(meta_model, encoder, request.files, world, request.max_new_tokens, request.batch)
        examples, plan, weights = questions.examples, questions.planned(meta_model, recipe), stored.fetch()
        dependencies = on_rank_zero(
            lambda: _dependencies(request, stored, weights, sampling) | {"the prompts": questions.data.digest}
        )
        done = on_rank_zero(lambda: file.begin(dependencies, each_prompt(examples), len(examples)))
        with explaining_memory():
            model = load(meta_model, recipe, world, plan, weights)
            for answers in questions.answered(model, plan, sampling, done, at_once=True):
                on_rank_zero(partial(file.write, map(answer_line, answers)))
    say(f"wrote {counted(len(examples), 'answer')} to {path}")


def _dependencies(request: Request, stored: Stored, weights: StoredWeights, sampling: Sampling) -> dict[str, Any]:
    """Returns what answers depend on beside their prompts, by the names that a message gives them."""
    model, hashes = stored.recipe.model, list[Any]()
    if stored.checkpoint:
        hashes.append(hashlib.sha256(manifest_bytes(stored.checkpoint.manifest)).hexdigest())
    elif isinstance(weights, BaseWeights):
        hashes.append(weights.files.digest())
    if adapter := weights.meta_model.source.adapter:
        with adapter_file(adapter).open("rb") as file:
            hashes += [hashlib.file_digest(file, "sha256").hexdigest(), adapter.json(ADAPTER_CONFIG)]
    options = asdict(sampling) | {"max_new_tokens": request.max_new_tokens}
    flags = {f"--{name.replace('_', '-')}": value for name, value in options.items()}
    return {"the model": hashes, "model.dtype": model.dtype, "model.quantize": model.quantize, **flags}


class Questions:
    """Holds the prompts of some files. With several ranks, each answers a share, and all get every answer."""

    def __init__(
        self, meta_model: MetaModel, encoder: Encoder, files: Sequence[str], world: World, limit: int, batch: int | None
    ) -> None:
        """An answer has at most `limit` tokens, and a rank writes at most `batch` at once."""
        self.data = leaders_first(partial(load_data, files, encoder))
        self.examples = self.data.examples
        encoder.warn_past_context(self.examples)
        self._stops = stops_of(meta_model, encoder, is_chat=self.data.report.has_chats)
        self._parser = Parser(encoder.tokenizer, encoder.files, self._stops)
        self._world, self._limit = world, limit
        fitting = max(1, _CACHED_TOKENS // (self.examples.longest() + limit))
        self._rows = min(batch or fitting, MAX_ON_GPU)

    def planned(self, meta_model: MetaModel, recipe: Recipe, *for_loss: Examples) -> Plan:
        sets = self.examples, *for_loss
        sizes = max(each.tokens for each in sets), max(each.longest() for each in sets)
        rows = min(self._rows, -(-len(self.examples) // self._world.size))
        return plan_for(
            meta_model, recipe, self._world, *sizes, answer_tokens=min(self._limit, _CACHED_TOKENS), rows=rows
        )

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


def explaining_memory() -> AbstractContextManager[None]:
    return explain_out_of_memory(
        lambda: "Try a smaller --batch, fewer --max-new-tokens, or a lower train.max_memory_gib."
    )
