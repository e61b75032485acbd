"""Sets `histodg auto` beside ERM and the plain probe, on public cohorts.

    python -m benchmarks.auto DATA --keep FOLDER

DATA holds the cohorts that docs/figures.md describes. Each task gets a workspace in FOLDER, and the
same command continues there. The minutes are those of the command that made the workspace.
"""

import argparse
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss

from histodg import Study
from histodg.analysis.recalibration import with_common_shares
from histodg.analysis.results import Results
from histodg.targets import Classes

ROWS = {"ERM": "ERM", "Probe": "Probe", "auto": "Blend"}
SURVIVAL = {"time": "days", "event": "died"}


@dataclass(frozen=True)
class Task:
    source: str
    options: dict[str, Any] = field(default_factory=dict)
    minutes: float | None = None


def _tcga(name: str, column: dict[str, str] | None = None, **options: str) -> tuple[str, Task]:
    """A table of TCGA is held out in its own five folds of whole sites."""
    columns = {"fold": "fold", **(column or {})}
    return name, Task(f"tcga/{name}.csv", {"column": columns, "files": "features", **options})


TASKS = dict(
    [
        _tcga("breast_lobular", positive="lobular"),
        _tcga("glioma_type", positive="GBM"),
        _tcga("stomach_msi", positive="MSI"),
        _tcga("stomach_diffuse", positive="diffuse"),
        _tcga("liver_high_grade", positive="high"),
        _tcga("liver_grade", order="G1,G2,G3,G4"),
        *(_tcga(f"{organ}_survival", SURVIVAL) for organ in ("glioma", "liver", "breast")),
        *(_tcga(f"stomach_{value}", {"value": "value"}) for value in ("leukocytes", "purity")),
        ("tcga_lung", Task("tcga_lung/manifest.csv", {"positive": "LUSC"})),
        ("colon4", Task("colon4/manifest.csv", {"positive": "carcinoma"}, 15)),
        ("tumor4", Task("tumor4/manifest.csv", {"size": 96})),
        ("amibr", Task("amibr/manifest.csv", {"positive": "atypical"})),
    ]
)


def run(name: str, task: Task, data: Path, folder: Path) -> tuple[Results, float]:
    """Runs `auto` and then plain ERM. Returns their results, and the minutes that `auto` took."""
    out, timing = folder / name, folder / f"{name}.json"
    if not timing.is_file():
        options = dict(task.options)
        if "files" in options:
            options["files"] = (data / task.source).parent / options["files"]
        started = time.monotonic()
        print(Study.auto(data / task.source, out=out, minutes=task.minutes, name=name, **options))
        timing.write_text(json.dumps((time.monotonic() - started) / 60))
    return Study(out).report(current=True).results, json.loads(timing.read_text())


def figures(results: Results, dataset: str, row: str) -> dict[str, float]:
    """Returns a row's scores, as means over its trials."""
    metric, target = results.main_metric, results.specs[dataset].data.target
    trials = []
    for picks in results.picks_by_trial(dataset, row, metric).values():
        rows = results.tallies.pooled_rows(picks)
        assert rows is not None
        truth, (predictions, target) = target.truth(rows), with_common_shares(rows, target)
        sites = [
            (score, len(own))
            for own in rows.groupby("domain").indices.values()
            if (score := target.measure(metric, truth[own], predictions[own])) is not None
        ]
        further = target.further_scores(truth, predictions)
        found = {
            "overall": results.scores(dataset, row, None, metric).mean,
            "within sites": fmean(*zip(*sites, strict=True)),
            "pooled": target.measure(metric, truth, predictions),
            "Pearson": further.get("pearson"),
        }
        if isinstance(target, Classes):
            found["balanced accuracy"] = target.measure("balanced_accuracy", truth, predictions)
            found["slope"] = further["calibration_slope"]
            # Neither the model nor the constant may know the shares of the fold that is scored.
            constant = np.empty(predictions.shape)
            for domains in results.folds(dataset).values():
                inside = rows["domain"].isin(domains).to_numpy()
                counts = np.bincount(truth[~inside], minlength=len(target.names)) + 0.5
                constant[inside] = counts / counts.sum()
            stated = log_loss(truth, target.predictions(rows))
            found["log loss"] = stated / log_loss(truth, constant)
        trials.append(found)
    return dict(pd.DataFrame(trials, dtype=float).mean())


def lines(names: list[str], data: Path, folder: Path) -> Iterator[dict[str, object]]:
    for name in names:
        results, minutes = run(name, TASKS[name], data, folder)
        found = {label: figures(results, name, row) for label, row in ROWS.items() if row != "ERM"}
        # ERM comes last and is forgotten again, so that it has no part in the blend.
        study, was_tried = Study(folder / name), "ERM" in results.rows(name)
        if not was_tried:
            study.sweep(algorithms=["ERM"], settings={"report.ensemble": None})
            results = study.report(current=True, algorithms="ERM", ensemble="none").results
            study.forget(algorithms="ERM")
        found["ERM"] = figures(results, name, "ERM")
        line: dict[str, object] = {"task": name, "measure": results.main_metric}
        for column in found["auto"]:
            scale, digits = (1, 2) if column in ("slope", "log loss") else (100, 1)
            values = [scale * found[label][column] for label in ROWS]
            line[column] = (
                "" if np.isnan(values).all() else " / ".join(f"{v:.{digits}f}" for v in values)
            )
        yield line | {"minutes": f"{minutes:.1f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--keep", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--only", nargs="+", choices=TASKS, default=list(TASKS))
    arguments = parser.parse_args()
    table = pd.DataFrame(lines(arguments.only, arguments.data.resolve(), arguments.keep.resolve()))
    print(f"Each cell gives {' / '.join(ROWS)}. Log loss is a multiple of a constant's.")
    print(table.fillna("").to_string(index=False))


if __name__ == "__main__":
    main()
