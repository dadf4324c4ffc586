"""Group relative policy optimization (Shao et al. 2024), with one update for each sampling.

N answers, P prompts, G answers to each, C tokens of an answer, M labels and T tokens of a micro-batch, L MoE layers,
K experts per token.
"""

import json
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from moezoo.console import progress, warn
from moezoo.data import batching
from moezoo.data.batching import Step
from moezoo.data.examples import Examples
from moezoo.data.prompts import Prompt, prompts_in
from moezoo.data.replies import Parser, Reply
from moezoo.distributed.context import team_of
from moezoo.distributed.sync import exchange, local, raising_together, reshard
from moezoo.errors import RewardError
from moezoo.inference.cache import CachedModel
from moezoo.inference.episodes import Episode, Player, begin
from moezoo.inference.evaluate import Means, evaluating, stop_if_wanted
from moezoo.inference.generate import Continuations, Sampling
from moezoo.inference.rewards import Scoring
from moezoo.nn.batch import Batch
from moezoo.plan.costs import Needs
from moezoo.recipe import Recipe
from moezoo.run.job import Job
from moezoo.run.metrics import read_metrics
from moezoo.signals import Signalled, interruptible
from moezoo.spec import IGNORE

_SAMPLES = 2  # prompts of a step whose best and worst answers are kept
_FUTILE_STEPS = 5  # in a row with nothing to learn from, after which there is a warning
# Keys of metrics.jsonl, beside those of `Grpo.sample`, that a reward's `log_metric` must not replace.
_TAKEN = {"step", "loss", "aux_loss", "kl", "log_prob_gap", "reward", "reward_std", "lr", "grad_norm", "seconds", "mfu"}
_TAKEN |= {"tokens", "label_tokens", "computed_tokens", "tokens_per_second", "peak_gib", "balance"}


@dataclass(eq=False)
class Rollout(Episode):
    """A scored episode. Only the rank that sampled it has its log-probabilities and its experts."""

    rank: int = 0
    reward: float | None = None  # None if no function applies
    rewards: dict[str, float | None] = field(default_factory=dict)  # of each function, by its key in the metrics
    extras: dict[str, Any] = field(default_factory=dict)  # that the functions logged for it


@dataclass(frozen=True, kw_only=True)
class SampledStep(Step):
    """A step whose examples are the answers that train, and whose token counts cover all the sampled answers."""

    rollouts: list[Rollout]
    advantages_N: NDArray[np.float64]
    trained_N: NDArray[np.bool_]

    @property
    def tokens(self) -> int:
        return sum(len(each.prompt.ids) + len(each.ids) for each in self.rollouts)

    @property
    def label_tokens(self) -> int:
        return self.metrics["completion_tokens"]


@dataclass(frozen=True, kw_only=True)
class AnswerBatch(Batch):
    advantages_M: Tensor
    sampled_M: Tensor  # the log-probabilities that sampling saw
    reference_M: Tensor | None = None  # and those of the starting model


class Grpo:
    def __init__(self, job: Job) -> None:
        assert job.recipe.grpo is not None
        self._job, self._world, self._settings, self._sampler = job, job.world, job.recipe.grpo, Sampler(job)
        self.METRICS: tuple[str, ...] = ("loss", "log_prob_gap", *["kl"] * bool(self._settings.beta))
        self._start: dict[Tensor, Tensor] = {}  # this rank's part of each trained parameter, for the KL term
        self._futile, self._folder = 0, Path()
        self._last: int | None = None  # the step that this process has sampled last

    @staticmethod
    def needs(recipe: Recipe) -> Needs:
        grpo = recipe.grpo
        assert grpo is not None
        return Needs(
            answers=grpo.group,
            answer_tokens=grpo.max_new_tokens,
            batch_examples=batching.USUAL_PROMPTS,
            rewards=tuple(grpo.reward),
            starting_model=bool(grpo.beta),
            copies_weights=bool(grpo.beta),
        )

    def begin(self, folder: Path, resumes: bool) -> None:
        self._folder = folder
        if self._settings.beta:
            reshard(model := self._job.model)
            self._start = {each: local(each.detach()).clone() for each in model.parameters() if each.requires_grad}

    def sample(self, number: int, step: Step) -> SampledStep:
        started, group, self._last = time.perf_counter(), self._settings.group, number
        rollouts = self._sampler.groups(prompts_in(step.examples), number)
        rewards_N = np.array([each.reward for each in rollouts], np.float64)
        advantages_PG = advantages(rewards_N.reshape(-1, group))
        trained_N = (advantages_PG.any(axis=1) | bool(self._settings.beta)).repeat(group)
        metrics = _metrics(rollouts) | {"equal_groups": int((~advantages_PG.any(axis=1)).sum())}
        for name, values in self._sampler.logged.items():
            if finite := list(filter(math.isfinite, values)):
                is_taken = name in _TAKEN or name in metrics or name.startswith(("eval_", "reward/"))
                metrics["logged/" * is_taken + name] = fmean(finite)
        self._futile = 0 if advantages_PG.any() else self._futile + 1
        if self._futile == _FUTILE_STEPS:
            warn(
                f"For {_FUTILE_STEPS} steps each group's rewards have been equal, so they teach nothing. See "
                f"samples.jsonl: the task may be too hard or too easy, or grpo.max_new_tokens too low "
                f"({metrics['cut_answers']} of this step's {len(rollouts)} answers were cut)."
            )
        return SampledStep(
            _examples([each for each, trains in zip(rollouts, trained_N, strict=True) if trains]),
            step.ends_epoch,
            metrics=metrics,
            samples=self._samples(rollouts, advantages_PG),  # made as they are written, where a fault ends no run
            seconds=time.perf_counter() - started,
            rollouts=rollouts,
            advantages_N=advantages_PG.ravel(),
            trained_N=trained_N,
        )

    def micro_batches(self, step: Any) -> list[AnswerBatch]:
        """Packs the answers that this rank's team sampled, so that their recorded experts need travel no further."""
        job, limit, team = self._job, self._job.micro_batch_tokens, team_of(self._job.model)
        own_N = np.flatnonzero(step.trained_N & [each.rank // team.size == job.teams.rank for each in step.rollouts])
        known = team.gather([step.rollouts[index] for index in own_N])
        rollouts = [versions[versions[0].rank % team.size] for versions in zip(*known, strict=True)]
        examples = _examples(rollouts).for_model(job.model.spec, self._world.device.type != "cpu")
        share = job.recipe.train.share_prefixes
        limit = max(limit, examples.longest() if rollouts else 0)  # the plan cannot know what an environment will say
        groups, shares = batching.divided(examples, limit, 1, share) if rollouts else ([], False)
        groups += [[]] * (max(exchange(len(groups))) - len(groups))
        batches = [
            _with_answers(
                batching.pack(examples[group], limit, shares),
                [rollouts[index] for index in group],
                step.advantages_N[own_N[group]],
            )
            for group in groups
        ]
        if not self._settings.beta:
            return batches
        with self._starting_model(), evaluating(job.model):
            return [replace(b, reference_M=self._reference(b)) for b in batches]

    def loss(self, step: Step, batch: AnswerBatch, hidden_TD: Tensor) -> list[Tensor]:
        now_M = self._log_probabilities(batch, hidden_TD)
        ratios_M = (now_M - now_M.detach()).exp()  # ones, with the gradient of the log-probabilities
        loss = -(ratios_M * batch.advantages_M).sum() / step.label_tokens
        gap = (now_M.detach() - batch.sampled_M).abs().sum() / step.examples.label_tokens
        if batch.reference_M is None:
            return [loss, gap]
        behind_M = batch.reference_M - now_M
        kl = (ratios_M * (behind_M.expm1() - behind_M)).sum() / step.label_tokens
        return [loss + self._settings.beta * kl, gap, kl]

    def evaluate(self, examples: Examples, wants_to_stop: Callable[[], bool]) -> Means:
        """Scores greedy answers. The loss is minus their mean reward, so that lower is better."""
        found, size = defaultdict[str, list[float]](list), 4 * self._job.plan.decoding_rows * self._world.size
        done = self._last or max((line["step"] for line in read_metrics(self._folder)), default=0)
        with progress("evaluating", len(examples)) as advance:
            for start in range(0, len(examples), size):
                stop_if_wanted(wants_to_stop, self._world)
                rollouts = self._sampler.greedy(prompts_in(examples[start : start + size]), done)
                for key, values in _rewards(rollouts).items():
                    found[key] += values
                advance(len(rollouts))
        if not (rewards := found["reward"]):
            raise RewardError(f"No reward applies to any of {len(examples):,} held-out records. Change data.eval.")
        return Means({"loss": -fmean(rewards), **{key: fmean(each) for key, each in found.items()}}, len(rewards))

    def _log_probabilities(self, batch: AnswerBatch, hidden_TD: Tensor) -> Tensor:
        return -self._job.model.label_losses(batch, hidden_TD, self._settings.temperature)

    def _reference(self, batch: AnswerBatch) -> Tensor:
        """Runs the starting model, which chooses its own experts, on the rows of the training pass, to round alike."""
        batch = replace(batch, experts_LTK=None).for_labels().to(self._world.device)
        return self._job.model.apply_loss(batch, partial(self._log_probabilities, batch))[0]

    @contextmanager
    def _starting_model(self) -> Iterator[None]:
        self._swap_with_start()
        try:
            yield
        finally:
            self._swap_with_start()

    def _swap_with_start(self) -> None:
        for parameter, other in self._start.items():
            self._start[parameter] = (held := local(parameter.detach())).clone()
            held.copy_(other)

    def _samples(self, rollouts: list[Rollout], advantages_PG: NDArray[np.float64]) -> Iterator[dict[str, Any]]:
        """Yields the best and the worst answer to a few prompts, and prefers those whose answers differ."""
        for group in np.argsort(~advantages_PG.any(axis=1), kind="stable")[:_SAMPLES]:
            for place in np.argsort(advantages_PG[group], kind="stable")[[-1, 0]]:
                rollout = rollouts[group * self._settings.group + place]
                reply = self._sampler.reply(rollout)
                line = {"prompt": rollout.prompt.prompt, "completion": reply.content, **reply.beside_content()}
                line |= {"messages": rollout.messages} if rollout.messages else {}
                line |= {"reward": rollout.reward, **rollout.rewards, "cut": rollout.is_cut}
                yield line | {"logged/" * (key in (*line, "step")) + key: each for key, each in rollout.extras.items()}


def advantages(rewards_PG: NDArray[np.float64]) -> NDArray[np.float64]:
    """Standardises each group's rewards. A NaN stands for no reward: it is left out, and gets no advantage."""
    advantages_PG = np.zeros_like(rewards_PG)
    for rewards_G, advantages_G in zip(rewards_PG, advantages_PG, strict=True):
        if len(set(scored := rewards_G[has_G := ~np.isnan(rewards_G)])) > 1:
            advantages_G[has_G] = (scored - scored.mean()) / (scored.std(ddof=1) + 1e-4)
    return advantages_PG


def _rewards(rollouts: Sequence[Rollout]) -> dict[str, list[float]]:
    """Lists the sums and each function's own values, wherever they apply."""
    each_values = [{"reward": each.reward, **each.rewards} for each in rollouts]
    found = {key: [value for each in each_values if (value := each[key]) is not None] for key in each_values[0]}
    return defaultdict(list, {key: values for key, values in found.items() if values})


def _metrics(rollouts: Sequence[Rollout]) -> dict[str, Any]:
    rewards, count = _rewards(rollouts), len(rollouts)
    tokens, cut = sum(each.sampled_tokens for each in rollouts), sum(each.is_cut for each in rollouts)
    metrics: dict[str, Any] = {key: fmean(values) for key, values in rewards.items()}
    metrics |= {"reward_std": stdev(rewards["reward"])} if len(rewards["reward"]) > 1 else {}
    metrics |= {"completion_tokens": tokens, "tokens_per_answer": tokens / count}
    metrics |= {"cut_answers": cut, "cut_share": cut / count, "unscored_answers": count - len(rewards["reward"])}
    if rollouts[0].messages:
        calls = sum(len(names) for each in rollouts for names in each.called)
        metrics |= {
            "tool_calls": calls / count,
            "tool_failures": sum(each.failures for each in rollouts) / (calls or 1),
        }
    return metrics


def _examples(rollouts: Sequence[Rollout]) -> Examples:
    return Examples.of((each.prompt.ids + each.ids, [IGNORE] * len(each.prompt.ids) + each.labels) for each in rollouts)


def _with_answers(batch: Batch, rollouts: list[Rollout], advantages_N: NDArray[np.float64]) -> AnswerBatch:
    shared = batch.sharing.shared if batch.sharing is not None else [0] * len(rollouts)
    experts = [  # a last token was never fed to the model, so it keeps the router's choice, as padding does
        F.pad(each.experts.transpose(0, 1), (0, 0, 0, 1), value=-1)[:, start:]
        for each, start in zip(rollouts, shared, strict=True)
        if each.experts is not None
    ]
    if experts:
        padding = len(batch.input_ids_T) - batch.computed_tokens
        batch = replace(batch, experts_LTK=F.pad(torch.cat(experts, dim=1), (0, 0, 0, padding), value=-1))
    return AnswerBatch(
        **vars(batch),
        advantages_M=torch.from_numpy(advantages_N.repeat([each.sampled_tokens for each in rollouts])).float(),
        sampled_M=torch.tensor([value for each in rollouts for value in each.log_probabilities]),
    )


class Sampler:
    """Samples and scores answers. Every rank gets the same prompts, answers its share, and learns the others'."""

    def __init__(self, job: Job) -> None:
        assert job.recipe.grpo is not None and job.rewards is not None
        self._job, self._settings, self._rewards = job, job.recipe.grpo, job.rewards
        self._stops = job.stops + (job.encoder.chat.call_stops() if job.tools else [])
        self._parser = Parser(job.encoder.tokenizer, job.encoder.files, self._stops)
        self._kept: list[CachedModel] = []
        self.logged: dict[str, list[float]] = {}  # by the functions of all ranks, for the last answers

    def groups(self, prompts: Sequence[Prompt], number: int) -> list[Rollout]:
        """Samples a group for each prompt. The draws depend on the seed and the step's number alone."""
        settings, ranks, seed = self._settings, self._job.world.size, self._job.recipe.train.seed
        size = settings.group if len(prompts) >= ranks else 1  # a group is divided only so that no rank is idle
        repeated = [prompt for prompt in prompts for _ in range(settings.group)]
        draws_NC = batching.seeded(seed, number).random_sample((len(repeated), settings.max_new_tokens))
        # A group's environments draw the same task, or its advantages would compare tasks and not answers.
        seeds = [f"{seed} {number} {place // settings.group}" for place in range(len(repeated))]
        return self._answer(repeated, seeds, size, number - 1, draws_NC)

    def greedy(self, prompts: Sequence[Prompt], done: int) -> list[Rollout]:
        return self._answer(prompts, [f"{self._job.recipe.train.seed} {each.line}" for each in prompts], 1, done)

    def reply(self, rollout: Rollout) -> Reply:
        return rollout.reply(self._parser)

    def _answer(
        self,
        prompts: Sequence[Prompt],
        seeds: list[str],
        size: int,
        done: int,
        draws_NC: NDArray[np.float64] | None = None,
    ) -> list[Rollout]:
        """Deals the prompts to the ranks, `size` at a time. If users' code fails on one, all raise, and can save."""
        job, scoring = self._job, Scoring(done, len(self._job.steps))
        ranks = [place // size % job.world.size for place in range(len(prompts))]
        places = [place for place, rank in enumerate(ranks) if rank == job.world.rank]
        with raising_together(RewardError, Signalled):
            episodes = begin([prompts[n] for n in places], [seeds[n] for n in places], job.tools, job.encoder)
        self._play(episodes, None if draws_NC is None else torch.from_numpy(draws_NC[places]))
        with raising_together(RewardError, Signalled):
            own = interruptible(partial(self._scored, episodes, scoring))
        light = [replace(each, log_probabilities=[], experts=None) for each in own]
        by_rank, self.logged = [], defaultdict(list)
        for rank, (rollouts, metrics) in enumerate(exchange((light, scoring.metrics))):
            by_rank.append(iter(own if rank == job.world.rank else rollouts))
            for name, values in metrics.items():
                self.logged[name] += values
        return [next(by_rank[rank]) for rank in ranks]

    def _play(self, episodes: list[Episode], draws_NC: Tensor | None) -> None:
        job, settings = self._job, self._settings
        with job.sampling():
            rows = Continuations(
                job.model,
                [each.prompt.ids for each in episodes],
                Sampling(0.0 if draws_NC is None else settings.temperature),
                max_new_tokens=settings.max_new_tokens,
                stops=self._stops,
                rows=job.plan.decoding_rows,
                draws=draws_NC,
                keeps_experts=draws_NC is not None,
                kept=self._kept if job.plan.keeps_graphs else [],
            )
            Player(episodes, rows, job.encoder, self._parser, job.tools, settings.max_turns).play()

    def _scored(self, episodes: list[Episode], scoring: Scoring) -> list[Rollout]:
        """Scores episodes. What the functions log becomes values that other ranks and samples.jsonl can take."""
        sums = self._rewards.score([each.answer(self._parser) for each in episodes], scoring)
        columns = json.loads(json.dumps(scoring.columns, skipkeys=True, default=_plain), parse_constant=str)
        return [
            Rollout(
                **vars(replace(episode, environment=None)),
                rank=self._job.world.rank,
                reward=sums[place],
                rewards={f"reward/{name}": values[place] for name, values in scoring.rewards.items()},
                extras={name: values[place] for name, values in columns.items() if place < len(values)},
            )
            for place, episode in enumerate(episodes)
        ]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
