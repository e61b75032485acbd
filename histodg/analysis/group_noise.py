"""How much scores would change with other slides or patients, by the jackknife over groups."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from histodg.analysis.variance import Rows, Variance
from histodg.targets import Floats

LITTLE_WEIGHT = 0.2
"""Domains that together weigh less may be too small to resample. The others then stand for them."""


@dataclass(frozen=True)
class DomainGroups:
    """The slides or patients of one domain, and what each does to the scores."""

    names: NDArray[np.integer]
    sizes: Floats
    changes: Floats
    """Methods × trials × groups: how the score changes when the group is left out.

    It is NaN throughout where a method has no predictions for a trial.
    """
    weight: float | None = None
    """The domain's share of the mean over domains. None is an equal share."""
    partly_measured: bool = False
    """Whether some group cannot be left out, as the only patient with an event cannot."""

    def effects(self, changes: Floats) -> Floats:
        """Scales the changes so that their squares sum to the jackknife's variance."""
        centred = changes - changes.mean(-1, keepdims=True)
        return np.asarray(np.nan_to_num(centred) * np.sqrt(1 - 1 / len(self.names)))

    @property
    def mean_effects(self) -> Floats:
        """The effects on each method's mean over trials, as methods × groups."""
        trials = (~np.isnan(self.changes[..., :1])).sum(1)
        return np.asarray(self.effects(self.changes).sum(1) / np.maximum(trials, 1))

    @property
    def dof(self) -> float:
        """Kish's count of the groups, less one. A huge slide among small ones is nearly alone."""
        shares = self.sizes / self.sizes.sum()
        return max(1 / float(shares @ shares) - 1, 1)


class GroupNoise:
    """The noise in a mean over `domain_count` domains, of which `domains` can be resampled."""

    def __init__(self, domains: Sequence[DomainGroups], domain_count: int) -> None:
        self._domains = domains
        self._weights = np.array([domain.weight or 1 / domain_count for domain in domains])
        measured = self._weights[[not domain.partly_measured for domain in domains]].sum()
        if 1 - measured < LITTLE_WEIGHT - 1e-9:
            # Under weights by precision, a domain's share of the variance is about its weight.
            self._weights = self._weights / np.sqrt(measured)
        if domains:
            self._names = np.unique(np.concatenate([domain.names for domain in domains]))
            effects = [domain.mean_effects for domain in domains]
            together = self._together(effects)
            # The covariances between methods answer for every pair, however many the groups.
            by_domain = np.array([each @ each.T for each in effects])
            self._by_domain = by_domain * self._weights[:, None, None] ** 2
            self._covariance = together @ together.T

    def _together(self, effects: Sequence[Floats]) -> Floats:
        """Adds up each group's effects. One in several domains may be a slide scanned twice."""
        together = np.zeros((len(effects[0]), len(self._names)))
        for domain, each, weight in zip(self._domains, effects, self._weights, strict=True):
            together[:, self._names.searchsorted(domain.names)] += weight * each
        return together

    def variance(self, ours: Rows, theirs: Rows | None = None) -> Variance:
        """Gives the variance of the methods' scores, or of their differences from `theirs`."""
        if not self._domains:
            return Variance(np.zeros(len(ours)), np.zeros(len(ours)))

        def variance(covariance: Floats) -> Floats:
            own = covariance[..., ours, ours]
            if theirs is not None:
                own = own + covariance[..., theirs, theirs] - 2 * covariance[..., ours, theirs]
            return np.maximum(own, 0)

        first, *others = (
            Variance(part, np.full(len(ours), domain.dof))
            for part, domain in zip(variance(self._by_domain), self._domains, strict=True)
        )
        dof = np.minimum(sum(others, first).dof, len(self._names) - 1)
        return Variance(variance(self._covariance), dof)

    def run_variance(self, ours: int, theirs: int) -> float:
        """Gives the part of a difference's variance that is each run's own luck with a group.

        More trials average it out. The rest stays for as long as the groups are the same.
        """
        changes = [domain.changes[ours] - domain.changes[theirs] for domain in self._domains]
        known = np.all([~np.isnan(each[:, 0]) for each in changes], axis=0)
        if not changes or known.sum() < 2:
            return 0
        pairs = zip(self._domains, changes, strict=True)
        by_trial = self._together([domain.effects(each[known]) for domain, each in pairs])
        return float(by_trial.var(0, ddof=1).sum() / len(by_trial))
