"""Answers the records of some files in batches, to write the answers or to score them."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, redirect_stdout, suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import filelock
import numpy as np
import torch

from moezoo.cli.generate import stops_of
from moezoo.cli.sources import encoder_for_loss, load, loss_of, open_model, plan_for, read_on_this_rank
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
from moezoo.errors import DataError, OutputError, RewardError, counted, some
from moezoo.experts.decode import MAX_ON_GPU
from moezoo.hf.hub import ADAPTER_CONFIG
from moezoo.hf.source import adapter_file
from moezoo.inference.evaluate import Evaluation
from moezoo.inference.generate import Sampling, decode
from moezoo.inference.rewards import Answer, Rewards
from moezoo.load.api import make_encoder
from moezoo.load.meta_model import BaseWeights, MetaModel, fetch_weights
from moezoo.nn.decoder import Decoder
from moezoo.plan.search import Plan
from moezoo.recipe import Recipe

_CACHED_TOKENS = 2**15  # over all rows, unless the user chooses the batch
_BATCHES_A_ROUND = 16  # at the end of a round, rows stand idle until the last has finished
# JSON allows these as they are, but a terminal obeys some, and others end a line for some readers.
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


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
    with joined_for(recipe) as world, ExitStack() as stack:
        file = AnswerFile(path)
        started = on_rank_zero(lambda: stack.enter_context(file.claimed()))
        meta_model = open_model(request.name, request.adapter, recipe, world)
        questions = _Questions(request, meta_model, world, started)
        examples = questions.examples
        plan = questions.planned(meta_model, recipe)
        weights = leaders_first(partial(fetch_weights, meta_model))
        dependencies = on_rank_zero(
            lambda: _dependencies(request, weights, sampling) | {"the prompts": questions.digest}
        )
        done = on_rank_zero(lambda: file.begin(dependencies, each_prompt(examples), len(examples)))
        with _explaining():
            model = load(meta_model, recipe, world, plan, weights)
            for answers in questions.answered(model, plan, sampling, done, at_once=True):
                on_rank_zero(partial(file.write, answers))
    say(f"wrote {counted(len(examples), 'answer')} to {path}")


def _dependencies(request: Request, weights: BaseWeights, sampling: Sampling) -> dict[str, Any]:
    """Returns what answers depend on beside their prompts, by the names that a message gives them."""
    model, hashes = request.recipe.model, list[Any]([weights.files.digest()])
    if adapter := weights.meta_model.source.adapter:
        with adapter_file(adapter).open("rb") as file:
            hashes += [hashlib.file_digest(file, "sha256").hexdigest(), adapter.json(ADAPTER_CONFIG)]
    options = asdict(sampling) | {"max_new_tokens": request.max_new_tokens}
    flags = {f"--{name.replace('_', '-')}": value for name, value in options.items()}
    return {"the model": hashes, "model.dtype": model.dtype, "model.quantize": model.quantize, **flags}


def score_answers(request: Request, metric: str, for_loss: Recipe) -> Score:
    recipe, values = request.recipe, []
    with joined_for(recipe) as world, _printing_to_stderr():
        rewards = Rewards(metric)
        meta_model = open_model(request.name, request.adapter, recipe, world)
        questions = _Questions(request, meta_model, world)
        rewards.check(each_prompt(questions.examples))
        examples = leaders_first(partial(_examples_if_any, meta_model, encoder_for_loss(meta_model, for_loss), request))
        plan = questions.planned(meta_model, recipe, examples)
        with _explaining():
            model = load(meta_model, recipe, world, plan)
            evaluation = loss_of(request.name, model, examples, recipe, world, plan) if examples else None
            for answers in questions.answered(model, plan, Sampling()):
                values += on_rank_zero(partial(rewards.score, answers))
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


def _examples_if_any(meta_model: MetaModel, encoder: Encoder, request: Request) -> Examples | None:
    try:
        return read_on_this_rank(meta_model, encoder, request.files, request.recipe)
    except DataError as error:
        say(f"No loss is measured, as training would refuse these records: {str(error).splitlines()[0]}")
        return None


class _Questions:
    """Holds the prompts of some files. With several ranks, each answers a share, and all get every answer."""

    def __init__(self, request: Request, meta_model: MetaModel, world: World, now: datetime | None = None) -> None:
        encoder = PromptEncoder.like(make_encoder(meta_model, request.recipe, now))
        data = leaders_first(partial(load_data, request.files, encoder))
        encoder.warn_past_context(data.examples)
        self.examples, self.digest = data.examples, data.digest
        self._stops = stops_of(meta_model, encoder, is_chat=data.report.has_chats)
        self._parser = Parser(encoder.tokenizer, encoder.files, self._stops)
        self._world, self._limit = world, request.max_new_tokens
        fitting = max(1, _CACHED_TOKENS // (data.examples.longest() + self._limit))
        self._rows = min(request.batch or fitting, MAX_ON_GPU)

    def planned(self, meta_model: MetaModel, recipe: Recipe, for_loss: Examples | None = None) -> Plan:
        sets = [each for each in (self.examples, for_loss) if each]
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


def _explaining() -> AbstractContextManager[None]:
    return explain_out_of_memory(
        lambda: "Try a smaller --batch, fewer --max-new-tokens, or a lower train.max_memory_gib."
    )


class AnswerFile:
    """Writes answers as JSON Lines. It overwrites nothing, and a command that was stopped goes on where it was.

    Until the file is whole, a hidden note beside it says what its answers depend on.
    """

    def __init__(self, path: Path) -> None:
        self._name, self._written, self._expected = path, 0, 0
        self._is_stream = path.exists() and not path.is_file()  # such as /dev/stdout, which is only written
        self._path = path if self._is_stream else path.resolve()
        self._note, self._lock = (self._path.parent / f".{self._path.name}.{kind}" for kind in ("unfinished", "lock"))
        self._earlier: dict[str, Any] = {}

    @contextmanager
    def claimed(self) -> Iterator[datetime]:
        """Keeps other commands out. Yields when the first answer was asked for, as a template may print the date."""
        with ExitStack() as stack:
            with self._explaining():
                self._path.parent.mkdir(parents=True, exist_ok=True)
                if not self._is_stream:
                    stack.enter_context(filelock.FileLock(self._lock, timeout=0))
                    stack.callback(self._lock.unlink, missing_ok=True)
                self._started, is_new = self._check_earlier(), not self._path.exists()
                self._file = stack.enter_context(self._path.open("ab", buffering=0))
            try:
                yield self._started
            finally:
                self._close(is_new)

    def begin(self, dependencies: Mapping[str, Any], prompts: Iterable[Prompt], count: int) -> int:
        """Returns how many of `count` prompts have answers already, and refuses ones with other `dependencies`."""
        if self._earlier and (other := [key for key in dependencies if self._earlier.get(key) != dependencies[key]]):
            raise OutputError(
                f"{self._name} has the first answers of another command, which differs in {some(other)}. "
                "Run that one again, or give another --output."
            )
        with self._explaining():
            if self._earlier:
                self._written = self._keep_whole_lines(prompts)
                say(f"going on after the {self._written:,} of {count:,} answers in {self._name}")
            elif not self._is_stream:
                self._note.write_text(json.dumps({"started": self._started.isoformat(), **dependencies}))
        self._expected = count
        return self._written

    def write(self, answers: Iterable[Answer]) -> None:
        for prompt, _, reply, *_ in answers:
            line = json.dumps(
                {"prompt": prompt.prompt, "completion": reply.content, **reply.beside_content()}, ensure_ascii=False
            )
            left = (_UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", line) + "\n").encode()
            with self._explaining():
                while left:
                    left = left[self._file.write(left) :]
            self._written += 1

    def _check_earlier(self) -> datetime:
        if self._is_stream or not (self._path.exists() and self._path.stat().st_size):
            return datetime.now()
        try:
            self._earlier = json.loads(self._note.read_bytes())
            return datetime.fromisoformat(self._earlier["started"])
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            raise OutputError(
                f"{self._name} already exists, and is not from a command that was stopped. "
                "Give another --output, or delete it."
            ) from None

    def _keep_whole_lines(self, prompts: Iterable[Prompt]) -> int:
        """Cuts off a last line that was torn, and returns how many there are before it."""
        kept, size, waiting = 0, 0, iter(prompts)
        with self._path.open("rb") as lines:
            for line in (line for line in lines if line.endswith(b"\n")):
                if (prompt := next(waiting, None)) is None or _asked_in(line) != prompt.prompt:
                    raise OutputError(
                        f"{self._name}, line {kept + 1}: it is not the answer that was written there. "
                        "Delete the lines from that one on, or give another --output."
                    )
                kept, size = kept + 1, size + len(line)
        self._file.truncate(size)
        return kept

    def _close(self, is_new: bool) -> None:
        if self._is_stream:
            return
        if (is_empty := not self._path.exists() or not self._path.stat().st_size) and is_new:
            self._path.unlink(missing_ok=True)
        if is_empty or 0 < self._written == self._expected:
            self._note.unlink(missing_ok=True)
        elif self._expected:
            say(f"{self._name} has only the first {self._written:,} of {self._expected:,} answers. Rerun to go on.")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except filelock.Timeout:
            raise OutputError(
                f"{self._name} is in use by a command that is still going. Stop it, or give another --output."
            ) from None
        except OSError as error:
            raise OutputError(f"Cannot write {self._name}: {error.strerror}.") from error


def _asked_in(line: bytes) -> Any:
    with suppress(ValueError, LookupError, TypeError):
        return json.loads(line)["prompt"]
    return None
