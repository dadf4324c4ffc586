"""Run on each rank: a user's own loop on `mesh=`. The arguments are a small checkpoint and a deep one."""

import json
import sys
import time
import weakref
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import moezoo
from moezoo.hf import stored, write

small, deep, hybrid = sys.argv[1:]
dist.init_process_group("gloo", timeout=timedelta(seconds=120))
rank, meshes = dist.get_rank(), {"plain": None, "sharded": init_device_mesh("cpu", (4,))}
meshes["replicated"] = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "shard"))

for name, mesh in meshes.items():
    moezoo.save_pretrained(moezoo.from_config(small, seed=3, mesh=mesh), f"random-{name}")
    for lora in (False, True):
        torch.manual_seed(0)
        model, ids = moezoo.from_pretrained(small, mesh=mesh).train(), torch.arange(80).view(4, 20)
        if lora:
            moezoo.add_lora(model, rank=3)
        optimizer, ids = torch.optim.SGD(model.parameters(), lr=0.1), ids if mesh is None else ids[[rank]]
        bases = []
        for _ in range(2):
            if lora:  # the first pass, which sets FSDP up, is one without the adapter
                with torch.no_grad(), moezoo.disable_adapter(model):
                    bases.append(model(ids).logits)
                assert torch.equal(bases[0], bases[-1])
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        if lora:
            moezoo.save_adapter(model, f"adapter-{name}")
            moezoo.merge_lora(model)
        moezoo.save_pretrained(model, f"{'merged' if lora else 'full'}-{name}")

# The ranks have other prompts and end at other times, and the last has nothing to add.
prompts, limit = torch.arange(5 * rank, 5 * rank + (2 + rank) * 6).view(-1, 6), 6 - 2 * rank
expected = moezoo.generate(moezoo.from_pretrained(small), prompts, max_new_tokens=limit)
for mesh in (meshes["sharded"], meshes["replicated"]):
    moezoo.add_lora(model := moezoo.from_pretrained(small, mesh=mesh), rank=3)
    for _ in range(2):
        assert torch.equal(moezoo.generate(model, prompts, max_new_tokens=limit), expected)
        model(ids, labels=ids).loss.backward()

narrow = moezoo.from_pretrained(small, dtype=torch.bfloat16, mesh=meshes["sharded"])  # its routers stay in float32
narrow(ids, labels=ids).loss.backward()
assert {parameter.grad.dtype for parameter in narrow.parameters()} == {torch.bfloat16, torch.float32}

moezoo.from_pretrained(hybrid, mesh=meshes["sharded"])(ids, labels=ids).loss.backward()

download, downloads = stored._download, []


def timed_download(*arguments):
    downloads.append(time.time())
    time.sleep(0.3)
    downloads.append(time.time())
    return download(*arguments)


class Live(TorchDispatchMode):
    """The most bytes that the tensors made under it hold at once."""

    def __init__(self):
        super().__init__()
        self.peak, self.storages = 0, weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as operators on plain tensors
        result = operator(*args, **kwargs or {})
        if type(result) is torch.Tensor and not result.is_meta and not operator.is_view:
            self.storages.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
        return result


def peak(action):
    with Live() as live:
        return action(), live.peak


stored._download, write.SHARD_BYTES = timed_download, 100_000
model, loading = peak(lambda: moezoo.from_pretrained(deep, mesh=meshes["sharded"]))
_, saving = peak(lambda: moezoo.save_pretrained(model, "deep"))
Path(f"rank-{rank}.json").write_text(json.dumps({"loading": loading, "saving": saving, "download": downloads}))
dist.destroy_process_group()
time.sleep(0.5)  # as `joined` does, for gloo's threads
