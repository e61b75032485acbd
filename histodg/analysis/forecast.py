"""What to expect of a method at one new site."""

from typing import Self

import numpy as np
from pydantic import BaseModel

from histodg.analysis.evidence import Evidence
from histodg.analysis.meta_analysis import MetaAnalysis
from histodg.analysis.results import Results
from histodg.targets import MEASURES

FORECAST_LEVEL = 0.8
FEWEST_SITES = 3


class Forecast(BaseModel):
    """The score that one new site is likely to give, on very many of its patients."""

    metric: str
    score: float
    """The overall score of the sites that were held out."""
    low: float
    high: float
    level: float = FORECAST_LEVEL
    """The share of new sites that lie between `low` and `high`."""
    sites: int
    worst: tuple[str, float]
    """A site and its score. A small site is named only if luck does not explain that score."""
    best: tuple[str, float]

    @classmethod
    def of(cls, sites: dict[str, float], analysis: MetaAnalysis) -> Self:
        low, high = analysis.prediction(FORECAST_LEVEL)
        scores = list(sites.items())
        ranks = np.argsort(analysis.measure.direction * analysis.shrunken, kind="stable")
        return cls(
            metric=analysis.measure.name,
            score=analysis.overall,
            low=low,
            high=high,
            sites=len(sites),
            worst=scores[ranks[0]],
            best=scores[ranks[-1]],
        )

    @property
    def sites_tie(self) -> bool:
        return self.worst[1] == self.best[1]

    def sentences(self, method: str) -> str:
        measure = MEASURES[self.metric]
        text = measure.unit.text
        worst, best = (f"{site} ({text(score)})" for site, score in (self.worst, self.best))
        so_far = (
            f"Of the {self.sites} sites so far, and allowing for their sizes, the worst is {worst} "
            f"and the best is {best}."
        )
        if self.sites_tie:
            so_far = f"The {self.sites} sites so far scored alike."
        return (
            f"At one new site, expect {method}'s {measure.title} to be about {text(self.score)} "
            f"({self.level:.0%} prediction interval {text(self.low)} to {text(self.high)}). "
            f"{so_far}"
        )


def analyse_sites(
    results: Results, dataset: str, evidence: Evidence, method: str
) -> tuple[dict[str, float], MetaAnalysis] | None:
    """Returns each scored site's mean, and their analysis. None without a whole trial's tallies."""
    metric = results.main_metric
    sizes = {site: size for site, size in results.sites.sizes(dataset, metric).items() if size}
    tallies = [evidence.tallies[method, site] for site in sizes]
    trials = [t for t in results.trials(dataset) if all(t in by_trial for by_trial in tallies)]
    if not (sizes and trials):
        return None
    table = [[by_trial[trial] for by_trial in tallies] for trial in trials]
    scores = np.array([[tally.score(metric) for tally in row] for row in table])
    variances = np.array([[tally.variance(metric) for tally in row] for row in table])
    if np.isnan(scores).any():
        return None
    analysis = MetaAnalysis(MEASURES[metric], scores, variances, np.array(list(sizes.values())))
    return dict(zip(sizes, analysis.site_scores.tolist(), strict=True)), analysis


def forecast_for(
    results: Results, dataset: str, evidence: Evidence, method: str
) -> Forecast | None:
    """Returns None if too few sites were tested, or if they had a say in their own scores."""
    if not results.specs[dataset].tests_new_sites or results.settings.selection == "oracle":
        return None
    found = analyse_sites(results, dataset, evidence, method)
    return Forecast.of(*found) if found and len(found[0]) >= FEWEST_SITES else None
