"""What a quantization format must define, the products that follow from it, and helpers for decoding bits.

T tokens, R rows sorted by expert, I inputs, O outputs, E experts, N of them chosen.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.console import warn
from moezoo.kernels.compile import Compiler, cause_of, not_before
from moezoo.kernels.gemm import gemm_dtype, linear, matmul

IS_DEQUANTIZE_COMPILED = ContextVar("is_dequantize_compiled", default=False)  # set for a GPU's decoding step
_QUANTIZED_AT_ONCE = {"cpu": 2**18, "cuda": 2**24}  # values


class Matmul(Protocol):
    """Multiplies rows by the dense matrices of their experts. Each backend of the experts has its own."""

    @property
    def counts_E(self) -> Tensor | None:
        """The number of rows of each expert, or None if there is one matrix or the rows are laid out another way."""

    def matmul(self, x_RI: Tensor, weight_EIO: Tensor, /, onto_RO: Tensor | None = None) -> Tensor:
        """Multiplies each row by its expert's matrix, and adds `onto`, which may be overwritten."""


class QuantFormat(ABC):
    """Packs a frozen weight into one tensor with the same rows, so that it is sliced, stacked and sharded alike.

    A format defines `summary` and the three abstract methods. By default, each product dequantizes the weight.
    """

    summary: str  # names the format in a run's summary and in messages
    is_packed = True
    has_own_gemm = False  # whether it rounds the activations too, and multiplies the codes themselves
    is_fallback = False  # whether it stands in for a format whose GEMMs the device lacks
    word: torch.dtype | None = None  # a wider dtype in which `dequantize` reads the whole packed tensor, and accepts it

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Returns the meta tensor that packs a matrix or a stack of this shape and dtype."""

    @abstractmethod
    def quantize(self, weight_OI: Tensor) -> Tensor:
        """Packs some rows of a float32 matrix."""

    @abstractmethod
    def dequantize(self, packed: Tensor, inputs: int, dtype: torch.dtype, after: Tensor | None = None) -> Tensor:
        """Returns the matrix or the stack, with `inputs` columns. It must read the codes through `read_after`."""

    @torch.no_grad()
    def quantize_into(self, packed: Tensor, weight: Tensor) -> None:
        """Writes a matrix or a stack to the same rows of a packed tensor, a few rows at a time."""
        if weight.ndim > 2:
            for each in zip(packed, weight, strict=True):
                self.quantize_into(*each)
            return
        rows = max(1, _QUANTIZED_AT_ONCE.get(packed.device.type, 2**24) // weight.shape[1])
        for part, values in zip(packed.split(rows), weight.split(rows), strict=True):
            part.copy_(self.quantize(values.to(packed.device).float()))

    def linear(self, x_TI: Tensor, packed: Tensor) -> Tensor:
        """Returns a differentiable `x @ weight.T`, and saves no dequantized copy for backward."""
        if not torch.compiler.is_compiling() and IS_DEQUANTIZE_COMPILED.get() and not self.has_own_gemm:
            return matmul(x_TI, dequantize_compiled(self, packed, None, x_TI.shape[-1], x_TI.dtype).T)
        return _Linear.apply(x_TI, packed, self)

    def encode(self, x_RI: Tensor) -> Sequence[Tensor]:
        """Rounds activations for the format's own GEMM, as tensors with the same rows. Other formats return none."""
        return ()

    def matmul(
        self, gemm: Matmul, x_RI: Tensor, packed: Tensor, encoded: Sequence[Tensor] = (), is_output: bool = False
    ) -> Tensor:
        """Returns `x @ weight.T`. Recomputation may skip the product that `is_output` of the experts."""
        return gemm.matmul(x_RI, self.operand(packed, x_RI.shape[-1], gemm_dtype(x_RI.dtype, x_RI.device.type)).mT)

    def input_grad(self, gemm: Matmul, dy_RO: Tensor, packed: Tensor, inputs: int) -> Tensor:
        """Returns `dy @ weight`."""
        return gemm.matmul(dy_RO, self.operand(packed, inputs, gemm_dtype(dy_RO.dtype, dy_RO.device.type), dy_RO))

    def operand(self, packed: Tensor, inputs: int, dtype: torch.dtype, after: Tensor | None = None) -> Tensor:
        """Returns the weight as a dense GEMM in `dtype` takes it."""
        return self.dequantize(packed, inputs, dtype, after)

    def has_grouped_gemm(self, device: torch.device) -> bool:
        """Tells whether the `grouped` backend multiplies a stack without dequantizing it."""
        return not self.is_packed


class Dense(QuantFormat):
    """A weight that is kept as it is. This is the only format that can be trained."""

    summary, is_packed = "unquantized weights", False

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def quantize(self, weight_OI: Tensor) -> Tensor:
        return weight_OI

    def dequantize(self, packed: Tensor, inputs: int, dtype: torch.dtype, after: Tensor | None = None) -> Tensor:
        return packed.to(dtype)

    @torch.no_grad()
    def quantize_into(self, packed: Tensor, weight: Tensor) -> None:
        packed.copy_(weight)

    def linear(self, x_TI: Tensor, packed: Tensor) -> Tensor:
        return linear(x_TI, packed)

    def operand(self, packed: Tensor, inputs: int, dtype: torch.dtype, after: Tensor | None = None) -> Tensor:
        return packed  # the GEMM converts it, out of the compiler's sight where it can


class OneMatrix:
    """The `Matmul` of a projection, or of a single expert."""

    counts_E = None

    def matmul(self, x_RI: Tensor, weight_IO: Tensor, onto_RO: Tensor | None = None) -> Tensor:
        if onto_RO is None:
            return matmul(x_RI, weight_IO)
        if gemm_dtype(x_RI.dtype, x_RI.device.type) != x_RI.dtype:
            return onto_RO.add_(matmul(x_RI, weight_IO))
        return onto_RO.addmm_(x_RI, weight_IO)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_TI: Tensor, packed: Tensor, storage: QuantFormat) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.storage, ctx.inputs = storage, x_TI.shape[-1]
        return storage.matmul(OneMatrix(), x_TI, packed)

    @staticmethod
    def backward(ctx: Any, dy_TO: Tensor) -> tuple[Tensor, None, None]:
        return ctx.storage.input_grad(OneMatrix(), dy_TO, ctx.saved_tensors[0], ctx.inputs), None, None


def dequantize_compiled(
    storage: QuantFormat, packed: Tensor, chosen_N: Tensor | None, inputs: int, dtype: torch.dtype
) -> Tensor:
    """Dequantizes a weight, or some experts of a stack, in one kernel. Eager code would write it several times."""
    kernel = _COMPILER.once(_dequantize_chosen, (storage, packed.shape[1:], inputs, chosen_N is None, dtype))
    return kernel(storage, packed, chosen_N, inputs, dtype)


def _dequantize_chosen(
    storage: QuantFormat, packed: Tensor, chosen_N: Tensor | None, inputs: int, dtype: torch.dtype
) -> Tensor:
    packed = packed.view(storage.word or packed.dtype)  # after the gather, this would have it written out
    return storage.dequantize(packed if chosen_N is None else packed[chosen_N], inputs, dtype)


_COMPILER = Compiler(
    lambda error: warn(f"torch.compile failed ({cause_of(error)}), so decoding goes on eagerly.", any_rank=True)
)


def read_after(codes: Tensor, after: Tensor | None) -> Tensor:
    """Makes a compiled backward pass, whose gradient is `after`, dequantize again and not save forward's result.

    It does the work of `not_before` without copying the integers, as the sum fuses into whatever reads it.
    """
    if after is None or not torch.compiler.is_compiling():
        return codes
    return codes + not_before(codes.new_zeros(1), after)


def in_blocks(weight: Tensor, size: int) -> Tensor:
    """Cuts each row into blocks, and pads the last with zeros."""
    return F.pad(weight, (0, -weight.shape[-1] % size)).unflatten(-1, (-1, size))


def decode_fp8(codes: Tensor) -> Tensor:
    """Returns a 256th of the value of each e4m3 code, given as int8, by moving its bits into a float16.

    A CPU's own conversion is several times slower, and GPUs before Ada have none.
    """
    return codes.short().mul_(128).bitwise_and_(~0x4000).view(torch.float16).float()


def decode_4_bits(words: Tensor, levels: tuple[float, ...], dtype: torch.dtype) -> Tensor:
    """Returns the levels of the four codes in the low 16 bits of each int32, the lowest code first."""
    if torch.compiler.is_compiling():
        return _levels_of(words, levels, dtype)
    return _levels_by_word(levels, words.device, dtype).index_select(0, words.flatten()).view(dtype)


def _levels_of(words: Tensor, levels: tuple[float, ...], dtype: torch.dtype) -> Tensor:
    shifts = torch.arange(0, 16, 4, device=words.device, dtype=torch.int32)
    return torch.tensor(levels, device=words.device, dtype=dtype)[(words[..., None] >> shifts) & 15]


@cache
def _levels_by_word(levels: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Tabulates each word's four levels as one wide number, so that a single lookup moves them all."""
    table = _levels_of(torch.arange(2**16, device=device, dtype=torch.int32), levels, dtype)
    return table.flatten().view(torch.complex128 if dtype.itemsize == 4 else torch.int64)
