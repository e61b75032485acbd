"""Says which domains have a score, how much each weighs, and what chance scores there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from histodg.analysis.selection import Pick
from histodg.analysis.summaries import (
    Column,
    Subgroup,
    Summary,
    effective_sizes,
    precision_weights,
)
from histodg.config import Metric
from histodg.targets import MEASURES, Classes, Floats

if TYPE_CHECKING:
    from histodg.analysis.results import Results


@dataclass(frozen=True)
class _Facts:
    """What a dataset's domains are like under one measure, whatever the method."""

    constants: dict[str, Floats | None]
    """This gives each constant answer's score, if known, in each domain that has a score."""
    sizes: dict[str, float]
    """The effective size of each of those, or nothing if the runs did not count their samples."""


class Sites:
    """Describes the scored domains of a table's datasets, from any method's runs."""

    def __init__(self, results: "Results") -> None:
        self._results = results
        self._facts: dict[tuple[str, Metric], _Facts] = {}

    def _describe(self, dataset: str, metric: Metric) -> _Facts:
        if (dataset, metric) in self._facts:
            return self._facts[dataset, metric]
        constants, samples = {}, {}
        for domain in self._results.domains[dataset]:
            picks = [
                pair
                for method in self._results.rows(dataset)
                if method not in self._results.ensembles
                for pair in self._results.picks(dataset, method, domain, metric).items()
            ]
            by_trial: dict[int, Floats] = {}
            for trial, pick in picks:
                if trial not in by_trial and (found := self._constants(pick, metric)) is not None:
                    by_trial[trial] = found
            scores = np.mean(list(by_trial.values()), 0) if by_trial else None
            if scores is None or not np.isnan(scores).any():
                constants[domain] = scores
                samples[domain] = self._samples([pick for _, pick in picks])
        sizes = {}
        if known := [found for found in samples.values() if found]:
            counts, patients = zip(*known, strict=True)
            target = self._results.specs[dataset].data.target
            effective = effective_sizes(
                target, metric, counts, patients, self._results.by_group
            ).tolist()
            sizes = dict(zip(samples, effective, strict=True)) if len(known) == len(samples) else {}
        self._facts[dataset, metric] = _Facts(constants, sizes)
        return self._facts[dataset, metric]

    def _constants(self, pick: Pick, metric: Metric) -> Floats | None:
        """Scores each constant answer on a pick's samples. It is NaN where that is undefined."""
        if not isinstance(target := pick.record.spec.data.target, Classes):
            if self._results.by_group and (tally := self._results.tally(pick)):
                without = tally.constant_without_each(metric, 0)
                level = (
                    np.nanmean(without)
                    if np.isfinite(without).any()
                    else pick.scores.chance[metric]
                )
                return np.array([np.nan if math.isnan(tally.score(metric)) else level], float)
            return np.array([pick.scores.chance[metric]], float)
        rows, measure = self._results.confusion(pick), target.class_measure(metric)
        return measure.of_constants([sum(row) for row in rows], target.positive) if rows else None

    def _samples(self, picks: Sequence[Pick]) -> tuple[list[int], int | None] | None:
        """Counts a domain's samples by stratum, and its patients. Older records lack the latter."""
        for pick in sorted(picks, key=lambda pick: pick.scores.patients is None):
            if counts := pick.scores.strata:
                return counts, pick.scores.patients
            if rows := self._results.confusion(pick):
                return [sum(row) for row in rows], None
        return None

    def defined(self, dataset: str, metric: Metric) -> list[str]:
        """Lists the domains that are not known to lack what the measure needs, such as a class."""
        return list(self._describe(dataset, metric).constants)

    def sizes(self, dataset: str, metric: Metric) -> dict[str, float]:
        """Gives the effective size of each domain in which the measure is defined, if known."""
        return self._describe(dataset, metric).sizes

    def weights(self, dataset: str, metric: Metric, column: Column = None) -> dict[str, float]:
        """Gives each domain's share of a summary. One that has no share is left out."""
        if isinstance(column, str):
            return {column: 1}
        sites = self._describe(dataset, metric)
        if (column or self._results.summary) is Summary.OVERALL and sites.sizes:
            shares = precision_weights(np.array(list(sites.sizes.values()))).tolist()
            return {d: share for d, share in zip(sites.sizes, shares, strict=True) if share}
        return dict.fromkeys(sites.constants, 1 / max(len(sites.constants), 1))

    def is_defined(self, dataset: str, column: Column, metric: Metric) -> bool:
        """Tells whether any run could give a score here. Pooled samples are taken to."""
        constants = self._describe(dataset, metric).constants
        if isinstance(column, str):
            return column in constants
        is_pooled = column is Summary.POOLED or isinstance(column, Subgroup)
        return is_pooled or bool(constants) or not self._results.domains[dataset]

    def constant_answer(self, dataset: str, metric: Metric) -> int | None:
        """Finds the class that is the best constant answer over all domains together.

        A model does not know which domain a sample is from, so chance may not know it either.
        """
        constants = self._describe(dataset, metric).constants
        known = [
            weight * scores
            for domain, weight in self.weights(dataset, metric).items()
            if (scores := constants[domain]) is not None
        ]
        return int(np.sum(known, 0).argmax()) if known else None

    def chance(self, dataset: str, column: Column, metric: Metric) -> float | None:
        """Gives the score of the best constant answer."""
        if column is Summary.POOLED or isinstance(column, Subgroup):
            return MEASURES[metric].chance_level
        levels = self.chances(dataset, metric)
        weights = self.weights(dataset, metric, column)
        if not weights or not weights.keys() <= levels.keys():
            return None
        return math.fsum(weight * levels[domain] for domain, weight in weights.items())

    def chances(self, dataset: str, metric: Metric) -> dict[str, float]:
        """Gives that answer's score in each domain where it is known."""
        answer, constants = (
            self.constant_answer(dataset, metric),
            self._describe(dataset, metric).constants,
        )
        return {
            d: float(each[answer])
            for d, each in constants.items()
            if each is not None and answer is not None
        }
