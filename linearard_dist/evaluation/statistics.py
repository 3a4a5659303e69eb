"""95% confidence intervals."""

import math
import statistics
from collections.abc import Callable, Hashable, Sequence
from typing import TypedDict

import numpy as np
import scipy.stats

_Z = 1.96


class Estimate(TypedDict):
    value: float
    low: float | None  # None with a single sample
    high: float | None
    samples: int


def _around(centre: float, spread: Sequence[float], samples: int, then: Callable[[float], float]) -> Estimate:
    if len(spread) < 2 or not math.isfinite(centre):
        return Estimate(value=then(centre), low=None, high=None, samples=samples)
    margin = float(scipy.stats.t.ppf(0.975, len(spread) - 1) * scipy.stats.sem(spread))
    return Estimate(value=then(centre), low=then(centre - margin), high=then(centre + margin), samples=samples)


def mean(values: Sequence[float], then: Callable[[float], float] = float) -> Estimate:
    """The mean and its t interval, all passed through `then`, which must be rising."""
    return _around(statistics.fmean(values), values, len(values), then)


def perplexity(losses: Sequence[float]) -> Estimate:
    return mean(losses, lambda loss: math.exp(min(loss, 700)))


def ratio(
    above: Sequence[float], below: Sequence[float], groups: Sequence[Hashable] | None = None, scale: float = 1
) -> Estimate | None:
    """The ratio of two sums over paired samples, by the delta method, or None if there is nothing to divide by.

    Samples of one group, such as the questions on one passage, are not independent, and count as one.
    """
    if not above or not sum(below):
        return None
    members = np.unique(np.array(groups or range(len(above))), return_inverse=True)[1]
    top, bottom = np.bincount(members, above), np.bincount(members, below)
    value = float(top.sum() / bottom.sum())
    residuals = ((top - value * bottom) / bottom.mean()).tolist()
    return _around(value, residuals, len(above), lambda x: scale * max(x, 0))


def percentage(scores: Sequence[float]) -> Estimate:
    """Wilson's interval, which stays honest at 0 and 100. For scores with part marks it errs on the wide side."""
    count, value = len(scores), statistics.fmean(scores)
    share = value / 100
    centre = (share + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    margin = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2)) / (1 + _Z**2 / count)
    return Estimate(value=value, low=100 * max(centre - margin, 0), high=100 * min(centre + margin, 1), samples=count)
