"""The numbers and decisions behind one dataset's verdict, under the report's main measure.

An interval from a few trials describes trials like those. It says nothing about a failure that
none of them showed, so the verdict also says how often such failures could happen.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import betaincinv

from histodg.analysis.evidence import Evidence, Limits
from histodg.analysis.gap import Gap, domain_gap
from histodg.analysis.intervals import LEVEL, Estimate, Panel
from histodg.analysis.outlook import Outlook, Question, larger_study
from histodg.analysis.results import Results
from histodg.analysis.summaries import Scale
from histodg.analysis.trial_noise import GROSS_RANGE, LARGE_RANGE, erratic
from histodg.analysis.variance import Rows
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
    """Counts the collapses in one method's trials × folds. `chance` is by fold.

    A trial has collapsed if it lies far below the method's best trial, and has lost over half of
    that trial's lead over chance. It can do so on one fold, or on the mean over folds.
    """

    def collapsed(values: Floats, level: Floats, least_fall: float) -> Floats:
        best = values.max(0)
        fall = best - values
        return np.asarray((best > level) & (fall >= least_fall) & (fall > (best - level) / 2))

    on_a_domain = collapsed(scores, chance, GROSS_RANGE).any(1)
    on_the_mean = collapsed(scores.mean(1), chance.mean(), LARGE_RANGE)
    return Collapses(int(np.logical_or(on_a_domain, on_the_mean).sum()), len(scores))


@dataclass(frozen=True)
class Difference:
    """How far a method lies above its baseline."""

    estimate: Estimate
    baseline: str | None
    """None stands for chance."""
    complete: bool
    """Whether both sides have all their runs."""
    screened_out: bool
    """Whether either side was dropped early for scoring low, and so had fewer draws."""

    @property
    def sign(self) -> int:
        """Is 0 unless the interval on these domains lies wholly on one side of zero."""
        return 0 if self.screened_out else self.estimate.sign


@dataclass(frozen=True)
class Comparison:
    """The methods of one dataset against chance, their baseline and one another.

    Every list and mapping of methods has the best one first. Every score is a merit of `scale`.
    """

    scale: Scale
    baseline: str | None
    """It is None if each method has its own."""
    domains: list[str]
    """The domains that have a share in the summary, in the order of `Estimate.by_domain`."""
    undefined_domains: list[str]
    entrants: int
    """The number of methods that the intervals allow for, screened out or not."""
    scores: dict[str, float]
    """The mean scores of the judged methods, which are those that have all their runs."""
    apart: dict[str, float]
    """The scores of methods that are ranked apart, for using the held-out domain's samples."""
    apart_lead: Difference | None
    """The lead of the best of those over the best judged method."""
    chance: float | None
    """It is None if the numbers of samples in each class are unknown."""
    over_chance: dict[str, Difference]
    gap: Gap | None
    """The domain gap of the baseline if that is judged, or else of the best method."""
    differences: dict[str, Difference]
    """A method that shares no whole trial with its baseline is left out."""
    shortlist: list[str]
    """The judged methods that no other is shown to beat."""
    unjudged: list[str]
    """The methods that are screened out or incomplete. The shortlist does not rule them out."""
    outlook: Outlook | None
    """What could settle the first question that is still open."""
    erratic: dict[str, tuple[float, float]]
    """The lowest and highest score, in its own unit, of each method whose trials disagree."""
    collapses: dict[str, Collapses]
    """The count for each judged method. It is empty if chance is unknown."""
    limits: Limits


def panel_design(results: Results, dataset: str, weights: Mapping[str, float]) -> dict[str, Any]:
    """Gives a `Panel` the weights of these domains and, where they were dealt, their folds."""
    if not weights:
        return {}
    fold_of = {d: n for n, own in enumerate(results.folds(dataset).values()) for d in own}
    folds = np.array([fold_of[d] for d in weights]) if results.specs[dataset].dealing else None
    return {"weights": np.array(list(weights.values())), "folds": folds}


class _NamedPanel:
    """Gives methods' names to the rows of a `Panel`. It holds those that have a whole trial."""

    def __init__(
        self, results: Results, dataset: str, evidence: Evidence, baseline: str | Mapping[str, str]
    ) -> None:
        metric, trials = results.main_metric, results.trials(dataset)
        weights, self.scale = results.sites.weights(dataset, metric), results.scale(dataset)
        self.domains = list(weights)
        self.screened_out = set(results.screened_out(dataset))
        self.entrants = list(dict.fromkeys([*results.methods(dataset), *sorted(self.screened_out)]))
        self.baseline = baseline if isinstance(baseline, str) else None
        pairs = dict.fromkeys(self.entrants, baseline) if isinstance(baseline, str) else baseline
        self.baselines = {method: other for method, other in pairs.items() if method != other}
        self.limits = evidence.limits(weights, len(trials), metric, self.baselines)
        averages = {m: results.scores(dataset, m, None, metric) for m in results.methods(dataset)}
        self.averages = {method: found for method, found in averages.items() if found.by_trial}
        self.row = {method: row for row, method in enumerate(self.averages)}
        complete = {
            method: self.scale.merit(mean)
            for method, found in self.averages.items()
            if found.complete
            and method not in self.screened_out
            and (mean := found.mean) is not None
        }
        marked = (results.uses_test_batches - {self.baseline}) & complete.keys()
        apart = marked if len(marked) < len(complete) else set()
        self.judged = {method: mean for method, mean in complete.items() if method not in apart}
        self.apart = {method: mean for method, mean in complete.items() if method in apart}
        self._without_trials = set(filter(results.spans_trials, self.averages))
        scores = np.full((len(self.row), len(trials), max(len(self.domains), 1)), np.nan)
        for method, row in self.row.items():
            by_domain = [results.scores(dataset, method, d, metric).by_trial for d in self.domains]
            for trial in self.averages[method].by_trial:
                scores[row, trials.index(trial)] = [by_trial[trial] for by_trial in by_domain]
        answer = results.sites.constant_answer(dataset, metric) or 0
        groups = evidence.groups(list(self.row), trials, weights, self.scale, scores, answer)
        scores *= self.scale.merit(1)
        self.panel = Panel(
            scores,
            groups,
            **panel_design(results, dataset, weights),
            intervals=not self.limits.withheld,
        )
        chance, levels = (
            results.sites.chance(dataset, None, metric),
            results.sites.chances(dataset, metric),
        )
        self.chance = None if chance is None else self.scale.merit(chance)
        self._levels = np.array([self.scale.merit(levels.get(d, np.nan)) for d in self.domains])

    def rows(self, methods: Mapping[str, object] | list[str]) -> Rows:
        return np.array([self.row[method] for method in methods], np.intp)

    def over_chance(self) -> dict[str, Difference]:
        if self.chance is None:
            return {}
        found = self.panel.over_chance(self.rows(self.row), self._levels, len(self.entrants))
        return {m: self._difference(one, m, None) for m, one in zip(self.row, found, strict=True)}

    def differences(self) -> dict[str, Difference]:
        pairs = {
            method: baseline
            for method, own in self.averages.items()
            if (baseline := self.baselines.get(method)) in self.averages
            and baseline is not None
            and own.by_trial.keys() & self.averages[baseline].by_trial.keys()
        }
        if not pairs:
            return {}
        theirs = self.rows(list(pairs.values()))
        found = self.panel.differences(self.rows(pairs), theirs, len(self.baselines))
        return {m: self._difference(one, m, pairs[m]) for m, one in zip(pairs, found, strict=True)}

    def apart_lead(self) -> Difference | None:
        """Compares the best of both groups. Both are picked by score, so every pair counts."""
        if not self.apart:
            return None
        ours, theirs = next(iter(self.apart)), next(iter(self.judged))
        pairs = len(self.apart) * (len(self.entrants) - len(self.apart))
        (found,) = self.panel.differences(self.rows([ours]), self.rows([theirs]), pairs)
        return self._difference(found, ours, theirs)

    def _difference(self, estimate: Estimate, method: str, baseline: str | None) -> Difference:
        sides = {method, baseline or method}
        complete = all(self.averages[side].complete for side in sides)
        return Difference(estimate, baseline, complete, bool(sides & self.screened_out))

    def shortlist(self) -> list[str]:
        if len(self.judged) < 2:
            return list(self.judged)
        possible = self.panel.could_be_best(self.rows(self.judged), len(self.entrants) - 1)
        return [method for method, could in zip(self.judged, possible, strict=True) if could]

    def erratic(self) -> dict[str, tuple[float, float]]:
        flags = erratic(self.panel.by_run, self.panel.trials)
        return {
            method: (min(found.by_trial.values()), max(found.by_trial.values()))
            for (method, found), flagged in zip(self.averages.items(), flags, strict=True)
            if flagged and method not in self._without_trials
        }

    def collapses(self) -> dict[str, Collapses]:
        if self.chance is None:
            return {}
        levels = self.panel.by_fold(self._levels)
        return {
            method: count_collapses(self.panel.by_fold(self.panel.scores[self.row[method]]), levels)
            for method in self.judged
            if method not in self._without_trials
        }

    def outlook(
        self,
        over_chance: Mapping[str, Difference],
        differences: Mapping[str, Difference],
        shortlist: list[str],
    ) -> Outlook | None:
        """Takes up the first open question, in the order in which the verdict asks them."""
        if not self.judged or self.limits.withheld:
            return None

        def outlook(question: Question, method: str, rival: str | None, count: int) -> Outlook:
            if rival is None:
                theirs, level = self.panel.constant, float(self._levels @ self.panel.weights)
            else:
                theirs, level = self.row[rival], self.judged[rival]
            others = [self.judged[m] for m in shortlist if m not in (method, rival)]
            contenders = np.array([self.judged[method], level, *others])
            lead = self.judged[method] - level
            study = larger_study(self.panel, self.row[method], theirs, lead, count, contenders)
            return Outlook(question, method, rival, lead, study)

        leader = shortlist[0]
        if over_chance and not any(over_chance[method].sign > 0 for method in self.judged):
            return outlook("chance", leader, None, len(self.entrants))
        gains = {
            method: found
            for method, found in differences.items()
            if method in self.judged and found.baseline in self.judged and found.estimate.mean > 0
        }
        if gains and not any(found.sign > 0 for found in gains.values()):
            method = max(gains, key=lambda name: gains[name].estimate.mean)
            return outlook("baseline", method, gains[method].baseline, len(self.baselines))
        if len(shortlist) > 1:
            return outlook("best", leader, shortlist[1], len(self.entrants) - 1)
        return None


def compare(
    results: Results, dataset: str, evidence: Evidence, baseline: str | Mapping[str, str]
) -> Comparison:
    """Compares a dataset's methods. `baseline` is one method for all, or gives each its own."""
    named = _NamedPanel(results, dataset, evidence, baseline)
    over_chance, differences = named.over_chance(), named.differences()
    shortlist = named.shortlist()
    typical = named.baseline
    if typical not in named.judged:
        typical = next(iter(named.judged or named.row), None)
    return Comparison(
        scale=named.scale,
        baseline=named.baseline,
        domains=named.domains,
        undefined_domains=[d for d in results.domains[dataset] if d not in named.domains],
        entrants=len(named.entrants),
        scores=named.judged,
        apart=named.apart,
        apart_lead=named.apart_lead(),
        chance=named.chance,
        over_chance=over_chance,
        gap=domain_gap(results, dataset, evidence, typical) if typical else None,
        differences=differences,
        shortlist=shortlist,
        unjudged=[m for m in named.entrants if m not in named.judged | named.apart],
        outlook=named.outlook(over_chance, differences, shortlist),
        erratic=named.erratic(),
        collapses=named.collapses(),
        limits=named.limits,
    )
