"""4-bit integers, as compressed-tensors, GPTQ and AWQ store them: a weight is `(code - zero) * scale`, by groups.

A packed row is its codes, two in a byte with the low one first, and then each group's scale and zero. Where GPTQ has
shuffled the inputs among the groups, each of 8 rows in a run ends with an eighth of the list of their groups.

I inputs, O outputs, B groups in a row, V values in a group.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

import torch
from torch import Tensor

from moezoo.quant.format import decode_4_bits, in_blocks, read_after
from moezoo.quant.scheme import (
    FLOATS,
    ROWS_TOGETHER,
    Grid,
    Part,
    Row,
    Scaled,
    Scheme,
    Settings,
    Shape,
    Take,
    Target,
    UnsupportedError,
    blocks_in,
    compressed_config,
    pack_nibbles,
    padded_to,
    require,
    unpack_nibbles,
)

_WHOLE_ROW = -1
_GROUPS = (_WHOLE_ROW, *(2**power for power in range(3, 11)))
_SCALE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_MIDDLE = 8  # the zero of a symmetric group
_CODES, _SCALES, _ZEROS, _ORDER = range(4)
_WORDS = (torch.int32,)
_INDICES = (torch.int64, torch.int32)


@dataclass(frozen=True)
class Int4(Scaled):
    group: int
    scale_dtype: torch.dtype
    has_zeros: bool
    is_shuffled: bool = False

    summary, GRID = "int4 weights", Grid(0, 15, finest=1, mantissa_bits=3)

    @property
    def name(self) -> str:
        return f"int4-{self.group}-{self.scale_dtype}{'-zeros' * self.has_zeros}{'-shuffled' * self.is_shuffled}"

    def block(self, inputs: int) -> int:
        return 8 * blocks_in(inputs, 8) if self.group == _WHOLE_ROW else self.group

    def row(self, inputs: int) -> Row:
        groups = blocks_in(inputs, self.block(inputs))
        length, index = groups * self.block(inputs), torch.uint8 if groups <= 256 else torch.int16
        zeros, order = groups if self.has_zeros else 0, length // ROWS_TOGETHER if self.is_shuffled else 0
        return Row([(length // 2, torch.uint8), (groups, self.scale_dtype), (zeros, torch.uint8), (order, index)])

    def empty(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        return self.row(shape[-1]).empty(shape[:-1])

    def fit(self, weight_OI: Tensor) -> Tensor:
        """Is symmetric, which every config allows."""
        lowest_OB, highest_OB = in_blocks(weight_OI, self.block(weight_OI.shape[1])).aminmax(dim=-1)
        scales_OB = torch.maximum(lowest_OB / -_MIDDLE, highest_OB / (self.GRID.highest - _MIDDLE))
        zeros_OB = torch.full_like(scales_OB, _MIDDLE) if self.has_zeros else None
        return self.row(weight_OI.shape[1]).join(None, scales_OB, zeros_OB)

    def quantize(self, weight_OI: Tensor) -> Tensor:
        if not self.is_shuffled:
            return super().quantize(weight_OI)
        in_order = replace(self, is_shuffled=False).quantize(weight_OI)  # as these need not be whole runs of rows
        return padded_to(in_order, sum(self.row(weight_OI.shape[1]).sizes))

    def scales(self, packed: Tensor, inputs: int, after: Tensor | None = None) -> Tensor:
        return self._of_groups(packed, inputs, _SCALES, after)

    def zeros(self, packed: Tensor, inputs: int, after: Tensor | None = None) -> Tensor | int:
        return self._of_groups(packed, inputs, _ZEROS, after) if self.has_zeros else _MIDDLE

    def codes(self, levels_OI: Tensor) -> Tensor:
        return pack_nibbles(levels_OI)

    def dequantize(self, packed: Tensor, inputs: int, dtype: torch.dtype, after: Tensor | None = None) -> Tensor:
        pairs, scales = read_after(self.row(inputs).run(packed, _CODES), after), self.scales(packed, inputs, after)
        if torch.compiler.is_compiling():
            levels = unpack_nibbles(pairs).to(dtype)
        else:
            levels = decode_4_bits(pairs.view(torch.uint16).int(), tuple(range(16)), dtype)
        levels_OBV = levels.view(*scales.shape[:-1], self.block(inputs))
        return levels_OBV.sub_(self.zeros(packed, inputs, after)).mul_(scales).flatten(-2)[..., :inputs]

    def groups(self, packed: Tensor, inputs: int, after: Tensor | None = None) -> Tensor:
        """Returns the group of each input, for each run of rows. It is held as its XOR with the unshuffled one."""
        order = read_after(self.row(inputs).run(packed, _ORDER), after).unflatten(-2, (-1, ROWS_TOGETHER)).flatten(-2)
        return order ^ self.unshuffled(order.shape[-1], packed.device)

    def unshuffled(self, inputs: int, device: torch.device | None = None) -> Tensor:
        return torch.arange(inputs, device=device) // self.block(inputs)

    def _of_groups(self, packed: Tensor, inputs: int, run: int, after: Tensor | None) -> Tensor:
        values_OB = self.row(inputs).run(packed, run)
        if not self.is_shuffled:
            return values_OB[..., None]
        by_run = values_OB.unflatten(-2, (-1, ROWS_TOGETHER))
        groups = self.groups(packed, inputs, after)[..., None, :].expand(*by_run.shape[:-1], -1)
        return by_run.gather(-1, groups).view(*values_OB.shape, self.block(inputs))


FORMATS = tuple(
    Int4(group, dtype, *flags)
    for group, dtype, flags in product(_GROUPS, FLOATS, [(False, False), (True, False), (True, True)])
)


@dataclass(frozen=True)
class _Int4Scheme(Scheme):
    held: Int4

    KIND = "int4"

    @property
    def format(self) -> Int4:
        return self.held

    def _groups(self, inputs: int) -> int:
        return blocks_in(inputs, self.held.block(inputs))

    def _runs(self, packed: Tensor, inputs: int) -> tuple[Tensor, Tensor, Tensor]:
        codes, scales_OB, zeros_OB = (self.held.row(inputs).run(packed, run) for run in (_CODES, _SCALES, _ZEROS))
        return codes[:, : inputs // 2], scales_OB, zeros_OB


def _words(pairs: Tensor) -> Tensor:
    return pairs.flatten().view(torch.int32).view(len(pairs), -1)


def _pairs(words: Tensor) -> Tensor:
    return words.reshape(-1).contiguous().view(torch.uint8).view(len(words), -1)


def _words_of(rows: slice) -> slice:
    return slice(rows.start // 8, blocks_in(rows.stop, 8))


class CompressedInt4(_Int4Scheme, Target):
    @classmethod
    def from_config(cls, settings: Settings) -> list[Scheme]:
        require(settings, num_bits=[4], type=["int", None], strategy=["group", "channel", None])
        require(settings, group_size=[*_GROUPS, None], symmetric=[True, False, None])
        group = settings.get("group_size") or _WHOLE_ROW
        return [cls(Int4(group, dtype, settings.get("symmetric") is False)) for dtype in _SCALE_DTYPES]

    def shape(self, codes: Shape) -> Shape:
        return codes[0], 8 * codes[1]

    def parts(self, shape: Shape) -> dict[str, Part]:
        (outputs, inputs), groups = shape, self._groups(shape[1])
        return {
            "_packed": Part((outputs, inputs // 8), _WORDS),
            "_scale": Part((outputs, groups), (self.held.scale_dtype,)),
            "_shape": Part((2,), _INDICES),
            **({"_zero_point": Part((blocks_in(outputs, 8), groups), _WORDS)} if self.held.has_zeros else {}),
        }

    def read(self, take: Take, shape: Shape, rows: slice) -> Tensor:
        scales_OB, zeros_OB = take(1, rows), None
        if self.held.has_zeros:
            zeros_OB = unpack_nibbles(_pairs(take(3, _words_of(rows)).T)).T[: len(scales_OB)]
        return self.held.row(shape[1]).join(_pairs(take(0, rows)), scales_OB, zeros_OB)

    def write(self, packed: Tensor, inputs: int) -> list[Tensor]:
        codes, scales_OB, zeros_OB = self._runs(packed, inputs)
        zeros = [_words(pack_nibbles(in_blocks(zeros_OB.T, 8).flatten(1))).T] if self.held.has_zeros else []
        return [_words(codes), scales_OB, torch.tensor([len(packed), inputs]), *zeros]

    @classmethod
    def sized_for(cls, shapes: Sequence[Shape], dtype: torch.dtype) -> Self:
        """Takes groups of 32, as Kimi-K2.5 has."""
        return cls(Int4(max(8, math.gcd(32, *(shape[-1] for shape in shapes))), dtype, has_zeros=False))

    def config(self, spared: list[str]) -> dict[str, Any]:
        return compressed_config("pack-quantized", spared, type="int", strategy="group", group_size=self.held.group)


@dataclass(frozen=True)
class Gptq(_Int4Scheme):
    offset: int  # that a word of zeros lacks. It is taken from the whole word, so a zero of 0 borrows from the next
    lists_groups: bool

    @classmethod
    def from_config(cls, settings: Settings) -> list[Scheme]:
        forms = ["gptq", "gptq_v2", None]
        require(settings, bits=[4], checkpoint_format=forms, format=forms, is_marlin_format=[False, None])
        require(settings, pack_dtype=["int32", None], rotation=[None], adapter=[None], desc_act=[True, False, None])
        is_v2 = "gptq_v2" in (settings.get("checkpoint_format"), settings.get("format"))
        schemes: list[Scheme] = []
        for changes in [None, *(settings.get("dynamic") or {}).values()]:  # for some of the modules
            require(own := {**settings, **(changes or {})}, bits=[4], group_size=_GROUPS)
            is_shuffled = bool(own.get("desc_act")) and own["group_size"] != _WHOLE_ROW
            for lists_groups, dtype in product([True] if is_shuffled else [True, False], _SCALE_DTYPES):
                held = Int4(own["group_size"], dtype, has_zeros=True, is_shuffled=is_shuffled)
                schemes.append(cls(held, 0 if is_v2 else 0x11111111, lists_groups))
        return schemes

    def shape(self, codes: Shape) -> Shape:
        return codes[1] // 8 * 8, 8 * codes[0]

    def parts(self, shape: Shape) -> dict[str, Part]:
        (outputs, inputs), groups = shape, self._groups(shape[1])
        return {
            ".qweight": Part((inputs // 8, outputs), _WORDS),
            ".scales": Part((groups, outputs), (self.held.scale_dtype,)),
            ".qzeros": Part((groups, outputs // 8), _WORDS),
            **({".g_idx": Part((inputs,), _INDICES)} if self.lists_groups else {}),
        }

    def read(self, take: Take, shape: Shape, rows: slice) -> Tensor:
        row, zeros_OB = self.held.row(shape[1]), unpack_nibbles(_pairs(take(2)[:, _words_of(rows)] + self.offset)).T
        order = None
        if self.lists_groups:
            groups_I, usual_I = take(3), self.held.unshuffled(shape[1])
            if not torch.equal(groups_I.sort().values.long() if self.held.is_shuffled else groups_I.long(), usual_I):
                raise UnsupportedError("a g_idx that does not fit desc_act and group_size")
            if self.held.is_shuffled:
                order = padded_to(groups_I ^ usual_I, ROWS_TOGETHER * row.runs[_ORDER][0]).view(ROWS_TOGETHER, -1)
                order = order.repeat(len(zeros_OB) // ROWS_TOGETHER, 1)
        return row.join(_pairs(take(0)[:, rows].T), take(1)[:, rows].T, zeros_OB, order)

    def write(self, packed: Tensor, inputs: int) -> list[Tensor]:
        codes, scales_OB, zeros_OB = self._runs(packed, inputs)
        groups = [self._groups_of(packed, inputs)] if self.lists_groups else []
        return [_words(codes).T, scales_OB.T, _words(pack_nibbles(zeros_OB.T)) - self.offset, *groups]

    def refit(self, weight_OI: Tensor, packed: Tensor) -> Tensor:
        inputs = weight_OI.shape[1]
        fitted, row = self.held.fit(weight_OI[:, self._groups_of(packed, inputs).argsort()]), self.held.row(inputs)
        row.run(fitted, _ORDER).copy_(row.run(packed, _ORDER))
        return fitted

    def _groups_of(self, packed: Tensor, inputs: int) -> Tensor:
        if self.held.is_shuffled:
            return self.held.groups(packed[:ROWS_TOGETHER], inputs)[0, :inputs]
        return self.held.unshuffled(inputs)


class Awq(_Int4Scheme):
    """Packs along the outputs, in the order 0, 2, 4, 6, 1, 3, 5, 7."""

    @classmethod
    def from_config(cls, settings: Settings) -> list[Scheme]:
        forms = ["gemm", "GEMM", None]
        require(settings, bits=[4], group_size=_GROUPS, version=forms, format=forms, checkpoint_format=forms)
        require(settings, zero_point=[True, None], backend=["autoawq", "auto", None])
        return [cls(Int4(settings["group_size"], dtype, has_zeros=True)) for dtype in _SCALE_DTYPES]

    def shape(self, codes: Shape) -> Shape:
        return 8 * codes[1], codes[0] // 8 * 8

    def parts(self, shape: Shape) -> dict[str, Part]:
        (outputs, inputs), groups = shape, self._groups(shape[1])
        return {
            ".qweight": Part((inputs, outputs // 8), _WORDS),
            ".scales": Part((groups, outputs), (self.held.scale_dtype,)),
            ".qzeros": Part((groups, outputs // 8), _WORDS),
        }

    def read(self, take: Take, shape: Shape, rows: slice) -> Tensor:
        codes, zeros = (_pairs(take(part)[:, _words_of(rows)]) for part in (0, 2))
        codes, zeros_OB = _in_eights(_transposed(codes), 2), _in_eights(unpack_nibbles(zeros).T, 2)
        return self.held.row(shape[1]).join(codes, take(1)[:, rows].T, zeros_OB)

    def write(self, packed: Tensor, inputs: int) -> list[Tensor]:
        codes, scales_OB, zeros_OB = self._runs(packed, inputs)
        return [_words(_transposed(_in_eights(codes, 4))), scales_OB.T, _words(pack_nibbles(_in_eights(zeros_OB, 4).T))]


def _in_eights(rows: Tensor, height: int) -> Tensor:
    """Reorders each 8 rows by transposing them as a table of this height. A height of 4 undoes one of 2."""
    return rows.unflatten(0, (-1, height, 8 // height)).transpose(1, 2).flatten(0, 2)


def _transposed(pairs: Tensor) -> Tensor:
    """Transposes a matrix of nibbles without unpacking them."""
    even, odd = pairs[::2], pairs[1::2]
    halves = even & 15 | odd << 4, even >> 4 | odd & 240
    return torch.stack([half.T.contiguous() for half in halves], dim=1).flatten(0, 1)
