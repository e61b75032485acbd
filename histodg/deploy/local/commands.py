"""`histodg evaluate` and `histodg calibrate`, from their arguments to their files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack, get_args

import pandas as pd

from histodg._util.options import require_declared
from histodg._util.outputs import output_lock, require_writable, write_output
from histodg.deploy.local.calibration import Calibrated, calibrate_on, check_target
from histodg.deploy.local.evaluation import Findings, findings_of
from histodg.deploy.local.options import CalibrateOptions, EvaluateOptions, Unit
from histodg.deploy.local.page import headlines, page, score_tables
from histodg.deploy.local.reading import Input, scored_cases
from histodg.deploy.model import Model, as_model
from histodg.deploy.overlap import find_overlap, record_calibration
from histodg.deploy.tables import write_csv
from histodg.errors import UserError, unknown
from histodg.render.formats import printable, records, text_table
from histodg.render.pages import RowKeys
from histodg.workspace import Workspace

EVALUATION_FILES = ("evaluation.html", "scores.csv", "predictions.csv", "keys.csv")


@dataclass(frozen=True)
class Evaluation:
    """A model's scores on labelled cases, and the files that hold them."""

    findings: Findings
    files: list[Path]

    @property
    def scores(self) -> pd.DataFrame:
        return self.findings.scores

    @property
    def predictions(self) -> pd.DataFrame:
        return self.findings.predictions

    @property
    def warnings(self) -> list[str]:
        return self.findings.warnings

    def to_dict(self) -> dict[str, Any]:
        """Returns what `histodg evaluate --json` prints. It names no patient."""
        return {
            "model": self.findings.card.title,
            "scores": records(self.scores),
            "text": headlines(self.findings),
            "warnings": self.warnings,
            "files": [str(file) for file in self.files],
            "notice": self.findings.card.notice,
        }

    def __str__(self) -> str:
        lines = [text_table(table) for table in score_tables(self.findings)]
        lines += headlines(self.findings)
        lines += [f"warning: {printable(warning)}" for warning in self.warnings]
        if self.files:
            lines.append(f"Wrote {', '.join(map(str, self.files))}.")
            lines.append("The last two name patients and files, so keep them in the lab.")
        return "\n".join([*lines, self.findings.card.notice])


def evaluate(
    workspace: Workspace | None,
    model: Model | Path | str,
    source: Input,
    *,
    out: Path | str | None = None,
    force: bool = False,
    **options: Unpack[EvaluateOptions],
) -> Evaluation:
    """Scores labelled cases, and writes files only into a folder `out`.

    The workspace lends its plug-ins, and what it knows of the model's training data.
    """
    require_declared(options, EvaluateOptions)
    reading: dict[str, Any] = dict(options)
    by, subgroup = reading.pop("by", None) or "sample", reading.pop("subgroup", None)
    if by not in get_args(Unit):
        raise unknown("value of --by,", by, get_args(Unit))
    columns = [subgroup] if isinstance(subgroup, str) else list(subgroup or ())
    unit_factor = reading.pop("unit_factor", None)
    files = [] if out is None else [Path(out) / name for name in EVALUATION_FILES]
    loaded = as_model(model, workspace)
    workspace = workspace or _workspace_around(loaded)
    _keep_inputs(files, loaded.path, source)
    require_writable(files, force=force)
    command = _command("evaluate", model)
    with scored_cases(loaded, source, command, reading, columns, unit_factor) as (cases, image_of):
        overlap = find_overlap(loaded.card, cases.table, workspace)
        findings = findings_of(loaded, cases, image_of, overlap, by != "sample", columns)
    if files:
        page_file, scores_file, predictions_file, keys_file = files
        keys = RowKeys()
        with output_lock(page_file):  # A page must never lie beside another evaluation's keys.
            write_output(page_file, page(findings, keys), force=force)
            write_output(keys_file, keys.csv(), force=force)
            write_csv(findings.scores, scores_file, force=force)
            write_csv(findings.predictions, predictions_file, force=force)
    return Evaluation(findings, files)


def calibrate(
    workspace: Workspace | None,
    model: Model | Path | str,
    source: Input,
    *,
    out: Path | str | None = None,
    force: bool = False,
    **options: Unpack[CalibrateOptions],
) -> Calibrated:
    """Makes a copy of the model for one site, and saves it to any `out`."""
    require_declared(options, CalibrateOptions)
    reading: dict[str, Any] = dict(options)
    sensitivity = reading.pop("sensitivity", None)
    files = [] if out is None else [Path(out)]
    loaded = as_model(model, workspace)
    workspace = workspace or _workspace_around(loaded)
    _keep_inputs(files, loaded.path, source)
    require_writable(files, force=force)
    check_target(loaded, sensitivity)
    with scored_cases(loaded, source, _command("calibrate", model), reading) as (cases, _):
        calibrated = calibrate_on(loaded, cases, sensitivity, workspace)
    for file in files:
        calibrated.model.save(file, force=force)
    record_calibration(calibrated.model.card, cases.table, workspace)
    return calibrated


def _workspace_around(model: Model) -> Workspace | None:
    """Finds the workspace that holds the model's file, for its cases and never for its plug-ins."""
    return Workspace.around(model.path) if model.path else None


def _keep_inputs(files: list[Path], *inputs: object) -> None:
    """Refuses to write over an input, also under --force or through a link."""
    given = [Path(path) for path in inputs if isinstance(path, str | Path)]
    for file in filter(Path.exists, files):
        if any(path.exists() and file.samefile(path) for path in given):
            raise UserError(f"A result would replace {file} itself. Choose another --out.")


def _command(name: str, model: Model | Path | str) -> list[str]:
    return ["histodg", name, "MODEL" if isinstance(model, Model) else str(model)]
