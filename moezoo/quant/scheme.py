"""The formats in which models are published, and the schemes by which checkpoints store them.

In all of them a weight is one of a few levels times the scale of its block. A scheme says which tensors hold those.
O outputs, I inputs, B blocks in a row, V values in a block.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from moezoo.quant.format import QuantFormat, in_blocks

Shape = tuple[int, ...]
Settings = Mapping[str, Any]
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
ROWS_TOGETHER = 8  # whose numbers may share a word, so a scheme reads whole runs of this many


class Grid(NamedTuple):
    """The levels of a small float. Whole numbers up to 15 are those of one with a `finest` step of 1."""

    lowest: float
    highest: float
    finest: float
    mantissa_bits: int

    def step(self, x: Tensor) -> Tensor:
        """Returns the distance between the levels on either side of each float32."""
        powers = (x.view(torch.int32) & 0x7F800000).view(torch.float32)
        return powers.mul_(2.0**-self.mantissa_bits).clamp_(min=self.finest)

    def nearest(self, x: Tensor) -> Tensor:
        step = self.step(x := x.clamp(self.lowest, self.highest))
        return x.div_(step).round_().mul_(step)


class Scaled(QuantFormat):
    """A format in which a weight is `(level - zero) * scale`. A packed row begins with the codes of its levels."""

    GRID: ClassVar[Grid]

    @property
    @abstractmethod
    def name(self) -> str:
        """Returns the key of this format in `FORMATS`."""

    @abstractmethod
    def block(self, inputs: int) -> int:
        """Returns the number of values in a block."""

    @abstractmethod
    def fit(self, weight_OI: Tensor) -> Tensor:
        """Returns packed rows with scales that suit a matrix, and no codes yet."""

    @abstractmethod
    def scales(self, packed: Tensor, inputs: int) -> Tensor:
        """Returns the scales, which broadcast to [O, B, V]."""

    def zeros(self, packed: Tensor, inputs: int) -> Tensor | int:
        return 0

    @abstractmethod
    def codes(self, levels_OI: Tensor) -> Tensor:
        """Returns the bytes that stand for these levels."""

    def quantize(self, weight_OI: Tensor) -> Tensor:
        packed = self.fit(weight_OI)
        return self.with_levels(packed, self.GRID.nearest(self.in_levels(weight_OI, packed)))

    def in_levels(self, weight_OI: Tensor, packed: Tensor) -> Tensor:
        """Returns the levels, not yet rounded, that a matrix needs under the scales of `packed`."""
        inputs = weight_OI.shape[1]
        levels_OBV = in_blocks(weight_OI, self.block(inputs)) / self.scales(packed, inputs)
        return levels_OBV.nan_to_num_(0, 0, 0).add_(self.zeros(packed, inputs))

    def with_levels(self, packed: Tensor, levels_OBV: Tensor) -> Tensor:
        codes = self.codes(levels_OBV.flatten(1))
        return torch.cat([codes, packed[:, codes.shape[1] :]], dim=1)


class Part(NamedTuple):
    """Describes one of the tensors that store a weight."""

    shape: Shape
    dtypes: tuple[torch.dtype, ...]  # that are read; a new checkpoint gets the first

    def fits(self, shape: Shape, dtype: torch.dtype) -> bool:
        return dtype in self.dtypes and (shape == self.shape or math.prod(shape) == math.prod(self.shape) == 1)


class Take(Protocol):
    def __call__(self, part: int, rows: slice | None = None, /) -> Tensor:
        """Reads a part, by its place in `Scheme.parts`: all of it, or some of its first dimension."""


class UnsupportedError(ValueError):
    """Names a setting or a tensor of a variant that is not read."""


class Scheme(ABC):
    """Says how a checkpoint stores a weight of some format. Writing what was read gives the same bits."""

    KIND: ClassVar[str]  # the value of `export --quantize` that has its levels
    MAY_BE_STACKED: ClassVar = False  # whether all the experts' matrices may be one weight
    IS_TRANSPOSED: ClassVar = False  # whether the same tensor has its inputs first where it is not packed
    IS_EXACT_IN_16_BITS: ClassVar = False
    PACKS: ClassVar[tuple[str, ...]] = ("*",)  # patterns for the modules that it is meant for

    @property
    @abstractmethod
    def format(self) -> Scaled: ...

    @classmethod
    @abstractmethod
    def from_config(cls, settings: Settings) -> Sequence["Scheme"]:
        """Returns the schemes that a config allows, the likeliest first. The files choose among them."""

    @abstractmethod
    def shape(self, codes: Shape) -> Shape:
        """Returns a weight's shape, which ends in O and I, from that of its first part."""

    @abstractmethod
    def parts(self, shape: Shape) -> dict[str, Part]:
        """Returns a weight's tensors, by the suffixes of their keys. One with a dot takes the place of ".weight"."""

    @abstractmethod
    def read(self, take: Take, shape: Shape, rows: slice) -> Tensor:
        """Packs some of the first dimension of a weight."""

    @abstractmethod
    def write(self, packed: Tensor, inputs: int) -> Sequence[Tensor]:
        """Returns the parts of a whole weight, in any dtype that holds their values."""

    @property
    def rows_together(self) -> int:
        """The number of rows that must be fitted at once."""
        return ROWS_TOGETHER

    def fit(self, weight_OI: Tensor, largest: Callable[[], float]) -> Tensor:
        """Chooses scales. `largest` is the largest magnitude among the matrices that an engine may join to this one."""
        return self.format.fit(weight_OI)

    def refit(self, weight_OI: Tensor, packed: Tensor) -> Tensor:
        """Chooses new scales for some packed rows, and keeps what those share with other rows."""
        return self.fit(weight_OI, lambda: math.nan)

    @cached_property
    def suffixes(self) -> tuple[str, ...]:
        return tuple(self.parts((ROWS_TOGETHER, ROWS_TOGETHER)))

    def keys(self, key: str) -> tuple[str, ...]:
        """Returns the keys of a weight's parts."""
        return tuple((key.removesuffix(".weight") if each[:1] == "." else key) + each for each in self.suffixes)


class Target(Scheme):
    """A scheme in which `export --quantize` writes a model that was not stored so."""

    @classmethod
    def sized_for(cls, shapes: Sequence[Shape], dtype: torch.dtype) -> Self:
        """Returns the scheme for a model of this dtype, with blocks that suit these weights if it has a choice."""
        return cls()

    def divides(self, shape: Shape) -> bool:
        return shape[-1] % self.format.block(shape[-1]) == 0

    @abstractmethod
    def config(self, spared: list[str]) -> dict[str, Any]:
        """Returns the `quantization_config` of a model in which these modules are not packed."""


def require(settings: Settings, **allowed: Sequence[Any]) -> None:
    """Refuses a setting that has none of the values allowed for it. An absent one is None."""
    for key, values in allowed.items():
        if settings.get(key) not in values:
            raise UnsupportedError(f"{key} = {settings.get(key)!r}")


def compressed_config(form: str, spared: list[str], **weights: Any) -> dict[str, Any]:
    """Returns the config of compressed-tensors for symmetric 4-bit weights and unquantized activations."""
    weights = {"num_bits": 4, "symmetric": True, "dynamic": False, **weights}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None, "format": form}
    config = {"quant_method": "compressed-tensors", "format": form, "quantization_status": "compressed"}
    return config | {"config_groups": {"group_0": group}, "ignore": spared}


def blocks_in(values: int, size: int) -> int:
    return -(-values // size)


def power_above(x: Tensor) -> Tensor:
    """Returns the least normal power of two that is not below each number."""
    return x.log2().ceil().clamp(min=-126).exp2()


def pack_nibbles(codes: Tensor) -> Tensor:
    """Puts two 4-bit codes in each byte, the first in its low half."""
    codes = codes.to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def unpack_nibbles(pairs: Tensor) -> Tensor:
    return ((pairs[..., None] >> torch.arange(0, 8, 4, device=pairs.device, dtype=torch.uint8)) & 15).flatten(-2)


class Row(NamedTuple):
    """Lays out a packed row as runs of numbers, each of which starts on a multiple of 4 bytes."""

    runs: Sequence[tuple[int, torch.dtype]]  # how many, and of what

    @property
    def sizes(self) -> list[int]:
        return [4 * blocks_in(count * dtype.itemsize, 4) for count, dtype in self.runs]

    def empty(self, rows: Shape) -> Tensor:
        return torch.empty(*rows, sum(self.sizes), dtype=torch.uint8, device="meta")

    def run(self, packed: Tensor, number: int) -> Tensor:
        count, dtype = self.runs[number]
        start = sum(self.sizes[:number]) // dtype.itemsize
        return packed.view(dtype)[..., start : start + count]

    def join(self, *tensors: Tensor | None) -> Tensor:
        """Packs a tensor for each run. What is left out is zeros."""
        given = next(each for each in tensors if each is not None)
        packed = given.new_zeros(*given.shape[:-1], sum(self.sizes), dtype=torch.uint8)
        for number, tensor in enumerate(tensors):
            if tensor is not None:
                self.run(packed, number)[..., : tensor.shape[-1]] = tensor
        return packed


def padded_to(x: Tensor, length: int) -> Tensor:
    return F.pad(x, (0, length - x.shape[-1]))
