"""Samples answers with the weights that train, and scores them.  N answers, G in a group, C tokens in each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moezoo.data.prompts import Prompt
from moezoo.errors import RewardError
from moezoo.inference.evaluation import evaluating
from moezoo.inference.generation import Sampling, decode
from moezoo.inference.rewards import Answer
from moezoo.job.job import Job
from moezoo.ranks import exchange
from moezoo.weights.stopping import generation_config, stop_tokens


@dataclass
class Rollout:
    prompt: Prompt
    ids: list[int] = field(default_factory=list)
    reward: float | None = None  # None if no function applies
    rank: int = 0  # that sampled it. Only there does it have the rest
    log_probabilities: list[float] = field(default_factory=list)
    experts: Tensor | None = None  # of all its tokens but the last, the prompt's included


class Sampler:
    """Every rank calls it with the same prompts, answers its share of them, and learns what the others answered."""

    def __init__(self, job: Job) -> None:
        assert job.recipe.grpo is not None and job.rewards is not None
        self._job, self._settings, self._rewards = job, job.recipe.grpo, job.rewards
        self._stops = stop_tokens(generation_config(job.model.metadata.files, job.model.metadata.config))

    def groups(self, prompts: Sequence[Prompt], number: int) -> list[Rollout]:
        """Samples a group for each prompt. The draws depend on the seed and the step's number alone."""
        settings, ranks = self._settings, self._job.world.size
        size = settings.group if len(prompts) >= ranks else 1  # a group is divided only so that no rank is idle
        repeated = [prompt for prompt in prompts for _ in range(settings.group)]
        rollouts = [Rollout(prompt, rank=index // size % ranks) for index, prompt in enumerate(repeated)]
        random = np.random.RandomState(np.array([self._job.recipe.train.seed, number], np.uint64).view(np.uint32))
        draws_NC = random.random_sample((len(rollouts), settings.max_new_tokens))
        return self._answer(rollouts, Sampling(settings.temperature), draws_NC)

    def greedy(self, prompts: Sequence[Prompt]) -> list[Rollout]:
        ranks = self._job.world.size
        return self._answer([Rollout(prompt, rank=n % ranks) for n, prompt in enumerate(prompts)], Sampling())

    def text(self, rollout: Rollout) -> str:
        ids = rollout.ids if self.is_cut(rollout) else rollout.ids[:-1]
        return self._job.encoder.tokenizer.decode(ids, skip_special_tokens=True)

    def is_cut(self, rollout: Rollout) -> bool:
        return rollout.ids[-1] not in self._stops

    def _answer(
        self, rollouts: list[Rollout], sampling: Sampling, draws_NC: NDArray[np.float64] | None = None
    ) -> list[Rollout]:
        job, places = self._job, [n for n, each in enumerate(rollouts) if each.rank == self._job.world.rank]
        own = [rollouts[place] for place in places]
        with evaluating(job.model):
            for token in decode(
                job.model,
                [each.prompt.ids for each in own],
                sampling,
                max_new_tokens=self._settings.max_new_tokens,
                stops=self._stops,
                rows=job.plan.decoding_rows,
                draws=None if draws_NC is None else torch.from_numpy(draws_NC[places]),
            ):
                rollout = own[token.prompt]
                rollout.ids.append(token.id)
                rollout.log_probabilities.append(token.log_probability)
                rollout.experts = token.experts
        by_rank = [iter(each) for each in _on_all_ranks(lambda: self._scored(own))]
        for rollout in rollouts:
            rollout.ids, rollout.reward = next(by_rank[rollout.rank])
        return rollouts

    def _scored(self, own: list[Rollout]) -> "_Scored":
        tokenizer = self._job.encoder.tokenizer
        rewards = self._rewards.score([Answer.of(each.prompt, self.text(each), each.ids, tokenizer) for each in own])
        return [(each.ids, reward) for each, reward in zip(own, rewards, strict=True)]


_Scored = list[tuple[list[int], float | None]]


def _on_all_ranks(score: Callable[[], _Scored]) -> list[_Scored]:
    """Gathers the ranks' results. If a reward fails on one, all raise that error, and so can still save together."""
    try:
        results = exchange(score())
    except RewardError as error:
        results = exchange(error)  # type: ignore[arg-type]
    for result in results:
        if isinstance(result, RewardError):
            raise result
    return results
