"""Lets a sharded model decode. Each forward pass is a collective, so a rank that has finished runs idle ones."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from moezoo.nn.batch import Batch
from moezoo.nn.decoder import Decoder
from moezoo.weights.shards import reshard


class Lockstep:
    """Every rank makes one, calls `before_pass` for each of its passes, and then calls `finish`."""

    def __init__(self, model: Decoder) -> None:
        reshard(model)
        self._model = model
        meshes = [weight.device_mesh for weight in model.parameters() if isinstance(weight, DTensor)]
        self._groups = max(meshes, key=lambda mesh: mesh.size()).get_all_groups() if meshes else []
        if self.is_sharded:
            model(torch.zeros(1, 1, dtype=torch.long))  # FSDP sets itself up from the first module that is called
        if self.is_sharded and isinstance(model, FSDPModule):
            model.unshard()  # the embedding and the head, which decoding reads outside the model's own forward

    @property
    def is_sharded(self) -> bool:
        return bool(self._groups)

    @contextmanager
    def gathered(self, module: nn.Module) -> Iterator[None]:
        """Gathers a module's weights outside its forward pass."""
        for unit in module.modules():
            if self.is_sharded and isinstance(unit, FSDPModule):
                unit.unshard()
        yield
        reshard(module)

    def before_pass(self) -> None:
        self._is_any_busy(True)

    def finish(self) -> None:
        while self._is_any_busy(False):
            self._model.hidden_states(Batch.pack(torch.zeros(1), None, [1]).to(self._model.device))
        reshard(self._model)

    def _is_any_busy(self, is_busy: bool) -> bool:
        if not self.is_sharded:
            return is_busy
        busy = torch.tensor(int(is_busy), device=self._model.device)
        for group in self._groups:
            dist.all_reduce(busy, group=group)
        return bool(busy)
