"""What one dataset's comparison decides: which method to train, if any."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from histodg.analysis.comparison import Comparison, Difference, compare
from histodg.analysis.evidence import Evidence, read_evidence
from histodg.analysis.forecast import Forecast, forecast_for
from histodg.analysis.recipes import own_settings, plain_counterpart
from histodg.analysis.results import Results
from histodg.defaults import BLEND, TINY
from histodg.targets import MEASURES

NEAR_TIE = 0.01
"""A smaller lead is no reason to leave the baseline, unless its interval excludes zero."""


@dataclass(frozen=True)
class FairPick:
    """The method that the others would choose for one domain or fold, and its score there."""

    domain: str
    weight: float
    method: str
    score: float
    top_score: float
    """The score on this domain of the method that leads the table."""


@dataclass(frozen=True)
class Verdict:
    """Everything that is decided about one dataset. Lists of methods have the best one first."""

    dataset: str
    baseline: str
    evidence: Evidence
    comparison: Comparison
    by_setting: Comparison | None
    """Compares each row with its method's first, where settings vary for several methods."""
    recipes: dict[str, Difference | None]
    """The rows that bring their own settings, each against ERM on its backbone, if that was run."""
    guessing: Comparison | None
    """The comparison by balanced accuracy, if nothing beats chance in it but macro F1 might."""
    above_chance: list[str]
    winners: list[str]
    """The judged methods that are shown to beat the baseline."""
    untrained: list[str]
    """The rows whose backbone starts from random weights."""
    fair_picks: list[FairPick]
    choice: str | None
    """The method to train. It is shown to beat chance."""
    featured: str | None
    """The choice, or else the method at the top. The forecast and a paper's page are of it."""
    forecast: Forecast | None


def judge(results: Results, dataset: str, baseline: str, own_baselines: dict[str, str]) -> Verdict:
    """Reaches the verdict on a dataset. `own_baselines` pairs rows that differ in one setting."""
    evidence = read_evidence(results, dataset)
    comparison = compare(results, dataset, evidence, baseline)
    several = set(own_baselines.values()) - {baseline}
    scores = comparison.scores
    above_chance, guessing = beating_chance(results, dataset, evidence, comparison, baseline)
    gains = comparison.differences if baseline in scores else {}
    winners = [method for method, gain in gains.items() if method in scores and gain.sign > 0]

    candidates = {
        method: scores[method]
        for method in comparison.shortlist
        if method in above_chance and method not in results.uses_test_batches
    }
    collapsed = [method for method, found in comparison.collapses.items() if found.count]
    choice = choose(candidates, baseline, winners, [*comparison.erratic, *collapsed])
    featured = choice or next(iter(scores), None)
    if dataset in results.blenders and BLEND in scores:
        # No other row's score allows for having been chosen.
        choice, featured = BLEND if BLEND in above_chance else None, BLEND
    if results.settings.selection == "oracle":
        choice, featured = None, next(iter(scores), None)
    if comparison.limits.withheld:
        featured = None
    return Verdict(
        dataset,
        baseline,
        evidence,
        comparison,
        compare(results, dataset, evidence, own_baselines) if several else None,
        _recipes(results, dataset, evidence),
        guessing,
        above_chance,
        winners,
        _untrained(results, dataset),
        [] if featured == BLEND else fair_picks(results, dataset, list(scores)),
        choice,
        featured,
        forecast_for(results, dataset, evidence, featured) if featured else None,
    )


def choose(
    candidates: Mapping[str, float],
    baseline: str,
    winners: Collection[str],
    unsteady: Collection[str],
) -> str | None:
    """Chooses the steady candidate with the best mean score, or the baseline on a near tie.

    A method that scores below the baseline is never chosen over it. An unsteady one is chosen only
    if no steady one is left.
    """
    least = candidates.get(baseline, -math.inf)
    scores = {method: score for method, score in candidates.items() if score >= least}
    scores = {method: score for method, score in scores.items() if method not in unsteady} or scores
    best = max(scores, key=scores.__getitem__, default=None)
    if best and baseline in scores and best not in winners and scores[best] - least < NEAR_TIE:
        return baseline
    return best


def beating_chance(
    results: Results, dataset: str, evidence: Evidence, comparison: Comparison, baseline: str
) -> tuple[list[str], Comparison | None]:
    """Lists the methods that are shown to beat chance.

    If none does in balanced accuracy, which macro F1 can hide, it also returns that comparison.
    """
    found = _above_chance(comparison)
    is_macro_f1 = results.main_metric == "f1" and results.specs[dataset].data.positive is None
    if not (is_macro_f1 and comparison.scores):
        return found, None
    # In macro F1, answering at random scores far above any constant answer.
    balanced = compare(results.judged_by("balanced_accuracy"), dataset, evidence, baseline)
    learnt = _above_chance(balanced)
    guessing = balanced if balanced.scores and balanced.over_chance and not learnt else None
    return [method for method in found if method in learnt], guessing


def _untrained(results: Results, dataset: str) -> list[str]:
    if results.specs[dataset].data.kind == "bags":  # stored features need no backbone
        return []
    return [
        row
        for row in results.methods(dataset)
        if any(run.backbone == TINY for run in results.runs(dataset, row))
    ]


def _recipes(results: Results, dataset: str, evidence: Evidence) -> dict[str, Difference | None]:
    singles = (row for row in results.methods(dataset) if row not in results.ensembles)
    rows = [row for row in singles if own_settings(results, dataset, row)]
    pairs = {row: plain for row in rows if (plain := plain_counterpart(results, dataset, row))}
    found = compare(results, dataset, evidence, pairs).differences if pairs else {}
    return {row: found.get(row) for row in rows}


def _above_chance(comparison: Comparison) -> list[str]:
    leads = comparison.over_chance.items()
    return [method for method, lead in leads if method in comparison.scores and lead.sign > 0]


def fair_picks(results: Results, dataset: str, methods: Sequence[str]) -> list[FairPick]:
    """Chooses for each domain without its scores. `methods` are complete, and the best is first.

    Sites that were dealt into a fold go together, since one network scored them.
    """
    metric = results.main_metric
    weights, merit = results.sites.weights(dataset, metric), MEASURES[metric].merit
    folds = results.folds(dataset) if results.specs[dataset].dealing else {d: [d] for d in weights}
    shares = {name: {d: weights[d] for d in own if d in weights} for name, own in folds.items()}
    totals = {name: sum(own.values()) for name, own in shares.items() if own}
    if len(methods) < 2 or len(totals) < 2:
        return []

    def score(method: str, fold: str) -> float:
        each = (results.scores(dataset, method, d, metric).by_trial.values() for d in shares[fold])
        return fmean(list(map(fmean, each)), list(shares[fold].values()))

    scores = {(method, fold): score(method, fold) for method in methods for fold in totals}
    picks = []
    for fold, total in totals.items():
        # By name, since the table's order would break ties by the score that must stay unseen.
        elsewhere = {
            method: merit(sum(totals[f] * scores[method, f] for f in totals if f != fold))
            for method in sorted(methods)
        }
        method = max(elsewhere, key=elsewhere.__getitem__)
        picks.append(FairPick(fold, total, method, scores[method, fold], scores[methods[0], fold]))
    return picks
