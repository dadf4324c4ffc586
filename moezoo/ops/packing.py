"""Copies of weights in oneDNN's own layout, which halve the time of a CPU's bfloat16 GEMM on a few rows.

Such a GEMM otherwise rearranges its whole weight at every call.  T tokens, I inputs, O outputs.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor

USES_BEFORE_PACKING = 8  # packing costs about what it saves in this many
LEAST_VALUES = 2**17  # of a matrix that is worth it


class Packer:
    """Packs the matrices of some weights, which must not change, once each has been used a few times."""

    def __init__(self, weights: Iterable[Tensor], most_bytes: int) -> None:
        self._room, self._packed = most_bytes, dict[tuple[int, ...], Tensor]()
        # An address names a matrix only while its memory is held.
        self._weights = [each.detach() for each in weights if each.dtype == torch.bfloat16 and each.ndim in (2, 3)]
        matrices = (matrix for each in self._weights for matrix in (each if each.ndim == 3 else [each]))
        self._uses = {_key(matrix): 0 for matrix in matrices if matrix.numel() >= LEAST_VALUES}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    def find(self, weight_OI: Tensor) -> Tensor | None:
        if (key := _key(weight_OI)) in self._uses:
            self._uses[key] += 1
            if self._uses[key] == USES_BEFORE_PACKING and weight_OI.nbytes <= self._room:
                self._room -= weight_OI.nbytes
                self._packed[key] = torch.ops.mkldnn._reorder_linear_weight(weight_OI.contiguous(), 16)
        return self._packed.get(key)


_CURRENT = ContextVar[Packer | None]("packer", default=None)


def _key(weight_OI: Tensor) -> tuple[int, ...]:
    return weight_OI.data_ptr(), *weight_OI.shape, *weight_OI.stride()


def linear(x_TI: Tensor, weight_OI: Tensor) -> Tensor:
    """Returns `x @ weight.T`, from the weight's packed copy if a packer is in use and has one."""
    if (packer := _CURRENT.get()) is None or (packed := packer.find(weight_OI)) is None:
        return F.linear(x_TI, weight_OI)
    return torch.ops.mkldnn._linear_pointwise(x_TI, packed, None, "none", [], "")
