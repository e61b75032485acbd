"""The tables of held-out scores: by domain, and by dataset as in the paper's Tables 1 and 2."""

from collections import defaultdict
from statistics import fmean

from histodg._util.files import slug
from histodg._util.progress import plural
from histodg._util.wording import listing
from histodg.analysis.results import Results
from histodg.analysis.roster import FINE_TUNED
from histodg.analysis.summaries import Subgroup, Summary, column_name
from histodg.analysis.tallies import Tally
from histodg.config import Metric
from histodg.render.entries import (
    AVERAGE,
    CHANCE,
    case,
    chance_entry,
    dataset_label,
    footnotes,
    has_many_domains,
    is_settled,
    measure_title,
    method_entry,
    overall_chance,
    score_entry,
    trials_entry,
)
from histodg.render.formats import Field, csv_text
from histodg.render.table import Table, TableEntry, count, number, percent, score, shaded, words
from histodg.targets import MEASURES

MOST_METHODS_BY_SITE = 4
SUMMARIES = {
    Summary.AVERAGE: "average weighs all alike",
    Summary.OVERALL: "overall weighs each by its precision",
    Summary.POOLED: "pooled takes all predictions together",
}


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
    if blender := results.blenders.get(dataset):
        notes.append(
            f"Blend averages all trials of {listing(blender.final.methods, 8)}. Each held-out "
            "domain is scored by a blend that was chosen and calibrated without it."
        )
    elif results.ensembles.keys() & results.rows(dataset).keys():
        count, of = results.members(dataset), results.settings.ensemble
        notes.append(f"An ensemble averages {count} {of}, and has no validation score.")
        if of == "trials":
            notes[-1] += " Its error comes from leaving out each trial in turn."
    return notes


def _lower_is_better(metric: Metric, columns: int) -> range:
    return range(0 if MEASURES[metric].higher_is_better else columns)


def domain_table(results: Results, dataset: str, metric: Metric, *, pooled: bool = True) -> Table:
    """Gives each method a row. `pooled` adds the one column that needs the predictions."""
    domains = [] if has_many_domains(results, dataset) else results.domains[dataset]
    summaries, unit, notes = [Summary.AVERAGE], MEASURES[metric].unit, []
    if results.summary is Summary.OVERALL:
        summaries += [Summary.OVERALL, Summary.POOLED] if pooled else [Summary.OVERALL]
        meanings = [meaning for summary, meaning in SUMMARIES.items() if summary in summaries]
        notes.append(f"Over the domains, {', '.join(meanings)}. The verdict goes by overall.")
    columns: list[str | Summary] = [*domains, *summaries]

    def validation(method: str) -> TableEntry:
        scores = results.validation(dataset, method, None, metric)
        return trials_entry(scores, unit, is_settled(results, dataset, method, scores))

    rows = [
        [
            method_entry(results, method, dataset),
            *(score_entry(results, dataset, method, column, metric) for column in columns),
            validation(method),
        ]
        for method in results.methods(dataset)
    ]
    notes = footnotes(rows) + notes + _how_scored(results, dataset)
    chances = (chance_entry(results, dataset, column, metric) for column in columns)
    return Table(
        f"{slug(dataset)}-{metric}",
        _title(results, dataset, metric),
        ["algorithm", *domains, *(summary.value for summary in summaries), "validation"],
        shaded(rows, _lower_is_better(metric, len(columns) + 2)),
        notes + _not_applicable(results, [dataset]),
        [words(CHANCE), *chances, TableEntry("")],
    )


def _title(results: Results, dataset: str, metric: Metric, of: str = "") -> str:
    spread = "mean over trials" if len(results.trials(dataset)) > 1 else "one trial"
    name = f"{_held_out(results)} {measure_title(results, dataset, metric)}{of}"
    return f"{dataset_label(results, dataset)}: {name} in {MEASURES[metric].unit.name}, {spread}"


def site_table(results: Results, dataset: str, baseline: str) -> Table | None:
    """Gives each of many sites a row, and the baseline and the best methods a column."""
    if not has_many_domains(results, dataset):
        return None
    metric, ranked = results.main_metric, results.methods(dataset)
    methods = sorted(ranked, key=lambda method: method != baseline)[:MOST_METHODS_BY_SITE]
    weights = results.sites.weights(dataset, metric, Summary.OVERALL)
    rows = [
        [
            words(site),
            percent(weight),
            *(score_entry(results, dataset, m, site, metric) for m in methods),
        ]
        for site, weight in sorted(weights.items(), key=lambda pair: -pair[1])
    ]
    notes = ["scores.csv has every method on every site."]
    if unscored := [site for site in results.domains[dataset] if site not in weights]:
        notes.append(
            f"Only the pooled score has {listing(unscored, 6)}, which cannot be scored alone."
        )
    title = _title(results, dataset, metric, " by site")
    return Table(f"{slug(dataset)}-sites", title, ["site", "weight in %", *methods], rows, notes)


def subgroup_table(results: Results, dataset: str) -> Table | None:
    """Scores each subgroup's samples together, with intervals over its patients."""
    if not results.subgroups.get(dataset):
        return None
    # Every experiment imports this module, and need not wait for pandas and SciPy.
    from histodg.analysis.case_scores import effective_count, link_interval
    from histodg.analysis.intervals import LEVEL

    metric, rows = results.main_metric, []
    measure, methods = MEASURES[metric], results.methods(dataset)[:MOST_METHODS_BY_SITE]

    def entry(method: str, tallies: list[Tally], subgroup: Subgroup) -> TableEntry:
        if (mean := results.scores(dataset, method, subgroup, metric).mean) is None:
            return score(None, measure.unit)
        variance = fmean(tally.variance(metric) for tally in tallies)
        interval = link_interval(measure, mean, variance, effective_count(tallies[0].sizes) - 1)
        return score(mean, measure.unit, interval)

    for subgroup in results.subgroups[dataset]:
        each = [[*results.pooled_tallies(dataset, m, metric, subgroup).values()] for m in methods]
        if tally := next((tallies[0] for tallies in each if tallies), None):
            scores = map(entry, methods, each, [subgroup] * len(methods))
            rows.append([words(str(subgroup)), count(tally.sizes.sum()), *scores])
    if not rows:
        return None
    note = (
        f"Each subgroup is pooled over sites. In brackets is the {LEVEL:.0%} interval for other "
        "patients. scores.csv has every method."
    )
    header = ["subgroup", plural(case(results, dataset)), *methods]
    title = _title(results, dataset, metric, " by subgroup")
    return Table(f"{slug(dataset)}-subgroups", title, header, rows, [note])


def dataset_table(results: Results, datasets: list[str], name: str, title: str) -> Table:
    columns = [(dataset, metric) for dataset in datasets for metric in results.metrics]

    def overall(method: str, metric: Metric) -> TableEntry:
        each = {dataset: results.scores(dataset, method, None, metric) for dataset in datasets}
        settled = all(is_settled(results, d, method, scores) for d, scores in each.items())
        mean = results.overall(method, metric, datasets).mean
        return number(mean, MEASURES[metric].unit, complete=settled)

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
        f"{title}: {_held_out(results)} scores{by} in {MEASURES[results.main_metric].unit.name}, "
        "averaged over domains",
        ["algorithm", *(f"{on} {MEASURES[m].title}" for on in labels for m in results.metrics)],
        shaded(rows, _lower_is_better(results.main_metric, len(rows[0]))),
        footnotes(rows) + _not_applicable(results, datasets),
        [
            words(CHANCE),
            *(chance_entry(results, dataset, None, metric) for dataset, metric in columns),
            *(overall_chance(results, datasets, metric) for metric in results.metrics),
        ],
    )


def scores_csv(results: Results, *, with_trials: bool = False) -> str:
    """Writes every score as a fraction. What is undefined or was not measured is empty.

    An experiment's table is without `with_trials`, and without the rows that need predictions.
    """
    marked = any(mode != FINE_TUNED for mode in results.modes.values())
    first: list[Metric] = [metric for metric in ("accuracy", "f1") if metric in results.measures]
    later = [metric for metric in MEASURES if metric in results.measures and metric not in first]

    def columns(dataset: str) -> list[str | Summary | Subgroup]:
        pooled = [Summary.POOLED, *results.subgroups.get(dataset, ())] if with_trials else []
        return [*results.domains[dataset], Summary.AVERAGE, Summary.OVERALL, *pooled]

    def row(dataset: str, method: str, column: str | Summary | Subgroup) -> dict[str, Field]:
        fields: dict[str, Field] = {
            "dataset": dataset,
            "algorithm": method,
            "domain": column_name(column),
        }
        found = {m: results.scores(dataset, method, column, m) for m in results.measures}
        counted = found[(first or [results.main_metric])[0]]
        for metric in first:
            fields |= {metric: found[metric].mean, f"{metric}_se": found[metric].error}
        if with_trials:
            fields["trials"] = len(counted.by_trial)
            unfinished = "screened out" if method in results.screened_out(dataset) else "no"
            fields["complete"] = "yes" if counted.complete else unfinished
        if marked:
            fields["backbone"] = results.modes.get(dataset)
        for metric in later:
            fields |= {metric: found[metric].mean, f"{metric}_se": found[metric].error}
        if results.by_group:
            fields["by"] = results.settings.by
        main = found[results.main_metric]
        return fields | {"score": main.mean, "score_se": main.error}

    rows = [
        row(dataset, method, column)
        for dataset in results.datasets
        for method in results.methods(dataset)
        for column in columns(dataset)
    ]
    return csv_text(list(rows[0]), (list(fields.values()) for fields in rows))
