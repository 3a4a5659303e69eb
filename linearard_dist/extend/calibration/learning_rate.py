"""Chooses the learning rate by short trials, each of which trains the student on the anchor's `logit` loss."""

import math
from collections.abc import Callable

from linearard_dist.extend.auto_recipe import two_digits

MAX_TRIALS = 7
# A run has larger batches, more steps and a decay, and retrieval is learned more slowly than the KL falls. All of that
# favours a rate above the trials' best: the highest one that still has this share of the best one's gain.
KEPT_GAIN = 0.6
TOLERANCE = 1.25  # a KL within this factor of the lowest is good enough, also where there is no gain to keep


def choose_learning_rate(trial: Callable[[float], float], guess: float, untrained_kl: float) -> tuple[float, str]:
    """Halve or double the rate for as long as that lowers the KL, and then find where too much of the gain is lost.

    Args:
        trial: takes a rate, and returns the KL after a few steps at it.
        guess: where to begin.
        untrained_kl: the KL before any step.

    Returns:
        The rate, and a line with the KL at each rate that was tried.
    """
    kl_at: dict[float, float] = {}

    def best_rate() -> float:
        return min(sorted(kl_at), key=kl_at.__getitem__)

    def highest_kl() -> float:
        lowest = kl_at[best_rate()]
        return max(untrained_kl - KEPT_GAIN * (untrained_kl - lowest), TOLERANCE * lowest)

    rate = guess
    while len(kl_at) < MAX_TRIALS:
        kl = trial(rate)
        kl_at[rate] = kl if math.isfinite(kl) else math.inf
        if best_rate() == min(kl_at):
            rate = min(kl_at) / 2
        elif kl_at[max(kl_at)] <= highest_kl():
            rate = max(kl_at) * 2
        else:
            break

    limit = highest_kl()
    chosen = best_rate()
    while math.isfinite(limit) and kl_at.get(2 * chosen, math.inf) <= limit:
        chosen *= 2
    if math.isfinite(kl_at.get(2 * chosen, math.inf)):  # the limit lies between the two, on a log scale
        chosen *= 2 ** ((limit - kl_at[chosen]) / (kl_at[2 * chosen] - kl_at[chosen]))
    return two_digits(chosen), ", ".join(f"{kl:.3f} at {rate:.2g}" for rate, kl in sorted(kl_at.items()))
