"""Copies sharded and plain CUDA tensors to the host twice, as two checkpoints would, and reads the second back."""

from pathlib import Path

from no_gpu.cards import CARDS
from no_gpu.driver import Driver, build

build(CARDS["h100-80g"], Path.cwd(), holds_values=True)
DRIVER = Driver(Path.cwd(), Path.cwd() / "cache")

import torch  # noqa: E402  # it must find the stand-in loaded
from no_gpu.ranks import Links  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.tensor import DTensor, Shard  # noqa: E402

from moezoo import checkpoint  # noqa: E402
from moezoo.distributed.memory import HostCopies  # noqa: E402
from moezoo.distributed.sync import local  # noqa: E402

Links(1)
mesh, staging = init_device_mesh("cuda", (1,)), HostCopies()
for _ in range(2):
    values = {"weights/sharded": torch.randn(5, 300), "weights/plain": torch.randn(7)}
    state = {key: value.cuda() for key, value in values.items()}
    state["weights/sharded"] = DTensor.from_local(state["weights/sharded"], mesh, [Shard(0)])
    waits, copies = DRIVER.waits, staging.of(state)
    assert DRIVER.waits == waits + 1
    assert DRIVER.pinned_bytes == 4 * (5 * 300 + 7)
    assert all(local(copies[key]).is_cpu and torch.equal(local(copies[key]), value) for key, value in values.items())
checkpoint.write_tensors(copies, Path("saved"), None, on_host=True)
assert torch.equal(checkpoint.TensorReader("saved").weight("sharded"), values["weights/sharded"])
staging.release()
