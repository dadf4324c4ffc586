"""What a model keeps of its source beside the weights, so that it can be written out again."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from moezoo.weights.carried import Carried
from moezoo.weights.dtypes import dtype_name
from moezoo.weights.nesting import edited
from moezoo.weights.pieces import Layout
from moezoo.weights.tower import Tower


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
    packed: frozenset[str] = field(default=frozenset(), repr=False)  # the parameters that the source holds quantized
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
        return replace(self, dtypes=dtypes, config=edited(self.config, torch_dtype=dtype_name(dtype)))

    def with_tower_merged(self) -> Self:
        carried = replace(self.carried, merged=self.tower) if self.carried and self.tower else self.carried
        return replace(self, carried=carried, tower={})

    def with_files(self, files: Mapping[str, bytes]) -> Self:
        return replace(self, files={**self.files, **files})

    @property
    def layout(self) -> Layout:
        """The layout in which the family's checkpoints are published."""
        return self.layouts[0]
