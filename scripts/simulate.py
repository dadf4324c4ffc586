"""Traces one rank's whole training step at a model's true size, with fake tensors and a fake process group.

It gives the peak of that rank's tensors and the bytes that it sends, with no GPU and no weights. docs/scale.md says
what the trace leaves out.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import moezoo
from benchmark.cases import Case
from moezoo.cli.options import read_overrides
from moezoo.data.batching import micro_batches
from moezoo.loading import set_recompute
from moezoo.ops import loss
from moezoo.parallel.world import World
from moezoo.training.job import Job
from moezoo.training.setup import build, prepare
from moezoo.training.step import Trainer

TOKENS = 4096  # in a micro-batch, as one document
# For each collective: which argument is the whole tensor, and how often a ring sends all but a rank's own part of it.
_COLLECTIVES = {
    "_allgather_base_": (0, 1),
    "_reduce_scatter_base_": (1, 1),
    "alltoall_base_": (1, 1),
    "allreduce_": (0, 2),
}


class Traffic(TorchDispatchMode):
    sent = 0.0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.namespace == "c10d":
            place, times = _COLLECTIVES[operator.overloadpacket.__name__]
            tensors = args[place] if isinstance(args[place], list) else [args[place]]
            group = next(dist.ProcessGroup.unbox(each) for each in args if isinstance(each, torch.ScriptObject))
            self.sent += times * sum(tensor.nbytes for tensor in tensors) * (1 - 1 / group.size())
        return operator(*args, **kwargs or {})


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
        yield


def plan(entry: str, method: str, ranks: int, passes: int, overrides: dict[str, Any], scratch: Path) -> Job:
    """Prepared as `moezoo train` would, on nodes of eight devices with memory to spare."""
    (scratch / "config.json").write_text(json.dumps(Case("", entry).config))
    record = json.dumps({"input_ids": [0] * TOKENS, "labels": [0] * TOKENS})
    (scratch / "data.jsonl").write_text(f"{record}\n" * ranks * passes)
    settings = {"model.name": scratch, "model.dtype": "bfloat16", "data.train": scratch / "data.jsonl"}
    sizes = {"data.max_length": TOKENS, "train.batch_examples": ranks * passes}
    fixed = {"train.recompute": "full", "train.compile": False}
    recipe = moezoo.Recipe.load(method, overrides=settings | sizes | fixed | overrides)
    with patch("moezoo.training.setup.check_fit", lambda *_: 2**50):
        return prepare(recipe, World(torch.device("cpu"), 0, ranks, min(ranks, 8)))


def trace(job: Job) -> dict[str, float]:
    step, world = job.steps[0], job.world
    batches = micro_batches(step.examples, TOKENS, 0, world.size)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world.size)
    with as_on_an_h100(), FakeTensorMode(allow_non_fake_inputs=True) as fake:
        with patch("moezoo.training.setup.barrier"):
            model = build(job.blueprint, job.recipe, world, job.sharding).train()
        set_recompute(model, job.recompute)
        trainer, memory = Trainer(job), MemTracker()
        memory.track_external(*model.parameters(), *trainer.state().values())
        for index, batch in enumerate(batches):
            tensors = {name: fake.from_tensor(x) for name, x in vars(batch).items() if isinstance(x, torch.Tensor)}
            batches[index] = replace(batch, lengths=batch.lengths, **tensors)
        model.embed_tokens.register_forward_pre_hook(lambda *_: memory.reset_mod_stats(), prepend=True)
        with memory, Traffic() as traffic:
            trainer.step(1, step, batches)
    peak = memory.get_tracker_snapshot("peak")[world.device]["Total"]
    return {"peak_gib": round(peak / 2**30, 1), "sent_gib": round(traffic.sent / 2**30, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the name of a file in models/, such as qwen2-57b-a14b")
    parser.add_argument("--recipe", default="full")
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--passes", type=int, default=1, help="micro-batches in a step, on each rank")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a recipe key")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        job = plan(
            options.model, options.recipe, options.ranks, options.passes, read_overrides(options.set), Path(scratch)
        )
        print(json.dumps({"layout": str(job.sharding), **trace(job)}))


if __name__ == "__main__":
    main()
