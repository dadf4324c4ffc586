"""Scores answers: against a record's own, or by a function of the user's with TRL's signature."""

import inspect
import math
import re
import sys
from collections.abc import Callable, Sequence
from copy import deepcopy
from decimal import Decimal
from functools import partial
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, NamedTuple, Self

from moezoo.console import warn
from moezoo.data.messages import split_thought
from moezoo.data.prompts import Prompt
from moezoo.data.values import shown
from moezoo.errors import DataError, RewardError, UsageError, suggest
from moezoo.tokenizer.tokenizer import Tokenizer

# A minus after a digit or a word is no sign, and a comma counts only between thousands.
_DIGITS = r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\da-z.])\.\d+"
_NUMBER = re.compile(rf"((?<![\da-z)])-)?\$?({_DIGITS})(e[-+]?\d{{1,3}}\b)?", re.IGNORECASE)


class Answer(NamedTuple):
    prompt: Prompt
    text: str
    ids: Sequence[int] = ()
    opening: str = ""  # the tag of a think block that the prompt leaves open

    @classmethod
    def of(cls, prompt: Prompt, text: str, ids: Sequence[int], tokenizer: Tokenizer) -> Self:
        is_open = tokenizer.decode(prompt.ids[-16:], skip_special_tokens=True).rstrip().endswith("<think>")
        return cls(prompt, text, ids, "<think>" * is_open)


def exact(text: str, reference: str) -> bool:
    return text.strip() == reference.strip()


def number(text: str, reference: str) -> bool:
    return (found := last_number(text)) is not None and found == last_number(reference)


def last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text.replace("\u2212", "-").replace("{,}", ","))
    return Decimal("".join(found[-1]).replace(",", "")) if found else None


BUILT_IN = {"exact": exact, "number": number}


class Rewards:
    """Sums the rewards of these names, each a built-in one or FILE.py:FUNCTION. Making it runs those files."""

    def __init__(self, names: str | Sequence[str]) -> None:
        self._names = [names] if isinstance(names, str) else list(names)
        files: dict[Path, Any] = {}
        self._functions = {name: _load(name, files) for name in self._names if name not in BUILT_IN}
        self._keys: set[str] = set()

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuses a record that no reward can score, or a built-in one that scores none. It also notes the columns."""
        self._keys.update(key for prompt in prompts for key in prompt.columns)
        if not (built_in := [name for name in self._names if name in BUILT_IN]):
            return
        unanswered = sum(prompt.answer is None for prompt in prompts)
        if self._functions and unanswered < len(prompts):
            if unanswered:
                warn(
                    f"{built_in[0]} does not apply to {unanswered:,} of {len(prompts):,} records, which have no answer."
                )
            return
        for prompt in prompts:
            if prompt.answer is None:
                raise DataError(
                    f'{built_in[0]} needs an answer to compare with, and {prompt} has none. Give it an "answer", '
                    "or name its column with --set data.completion_column=NAME."
                )
            if "exact" not in self._names and last_number(prompt.answer) is None:
                raise DataError(
                    f"number compares numbers, and the answer of {prompt} has none: {shown(prompt.answer)}. "
                    "Use exact, or a function of your own."
                )

    def score(self, answers: Sequence[Answer]) -> list[float | None]:
        """Returns each answer's reward, or None where no function applies."""
        by_answer = zip(*(self._score(name, answers) for name in self._names), strict=True) if answers else ()
        applying = ([value for value in values if value is not None] for values in by_answer)
        return [sum(values) if values else None for values in applying]

    def _score(self, name: str, answers: Sequence[Answer]) -> list[float | None]:
        if compare := BUILT_IN.get(name):
            return [_after_thought(compare, each.opening + each.text, each.prompt.answer) for each in answers]
        call = partial(_call, self._functions[name], self._keys)
        try:
            values = call(answers)
        except Exception as error:
            where = next((str(a.prompt) for a in answers if _raises(call, a)), _all_of(answers))
            raise RewardError(f"The reward {name} raised {type(error).__name__}: {error}, on {where}.") from error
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


def _after_thought(compare: Callable[[str, str], bool], text: str, reference: str | None) -> float | None:
    return None if reference is None else float(compare(split_thought(text)[1], split_thought(reference)[1]))


def _all_of(answers: Sequence[Answer]) -> str:
    return f"{len(answers)} answers, the first of them to {answers[0].prompt}"


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def _call(function: Callable[..., Any], known: set[str], answers: Sequence[Answer]) -> Any:
    """Calls by keyword, with copies that the function may change, and only with the keywords that it takes."""
    prompts = [answer.prompt for answer in answers]
    keys = sorted(known.union(*(each.columns for each in prompts)))
    given: dict[str, Any] = {key: [each.columns.get(key) for each in prompts] for key in keys}
    given["answer"] = [each.answer if (own := each.columns.get("answer")) is None else own for each in prompts]
    given["prompts"] = [each.prompt for each in prompts]
    given["completions"] = [
        text if isinstance(each.prompt, str) else [{"role": "assistant", "content": text}] for each, text, *_ in answers
    ]
    parameters = inspect.signature(function).parameters
    if "completion_ids" in parameters:
        given["completion_ids"] = [list(answer.ids) for answer in answers]
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return function(**{key: list(map(deepcopy, each)) for key, each in given.items() if takes_all or key in parameters})


def _raises(call: Callable[[Sequence[Answer]], Any], answer: Answer) -> bool:
    try:
        call([answer])
    except Exception:
        return True
    return False


def _load(name: str, files: dict[Path, Any]) -> Callable[..., Any]:
    file, _, attribute = name.rpartition(":")
    if not file.endswith(".py"):
        raise UsageError(f"A reward is exact, number or FILE.py:FUNCTION, not {name}. {suggest(name, BUILT_IN)}")
    if not (path := Path(file).expanduser().resolve()).is_file():
        raise UsageError(f"The reward {name} cannot be read: there is no {path}.")
    if path not in files:
        spec: Any = spec_from_file_location(f"moezoo_reward_{path.stem}", path)
        files[path] = sys.modules[spec.name] = module_from_spec(spec)  # where dataclasses and pickle look for it
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # for the modules beside it
        try:
            spec.loader.exec_module(files[path])
        except Exception as error:
            raise UsageError(f"Running {file} raised {type(error).__name__}: {error}.") from error
    if not callable(function := getattr(files[path], attribute, None)):
        own = [key for key, value in vars(files[path]).items() if inspect.isfunction(value)]
        raise UsageError(f"{file} has no function {attribute}. {suggest(attribute, own) if own else ''}".strip())
    return function
