"""What a block gives each of its sublayers: a mixer such as attention, an MLP, or a mixture of experts."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from moezoo.errors import UsageError
from moezoo.nn.batch import Batch
from moezoo.ops.marks import REST

Value = TypeVar("Value")


class Room(NamedTuple):
    """What a cache must hold."""

    rows: int
    length: int  # the tokens in each
    dtype: torch.dtype  # in which the model computes
    device: torch.device


class Cache(NamedTuple):
    """What a sublayer remembers while decoding. It updates the tensors in place, so that a CUDA graph can hold them.

    Those `by_row` have the rows as their first dimension, and are zero for an empty row. The caller clears and copies
    rows, and to make more room copies each tensor to the start of a larger one.
    """

    by_row: tuple[Tensor, ...] = ()
    fixed: tuple[Tensor, ...] = ()


class Decoding(NamedTuple):
    """A forward pass that continues the rows of the caches: with parts of prompts, or as a step.

    In a step, token i continues row i. A step has static shapes, and neither reads from the device nor copies to it.
    """

    caches: Mapping["Sublayer", Cache]
    rows: tuple[int, ...] | None = None  # the row that each document continues, or None in a step
    reach: int = 0  # in a step, a bound on the positions
    starts: tuple[int, ...] = ()  # the position of each document's first token


@dataclass(frozen=True)
class Context:
    """One forward pass over one micro-batch."""

    batch: Batch
    device: torch.device
    dtype: torch.dtype
    may_compile: bool = False
    strategy: str = ""  # for the experts, if a timing has already chosen one
    decoding: Decoding | None = None
    replayed: Mapping[Any, Tensor] = field(default_factory=dict)  # by MoE, its part of `batch.experts_LTK`
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    @classmethod
    def of_one_document(cls, x_TD: Tensor) -> Self:
        """Serves a layer that is called by itself."""
        if x_TD.ndim != 2:
            raise UsageError(f"A layer takes the rows of one document, [tokens, hidden size], not {list(x_TD.shape)}.")
        batch = Batch.pack(torch.zeros(len(x_TD)), None, [len(x_TD)])
        return cls(batch.to(x_TD.device), x_TD.device, x_TD.dtype)

    def shared(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """Makes a value, such as an attention mask, once for all the layers that ask with the same key."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]


class Sublayer(nn.Module):
    """A residual branch, called as `layer(x, inputs)`. It returns its output, alone or followed by a record."""

    GROUP: ClassVar[str]  # the LoRA target that names its projections
    PROFILE_LABEL: ClassVar[str] = REST

    def prepare(self, context: Context) -> Any:
        """Makes the `inputs` for one micro-batch."""
        return context

    def new_cache(self, room: Room) -> Cache:
        return Cache()

    def paths(self, context: Context) -> dict[str, str]:
        """Names the kernels that it takes on this device, which are checked on their first use."""
        return {}
