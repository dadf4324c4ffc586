"""Distillation from a frozen teacher, on the data's answers or on the student's own (Agarwal et al. 2024).

T tokens and N labels of a micro-batch, M labels of its documents, D the student's hidden size and H the teacher's,
V vocab, P prompts, C tokens of an answer.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moezoo.console import progress, warn
from moezoo.data import batching
from moezoo.data.batching import Step, seeded
from moezoo.data.examples import Example, Examples
from moezoo.distributed.context import own_labels, team_of
from moezoo.distributed.sync import exchange
from moezoo.errors import UsageError
from moezoo.inference.evaluate import Means, evaluating, stop_if_wanted
from moezoo.inference.generate import Sampling, decode
from moezoo.kernels.compile import Compiler, cause_of
from moezoo.kernels.divergence import Compare, Divergence, compare_in_pieces, divergence_sum, fused_compare
from moezoo.kernels.loss import ready_for_gemm
from moezoo.nn.batch import Batch
from moezoo.plan.costs import Needs
from moezoo.recipe import Recipe, Share
from moezoo.run.job import Job
from moezoo.spec import IGNORE

_SAMPLES = 2  # answers of a step that are kept


@dataclass(frozen=True, kw_only=True)
class TaughtBatch(Batch):
    teacher_NH: Tensor  # the teacher's final hidden states


@dataclass(frozen=True, kw_only=True)
class TaughtStep(Step):
    batches: list[TaughtBatch]


class Distill:
    METRICS: tuple[str, ...] = ("loss", "teacher_agreement")

    def __init__(self, job: Job) -> None:
        assert job.recipe.distill is not None
        self._job, self._settings, self._teacher = job, job.recipe.distill, Teacher(job)
        student, teacher = job.model.spec, self._teacher.model.spec
        vocab, caps = min(student.vocab_size, teacher.vocab_size), (student.logit_cap, teacher.logit_cap)
        self._divergence = Divergence(self._settings.beta, self._settings.temperature, vocab, *caps)
        self._stops = job.stops
        self._compare: Compare = compare_in_pieces
        if job.model.may_compile and job.world.device.type == "cuda":
            compiler = Compiler(lambda error: warn(f"The divergence runs eagerly ({cause_of(error)}).", any_rank=True))
            self._compare = compiler.for_any_length(fused_compare, eager=compare_in_pieces)

    @staticmethod
    def needs(recipe: Recipe) -> Needs:
        settings = recipe.distill
        assert settings is not None
        if settings.teacher is None:
            raise UsageError("Distillation needs a teacher. Name one with --set distill.teacher=MODEL.")
        return Needs(
            teacher=settings.teacher,
            answer_tokens=settings.max_new_tokens if settings.on_policy else 0,
            batch_examples=batching.USUAL_PROMPTS if settings.on_policy == 1 else None,
        )

    def begin(self, folder: Path, resumes: bool) -> None:
        pass

    def sample(self, number: int, step: Step) -> TaughtStep:
        started, train = time.perf_counter(), self._job.recipe.train
        if is_on_policy(self._settings.on_policy, train.seed, number):
            examples = self._answered(step.examples, seeded(train.seed, number))
            cut = sum(int(ids[-1]) not in self._stops for ids, _ in examples)
            metrics = {"completion_tokens": examples.label_tokens, "cut_answers": cut}
            step = Step(examples, step.ends_epoch, metrics, self._samples(examples[:_SAMPLES]))
        batches = self._taught(step.examples, train.share_prefixes)
        return TaughtStep(**vars(replace(step, seconds=time.perf_counter() - started)), batches=batches)

    def micro_batches(self, step: Any) -> list[TaughtBatch]:
        return step.batches

    def loss(self, step: Step, batch: TaughtBatch, hidden_TD: Tensor) -> list[Tensor]:
        return [each / step.label_tokens for each in self._sums(batch, hidden_TD)]

    def evaluate(self, examples: Examples, wants_to_stop: Callable[[], bool]) -> Means:
        """Measures on the data's answers. Prompts that have none get the student's, with the same draws each time."""
        job, random, labels = self._job, seeded(self._job.recipe.train.seed, 0), 0
        totals = torch.zeros(len(self.METRICS), dtype=torch.float64, device=job.world.device)
        with evaluating(job.model), progress("evaluating", len(examples)) as advance:
            for some in self._in_rounds(examples):
                stop_if_wanted(wants_to_stop, job.world)
                some = some if some.label_tokens else self._answered(some, random)
                for batch in self._taught(some, job.requested.train.share_prefixes):
                    batch = batch.to(job.world.device)
                    totals += torch.stack(job.model.apply_loss(batch, partial(self._sums, batch))[0])
                labels += some.label_tokens
                advance(len(some))
        return Means(dict(zip(self.METRICS, (job.teams.sum(totals) / labels).tolist(), strict=True)), labels)

    def _in_rounds(self, examples: Examples) -> Iterator[Examples]:
        """Yields about a step's tokens at a time, as the plan has room for."""
        problem = self._job.plan.problem
        lengths_N, stop = examples.lengths_N + problem.answer_tokens * (not examples.label_tokens), 0
        for run in batching.runs_within(replace(examples, lengths_N=lengths_N), problem.step_tokens):
            yield examples[stop : (stop := stop + len(run))]

    def _sums(self, batch: TaughtBatch, hidden_TD: Tensor) -> list[Tensor]:
        model, team = self._job.model, team_of(self._job.model)
        own, labels = own_labels(batch, team.rows(batch))
        student = hidden_TD.index_select(0, own.predictors_N), model.patched_head()
        teacher = batch.teacher_NH[labels], self._teacher.head_VH
        weights_N = None if own.sharing is None else own.sharing.weights_N
        sums = divergence_sum(*student, *teacher, self._divergence, self._compare, weights_N=weights_N)
        return [team.sum(each) for each in sums]

    def _taught(self, examples: Examples, share: Share) -> list[TaughtBatch]:
        """Packs this team's micro-batches. Its ranks divide their examples for the teacher, who packs them anew."""
        teams, team, limit = self._job.teams, team_of(self._job.model), self._job.micro_batch_tokens
        groups, shares = batching.divided(examples, limit, teams.size, share)
        groups = groups[teams.rank :: teams.size]
        own = [index for group in groups for index in group]
        parts = team.gather(self._teacher.states(examples, own[team.rank :: team.size]))
        states = {index: each for part in parts for index, each in part.items()}
        batches = []
        for group in groups:
            batch = batching.pack(examples[group], limit, shares)
            states_MH = torch.cat([self._teacher.no_states, *map(states.pop, group)])
            if batch.sharing is not None:
                states_MH = states_MH[np.unique(batch.sharing.labels_M.numpy(), return_index=True)[1]]
            batches.append(TaughtBatch(**vars(batch), teacher_NH=states_MH))
        return batches

    def _answered(self, examples: Examples, random: np.random.RandomState) -> Examples:
        """Has the student write each example's last answer. Every rank samples a share, and gets them all."""
        job, settings, own = self._job, self._settings, slice(self._job.world.rank, None, self._job.world.size)
        prompts = list(map(_prompt, examples))
        draws_PC = random.random_sample((len(prompts), settings.max_new_tokens))
        answers = [list[int]() for _ in prompts[own]]
        with job.sampling():
            for token in decode(
                job.model,
                prompts[own],
                Sampling(settings.temperature),
                max_new_tokens=settings.max_new_tokens,
                stops=self._stops,
                rows=job.plan.decoding_rows,
                draws=torch.from_numpy(draws_PC[own]),
            ):
                answers[token.prompt].append(token.id)
        by_rank = exchange(answers)
        answers = [by_rank[index % len(by_rank)][index // len(by_rank)] for index in range(len(prompts))]
        pairs = zip(prompts, answers, strict=True)
        written = Examples.of((prompt + answer, [IGNORE] * len(prompt) + answer) for prompt, answer in pairs)
        return replace(written, branch_padding=examples.branch_padding)

    def _samples(self, examples: Examples) -> Iterator[dict[str, Any]]:
        text = self._job.encoder.tokenizer.decode
        for ids, labels in examples:
            prompt, answer = text(ids[labels == IGNORE]), text(ids[labels != IGNORE], skip_special_tokens=True)
            yield {"prompt": prompt, "completion": answer, "reward": None, "cut": int(ids[-1]) not in self._stops}


class Teacher:
    """Gives the teacher's final hidden states, and the head that turns a chunk of them into logits."""

    def __init__(self, job: Job) -> None:
        assert job.teacher is not None and job.plan.teacher is not None
        self._job, self.model, self._limit = job, job.teacher.model, job.plan.teacher.settings.pass_limit
        self.no_states = torch.empty(0, self.model.spec.hidden_size, dtype=self.model.dtype_in_use())
        with evaluating(self.model):
            if job.plan.teacher.settings.sharding.uses_fsdp:  # which gathers the head only for a pass
                empty = Batch.pack(torch.zeros(0), None, []).to(job.world.device)
                head_VH = self.model.apply_loss(empty, lambda _: self.model.patched_head().clone())[0]
            else:
                head_VH = self.model.patched_head().detach()
            self.head_VH = ready_for_gemm(head_VH, self.no_states.dtype)

    def states(self, examples: Examples, chosen: list[int]) -> dict[int, Tensor]:
        """Returns, on the host, the states that predict the labels of each chosen example. Every rank calls this."""
        device, share = self._job.world.device, self._job.requested.train.share_prefixes  # as it has no dropout
        own, states = examples[chosen].for_model(self.model.spec, device.type != "cpu"), dict[int, Tensor]()
        groups, shares = batching.divided(own, self._limit, 1, share) if chosen else ([], False)
        with evaluating(self.model):
            for group in groups + [[]] * (max(exchange(len(groups))) - len(groups)):
                batch = batching.pack(own[group], self._limit, shares)
                # An id beyond its rows is one that pads the student's vocabulary, and stands for no text.
                batch.input_ids_T.clamp_(max=self.model.spec.vocab_size - 1)
                batch = batch.to(device)
                rows_M = batch.predictors_N if batch.sharing is None else batch.predictors_N[batch.sharing.labels_M]
                states_MH = self.model.apply_loss(batch, partial(torch.index_select, dim=0, index=rows_M))[0].cpu()
                parts = states_MH.split(own.labelled_N[group].tolist()) if group else ()
                states |= {chosen[index]: part for index, part in zip(group, parts, strict=True)}
        return states


def is_on_policy(share: float, seed: int, number: int) -> bool:
    """Spreads this share of the steps evenly over a run, from an offset that the seed gives."""
    offset = seeded(seed).random_sample()
    return math.floor(number * share + offset) > math.floor((number - 1) * share + offset)


def _prompt(example: Example) -> list[int]:
    """Returns the tokens before an example's last run of labels, or all of them if it has no label."""
    is_learned = np.r_[False, example.labels[1:] != IGNORE]
    starts = np.flatnonzero(is_learned[1:] & ~is_learned[:-1]) + 1
    return example.input_ids[: starts[-1] if len(starts) else None].tolist()
