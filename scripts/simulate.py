"""Traces one rank's whole training step at a model's true size, with fake tensors and a fake process group.

It gives the peak of that rank's tensors beside the planner's figure for them, and the bytes that the rank sends, with
no GPU and no weights. docs/planning.md says what the trace leaves out.
"""

import argparse
import json
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.distributed._tools import fake_collectives  # noqa: F401  # lets collectives take fake tensors
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import moezoo
from benchmark.cases import Case
from moezoo.blueprint import make_room_for_nf4, set_recompute
from moezoo.cli.options import read_overrides
from moezoo.data.batching import micro_batches
from moezoo.nn.decoder import Decoder
from moezoo.ops import loss
from moezoo.parallel.fsdp import shard_for_trainer
from moezoo.parallel.world import World
from moezoo.planning.machine import published
from moezoo.training.job import Job
from moezoo.training.setup import prepare
from moezoo.training.step import Trainer
from moezoo.weights.dtypes import DTYPES

TOKENS = 4096  # in a micro-batch, as one document
# For each collective: which argument is the whole tensor, and how often a ring sends all but a rank's own part of it.
_COLLECTIVES = {
    "_allgather_base_": (0, 1),
    "_reduce_scatter_base_": (1, 1),
    "alltoall_base_": (1, 1),
    "allreduce_": (0, 2),
}


class Meter(TorchDispatchMode):
    """Counts the bytes of live storages, and those that collectives send."""

    def __init__(self) -> None:
        super().__init__()
        self.held, self.peak, self.sent = 0, 0, 0.0
        self._sizes: dict[int, int] = {}
        self._on_host: set[int] = set()

    def note(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._release, id(storage))
        size = storage.nbytes() * (id(storage) not in self._on_host)
        self.held += size - self._sizes.get(id(storage), 0)
        self._sizes[id(storage)], self.peak = size, max(self.peak, self.held)

    def note_all(self, tensors: Any, on_host: bool = False) -> None:
        for tensor in tree_leaves(tensors):
            if isinstance(tensor, torch.Tensor):
                storage = getattr(tensor, "_local_tensor", tensor).untyped_storage()
                self._on_host |= {id(storage)} if on_host else set()
                self.note(storage)

    @contextmanager
    def following_resizes(self) -> Iterator[None]:
        """FSDP frees a gathered weight by resizing its storage, which is no operator."""
        resize = torch.UntypedStorage.resize_

        def noted(storage: torch.UntypedStorage, size: int) -> None:
            resize(storage, size)
            self.note(storage)

        with patch.object(torch.UntypedStorage, "resize_", noted):
            yield

    def _release(self, key: int) -> None:
        self.held -= self._sizes.pop(key)
        self._on_host.discard(key)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.namespace == "c10d":
            place, times = _COLLECTIVES[operator.overloadpacket.__name__]
            tensors = args[place] if isinstance(args[place], list) else [args[place]]
            group = next(dist.ProcessGroup.unbox(each) for each in args if isinstance(each, torch.ScriptObject))
            self.sent += times * sum(tensor.nbytes for tensor in tensors) * (1 - 1 / group.size())
        self.note_all(result := operator(*args, **kwargs or {}))
        return result


@contextmanager
def as_on_an_h100() -> Iterator[None]:
    """The fake tensors claim to be on a CPU, which takes other paths. Nothing can be read from them either."""

    def even_split(route: Any, counts_2PN: torch.Tensor) -> list[list[int]]:
        ranks = counts_2PN.shape[1]
        return [[len(route._order_R) // ranks] * ranks] * 2

    replacements = {
        "moezoo.ops.gemm.cpu_has_native": lambda dtype: True,
        "moezoo.ops.paths.pick_experts": lambda *_: "grouped",
        "moezoo.ops.loss.CPU_CHUNK_LOGITS": loss.GPU_CHUNK_LOGITS,
        "moezoo.parallel.experts.Route._split_sizes": even_split,
    }
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(patch(name, replacement))
        stack.enter_context(patch.object(FakeTensor, "is_cpu", False))
        stack.enter_context(patch.object(FakeTensor, "tolist", lambda tensor: [2.0] * len(tensor)))
        stack.enter_context(patch.object(FakeTensor, "__int__", lambda tensor: 0))
        yield


def plan(options: argparse.Namespace, scratch: Path) -> Job:
    """Prepared as `moezoo train` would on those GPUs, whether or not it fits them."""
    examples, machine = options.ranks * options.passes, published(options.gpu).sized(options.ranks)
    (scratch / "config.json").write_text(json.dumps(Case("", options.model).config))
    record = json.dumps({"input_ids": [0] * TOKENS, "labels": [0] * TOKENS})
    (scratch / "data.jsonl").write_text(f"{record}\n" * examples)
    settings = {"model.name": scratch, "model.dtype": "bfloat16", "data.train": scratch / "data.jsonl"}
    sizes = {"data.max_length": TOKENS, "train.micro_batch_tokens": TOKENS, "train.batch_examples": examples}
    fixed = {"train.compile": False, "train.check_memory": False}
    recipe = moezoo.Recipe.load(options.recipe, overrides=settings | sizes | fixed | read_overrides(options.set))
    with patch("moezoo.training.placement.of_world", lambda *_, **__: machine):
        return prepare(recipe, World(torch.device("cpu"), 0, machine.ranks, machine.local_size))


def fake_model(job: Job) -> Decoder:
    """A model on the meta device cannot be given fake tensors, so it is made anew."""
    model, recipe = Decoder(job.model.spec), job.recipe
    if recipe.lora:
        model.shard_added = lambda module: None  # or it would take fake tensors for sharded ones
        moezoo.add_lora(model, **dict(recipe.lora))
    for parameter in model.parameters():
        dtype = recipe.optimizer.precision if parameter.requires_grad else "bfloat16"
        parameter.data = parameter.data.to(DTYPES[dtype])
    if recipe.model.quantize == "nf4":
        make_room_for_nf4(model)
    model.compute_dtype, model.may_compile = torch.bfloat16, False
    with unset_fake_temporarily():  # a mesh computes with real tensors
        shard_for_trainer(model, job.sharding, job.world.device)
    set_recompute(model, job.plan.settings.recompute)
    return model


def trace(job: Job) -> dict[str, float]:
    step, world = job.steps[0], job.world
    batches = micro_batches(step.examples, TOKENS, 0, world.size)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world.size)
    with as_on_an_h100(), FakeTensorMode(allow_non_fake_inputs=True) as fake:
        model = job.blueprint.model = fake_model(job)
        trainer, meter = Trainer(job), Meter()
        meter.note_all([*model.parameters(), *trainer.state().values()], job.sharding.offload)
        for parameter in trainer.optimizer.weights.values() if job.sharding.offload else ():
            parameter.register_post_accumulate_grad_hook(lambda weight: meter.note_all(weight.grad, on_host=True))
        for index, batch in enumerate(batches):
            tensors = {name: fake.from_tensor(x) for name, x in vars(batch).items() if isinstance(x, torch.Tensor)}
            batches[index] = replace(batch, lengths=batch.lengths, **tensors)
        with meter, meter.following_resizes():
            trainer.step(1, step, batches)
    planned = job.plan.peak.total - job.plan.peak.overhead
    sizes = {"peak_gib": meter.peak, "planned_gib": planned, "sent_gib": meter.sent}
    return {name: round(size / 2**30, 1) for name, size in sizes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the name of a file in models/, such as qwen2-57b-a14b")
    parser.add_argument("--recipe", default="full")
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--gpu", default="h100-80g", help="for which the planner chooses what is not set")
    parser.add_argument("--passes", type=int, default=1, help="micro-batches in a step, on each rank")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a recipe key")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        job = plan(options, Path(scratch))
        print(json.dumps({"layout": str(job.sharding), "recompute": job.plan.settings.recompute, **trace(job)}))


if __name__ == "__main__":
    main()
