"""`histodg predict`, from its arguments to its files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from histodg._util.options import require_declared
from histodg._util.outputs import require_writable
from histodg._util.progress import counted
from histodg.deploy.arrival import Arrival, judge_patches
from histodg.deploy.card import read_card
from histodg.deploy.model import Model, as_model
from histodg.deploy.prediction.feature_files import (
    feature_targets,
    predict_features,
    slides_of_features,
)
from histodg.deploy.prediction.options import PredictOptions
from histodg.deploy.prediction.patches import PatchReader, predict_patches
from histodg.deploy.prediction.reading import samples_for
from histodg.deploy.prediction.slide_batch import predict_slides
from histodg.deploy.prediction.slide_results import slide_inputs, slide_targets, table_target
from histodg.deploy.tables import write_csv
from histodg.errors import UserError
from histodg.sources.reader import Input, SampleTable
from histodg.workspace import Workspace

MOST_FILES_NAMED = 3


@dataclass(frozen=True)
class Prediction:
    """A model's answers, and the files that they were written to."""

    table: pd.DataFrame
    """A row a patch, a tile with the name of its `slide`, or a slide if the model scores those."""
    files: list[Path]
    notice: str
    arrival: Arrival | None = None
    """Whether the input is unlike the training data."""
    slides: pd.DataFrame | None = None
    """The summary, with a row a slide."""

    def __str__(self) -> str:
        answers = (
            self.table["risk_group"] + " risk"
            if "risk_group" in self.table
            else self.table["prediction"]
        )
        if pd.api.types.is_numeric_dtype(answers):
            lines = [
                f"{counted(len(answers), 'value')}, from {answers.min():.4g} to {answers.max():.4g}"
            ]
        else:
            lines = [", ".join(f"{n:,} {name}" for name, n in answers.value_counts().items())]
        if self.arrival:
            lines.append(str(self.arrival))
        if self.files:
            names = ", ".join(map(str, self.files[:MOST_FILES_NAMED]))
            if (more := len(self.files) - MOST_FILES_NAMED) > 0:
                names += f" and {counted(more, 'more file')}"
            lines.append(f"Wrote {names}.")
        return "\n".join([*lines, self.notice])


def predict(
    workspace: Workspace | None,
    model: Model | Path | str,
    source: Input,
    *,
    out: Path | str | None = None,
    force: bool = False,
    default_in: Path | None = None,
    **options: Unpack[PredictOptions],
) -> Prediction:
    """Scores patches, slides or feature files.

    The workspace lends its plug-ins. Without `out`, results go to `predictions.csv` or
    `predictions/` in `default_in`, or nowhere.
    """
    require_declared(options, PredictOptions)
    reading: dict[str, Any] = dict(options)
    patch_mpp, slides = reading.pop("patch_mpp", None), reading.pop("slides", None)
    resize, mpp = bool(reading.pop("resize", False)), reading.get("mpp")
    card = model.card if isinstance(model, Model) else read_card(model)
    card.with_scale(patch_mpp)  # It refuses a contradiction, before anything is read.
    command = ("histodg", "predict", "MODEL" if isinstance(model, Model) else str(model))
    with samples_for(card, source, command, reading, labelled=False) as (request, samples):
        if request.bits and samples.kind != "patches":
            raise UserError("--bits is only for patches. Leave it out.")
        if slides is not None and samples.kind != "bags":
            raise UserError("--slides is only for feature files. Leave it out.")
        if out is None and default_in is not None:
            out = default_in / ("predictions.csv" if samples.kind == "patches" else "predictions")
        place = None if out is None else Path(out)
        targets = _targets(samples, place) if place else []
        require_writable(targets, force=force)
        loaded = as_model(model, workspace)

        if samples.kind == "patches":
            reader = PatchReader(loaded, request, samples, patch_mpp, resize)
            table, arrival = judge_patches(loaded, *predict_patches(reader))
            for target in targets:
                write_csv(table, target, force=force)
            return Prediction(table, targets, card.notice, arrival)

        inputs = slide_inputs(samples)
        if samples.kind == "bags":
            scans = {} if slides is None else slides_of_features(inputs, Path(slides))
            table, written, arrival = predict_features(
                loaded, samples.given, inputs, place, mpp=mpp, scans=scans, force=force
            )
            return Prediction(table, written, card.notice, arrival, table)

        scales = {"mpp": mpp, "patch_mpp": patch_mpp, "min_tissue": reading.get("min_tissue")}
        scored = predict_slides(loaded, samples.given, inputs, place, force=force, **scales)
        return Prediction(scored.table, scored.files, card.notice, scored.arrival, scored.summary)


def _targets(samples: SampleTable, out: Path) -> list[Path]:
    """List every file that may be written."""
    if samples.kind == "patches":
        return table_target(samples.given, out / "predictions.csv" if out.is_dir() else out)
    targets = feature_targets if samples.kind == "bags" else slide_targets
    return targets(samples.given, slide_inputs(samples), out)
