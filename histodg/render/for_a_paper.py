"""What a paper on a prediction model reports (TRIPOD+AI), for a verdict's featured method."""

import math
import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from histodg._util.files import slug
from histodg._util.patients import number_patients
from histodg._util.progress import plural
from histodg.analysis import pooled_predictions
from histodg.analysis.case_scores import Jackknifed, mean_over_trials, measures_of, score_cases
from histodg.analysis.forecast import analyse_sites
from histodg.analysis.intervals import LEVEL
from histodg.analysis.recalibration import with_common_shares
from histodg.analysis.results import Results
from histodg.analysis.summaries import Summary
from histodg.analysis.verdict import Verdict
from histodg.render.charts import chart_drawing
from histodg.render.cohort import cohort_table, methods_paragraph, samples_studied
from histodg.render.document import Block, Drawing, Paragraph, Section, present
from histodg.render.entries import case, dataset_label
from histodg.render.forest import Forest, ForestRow, forest_plot
from histodg.render.pages import RowKeys
from histodg.render.table import Table, TableEntry, score, words
from histodg.targets import PERCENT, Target
from histodg.targets.curves import Chart
from histodg.workspace import Workspace

MOST_PATIENTS_ON_A_PAGE = 1500
OF_THE_STATED_RISK = ("brier", "calibration_intercept")
"""These measures change if every risk is moved alike."""


@dataclass(frozen=True)
class PaperPart:
    dataset: str
    section: Section
    pooled: Table
    """The scores of all held-out predictions together."""
    predictions: Table
    """The out-of-fold predictions of all patients, of whom the page may show only some."""


def for_a_paper(
    results: Results, verdict: Verdict, workspace: Workspace | None, keys: RowKeys
) -> PaperPart | None:
    """Returns None without honest out-of-fold predictions of a method."""
    dataset, method = verdict.dataset, verdict.featured
    if method is None or results.imported or results.settings.selection == "oracle":
        return None
    if not (trials := _out_of_fold(results, dataset, method)):
        return None
    target, label = results.specs[dataset].data.target, dataset_label(results, dataset)
    samples = samples_studied(results.specs[dataset], trials[0], workspace)
    predictions = _by_patient(f"{slug(dataset)}-predictions", trials, target, keys)
    if results.by_group:
        trials = [pooled_predictions.by_group(rows, target) for rows in trials]
    patients = _patients(trials[0])
    each = [score_out_of_fold(rows, target, patients) for rows in trials]
    scores = {name: mean_over_trials([trial[name] for trial in each]) for name in each[0]}
    pooled = _pooled_table(results, dataset, method, scores)
    blocks: list[Block] = present(
        Paragraph(methods_paragraph(results, verdict, samples)),
        cohort_table(results, dataset, samples, workspace),
        _forest(results, verdict, trials[0], scores[results.main_metric]),
        pooled,
        chart_drawing(
            f"{slug(dataset)}-pooled-curves",
            f"{label}: {method}'s held-out predictions of all sites together",
            [_charts(rows, target) for rows in trials],
            bounded=patients.max() + 1 == len(patients),
        ),
        Section("Out-of-fold predictions by patient", [_first_rows(predictions)], "appendix"),
    )
    return PaperPart(
        dataset, Section(f"For a paper: {method} on {label}", blocks), pooled, predictions
    )


def score_out_of_fold(
    rows: pd.DataFrame, target: Target, patients: NDArray[np.int64]
) -> dict[str, Jackknifed]:
    """Scores pooled predictions. Only calibration is judged on a blend's very probabilities."""
    truth, (ranked, answering) = target.truth(rows), with_common_shares(rows, target)
    scores = score_cases(answering, truth, ranked, patients)
    if answering is not target:
        stated = score_cases(target, truth, target.predictions(rows), patients)
        scores |= {name: stated[name] for name in OF_THE_STATED_RISK}
    return scores


def _charts(rows: pd.DataFrame, target: Target) -> list[Chart]:
    """Only the last chart, which is of calibration, shows a blend's very probabilities."""
    truth, (ranked, answering) = target.truth(rows), with_common_shares(rows, target)
    charts = target.charts(truth, ranked)
    if answering is not target:
        charts[-1] = target.charts(truth, target.predictions(rows))[-1]
    return charts


def _out_of_fold(results: Results, dataset: str, method: str) -> list[pd.DataFrame]:
    """Reads each trial's predictions for all held-out samples, in one order."""
    tables = []
    for picks in results.picks_by_trial(dataset, method, results.main_metric).values():
        whole = [
            replace(p, part="all") if "all" in p.checkpoint.held_out[p.domain] else p for p in picks
        ]
        if (rows := results.tallies.pooled_rows(whole)) is None:
            return []
        tables.append(rows.sort_values(["domain", "key"], ignore_index=True))
    return tables[:1] if results.spans_trials(method) else tables


def _patients(rows: pd.DataFrame) -> NDArray[np.int64]:
    """Numbers the patients. A sample whose patient is unknown counts as one, as in the verdict."""
    return number_patients(rows["group"].to_numpy(str))


def _forest(
    results: Results, verdict: Verdict, rows: pd.DataFrame, pooled: Jackknifed
) -> Drawing | None:
    dataset, method, forecast = verdict.dataset, str(verdict.featured), verdict.forecast
    if (found := analyse_sites(results, dataset, verdict.evidence, method)) is None:
        return None
    scores, analysis = found
    known = (rows["group"] != "").all()
    sizes = rows.groupby("domain")["group"].agg("nunique" if known else "size")
    each = zip(scores.items(), analysis.site_intervals, analysis.weights.tolist(), strict=True)
    sites = [ForestRow(site, value, ends, int(sizes[site]), w) for (site, value), ends, w in each]
    sites += [ForestRow(site, None, size=int(n)) for site, n in sizes.items() if site not in scores]
    average = results.scores(dataset, method, Summary.AVERAGE, results.main_metric).mean
    summaries = [
        ForestRow("overall", analysis.overall, analysis.interval, int(sizes[list(scores)].sum())),
        ForestRow("average", average),
        ForestRow("pooled", pooled.value, pooled.interval, int(sizes.sum())),
    ]
    caption = (
        f"Lines and diamonds are {LEVEL:.0%} intervals. The overall score weighs sites by their "
        "precision, and its interval allows for other sites like them. The pooled one takes all "
        "predictions together, and so also rewards knowing how common the outcome is at a site."
    )
    new_site = None
    if forecast:
        name = f"one new site ({forecast.level:.0%} interval)"
        new_site = ForestRow(name, forecast.score, (forecast.low, forecast.high))
    noun = "patients" if known else plural(case(results, dataset))
    chance = results.sites.chance(dataset, Summary.OVERALL, results.main_metric)
    forest = Forest(analysis.measure, noun, sites, summaries, new_site, chance)
    what = "site" if results.specs[dataset].tests_new_sites else "fold"
    title = f"{dataset_label(results, dataset)}: {method} on each held-out {what}"
    return forest_plot(f"{slug(dataset)}-forest", title, forest).drawing(caption)


def _pooled_table(
    results: Results, dataset: str, method: str, scores: dict[str, Jackknifed]
) -> Table:
    rows = []
    for measure in measures_of(results.specs[dataset].data.target):
        found, title = scores[measure.name], measure.title
        name = words(f"{title} in %" if measure.unit is PERCENT else title)
        rows.append([name, score(found.value, measure.unit, found.interval)])
    return Table(
        f"{slug(dataset)}-pooled",
        f"{dataset_label(results, dataset)}: {method}'s held-out predictions of all sites together",
        ["measure", f"mean over trials ({LEVEL:.0%} interval)"],
        rows,
        ["The intervals are for other patients at these sites, with these trained networks."],
    )


def _by_patient(name: str, trials: list[pd.DataFrame], target: Target, keys: RowKeys) -> Table:
    """Averages each patient's predictions over their samples and the trials."""
    rows = pooled_predictions.averaged(trials[0], trials, target)
    rows = pooled_predictions.by_group(rows[rows["group"] != ""], target)
    # The order of the rows, and so the keys, must not follow the patients' names.
    rows = rows.sort_values(["domain", target.prediction_columns[-1], target.prediction_columns[0]])
    notes = ["A prediction is the mean over the patient's samples, and over the trials' networks."]
    columns = {}
    if len(rows):
        columns = target.truth_columns(target.truth(rows))
        columns |= target.answers(target.predictions(rows))
        ranked, answering = with_common_shares(rows, target)
        if answering is not target:
            answers = answering.answers(ranked).items()
            columns |= {re.sub("^p_", "score_", name): values for name, values in answers}
            notes.append(
                "Probabilities (p) start from how common each class is in the other folds. Scores "
                "start from the same in all folds, so use those for a pooled ROC curve."
            )
    else:
        notes = ["No patient is known. Add the dataset from a table with a group column."]
    # Each fold's survival curve has its own times, so no column could hold them all.
    columns = {name: values for name, values in columns.items() if not name.startswith("survival_")}
    entries = [
        [words(keys.patient(patient)), words(site), *map(_entry, values)]
        for patient, site, *values in zip(
            rows["group"], rows["domain"], *columns.values(), strict=True
        )
    ]
    return Table(name, "Out-of-fold predictions", ["patient", "site", *columns], entries, notes)


def _entry(value: str | float) -> TableEntry:
    if isinstance(value, str):
        return words(value)
    return TableEntry(f"{value:.4g}" if math.isfinite(value) else "", float(value))


def _first_rows(table: Table) -> Table:
    notes = [*table.notes, f"tables/{table.name}.csv has all {len(table.rows):,} rows."]
    return replace(table, rows=table.rows[:MOST_PATIENTS_ON_A_PAGE], notes=notes)
