"""Samples answers with the weights that train, and scores them.  N answers, G in a group, C tokens in each."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moezoo.data.prompts import Prompt
from moezoo.data.replies import Parser, Reply
from moezoo.errors import RewardError
from moezoo.inference.evaluation import evaluating
from moezoo.inference.generation import Sampling, decode
from moezoo.inference.rewards import Answer, Scoring
from moezoo.job.job import Job
from moezoo.parallel.fsdp import gathered_whole
from moezoo.ranks import exchange
from moezoo.signals import Signalled, interruptible
from moezoo.weights.stopping import generation_config, stop_tokens

_Result = TypeVar("_Result")


@dataclass
class Rollout:
    prompt: Prompt
    ids: list[int] = field(default_factory=list)
    reward: float | None = None  # None if no function applies
    extras: dict[str, Any] = field(default_factory=dict)  # that the functions logged for it
    rank: int = 0  # that sampled it. Only there does it have the rest
    log_probabilities: list[float] = field(default_factory=list)
    experts: Tensor | None = None  # of all its tokens but the last, the prompt's included


class Sampler:
    """Every rank calls it with the same prompts, answers its share of them, and learns what the others answered."""

    def __init__(self, job: Job) -> None:
        assert job.recipe.grpo is not None and job.rewards is not None
        self._job, self._settings, self._rewards = job, job.recipe.grpo, job.rewards
        self._stops = stop_tokens(generation_config(job.model.metadata.files, job.model.metadata.config))
        self._parser, self._scoring = Parser(job.encoder.tokenizer, job.encoder.files, self._stops), Scoring()
        self.logged: dict[str, list[float]] = {}  # by the functions of all ranks, for the last answers

    def groups(self, prompts: Sequence[Prompt], number: int) -> list[Rollout]:
        """Samples a group for each prompt. The draws depend on the seed and the step's number alone."""
        settings, ranks = self._settings, self._job.world.size
        size = settings.group if len(prompts) >= ranks else 1  # a group is divided only so that no rank is idle
        repeated = [prompt for prompt in prompts for _ in range(settings.group)]
        rollouts = [Rollout(prompt, rank=index // size % ranks) for index, prompt in enumerate(repeated)]
        random = np.random.RandomState(np.array([self._job.recipe.train.seed, number], np.uint64).view(np.uint32))
        draws_NC = random.random_sample((len(rollouts), settings.max_new_tokens))
        return self._answer(rollouts, number - 1, Sampling(settings.temperature), draws_NC)

    def greedy(self, prompts: Sequence[Prompt], done: int) -> list[Rollout]:
        ranks = self._job.world.size
        return self._answer([Rollout(prompt, rank=n % ranks) for n, prompt in enumerate(prompts)], done, Sampling())

    def reply(self, rollout: Rollout) -> Reply:
        return self._parser.parse(rollout.prompt.ids, rollout.ids, rollout.prompt.tools)

    def is_cut(self, rollout: Rollout) -> bool:
        return rollout.ids[-1] not in self._stops

    def _answer(
        self, rollouts: list[Rollout], done: int, sampling: Sampling, draws_NC: NDArray[np.float64] | None = None
    ) -> list[Rollout]:
        job, places = self._job, [n for n, each in enumerate(rollouts) if each.rank == self._job.world.rank]
        own = [rollouts[place] for place in places]
        with evaluating(job.model), gathered_whole(job.model) if job.plan.gathers_once else nullcontext():
            for token in decode(
                job.model,
                [each.prompt.ids for each in own],
                sampling,
                max_new_tokens=self._settings.max_new_tokens,
                stops=self._stops,
                rows=job.plan.decoding_rows,
                draws=None if draws_NC is None else torch.from_numpy(draws_NC[places]),
                keeps_experts=draws_NC is not None,
            ):
                rollout = own[token.prompt]
                rollout.ids.append(token.id)
                rollout.log_probabilities.append(token.log_probability)
                rollout.experts = token.experts
        self._scoring, self.logged = Scoring(done, len(job.steps)), defaultdict(list)
        for rank, (scored, metrics, columns) in enumerate(_on_all_ranks(lambda: (self._scored(own), *self._logs()))):
            for place, rollout in enumerate(each for each in rollouts if each.rank == rank):
                rollout.ids, rollout.reward = scored[place]
                rollout.extras = {name: values[place] for name, values in columns.items() if place < len(values)}
            for name, values in metrics.items():
                self.logged[name] += values
        return rollouts

    def _scored(self, own: list[Rollout]) -> list[tuple[list[int], float | None]]:
        rewards = self._rewards.score([Answer.of(each.prompt, each.ids, self._parser) for each in own], self._scoring)
        return [(each.ids, reward) for each, reward in zip(own, rewards, strict=True)]

    def _logs(self) -> tuple[dict[str, list[float]], dict[str, list[Any]]]:
        """Returns what the functions logged, as values that other ranks and samples.jsonl can take."""
        text = json.dumps(self._scoring.columns, skipkeys=True, default=_plain)
        return self._scoring.metrics, json.loads(text, parse_constant=str)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _on_all_ranks(score: Callable[[], _Result]) -> list[_Result]:
    """Gathers the ranks' results. If a reward fails on one, all raise that error, and so can still save together."""
    try:
        results = exchange(interruptible(score))
    except (RewardError, Signalled) as error:
        results = exchange(error)  # type: ignore[arg-type]
    for result in results:
        if isinstance(result, RewardError | Signalled):
            raise result
    return results
