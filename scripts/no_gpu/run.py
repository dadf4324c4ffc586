"""Sets a run up as `moezoo train` does, and replaces all that would look at a value: the device holds none."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import moezoo
from moezoo.data.batching import Step, micro_batches
from moezoo.data.examples import Examples
from moezoo.job.job import PlannedJob
from moezoo.job.setup import load, prepare
from moezoo.nn import patch as tuned
from moezoo.nn.decoder import Decoder
from moezoo.nn.parts import tune_experts, tuned_experts
from moezoo.parallel.experts import AllToAllRoute
from moezoo.parallel.world import World
from moezoo.planning.machine import published
from moezoo.training.optimizer import Optimizer
from moezoo.training.step import Trainer
from no_gpu.cards import Card
from no_gpu.driver import Driver
from no_gpu.ranks import Links
from no_gpu.roofline import DOCUMENT


class Run:
    def __init__(self, options: Any, config: dict[str, Any], card: Card, driver: Driver, folder: Path) -> None:
        self._ranks, self.passes = options.ranks, options.passes
        (folder / "config.json").write_text(json.dumps(config))
        records = (json.dumps({"input_ids": ids, "labels": ids}) for ids in self._documents(options.tokens))
        (folder / "data.jsonl").write_text("\n".join(records))
        overrides = {
            "model.name": folder,
            "model.device": "cuda",
            "data.train": folder / "data.jsonl",
            "train.micro_batch_tokens": options.tokens,
            "train.batch_tokens": options.tokens * options.ranks * options.passes,
            "train.check_memory": False,
        }
        recipe = moezoo.Recipe.load(options.recipe, overrides=overrides | options.set)
        machine, self.links = published(card.name).sized(options.ranks), Links(options.ranks)
        patch("moezoo.planning.placement.of_world", lambda *_, **__: machine).start()
        patch("moezoo.job.setup.fetch_base", _no_weights).start()
        patch("moezoo.methods.esft.Esft.before_loading", _spread_tuned_experts).start()
        patch("moezoo.nn.paths._agrees", _runs).start()
        job = prepare(recipe, World(torch.device("cuda", 0), 0, machine.ranks, machine.local_size))
        self._routing = _Routing(driver, job, options.skew)
        self._routing.expect(options.tokens)
        self.job = load(job)
        with ExitStack() as stack:
            if job.sharding.offload:  # the host would really fill and update state that it has no room for
                stack.enter_context(patch("torch.zeros_like", torch.empty_like))
                patch.object(Optimizer, "_parts", lambda _: iter(())).start()
            self._trainer = Trainer(self.job)

    def step(self, tokens: int) -> None:
        """Takes a step on micro-batches of this many tokens."""
        examples = Examples.of((ids, ids) for ids in self._documents(tokens))
        self._routing.expect(tokens)
        self._trainer.step(1, Step(examples, ends_epoch=False), micro_batches(examples, tokens, 0, self._ranks))

    def _documents(self, tokens: int) -> list[list[int]]:
        return [[1] * min(DOCUMENT, tokens - start) for start in range(0, tokens, DOCUMENT)] * self._ranks * self.passes


class _Routing:
    """Answers the host's reads of how many rows each expert or rank has."""

    def __init__(self, driver: Driver, job: PlannedJob, skew: float) -> None:
        self._driver, self._rows = driver, 0
        self._top_k = max((moe.router.top_k for moe in job.model.spec.moes), default=0)
        driver.answer = lambda experts: self._shares(self._rows, experts, skew)
        read, over_stacks = AllToAllRoute._read, tuned.over_stacks

        def even_splits(route: AllToAllRoute, counts: Tensor) -> Tensor:
            """Each rank gets the tokens that random choices would send it."""
            ranks, own = counts.shape[1], counts.shape[2] - 1
            missed = math.comb((ranks - 1) * own, self._top_k) / math.comb(ranks * own, self._top_k)
            tokens = round(len(route.experts_TK) * (1 - missed))
            with self._answering(2 * ranks * [tokens, *self._shares(self._rows // ranks, own, skew)]):
                return read(route, counts)

        def with_tuned_rows(x_TD: Tensor, weights_TK: Tensor, choices: Any, stacks: Any, strategy: str) -> Tensor:
            """Tuned experts take their share of the rows from the frozen stack."""
            frozen, trained = (len(stack.down.weight_EOI) for stack in stacks)
            taken = self._rows * trained // job.model.spec.moes[0].router.experts
            with self._answering(self._shares(self._rows - taken, frozen, skew) + self._shares(taken, trained, 1)):
                return over_stacks(x_TD, weights_TK, choices, stacks, strategy=strategy)

        patch.object(AllToAllRoute, "_read", even_splits).start()
        patch.object(tuned, "over_stacks", with_tuned_rows).start()
        patch("moezoo.nn.paths._seconds", lambda *_: 0.0).start()

    def expect(self, tokens: int) -> None:
        self._rows = tokens * self._top_k

    @contextmanager
    def _answering(self, values: list[int]) -> Iterator[None]:
        with patch.object(self._driver, "answer", lambda count: values):
            yield

    @staticmethod
    def _shares(rows: int, parts: int, skew: float) -> list[int]:
        """The first part gets about `skew` times the mean."""
        ends = [round(rows * (1 - (1 - part / parts) ** skew)) for part in range(parts)]
        return [stop - start for start, stop in pairwise([*ends, rows])]


def _no_weights(job: PlannedJob, earlier: None) -> tuple[Any, None]:
    metadata = job.blueprint.metadata(job.blueprint.stored_dtype)
    return SimpleNamespace(blueprint=job.blueprint, metadata=metadata, fill=lambda model: None), None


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
