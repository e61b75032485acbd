"""Whether new slides are unlike a model's training data, in words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import pandas as pd

from histodg._util.progress import counted
from histodg.deploy.familiarity import Distances, Judgement
from histodg.deploy.model import Model
from histodg.sources.names import recognized_group

MOST_NAMED = 5
NO_CHECK = (
    "This model lacks the check of whether its input is unlike the training data. Fit it again "
    "to add that."
)


@dataclass(frozen=True)
class Arrival:
    """How unlike the training data each slide is, and the input as a whole."""

    slides: dict[str, Judgement]
    batch: Judgement | None
    """The judgement of the whole input, or None if the model lacks the check."""
    unit: str = "slide"

    def __str__(self) -> str:
        if self.batch is None:
            return NO_CHECK
        figures = f"distance {self.batch.distance:z.1f}, limit {self.batch.limit:z.1f}"
        lines = [f"The input as a whole resembles the training data ({figures})."]
        if self.batch.unlike:
            lines = [
                f"warning: The input as a whole is unlike the training data ({figures}), so the "
                "scores may be wrong. Label some cases, and run `histodg evaluate` on them."
            ]
        if len(self.slides) > 1:
            ranked = sorted(self.slides.items(), key=lambda pair: -pair[1].distance)
            unlike = [name for name, judgement in ranked if judgement.unlike]
            named = ", ".join(unlike[:MOST_NAMED])
            if len(unlike) > MOST_NAMED:
                named += ", …"
            share = f"{len(unlike):,} of {counted(len(self.slides), self.unit)}"
            if unlike:
                share += f" ({named})"
            lines.append(f"Unlike the training data: {share}.")
        return "\n".join(lines)


def summarize(model: Model, slides: Mapping[str, Distances | None], unit: str = "slide") -> Arrival:
    """Judge each slide and all together, from the distances of their tiles or patches."""
    known = {name: distances for name, distances in slides.items() if distances is not None}
    if (limit := model.card.limit) is None or not known:
        return Arrival({}, None, unit)
    each = {name: limit.judge([distances]) for name, distances in known.items()}
    return Arrival(each, limit.judge(list(known.values())), unit)


def judge_patches(
    model: Model, table: pd.DataFrame, groups: Sequence[str]
) -> tuple[pd.DataFrame, Arrival]:
    """Add the column `unlike`, judged for each patch's patient or, if that is unknown, folder."""
    if "distance" not in table:
        return table, Arrival({}, None)
    units = pd.Series(
        group or recognized_group(path) or f"{PurePosixPath(path).parent}/"
        for path, group in zip(table["path"], groups, strict=True)
    )
    by_unit = {unit: values.to_numpy() for unit, values in table["distance"].groupby(units)}
    arrival = summarize(model, by_unit, "folder" if units.str.endswith("/").all() else "group")
    return table.assign(unlike=[arrival.slides[unit].unlike for unit in units]), arrival
