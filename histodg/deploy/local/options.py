"""How `evaluate` and `calibrate` read their input, as Python spells it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypedDict

from histodg.sources.options import Assignments

Unit = Literal["sample", "group", "patient"]
"""What counts once in a score. A patient is a group."""


class ReadingOptions(TypedDict, total=False):
    """These are the options of `add` that the model does not decide. None leaves one out."""

    mpp: float | None
    """This is the input's own µm/px, where it states none."""
    patch_mpp: float | None
    resize: bool
    """This takes each patch of unknown scale to show as much tissue as a training patch."""
    group_pattern: str | None
    column: Assignments | None
    files: str | Path | Sequence[str | Path] | None
    sheet: str | None
    join: str | Path | None
    join_sheet: str | None
    join_on: Sequence[str] | str | None
    skip_unmatched: bool
    map: Assignments | None
    bits: int | Assignments | None
    skip_unreadable: bool
    skip_conflicts: bool

    outside: str | None
    min_tissue: float | None
    min_annotated: float | None
    max_per_slide: int | None
    slide_mpp: float | None
    origin: Literal["auto", "slide", "bounds"] | None
