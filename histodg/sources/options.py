"""The options of `histodg add`, as Python spells them. Importing this is instant."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, TypedDict

Name = str | bool | int
"""A label or a column as a table has it, such as "tumor", True or 1."""

Assignments = Mapping[str, Name] | Mapping[int, Name] | Sequence[str] | str
"""A dict, or `NAME=VALUE` as on the command line."""


class AddOptions(TypedDict, total=False):
    """The options of `Study.add`, and with `-` for `_` those of `histodg add`.

    None is the same as leaving one out. Those from `outside` on are for slides.
    """

    size: int | None
    """The stored side in pixels, needed if the images differ in size. For slides it is 224, or
    `tile` if that is smaller."""
    positive: Name | None
    """Which of two classes F1 and sensitivity are of. It is needed unless one has a name such as
    `tumor`, `mitosis`, `positive` or `1`. With more classes, scores are averaged over them."""
    mpp: float | None
    """The µm/px to bring all to; for slides 0.5. Patches with an `mpp` column are cropped about
    their centres, by default to the widest field that all cover, at their coarsest scale."""
    group_pattern: str | None
    """A regular expression whose first `(...)` in a file's name is the group, as in `^([^_]+)_`."""
    column: Assignments | None
    """For a role, its column, its folder level, or a template such as `{site}_{id}.png`. The roles
    are `path`, `domain`, `label`, `group`, `mpp`, `slide` and `annotation`. `{id:03d}` pads a
    number, `{barcode:.12}` keeps 12 characters, and `group=none` ignores such a column."""
    files: str | Path | Sequence[str | Path] | None
    """Folders under which each file is found by its name, in any case and with or without its
    suffix. A name that is there twice is refused."""
    sheet: str | None
    """The sheet of a workbook, if several could be meant."""
    join: str | Path | None
    """A second table, matched by the slide's, the sample's or the patient's column. A file that it
    has no row for is refused."""
    join_sheet: str | None
    """The sheet of the workbook that is joined."""
    join_on: Sequence[str] | str | None
    """The column that matches the rows of both tables, or one of each, as in `PATIENT=Patient ID`
    or `{slide:.12}=PATIENT`."""
    skip_unmatched: bool
    """Leave out, and record, files that the joined table has no row for."""
    map: Assignments | None
    """The class of a label, an annotation's name or a mask's value. `exclude` leaves its samples
    out; `=exclude` does so for empty labels. `*` stands for every label that is not named."""
    bits: int | Assignments | None
    """The bits in use in 16-bit images that state none: a number, or one for each domain or folder,
    as in `{"site_a": 12}`. It is needed if an image has no value above 16,383."""
    skip_unreadable: bool
    """Leave out, and record, files and tiles that are missing or cannot be read."""
    skip_conflicts: bool
    """Leave out every copy of a sample that has two labels, domains or patients."""
    allow_missing_class: bool
    """Accept a domain that lacks a class."""
    allow_shared_groups: bool
    """Accept one patient in two domains."""
    synthetic: bool
    """Mark the data as generated, so that every report says so."""

    outside: str | None
    """The class of tissue that no annotation covers. A slide then needs no annotation file."""
    tile: int | None
    """A tile's side in pixels at `mpp`: 512, or 256 for slides with one label. Giving it makes
    small TIFFs count as slides."""
    min_tissue: float | None
    """The least share of stained pixels in a tile (0.5). Fat and grey images need 0."""
    min_annotated: float | None
    """The least share of a tile that lies in one class (0.75). It must be above 0.5."""
    max_per_slide: int | None
    """Take a repeatable random sample of this many tiles. The classes take turns, so a small region
    is kept, and the slide comes out more balanced than it is."""
    slide_mpp: float | None
    """The µm/px of slides that state none. An `mpp` column overrides it, and the slide's own."""
    origin: Literal["auto", "slide", "bounds"] | None
    """The corner that annotations count from: the whole slide's, or that of its scanned `bounds`,
    which differ in MIRAX and Leica files. `auto` is `bounds` for JSON, as QuPath writes it, and
    `slide` for XML."""
    icc: bool | None
    """Convert each slide's colours from its ICC profile to sRGB. Without it, the colours of
    scanners such as the Aperio GT 450 are not those that their viewers show."""


FOR_SLIDES = (
    *("outside", "tile", "min_tissue", "min_annotated"),
    *("max_per_slide", "slide_mpp", "origin", "icc"),
)


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")
