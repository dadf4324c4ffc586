"""Packs a tuned matrix so that it keeps its update.

A fine-tune moves most weights by a small part of a step between two levels, so the nearest level is the one that the
base had. Stochastic rounding keeps the update on average, but each weight that it moves adds a whole step of noise.
Here the weights that move are those that give most of the update for their noise, and just enough of them for each row
and each column to go as far along the update as it should.

O outputs, I inputs, B blocks in a row, V values in a block.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from moezoo.quant.format import in_blocks
from moezoo.quant.scheme import Scaled, Scheme

_AT_ONCE = 2**20  # values
_CLIPPED = 1.2  # times the squared error that rounding alone would give. Above it, the weights have outgrown the scales
_SHARPNESS = 4  # 1 would be stochastic rounding, and infinity a threshold
_ROUNDS = 2


def requantize(
    scheme: Scheme, tuned_OI: Tensor, base_OI: Tensor, kept: Tensor | None, largest: Callable[[], float], seed: int
) -> Tensor:
    """Returns a tuned matrix's packed rows. `kept` has the base's, if it is stored in this scheme.

    Any other base is fitted anew, which finds its levels again if it was once widened from this format.
    """
    if kept is not None and torch.equal(tuned_OI, base_OI):
        return kept
    height = max(1, _AT_ONCE // tuned_OI.shape[1] // scheme.rows_together) * scheme.rows_together
    generator, parts = torch.Generator().manual_seed(seed), []
    for start in range(0, len(tuned_OI), height):
        rows = slice(start, start + height)
        packed = scheme.fit(base_OI[rows], largest) if kept is None else kept[rows]
        rounding = _Rounding(scheme.format, tuned_OI[rows], packed)
        if rounding.is_clipped:
            rounding = _Rounding(scheme.format, tuned_OI[rows], scheme.refit(tuned_OI[rows], packed))
            if rounding.is_clipped and rounding.error_OBV.norm() > tuned_OI[rows].norm() / 4:
                raise OverflowError
        update_OI = tuned_OI[rows] - base_OI[rows]
        parts.append(rounding.keeping(update_OI, generator) if update_OI.any() else rounding.packed_with(None))
    return torch.cat(parts)


class _Rounding:
    """Holds the levels nearest to a matrix under the scales of `packed`, and what they leave out."""

    def __init__(self, format: Scaled, weight_OI: Tensor, packed: Tensor) -> None:
        self._format, self._packed, inputs, grid = format, packed, weight_OI.shape[1], format.GRID
        exact_OBV, scales = format.in_levels(weight_OI, packed), format.scales(packed, inputs)
        self.levels_OBV = grid.nearest(exact_OBV)
        self.error_OBV = in_blocks(weight_OI, format.block(inputs)).addcmul_(
            self.levels_OBV - format.zeros(packed, inputs), scales, value=-1
        )
        self.steps_OBV = grid.step(exact_OBV)
        self.gaps_OBV = self.steps_OBV * scales.abs()
        self.is_clipped = bool(self.error_OBV.norm() ** 2 > _CLIPPED * self.gaps_OBV.norm() ** 2 / 12)
        # To the second nearest level, or 0 past the ends.
        self.steps_OBV.mul_(exact_OBV.clamp_(grid.lowest, grid.highest).sub_(self.levels_OBV).sign_())

    def keeping(self, update_OI: Tensor, generator: torch.Generator) -> Tensor:
        """Returns the packed rows, with some weights at their second nearest level."""
        update_OI = in_blocks(update_OI, self.levels_OBV.shape[-1]).flatten(1)
        error_OI, gaps_OI, steps_OI = (each.flatten(1) for each in (self.error_OBV, self.gaps_OBV, self.steps_OBV))
        # Where the base lies halfway between levels, as values of another format can, the nearest ones go too far.
        lost_OI = error_OI * update_OI
        lost_OI *= lost_OI.sum().sign()
        gains_OI = (lost_OI * steps_OI.abs()).sign_().relu_().mul_(gaps_OI).mul_(update_OI.abs())
        # A move adds gap * (gap - 2 * error) to the squared error.
        costs_OI = torch.sub(gaps_OI, error_OI.abs(), alpha=2).clamp_(min=gaps_OI / 16).mul_(gaps_OI)
        chances_OI = _chances((gains_OI / costs_OI).nan_to_num_(0, 0, 0), gains_OI, lost_OI)
        moves_OI = torch.rand(chances_OI.shape, generator=generator).lt_(chances_OI)
        return self.packed_with(moves_OI)

    def packed_with(self, moves_OI: Tensor | None) -> Tensor:
        levels_OI, steps_OI = self.levels_OBV.flatten(1), self.steps_OBV.flatten(1)
        return self._format.with_levels(
            self._packed, levels_OI if moves_OI is None else levels_OI + moves_OI * steps_OI
        )


def _chances(merits_OI: Tensor, gains_OI: Tensor, lost_OI: Tensor) -> Tensor:
    """Scales rows and columns in turn, as Sinkhorn does, until the expected gains of each make up for what it lost."""
    chances_OI, total = merits_OI.pow_(_SHARPNESS), lost_OI.sum()
    owed = [(own := lost_OI.sum(dim, keepdim=True).relu_()) * (total / own.sum()) for dim in (0, 1)]
    for dim in (1, 0) * _ROUNDS:
        paid = chances_OI.clamp(max=1).mul_(gains_OI).sum(dim, keepdim=True)
        chances_OI.mul_((owed[dim] / paid).nan_to_num_(0, 0, 0))
    return chances_OI
