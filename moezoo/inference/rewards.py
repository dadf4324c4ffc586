"""Scores answers: against a record's own, or by a function of the user's, which is called as TRL calls it."""

import asyncio
import inspect
import math
import os
import re
import sys
import threading
import time
import traceback
import unicodedata
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import chdir, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from functools import cache, partial
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

from moezoo.console import warn
from moezoo.data.messages import Message, fold, shown
from moezoo.data.prompts import Prompt
from moezoo.data.replies import Parser, Reply
from moezoo.errors import DataError, RewardError, UsageError, suggest

_SEARCH_SECONDS = 2  # for calls that look for the record on which a function raises


class Answer(NamedTuple):
    prompt: Prompt
    ids: Sequence[int]
    reply: Reply
    completion: str | list[Message]  # as a function of the user's gets it
    reference: Reply | None

    @classmethod
    def of(cls, prompt: Prompt, ids: Sequence[int], parser: Parser) -> Self:
        reply = parser.parse(prompt.ids, ids, prompt.tools)
        completion = parser.as_in_trl(prompt.ids, ids, reply, is_chat=not isinstance(prompt.prompt, str))
        reference = None if prompt.answer is None else parser.reference(prompt.answer, prompt.tools)
        return cls(prompt, ids, reply, completion, reference)


@dataclass
class Scoring:
    """Tells the functions how far training is, and keeps what they log."""

    global_step: int = 1  # steps that are done
    max_steps: int = 1
    metrics: dict[str, list[float]] = field(default_factory=dict)
    columns: dict[str, list[Any]] = field(default_factory=dict)  # with a value for each answer

    def keywords(self) -> dict[str, Any]:
        return {
            "trainer_state": SimpleNamespace(global_step=self.global_step, max_steps=self.max_steps),
            "log_metric": lambda name, value: self.metrics.setdefault(str(name), []).append(float(value)),
            "log_extra": lambda column, values: self.columns.setdefault(str(column), []).extend(values),
        }


class Rewards:
    """Sums the rewards of these names, each a built-in one or FILE.py:FUNCTION. Making it runs those files."""

    def __init__(self, names: str | Sequence[str]) -> None:
        self._names = [names] if isinstance(names, str) else list(names)
        self._folder, self._keys = Path.cwd(), set[str]()
        paths = {name: reward_path(name) for name in self._names if name not in BUILT_IN}
        with self._in_own_folder():
            modules = {path: _import_file(path) for path in dict.fromkeys(paths.values())}
        self._functions = {name: _function(name, modules[path]) for name, path in paths.items()}

    def check(self, prompts: Iterable[Prompt]) -> None:
        """Refuses a record that no reward can score, or a built-in one that scores none. It also notes the columns."""
        built_in = [name for name in self._names if name in BUILT_IN]
        total, unanswered, first = 0, 0, None
        for prompt in prompts:
            self._keys.update(prompt.columns)
            total += 1
            if prompt.answer is None:
                unanswered, first = unanswered + 1, first or prompt
            elif set(self._names) == {"number"} and not final_numbers(prompt.answer):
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
        by_name = {name: [_compare(name, each) for each in answers] for name in self._names if name in BUILT_IN}
        with self._in_own_folder():
            started = {name: self._start(name, answers, scoring or Scoring()) for name in self._functions}
            for name, (outcome, since) in started.items():
                values, error = outcome.result()
                if error is not None:
                    raise self._failure(name, error, answers, since, scoring or Scoring()) from error
                by_name[name] = _checked(name, values, answers)
        by_answer = zip(*map(by_name.__getitem__, self._names), strict=True)
        applying = ([value for value in values if value is not None] for values in by_answer)
        return [sum(values) if values else None for values in applying]

    def _start(self, name: str, answers: Sequence[Answer], scoring: Scoring) -> "tuple[Future[_Outcome], float]":
        function, since = self._functions[name], time.monotonic()
        values, error = _attempt(partial(function, **_arguments(function, self._keys, answers, scoring)))
        if inspect.isawaitable(values):
            return asyncio.run_coroutine_threadsafe(_awaited(values), _event_loop()), since
        (outcome := Future[_Outcome]()).set_result((values, error))
        return outcome, since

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

    @contextmanager
    def _in_own_folder(self) -> Iterator[None]:
        """Gives the user's code a working directory of its own, which it may change."""
        with chdir(self._folder if self._folder.is_dir() else os.curdir):
            yield
            with suppress(FileNotFoundError):  # it has been deleted
                self._folder = Path.cwd()


_Outcome = tuple[Any, BaseException | None]  # what the user's code returned, or what it raised


def _attempt(action: Callable[[], Any]) -> _Outcome:
    try:
        result = action()
        return list(result) if isinstance(result, Iterator) else result, None
    except (Exception, SystemExit) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if isinstance(error, SystemExit) and frame.f_globals.get("__name__", "").startswith("moezoo."):
            raise  # from our own handler of a signal
        return None, error


async def _awaited(awaitable: Awaitable[Any]) -> _Outcome:
    try:
        return await awaitable, None
    except BaseException as error:  # SystemExit would end the loop
        return None, error


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Returns the one loop of the process, as a client's connections are bound to the loop that opened them."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit):  # from a task that a function has started, which gets it from that task
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop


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
    return given | {key: value for key, value in others.items() if takes_all or key in parameters}


def reward_path(name: str) -> Path:
    if not (file := name.rpartition(":")[0]).endswith(".py"):
        raise UsageError(f"A reward is exact, number or FILE.py:FUNCTION, not {name}. {suggest(name, BUILT_IN)}")
    if not (path := Path(file).expanduser().resolve()).is_file():
        raise UsageError(f"The reward {name} cannot be read: there is no {path}.")
    return path


def _import_file(path: Path) -> Any:
    """Runs a file as a module: under its own name where that is free, so that a spawned worker can import it."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the modules beside it
    found = path.stem.isidentifier() and path.stem not in sys.modules and find_spec(path.stem)
    name = path.stem if found and found.origin == str(path) else f"moezoo_reward_{path.stem}"
    spec: Any = spec_from_file_location(name, path)
    module = sys.modules[name] = module_from_spec(spec)  # where dataclasses and pickle look for it
    if (error := _attempt(partial(spec.loader.exec_module, module))[1]) is not None:
        raise UsageError(f"Running {path} raised {type(error).__name__}: {error}.") from error
    return module


def _function(name: str, module: Any) -> Callable[..., Any]:
    file, _, attribute = name.rpartition(":")
    if not callable(function := getattr(module, attribute, None)):
        own = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise UsageError(f"{file} has no function {attribute}. {suggest(attribute, own) if own else ''}".strip())
    return function


# The built-in ways to compare an answer with a reference.


# A comma counts only between thousands.
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\da-z.])\.\d+)(?:e[-+]?\d{1,3}\b)?"
_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_LATEX = rf"\\frac(?: ?(?:{_GROUP}|\d)){{2}}|\\sqrt(?:\[\d+\])? ?(?:{_GROUP}|\d+)|\\pi\b"
_POWER = rf"\^(?:{_GROUP}|-?\d+)"
_FACTOR = rf"(?:{_DIGITS}|{_LATEX})(?:{_POWER})?"
# A minus after a digit or a word is no sign, and a power of a unit, as in cm^2, is no number.
_NUMBER = re.compile(
    rf"{_POWER}|((?:(?<![\da-z)}}])-)?(?:\d+ (?=\d+/\d))?{_FACTOR}"
    rf"(?:(?:(?: ?/ ?|:| ?(?:\\times|\\cdot|[x*\u00d7]) ?(?=10\^)| ?(?=\\)))-?{_FACTOR})*)",
    re.IGNORECASE,
)
_SAME = {"\u2212": "-", "{,}": ",", r"\dfrac": r"\frac", r"\tfrac": r"\frac", r"\!": "", r"\$": "", "-$": "-"}
_SAME |= {"\u03c0": r"\pi ", "\u221a": r"\sqrt"}


def exact(text: str, reference: str) -> bool:
    return unicodedata.normalize("NFC", text.strip()) == unicodedata.normalize("NFC", reference.strip())


def number(text: str, reference: str) -> bool:
    return bool(found := final_numbers(text)) and found == final_numbers(reference)


def final_numbers(text: str) -> list[Fraction | str]:
    """Returns the numbers in the last box, after any equals sign there, or else the text's last number."""
    text = re.sub("[\u00bc-\u00be\u2150-\u215e]", lambda found: " " + _fraction(found[0]), text)
    for written, plain in _SAME.items():
        text = text.replace(written, plain)
    boxes = [box for box in re.findall(rf"\\boxed ?({_GROUP})", text) if box.strip("{ }")]
    found = list(filter(None, _NUMBER.findall(boxes[-1].rpartition("=")[2] if boxes else text)))
    return [_value(each) for each in (found if boxes else found[-1:])]


def _fraction(character: str) -> str:
    return unicodedata.normalize("NFKC", character).replace("\u2044", "/")


def _value(text: str) -> Fraction | str:
    """Returns a rational number's value. Any other, such as a root or a time of day, is compared as it is written."""
    with suppress(ArithmeticError, ValueError):
        return _rational(text)
    return re.sub(r"[\s{}]", "", text)


def _rational(text: str) -> Fraction:
    if (text := text.strip()).startswith("-"):
        return -_rational(text[1:])
    if parts := re.fullmatch(rf"(\d*) ?\\frac ?({_GROUP}|\d) ?({_GROUP}|\d)|(\d+) (\d+)/(\d+)", text):
        whole, above, below = (part.removeprefix("{").removesuffix("}") for part in parts.groups() if part is not None)
        return int(whole or 0) + _rational(above) / _rational(below)
    if parts := re.fullmatch(r"([^/]+)/([^/]+)", text):
        return _rational(parts[1]) / _rational(parts[2])
    if parts := re.fullmatch(r"(?:([\d.,]+) ?(?:\\times|\\cdot|[x*\u00d7]) ?)?(\d+)\^\{?(-?\d{1,3})\}?", text):
        return _rational(parts[1] or "1") * Fraction(parts[2]) ** int(parts[3])
    if not re.fullmatch(_DIGITS, text, re.IGNORECASE):
        raise ValueError("it is not rational")
    return Fraction(Decimal(text.replace(",", "")))


BUILT_IN = {"exact": exact, "number": number}
