"""The intervals have their published values, and hold the truth about as often as they claim."""

from itertools import product
from math import comb

import numpy as np
import pytest

from moezoo.inference.intervals import difference_of, independent_count, mean_of


def share(right, count):
    return mean_of(np.repeat([1.0, 0.0], [right, count - right]), count).interval


def change(gained, lost, count):
    later, first = (np.repeat(marks, [gained, lost, count - gained - lost]) for marks in ([1.0, 0, 1], [0.0, 1, 1]))
    return difference_of(later, first, count).interval


@pytest.mark.parametrize(
    ("right", "count", "expected"),
    [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (29, 29, (0.8830, 1)), (1, 1, (0.2065, 1))],
)
def test_a_share_has_wilsons_interval(right, count, expected):
    assert share(right, count) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("count", "t"), [(2, 12.7062), (3, 4.3027), (11, 2.2281), (100_001, 1.96)])
def test_other_scores_have_students(count, t):
    scores = np.linspace(-1, 4, count)
    reach = t * scores.std(ddof=1) / count**0.5
    assert mean_of(scores, count).interval == pytest.approx((1.5 - reach, 1.5 + reach), abs=1e-4 * reach)
    assert difference_of(3 * scores, 2 * scores, count).interval == pytest.approx(mean_of(scores, count).interval)
    assert mean_of(scores[:1], 1) == (-1, None)


@pytest.mark.parametrize(
    ("count", "gain", "loss"), [(4, 0.5, 0.5), (5, 0.1, 0.1), (20, 0.02, 0), (20, 0.3, 0.1), (40, 0.9, 0.02)]
)
def test_a_paired_interval_holds_the_true_difference(count, gain, loss):
    covered = 0
    for gained, lost in product(range(count + 1), repeat=2):
        if (same := count - gained - lost) >= 0:
            low, high = change(gained, lost, count)
            assert -1 <= low <= (gained - lost) / count <= high <= 1 and low < high
            chance = comb(count, same) * comb(gained + lost, lost) * gain**gained * loss**lost
            covered += chance * (1 - gain - loss) ** same * (low <= gain - loss <= high)
    assert covered > 0.945


def test_a_few_gains_may_be_noise_and_many_are_not():
    assert change(4, 0, 200)[0] < 0 < change(9, 0, 200)[0]
    assert change(5, 0, 5)[0] == 0 < change(6, 0, 6)[0]


def test_the_turns_of_a_chat_count_as_one():
    assert [independent_count(np.array(records)) for records in ([0, 2, 5], [1, 1, 1, 2, 2, 2])] == [3, 2]
