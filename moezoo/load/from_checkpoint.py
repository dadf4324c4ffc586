"""Loads a run's checkpoint as a model: its trained tensors as they are, and any others from its base."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from moezoo.checkpoint import Checkpoint, TensorReader, weight_key
from moezoo.distributed.sync import local_rows
from moezoo.errors import ModelError
from moezoo.hf.source import Source
from moezoo.load.meta_model import BaseWeights, MetaModel, fetch_weights
from moezoo.nn.decoder import Decoder
from moezoo.quant import QuantFormat

_NAME_IT = "Name its base with --set model.name=BASE."


def open_base(checkpoint: Checkpoint, name: str | None, revision: str | None = None) -> Source:
    """Opens the base that a checkpoint was trained on, or the one that is named in its place."""
    began_from = checkpoint.manifest.base
    try:
        return Source(name, revision=revision) if name else Source(began_from.name, revision=began_from.revision)
    except ModelError as error:
        raise ModelError(f"The base of {checkpoint.path} cannot be opened. {_NAME_IT}\n{error}") from error


def fetch_base(checkpoint: Checkpoint, base: MetaModel) -> BaseWeights:
    """Downloads the weights of a checkpoint's base, and checks that they have not changed."""
    weights = fetch_weights(base)
    if weights.files.digest() != checkpoint.manifest.base.digest:
        raise ModelError(
            f"The weights or the config of {base.source.base.name} are not those that {checkpoint.path} was trained "
            f"on. {_NAME_IT}"
        )
    return weights


class CheckpointWeights:
    def __init__(self, checkpoint: Checkpoint, meta_model: MetaModel, base: MetaModel | None) -> None:
        """`base` has the tensors that did not train. Under LoRA and ESFT it is `meta_model` itself."""
        self.meta_model, self._reader = meta_model, TensorReader(checkpoint.path)
        self._base = base and fetch_base(checkpoint, base)
        self._trained = set(filter(self._reader.has, meta_model.model.slots()))
        self._read: Callable[[str], Tensor] = lru_cache(1)(self._reader.weight)  # experts stream a few at a time
        if self._base and base is meta_model:
            self.metadata = self._base.metadata
        else:
            stored = {name: getattr(torch, dtype) for name, dtype in checkpoint.manifest.base.dtypes.items()}
            wide = {name: torch.float32 for name in self._trained if stored[name].is_floating_point}
            self.metadata = meta_model.metadata(stored | wide)

    def fill(self, model: Decoder) -> None:
        if self._base:
            self._base.fill(model, skip=self._trained)
        wanted = self._trained - self.meta_model.spare.moved
        slots = [slot for name, slot in model.slots().items() if name in wanted and not slot.tensor.is_meta]
        if plain := {weight_key(slot.name): slot.tensor.detach() for slot in slots if not slot.is_packed}:
            self._reader.fill(plain)
        for slot in (slot for slot in slots if slot.is_packed):
            local, rows = local_rows(slot.tensor)
            slot.storage.quantize_into(local, self._reader.weight(slot.name)[rows])

    def copy_rows(self, name: str, rows: slice, storage: QuantFormat, target: Tensor) -> None:
        if self._base and name not in self._trained:
            self._base.copy_rows(name, rows, storage, target)
        else:
            storage.quantize_into(target, self._read(name)[rows])
