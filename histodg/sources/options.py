"""Declares the options of `histodg add`. Importing this is instant."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal, TypedDict

from histodg._util.options import Flag
from histodg.sources.limits import COARSEST_MPP, FINEST_MPP

Name = str | bool | int
"""A label or a column as a table has it, such as "tumor", True or 1."""

Assignments = Mapping[str, Name] | Mapping[int, Name] | Sequence[str] | str
"""A dict, or `NAME=VALUE` as on the command line."""

_PIXELS = Flag("PX", 8, 4096)
_SCALE = Flag("UM", FINEST_MPP, COARSEST_MPP)
_SHARE = Flag("SHARE", 0, 1)


class FileOptions(TypedDict, total=False):
    """These options find and read the files of a source, with or without labels."""

    column: Annotated[Assignments | None, Flag("ROLE=VALUE")]
    """Name the column that holds a role, as in `label=diagnosis`, or give a template such as
    `'path={site}_{id}.png'`. Repeatable.

    The roles are `path`, `domain`, `label`, `group`, `mpp`, `slide`, `annotation` and `fold`. In
    place of `label`, a number has `value`, and survival has `time` and `event`. A number names a
    folder level. `{id:03d}` pads a number, and `{barcode:.12}` keeps 12 characters. `group=none`
    ignores such a column, and `domain=none` makes one site of all samples."""
    files: Annotated[str | Path | Sequence[str | Path] | None, Flag("DIR")]
    """Find the table's files by name, anywhere under this folder. Repeatable.

    A name matches in any case, with or without its suffix. One that is there twice is refused."""
    sheet: Annotated[str | None, Flag("NAME")]
    """Read this sheet of a workbook, if several could be meant."""
    bits: Annotated[int | Assignments | None, Flag("[NAME=]N")]
    """Give the bits that 16-bit patches use, such as 12, or `site_a=12` for one domain or folder.
    Repeatable.

    It is needed if an image states none and has no value above 16,383."""


class LabelOptions(TypedDict, total=False):
    """These options give each sample its label and its patient."""

    group_pattern: Annotated[str | None, Flag("REGEX")]
    """Find the patient in each file's name, by the first `(...)`, as in `'^([^_]+)_'`."""
    join: Annotated[str | Path | None, Flag("TABLE")]
    """Take more columns from a second table, such as the patients'.

    Rows are matched by the slide's, the sample's or the patient's column. A file that the second
    table has no row for is refused."""
    join_sheet: Annotated[str | None, Flag("NAME")]
    """Read this sheet of the workbook that is joined."""
    join_on: Annotated[Sequence[str] | str | None, Flag("COLUMN[=COLUMN]")]
    """Match the rows of both tables by this column, or by one of each, as in
    `'PATIENT=Patient ID'` or `'{slide:.12}=PATIENT'`. Repeatable."""
    skip_unmatched: bool
    """Leave out, and record, files that the joined table has no row for."""
    map: Annotated[Assignments | None, Flag("NAME=CLASS")]
    """Give a label, annotation name or mask value a class. `NAME=exclude` leaves it out, and
    `NAME=ignore` treats an outline as never drawn. Repeatable.

    `=exclude` leaves out empty cells, and `*` stands for every label that is not named. For
    survival, the event column's codes are mapped to `event` and `censored`."""
    skip_unreadable: bool
    """Leave out, and record, files and tiles that are missing or cannot be read."""
    skip_conflicts: bool
    """Leave out every copy of a sample that has two labels, domains, patients or folds."""


class TileOptions(TypedDict, total=False):
    """These options say which tiles are taken from a slide."""

    outside: Annotated[str | None, Flag("CLASS")]
    """Slides: give this class to tissue that no annotation covers.

    A slide then needs no annotation file."""
    min_tissue: Annotated[float | None, _SHARE]
    """Slides: keep a tile if this share of it is tissue. Default: 0.5.

    Fat and grey images need 0."""
    min_annotated: Annotated[float | None, _SHARE]
    """Slides: keep a tile if this share of it lies in one class. Default: 0.75.

    It must be above 0.5."""
    max_per_slide: Annotated[int | None, Flag("N", 1)]
    """Slides: take at most this many tiles from each.

    The sample is random and repeatable. The classes take turns, so a small region is kept, and the
    slide comes out more balanced than it is."""
    slide_mpp: Annotated[float | None, _SCALE]
    """Slides: give the µm/px of those that state none.

    An `mpp` column overrides it, and so does the slide's own."""
    origin: Literal["auto", "slide", "bounds"] | None
    """Slides: count outlines from the corner of the slide, or of its scanned area.

    The two differ in MIRAX and Leica files. `auto` is `bounds` for JSON, as QuPath writes it, and
    `slide` for XML."""


class DatasetOptions(TypedDict, total=False):
    """These options describe a new dataset. Where cases are scored, the model decides them."""

    size: Annotated[int | None, _PIXELS]
    """Store patches with this side. It is needed if they differ in size.

    For slides it is 224, or `tile` if that is smaller."""
    positive: Annotated[Name | None, Flag("CLASS")]
    """Name the one of two classes to detect, for F1 and sensitivity.

    It is needed unless one has a name such as `tumor`, `mitosis`, `positive` or `1`. With more
    classes, scores are averaged over them."""
    order: Annotated[Sequence[Name] | str | None, Flag("GRADES")]
    """Treat the labels as grades in this order, from the lowest, as in `G1,G2,G3`.

    They are matched whatever their case and spacing. A label that is not among them is refused."""
    mpp: Annotated[float | None, _SCALE]
    """Resample everything to this µm/px. Default for slides: 0.5.

    Patches with an `mpp` column are cropped about their centres, by default to the widest field
    that all cover, at their coarsest scale."""
    allow_missing_class: bool
    """Hold out each of up to 8 domains in turn, although some lack a class.

    It also accepts a domain that seems to have another name for a class."""
    allow_shared_groups: bool
    """Accept one patient's or slide's name in two domains."""
    synthetic: bool
    """Mark the data as generated, so that every report says so."""


class AddOptions(FileOptions, DatasetOptions, LabelOptions, TileOptions, total=False):
    """These are the options of `Study.add` and, with `-` for `_`, of `histodg add`.

    None is the same as leaving one out.
    """

    tile: Annotated[int | None, _PIXELS]
    """Slides: cut tiles with this side. Default: 512, or 256 without annotations.

    The side is in pixels at `mpp`. Giving it makes small TIFFs count as slides."""
    icc: bool | None
    """Slides: convert colours from each slide's ICC profile to sRGB.

    Without it, the colours of scanners such as the Aperio GT 450 are not those that their viewers
    show."""


FOR_SLIDES = (
    *("outside", "tile", "min_tissue", "min_annotated"),
    *("max_per_slide", "slide_mpp", "origin", "icc"),
)
