"""95% intervals for a mean score, and for the difference between two models on the same answers.  N answers."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_LEVEL = 0.95
_Z = NormalDist().inv_cdf((1 + _LEVEL) / 2)

Values = NDArray[np.float64]


class Estimate(NamedTuple):
    mean: float
    interval: tuple[float, float] | None  # None if one value of an unknown scale is all there is


def independent_count(records_N: NDArray[np.int64]) -> float:
    """Counts how many independent answers these are worth, if those of one record always fare alike (Kish 1965)."""
    sizes = np.bincount(records_N)
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def mean_of(scores_N: Values, count: float) -> Estimate:
    """Uses Wilson's interval for a share of right answers, as a standard error is zero at 0% and at 100%."""
    mean, is_flat = math.fsum(scores_N) / len(scores_N), not np.ptp(scores_N)
    if not (_is_binary(scores_N) or (is_flat and 0 <= mean <= 1)):
        return _students(scores_N, count)
    centre = (count * mean + _Z**2 / 2) / (count + _Z**2)
    reach = _Z * math.sqrt(count * mean * (1 - mean) + _Z**2 / 4) / (count + _Z**2)
    return Estimate(mean, (min(mean, max(0.0, centre - reach)), max(mean, min(1.0, centre + reach))))


def difference_of(scores_N: Values, first_N: Values, count: float) -> Estimate:
    """For right and wrong answers it adds one gain and one loss to those that were seen (Bonett and Price 2012)."""
    changes_N = scores_N - first_N
    if not (_is_binary(scores_N) and _is_binary(first_N)):
        return _students(changes_N, count)
    gains, losses = (count * float(np.mean(changes_N == change)) for change in (1, -1))
    centre = (gains - losses) / (count + 2)
    reach = _Z * math.sqrt(((gains + losses + 2) / (count + 2) - centre**2) / (count + 2))
    ends = [max(-1.0, centre - reach), min(1.0, centre + reach), *[0.0] * _may_be_chance(round(gains), round(losses))]
    return Estimate(float(changes_N.mean()), (min(ends), max(ends)))


def _may_be_chance(gains: int, losses: int) -> bool:
    """Applies the exact sign test to a few changes, where the normal approximation would take luck for a gain."""
    tails = (2 * math.comb(gains + losses, fewer) for fewer in range(min(gains, losses) + 1))
    return gains + losses < 100 and sum(tails) / 2 ** (gains + losses) > 1 - _LEVEL


def _is_binary(scores_N: Values) -> bool:
    return bool(np.isin(scores_N, (0, 1)).all())


def _students(values_N: Values, count: float) -> Estimate:
    mean = math.fsum(values_N) / len(values_N)
    if count < 2:
        return Estimate(mean, None)
    reach = _critical_t(count - 1) * float(values_N.std(ddof=1)) / math.sqrt(count)
    return Estimate(mean, (mean - reach, mean + reach))


def _critical_t(freedom: float) -> float:
    """Integrates Student's density, which is a power of the cosine in the angle `atan(t / sqrt(freedom))`."""
    edges = np.linspace(0, math.pi / 2, 2**16)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(_LEVEL * mass[-1], mass, edges[1:]))
