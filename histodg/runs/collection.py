"""The runs that a report is made from, wherever they were found."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from histodg._util.stored import Stored
from histodg.errors import UserError
from histodg.runs.record import Plan, RunRecord
from histodg.workspace import Workspace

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
    """Each dataset and method has a mapping from its runs' names to their keys."""
    varied: list[str] = field(default_factory=list)
    """The settings of which it was given several values."""
    changes: Callable[[], dict[str, object]] = dict
    """Reads the settings that a preset or `-S` gave it, unless params.yaml changed them since."""
    choices: dict[str, list[object]] = field(default_factory=dict)
    """The values of each setting of which it was given several."""

    def report_changes(self) -> dict[str, object]:
        # The paper's preset keeps its measure under `defaults`.
        sections = "report.", "defaults.report"
        return {name: value for name, value in self.changes().items() if name.startswith(sections)}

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
    """This says why a method is not applicable to a dataset, in words that follow its name."""
    screened_out: dict[str, list[str]] = field(default_factory=dict)
    """Screening dropped these methods of each dataset. Their further runs are not `missing`."""
    batches: list[Batch] = field(default_factory=list)
    """The latest first. Empty if the order of the runs is not known."""
    mixed: dict[str, str] = field(default_factory=dict)
    """This says how a dataset's runs differ, if they were mixed. It then gets no verdict."""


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


class Forgotten(Stored):
    format: int = 1
    times: dict[str, float] = {}
    """When each run was forgotten, by its key."""

    def in_force(self, batches: Iterable[Batch]) -> set[str]:
        """The keys that are still forgotten. Asking for a run again brings it back."""
        again = {
            key
            for batch in batches
            for key in batch.keys
            if key in self.times and batch.time > self.times[key]
        }
        return self.times.keys() - again


def read_forgotten(workspace: Workspace) -> Forgotten:
    path = _path(workspace)
    return Forgotten.read(path) if path.is_file() else Forgotten()


@contextmanager
def editing_forgotten(workspace: Workspace) -> Iterator[Forgotten]:
    """Yield the list, and save it if the block succeeds."""
    workspace.local.mkdir(exist_ok=True)
    with FileLock(workspace.local / "forgotten.lock"):
        forgotten = read_forgotten(workspace)
        yield forgotten
        forgotten.write(_path(workspace))


def _path(workspace: Workspace) -> Path:
    return workspace.local / "forgotten.json"
