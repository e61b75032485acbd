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
from histodg.analysis.variance import LEVEL, Rows, Variance, between_sites
from histodg.targets import Floats

__all__ = ["LEVEL", "Estimate", "Interval", "Panel", "margin"]

ROUNDING = 1e-9

Interval = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    """A difference, as a weighted mean over domains, with its intervals."""

    mean: float
    by_domain: list[float]
    on_these_domains: Interval | None
    """The interval for other patients and trials here. It is None if its evidence is missing."""
    over_domains: Interval | None
    """The interval for the mean over domains like these, taking the ones at hand as a sample."""

    @property
    def sign(self) -> int:
        """The side of zero on which the interval on these domains lies, or 0 if it holds zero."""
        low, high = self.on_these_domains or (0, 0)
        return (low > ROUNDING) - (high < -ROUNDING)


class Panel:
    """The scores of all methods on one dataset, and their noise. A method is a row number.

    `scores` is methods × trials × domains, and NaN throughout a trial that a method lacks. Higher
    is better: they are the merits of a `Scale`. In `groups`, one more row after the methods is that
    of a constant answer.

    `weights` sum to 1, and are equal unless given. Domains with the same number in `folds` were
    scored by one trained model, and so share its luck. With `intervals` off, estimates have only
    their means.
    """

    def __init__(
        self,
        scores: Floats,
        groups: Sequence[DomainGroups],
        *,
        weights: Floats | None = None,
        folds: Rows | None = None,
        intervals: bool = True,
    ) -> None:
        domains = scores.shape[2]
        self.scores, self.constant = scores, len(scores)
        self.weights = np.full(domains, 1 / domains) if weights is None else weights
        self._intervals = intervals
        folds = np.arange(domains) if folds is None else folds
        in_fold = (folds[:, None] == np.unique(folds)) * self.weights[:, None]
        self.fold_weights: Floats = in_fold.sum(0)
        self._in_fold = in_fold / self.fold_weights
        self.by_run: Floats = self.by_fold(scores) * self.fold_weights * len(self.fold_weights)
        """Methods × trials × folds, scaled so that their plain mean is the weighted one."""
        self.trials, self.groups = TrialNoise(self.by_run), GroupNoise(groups, domains)

    def by_fold(self, by_domain: Floats) -> Floats:
        """Takes the weighted mean of each fold's domains, which lie along the last axis."""
        return np.asarray(by_domain @ self._in_fold)

    def differences(self, ours: Rows, theirs: Rows, comparisons: int) -> list[Estimate]:
        """Estimates each pair's difference. The two methods of a pair must share a trial."""
        by_domain = np.nanmean(self.scores[ours] - self.scores[theirs], 1)
        return self._estimates(by_domain, self._margin(ours, theirs, comparisons), comparisons)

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
        return self._estimates(np.nanmean(self.scores[ours], 1) - chance, margins, comparisons)

    def own_scores(
        self, ours: Rows, comparisons: int, other_patients: Variance | None = None
    ) -> list[Estimate]:
        """Estimates each method's own mean. `other_patients` adds noise that `groups` lacks."""
        of_trials, of_groups = self.trials.of_scores(ours), self.groups.variance(ours)
        if other_patients:
            of_groups += other_patients
        margins = self._measured_margin(of_trials, of_groups, comparisons)
        return self._estimates(np.nanmean(self.scores[ours], 1), margins, comparisons)

    def could_be_best(self, judged: Rows, comparisons: int) -> NDArray[np.bool_]:
        """Flags each of `judged` that no other is shown to beat.

        The truly best method is lost only if one of its own comparisons with the others errs, so
        the correction for that many is enough, although all pairs are looked at.
        """
        ours, theirs = np.repeat(judged, len(judged)), np.tile(judged, len(judged))
        behind = np.nanmean(self.by_run[theirs] - self.by_run[ours], (1, 2))
        beaten = behind - self._margin(ours, theirs, comparisons) > ROUNDING
        return np.asarray(~beaten.reshape(len(judged), len(judged)).any(1))

    def _margin(self, ours: Rows, theirs: Rows, comparisons: int) -> Floats:
        of_trials = self.trials.of_differences(ours, theirs)
        return self._measured_margin(of_trials, self.groups.variance(ours, theirs), comparisons)

    def _measured_margin(
        self, of_trials: Variance, of_groups: Variance, comparisons: int
    ) -> Floats:
        """Gives NaN for a single trial, whose luck would pass for a difference."""
        measured = self._intervals & (of_trials.dof > 0)
        return np.where(measured, margin(of_trials, of_groups, comparisons), np.nan)

    def _estimates(self, by_domain: Floats, margins: Floats, comparisons: int) -> list[Estimate]:
        wider = np.full(len(by_domain), np.nan)
        if len(self.weights) > 1:
            # Luck that a trial has in every domain does not show in the spread between them.
            wider = np.maximum(between_sites(by_domain, self.weights).margin(comparisons), margins)
        if 1 < len(self.fold_weights) < len(self.weights):
            # Nor does it show how alike the domains are that one model was scored on.
            between_folds = between_sites(self.by_fold(by_domain), self.fold_weights)
            wider = np.maximum(between_folds.margin(comparisons), wider)
        columns = (each.tolist() for each in (by_domain @ self.weights, by_domain, margins, wider))
        return [
            Estimate(mean, values, _around(mean, here), _around(mean, anywhere))
            for mean, values, here, anywhere in zip(*columns, strict=True)
        ]


def _around(centre: float, half: float) -> Interval | None:
    if math.isnan(half):
        return None
    # No difference of shares passes 1, though that of two correlations or errors can.
    return (
        (max(centre - half, -1), min(centre + half, 1))
        if abs(centre) <= 1
        else (centre - half, centre + half)
    )


def margin(of_trials: Variance, of_groups: Variance, comparisons: int) -> Floats:
    """Gives half an interval's width, or NaN if neither noise was measured.

    Satterthwaite's rule is too bold where a few trials happen to agree, so adding the groups'
    noise may never narrow the interval.
    """
    return np.fmax((of_trials + of_groups).margin(comparisons), of_trials.margin(comparisons))
