"""Intervals for methods' scores and for their paired differences.

Two things would change if the study were repeated on the same domains: the slides or patients, and
the trials. Their variances are added, and get one Student quantile.
benchmarks/coverage.py measures how often the result holds the truth.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from histodg.analysis.group_noise import DomainGroups, GroupNoise
from histodg.analysis.trial_noise import TrialNoise
from histodg.analysis.variance import LEVEL, Rows, Variance
from histodg.targets import Floats

__all__ = ["LEVEL", "Estimate", "Interval", "Panel", "margin"]

ROUNDING = 1e-9

Interval = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    """A score or a difference, averaged over domains, with its intervals."""

    mean: float
    by_domain: list[float]
    on_these_domains: Interval | None
    """The interval for other patients and trials here. None if its evidence is missing."""
    over_domains: Interval | None
    """The interval for the mean over domains like these, taking the ones at hand as a sample."""

    @property
    def sign(self) -> int:
        """Is 0 unless the interval on these domains lies wholly on one side of zero."""
        low, high = self.on_these_domains or (0, 0)
        return (low > ROUNDING) - (high < -ROUNDING)


class Panel:
    """The scores of all methods on one dataset, and their noise. A method is a row number.

    `scores` is methods × trials × domains, and NaN throughout a trial that a method lacks. In
    `groups`, one more row after the methods is that of a constant answer. With `intervals` off,
    estimates have only their means.
    """

    def __init__(
        self, scores: Floats, groups: Sequence[DomainGroups], *, intervals: bool = True
    ) -> None:
        self.scores, self.constant, self._intervals = scores, len(scores), intervals
        self.trials, self.groups = TrialNoise(scores), GroupNoise(groups, scores.shape[2])

    def differences(self, ours: Rows, theirs: Rows, comparisons: int) -> list[Estimate]:
        """Estimates each pair's difference. The two methods of a pair must share a trial."""
        by_domain = np.nanmean(self.scores[ours] - self.scores[theirs], 1)
        return _estimates(by_domain, self._margin(ours, theirs, comparisons), comparisons)

    def over_chance(self, ours: Rows, chance: Floats, comparisons: int) -> list[Estimate]:
        """Estimates each method's lead over `chance`, which is given by domain.

        One trial is enough for an interval here: it then shows that those very networks have
        learnt something.
        """
        constant = np.full(len(ours), self.constant)
        margins = margin(
            self.trials.of_scores(ours), self.groups.variance(ours, constant), comparisons
        )
        margins = np.where(self._intervals, margins, np.nan)
        return _estimates(np.nanmean(self.scores[ours], 1) - chance, margins, comparisons)

    def own_scores(
        self, ours: Rows, comparisons: int, other_patients: Variance | None = None
    ) -> list[Estimate]:
        """Estimates each method's own mean. `other_patients` adds noise that `groups` lacks."""
        of_trials, of_groups = self.trials.of_scores(ours), self.groups.variance(ours)
        if other_patients:
            of_groups += other_patients
        margins = self._measured_margin(of_trials, of_groups, comparisons)
        return _estimates(np.nanmean(self.scores[ours], 1), margins, comparisons)

    def could_be_best(self, judged: Rows, comparisons: int) -> NDArray[np.bool_]:
        """Flags each of `judged` that no other is shown to beat.

        The truly best method is lost only if one of its own comparisons with the others errs, so
        the correction for that many is enough, although all pairs are looked at.
        """
        ours, theirs = np.repeat(judged, len(judged)), np.tile(judged, len(judged))
        behind = np.nanmean(self.scores[theirs] - self.scores[ours], (1, 2))
        beaten = behind - self._margin(ours, theirs, comparisons) > ROUNDING
        return np.asarray(~beaten.reshape(len(judged), len(judged)).any(1))

    def _margin(self, ours: Rows, theirs: Rows, comparisons: int) -> Floats:
        of_trials = self.trials.of_differences(ours, theirs)
        return self._measured_margin(of_trials, self.groups.variance(ours, theirs), comparisons)

    def _measured_margin(
        self, of_trials: Variance, of_groups: Variance, comparisons: int
    ) -> Floats:
        """Is NaN for a single trial, whose luck would pass for a difference."""
        measured = self._intervals & (of_trials.dof > 0)
        return np.where(measured, margin(of_trials, of_groups, comparisons), np.nan)


def margin(of_trials: Variance, of_groups: Variance, comparisons: int) -> Floats:
    """Gives half an interval's width, or NaN if neither noise was measured.

    Satterthwaite's rule is too bold where a few trials happen to agree, so adding the groups'
    noise may never narrow the interval.
    """
    return np.fmax((of_trials + of_groups).margin(comparisons), of_trials.margin(comparisons))


def _estimates(by_domain: Floats, margins: Floats, comparisons: int) -> list[Estimate]:
    count, domains = by_domain.shape
    wider = np.full(count, np.nan)
    if domains > 1:
        between = Variance(by_domain.var(1, ddof=1) / domains, np.full(count, domains - 1.0))
        # Luck that a trial has in every domain does not show in the spread between them.
        wider = np.maximum(between.margin(comparisons), margins)
    columns = (each.tolist() for each in (by_domain.mean(1), by_domain, margins, wider))
    return [
        Estimate(mean, values, _around(mean, here), _around(mean, anywhere))
        for mean, values, here, anywhere in zip(*columns, strict=True)
    ]


def _around(centre: float, half: float) -> Interval | None:
    return None if math.isnan(half) else (max(centre - half, -1), min(centre + half, 1))
