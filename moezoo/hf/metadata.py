"""Keeps what a model needs of its source, beside the weights, to be written out again.

That includes the carried tensors: a vision tower, or layers for speculative decoding. They play no part in the text
model, and go from the base straight to an export.  V vocab, D hidden size.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from moezoo.errors import ModelError, some
from moezoo.hf.files import STORED_DTYPES
from moezoo.hf.hub import CONFIG, open_repository
from moezoo.hf.layout import Layout
from moezoo.hf.peft_names import CHECK_IT, PREFIX, factor_keys
from moezoo.hf.source import edited_config, text_settings
from moezoo.hf.stored import Opened, StoredTensors, digest
from moezoo.hf.tensors import dtype_name, rounded
from moezoo.spec import ModelSpec

# What another trainer's adapter holds for carried tensors, under PEFT's keys, with each module's scale multiplied
# into its B. It is copied into each adapter that is written, and folded in by a merge.
Tower = Mapping[str, Tensor]
TOWER_FILE = "tower.safetensors"  # in a checkpoint
_DRAFT_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


@dataclass(frozen=True)
class CarriedTensors:
    """Reads carried tensors as stored, but dequantized, and with an embedding or a head grown to the vocabulary."""

    files: StoredTensors
    dtype: torch.dtype  # to dequantize to
    table_shape: tuple[int, int]
    new_tokens: int
    merged: Tower

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Returns the bytes of each tensor, in the order of `read`."""
        keys = (key for key in self.files.tensors if not self.files.is_for_engines(key))
        return {key: self._size(key) for key in self.files.in_order(keys)}

    def read(self) -> Iterator[Tensor]:
        return (self.tensor(key, opened) for key, opened in self.files.opened(self.sizes))

    def tensor(self, key: str, opened: Opened) -> Tensor:
        shape = opened.stored.shape
        if opened.stored.scheme:
            tensor = torch.empty(shape, dtype=self.dtype)
            for rows in opened.stored.chunks(slice(0, shape[0])):
                tensor[rows] = opened.values(rows, tensor.device)
        else:
            tensor = opened.whole().clone(memory_format=torch.contiguous_format)
        tensor = folded(self.merged, key, tensor)
        return tensor if shape == self.shape(key) else self._grown(tensor)

    def shape(self, key: str) -> tuple[int, ...]:
        shape = self.files.tensors[key].shape
        return (shape[0] + self.new_tokens, shape[1]) if shape == self.table_shape else shape

    def _grown(self, table_VD: Tensor) -> Tensor:
        mean_D = table_VD.mean(dim=0, dtype=torch.float32).to(table_VD.dtype)
        return torch.cat([table_VD, mean_D.expand(self.new_tokens, -1)])

    def _size(self, key: str) -> int:
        stored = self.files.tensors[key]
        dtype = self.dtype if stored.scheme else STORED_DTYPES[stored.entries[0].dtype]
        return torch.Size(self.shape(key)).numel() * dtype.itemsize


@dataclass(frozen=True)
class Carried:
    """Says where the carried tensors are. They are neither downloaded nor held in memory until an export needs them."""

    name: str
    revision: str | None
    is_carried: Callable[[str], bool]
    digest: str = ""  # of those in a folder, which has no revision to pin them
    merged: Tower = field(default_factory=dict, repr=False)  # of an adapter that has been merged into the model

    def pinned(self) -> Self:
        if self.revision is None:
            with suppress(ModelError):  # the text model needs none of them, and an export says what is wrong
                return replace(self, digest=_digest(self.fetch()))
        return self

    def open(self, spec: ModelSpec, dtype: torch.dtype) -> CarriedTensors:
        """Returns the tensors for the export of a model of this spec and dtype."""
        files = self.fetch()
        if not files.tensors or (self.digest and self.digest != _digest(files)):
            raise ModelError(f"{self.name} has changed since the model was loaded from it.")
        check_tower_fits(self.merged, {key: stored.shape for key, stored in files.tensors.items()}, self.name)
        vocab_size = text_settings(files.repository.json(CONFIG)).get("vocab_size", spec.vocab_size)
        return CarriedTensors(files, dtype, (vocab_size, spec.hidden_size), spec.vocab_size - vocab_size, self.merged)

    def fetch(self) -> StoredTensors:
        files = StoredTensors(open_repository(self.name, self.revision))
        files.fetch(self.is_carried)
        return files


def _digest(files: StoredTensors) -> str:
    return digest(files.samples(files.tensors))


@dataclass(frozen=True)
class ModelMetadata:
    config: Mapping[str, Any] = field(repr=False)
    layouts: tuple[Layout, ...]
    dtypes: Mapping[str, torch.dtype] = field(repr=False)  # as stored, by parameter
    always_float32: frozenset[str] = field(repr=False)  # the tensors that are never cast to a narrower dtype
    files: Mapping[str, bytes] = field(repr=False)  # held whole, as the source may be gone by the time of the export
    name: str | None = None  # what an adapter gives as its base; None if these weights are stored nowhere
    revision: str | None = None
    digest: str | None = None  # of the base's weights as they were loaded
    packed: Mapping[str, str] = field(default_factory=dict, repr=False)  # the source's formats, by parameter
    carried: Carried | None = field(default=None, repr=False)
    may_lack_template: bool = False  # the hub could not be asked for one
    tower: Tower = field(default_factory=dict, repr=False)  # of the model's adapter

    @property
    def dtype(self) -> torch.dtype:
        return self.dtypes["embed_tokens.weight"]

    def in_dtype(self, dtype: torch.dtype | None) -> Self:
        """Returns the metadata of these weights once they are cast to `dtype`, if one is given."""
        if dtype is None:
            return self
        dtypes = {name: torch.float32 if name in self.always_float32 else dtype for name in self.dtypes}
        dtypes |= {name: each for name, each in self.dtypes.items() if not each.is_floating_point}
        return replace(self, dtypes=dtypes, config=edited_config(self.config, torch_dtype=dtype_name(dtype)))

    def with_tower_merged(self) -> Self:
        carried = replace(self.carried, merged=self.tower) if self.carried and self.tower else self.carried
        return replace(self, carried=carried, tower={})

    def with_files(self, files: Mapping[str, bytes]) -> Self:
        return replace(self, files={**self.files, **files})

    def without_file(self, name: str) -> Self:
        return replace(self, files={file: content for file, content in self.files.items() if file != name})

    @property
    def layout(self) -> Layout:
        """Returns the layout in which the family's checkpoints are published."""
        return self.layouts[0]


def without_draft_layers(config: Mapping[str, Any]) -> dict[str, Any]:
    return edited_config(config, **{key: 0 for key in _DRAFT_LAYERS if text_settings(config).get(key)})


def take_tower(
    tensors: dict[str, Tensor], is_carried: Callable[[str], bool], scale_of: Callable[[str], float], name: str
) -> Tower:
    """Takes the tower's part out of an adapter's `tensors`. `scale_of` is given a module's name."""
    tower = {key: tensors.pop(key) for key in list(tensors) if is_carried(key.removeprefix(PREFIX))}
    for module in adapted_modules(tower):
        if missing := set(factor_keys(module)) - tower.keys():
            raise ModelError(f"The adapter {name} lacks {some(missing)}. {CHECK_IT}")
        tower[factor_keys(module)[1]] *= scale_of(module)
    return tower


def stored_tower(folder: Path) -> Tower:
    return load_file(folder / TOWER_FILE) if (folder / TOWER_FILE).exists() else {}


def adapted_modules(tower: Tower) -> list[str]:
    return sorted({key.removeprefix(PREFIX).partition(".lora_")[0] for key in tower if ".lora_" in key})


def whole_tensors(tower: Tower) -> list[str]:
    return sorted(key.removeprefix(PREFIX) for key in tower if ".lora_" not in key)


def tower_rank(tower: Tower) -> int:
    return max((len(tower[factor_keys(module)[0]]) for module in adapted_modules(tower)), default=0)


def pack_tower(tower: Tower, rank: int, scale: float) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors for an adapter of this rank and scale. A convolution's factors have more dimensions."""
    for key, tensor in tower.items():
        if ".lora_A." in key:
            tensor = F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, rank - len(tensor)))
        elif ".lora_B." in key:
            tensor = F.pad(tensor / scale, (0, 0) * (tensor.ndim - 2) + (0, rank - tensor.shape[1]))
        yield key, tensor


def check_tower_fits(tower: Tower, shapes: Mapping[str, tuple[int, ...]], base: str) -> None:
    wanted = {key: tuple(tower[PREFIX + key].shape) for key in whole_tensors(tower)}
    for module in adapted_modules(tower):
        a, b = (tower[key] for key in factor_keys(module))
        wanted[f"{module}.weight"] = (len(b), *a.shape[1:]) if b.shape[1:2] == a.shape[:1] else ()
    if unfit := [key for key, shape in wanted.items() if shapes.get(key) != shape]:
        raise ModelError(f"The adapter's {some(unfit)} cannot be merged, as {base} has no such tensor. {CHECK_IT}")


def folded(tower: Tower, key: str, tensor: Tensor) -> Tensor:
    """Returns one of the base's carried tensors with the adapter merged into it."""
    a_key, b_key = factor_keys(key.removesuffix(".weight"))
    if a_key in tower:
        change = (tower[b_key].flatten(1) @ tower[a_key].flatten(1)).view_as(tensor)
        return rounded(tensor.float() + change, tensor.dtype, key)
    return tower[PREFIX + key].to(tensor.dtype) if PREFIX + key in tower else tensor
