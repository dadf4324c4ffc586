"""Measures stored models on some files: the loss, the scores of their answers, and which of a pair they prefer.

N answers or pairs, D documents.
"""

import gc
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np

from moezoo.cli.answer_file import AnswerFile, answer_line
from moezoo.cli.batch import Questions, explaining_memory
from moezoo.cli.results import Marks, Result, in_words
from moezoo.cli.run_settings import LOSS_KEYS, MODEL_KEYS, first_keys
from moezoo.cli.sources import Stored, check_finite, load, loss_of, open_stored, plan_for, read_on_this_rank
from moezoo.console import say, warn
from moezoo.data.cache import Data
from moezoo.data.calls import CallEncoder, are_same_calls
from moezoo.data.encoder import Encoder
from moezoo.data.examples import Pairs
from moezoo.data.files import is_pipe, locate
from moezoo.data.preferences import PairEncoder, PreferenceShapes
from moezoo.data.prompts import Prompt, PromptEncoder, each_prompt
from moezoo.distributed.memory import explain_out_of_memory
from moezoo.distributed.sync import is_first, leaders_first, on_rank_zero
from moezoo.distributed.world import World, joined_for
from moezoo.errors import DataError, RewardError, UsageError, suggest
from moezoo.inference.evaluate import Evaluation, log_probabilities
from moezoo.inference.generate import Sampling
from moezoo.inference.matching import BUILT_IN
from moezoo.inference.rewards import Answer, Rewards
from moezoo.load.api import compute_dtype, make_encoder
from moezoo.load.meta_model import StoredWeights
from moezoo.nn.decoder import Decoder
from moezoo.plan.advice import after_running_out
from moezoo.recipe import Recipe, changed

Line = dict[str, Any]  # of --output


@dataclass(frozen=True)
class Metric:
    """Says how answers are asked for and scored."""

    name: str
    max_new_tokens: int
    batch: int | None
    rewards: Rewards | None  # None for calls

    @classmethod
    def named(cls, name: str, max_new_tokens: int, batch: int | None) -> "Metric":
        """Makes the metric of this name, which runs any file that it names."""
        if name not in (known := [*BUILT_IN, "calls"]) and ".py" not in name:
            raise UsageError(
                f"A metric is exact, number, calls or FILE.py:FUNCTION, not {name}. {suggest(name, known)}"
            )
        return cls(name, max_new_tokens, batch, None if name == "calls" else Rewards(name))

    def score(self, answers: Sequence[Answer]) -> list[float | None]:
        if self.rewards:
            return self.rewards.score(answers)
        return [float(are_same_calls(each.reply.tool_calls, _reference(each.prompt))) for each in answers]


def evaluate_sources(
    names: Sequence[str],
    adapter: str | None,
    files: Sequence[str],
    recipe: Recipe,
    metric: str | None = None,
    max_new_tokens: int = 256,
    batch: int | None = None,
    output: Path | None = None,
) -> list[Result]:
    """Returns each source's result, as it would be alone. All are checked before any is loaded."""
    with joined_for(recipe) as world, ExitStack() as stack:
        if file := output and AnswerFile(output, resumes=False):
            on_rank_zero(lambda: stack.enter_context(file.claimed()))
        stack.enter_context(_printing_to_stderr() if metric else nullcontext())
        scoring = None if metric is None else Metric.named(metric, max_new_tokens, batch)
        scratch, are_many = Path(stack.enter_context(TemporaryDirectory())), len(names) > 1
        files = [str(locate(name, scratch)[0].path) if is_pipe(name) else name for name in files]  # to be read again
        trials = {}
        for number, name in enumerate(names):
            if are_many:
                say(f"checking  {name}")
            stored = open_stored(name, adapter, recipe, world, files, LOSS_KEYS + MODEL_KEYS, is_one_of_many=are_many)
            trials[number] = _Trial(stored, files, recipe, scoring, world)
        del stored
        if recipe.model.name and not any(trial.stored.needs_base for trial in trials.values()):
            raise UsageError("model.name names the base of an adapter, and each source is a whole model. Leave it out.")
        results, waiting, written = dict[int, Result](), dict[int, list[Line]](), 0
        for number, result, lines in _run_all(trials, keeps_lines=bool(file) and is_first()):
            results[number], waiting[number] = result, lines
            if are_many:
                say(f"{result.source}: {'  '.join(in_words(result))}")
            while file and written in waiting:
                on_rank_zero(partial(file.write, waiting.pop(written)))
                written += 1
    return [results[number] for number in range(len(names))]


def _run_all(trials: dict[int, "_Trial"], *, keeps_lines: bool) -> Iterator[tuple[int, Result, list[Line]]]:
    """Empties `trials`, with one model in memory at a time. Those with one base go in a row, and pass it on."""
    weights, number = {number: trial.stored.fetch() for number, trial in trials.items()}, 0
    while trials:
        trial = trials.pop(number)
        yield number, *trial.run(weights.pop(number), keeps_lines)
        alike = [number for number in trials if trials[number].base == trial.base]
        number = min(alike or trials, default=0)
        if alike:
            trials[number].stored.meta_model.inherit(trial.stored.meta_model)
        del trial
        gc.collect()


class _Trial:
    """One source, with the files as its tokenizer reads them, and its plan."""

    def __init__(
        self, stored: Stored, files: Sequence[str], given: Recipe, metric: Metric | None, world: World
    ) -> None:
        self.stored, self._metric, self._world = stored, metric, world
        meta_model, recipe = stored.meta_model, stored.recipe
        self._questions = None
        if metric:
            # The run's limits on length are for its loss. They would leave prompts out of the score.
            asking = changed(recipe, {"data.max_length": given.data.max_length, "data.on_long": given.data.on_long})
            asker = (PromptEncoder if metric.rewards else CallEncoder).like(make_encoder(meta_model, asking))
            self._questions = Questions(meta_model, asker, files, world, metric.max_new_tokens, metric.batch)
            if metric.rewards:
                metric.rewards.check(each_prompt(self._questions.examples))
        self._supervised, self._pairs = leaders_first(partial(self._read, stored.encoder(), files))
        documents = [data.examples.documents for data in (self._supervised, self._pairs) if data]
        if self._questions:
            self._plan = self._questions.planned(meta_model, recipe, *documents)
        else:
            sizes = max(each.tokens for each in documents), max(each.longest() for each in documents)
            self._plan = plan_for(meta_model, recipe, world, *sizes)

    @property
    def base(self) -> object:
        """Returns a value that is equal for models which hold the same base in the same way."""
        repository, settings = self.stored.meta_model.source.base, self._plan.settings
        held = compute_dtype(self.stored.recipe, self._world.device), settings.quantize, settings.sharding
        return repository.folder.resolve(), *held, settings.streaming and settings.streaming.homes

    def _read(self, encoder: Encoder, files: Sequence[str]) -> tuple[Data | None, Data | None]:
        """Reads the records as examples, as pairs, or as both if they have the keys of both."""
        shapes = PreferenceShapes(encoder.settings)
        keys = next(first_keys(files, shapes, encoder.settings.encoding), ())
        are_pairs = bool(shapes.fit(keys))
        are_examples = not are_pairs or bool(encoder.shapes.fit(keys))

        def read(kind: Encoder, figure: str, is_needed: bool) -> Data | None:
            try:
                return read_on_this_rank(self.stored.meta_model, kind, files, self.stored.recipe)
            except DataError as error:
                if is_needed:
                    raise
                say(f"No {figure} is measured, as training would refuse these records: {str(error).splitlines()[0]}")
                return None

        examples = read(encoder, "loss", not self._metric) if are_examples else None
        return examples, read(
            PairEncoder.like(encoder), "accuracy", not (self._metric or examples)
        ) if are_pairs else None

    def run(self, weights: StoredWeights, keeps_lines: bool) -> tuple[Result, list[Line]]:
        stored, plan = self.stored, self._plan
        evaluation, preferences, answers, lines = None, None, None, list[Line]()
        with explaining_memory() if self._metric else explain_out_of_memory(partial(after_running_out, plan)):
            model = load(stored.meta_model, stored.recipe, self._world, plan, weights)
            if self._pairs:
                evaluation, preferences = self._prefer(model, self._pairs)
            if self._supervised:
                evaluation = loss_of(stored.name, model, self._supervised.examples, stored.recipe, self._world, plan)
            if self._metric and self._questions:
                answers, lines = self._answer(model, self._metric, self._questions, keeps_lines)
        return Result(stored.name, evaluation, preferences, answers), lines

    def _prefer(self, model: Decoder, data: Data) -> tuple[Evaluation, Marks]:
        """Returns the loss of the chosen answers, and whether each is likelier than its rejected one."""
        documents, sides_D = cast(Pairs, data.examples).by_side()
        limit, share = self._plan.settings.pass_limit, self.stored.recipe.train.share_prefixes
        found_D = log_probabilities(model, documents, self._world, limit, share).numpy()
        check_finite(self.stored.name, -found_D.sum())
        chosen_N, rejected_N = np.bincount(sides_D, found_D).reshape(-1, 2).T
        labels = documents[sides_D % 2 == 0].label_tokens
        marks = Marks("pair", _places(data), np.arange(len(chosen_N)), (chosen_N > rejected_N).astype(float))
        return Evaluation(float(-chosen_N.sum() / labels), labels), marks

    def _answer(
        self, model: Decoder, metric: Metric, questions: Questions, keeps_lines: bool
    ) -> tuple[Marks, list[Line]]:
        data, scores, references, lines = questions.data, list[float | None](), list[int](), list[Line]()
        for answers in questions.answered(model, self._plan, Sampling()):
            for answer, score in zip(answers, on_rank_zero(partial(metric.score, answers)), strict=True):
                reference, file = _reference(answer.prompt), data.names[data.entries["file"][len(scores)]]
                place = {"source": self.stored.name, **({"file": file} if len(data.names) > 1 else {})}
                line = place | {"line": answer.prompt.line} | answer_line(answer)
                lines += [line | {"reference": reference, "score": score}] * keeps_lines
                scores.append(score)
                references.append(hash(json.dumps(reference)))
        if not (scored := [number for number, score in enumerate(scores) if score is not None]):
            raise RewardError(f"{metric.name} returned None for every record, so there is no score.")
        if missing := len(scores) - len(scored):
            warn(f"{metric.name} returned None for {missing:,} of {len(scores):,} records, which the score leaves out.")
        keys, records_N = list(zip(_places(data), references, strict=True)), np.cumsum(data.entries["piece"] == 0)
        noun, values_N = "record" if metric.rewards else "turn", np.array(scores, float)
        return Marks(noun, [keys[number] for number in scored], records_N[scored], values_N[scored]), lines


def _reference(prompt: Prompt) -> Any:
    return prompt.columns.get("tool_calls", prompt.columns.get("answer")) if prompt.answer is None else prompt.answer


def _places(data: Data) -> list[object]:
    """Names each example by its line. Where a line has several, they match another source's only if it has as many."""
    lines, seen = data.entries[["file", "line"]].tolist(), Counter[object]()
    counts = Counter(lines)
    places: list[object] = []
    for line in lines:
        seen[line] += 1
        places.append((line, seen[line], counts[line]))
    return places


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
