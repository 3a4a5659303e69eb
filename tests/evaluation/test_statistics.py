import math

import numpy as np
import pytest

from linearard_dist.evaluation import statistics
from linearard_dist.evaluation.statistics import Estimate
from linearard_dist.evaluation.threshold import Threshold


def test_intervals_match_textbook_values():
    assert statistics.percentage([100] * 8 + [0] * 2) == pytest.approx((80, 49.02, 94.33, 10), abs=0.01)
    assert statistics.mean([1, 2, 3, 4, 5]) == pytest.approx((3, 1.04, 4.96, 5), abs=0.01)


def test_a_paired_ratio_is_as_certain_as_its_differences_and_counts_a_group_once():
    below = np.random.default_rng(0).uniform(1, 100, 40).tolist()
    assert statistics.ratio([2 * x for x in below], below) == (2, 2, 2, 40)
    spread = math.exp((statistics.mean([3, 4, 5, 8]).high - 5) / 5)
    assert statistics.ratio([3, 4, 5, 8], [1] * 4) == pytest.approx((5, 5 / spread, 5 * spread, 4))
    assert statistics.ratio([3, 4, 5, 8] * 9, [1] * 36, [0, 1, 2, 3] * 9) == pytest.approx(
        (5, 5 / spread, 5 * spread, 36)
    )


def test_a_single_right_answer_is_clearly_worse_than_many():
    assert statistics.ratio([0] * 79 + [100], [100] * 12 + [0] * 68, unseen_difference=100).high < 0.8


def test_many_right_answers_clearly_beat_a_single_one():
    estimate = statistics.ratio([100] * 80 + [0] * 176, [0] * 255 + [100], unseen_difference=100)
    assert 1 < estimate.low < estimate.value == 80


def test_a_few_right_answers_that_agree_are_not_certain():
    few, many = (statistics.ratio([100] * n, [100] * n, unseen_difference=100) for n in (8, 200))
    assert few.low < 0.8 < 0.98 < many.low


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("value", "half_width", "samples", "passed", "rounds"),
    [
        (0.97, 0.02, 50, True, 1),
        (0.94, 0.05, 50, True, 2),  # the interval spans the limit, and rules out a clear miss
        (0.91, 0.05, 50, True, 4),
        (0.95, 0.20, 50, None, 4),  # it might be a clear miss
        (0.85, 0.20, 50, None, 4),  # it might be as good as the teacher
        (0.88, 0.05, 50, False, 4),
        (0.70, 0.05, 50, False, 1),
        (1.00, 0.00, 7, None, 4),
        (math.nan, 0.0, 1, False, 1),
    ],
)
def test_a_gate_is_decided_by_its_value_and_its_interval(sign, value, half_width, samples, passed, rounds):
    """The limit allows a loss of 0.1 from 1, in either direction."""
    centre = 1 + sign * (value - 1)
    threshold = Threshold(1 - sign * 0.1, 1, higher_is_better=sign > 0)
    estimate = Estimate(centre, centre - half_width, centre + half_width, samples)
    assert (threshold.decide(estimate), threshold.rounds_needed(estimate)) == (passed, rounds)
