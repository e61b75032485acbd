"""The files that DVC tracks for one experiment. Imports nothing heavy: every experiment runs it."""

from pathlib import Path

from histodg._util.files import write_json, write_text
from histodg.analysis.results import Results
from histodg.analysis.summaries import Summary
from histodg.config import Metric, ReportSettings
from histodg.defaults import BLEND
from histodg.render.context import protocol_lines, redactor, warnings
from histodg.render.formats import (
    Field,
    csv_text,
    markdown_list,
    markdown_table,
    print_table,
    printable,
)
from histodg.render.scores import domain_table, scores_csv
from histodg.runs.collection import read_metrics_folder
from histodg.targets import mean_defined


def report_experiment(metrics: Path, settings: ReportSettings, cache: Path | None = None) -> None:
    """Writes the files into `metrics`. `cache` is the folder of tallies that reports share."""
    results = Results(read_metrics_folder(metrics), settings, cache=cache)
    (dataset,) = results.datasets
    tables = [domain_table(results, dataset, metric, pooled=False) for metric in results.metrics]
    notes = protocol_lines(results)
    method = results.selected_method(dataset)
    if results.blenders:
        notes.append("In summary.json, `score` is that of the blend.")
    elif method and len(results.methods(dataset)) > 1:
        notes.append(f"In summary.json, `score` is that of {method}, which validated best.")
    scores = scores_csv(results)  # before the warnings, which name the predictions it missed
    notes += [f"Warning: {warning}" for warning in warnings(results)]

    blocks = [*map(markdown_table, tables), markdown_list(map(redactor(results), notes))]
    write_text(metrics / "table.md", "\n".join(blocks))
    write_text(metrics / "table.csv", scores)
    write_text(metrics / "curves.csv", curves_csv(results, dataset))
    write_json(metrics / "summary.json", summary(results, dataset))
    for table in tables:
        print_table(table)
    print("\n".join(map(printable, notes)))


def summary(results: Results, dataset: str) -> dict[str, object]:
    """What `dvc metrics diff` and `dvc exp show` read. A score is null if there is none.

    `methods` holds the whole table, by name. The other keys are the same in every experiment on a
    dataset, so that they make one column each, and describe the `method` that validated best,
    or the blend if there is one.
    """
    method = results.selected_method(dataset) or results.methods(dataset)[0]
    if results.blenders:
        method = BLEND

    def held_out(metric: Metric, domain: str | Summary = Summary.AVERAGE) -> float | None:
        return _rounded(results.scores(dataset, method, domain, metric).mean)

    def validation(metric: Metric) -> float | None:
        return _rounded(results.validation(dataset, method, None, metric).mean)

    def row(name: str) -> dict[str, object]:
        def mean(domain: str | None) -> float | None:
            return _rounded(results.scores(dataset, name, domain, results.main_metric).mean)

        return {"score": mean(None), "held_out": {d: mean(d) for d in results.domains[dataset]}}

    figures: dict[str, object] = {"diverged_runs": len(results.diverged)}
    if "f1" in results.measures:
        by_domain = [held_out("f1", domain) for domain in results.sites.defined(dataset, "f1")]
        known = [mean for mean in by_domain if mean is not None]
        figures = {
            "accuracy": held_out("accuracy"),
            "f1": held_out("f1"),
            "worst_domain_f1": min(known, default=None) if known == by_domain else None,
            "validation_accuracy": validation("accuracy"),
            "validation_f1": validation("f1"),
            **figures,
        }
    return {
        **figures,
        **{metric: held_out(metric) for metric in results.measures if metric not in figures},
        **row(method),
        "method": method,
        "methods": {name: row(name) for name in sorted(results.methods(dataset))},
    }


def _rounded(score: float | None) -> float | None:
    return None if score is None else round(score, 6)


def curves_csv(results: Results, dataset: str) -> str:
    """Average the curves of each method's selected runs, at the steps that they all reached."""
    rows: list[list[Field]] = []
    main = results.main_metric
    shown: list[Metric] = ["f1", "accuracy", main]
    for method in sorted(results.rows(dataset).keys() - results.ensembles.keys()):
        curves = [
            {checkpoint.step: checkpoint for checkpoint in pick.record.curve}
            for domain, *_ in results.folds(dataset).values()
            for pick in results.picks(dataset, method, domain, main).values()
        ]
        for step in sorted(set.intersection(*map(set, curves)) if curves else ()):
            points = [curve[step] for curve in curves]
            f1, accuracy, score = (
                mean_defined(results.validated(dataset, point, metric) for point in points)
                for metric in shown
            )
            loss = mean_defined(point.validation_loss for point in points)
            trained = mean_defined(point.losses.get("loss") for point in points)
            rows.append([method, step, f1, accuracy, loss, score, trained])
    names = "f1", "accuracy", "loss", "score"
    return csv_text(
        ["algorithm", "step", *(f"validation_{name}" for name in names), "training_loss"], rows
    )
