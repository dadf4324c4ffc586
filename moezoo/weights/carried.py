"""The tensors of a vision tower or of layers for speculative decoding, which go from a base straight to an export.

V vocab, D hidden size.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from moezoo.errors import ModelError
from moezoo.spec import ModelSpec
from moezoo.weights.nesting import edited, text_settings
from moezoo.weights.repository import CONFIG, open_repository
from moezoo.weights.stored_tensors import Stored, StoredTensors, digest
from moezoo.weights.tensor_files import STORED_DTYPES
from moezoo.weights.tower import Tower, check_tower_fits, folded

_DRAFT_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


@dataclass(frozen=True)
class Carried:
    """Says where the tensors are. They are neither downloaded nor held in memory until an export needs them."""

    name: str
    revision: str | None
    is_carried: Callable[[str], bool]
    digest: str = ""  # of those in a folder, which has no revision to pin them
    merged: Tower = field(default_factory=dict, repr=False)  # of an adapter that has been merged into the model

    def pinned(self) -> Self:
        if self.revision is None:
            with suppress(ModelError):  # the text model needs none of them, and an export says what is wrong
                return replace(self, digest=_digest(self._fetch()))
        return self

    def open(self, spec: ModelSpec, dtype: torch.dtype) -> "CarriedTensors":
        """Returns the tensors for the export of a model of this spec and dtype."""
        files = self._fetch()
        if not files.tensors or (self.digest and self.digest != _digest(files)):
            raise ModelError(f"{self.name} has changed since the model was loaded from it.")
        check_tower_fits(self.merged, {key: stored.shape for key, stored in files.tensors.items()}, self.name)
        vocab_size = text_settings(files.repository.json(CONFIG)).get("vocab_size", spec.vocab_size)
        return CarriedTensors(files, dtype, (vocab_size, spec.hidden_size), spec.vocab_size - vocab_size, self.merged)

    def _fetch(self) -> StoredTensors:
        files = StoredTensors(open_repository(self.name, self.revision))
        files.fetch(self.is_carried)
        return files


@dataclass(frozen=True)
class CarriedTensors:
    """Each keeps its bits, but a quantized one is widened, and an embedding or a head grows with the vocabulary."""

    files: StoredTensors
    dtype: torch.dtype  # to widen to
    table_shape: tuple[int, int]
    new_tokens: int
    merged: Tower

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The bytes of each tensor, in the order of `read`."""
        return {key: self._size(self.files.tensors[key]) for key in self.files.in_order(self.files.tensors)}

    def read(self) -> Iterator[Tensor]:
        for key, opened in self.files.opened(self.files.tensors):
            shape = opened.stored.shape
            if opened.stored.quantization:
                tensor = torch.empty(shape, dtype=self.dtype)
                for rows in opened.stored.chunks(slice(0, shape[0])):
                    tensor[rows] = opened.values(rows, tensor.device)
            else:
                tensor = opened.whole().clone(memory_format=torch.contiguous_format)
            tensor = folded(self.merged, key, tensor)
            yield self._grown(tensor) if self.new_tokens and shape == self.table_shape else tensor

    def _grown(self, table_VD: Tensor) -> Tensor:
        mean_D = table_VD.mean(dim=0, dtype=torch.float32).to(table_VD.dtype)
        return torch.cat([table_VD, mean_D.expand(self.new_tokens, -1)])

    def _size(self, stored: Stored) -> int:
        dtype = self.dtype if stored.quantization else STORED_DTYPES[stored.entries[0].dtype]
        added = self.new_tokens * stored.shape[1] if stored.shape == self.table_shape else 0
        return (torch.Size(stored.shape).numel() + added) * dtype.itemsize


def without_draft_layers(config: Mapping[str, Any]) -> dict[str, Any]:
    return edited(config, **{key: 0 for key in _DRAFT_LAYERS if text_settings(config).get(key)})


def _digest(files: StoredTensors) -> str:
    return digest(files.samples(files.tensors))
