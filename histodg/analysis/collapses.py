"""Trials in which training failed, which are counted apart from the usual noise.

An interval from a few trials describes trials like those. It says nothing about a failure that
none of them showed, so the verdict also says how often such failures could happen.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

from histodg.analysis.intervals import LEVEL
from histodg.analysis.trial_noise import GROSS_RANGE, LARGE_RANGE
from histodg.targets import Floats


@dataclass(frozen=True)
class Collapses:
    """How many of a method's trials collapsed."""

    count: int
    trials: int

    @property
    def highest_rate(self) -> float:
        """Clopper and Pearson's one-sided upper bound on the share of trials that collapse."""
        if self.count == self.trials:
            return 1.0
        return float(betaincinv(self.count + 1, self.trials - self.count, LEVEL))


def count_collapses(scores: Floats, chance: Floats) -> Collapses:
    """Counts the collapses in one method's trials × domains. `chance` is by domain.

    A trial has collapsed if it lies far below the method's best trial, and has lost over half of
    that trial's lead over chance. It can do so on one domain, or on the mean over domains.
    """

    def collapsed(values: Floats, level: Floats, least_fall: float) -> Floats:
        best = values.max(0)
        fall = best - values
        return np.asarray((best > level) & (fall >= least_fall) & (fall > (best - level) / 2))

    on_a_domain = collapsed(scores, chance, GROSS_RANGE).any(1)
    on_the_mean = collapsed(scores.mean(1), chance.mean(), LARGE_RANGE)
    return Collapses(int(np.logical_or(on_a_domain, on_the_mean).sum()), len(scores))
