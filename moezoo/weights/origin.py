"""What a model remembers of its source, so that it can be written out again."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from moezoo.weights.pieces import Layout


@dataclass(frozen=True)
class Origin:
    name: str | None  # what an adapter gives as its base; None if these weights are stored nowhere
    revision: str | None
    config: Mapping[str, Any] = field(repr=False)
    layouts: tuple[Layout, ...]
    dtypes: Mapping[str, torch.dtype] = field(repr=False)  # as stored, by parameter
    files: Mapping[str, bytes] = field(repr=False)  # held whole, as the source may be gone by the time of the export

    @property
    def layout(self) -> Layout:
        """The published one."""
        return self.layouts[0]

    @property
    def in_memory(self) -> Layout:
        """With the names that transformers 5 gives its modules."""
        return self.layouts[-1]
