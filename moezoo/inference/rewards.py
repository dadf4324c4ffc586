"""Scores answers: against a record's own, or by a function of the user's, which is called as TRL calls it."""

import asyncio
import inspect
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

from moezoo.console import warn
from moezoo.data.messages import Message, fold, shown
from moezoo.data.prompts import Prompt
from moezoo.data.replies import Parser, Reply
from moezoo.errors import DataError, RewardError, UsageError, suggest
from moezoo.inference.matching import BUILT_IN, final_numbers
from moezoo.inference.user_code import Outcome, UserCode, path_of, start

_SEARCH_SECONDS = 2  # for calls that look for the record on which a function raises


class Answer(NamedTuple):
    prompt: Prompt
    ids: Sequence[int]
    reply: Reply
    completion: str | list[Message]  # as a function of the user's gets it
    reference: Reply | None
    environment: Any = None  # that its episode ran in

    @classmethod
    def of(cls, prompt: Prompt, ids: Sequence[int], parser: Parser) -> Self:
        reply = parser.parse(prompt.ids, ids, prompt.tools)
        completion = parser.as_in_trl(prompt.ids, ids, reply, is_chat=not isinstance(prompt.prompt, str))
        reference = None if prompt.answer is None else parser.reference(prompt.answer, prompt.tools)
        return cls(prompt, ids, reply, completion, reference)


@dataclass
class Scoring:
    """Tells the functions how far training is, and keeps their values and what they log."""

    global_step: int = 1  # steps that are done
    max_steps: int = 1
    metrics: dict[str, list[float]] = field(default_factory=dict)
    columns: dict[str, list[Any]] = field(default_factory=dict)  # with a value for each answer
    rewards: dict[str, list[float | None]] = field(default_factory=dict)  # by function, before its weight

    def keywords(self) -> dict[str, Any]:
        return {
            "trainer_state": SimpleNamespace(global_step=self.global_step, max_steps=self.max_steps),
            "log_metric": lambda name, value: self.metrics.setdefault(str(name), []).append(float(value)),
            "log_extra": lambda column, values: self.columns.setdefault(str(column), []).extend(values),
        }


class Rewards:
    """Sums the rewards of these names, each a built-in one or FILE.py:FUNCTION. Making it runs those files."""

    def __init__(
        self,
        names: str | Sequence[str],
        weights: Sequence[float] | None = None,
        code: UserCode | None = None,
        environments: Sequence[type] = (),
    ) -> None:
        """Each class in `environments` adds its `get_reward`, with a weight of 1."""
        names, self._code, self._keys = [names] if isinstance(names, str) else names, code or UserCode(), set[str]()
        own = [name for name in names if name not in BUILT_IN and reward_path(name)]
        self._functions = {name: self._code.find(name, "reward") for name in own}
        self._weights = defaultdict[str, float](float)
        for name, weight in zip(names, weights or [1.0] * len(names), strict=True):
            self._weights[name] += weight
        for kind in environments:
            self._functions[kind.__name__], self._weights[kind.__name__] = partial(_own_rewards, kind), 1
        short = [name.rpartition(":")[2] for name in self._weights]
        # The names in metrics. A file is left out unless it tells two functions apart.
        self.labels = [
            label if short.count(label) == 1 else name for name, label in zip(self._weights, short, strict=True)
        ]

    def check(self, prompts: Iterable[Prompt]) -> None:
        """Refuses a record that no reward can score, or a built-in one that scores none. It also notes the columns."""
        built_in = [name for name in self._weights if name in BUILT_IN]
        total, unanswered, first = 0, 0, None
        for prompt in prompts:
            self._keys.update(prompt.columns)
            total += 1
            if prompt.answer is None:
                unanswered, first = unanswered + 1, first or prompt
            elif set(self._weights) == {"number"} and not final_numbers(prompt.answer):
                raise DataError(
                    f"number compares numbers, and the answer of {prompt} has none: {shown(prompt.answer)}. "
                    "Use exact, or a function of your own."
                )
        if built_in and unanswered and (unanswered == total or not self._functions):
            raise DataError(
                f'{built_in[0]} needs an answer to compare with, and {first} has none. Give it an "answer", '
                "or name its column with --set data.completion_column=NAME, or NAME.KEY for one inside an object."
            )
        if built_in and unanswered:
            warn(f"{built_in[0]} does not apply to {unanswered:,} of {total:,} records, which have no answer.")

    def score(self, answers: Sequence[Answer], scoring: Scoring | None = None) -> list[float | None]:
        """Returns each answer's reward, or None where no function applies. Async functions run at the same time."""
        if not answers:
            return []
        scoring = scoring or Scoring()
        by_name = {name: [_compare(name, each) for each in answers] for name in self._weights if name in BUILT_IN}
        with self._code.in_own_folder():
            started = {name: self._start(name, answers, scoring) for name in self._functions}
            for name, (outcome, since) in started.items():
                values, error = outcome.result()
                if error is not None:
                    raise self._failure(name, error, answers, since, scoring) from error
                by_name[name] = _checked(name, values, answers)
        scoring.rewards = {label: by_name[name] for label, name in zip(self.labels, self._weights, strict=True)}
        weighted = (
            [weight * value for weight, value in zip(self._weights.values(), values, strict=True) if value is not None]
            for values in zip(*scoring.rewards.values(), strict=True)
        )
        return [sum(values) if values else None for values in weighted]

    def _start(self, name: str, answers: Sequence[Answer], scoring: Scoring) -> tuple[Future[Outcome], float]:
        function, since = self._functions[name], time.monotonic()
        return start(partial(function, **_arguments(function, self._keys, answers, scoring))), since

    def _failure(
        self, name: str, error: BaseException, answers: Sequence[Answer], since: float, scoring: Scoring
    ) -> RewardError:
        """Halves the answers to find one on which a function raises, for as long as that is quick."""
        if isinstance(error, SystemExit):
            return RewardError(
                f"The reward {name} called exit({error.code!r}), on {_all_of(answers)}. If it runs an answer's code, "
                "catch SystemExit or use another process."
            )
        raising = suspects = answers
        took, deadline = time.monotonic() - since, time.monotonic() + _SEARCH_SECONDS
        while suspects and len(raising) > 1 and time.monotonic() + took < deadline:
            half = suspects[: (len(suspects) + 1) // 2]
            if self._start(name, half, scoring)[0].result()[1] is None:
                suspects = suspects[len(half) :]
            else:
                raising = suspects = half
        where = raising[0].prompt if len(raising) == 1 else _all_of(raising)
        return RewardError(f"The reward {name} raised {type(error).__name__}: {error}, on {where}.")


def _own_rewards(kind: Any, environments: list[Any]) -> Any:
    """Asks each environment of one class for its reward, as a reward function would."""
    values = [each.get_reward() if type(each) is kind else None for each in environments]

    async def awaited() -> list[Any]:
        return await asyncio.gather(*(each if inspect.isawaitable(each) else asyncio.sleep(0, each) for each in values))

    return awaited() if any(map(inspect.isawaitable, values)) else values


def _compare(name: str, answer: Answer) -> float | None:
    if (reference := answer.reference) is None:
        return None
    if reference.tool_calls:
        return float(answer.reply._replace(reasoning="") == reference)
    return float(bool(answer.reply.content) and BUILT_IN[name](answer.reply.content, reference.content))


def _checked(name: str, values: Any, answers: Sequence[Answer]) -> list[float | None]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or len(values) != len(answers):
        given = f"{len(values)} values" if isinstance(values, list | tuple) else shown(values)
        raise RewardError(f"The reward {name} returned {given} for {_all_of(answers)}. Return a list of one each.")
    for answer, value in zip(answers, values, strict=True):
        if not (value is None or _is_finite(value)):
            raise RewardError(
                f"The reward {name} returned {shown(value)} for {answer.prompt}. Return a finite number, or None "
                "where the function does not apply."
            )
    return [None if value is None else float(value) for value in values]


def _all_of(answers: Sequence[Answer]) -> str:
    return f"{len(answers)} answers, the first of them to {answers[0].prompt}"


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def _arguments(
    function: Callable[..., Any], known: set[str], answers: Sequence[Answer], scoring: Scoring
) -> dict[str, Any]:
    """Returns the keywords that a function takes, with copies that it may change."""
    prompts = [answer.prompt for answer in answers]
    keys = sorted(known.union(*(each.columns for each in prompts)))
    rows = [{fold(key): value for key, value in each.columns.items()} | each.columns for each in prompts]
    given: dict[str, Any] = {key: [row.get(key) for row in rows] for key in (*keys, *map(fold, keys))}
    given["answer"] = [
        each.answer if row.get("answer") is None else row["answer"] for each, row in zip(prompts, rows, strict=True)
    ]
    given["prompts"] = [each.prompt for each in prompts]
    given["completions"] = [answer.completion for answer in answers]
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    given = {key: list(map(deepcopy, each)) for key, each in given.items() if takes_all or key in parameters}
    others = {"completion_ids": [list(answer.ids) for answer in answers], **scoring.keywords()}
    if answers[0].environment is not None:
        others["environments"] = [answer.environment for answer in answers]
    return given | {key: value for key, value in others.items() if takes_all or key in parameters}


def reward_path(name: str) -> Path:
    if not name.rpartition(":")[0].endswith(".py"):
        raise UsageError(f"A reward is exact, number or FILE.py:FUNCTION, not {name}. {suggest(name, BUILT_IN)}")
    return path_of(name, "reward")
