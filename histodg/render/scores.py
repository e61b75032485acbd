"""The tables of held-out scores: by domain, and by dataset as in the paper's Tables 1 and 2."""

from collections import defaultdict

from histodg._util.files import slug
from histodg._util.wording import listing
from histodg.analysis.results import Results
from histodg.analysis.roster import FINE_TUNED
from histodg.config import Metric
from histodg.render.entries import (
    AVERAGE,
    CHANCE,
    chance_entry,
    dataset_label,
    footnotes,
    is_settled,
    measure_title,
    method_entry,
    overall_chance,
    score_entry,
    trials_entry,
)
from histodg.render.formats import Field, csv_text
from histodg.render.table import Table, TableEntry, percent, shaded, words
from histodg.targets import MEASURES


def _held_out(results: Results) -> str:
    return "oracle-selected held-out" if results.settings.selection == "oracle" else "held-out"


def _not_applicable(results: Results, datasets: list[str]) -> list[str]:
    by_reason: dict[tuple[str, str], list[str]] = defaultdict(list)
    for dataset in datasets:
        for method, reason in results.not_applicable(dataset).items():
            where = f" on {dataset}" if len(datasets) > 1 else ""
            by_reason[where, reason].append(method)
    return [
        f"{listing(methods)}: not applicable{where}, as {'each' if methods[1:] else 'it'} {reason}."
        for (where, reason), methods in by_reason.items()
    ]


def _how_scored(results: Results, dataset: str) -> list[str]:
    notes = []
    if results.by_group:
        notes.append(f"Validation is by {results.sample(dataset)}.")
    if results.ensembles.keys() & results.rows(dataset).keys():
        count, of = results.members(dataset), results.settings.ensemble
        notes.append(f"An ensemble averages {count} {of}, and has no validation score.")
        if of == "trials":
            notes[-1] += " Its error comes from leaving out each trial in turn."
    return notes


def domain_table(results: Results, dataset: str, metric: Metric) -> Table:
    columns = (*results.domains[dataset], None)

    def validation(method: str) -> TableEntry:
        scores = results.validation(dataset, method, None, metric)
        return trials_entry(scores, is_settled(results, dataset, method, scores))

    rows = [
        [
            method_entry(results, method, dataset),
            *(score_entry(results, dataset, method, domain, metric) for domain in columns),
            validation(method),
        ]
        for method in results.methods(dataset)
    ]
    spread = "mean over trials" if len(results.trials(dataset)) > 1 else "one trial"
    name = f"{_held_out(results)} {measure_title(results, dataset, metric)}"
    chances = (chance_entry(results, dataset, domain, metric) for domain in columns)
    return Table(
        f"{slug(dataset)}-{metric}",
        f"{dataset_label(results, dataset)}: {name} in %, {spread}",
        ["algorithm", *results.domains[dataset], AVERAGE, "validation"],
        shaded(rows),
        footnotes(rows) + _how_scored(results, dataset) + _not_applicable(results, [dataset]),
        [words(CHANCE), *chances, TableEntry("")],
    )


def dataset_table(results: Results, datasets: list[str], name: str, title: str) -> Table:
    columns = [(dataset, metric) for dataset in datasets for metric in results.metrics]

    def overall(method: str, metric: Metric) -> TableEntry:
        each = {dataset: results.scores(dataset, method, None, metric) for dataset in datasets}
        settled = all(is_settled(results, d, method, scores) for d, scores in each.items())
        return percent(results.overall(method, metric, datasets).mean, complete=settled)

    rows = [
        [
            method_entry(results, method, *datasets),
            *(score_entry(results, dataset, method, None, metric) for dataset, metric in columns),
            *(overall(method, metric) for metric in results.metrics),
        ]
        for method in results.methods(*datasets)
    ]
    by = " by group" if results.by_group else ""
    labels = [*(dataset_label(results, dataset) for dataset in datasets), AVERAGE]
    return Table(
        name,
        f"{title}: {_held_out(results)} scores{by} in %, averaged over domains",
        ["algorithm", *(f"{on} {MEASURES[m].title}" for on in labels for m in results.metrics)],
        shaded(rows),
        footnotes(rows) + _not_applicable(results, datasets),
        [
            words(CHANCE),
            *(chance_entry(results, dataset, None, metric) for dataset, metric in columns),
            *(overall_chance(results, datasets, metric) for metric in results.metrics),
        ],
    )


def scores_csv(results: Results, *, with_trials: bool = False) -> str:
    """Writes every score as a fraction. What is undefined or was not measured is empty."""
    marked = any(mode != FINE_TUNED for mode in results.modes.values())
    first: list[Metric] = ["accuracy", "f1"]
    later = [metric for metric in MEASURES if metric not in first]

    def row(dataset: str, method: str, domain: str | None) -> dict[str, Field]:
        name = f"{domain} (domain)" if domain == AVERAGE else domain or AVERAGE
        fields: dict[str, Field] = {"dataset": dataset, "algorithm": method, "domain": name}
        found = {metric: results.scores(dataset, method, domain, metric) for metric in MEASURES}
        for metric in first:
            fields |= {metric: found[metric].mean, f"{metric}_se": found[metric].error}
        if with_trials:
            fields["trials"] = len(found["accuracy"].by_trial)
            unfinished = "screened out" if method in results.screened_out(dataset) else "no"
            fields["complete"] = "yes" if found["accuracy"].complete else unfinished
        if marked:
            fields["backbone"] = results.modes.get(dataset)
        for metric in later:
            fields |= {metric: found[metric].mean, f"{metric}_se": found[metric].error}
        if results.by_group:
            fields["by"] = results.settings.by
        main = found[results.main_metric]
        return fields | {"score": main.mean, "score_se": main.error}

    rows = [
        row(dataset, method, domain)
        for dataset in results.datasets
        for method in results.methods(dataset)
        for domain in (*results.domains[dataset], None)
    ]
    return csv_text(list(rows[0]), (list(fields.values()) for fields in rows))
