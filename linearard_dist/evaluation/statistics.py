"""Estimates with 95% confidence intervals."""

import math
import statistics
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.special  # not scipy.stats, whose import would delay the start of every job

_Z = 1.96


class Estimate(NamedTuple):
    """A value, and its interval if there are at least two independent samples."""

    value: float
    low: float | None
    high: float | None
    samples: int


def mean(values: Sequence[float], transform: Callable[[float], float] = float) -> Estimate:
    """The mean and its t interval, all passed through `transform`, which must be increasing."""
    return _estimate(statistics.fmean(values), values, len(values), transform)


def exp(loss: float) -> float:
    """A perplexity, which stays finite for a model that is broken."""
    return math.exp(min(loss, 700))


def ratio(
    numerators: Sequence[float],
    denominators: Sequence[float],
    groups: Sequence[Hashable] | None = None,
    *,
    scale: float = 1,
    unseen_difference: float = 0,
) -> Estimate:
    """The ratio of two sums over paired samples, by the delta method. The denominators must not add up to 0.

    Above 1, the interval is symmetric on a log scale. Otherwise a large ratio to a small sum could not be told from 0.

    Args:
        numerators: one value for each sample.
        denominators: likewise.
        groups: samples of one group, such as the questions on one passage, are not independent and count as one.
        scale: multiplies the result.
        unseen_difference: widens the interval as if one more pair had differed by this much. Without it, a few
            right-or-wrong samples that happen to agree would look certain.
    """
    members = np.unique(np.array(groups or range(len(numerators))), return_inverse=True)[1]
    top = np.bincount(members, numerators)
    bottom = np.bincount(members, denominators)
    value = float(top.sum() / bottom.sum())
    residuals = ((top - value * bottom) / bottom.mean()).tolist()
    if not math.isfinite(value):
        return Estimate(value, None, None, len(numerators))
    extra_error = unseen_difference / float(bottom.sum())

    def from_error(error: float) -> float:
        return scale * (value * exp(error / value) if value > 1 else max(value + error, 0))

    return _estimate(0, residuals, len(numerators), from_error, extra_error)


def percentage(scores: Sequence[float]) -> Estimate:
    """The mean of scores in percent, with Wilson's interval, which stays valid at 0 and 100.

    For scores between the two it errs on the wide side.
    """
    count = len(scores)
    value = statistics.fmean(scores)
    share = value / 100
    centre = (share + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    margin = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2)) / (1 + _Z**2 / count)
    low = min(100 * max(centre - margin, 0), value)  # against rounding
    high = max(100 * min(centre + margin, 1), value)
    return Estimate(value, low, high, count)


def _estimate(
    centre: float, spread: Sequence[float], samples: int, transform: Callable[[float], float], extra_error: float = 0
) -> Estimate:
    if len(spread) < 2 or not math.isfinite(centre):
        return Estimate(transform(centre), None, None, samples)
    standard_error = math.hypot(np.std(spread, ddof=1) / math.sqrt(len(spread)), extra_error)
    t_quantile = scipy.special.stdtrit(len(spread) - 1, 0.975)
    margin = float(t_quantile * standard_error)
    return Estimate(transform(centre), transform(centre - margin), transform(centre + margin), samples)
