"""Reads the two tables of a `--join` into columns."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from histodg.errors import UserError
from histodg.sources.bags.slide_names import without_suffix
from histodg.sources.column_advice import first_full_row
from histodg.sources.columns import (
    FILE_COLUMNS,
    PATCH_COLUMNS,
    PATIENT_NAMES,
    SAMPLE_NAMES,
    SLIDE_NAMES,
    Template,
    column_key,
)
from histodg.sources.entry import bullets
from histodg.sources.labels import is_missing
from histodg.sources.names import match_key
from histodg.sources.table import Read, is_comment, is_filler, possible_headers, sheet_name

FILE_NAMES = " ".join(FILE_COLUMNS["path"]).split()
ID_NAMES = ((*SLIDE_NAMES, "file", "filename"), SAMPLE_NAMES, PATIENT_NAMES)
"""The names of the columns that identify a slide, a sample and a patient."""
AMBIGUOUS_ID_NAMES = ("group", "groupid", "id")
"""These may identify a patient, or else a treatment or a row."""
_KNOWN = {*FILE_NAMES, *SAMPLE_NAMES, *AMBIGUOUS_ID_NAMES} | {
    name for lines in PATCH_COLUMNS.values() for line in lines for name in line.split()
}


@dataclass(frozen=True)
class JoinOptions:
    """What the user said of how two tables belong together."""

    on: Sequence[str]
    """Each is COLUMN, or FIRST=SECOND where the tables name it differently."""
    columns: Mapping[str, str]
    group_pattern: str | None
    skip_unmatched: bool
    labelled: bool


@dataclass(frozen=True)
class JoinColumn:
    name: str
    cells: list[str]

    def keys(self) -> list[str]:
        return [cell_key(cell) for cell in self.cells]


@dataclass(frozen=True)
class JoinTable:
    file: str
    sheet: str
    header_row: int
    header: list[str]
    rows: list[tuple[int, list[str]]]

    @property
    def title(self) -> str:
        return f"{self.file} (sheet {self.sheet!r})" if self.sheet else self.file

    def column(self, place: int) -> JoinColumn:
        return JoinColumn(self.header[place], [cells[place] for _, cells in self.rows])

    def columns_among(self, names: Sequence[str]) -> list[JoinColumn]:
        return [self.column(at) for at, name in enumerate(self.header) if column_key(name) in names]

    def filled(self, value: str) -> JoinColumn | None:
        """Return the column that a name or a template gives, if the table has its parts."""
        try:
            template = Template.parse(value, self.header)
            return JoinColumn(value, [template.fill(cells) for _, cells in self.rows])
        except KeyError:
            return None
        except ValueError as problem:
            raise UserError(f"{self.title}: {problem}.") from None

    def files(self, columns: Mapping[str, str]) -> JoinColumn | None:
        """Return the column that names the files, if this table has it."""
        if named := columns.get("path") or columns.get("slide"):
            return self.filled(named)
        return next(iter(self.columns_among(FILE_NAMES)), None)


def named_columns(options: JoinOptions) -> set[str]:
    sides = [side for pair in options.on for side in pair.split("=")]
    texts = [*options.columns.values(), *sides]
    parts = [part for text in texts for part in re.findall(r"\{([^{}:]+)", text)]
    return {column_key(name) for name in (*texts, *parts)} - {""}


def read_tables(path: Path, ways: Sequence[Read], named: set[str]) -> list[JoinTable]:
    """Read each sheet, or the text. The header is the row with the most names that are known."""
    by_sheet = defaultdict(list)
    for read in ways:
        by_sheet[sheet_name(read)].append(read)

    def fit(candidate: tuple[int, list[str], Read]) -> tuple[bool, int, int]:
        number, cells, _ = candidate
        known = sum(column_key(cell) in _KNOWN or column_key(cell) in named for cell in cells)
        # A title may be a known name too, but it is alone in its row.
        plain = known > 0 and not is_comment(cells) and len(set(cells) - {""}) > 1
        return plain, known, -number

    tables = []
    for sheet, readings in by_sheet.items():
        usual = first_full_row(readings)
        rows = [(n, cells, read) for read in readings for n, cells in possible_headers(read())]
        best = max([usual, *rows], key=fit)
        row, header, read = best if fit(best)[0] else usual
        body = [
            (number, cells + [""] * (len(header) - len(cells)))
            for number, cells in read()
            if number > row and not is_filler(cells) and cells != header
        ]
        if body:
            tables.append(JoinTable(str(path), sheet, row, header, body))
    if not tables:
        raise UserError(f"{path} has no rows below a header, so there is nothing to join.")
    return tables


def require_regular(table: JoinTable) -> None:
    width = len(table.header)
    if long := [f"row {n}: {len(cells)} cells" for n, cells in table.rows if any(cells[width:])]:
        raise UserError(
            f"{table.title} has more cells than its header's {width}:{bullets(long)}"
            "Quote a value that holds the delimiter."
        )


def cell_key(cell: str) -> str:
    return "" if is_missing(cell, "part") else match_key(without_suffix(cell))
