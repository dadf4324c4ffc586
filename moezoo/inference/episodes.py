"""Plays episodes: the model's turns alternate with its tools' results, until it answers or reaches a limit.

With no tools, an episode is one answer. An episode's ids only ever grow, so no sampled token is tokenized again.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moezoo.data.encoder import Encoder
from moezoo.data.messages import Message
from moezoo.data.prompts import Prompt
from moezoo.data.replies import Parser, Reply, unquoted
from moezoo.errors import RewardError
from moezoo.inference.generate import Continuations
from moezoo.inference.rewards import Answer
from moezoo.inference.tools import Tools, result_text
from moezoo.inference.user_code import Outcome, finished, outcome_by_now
from moezoo.signals import Signalled, UsersCall
from moezoo.spec import IGNORE

# Decoding waits this long for calls. So with quick tools, which rows share a step does not depend on the clock.
_GRACE_SECONDS = 0.1
_LONGEST_TOKEN = 256  # characters, so that a huge result is known not to fit without tokenizing it
_MALFORMED = "The tool call is malformed. Write it in the given format, with a name and its arguments."


@dataclass(eq=False)
class Episode:
    prompt: Prompt
    environment: Any = None
    ids: list[int] = field(default_factory=list)  # all that follow the prompt
    labels: list[int] = field(default_factory=list)  # the same, with IGNORE for those that the model did not write
    log_probabilities: list[float] = field(default_factory=list)  # of those that it wrote
    experts: Tensor | None = None  # of all its tokens but the last, the prompt's included
    turn_start: int = 0  # of the model's last turn, in `ids`
    messages: list[Message] = field(default_factory=list)  # with tools: the model's turns and the results
    called: list[list[str]] = field(default_factory=list)  # the names in each turn's calls
    failures: int = 0  # of those calls
    is_cut: bool = False  # by a limit, before the model had answered

    @property
    def sampled_tokens(self) -> int:
        return len(self.labels) - self.labels.count(IGNORE)

    def last_turn(self) -> tuple[list[int], list[int], Any]:
        """Returns the arguments with which a `Parser` reads the model's last turn."""
        return self.prompt.ids + self.ids[: self.turn_start], self.ids[self.turn_start :], self.prompt.tools

    def reply(self, parser: Parser) -> Reply:
        return parser.parse(*self.last_turn())

    def answer(self, parser: Parser) -> Answer:
        """Returns what rewards get. A built-in one scores the last turn."""
        if not self.messages:
            return Answer.of(self.prompt, self.ids, parser)
        reference = None if self.prompt.answer is None else parser.reference(self.prompt.answer, self.prompt.tools)
        return Answer(self.prompt, self.ids, self.reply(parser), self.messages, reference, self.environment)


def begin(prompts: Sequence[Prompt], seeds: Sequence[str], tools: Tools | None, encoder: Encoder) -> list[Episode]:
    """Resets an environment for each prompt, if the recipe has any, and adds what it says to the last message."""
    if not (tools and tools.has_environment):
        return list(map(Episode, prompts))
    return [
        Episode(_with_observation(prompt, tools.reset(environment, prompt, seed), encoder), environment)
        for prompt, environment, seed in zip(prompts, tools.environments(prompts), seeds, strict=True)
    ]


def _with_observation(prompt: Prompt, said: str, encoder: Encoder) -> Prompt:
    if not (said and (task := prompt.task)):
        return prompt
    turns = [*task.turns[:-1], task.turns[-1] | {"content": task.turns[-1]["content"] + said}]
    if len(ids := encoder.chat.prompt(turns, task.tools, task.options, {})) > encoder.limit:
        raise RewardError(
            f"With what reset returned, the prompt of {prompt} has {len(ids):,} tokens, over the limit of "
            f"{encoder.limit:,}. Shorten it, or raise data.max_length."
        )
    return prompt._replace(ids=ids, prompt=prompt.prompt + said if isinstance(prompt.prompt, str) else turns)


class _Call(NamedTuple):
    name: str
    outcome: Future[Outcome]
    deadline: float = 0.0  # on the monotonic clock, for one that is async


class Player:
    """Decodes some episodes together, and makes their calls.

    As in TRL, plain functions run one after another on the caller's thread, so that they may use signals, SQLite and
    shared state. While a slow one runs, another thread decodes.
    """

    def __init__(
        self,
        episodes: Sequence[Episode],
        rows: Continuations,
        encoder: Encoder,
        parser: Parser,
        tools: Tools | None,
        max_turns: int,
    ) -> None:
        self._episodes, self._rows, self._chat, self._parser = episodes, rows, encoder.chat, parser
        self._tools, self._max_turns = tools, max_turns
        self._to_call = deque[tuple[int, Reply, int]]()  # an episode's number, its turn, and its malformed calls
        self._waiting: dict[int, list[_Call]] = {}

    def play(self) -> None:
        try:
            while not self._rows.is_done:
                self._advance()
                if UsersCall.is_unwanted and (self._to_call or self._waiting):
                    raise Signalled  # calls can take minutes, and a scheduler soon kills
                if self._to_call:
                    with _meanwhile(self._advance, self._rows.model.device):
                        started = [self._call(*self._to_call.popleft()) for _ in range(len(self._to_call))]
                    wait([call.outcome for calls in started for call in calls], _GRACE_SECONDS)
        except Signalled:
            self._rows.finish()  # so that all ranks can still save
            raise
        self._rows.finish()

    def _advance(self) -> None:
        """Gives episodes the results that have come, and decodes one token for each that is not waiting."""
        for number, calls in list(self._waiting.items()):
            if all(call.outcome.done() or call.deadline < time.monotonic() for call in calls):
                self._add_results(number, self._waiting.pop(number))
        for token in (tokens := self._rows.step()):
            episode = self._episodes[token.prompt]
            episode.ids.append(token.id)
            episode.labels.append(token.id)
            episode.log_probabilities.append(token.log_probability)
            if token.ends_turn:
                episode.experts = token.experts
                self._end_turn(token.prompt, has_stopped=token.id in self._rows.stops)
        if not (tokens or self._rows.is_done):
            time.sleep(0.002)

    def _end_turn(self, number: int, *, has_stopped: bool) -> None:
        episode, is_calling = self._episodes[number], False
        if self._tools:
            reply, malformed = episode.reply(self._parser), self._parser.malformed_calls(*episode.last_turn())
            reply = reply._replace(tool_calls=[unquoted(call, episode.prompt.tools) for call in reply.tool_calls])
            episode.messages.append(self._parser.message(reply))
            is_calling = bool(reply.tool_calls or malformed)
            if is_calling and has_stopped and len(episode.called) + 1 < self._max_turns and self._rows.room(number) > 0:
                self._rows.pause(number)
                self._to_call.append((number, reply, malformed))
                return
        episode.is_cut = is_calling or not has_stopped

    def _call(self, number: int, reply: Reply, malformed: int) -> list[_Call]:
        assert self._tools is not None
        calls = []
        for name, arguments in ((each["function"]["name"], each["function"]["arguments"]) for each in reply.tool_calls):
            outcome = self._tools.call(self._episodes[number].environment, name, arguments)
            calls.append(_Call(name, outcome, time.monotonic() + self._tools.timeout))
        self._waiting[number] = calls = calls + [_Call("unknown", finished(None, ValueError(_MALFORMED)))] * malformed
        return calls

    def _add_results(self, number: int, calls: list[_Call]) -> None:
        episode, room = self._episodes[number], self._rows.room(number)
        assert self._tools is not None and episode.prompt.task is not None
        outcomes = [outcome_by_now(call.outcome) for call in calls]
        texts, failed = zip(*(result_text(outcome, self._tools.timeout) for outcome in outcomes), strict=True)
        episode.called.append(names := [call.name for call in calls])
        episode.failures += sum(failed)
        may_fit = sum(map(len, texts)) < room * _LONGEST_TOKEN
        if may_fit and len(ids := self._chat.after_calls(episode.called, texts, episode.prompt.task.options)) < room:
            episode.messages += [
                {"role": "tool", "name": n, "content": text} for n, text in zip(names, texts, strict=True)
            ]
            episode.ids += ids
            episode.labels += [IGNORE] * len(ids)
            episode.turn_start = len(episode.ids)
            self._rows.resume(number, ids)
        else:
            episode.is_cut = True
            self._rows.drop(number)


@contextmanager
def _meanwhile(action: Callable[[], None], device: torch.device) -> Iterator[None]:
    """Repeats an action on another thread, from when the block has taken a while until it ends."""
    is_over = threading.Event()

    def repeat() -> None:
        if not is_over.wait(_GRACE_SECONDS):
            with torch.cuda.device(device if device.type == "cuda" else -1):
                while not is_over.is_set():
                    action()

    with ThreadPoolExecutor(1) as pool:
        repeating = pool.submit(copy_context().run, repeat)
        try:
            yield
        finally:
            is_over.set()
    repeating.result()
