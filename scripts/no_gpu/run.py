"""Sets a run up as `moezoo train` does, and replaces all that would look at a value: the device holds none."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import moezoo
from benchmark.random_model import write_empty_tokenizer
from moezoo.checkpoint import Base
from moezoo.data.batching import Step
from moezoo.data.cache import load_data
from moezoo.distributed.experts import AllToAllDispatcher
from moezoo.distributed.world import World
from moezoo.errors import UsageError
from moezoo.inference.cache import CachedModel
from moezoo.inference.episodes import Episode
from moezoo.inference.generate import Sampling
from moezoo.inference.rewards import Rewards
from moezoo.nn import experts as tuned
from moezoo.nn.attention import Attention
from moezoo.nn.decoder import Decoder
from moezoo.nn.linear import Lora
from moezoo.nn.lora import tune_experts, tuned_experts
from moezoo.nn.ngrams import HashedEmbedding
from moezoo.plan.machine import published
from moezoo.recipe import Recipe, changed
from moezoo.run.job import PlannedJob
from moezoo.stream.schedule import _Stage
from moezoo.train.objectives.dpo import References
from moezoo.train.optimizer import Optimizer
from moezoo.train.setup import load, prepare
from moezoo.train.step import Trainer
from no_gpu.cards import DOCUMENT, Card
from no_gpu.driver import Driver
from no_gpu.ranks import Links
from no_gpu.records import ANSWER, records


class Run:
    def __init__(self, options: Any, config: dict[str, Any], card: Card, driver: Driver, folder: Path) -> None:
        self._ranks, self.passes, self._folder = options.ranks, options.passes, folder
        self._length = options.length or DOCUMENT
        self._steps: dict[int, Step] = {}
        (folder / "config.json").write_text(json.dumps(config))
        overrides = {
            "model.name": folder,
            "model.device": "cuda",
            "data.train": folder / "data.jsonl",
            "train.micro_batch_tokens": options.tokens,
            "train.batch_tokens": options.tokens * options.ranks * options.passes,
            "train.check_memory": False,
        }
        overrides |= ({"data.max_length": options.length} if options.length else {}) | options.set
        recipe = moezoo.Recipe.load(options.recipe, overrides=overrides)
        if isinstance(recipe.train.batch_tokens, int):
            self.passes = max(1, recipe.train.batch_tokens // (options.tokens * options.ranks))
        if recipe.grpo and options.ranks > 1:
            raise UsageError("A dry run of GRPO takes one rank, as the ranks exchange their answers.")
        if recipe.grpo:
            recipe = changed(recipe, {"grpo.max_new_tokens": ANSWER})
            write_empty_tokenizer(folder)
        self._write(recipe, options.tokens)
        machine, self.links = published(card.name).sized(options.ranks), Links(options.ranks)
        machine = replace(machine, host_memory=options.host_memory and int(options.host_memory * 2**30))
        patch("moezoo.plan.placement.of_world", lambda *_, **__: machine).start()
        patch("moezoo.train.setup.fetch_base", _no_weights).start()
        patch("moezoo.methods.esft.Esft.before_loading", _spread_tuned_experts).start()
        patch("moezoo.nn.backends._agrees", _runs).start()
        look_up = HashedEmbedding._look_up
        patch.object(HashedEmbedding, "_look_up", lambda table, rows: look_up(table, rows.zero_())).start()
        patch.object(References, "of", lambda _, pairs: torch.zeros(len(pairs), 2).double()).start()
        patch.object(Episode, "answer", lambda *_: None).start()
        patch.object(Rewards, "score", lambda _, answers, scoring: list(range(len(answers)))).start()
        patch.object(CachedModel, "_replay", lambda cached, rows: cached._step(rows, cached._length)).start()
        job = prepare(recipe, World(torch.device("cuda", 0), 0, machine.ranks, machine.local_size))
        self._ranks //= job.sharding.context_degree  # those that divide a micro-batch count as one
        self._routing = _Routing(driver, job, options.skew)
        self._routing.expect(options.tokens)
        # The host would really fill and update state that it has no room for.
        parts = Optimizer._parts
        patch.object(Optimizer, "_parts", lambda own: (each for each in parts(own) if each[1].weight.is_cuda)).start()
        with patch.object(Lora, "reset_parameters", lambda _: None):
            self.job = load(job)
        with patch("torch.zeros_like", torch.empty_like):
            self._trainer = Trainer(self.job)
        if recipe.grpo:
            self._trainer.objective.begin(folder, resumes=False)

    def step(self, tokens: int) -> None:
        """Takes a step on micro-batches of this many tokens. GRPO samples for only the first step of each size."""
        objective = self._trainer.objective
        self._routing.expect(tokens)
        if tokens not in self._steps:
            examples = load_data([self._write(self.job.recipe, tokens)], self.job.encoder).examples
            with self._routing.distinct_tokens():
                self._steps[tokens] = objective.sample(1, Step(examples, ends_epoch=False))
        with nullcontext() if self.job.plan.streamed else patch.object(PlannedJob, "micro_batch_tokens", tokens):
            batches = objective.micro_batches(self._steps[tokens])
        self._trainer.step(1, self._steps[tokens], batches)

    def keys_seen(self, tokens: int) -> float:
        """The mean over the queries of all attention layers. No window counts as shorter than the usual document."""
        length, layers = min(tokens, self._length), self.job.model.sublayers.values()
        windows = [
            min(length, max(DOCUMENT, each.spec.window or length)) for each in layers if isinstance(each, Attention)
        ]
        return fmean([window - window**2 / (2 * length) for window in windows] or [0])

    def _write(self, recipe: Recipe, tokens: int) -> str:
        path = self._folder / "data.jsonl"
        path.write_text("\n".join(map(json.dumps, records(recipe, tokens, self._ranks * self.passes, self._length))))
        return str(path)


class _Routing:
    """Answers the host's reads of how many rows each expert or rank has."""

    def __init__(self, driver: Driver, job: PlannedJob, skew: float) -> None:
        self._driver, self._rows, self._degree = driver, 0, job.sharding.context_degree
        self._top_k = max((moe.router.top_k for moe in job.model.spec.moes), default=0)
        driver.answer = lambda experts: self._shares(self._rows, experts, skew)
        read, over_stacks = AllToAllDispatcher._read, tuned.over_stacks

        def even_splits(dispatcher: AllToAllDispatcher, counts: Tensor) -> Tensor:
            """Each rank gets the tokens that random choices would send it."""
            ranks, own = counts.shape[1], counts.shape[2] - 1
            missed = math.comb((ranks - 1) * own, self._top_k) / math.comb(ranks * own, self._top_k)
            tokens = round(len(dispatcher._experts_TK) * (1 - missed))
            with self._answering(2 * ranks * [tokens, *self._shares(self._rows // ranks, own, skew)]):
                return read(dispatcher, counts)

        def with_tuned_rows(x_TD: Tensor, weights_TK: Tensor, choices: Any, stacks: Any, backend: str) -> Tensor:
            """Tuned experts take their share of the rows from the frozen stack."""
            frozen, trained = (len(stack.down.weight_EOI) for stack in stacks)
            taken = self._rows * trained // job.model.spec.moes[0].router.experts
            with self._answering(self._shares(self._rows - taken, frozen, skew) + self._shares(taken, trained, 1)):
                return over_stacks(x_TD, weights_TK, choices, stacks, backend=backend)

        patch.object(AllToAllDispatcher, "_read", even_splits).start()
        patch.object(tuned, "over_stacks", with_tuned_rows).start()
        stage, experts = _Stage.__call__, tuned.Experts.forward

        def of_tile(own: _Stage, x_TD: Tensor, inputs: Any) -> Any:
            self.expect(len(x_TD))
            return stage(own, x_TD, inputs)

        def of_group(own: tuned.Experts, x_RD: Tensor, *rest: Any, **named: Any) -> Tensor:
            self._rows = len(x_RD)
            return experts(own, x_RD, *rest, **named)

        patch.object(_Stage, "__call__", of_tile).start()
        if job.plan.streamed and job.plan.streamed.how.group:
            patch.object(tuned.Experts, "forward", of_group).start()
        patch("moezoo.nn.backends._seconds", lambda *_: 0.0).start()

    def expect(self, tokens: int) -> None:
        self._rows = tokens // self._degree * self._top_k

    @contextmanager
    def distinct_tokens(self) -> Iterator[None]:
        """Has each row sample a token of its own, which is no stop token."""
        at = Sampling.at

        def chosen(sampling: Sampling, logits_RV: Tensor, draws_R: Tensor) -> tuple[Tensor, Tensor]:
            at(sampling, logits_RV, draws_R)
            return 1000 + torch.arange(len(draws_R)), torch.zeros(len(draws_R))

        with patch.object(Sampling, "at", chosen), patch.object(CachedModel, "experts", _no_experts):
            yield

    @contextmanager
    def _answering(self, values: list[int]) -> Iterator[None]:
        with patch.object(self._driver, "answer", lambda count: values):
            yield

    @staticmethod
    def _shares(rows: int, parts: int, skew: float) -> list[int]:
        """The first part gets about `skew` times the mean."""
        ends = [round(rows * (1 - (1 - part / parts) ** skew)) for part in range(parts)]
        return [stop - start for start, stop in pairwise([*ends, rows])]


def _no_experts(cached: Any, row: int) -> Tensor | None:
    kept = cached._experts_RCLK
    return None if kept is None else torch.zeros(cached.lengths[row], *kept.shape[2:], dtype=kept.dtype)


def _no_weights(job: PlannedJob, earlier: None) -> tuple[Any, Base]:
    metadata = job.meta_model.metadata(job.meta_model.stored_dtype)
    nothing = dict.fromkeys(("copy_rows", "fill"), lambda *_: None)
    weights = SimpleNamespace(meta_model=job.meta_model, metadata=metadata, **nothing)
    return weights, Base(name="", revision=None, digest="", dtypes={})


def _spread_tuned_experts(method: Any, model: Decoder, probe: Any) -> None:
    """ESFT tunes as many experts as the plan allows for, evenly spaced."""
    experts = model.spec.moes[0].router.experts
    counts = {layer: len(ids) for layer, ids in tuned_experts(model).items()}
    tune_experts(model, {layer: [n * experts // count for n in range(count)] for layer, count in counts.items()})


def _runs(
    name: str, fast: Callable[..., Tensor], slow: Any, shapes: Sequence[Any], device: torch.device, dtype: torch.dtype
) -> bool:
    """A path's first-use check, without the comparison. An error ends the dry run, where a real one would fall back."""
    with torch.enable_grad():
        inputs = [torch.zeros(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]
        torch.autograd.grad(fast(*inputs).float().square().sum(), inputs)
    return True
