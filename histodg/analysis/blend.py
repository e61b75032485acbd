"""The blend, which averages the methods that hold up at held-out sites, over all their trials.

Choosing its methods and recalibrating it both look at held-out sites. So each fold is scored by a
blend that was made from the other folds alone, and the score is that of the whole procedure.
benchmarks/auto_bias.py measures the bias that is left.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist, fmean
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from histodg.analysis.recalibration import Recalibration
from histodg.analysis.selection import Pick
from histodg.targets import Classes, Floats
from histodg.workspace.paths import ORIGINAL

if TYPE_CHECKING:
    import pandas as pd

    from histodg.analysis.results import Results

LEAST_LAG = 0.02
"""A method that lags the best by less than two points stays, however steady that lag is."""
SHARED_TRAINING = 1.4
"""The folds' models share most of their training patients, so their luck is alike. A lag varies
about this much more than its spread between sites shows."""


def not_clearly_worse(merits: Floats, weights: Floats) -> NDArray[np.bool_]:
    """Flags the methods that are not clearly behind the best. `merits` is methods × sites.

    Keeping all near ties makes a better blend than picking a winner would, and leaves little to
    the luck of these sites.
    """
    from histodg.analysis.variance import LEVEL, between_sites  # slow: it brings scipy

    if len(weights) < 2 or len(merits) < 2:
        return np.ones(len(merits), bool)
    shares = weights / weights.sum()
    lags = merits[(merits @ shares).argmax()] - merits
    errors = SHARED_TRAINING * np.sqrt(between_sites(lags, shares).value)
    # Any method might have been the best, so Bonferroni's correction counts every pair.
    critical_z = NormalDist().inv_cdf(1 - (1 - LEVEL) / (len(merits) * (len(merits) - 1)))
    return np.asarray(lags @ shares <= np.maximum(LEAST_LAG, critical_z * errors))


@dataclass(frozen=True)
class Mixture:
    """Says which methods a blend averages, and how its probabilities are then adjusted."""

    methods: tuple[str, ...]
    recalibration: Recalibration | None


class Blender:
    """Makes the blends of one dataset's methods."""

    def __init__(self, results: "Results", dataset: str, tuner: "Blender | None" = None) -> None:
        """Where test domains are scored, the `tuner` has the runs that hold out training sites."""
        self._results, self._dataset, self._tuner = results, dataset, tuner
        self._folds = list(results.folds(dataset).values())
        self._mixtures: dict[int, Mixture] = {}
        self._rows: dict[tuple[tuple[str, ...], str], pd.DataFrame | None] = {}

    @cached_property
    def candidates(self) -> list[str]:
        """The methods that have all their runs, and that can share one saved model.

        Members see the same pixels, so a method that normalizes stains joins only its like.
        """
        results, dataset = self._results, self._dataset
        variants = {
            row: results.runs(dataset, row)[0].spec.data.variant
            for row in sorted(results.rows(dataset).keys() - results.ensembles.keys())
            if row not in results.uses_test_batches
            and (scores := results.scores(dataset, row, None, results.main_metric)).complete
            and scores.by_trial
            and (self._tuner is None or row in self._tuner.candidates)
        }
        shared = min(variants.values(), key=lambda variant: variant != ORIGINAL, default=None)
        return [row for row, variant in variants.items() if variant == shared]

    def mixture(self, candidates: Sequence[str], domains: Sequence[str]) -> Mixture:
        """Makes the blend that the held-out predictions on these domains call for."""
        results, dataset, metric = self._results, self._dataset, self._results.main_metric
        weights = {d: w for d, w in results.sites.weights(dataset, metric).items() if d in domains}
        merit = results.scale(dataset).merit
        merits = [
            [merit(results.scores(dataset, method, d, metric).mean or 0) for d in weights]
            for method in candidates
        ]
        kept = not_clearly_worse(np.array(merits), np.array(list(weights.values())))
        methods = tuple(m for m, keep in zip(candidates, kept, strict=True) if keep)
        return Mixture(methods, self._recalibration(methods, domains))

    @cached_property
    def final(self) -> Mixture:
        """The blend for a saved model. Domains that only test have no say in it."""
        judge = self._tuner or self
        return judge.mixture(self.candidates, judge._results.domains[self._dataset])

    def picks(self, domain: str) -> dict[int, Pick]:
        """Gives each trial the one blend that scores this domain."""
        if not self.candidates:
            return {}
        (fold,) = (number for number, own in enumerate(self._folds) if domain in own)
        if fold not in self._mixtures:
            others = [d for number, own in enumerate(self._folds) if number != fold for d in own]
            own = self.final if self._tuner else self.mixture(self.candidates, others)
            self._mixtures[fold] = own
        mixture = self._mixtures[fold]
        blended = self._blended(mixture.methods, domain)
        return {t: replace(p, recalibration=mixture.recalibration) for t, p in blended.items()}

    def _blended(self, methods: Sequence[str], domain: str) -> dict[int, Pick]:
        results = self._results
        each = [results.picks(self._dataset, m, domain, results.main_metric) for m in methods]
        members = tuple(pick for by_trial in each for pick in by_trial.values())
        return {trial: replace(pick, members=members) for trial, pick in each[0].items()}

    def _recalibration(
        self, methods: tuple[str, ...], domains: Sequence[str]
    ) -> Recalibration | None:
        target = self._results.specs[self._dataset].data.target
        if not (isinstance(target, Classes) and domains):
            return None
        found = [self._held_out(methods, domain) for domain in domains]
        if len(tables := [rows for rows in found if rows is not None]) < len(found):
            return None
        specs = [self._results.runs(self._dataset, method)[0].spec for method in methods]
        return Recalibration.fit(
            np.concatenate([target.predictions(rows) for rows in tables]),
            np.concatenate([target.truth(rows) for rows in tables]),
            np.repeat(np.arange(len(tables)), [len(rows) for rows in tables]),
            fmean(not spec.balances_classes for spec in specs),
        )

    def _held_out(self, methods: tuple[str, ...], domain: str) -> "pd.DataFrame | None":
        if (methods, domain) not in self._rows:
            pick = next(iter(self._blended(methods, domain).values()), None)
            rows = self._results.tallies.rows(replace(pick, part="all")) if pick else None
            self._rows[methods, domain] = rows
        return self._rows[methods, domain]
