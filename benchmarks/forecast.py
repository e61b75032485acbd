"""How often the forecast and the intervals hold at uneven sites: `python -m benchmarks.forecast`.

By default it simulates synthetic studies patient by patient, in which each site's true AUROC is
known. With `--workspace`, it leaves out each site of that workspace's real studies in turn.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import ndtr, ndtri
from tabulate import tabulate

from histodg import Study
from histodg.analysis.forecast import FORECAST_LEVEL
from histodg.analysis.group_noise import DomainGroups
from histodg.analysis.intervals import Panel
from histodg.analysis.jackknife import auroc_without_each, known_mean
from histodg.analysis.meta_analysis import MetaAnalysis
from histodg.analysis.summaries import effective_sizes, precision_weights
from histodg.targets import MEASURES, Classes, Floats
from histodg.workspace.catalog import registered

METHODS, TRIALS, FOLDS = 3, 3, 5
TARGET = Classes(["no", "yes"], 1)


@dataclass(frozen=True)
class Scenario:
    name: str
    sites: int = 30
    median_size: int = 12
    size_spread: float = 1.2
    """The deviation of the logarithm of a site's number of patients."""
    auroc: float = 0.8
    between: float = 0.25
    """The deviation between sites of the distance between the classes, which is 1.2 at 80."""


SCENARIOS = [
    Scenario("30 uneven sites, 5 points apart"),
    Scenario("The same, all alike", between=0),
    Scenario("The same, 11 points apart", between=0.55),
    Scenario("The same, near an AUROC of 95", auroc=0.95, between=0.4),
    Scenario("10 uneven sites", sites=10, median_size=25),
    Scenario("5 large sites", sites=5, median_size=150, size_spread=0.3),
    Scenario("3 large sites", sites=3, median_size=150, size_spread=0.3),
    Scenario("4 large sites, 15 points apart", 4, 300, 0.3, between=0.8),
]


def _outcome(scenario: Scenario, random: np.random.Generator) -> list[bool]:
    """Tells whether the forecast, the overall score's interval and the differences' all held."""

    def distances(count: int) -> Floats:
        # Heavier tails than the analysis assumes, with the same deviation.
        spread = scenario.between * np.sqrt(3 / 5) * random.standard_t(5, count)
        return np.asarray(np.sqrt(2) * ndtri(scenario.auroc) + spread)

    def true_auroc(distance: Floats) -> Floats:
        return np.asarray(ndtr(distance / np.sqrt(2)))

    patients = random.lognormal(np.log(scenario.median_size), scenario.size_spread, scenario.sites)
    labels = [random.random(int(np.ceil(count))) < random.beta(3, 6) for count in patients]
    labels = [own for own in labels if 0 < own.sum() < len(own)]
    counts = [np.bincount(own).tolist() for own in labels]
    sizes = effective_sizes(TARGET, "auroc", counts, [None] * len(labels))
    weights, folds = precision_weights(sizes), np.arange(len(labels)) % FOLDS
    skill = distances(len(labels)) + random.normal(0, 0.05, (METHODS, len(labels)))
    luck = random.normal(0, 0.05, (METHODS, TRIALS, FOLDS))[..., folds]

    scores, groups = np.empty((METHODS, TRIALS, len(labels))), []
    variances = np.empty((TRIALS, len(labels)))
    for site, own in enumerate(labels):
        count = len(own)
        # A patient is hard for every network, for one method's, and for one alone.
        noise = np.sqrt(0.7) * random.normal(size=count) + np.sqrt(0.1) * random.normal(
            size=(METHODS, 1, count)
        )
        noise = noise + np.sqrt(0.2) * random.normal(size=(METHODS, TRIALS, count))
        without = np.empty((METHODS, TRIALS, count))
        for run in np.ndindex(METHODS, TRIALS):
            values = own * (skill[run[0], site] + luck[*run, site]) + noise[run]
            scores[*run, site], without[run] = auroc_without_each(
                own, values, np.arange(count), count
            )
        variances[:, site] = without[0].var(1) * (count - 1)
        changes = np.nan_to_num(without - known_mean(without)[..., None])
        names, partly = site * 10**6 + np.arange(count), bool(np.isnan(without).any())
        groups.append(DomainGroups(names, np.ones(count), changes, weights[site], partly))

    analysis = MetaAnalysis(MEASURES["auroc"], scores[0], variances, sizes)
    low, high = analysis.prediction(FORECAST_LEVEL)
    new_site = true_auroc(distances(1) + random.normal(0, np.hypot(0.05, 0.05)))[0]
    lowest, highest = analysis.interval
    truth, others = true_auroc(skill) @ weights, np.arange(1, METHODS)
    found = Panel(scores, groups, weights=weights, folds=folds).differences(
        others, 0 * others, METHODS - 1
    )
    ends = np.array([estimate.on_these_domains for estimate in found])
    gains = truth[1:] - truth[0]
    return [
        low <= new_site <= high,
        lowest <= true_auroc(distances(4000)).mean() <= highest,
        bool(((ends[:, 0] <= gains) & (gains <= ends[:, 1])).all()),
    ]


def simulate(scenario: Scenario, studies: int, seed: int = 0) -> Floats:
    random = np.random.default_rng(seed)
    return np.asarray(np.mean([_outcome(scenario, random) for _ in range(studies)], 0))


def leave_each_site_out(study: Study, dataset: str, method: str) -> list[bool]:
    """Forecasts each site from the others, with its own sampling noise, and tells if that held."""
    report = study.report(datasets=dataset, algorithms=method)
    results, evidence = report.results, report.chapters[0].verdict.evidence
    metric = results.main_metric
    sized = {site: size for site, size in results.sites.sizes(dataset, metric).items() if size}
    tallies = [list(evidence.tallies[method, site].values()) for site in sized]
    scores = np.array([[tally.score(metric) for tally in own] for own in tallies]).T
    variances = np.array([[tally.variance(metric) for tally in own] for own in tallies]).T
    sizes, held = np.array(list(sized.values())), []
    for site in range(len(sizes)):
        rest = np.arange(len(sizes)) != site
        analysis = MetaAnalysis(MEASURES[metric], scores[:, rest], variances[:, rest], sizes[rest])
        low, high = analysis.prediction(FORECAST_LEVEL, sizes[site])
        # The forecast is for one network, so each trial is a test of it.
        held += [low <= score <= high for score in scores[:, site]]
    return held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=400, help="simulated for each scenario")
    parser.add_argument("--workspace", type=Path, help="a workspace with finished sweeps of ERM")
    options = parser.parse_args()
    if options.workspace is None:
        rows = [[one.name, *simulate(one, options.studies)] for one in SCENARIOS]
        header = ["Study", "80% forecast", "95% of overall", "95% of all differences"]
        print(tabulate(rows, header, "pipe", floatfmt=".1%"))
        return
    study = Study(options.workspace)
    held = {name: leave_each_site_out(study, name, "ERM") for name in registered(study.workspace)}
    held["all"] = [one for own in held.values() for one in own]
    rows = [[name, len(own), np.mean(own)] for name, own in held.items()]
    print(tabulate(rows, ["Dataset", "Sites × trials", "Held"], "pipe", floatfmt=".1%"))


if __name__ == "__main__":
    main()
