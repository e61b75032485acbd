"""The runs that a report is made from, wherever they were found."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from histodg.errors import UserError
from histodg.runs.record import Plan, RunRecord

if TYPE_CHECKING:
    import pandas as pd

LoadPredictions = Callable[[RunRecord], "pd.DataFrame | None"]


def no_predictions(record: RunRecord) -> None:
    return None


@dataclass(frozen=True)
class Batch:
    """Runs that were asked for together: by a sweep, an experiment or `dvc repro`."""

    time: float
    cells: list[dict[str, str]]
    """For each dataset and method, the key of each run by its name."""
    varied: list[str] = field(default_factory=list)
    """The settings of which it was given several values."""
    report_changes: Callable[[], dict[str, object]] = dict
    """Reads the `report` settings in which it differs from params.yaml, as a preset's do."""

    @property
    def keys(self) -> list[str]:
        return [key for cell in self.cells for key in cell.values()]


@dataclass(frozen=True)
class Gathered:
    records: list[RunRecord]
    """No two have the same `spec.key`. They may share a `spec.name`, if their settings differ."""
    missing: list[str] = field(default_factory=list)
    """The `spec.name` of each run that was planned and has no record."""
    predictions: LoadPredictions = no_predictions
    """Loads a record's predictions when asked, or gives None if they are not on this machine."""
    not_applicable: list[str] = field(default_factory=list)
    """Methods that were asked for, and cannot work with a frozen backbone."""
    reasons: dict[str, dict[str, str]] = field(default_factory=dict)
    """By dataset and method, why it is not applicable there, in words that follow its name."""
    screened_out: dict[str, list[str]] = field(default_factory=dict)
    """By dataset, the methods that screening dropped. Their further runs are not `missing`."""
    batches: list[Batch] = field(default_factory=list)
    """The latest first. Empty if the order of the runs is not known."""
    mixed: dict[str, str] = field(default_factory=dict)
    """By dataset, how its runs differ if they were mixed on request. It then gets no verdict."""


def read_metrics_folder(metrics: Path) -> Gathered:
    """Read the runs that `runs/plan.json` names. Files left by an earlier plan are ignored."""
    plan = metrics / "runs" / "plan.json"
    if not plan.is_file():
        raise UserError(f"There are no runs yet: {plan} does not exist. Run `dvc repro` first.")
    records, missing, planned = [], [], Plan.read(plan)
    for name, key in planned.runs.items():
        path = metrics / "runs" / f"{name}.json"
        if path.is_file() and (record := RunRecord.read(path)).spec.key == key:
            records.append(record)
        else:
            missing.append(name)

    def predictions(record: RunRecord) -> "pd.DataFrame | None":
        from histodg.runs.predictions import read_predictions

        path = metrics / "predictions" / f"{record.spec.name}.parquet"
        return read_predictions(path) if path.is_file() else None

    reasons = {record.spec.dataset: planned.reasons for record in records}
    return Gathered(records, missing, predictions, planned.not_applicable, reasons)
