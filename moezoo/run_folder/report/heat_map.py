"""Draws the experts' loads as SVG paths, one for each colour, in which a cell is one unit square."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

# Each colour's upper end, in multiples of an even load. The scale is fixed, so that any two maps can be compared.
_LIMITS = (0, 0.25, 0.5, 0.8, 1.25, 2, 4)
LEVELS = ("idle", *(f"{low}\N{EN DASH}{high}" for low, high in pairwise(_LIMITS)), f"over {_LIMITS[-1]}")


def cells(shares: Sequence[Sequence[float]]) -> list[str]:
    """Returns an SVG path for each colour level."""
    paths: list[list[str]] = [[] for _ in LEVELS]
    for row, layer in enumerate(shares):
        for expert, share in enumerate(layer):
            paths[bisect_left(_LIMITS, share * len(layer))].append(f"M{expert} {row}.5h1")
    return ["".join(path) for path in paths]


def marks(experts: Sequence[Sequence[int]]) -> str:
    """Returns a path of zero-length lines, which a round cap draws as dots."""
    return "".join(f"M{expert}.5 {row}.5h0" for row, layer in enumerate(experts) for expert in layer)
