"""Group relative policy optimization (Shao et al. 2024), with one update for each sampling.

N answers, P prompts, G answers to each, C tokens of an answer, M labels and T tokens of a micro-batch, L MoE layers,
K experts per token.
"""

import json
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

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
from moezoo.distributed.fsdp import gathered_whole
from moezoo.distributed.sync import exchange, local, raising_together, reshard
from moezoo.errors import ChangedFileError, RewardError
from moezoo.hf.source import generation_config, stop_tokens
from moezoo.inference.evaluate import Means, evaluating, stop_if_wanted
from moezoo.inference.generate import Sampling, decode
from moezoo.inference.rewards import Answer, Scoring
from moezoo.nn.batch import Batch
from moezoo.plan.costs import Needs
from moezoo.recipe import Recipe
from moezoo.run.job import Job
from moezoo.run.metrics import read_metrics
from moezoo.signals import Signalled, interruptible
from moezoo.spec import IGNORE

_Result = TypeVar("_Result")

_SAMPLES = 2  # prompts of a step whose best and worst answers are kept
_FUTILE_STEPS = 5  # in a row with nothing to learn from, after which there is a warning
# Keys of metrics.jsonl, beside those of `Grpo.sample`, that a reward's `log_metric` must not replace.
_TAKEN = {"step", "loss", "aux_loss", "kl", "log_prob_gap", "reward", "reward_std", "lr", "grad_norm", "seconds", "mfu"}
_TAKEN |= {"tokens", "label_tokens", "computed_tokens", "tokens_per_second", "peak_gib", "balance"}


@dataclass
class Rollout:
    prompt: Prompt
    ids: list[int] = field(default_factory=list)
    reward: float | None = None  # None if no function applies
    extras: dict[str, Any] = field(default_factory=dict)  # that the functions logged for it
    rank: int = 0  # that sampled it. Only there does it have the rest
    log_probabilities: list[float] = field(default_factory=list)
    experts: Tensor | None = None  # of all its tokens but the last, the prompt's included


@dataclass(frozen=True, kw_only=True)
class SampledStep(Step):
    """A step whose examples are the answers that train, and whose token counts cover all the sampled answers."""

    rollouts: list[Rollout]
    advantages_N: NDArray[np.float64]
    trained_N: NDArray[np.bool_]

    @property
    def tokens(self) -> int:
        return sum(len(each.prompt.ids) for each in self.rollouts) + self.label_tokens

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
        scored = rewards_N[~np.isnan(rewards_N)]
        metrics = {
            **({"reward": scored.mean().item()} if len(scored) else {}),
            **({"reward_std": scored.std(ddof=1).item()} if len(scored) > 1 else {}),
            "completion_tokens": sum(len(each.ids) for each in rollouts),
            "cut_answers": sum(map(self._sampler.is_cut, rollouts)),
            "unscored_answers": len(rollouts) - len(scored),
            "equal_groups": int((~advantages_PG.any(axis=1)).sum()),
        }
        for name, values in self._sampler.logged.items():
            if finite := list(filter(math.isfinite, values)):
                is_taken = name in _TAKEN or name in metrics or name.startswith("eval_")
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
        rewards, size = list[float](), 4 * self._job.plan.decoding_rows * self._world.size
        done = self._last or max((line["step"] for line in read_metrics(self._folder)), default=0)
        with progress("evaluating", len(examples)) as advance:
            for start in range(0, len(examples), size):
                stop_if_wanted(wants_to_stop, self._world)
                rollouts = self._sampler.greedy(prompts_in(examples[start : start + size]), done)
                rewards += [each.reward for each in rollouts if each.reward is not None]
                advance(len(rollouts))
        if not rewards:
            raise RewardError(f"No reward applies to any of {len(examples):,} held-out records. Change data.eval.")
        return Means({"loss": -fmean(rewards), "reward": fmean(rewards)}, len(rewards))

    def _log_probabilities(self, batch: AnswerBatch, hidden_TD: Tensor) -> Tensor:
        return -self._job.model.label_losses(batch, hidden_TD, self._settings.temperature)

    def _reference(self, batch: AnswerBatch) -> Tensor:
        batch = replace(batch, experts_LTK=None).to(self._world.device)  # the starting model chooses its own experts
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
                line |= {"reward": rollout.reward, "cut": self._sampler.is_cut(rollout)}
                yield line | {"logged/" * (key in (*line, "step")) + key: each for key, each in rollout.extras.items()}


def advantages(rewards_PG: NDArray[np.float64]) -> NDArray[np.float64]:
    """Standardises each group's rewards. A NaN stands for no reward: it is left out, and gets no advantage."""
    advantages_PG = np.zeros_like(rewards_PG)
    for rewards_G, advantages_G in zip(rewards_PG, advantages_PG, strict=True):
        if len(set(scored := rewards_G[has_G := ~np.isnan(rewards_G)])) > 1:
            advantages_G[has_G] = (scored - scored.mean()) / (scored.std(ddof=1) + 1e-4)
    return advantages_PG


def _examples(rollouts: Sequence[Rollout]) -> Examples:
    return Examples.of((each.prompt.ids + each.ids, [IGNORE] * len(each.prompt.ids) + each.ids) for each in rollouts)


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
        advantages_M=torch.from_numpy(advantages_N.repeat([len(each.ids) for each in rollouts])).float(),
        sampled_M=torch.tensor([value for each in rollouts for value in each.log_probabilities]),
    )


class Sampler:
    """Samples and scores answers. Every rank gets the same prompts, answers its share, and learns the others'."""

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
        gathered = gathered_whole(job.model) if job.plan.gathers_once else nullcontext()
        with raising_together(ChangedFileError), evaluating(job.model), gathered:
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
