"""Comparing datasets that hold the same slides, each as another encoder sees them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from histodg.analysis.compared import ENCODING, method_label, row_of
from histodg.analysis.comparison import panel_design
from histodg.analysis.evidence import Evidence
from histodg.analysis.intervals import Estimate, Panel
from histodg.analysis.results import Results
from histodg.analysis.summaries import Scale
from histodg.analysis.tallies import Tally
from histodg.analysis.verdict import Verdict
from histodg.runs.spec import RunSpec

NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Entrant:
    """One method's score with one encoder."""

    method: str
    encoder: str
    """The dataset, with the backbone where a report compares several."""
    score: float
    difference: Estimate | None
    """The difference from the same method with the leading encoder, which itself has None."""


@dataclass(frozen=True)
class Encoders:
    """A comparison of encoders on one set of slides."""

    scale: Scale
    """The entrants' scores and differences are its merits."""
    datasets: list[str]
    domains: list[str]
    entrants: list[Entrant]
    """The first is the leading encoder, under the method that speaks for all."""
    comparisons: int
    """The number of pairs among one method's encoders. All count, as scores picked the leader."""
    also_differ: list[str]
    """Settings whose effect the differences include."""
    provisional: bool


def _scored(verdict: Verdict) -> dict[tuple[str, int], Tally]:
    """Gives a tally of any method for each domain and trial."""
    tallies = verdict.evidence.tallies.items()
    return {(d, trial): t for (_, d), by_trial in tallies for trial, t in by_trial.items()}


def _pairs(ours: Verdict, theirs: Verdict) -> list[tuple[Tally, Tally]]:
    """Pairs the tallies of two datasets, if both were scored on the same domains."""
    first, second = _scored(ours), _scored(theirs)
    if {domain for domain, _ in first} != {domain for domain, _ in second}:
        return []
    return [(first[place], second[place]) for place in first.keys() & second.keys()]


def _of_slides(results: Results, verdicts: Sequence[Verdict]) -> list[Verdict]:
    # A patch's key is its number, so equal keys do not show two sets of patches to be the same.
    return [
        verdict
        for verdict in verdicts
        if results.specs[verdict.dataset].data.kind != "patches"
        and not verdict.comparison.limits.withheld
    ]


def _same_slides(results: Results, ours: Verdict, theirs: Verdict) -> bool:
    first, second = (results.specs[verdict.dataset].data for verdict in (ours, theirs))
    pairs = _pairs(ours, theirs)
    same_task = (first.classes, first.positive) == (second.classes, second.positive)
    return same_task and bool(pairs) and all(a.checksum == b.checksum for a, b in pairs)


def near_misses(results: Results, verdicts: Sequence[Verdict]) -> list[tuple[str, str]]:
    """Lists the datasets that would be compared, but for a few slides that one of them lacks."""

    def overlap(a: Tally, b: Tally) -> float:
        return len(np.intersect1d(a.groups, b.groups)) / max(len(a.groups), len(b.groups))

    return [
        (ours.dataset, theirs.dataset)
        for ours, theirs in combinations(_of_slides(results, verdicts), 2)
        if (pairs := _pairs(ours, theirs))
        and results.specs[ours.dataset].data.classes
        and results.specs[ours.dataset].data.classes == results.specs[theirs.dataset].data.classes
        and any(a.sizes.sum() != b.sizes.sum() for a, b in pairs)
        and np.mean([overlap(*pair) for pair in pairs]) >= NEARLY_ALL
    ]


def compare_encoders(results: Results, verdicts: Sequence[Verdict]) -> list[Encoders]:
    """Compares each set of datasets that have the same slide names, labels and domains."""
    kin: list[list[Verdict]] = []
    for verdict in _of_slides(results, verdicts):
        if family := next((f for f in kin if _same_slides(results, f[0], verdict)), None):
            family.append(verdict)
        else:
            kin.append([verdict])
    return [found for family in kin if family[1:] and (found := _compare(results, family))]


def _rows(results: Results, family: list[Verdict]) -> dict[str, dict[str, tuple[Verdict, str]]]:
    """Finds the rows that have all their runs, by method and then by encoder."""
    encoding = [setting for setting in results.compared if setting in ENCODING]
    others = [setting for setting in results.compared if setting not in ENCODING]
    rows: dict[str, dict[str, tuple[Verdict, str]]] = defaultdict(dict)
    for verdict in family:
        for row in verdict.comparison.scores | verdict.comparison.apart:
            if row not in results.ensembles:
                spec = results.runs(verdict.dataset, row)[0].spec
                encoder = verdict.dataset + row_of(spec, encoding).removeprefix(
                    method_label(spec.method)
                )
                rows[row_of(spec, others)][encoder] = verdict, row
    return {
        m: found for m, found in rows.items() if len({v.dataset for v, _ in found.values()}) > 1
    }


def _compare(results: Results, family: list[Verdict]) -> Encoders | None:
    rows, metric = _rows(results, family), results.main_metric
    trials = sorted(set.intersection(*(set(results.trials(v.dataset)) for v in family)))
    if not rows or not trials:
        return None
    domains, evidence = family[0].comparison.domains, Evidence()
    places = [(method, encoder) for method, found in rows.items() for encoder in found]
    scores = np.empty((len(places), len(trials), len(domains)))
    for number, (method, encoder) in enumerate(places):
        verdict, row = rows[method][encoder]
        for column, domain in enumerate(domains):
            by_trial = results.scores(verdict.dataset, row, domain, metric).by_trial
            scores[number, :, column] = [by_trial[trial] for trial in trials]
            evidence.tallies[str(number), domain] = verdict.evidence.tallies[row, domain]
    names = [str(number) for number in range(len(places))]
    scale, weights = family[0].comparison.scale, results.sites.weights(family[0].dataset, metric)
    groups = evidence.groups(names, trials, weights, scale, scores)
    panel = Panel(
        scores * scale.merit(1), groups, **panel_design(results, family[0].dataset, weights)
    )
    means = dict(zip(places, (panel.scores.mean(1) @ panel.weights).tolist(), strict=True))

    baseline = results.rows(family[0].dataset).get(family[0].baseline)
    methods = sorted(rows, key=lambda method: (-len(rows[method]), method != baseline))
    leader = max(rows[methods[0]], key=lambda encoder: means[methods[0], encoder])
    comparisons, entrants = len(rows[methods[0]]) * (len(rows[methods[0]]) - 1) // 2, []
    for method in (method for method in methods if leader in rows[method]):
        others = sorted(rows[method].keys() - {leader}, key=lambda e: (-means[method, e], e))
        ours = np.array([places.index((method, encoder)) for encoder in others])
        theirs = np.full(len(others), places.index((method, leader)))
        found = [None, *panel.differences(ours, theirs, comparisons)]
        entrants += [
            Entrant(method, encoder, means[method, encoder], difference)
            for encoder, difference in zip([leader, *others], found, strict=True)
        ]
    designs = [_design(results, v.dataset, row) for v, row in rows[methods[0]].values()]
    return Encoders(
        scale,
        [verdict.dataset for verdict in family],
        domains,
        entrants,
        comparisons,
        [name for name, value in designs[0].items() if any(d.get(name) != value for d in designs)],
        any(verdict.comparison.limits.provisional for verdict in family),
    )


def _design(results: Results, dataset: str, row: str) -> dict[str, object]:
    """Collects what a row was trained with, apart from how its slides were encoded."""
    spec: RunSpec = min(results.runs(dataset, row), key=lambda r: (r.spec.draw, r.spec.trial)).spec
    return {
        **spec.protocol.model_dump(exclude=set(ENCODING.values())),
        **{f"hparams.{name}": value for name, value in spec.hparams.items()},
        "domains": spec.roles,
        "folds": spec.dealing,
        "draws": len(results.draws(dataset)),
    }
