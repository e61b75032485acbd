"""The tables beyond the paper's: differences, other measures, recall, a fair winner, and cost."""

import math
from collections.abc import Callable
from statistics import fmean

from histodg._util.files import slug
from histodg._util.progress import counted
from histodg._util.wording import listing
from histodg.analysis.comparison import Comparison
from histodg.analysis.cost import costs
from histodg.analysis.encoders import Encoders, Entrant
from histodg.analysis.intervals import LEVEL
from histodg.analysis.results import Results
from histodg.analysis.summaries import Scale
from histodg.analysis.tallies import CALIBRATION_BINS, PROFILE_MEASURES, ClassTally
from histodg.analysis.verdict import Verdict
from histodg.render.entries import (
    CHANCE,
    chance_entry,
    dataset_label,
    footnotes,
    has_many_domains,
    is_settled,
    measure_title,
    method_entry,
    score_entry,
)
from histodg.render.phrases import briefly
from histodg.render.table import (
    NOTHING,
    Table,
    TableEntry,
    number,
    percent,
    shaded,
    time_text,
    words,
)
from histodg.targets import MEASURES, mean_defined

BLANK = TableEntry("")


def lead_entry(lead: float | None, scale: Scale, complete: bool = True) -> TableEntry:
    """Shows a difference of merits in the measure's unit. It is positive if it is better."""
    value = None if lead is None else lead * scale.span
    return number(value, scale.measure.unit, signed=True, complete=complete)


def interval_entry(centre: float, interval: tuple[float, float] | None, scale: Scale) -> TableEntry:
    if interval is None:
        return TableEntry(NOTHING)
    low, high = interval
    text, span = f"{scale.signed(low)} to {scale.signed(high)}", scale.span
    return TableEntry(text, centre * span, interval=(low * span, high * span))


def _lead_title(scale: Scale, name: str, other: str) -> str:
    if scale.measure.higher_is_better:
        return f"difference from {other} in points of {name}"
    return f"how much lower the {name} is than that of {other}"


def _interval_note(comparison: Comparison, comparisons: int) -> str:
    limits = comparison.limits
    if limits.withheld:
        return "There are no intervals, as evidence is missing or differs between the methods."
    if limits.trials < 2:
        return "There are no intervals, as one trial cannot show how much training varies."
    note = (
        f"{LEVEL:.0%} intervals, corrected for {counted(comparisons, 'comparison')}. The first "
        "resamples slides or patients and trials, and is for these domains and these training "
        "patients. The second takes the domains as a sample, and is for the mean over others like "
        "them."
    )
    if limits.provisional:
        note += " They may be too narrow; the verdict says why."
    return note


def difference_table(results: Results, dataset: str, comparison: Comparison) -> Table | None:
    if not comparison.differences:
        return None
    metric, baseline, rows = results.main_metric, comparison.baseline, []
    scale, domains = (
        comparison.scale,
        [] if has_many_domains(results, dataset) else comparison.domains,
    )
    for method, difference in comparison.differences.items():
        found, dropped = difference.estimate, difference.screened_out
        rows.append(
            [
                method_entry(results, method, dataset),
                lead_entry(found.mean, scale, difference.complete or dropped),
                # It was dropped for scoring low, so an interval would seem to show it worse.
                interval_entry(found.mean, None if dropped else found.on_these_domains, scale),
                interval_entry(found.mean, None if dropped else found.over_domains, scale),
                *(lead_entry(value, scale) for value in found.by_domain[: len(domains)]),
            ]
        )

    def chance(domain: str | None) -> TableEntry:
        level = results.sites.chance(dataset, domain, metric)
        # No setting changes a constant answer.
        own = results.scores(dataset, baseline, domain, metric).mean if baseline else level
        return lead_entry(None if level is None or own is None else scale.merit(level - own), scale)

    count = comparison.entrants - 1 if baseline else len(rows)
    notes = [_interval_note(comparison, count)]
    usual = listing((str(found.baseline) for found in comparison.differences.values()), 3)
    return Table(
        f"{slug(dataset)}-{'differences' if baseline else 'settings'}",
        f"{dataset_label(results, dataset)}: "
        + _lead_title(
            scale, measure_title(results, dataset), baseline or f"the same method ({usual})"
        ),
        ["algorithm", "difference", "on these domains", "over domains", *domains],
        rows,
        notes + footnotes(rows),
        [words(CHANCE), chance(None), BLANK, BLANK, *map(chance, domains)],
    )


def _mean_of_tallies(
    results: Results, verdict: Verdict, method: str, value: Callable[[ClassTally], float]
) -> TableEntry:
    """Averages a value over the domains where it is defined, if no predictions are absent."""
    dataset = verdict.dataset
    own = results.scores(dataset, method, None, results.main_metric)
    each = [verdict.evidence.of_classes(method, domain) for domain in results.domains[dataset]]
    if results.specs[dataset].dealing:  # Such sites may be tiny, so their samples count together.
        pooled = results.pooled_tallies(dataset, method, results.main_metric).items()
        each = [{trial: tally for trial, tally in pooled if isinstance(tally, ClassTally)}]
    means = []
    for tallies in each:
        if not own.by_trial.keys() <= tallies.keys():
            return percent(None)
        values = (value(tallies[trial]) for trial in own.by_trial)
        means.append(mean_defined(None if math.isnan(one) else one for one in values))
    return percent(mean_defined(means), complete=is_settled(results, dataset, method, own))


def measure_table(results: Results, verdict: Verdict) -> Table | None:
    dataset, evidence, metric = verdict.dataset, verdict.evidence, results.main_metric
    # Validation pools dealt sites, and the worst of them is a tiny one.
    if results.specs[dataset].dealing or not results.specs[dataset].data.classes:
        return None
    name, domains = MEASURES[metric].title, verdict.comparison.domains
    others = [n for n in PROFILE_MEASURES if n != name] if any(evidence.tallies.values()) else []

    def other(method: str, measure: str) -> TableEntry:
        return _mean_of_tallies(results, verdict, method, lambda tally: tally.measures[measure])

    rows = []
    for method in results.methods(dataset):
        own = results.scores(dataset, method, None, metric)
        means = [results.scores(dataset, method, domain, metric).mean for domain in domains]
        seen = mean_defined(results.validation(dataset, method, d, metric).mean for d in domains)
        worst = min(m for m in means if m is not None) if own.by_trial else None
        alike = results.by_sample().scores(dataset, method, None, metric).mean
        drop = None if seen is None or alike is None else seen - alike
        settled = is_settled(results, dataset, method, own)
        rows.append(
            [
                method_entry(results, method, dataset),
                *(percent(value, complete=settled) for value in (own.mean, worst, drop)),
                *(other(method, measure) for measure in others),
            ]
        )
    by_sample = f", both by {results.sample(dataset)}" if results.by_group else ""
    notes = [
        f"Drop is validation {name} minus held-out {name}{by_sample}. Unlike the verdict's gap, "
        "it includes the luck of selection."
    ]
    if others:
        notes[0] += (
            f" Calibration error is the mean gap between confidence and accuracy, in "
            f"{CALIBRATION_BINS} bins."
        )
    one_sided = [
        domain
        for (_, domain), by_trial in evidence.tallies.items()
        if any(not tally.class_sizes.sum(0).all() for tally in by_trial.values())
    ]
    if one_sided:
        notes.append(f"Measures that need a class leave out {listing(one_sided)}, which lacks it.")
    if others and evidence.absent:
        notes.append(f"A measure is {NOTHING} where some of a method's predictions are absent.")
    chances = {MEASURES[m].title: chance_entry(results, dataset, None, m) for m in results.measures}
    return Table(
        f"{slug(dataset)}-measures",
        f"{dataset_label(results, dataset)}: other measures on the held-out domains, in %",
        ["algorithm", name, "worst domain", "drop", *others],
        shaded(rows, lower_is_better=(3, 3 + len(others))),
        notes + footnotes(rows),
        [words(CHANCE), chances[name], BLANK, BLANK, *(chances.get(n, BLANK) for n in others)],
    )


def recall_table(results: Results, verdict: Verdict) -> Table | None:
    dataset = verdict.dataset
    classes = results.specs[dataset].data.classes
    if not classes or not any(verdict.evidence.tallies.values()):
        return None
    over = "pooled" if results.specs[dataset].dealing else "averaged"

    def recall(method: str, label: int) -> TableEntry:
        return _mean_of_tallies(results, verdict, method, lambda t: float(t.recalls[label]))

    rows = [
        [method_entry(results, method, dataset), *(recall(method, n) for n in range(len(classes)))]
        for method in results.methods(dataset)
    ]
    notes = ["Chance is here a guess among the classes, as a constant answer recalls only one."]
    return Table(
        f"{slug(dataset)}-recall",
        f"{dataset_label(results, dataset)}: recall of each class in %, {over} over domains",
        ["algorithm", *classes],
        shaded(rows),
        notes + footnotes(rows),
        [words(CHANCE), *[percent(1 / len(classes))] * len(classes)],
    )


def winner_table(results: Results, verdict: Verdict) -> Table | None:
    if not (picks := verdict.fair_picks):
        return None
    dataset, metric = verdict.dataset, results.main_metric
    name, unit, weights = MEASURES[metric].title, MEASURES[metric].unit, [p.weight for p in picks]
    rows = [
        [
            words(p.domain),
            method_entry(results, p.method),
            number(p.score, unit),
            number(p.top_score, unit),
        ]
        for p in picks
    ]
    means = fmean([p.score for p in picks], weights), fmean([p.top_score for p in picks], weights)
    rows.append([words(results.summary.value), words(""), *(number(mean, unit) for mean in means)])
    return Table(
        f"{slug(dataset)}-winner",
        f"{dataset_label(results, dataset)}: picking the winner without its own score, "
        f"in {unit.name}",
        ["domain", "best on the others", f"its {name}", f"{name} of the table's best"],
        rows,
        ["The table's best was picked by the scores that it shows, which flatters it."],
        [words(CHANCE), words(""), *[chance_entry(results, dataset, None, metric)] * 2],
    )


def cost_table(results: Results, dataset: str) -> Table | None:
    if not (found := costs(results, dataset)):
        return None

    def time(seconds: float | None) -> TableEntry:
        return TableEntry(NOTHING if seconds is None else time_text(seconds), seconds)

    metric, least = results.main_metric, min(cost.total for cost in found.values())
    embeds = any(cost.embedding != 0 for cost in found.values())
    untimed = any(cost.embedding is None for cost in found.values())
    rows = [
        [
            method_entry(results, method, dataset),
            score_entry(results, dataset, method, None, metric),
            time(cost.training),
            percent(None)
            if untimed
            else TableEntry(f"{cost.total / least:.2f}×", cost.total / least),
            *([time(cost.embedding)] if embeds else []),
        ]
        for method, cost in found.items()
    ]
    machines = {
        f"{run.environment.processes} × {run.environment.device}": None
        for method in found
        for run in results.runs(dataset, method)
    }
    note = "Median time of a run, without evaluation, packing or stain normalization"
    note += "." if results.imported else f", on {listing(machines)}."
    if any(cost.runs > 1 for cost in found.values()):
        note += " An ensemble takes that of all its runs."
    if len(machines) > 1:
        note += " Runs on different hardware do not compare."
    header = ["algorithm", MEASURES[metric].title, "training time", "against the cheapest"]
    if embeds:
        header.append("embedding time")
        note += " Runs share their features, but one model needs them all, so embedding counts."
    if untimed:
        note += " It was not timed for some, so the cheapest is unknown."
    return Table(
        f"{slug(dataset)}-cost",
        f"{dataset_label(results, dataset)}: score against training cost",
        header,
        shaded(rows, lower_is_better=range(2 if MEASURES[metric].higher_is_better else 1, 5)),
        [note, *footnotes(rows)],
        [words(CHANCE), chance_entry(results, dataset, None, metric), *[BLANK] * (len(header) - 2)],
    )


def encoder_title(found: Encoders) -> str:
    return f"Which encoder, for the slides of {listing(found.datasets, 4)}"


def encoder_lines(results: Results, found: Encoders) -> list[str]:
    best, *others = (each for each in found.entrants if each.method == found.entrants[0].method)
    name = measure_title(results, found.datasets[0])
    score = found.scale.text(best.score)
    lines = [f"With {best.method}, {best.encoder} leads in {name}, at {score}."]
    behind = "Seemingly behind" if found.provisional else "Behind"
    for opening, is_behind in ((behind, True), ("Not shown to be behind", False)):
        named = [
            briefly(each.encoder, each.difference, found.scale)
            for each in others
            if each.difference and (each.difference.sign < 0) == is_behind
        ]
        if named:
            lines.append(f"{opening}: {listing(named, 3)}.")
    if found.also_differ:
        lines.append(f"Not the encoder alone: the runs differ in {listing(found.also_differ)} too.")
    return lines


def encoder_table(results: Results, found: Encoders) -> Table:
    scale, domains = (
        found.scale,
        [] if has_many_domains(results, found.datasets[0]) else found.domains,
    )

    def entries(entrant: Entrant) -> list[TableEntry]:
        own = number(scale.score(entrant.score), scale.measure.unit)
        if (estimate := entrant.difference) is None:
            return [own, *[BLANK] * (3 + len(domains))]
        return [
            own,
            lead_entry(estimate.mean, scale),
            interval_entry(estimate.mean, estimate.on_these_domains, scale),
            interval_entry(estimate.mean, estimate.over_domains, scale),
            *(lead_entry(value, scale) for value in estimate.by_domain[: len(domains)]),
        ]

    rows = [
        [method_entry(results, e.method), words(e.encoder), *entries(e)] for e in found.entrants
    ]
    name, leader = measure_title(results, found.datasets[0]), found.entrants[0].encoder
    note = (
        f"Paired by patient and trial. {LEVEL:.0%} intervals, corrected for "
        f"{counted(found.comparisons, 'comparison')} within each method."
    )
    header = ["algorithm", "encoder", name, "difference", "on these domains", "over domains"]
    return Table(
        f"{slug(found.datasets[0])}-encoders",
        f"Encoders on the same slides: {_lead_title(scale, name, leader)}",
        [*header, *domains],
        rows,
        [note, *footnotes(rows)],
    )
