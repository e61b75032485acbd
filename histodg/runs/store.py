"""Finished runs and checkpoints by key, outside DVC's outputs, which a failed stage loses."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout
from pydantic import ValidationError

from histodg._util.files import atomic_directory
from histodg.config import Metric, Settings
from histodg.errors import DamagedFile, UserError
from histodg.runs.integrity import file_is_whole
from histodg.runs.record import Plan, RunRecord
from histodg.runs.spec import RunSpec
from histodg.workspace import Workspace

if TYPE_CHECKING:
    import pandas as pd

RECORD_FORMAT: int = RunRecord.model_fields["format"].default


def parse_record(content: bytes, origin: str) -> RunRecord | None:
    """Returns None for a damaged record, and refuses one that a later release wrote."""
    # In one pass, which counts with thousands of records. The second only tells the two apart.
    with suppress(ValidationError):
        record = RunRecord.model_validate_json(content)
        if "format" in record.model_fields_set and record.format <= RECORD_FORMAT:
            return record
    try:
        return RunRecord.parse(content, origin)
    except DamagedFile:
        return None


@dataclass(frozen=True)
class Needs:
    """What settings ask of a finished run beyond its key. One that lacks it is trained again."""

    weights: bool = False
    metric: Metric = "f1"
    """The measure that selects."""

    @classmethod
    def of(cls, settings: Settings) -> "Needs":
        return cls(settings.train.keep_weights, settings.report.selection_metric)

    def can_select(self, record: RunRecord) -> bool:
        return self.metric in record.measures or not record.checkpoints


@dataclass(frozen=True)
class StoredRun:
    """The folder of one run. The record is written last, and is what makes the run finished."""

    folder: Path

    @classmethod
    def of(cls, workspace: Workspace, key: str) -> "StoredRun":
        return cls(workspace.local / "runs" / key)

    @property
    def record(self) -> Path:
        return self.folder / "record.json"

    @property
    def predictions(self) -> Path:
        return self.folder / "predictions.parquet"

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint.pt"

    @property
    def weights(self) -> Path:
        """The weights at the record's `chosen_step`."""
        return self.folder / "weights.safetensors"

    def weights_at(self, record: RunRecord, step: int) -> Path:
        """Returns the file of a step's weights. They are kept for the best step by each measure."""
        chosen = step == record.chosen_step
        return self.weights if chosen else self.folder / f"weights-step{step}.safetensors"

    @property
    def adopted(self) -> Path:
        """Marks a run that was finished elsewhere, and whose predictions may not have come."""
        return self.folder / "adopted"

    def content(self) -> bytes | None:
        """Returns the record's unchecked text, if the rest of the run is in order."""
        try:
            awaited = not self.predictions.is_file() and self.adopted.is_file()
            if not (awaited or file_is_whole(self.predictions)):
                return None
            return self.record.read_bytes()
        except OSError:
            return None

    def finished(self) -> RunRecord | None:
        """Returns the record. Damaged files give None too, so that the run is trained again."""
        content = self.content()
        return None if content is None else parse_record(content, str(self.record))

    def is_done(self, needs: Needs) -> bool:
        if (record := self.finished()) is None or not needs.can_select(record):
            return False
        if not needs.weights or record.chosen_step is None:
            return True
        # Format 1 kept the weights of the best F1 alone. Only a final fit must have the others.
        best = None if record.format == 1 and record.spec.held_out else record.best(needs.metric)
        return self.weights_at(record, best.step if best else record.chosen_step).is_file()

    def read_predictions(self) -> "pd.DataFrame":
        """Reads the predictions. Damage that only decoding shows marks the run as unfinished."""
        from histodg.runs.predictions import read_predictions

        try:
            return read_predictions(self.predictions)
        except DamagedFile:
            with suppress(OSError):
                self.predictions.replace(self.predictions.with_suffix(".damaged"))
            raise

    def is_claimed(self) -> bool:
        if not (self.folder / "lock").exists():
            return False
        try:
            with FileLock(self.folder / "lock", blocking=False):
                return False
        except Timeout:
            return True

    @contextmanager
    def claim(self) -> Iterator[bool]:
        """Yield whether this process now has the run. A killed holder's claim ends with it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / "lock")
        try:
            # Long enough to outlast the glance of `is_claimed`.
            lock.acquire(timeout=0.1)
        except Timeout:
            yield False
            return
        try:
            for leftover in self.folder.glob(".*.partial"):
                leftover.unlink()
            yield True
        finally:
            lock.release()


def stored_keys(workspace: Workspace) -> list[str]:
    """Returns the keys of all runs in the store, finished or not."""
    return sorted(folder.name for folder in (workspace.local / "runs").glob("*"))


def export_runs(
    workspace: Workspace, specs: Sequence[RunSpec], reasons: Mapping[str, str] | None = None
) -> None:
    """Copies these runs, and no others, from the store to metrics/.

    `reasons` says why each method that was left out is not applicable.
    """
    reasons, runs = dict(reasons or {}), {spec.name: spec.key for spec in specs}
    export_plan(workspace, Plan(runs=runs, not_applicable=list(reasons), reasons=reasons))


def export_plan(workspace: Workspace, plan: Plan) -> None:
    with (
        atomic_directory(workspace.metrics / "runs") as records,
        atomic_directory(workspace.metrics / "predictions") as predictions,
    ):
        for name, key in plan.runs.items():
            run = StoredRun.of(workspace, key)
            if run.finished() is None:
                raise UserError(f"The run {name} is not finished. Run the stage again.")
            for source, copy in [
                (run.record, records / f"{name}.json"),
                (run.predictions, predictions / f"{name}.parquet"),
            ]:
                if source.is_file():
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(source, copy)
        plan.write(records / "plan.json")
