"""Scores and names as a table's entries, with their marks and the footnotes that explain them."""

from statistics import fmean

from histodg.analysis.recipes import own_settings
from histodg.analysis.results import Results, TrialScores
from histodg.analysis.roster import FINE_TUNED
from histodg.analysis.summaries import Column, Summary
from histodg.config import Metric
from histodg.render.table import (
    INCOMPLETE,
    NOTHING,
    ONE_CLASS,
    OWN_SETTINGS,
    SCREENED_OUT,
    TEST_BATCHES,
    UNDEFINED,
    TableEntry,
    number,
    words,
)
from histodg.targets import MEASURES, Unit

AVERAGE = Summary.AVERAGE.value
MOST_COLUMNS = 8
"""More domains than these get a row each, and no column or panel."""
CHANCE = "chance"
STANDARD_ERROR = (
    "± is the standard error over trials. It leaves out the noise of which patients were scored, "
    "which is often much larger."
)
MEANINGS = {
    TEST_BATCHES: f"{TEST_BATCHES} Uses unlabelled batches of the held-out domain to predict.",
    ONE_CLASS: f"{ONE_CLASS} In at least one trial, it gave a whole domain the same class.",
    OWN_SETTINGS: f"{OWN_SETTINGS} Brings its own backbone or schedule, given with the protocol.",
    UNDEFINED: (
        f"{UNDEFINED}: the domain lacks a class or an event that this measure needs, and is left "
        "out of the means over domains."
    ),
    SCREENED_OUT: (
        "Screened out: dropped early to save runs. These are its scores so far, and it is not "
        "shown to be worse."
    ),
}


def dataset_label(results: Results, dataset: str) -> str:
    spec = results.specs.get(dataset)
    marks = ["synthetic"] if spec and spec.data.synthetic else []
    if results.sample(dataset) == "slide":
        marks.append("slides")
    elif (mode := results.modes.get(dataset, FINE_TUNED)) != FINE_TUNED:
        marks.append(f"{mode} backbone")
    return f"{dataset} ({', '.join(marks)})" if marks else dataset


def has_many_domains(results: Results, dataset: str) -> bool:
    return len(results.domains[dataset]) > MOST_COLUMNS


def case(results: Results, dataset: str) -> str:
    """Names what counts once in a score."""
    if not results.by_group:
        return results.sample(dataset)
    return "patient" if results.sample(dataset) == "slide" else "group"


def measure_title(results: Results, dataset: str, metric: Metric | None = None) -> str:
    title = MEASURES[metric or results.main_metric].title
    return f"{title} by {case(results, dataset)}" if results.by_group else title


def method_entry(results: Results, method: str, *datasets: str) -> TableEntry:
    dropped = any(method in results.screened_out(dataset) for dataset in datasets)
    marks = {
        TEST_BATCHES: method in results.uses_test_batches,
        OWN_SETTINGS: any(own_settings(results, dataset, method) for dataset in datasets),
        SCREENED_OUT: dropped,
    }
    return words(method, *(mark for mark, applies in marks.items() if applies))


def is_settled(results: Results, dataset: str, method: str, scores: TrialScores) -> bool:
    """Tells whether no run is awaited. A method that was screened out is not unfinished."""
    return scores.complete or method in results.screened_out(dataset)


def trials_entry(scores: TrialScores, unit: Unit, complete: bool, *marks: str) -> TableEntry:
    if scores.mean is None:
        return number(None, unit, complete=complete)
    text = unit.text(scores.mean)
    if scores.error is not None:
        text += f" ± {unit.text(scores.error)}"
    text += "".join(marks)
    if not complete:
        text += INCOMPLETE
    return TableEntry(
        text, scores.mean, scores.error, complete=complete, marks=marks, over_trials=True
    )


def score_entry(
    results: Results, dataset: str, method: str, column: Column, metric: Metric
) -> TableEntry:
    scores = results.scores(dataset, method, column, metric)
    if scores.mean is None and not results.sites.is_defined(dataset, column, metric):
        return TableEntry(UNDEFINED, marks=(UNDEFINED,))
    # A small site often gets one class by luck.
    is_large = isinstance(column, str) and not (
        dataset in results.specs and results.specs[dataset].dealing
    )
    one_class = is_large and results.one_class_trials(dataset, method, str(column), metric)
    marks = [ONE_CLASS] if one_class else []
    settled = is_settled(results, dataset, method, scores)
    return trials_entry(scores, MEASURES[metric].unit, settled, *marks)


def chance_entry(results: Results, dataset: str, column: Column, metric: Metric) -> TableEntry:
    if not results.sites.is_defined(dataset, column, metric):
        return TableEntry(UNDEFINED)
    if (
        chance := results.sites.chance(dataset, column, metric)
    ) is None and column is Summary.POOLED:
        return TableEntry("")
    return number(chance, MEASURES[metric].unit)


def overall_chance(results: Results, datasets: list[str], metric: Metric) -> TableEntry:
    known = [c for d in datasets if (c := results.sites.chance(d, None, metric)) is not None]
    return number(fmean(known) if len(known) == len(datasets) else None, MEASURES[metric].unit)


def footnotes(rows: list[list[TableEntry]]) -> list[str]:
    """Explains each mark that these rows use."""
    gaps = [entry for row in rows for entry in row if not entry.complete]
    notes = []
    if any(entry.error is not None for row in rows for entry in row):
        notes.append(STANDARD_ERROR)
    if any(entry.value is not None for entry in gaps):
        notes.append(f"{INCOMPLETE} Incomplete: some of its runs are missing or left no score.")
    if any(entry.value is None for entry in gaps):
        notes.append(f"{NOTHING}: no score, on at least one domain of every trial.")
    used = {mark for row in rows for entry in row for mark in entry.marks}
    return notes + [meaning for mark, meaning in MEANINGS.items() if mark in used]
