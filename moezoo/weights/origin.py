"""What a model remembers of its source, so that it can be written out again."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from moezoo.weights.dtypes import dtype_name, keeps_float32
from moezoo.weights.pieces import Layout


@dataclass(frozen=True)
class Origin:
    name: str | None  # what an adapter gives as its base; None if these weights are stored nowhere
    revision: str | None
    config: Mapping[str, Any] = field(repr=False)
    layouts: tuple[Layout, ...]
    dtypes: Mapping[str, torch.dtype] = field(repr=False)  # as stored, by parameter
    files: Mapping[str, bytes] = field(repr=False)  # held whole, as the source may be gone by the time of the export
    digest: str | None = None  # of the base's weights as they were loaded

    @property
    def dtype(self) -> torch.dtype:
        return self.dtypes["embed_tokens.weight"]

    def in_dtype(self, dtype: torch.dtype | None) -> Self:
        """Returns the origin of an export that is cast to `dtype`, if one is given."""
        if dtype is None:
            return self
        dtypes = {name: stored if keeps_float32(name, stored) else dtype for name, stored in self.dtypes.items()}
        return replace(self, dtypes=dtypes, config={**self.config, "torch_dtype": dtype_name(dtype)})

    @property
    def layout(self) -> Layout:
        """The layout in which the family's checkpoints are published."""
        return self.layouts[0]

    @property
    def in_memory(self) -> Layout:
        """The layout with the names that transformers 5 gives its modules."""
        return self.layouts[-1]
