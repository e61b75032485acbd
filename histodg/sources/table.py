"""The rows of a table, however a spreadsheet or a script saved it."""

import csv
import io
import json
import math
import re
import shlex
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, time
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from histodg.errors import UserError, unknown
from histodg.sources import limits
from histodg.sources.images import Unreadable, read_file

if TYPE_CHECKING:
    import pandas as pd

Rows = Iterator[tuple[int, list[str]]]
"""Each row's number, and its cells as text. Row 0 has the names of typed columns."""
Read = Callable[[], Rows]

HEADER_ROWS = 50
"""How far down a table's header may lie, below titles and comments."""

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_PADDING = " \t\r\n\xa0\u202f\u200b\ufeff\x1a"


@dataclass(frozen=True)
class Sheet:
    """Reads one sheet of a workbook."""

    name: str
    read: Read

    def __call__(self) -> Rows:
        return self.read()


def sheet_name(read: Read) -> str:
    return read.name if isinstance(read, Sheet) else ""


def sheet_option(read: Read) -> str:
    return f"--sheet {shlex.quote(sheet_name(read))}"


def readings(path: Path, sheet: str | None = None) -> list[Read]:
    """Return each way to read a file: one a sheet, or one a delimiter. Its header decides."""
    ways = _readings(path, sheet)
    if sheet is not None and not any(map(sheet_name, ways)):
        raise UserError(f"{path} is no workbook, so it has no sheet {sheet!r}. Leave that out.")
    return ways


def _readings(path: Path, sheet: str | None) -> list[Read]:
    if _is_parquet(path):
        from histodg.sources.bundles import parquet  # pyarrow is slow to import

        return [partial(parquet.rows, path)]
    try:
        content = read_file(path, limits.MANIFEST_BYTES)
    except Unreadable as reason:
        raise UserError(f"Cannot read the table {path}: {reason}.") from None
    if content.startswith(b"PK\x03\x04"):
        sheets = _chosen_sheets(path, _sheets(path, content), sheet)
        return [Sheet(one.title, partial(_sheet_rows, path, one)) for one in sheets]
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise UserError(f"{path} is an old or encrypted Excel file. Save it as .xlsx or CSV.")
    text = decode_text(content)
    if text[:4096].rstrip("\0").count("\0") > 4:
        raise UserError(f"{path} is binary, and not a table. Give a CSV, .xlsx or Parquet file.")
    return [partial(_text_rows, path, text, delimiter) for delimiter in ",;\t|"]


def _is_parquet(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def possible_headers(rows: Rows) -> list[tuple[int, list[str]]]:
    """Return the rows that may be the header, in the order in which to try them.

    Lines that start with # come last: cBioPortal describes its columns in them, above their names.
    """
    top = [(number, cells) for number, cells in islice(rows, HEADER_ROWS) if any(cells)]
    if top and top[0][0] == 0:
        return top[:1]
    return sorted(top, key=lambda row: is_comment(row[1]))


def is_comment(cells: Sequence[str]) -> bool:
    return cells[0].startswith("#") and cells[0] != "#"


def is_filler(cells: Sequence[str]) -> bool:
    """Tell whether a row below the header is blank, a remark, or the end of a pasted block."""
    return not any(cells) or (cells[0].startswith(("# ", "```")) and not any(cells[1:]))


def frame_rows(frame: "pd.DataFrame") -> Rows:
    """Read a DataFrame, whose rows count from 1. An index that has a name is a column too."""
    if any(name is not None and name not in frame for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    yield 0, [typed_cell(name) for name in frame.columns]
    values = frame.astype(object).where(frame.notna(), None)
    for number, cells in enumerate(values.itertuples(index=False, name=None), 1):
        yield number, [typed_cell(cell) for cell in cells]


def typed_cell(value: object) -> str:
    """Spell a value as a CSV would hold it. A gap turns a column of whole numbers into floats."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return text.strip(_PADDING)


def whole_numbers(path: Path, columns: Sequence[str]) -> Iterator[tuple[int, list[int]]]:
    """Yield each row's number and the named columns' values, from a published table."""
    for read in readings(path):
        rows = ((number, cells) for number, cells in read() if any(cells))
        header = [cell.lower() for cell in next(rows, (0, []))[1]]
        if set(columns) <= set(header):
            break
    else:
        raise UserError(f"{path} lacks a header with {', '.join(columns)}. Is it the right file?")
    places = [header.index(column) for column in columns]
    for number, cells in rows:
        try:
            yield number, [int(float(cells[place])) for place in places]
        except (IndexError, ValueError, OverflowError):
            raise UserError(
                f"{path}, row {number}: {', '.join(columns)} must all be numbers. Mend the row."
            ) from None


def decode_text(content: bytes) -> str:
    from bs4.dammit import UnicodeDammit

    # In a fixed order, since statistical detectors take some valid UTF-8 for Windows-1252.
    text = UnicodeDammit(content, user_encodings=[json.detect_encoding(content), "cp1252"])
    return text.unicode_markup or ""


def _text_rows(path: Path, text: str, delimiter: str) -> Rows:
    lines = (line[0] for line in _LINE.finditer(text))
    number = 0
    try:
        for number, cells in enumerate(
            csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
        ):
            yield number, [_text_cell(cell) for cell in cells]
    except csv.Error as error:
        raise UserError(f"{path}, row {number + 1}: {error}. Is a quote left open?") from None


def _text_cell(cell: str) -> str:
    cell = cell.strip(_PADDING)
    # ="007" is how exports stop Excel from dropping leading zeros.
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell


def _sheets(path: Path, content: bytes) -> list[Any]:
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > min(limits.largest_unpacked(len(content)), 4 * limits.MANIFEST_BYTES):
            raise UserError(
                f"{path} unpacks to {unpacked:,} bytes, past the limit. Save it as CSV."
            )
        # openpyxl parses with defusedxml, which refuses entities.
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    except UserError:
        raise
    except Exception:  # openpyxl raises many kinds
        raise UserError(
            f"{path} is not a readable .xlsx workbook. If it is an archive of patches, unpack it; "
            "otherwise save it as CSV."
        ) from None
    return list(book.worksheets)


def _chosen_sheets(path: Path, sheets: list[Any], name: str | None) -> list[Any]:
    if name is None:
        chosen = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    else:
        chosen = [sheet for sheet in sheets if sheet.title.casefold() == name.casefold()]
    if not chosen:
        raise UserError(f"{path}: {unknown('sheet', name or '', [s.title for s in sheets])}")
    return chosen


def _sheet_rows(path: Path, sheet: Any) -> Rows:
    sheet.reset_dimensions()  # some writers state too few rows
    try:
        for number, cells in enumerate(sheet.iter_rows(), 1):
            yield number, [_sheet_cell(cell) for cell in cells]
    except Exception as error:  # openpyxl raises many kinds
        raise UserError(
            f"{path}: sheet {sheet.title} is damaged ({error}). Save it as CSV."
        ) from None


def _sheet_cell(cell: Any) -> str:
    """Spell a cell as Excel shows it."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if type(value) in (int, float) and value == int(value):
        padded = re.fullmatch("0+", cell.number_format or "")
        return str(int(value)).zfill(len(padded[0]) if padded else 0)
    return str(value).strip(_PADDING)
