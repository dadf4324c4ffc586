"""Holds and calls a recipe's tools and environments, which are written as for TRL."""

import inspect
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from moezoo.data.encoder import Encoder
from moezoo.data.prompts import Prompt, TaskEncoder
from moezoo.errors import RewardError, UsageError
from moezoo.inference.rewards import Rewards
from moezoo.inference.user_code import Outcome, Overdue, UserCode, attempt, finished, start
from moezoo.recipe import GrpoSettings, Recipe, changed
from moezoo.signals import interruptible
from moezoo.tokenizer.schemas import schema_of

_NOT_TOOLS = ("reset", "get_reward")


class Tools:
    """Holds the only functions that a model's calls can reach. Making it runs their files."""

    def __init__(self, settings: GrpoSettings, code: UserCode) -> None:
        self._code, self.timeout = code, settings.tool_timeout
        self._functions = [code.find(name, "tool") for name in settings.tools]
        self._factories: Mapping[str, Callable[[], Any]] = {}  # by a record's "environment", or "" for all records
        if name := settings.environment:
            found = code.find(name, "environment", lambda each: callable(each) or isinstance(each, Mapping))
            self._factories = found if isinstance(found, Mapping) else {"": found}
        self.has_environment = bool(self._factories)
        self._pools = {key: [self._make(key)] for key in self._factories}
        firsts = {key: pool[0] for key, pool in self._pools.items()} or {"": None}
        self.schemas = {key: list(map(schema_of, self._of(each).values())) for key, each in firsts.items()}
        self.scoring = list(dict.fromkeys(type(each) for each in firsts.values() if hasattr(each, "get_reward")))

    @property
    def names(self) -> set[str]:
        return {schema["function"]["name"] for listed in self.schemas.values() for schema in listed}

    def shown_by(self, encoder: Encoder) -> Encoder:
        """Returns an encoder whose prompts list these tools."""
        assert isinstance(encoder, TaskEncoder)
        encoder.chat.call_stops()
        return replace(encoder, schemas=self.schemas, has_environment=self.has_environment)

    def environments(self, prompts: Sequence[Prompt]) -> list[Any]:
        """Returns an environment for each episode. Later steps use them again."""
        taken, found = defaultdict[str, int](int), list[Any]()
        for key in (prompt.task.environment for prompt in prompts if prompt.task):
            if taken[key] == len(self._pools[key]):
                self._pools[key].append(self._make(key))
            found.append(self._pools[key][taken[key]])
            taken[key] += 1
        return found

    def reset(self, environment: Any, prompt: Prompt, seed: str) -> str:
        """Starts an episode, and returns its first observation. Seeding `random` lets a resumed run repeat that."""
        assert prompt.task is not None
        state = random.getstate()
        random.seed(seed)
        try:
            observation, error = self._start(partial(environment.reset, **deepcopy(prompt.task.record))).result()
        finally:
            random.setstate(state)
        name = f"{type(environment).__name__}.reset"
        if error is not None:
            raise RewardError(f"{name} raised {type(error).__name__}: {error}, on {prompt}.") from error
        if (text := "" if observation is None else _text_in(observation)) is None:
            raise RewardError(f"{name} returned a {type(observation).__name__} for {prompt}. Return text or None.")
        return _as_unicode(text)

    def call(self, environment: Any, name: str, arguments: dict[str, Any]) -> Future[Outcome]:
        if (function := self._of(environment).get(name)) is None:
            return finished(None, LookupError(f"Tool {name} not found."))
        return self._start(partial(function, **deepcopy(arguments)), self.timeout)

    def _start(self, action: Callable[[], Any], seconds: float | None = None) -> Future[Outcome]:
        def in_own_folder() -> Future[Outcome]:
            with self._code.in_own_folder():
                return start(action, seconds)

        return interruptible(in_own_folder)

    def _make(self, key: str) -> Any:
        environment, error = self._start(self._factories[key]).result()
        if error is not None:
            raise RewardError(f"Making a grpo.environment raised {type(error).__name__}: {error}.") from error
        if not callable(getattr(environment, "reset", None)):
            raise UsageError(f"The environment {type(environment).__name__} needs a method reset(self, **record).")
        return environment

    def _of(self, environment: Any) -> dict[str, Callable[..., Any]]:
        """Returns the tools by name. Methods are listed on the class, so that no property is evaluated."""
        names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
        methods = {name: getattr(environment, name) for name in names if name[0] != "_" and name not in _NOT_TOOLS}
        tools = {getattr(each, "__name__", ""): each for each in self._functions} | methods
        if len(tools) < len(self._functions) + len(methods):
            raise UsageError("Two tools of grpo.tools and grpo.environment have the same name. Rename or remove one.")
        return tools


def load_user_code(recipe: Recipe) -> tuple[Recipe, Rewards | None, Tools | None]:
    """Runs a recipe's Python files. An environment's own reward takes the place of the default one."""
    if (grpo := recipe.grpo) is None:
        return recipe, None, None
    code = UserCode()
    tools = Tools(grpo, code) if grpo.has_tools else None
    scoring = tools.scoring if tools else []
    names = () if scoring and "reward" not in grpo.model_fields_set else grpo.reward
    if grpo.reward_weights and not names:
        raise UsageError(
            "grpo.reward_weights are for grpo.reward, which names none. An environment's own reward has a weight of 1, "
            "so scale it in get_reward."
        )
    if not (names or scoring):
        raise UsageError(f"grpo.reward is empty, and {grpo.environment} has no get_reward. Give the run one of them.")
    return changed(recipe, {"grpo.reward": names}), Rewards(names, grpo.reward_weights, code, scoring), tools


def result_text(outcome: Outcome, timeout: float) -> tuple[str, bool]:
    """Returns what the model is told of a call, and whether the call failed."""
    result, error = outcome
    if isinstance(error, Overdue):
        error = TimeoutError(f"The tool gave no result in {timeout:g} seconds.")
    if error is None and (text := _text_in(result)) is None:
        text, error = attempt(partial(str, result))
    return _as_unicode(str({"error": str(error)}) if error is not None else text or ""), error is not None


def _text_in(value: Any) -> str | None:
    """Reads a string, or a list of a message's text parts."""
    if (
        isinstance(value, list)
        and value
        and all(isinstance(each, dict) and each.get("type") == "text" for each in value)
    ):
        return "".join(str(each.get("text", "")) for each in value)
    return value if isinstance(value, str) else None


def _as_unicode(text: str) -> str:
    return text.encode(errors="replace").decode()
