"""Declares the options of `histodg predict`. Importing this is instant."""

from pathlib import Path
from typing import Annotated, TypedDict

from histodg._util.options import Flag
from histodg.sources.options import FileOptions


class ExportOptions(TypedDict, total=False):
    """This is the option of `Study.export`, `Model.export` and `histodg export`."""

    patch_mpp: Annotated[float | None, Flag("UM")]
    """Give the µm/px of the training patches, if the model lacks it."""


class ScaleOptions(ExportOptions, total=False):
    """These options bring an input to the scale of a model's training patches."""

    mpp: Annotated[float | None, Flag("UM")]
    """Give the input's µm/px, if its files state none."""
    resize: bool
    """Take each patch of unknown scale to show as much tissue as a training patch."""


class PredictOptions(ScaleOptions, FileOptions, total=False):
    """These are the options of `Study.predict` and, with `-` for `_`, of `histodg predict`."""

    min_tissue: Annotated[float | None, Flag("SHARE", 0, 1)]
    """Score a tile if this share of it is tissue. Default: 0.5, or a slide-level model's own.
    Giving it makes ordinary images count as slides."""
    slides: Annotated[str | Path | None, Flag("DIR")]
    """Give the slides that feature files were made from, to place their maps for QuPath."""
