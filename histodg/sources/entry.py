"""One line of a dataset's listing, and messages about many of them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

LISTED = 10
"""The most lines that a message lists one by one."""
EXAMPLES = 3
"""The lines that stand for each kind of problem in a longer list."""

_PARTICULARS = re.compile(r"""'[^']*'|"[^"]*"|\S*[\d/.]\S*""")
"""Quoted values, numbers and file names, in which problems of one kind differ."""


@dataclass(slots=True)
class Entry:
    """One labelled piece of raw data, and where it lies. A dataset's listing has a line each."""

    path: str
    """The path has forward slashes, and is absolute or starts at the source's folder."""
    domain: str
    label: str = ""
    """Empty for a slide, whose labels are in its annotation file."""
    group: str = ""
    mpp: float | None = None
    row: int = 0
    """The manifest's row as a spreadsheet numbers it, the bundle's from 1, or 0."""
    sha256: str = ""
    centre: tuple[int, int] | None = None
    annotation: str = ""
    annotation_sha256: str = ""
    column: str = ""
    """Where `path` is a bundle of many images, the column that holds them."""
    member: str = ""
    """The image's own name in its bundle, if it has one."""
    bits: int = 0
    """How many bits of a 16-bit image are in use, if not all."""
    slide: str = ""
    """Where a whole slide is the sample: its name, without the file's suffix."""
    fold: str = ""
    """The fold that the table gives it, as in "fold 2"."""
    other: dict[str, str] | None = None
    """The row's cells that have no role, by their columns. Reports make subgroups of them."""

    @property
    def name(self) -> str:
        """The sample's path, as if a bundle were a folder."""
        return f"{self.path}/{self.member or self.row}" if self.column else self.path

    @property
    def where(self) -> str:
        place = f"{self.path}/{self.member}" if self.member else self.path
        return f"row {self.row}, {place}" if self.row else place


def indented(lines: Sequence[str], most: int = LISTED) -> str:
    """Lay out the first lines of a list, to go between a message's cause and its remedy."""
    shown = list(lines[:most])
    if len(lines) > most:
        shown.append(f"and {len(lines) - most:,} more")
    return "".join(f"\n  {line}" for line in shown) + "\n"


def bullets(lines: Sequence[str], most: int = LISTED) -> str:
    """Lay out problems of the form "where: why". Past `most`, a few stand for each kind.

    A long run of one problem would otherwise hide the others.
    """
    if len(lines) <= most:
        return indented(lines, most)
    by_kind = defaultdict(list)
    for line in lines:
        by_kind[_PARTICULARS.sub("", line.partition(": ")[2])].append(line)
    kinds = list(by_kind.values())
    each = max(1, min(EXAMPLES, most // len(kinds)))
    shown = []
    for alike in kinds[:most]:
        shown += alike[:each]
        if len(alike) > each:
            shown.append(f"and {len(alike) - each:,} more of this kind")
    if others := sum(map(len, kinds[most:])):
        shown.append(f"and {others:,} more")
    return indented(shown, len(shown))
