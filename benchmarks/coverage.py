"""How often the report's intervals hold the truth: `python -m benchmarks.coverage`.

docs/figures.md quotes its tables.
"""

import argparse
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from benchmarks.simulated_study import Scenario, Study
from histodg.analysis import screening
from histodg.analysis.intervals import LEVEL, Estimate, Interval, Panel
from histodg.analysis.trial_noise import erratic
from histodg.targets import Floats

USUAL = Scenario("4 methods, 10 slides, 3 trials")
MANY = Scenario(
    "36 noisier methods", methods=36, by_group=0.25, by_run=0.15, by_trial=0.03, gain=0.5
)
EQUALS = replace(MANY, name="36 noisier methods, all equal", by_domain=0, gain=0)
TRIALS = Scenario("whole trials differ most", by_group=0.02, by_trial=0.2)

SCENARIOS = [
    USUAL,
    Scenario("2 methods", methods=2),
    Scenario("34 methods", methods=34),
    MANY,
    EQUALS,
    Scenario("4 methods, all equal", by_domain=0, gain=0),
    Scenario("40 slides, 10 trials", groups=40, trials=10),
    Scenario("3 slides", groups=3),
    Scenario("2 trials", trials=2),
    Scenario("very unequal slides", size_spread=1.5),
    Scenario("slides differ most", by_group=0.5, by_run=0.01, by_trial=0),
    Scenario("runs differ most", by_group=0.02, by_run=0.2),
    TRIALS,
    replace(TRIALS, name="the same, 2 methods", methods=2),
    replace(TRIALS, name="the same, 34 methods", methods=34),
    Scenario("all methods share a trial's luck", by_split=0.2),
    Scenario("balanced accuracy", metric="balanced_accuracy"),
    Scenario("AUROC, slides of 50 patches", metric="auroc", patches=50),
]
ODD_ONES = [
    replace(base, name=f"{where}: {what}", odd_noise=noise, odd_failures=failures)
    for where, base in [
        ("36 noisier methods", MANY),
        ("4 methods", USUAL),
        ("34 methods, whole trials differ most", replace(TRIALS, methods=34)),
        ("6 methods, whole trials differ most", replace(TRIALS, methods=6)),
    ]
    for what, noise, failures in [
        ("3× as noisy", 3, 0),
        ("10× as noisy", 10, 0),
        ("fails 1 trial in 5", 1, 0.2),
    ]
]
LEAD = 0.05
SCREENED = [
    *(
        replace(tied, gain=tied.gain_for(LEAD))
        for tied in (
            replace(EQUALS, name="36 noisier methods, one 5 points ahead"),
            Scenario("34 methods, one 5 points ahead", methods=34, by_domain=0),
            replace(EQUALS, name="8 noisier methods, one 5 points ahead", methods=8),
            replace(EQUALS, name="the first, with runs twice as noisy", by_run=0.3),
        )
    ),
    EQUALS,
]


@dataclass(frozen=True)
class Coverage:
    """Shares of the simulated studies. To cover, every method's interval must hold its truth."""

    on_these_domains: float
    over_domains: float
    over_chance: float
    gap: float
    best_on_shortlist: float
    shortlist_length: float
    by_patch: float
    """Of an interval that takes patches as independent and ignores trials."""
    gain_found: float
    half_width: float
    odd_one_named: float
    any_named: float
    """As a method whose trials disagree."""


@dataclass(frozen=True)
class Screened:
    last_survives: float
    on_these_domains: float
    """Of the survivors' intervals."""
    for_survivors_only: float
    """The same, were they corrected for the survivors alone."""
    best_not_ruled_out: float


def _holds(intervals: list[Interval | None], truths: Floats) -> bool:
    return all(
        interval is not None and interval[0] <= truth <= interval[1]
        for interval, truth in zip(intervals, truths, strict=True)
    )


def _here(estimates: list[Estimate], truths: Floats) -> bool:
    return _holds([one.on_these_domains for one in estimates], truths)


def _by_patch(study: Study) -> bool:
    """The binomial error, which counts both methods' patch noise in full."""
    scores, truth = study.scores, study.truth
    variances = (scores * (1 - scores) / study.sizes.sum(1)).mean(1).sum(1)
    errors = np.sqrt(variances[1:] + variances[0]) / scores.shape[2]
    misses = scores.mean((1, 2)) - truth
    quantile = ndtri(1 - (1 - LEVEL) / (2 * len(errors)))
    return bool((np.abs(misses[1:] - misses[0]) <= quantile * errors).all())


def _gap_is_covered(study: Study) -> bool:
    validation, truth = study.validation()
    panel = Panel((validation - study.scores[0])[None], study.groups(study.changes[:1]))
    return _here(panel.own_scores(np.array([0]), 1), truth - study.truth[:1])


def _outcome(study: Study) -> tuple[float, ...]:
    panel = Panel(study.scores, study.groups(study.changes))
    rows, truth, anywhere = np.arange(len(study.truth)), study.truth, study.truth_anywhere
    found = panel.differences(rows[1:], 0 * rows[1:], len(rows) - 1)
    true_chance = 2 / 3 if study.scenario.metric == "f1" else 0.5
    shortlist = panel.could_be_best(rows, len(rows) - 1)
    low, high = found[-1].on_these_domains or (-1, 1)
    named = erratic(study.scores, panel.trials)
    return (
        _here(found, truth[1:] - truth[0]),
        _holds([one.over_domains for one in found], anywhere[1:] - anywhere[0]),
        _here(panel.over_chance(rows, study.chance, len(rows)), truth - true_chance),
        _gap_is_covered(study),
        shortlist[truth.argmax()],
        shortlist.sum(),
        _by_patch(study),
        low > 0,
        (high - low) / 2,
        named[1],
        bool(named.any()),
    )


def measure(scenario: Scenario, studies: int, seed: int = 0) -> Coverage:
    random = np.random.default_rng(seed)
    outcomes = [_outcome(Study(scenario, random)) for _ in range(studies)]
    return Coverage(*np.mean(outcomes, 0).tolist())


def _screened_outcome(study: Study) -> tuple[bool, ...]:
    """Further draws change no score here, so a survivor keeps all the luck that it was kept for."""
    scores, changes, truth = study.scores.copy(), study.changes.copy(), study.truth
    rows = alive = np.arange(len(scores))
    for rung in screening.rungs(3, study.scenario.trials)[:-1]:
        means = {str(row): float(scores[row, : rung.trials].mean()) for row in alive}
        kept = np.array([int(name) for name in screening.survivors(means, baseline="0")])
        dropped, alive = np.setdiff1d(alive, kept), kept
        scores[dropped, rung.trials :] = changes[dropped, rung.trials :] = np.nan
    panel, others = Panel(scores, study.groups(changes)), alive[1:]
    ruled_out = alive[~panel.could_be_best(alive, len(rows) - 1)]
    return (
        rows[-1] in alive,
        *(
            _here(panel.differences(others, 0 * others, count), truth[others] - truth[0])
            for count in (len(rows) - 1, len(others))
        ),
        # Of equal methods, the baseline is the one that is always there to be ruled out.
        truth.argmax() not in ruled_out,
    )


def measure_screening(scenario: Scenario, studies: int, seed: int = 0) -> Screened:
    random = np.random.default_rng(seed)
    outcomes = [_screened_outcome(Study(scenario, random)) for _ in range(studies)]
    return Screened(*np.mean(outcomes, 0).tolist())


def _header(*titles: str) -> None:
    print(f"\n| Scenario | {' | '.join(titles)} |\n| --- |{' ---: |' * len(titles)}")


def _row(scenario: Scenario, *cells: float | str) -> None:
    texts = (cell if isinstance(cell, str) else f"{100 * cell:.1f}" for cell in cells)
    print(f"| {scenario.name} | {' | '.join(texts)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the coverage of the report's intervals.")
    parser.add_argument("--studies", type=int, default=1000, help="simulated for each scenario")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    studies, seed = options.studies, options.seed
    usual = {scenario: measure(scenario, studies, seed) for scenario in SCENARIOS}

    _header("On these domains", "Over domains", "By patch", "Gain found", "Half width")
    for scenario, c in usual.items():
        found = c.gain_found if scenario.gain else "n/a"
        _row(scenario, c.on_these_domains, c.over_domains, c.by_patch, found, c.half_width)

    _header("Against chance", "Gap", "Best on the shortlist", "Its length", "One is named")
    for scenario, c in usual.items():
        length = f"{c.shortlist_length:.1f}"
        _row(scenario, c.over_chance, c.gap, c.best_on_shortlist, length, c.any_named)

    _header("On these domains", "Against chance", "Best on the shortlist", "Gain found", "Named")
    for scenario in ODD_ONES:
        c = measure(scenario, studies, seed)
        covered = c.on_these_domains, c.over_chance, c.best_on_shortlist
        _row(scenario, *covered, c.gain_found, c.odd_one_named)

    _header("Survives", "On these domains", "Corrected for survivors only", "Best not ruled out")
    for scenario in SCREENED:
        s = measure_screening(scenario, studies, seed)
        survives = s.last_survives if scenario.gain else "n/a"
        _row(scenario, survives, s.on_these_domains, s.for_survivors_only, s.best_not_ruled_out)
    runs, full = screening.most_runs(36, 3, 3), 36 * 3 * 3
    print(f"\n36 methods × 3 draws × 3 trials: {runs} of {full} runs a domain, {runs / full:.1%}")


if __name__ == "__main__":
    main()
