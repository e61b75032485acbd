"""Declares the options of `histodg evaluate` and `histodg calibrate`. Importing this is instant."""

from typing import Annotated, Literal

from histodg._util.options import Flag, Names
from histodg.deploy.prediction.options import ScaleOptions
from histodg.sources.options import FileOptions, LabelOptions, TileOptions

Unit = Literal["sample", "group", "patient"]
"""A unit is what counts once in a score. A patient is a group."""


class ReadingOptions(ScaleOptions, FileOptions, LabelOptions, TileOptions, total=False):
    """These options read labelled cases for a model. None is the same as leaving one out."""


class EvaluateOptions(ReadingOptions, total=False):
    """These are the options of `Study.evaluate`, `Model.evaluate` and `histodg evaluate`."""

    by: Unit | None
    """Score each patch or slide, which is the default, or each patient once."""
    subgroup: Annotated[Names | None, Flag("COLUMN")]
    """Also score each value of this column of the table. Repeatable."""
    unit_factor: Annotated[float | None, Flag("FACTOR")]
    """Multiply the times or values by this, to bring them into the unit of training: 30.44 turns
    months into days. 1 says that they are in that unit, however different they look."""


class CalibrateOptions(ReadingOptions, total=False):
    """These are the options of `Study.calibrate`, `Model.calibrate` and `histodg calibrate`."""

    sensitivity: Annotated[float | None, Flag("SHARE")]
    """Set the threshold for this least sensitivity on new patients, with 95% confidence. 0.9 takes
    29 positive patients, and 0.95 takes 59. Default: the best balanced accuracy."""
