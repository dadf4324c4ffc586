"""What a block asks of each of its sublayers: a mixer such as attention, an MLP, or a mixture of experts.

T tokens, D hidden size, E experts, K experts per token, N documents.
"""

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from moezoo.nn.batch import Batch
from moezoo.nn.roles import slots
from moezoo.ops.compiled import Compiler
from moezoo.ops.marks import REST

Value = TypeVar("Value")


class Routing(NamedTuple):
    logits_TE: Tensor
    scores_TE: Tensor
    experts_TK: Tensor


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

    def shared(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """Makes a value, such as an attention mask, once for all the layers that ask with the same key."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]


class Call(NamedTuple):
    """What a sublayer needs for one micro-batch, made before the first layer runs."""

    arguments: tuple[Any, ...] = ()  # for `begin`, after the hidden states
    # Runs uncompiled, from the results of `begin` to the arguments of `forward`. An MoE also returns its routing.
    middle: Callable[..., tuple[tuple[Any, ...], Routing | None]] = lambda *inputs: (inputs, None)
    # Makes a choice from the results of `begin` that recomputation must not repeat. `middle` gets it after them.
    choose: Callable[..., Any] | None = None


class Conditions(NamedTuple):
    """How a step is run, as far as that bears on a layer's memory."""

    itemsize: int  # of the compute dtype
    is_gpu: bool
    compiled: bool
    all_to_all: bool = False


class Memory(NamedTuple):
    """Bytes for each token."""

    saved: float  # for backward, unless it is recomputed
    working: float = 0  # needed beside that, for a moment
    held: float = 0  # until the end of the step, whatever is recomputed


class Sublayer(nn.Module):
    """A residual branch. It runs as `begin`, its call's `middle`, and then `forward`, whose result joins the stream.

    The first and the last are compiled.
    """

    GROUP: ClassVar[str]  # the LoRA target that names its projections
    PROFILE_LABEL: ClassVar[str] = REST
    IS_RECOMPUTED: ClassVar[bool] = False  # under train.recompute = "selective"

    def prepare(self, context: Context) -> Call:
        return Call()

    def begin(self, x_TD: Tensor, *arguments: Any) -> tuple[Any, ...]:
        """Takes the normed hidden states."""
        return (x_TD,)

    def new_cache(self, room: Room) -> Cache:
        return Cache()

    def paths(self, context: Context) -> dict[str, str]:
        """Names the kernels that it takes on this device, which are checked on their first use."""
        return {}

    def compile_middle(self, compiler: Compiler) -> None:
        """Compiles any part of its `middle` that can be."""

    def recomputing(self) -> AbstractContextManager[None]:
        """Returns the context in which its block is recomputed, if nothing there needs this sublayer's output."""
        return nullcontext()

    def memory(self, conditions: Conditions) -> Memory:
        raise NotImplementedError

    def weight_flops(self) -> float:
        """Returns the FLOPs of one token's products with weights, forward and backward."""
        return matrix_flops(self)

    def mixing_flops(self, lengths_N: NDArray[np.int64]) -> int:
        """Returns the FLOPs between the tokens of documents of these lengths, forward and backward."""
        return 0


def matrix_flops(module: nn.Module) -> int:
    """Counts 2 FLOPs a weight for forward, 2 for the input's gradient, and 2 more if the weight is trained."""
    return sum(slot.values * (6 if slot.tensor.requires_grad else 4) for slot in slots(module) if slot.role.decays)
