"""Run on each rank: a user's own loop, with the wrappers that users add. The argument is a checkpoint."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

import moezoo
from moezoo.distributed.world import joined


def train(source, *, lora, sharded):
    torch.manual_seed(0)
    model, ids = moezoo.from_pretrained(source).train(), torch.arange(40).view(2, 20)
    if lora:
        moezoo.add_lora(model, rank=3)
    if sharded:
        for index, layer in enumerate(model.layers):
            model.layers[index] = fully_shard(checkpoint_wrapper(torch.compile(layer, backend="eager")))
        fully_shard(model)
        ids = ids[[dist.get_rank()]]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        model(ids)
    name = f"{'lora' if lora else 'full'}-{'sharded' if sharded else 'plain'}"
    if lora:
        moezoo.save_adapter(model, f"{name}-adapter")
        moezoo.merge_lora(model)
    moezoo.save_pretrained(torch.compile(model), name)


with joined("cpu"):
    for lora in (False, True):
        for sharded in (False, True):
            train(sys.argv[1], lora=lora, sharded=sharded)
