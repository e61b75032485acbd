"""`--join`: a table's rows with those of a second table, such as the patients'."""

import re
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from histodg._util.progress import counted, say
from histodg._util.wording import listing
from histodg.errors import UserError, unknown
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
    find_header,
)
from histodg.sources.entry import bullets, indented
from histodg.sources.labels import is_missing
from histodg.sources.names import group_by_pattern, match_key, recognized_group
from histodg.sources.table import Read, is_comment, is_filler, possible_headers, sheet_name

_FILES = " ".join(FILE_COLUMNS["path"]).split()
_SYNONYMS = ((*SLIDE_NAMES, "file", "filename"), SAMPLE_NAMES, PATIENT_NAMES)
"""The names of the columns that identify a slide, a sample and a patient."""
_DOUBTFUL = ("group", "groupid", "id")
"""These may identify a patient, or else a treatment or a row."""
_KNOWN = {*_FILES, *SAMPLE_NAMES, *_DOUBTFUL} | {
    name for lines in PATCH_COLUMNS.values() for line in lines for name in line.split()
}


@dataclass(frozen=True)
class JoinOptions:
    """What the user said of how two tables belong together."""

    on: Sequence[str]
    """Each as COLUMN, or as the first table's COLUMN=the second's."""
    columns: Mapping[str, str]
    group_pattern: str | None
    skip_unmatched: bool
    labelled: bool


@dataclass(frozen=True)
class _Column:
    name: str
    cells: list[str]

    def keys(self) -> list[str]:
        return [_key(cell) for cell in self.cells]


@dataclass(frozen=True)
class _Table:
    file: str
    sheet: str
    header_row: int
    header: list[str]
    rows: list[tuple[int, list[str]]]

    @property
    def title(self) -> str:
        return f"{self.file} (sheet {self.sheet!r})" if self.sheet else self.file

    def column(self, place: int) -> _Column:
        return _Column(self.header[place], [cells[place] for _, cells in self.rows])

    def columns_among(self, names: Sequence[str]) -> list[_Column]:
        return [self.column(at) for at, name in enumerate(self.header) if column_key(name) in names]

    def filled(self, value: str) -> _Column | None:
        """Return the column that a name or a template gives, if the table has its parts."""
        try:
            template = Template.parse(value, self.header)
            return _Column(value, [template.fill(cells) for _, cells in self.rows])
        except KeyError:
            return None
        except ValueError as problem:
            raise UserError(f"{self.title}: {problem}.") from None

    def files(self, columns: Mapping[str, str]) -> _Column | None:
        """Return the column that names the files, if this table has it."""
        if named := columns.get("path") or columns.get("slide"):
            return self.filled(named)
        return next(iter(self.columns_among(_FILES)), None)


_Key = list[tuple[_Column, _Column]]
"""The pairs of columns, one of each table, in which two rows must agree to belong together."""


def joined(
    first: tuple[Path, Sequence[Read]],
    second: tuple[Path, Sequence[Read]],
    options: JoinOptions,
    left_out: dict[str, str],
) -> Read:
    """Give each row of the first table the cells of its rows in the second. It keeps its number.

    Each table is a file and its readings. Rows without a partner are recorded in `left_out`.
    """
    named = _named_columns(options)
    pairs = list(product(_tables(*first, named), _tables(*second, named)))
    if first[0].resolve() == second[0].resolve():
        pairs = [(a, b) for a, b in pairs if a.sheet != b.sheet] or pairs
    here, there, key = _choose_tables(pairs, options)
    _require_regular(here)
    _require_regular(there)
    if not options.on:
        _require_identifying(here, there, key)

    partners = defaultdict(list)
    for place, values in enumerate(_row_keys(key, 1)):
        if all(values):
            partners[values].append(place)
    matches = [(a, b) for a, values in enumerate(_row_keys(key, 0)) for b in partners[values]]
    shared = _shared_columns(here, there)
    disputed = [pair for pair in shared if _disputes(here, there, pair, matches)]
    if disputed and not options.on:
        raise _disagreement(here, there, key, disputed[0], matches)
    _account_for_rows((here, there), key, matches, options, left_out)
    say(f"note: Joined {there.title} to {here.title} by {_key_name(key)}.")
    return _merged(here, there, matches, [pair for pair in shared if pair not in disputed])


def _named_columns(options: JoinOptions) -> set[str]:
    sides = [side for pair in options.on for side in pair.split("=")]
    texts = [*options.columns.values(), *sides]
    parts = [part for text in texts for part in re.findall(r"\{([^{}:]+)", text)]
    return {column_key(name) for name in (*texts, *parts)} - {""}


def _tables(path: Path, ways: Sequence[Read], named: set[str]) -> list[_Table]:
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
            tables.append(_Table(str(path), sheet, row, header, body))
    if not tables:
        raise UserError(f"{path} has no rows below a header, so there is nothing to join.")
    return tables


def _require_regular(table: _Table) -> None:
    width = len(table.header)
    if long := [f"row {n}: {len(cells)} cells" for n, cells in table.rows if any(cells[width:])]:
        raise UserError(
            f"{table.title} has more cells than its header's {width}:{bullets(long)}"
            "Quote a value that holds the delimiter."
        )


def _choose_tables(
    pairs: list[tuple[_Table, _Table]], options: JoinOptions
) -> tuple[_Table, _Table, _Key]:
    """Find the one pair of sheets that has a key and, if several do, every role."""
    joinable = [(a, b, key) for a, b in pairs if (key := _find_key(a, b, options))]
    if not joinable:
        raise _no_key(pairs, options)
    usable = [(a, b, key) for a, b, key in joinable if _has_roles(a, b, options)] or joinable
    if len(usable) == 1:
        return usable[0]
    lines = []
    for here, there, _ in usable:
        sheets = {"--sheet": here.sheet, "--join-sheet": there.sheet}
        flags = [f"{flag} {shlex.quote(name)}" for flag, name in sheets.items() if name]
        lines.append(f"{' '.join(flags)}  ({listing([*here.header, *there.header], 8)})")
    choices = indented(lines).rstrip()
    raise UserError(f"--join: more than one sheet could be meant. Choose one:{choices}")


def _has_roles(here: _Table, there: _Table, options: JoinOptions) -> bool:
    names = list({column_key(name): name for name in (*there.header, *here.header)}.values())
    columns = {role: value for role, value in options.columns.items() if role != "slide"}
    header = find_header(iter([(0, names)]), columns, options.labelled)
    return bool(header and not header.absent and not {"label", "annotation"} & {*header.missing})


def _find_key(here: _Table, there: _Table, options: JoinOptions) -> _Key:
    if options.on:
        return _named_key(here, there, options.on)
    shared = [(here.column(a), there.column(b)) for a, b in _shared_columns(here, there)]
    sure = [pair for pair in shared if column_key(pair[0].name) in (*_FILES, *PATIENT_NAMES)]
    doubtful = [pair for pair in shared if column_key(pair[0].name) in _DOUBTFUL]
    if key := _identifying_columns(here, there) or sure[:1] or _patients(here, there, options):
        return key
    return doubtful[:1] or (shared if len(shared) == 1 else [])


def _named_key(here: _Table, there: _Table, on: Sequence[str]) -> _Key:
    key = []
    for assignment in on:
        own, other = _sides(assignment)
        left, right = here.filled(own), there.filled(other)
        if left is None or right is None:
            return []
        key.append((left, right))
    return key


def _sides(assignment: str) -> tuple[str, str]:
    own, _, other = assignment.partition("=")
    return own.strip(), other.strip() or own.strip()


def _identifying_columns(here: _Table, there: _Table) -> _Key:
    """Pair the columns that name the same slides, samples or patients, the finest first.

    All of them count, so that a slide never gets the label of its patient's other sample.
    """
    key: _Key = []
    for names in (_FILES, *_SYNONYMS):
        pairs = list(product(here.columns_among(names), there.columns_among(names)))
        pairs = [pair for pair in pairs if _overlap(*pair)]
        alike = [(a, b) for a, b in pairs if column_key(a.name) == column_key(b.name)]
        if not alike and len(pairs) == 1 and names is not _FILES:
            alike = pairs
        for pair in alike:
            # A gap in a coarser column must not part rows that a finer one matches.
            if pair not in key and (not key or all(pair[0].keys() + pair[1].keys())):
                key.append(pair)
    return key


def _patients(here: _Table, there: _Table, options: JoinOptions) -> _Key:
    """Pair one table's patients with those that the other's file names show."""
    pattern = options.group_pattern

    def patient(path: str) -> str:
        path = path.replace("\\", "/")
        return group_by_pattern(path, pattern) if pattern else recognized_group(path)

    for slides, patients in ((here, there), (there, here)):
        if files := slides.files(options.columns):
            shown = _Column(f"the patient in {files.name}", list(map(patient, files.cells)))
            for column in patients.columns_among(PATIENT_NAMES):
                if _overlap(shown, column):
                    return [(shown, column) if slides is here else (column, shown)]
    return []


def _no_key(pairs: list[tuple[_Table, _Table]], options: JoinOptions) -> UserError:
    tables = {table.title: table for pair in pairs for table in pair}
    lines = [f"{title}: {listing(filter(None, t.header), 12)}" for title, t in tables.items()]
    cause = "--join found no column that names the same patients or slides in both tables."
    for assignment in options.on:
        for table, name in zip(pairs[0], _sides(assignment), strict=True):
            if table.filled(name) is None:
                cause = f"--join-on, in {table.title}: {unknown('column', name, table.header)}"
    return UserError(
        f"{cause} Their columns are:{indented(lines)}Name one of each, as in --join-on "
        "'Case=Patient ID'. If only a file's name holds the patient, cut it out with --join-on "
        "'{slide:.12}=PATIENT' or --group-pattern."
    )


def _require_identifying(here: _Table, there: _Table, key: _Key) -> None:
    """Refuse a key of row numbers or of categories, which would give slides others' labels."""
    names = [column_key(column.name) for pair in key for column in pair]
    if any(name in (*_FILES, *PATIENT_NAMES) for name in names):
        return
    columns = [column.keys() for column in key[0]]
    if all(map(_counts_rows, columns)):
        fault = "only numbers the rows"
    elif all(len(set(keys) - {""}) < len(keys) - keys.count("") for keys in columns):
        fault = "repeats its values in both"
    else:
        return
    raise UserError(
        f"--join: {here.title} and {there.title} share the column {key[0][0].name!r}, but it "
        f"{fault}. Name the patient's or the slide's column with --join-on COLUMN."
    )


def _shared_columns(here: _Table, there: _Table) -> list[tuple[int, int]]:
    places = {column_key(name): at for at, name in enumerate(there.header) if column_key(name)}
    keys = enumerate(map(column_key, here.header))
    return [(at, places[key]) for at, key in keys if key in places]


def _disputes(
    here: _Table, there: _Table, places: tuple[int, int], matches: list[tuple[int, int]]
) -> list[tuple[int, int]]:
    """Return the matched rows that hold different values in a column of both tables."""
    own, other = here.column(places[0]).keys(), there.column(places[1]).keys()
    if _counts_rows(own) and _counts_rows(other):
        return []
    return [(a, b) for a, b in matches if own[a] and other[b] and own[a] != other[b]]


def _disagreement(
    here: _Table, there: _Table, key: _Key, places: tuple[int, int], matches: list[tuple[int, int]]
) -> UserError:
    own, other = here.column(places[0]), there.column(places[1])
    lines = [
        f"row {here.rows[a][0]}: {own.cells[a]!r}, but {other.cells[b]!r} in row {there.rows[b][0]}"
        for a, b in _disputes(here, there, places, matches)
    ]
    on = _join_on(key)
    return UserError(
        f"--join: rows of {here.title} and {there.title} that have the same {_key_name(key)} "
        f"differ in {own.name!r}:{bullets(lines)}If it tells samples apart, match by it too. "
        f"Otherwise match without it:\n  {on} {_join_on([(own, other)])}\n  {on}"
    )


def _account_for_rows(
    tables: tuple[_Table, _Table],
    key: _Key,
    matches: list[tuple[int, int]],
    options: JoinOptions,
    left_out: dict[str, str],
) -> None:
    """Refuse files that would be lost by accident, and record every row without a partner."""
    alone = [
        sorted(set(range(len(table.rows))) - {match[side] for match in matches})
        for side, table in enumerate(tables)
    ]
    _require_same_padding(tables, key, alone)
    if not matches:
        own, other = (listing(column.cells, 2) for column in key[0])
        raise UserError(
            f"No {_key_name(key)} of {tables[0].title} ({own}) is in {tables[1].title} ({other}). "
            "Spell them alike, or name other columns with --join-on."
        )
    has_files = [table.files(options.columns) is not None for table in tables]
    side_of_files = 1 if has_files == [False, True] else 0
    for side, (table, other_table) in enumerate((tables, tables[::-1])):
        problems = {
            f"row {table.rows[at][0]}": ", ".join(
                f"{pair[side].name} {pair[side].cells[at]!r}" for pair in key
            )
            for at in alone[side]
        }
        if not problems:
            continue
        count = f"{len(problems):,} of the {counted(len(table.rows), 'row')} of {table.title}"
        if side == side_of_files and not options.skip_unmatched:
            lines = [f"{row}: {values}" for row, values in problems.items()]
            raise UserError(
                f"{other_table.title} has no row for {count}:{bullets(lines)}Add the rows, or "
                "leave these files out with --skip-unmatched."
            )
        say(f"note: Left out {count}, which {other_table.title} lacks.")
        for row, values in problems.items():
            left_out[f"{table.title}, {row}"] = f"{other_table.title} has no row for {values}"


def _require_same_padding(tables: tuple[_Table, _Table], key: _Key, alone: list[list[int]]) -> None:
    """Refuse ids such as 001 against 1, which is what a spreadsheet makes of them."""
    for own, other in key:
        # Where a table has both spellings, they are two patients.
        own_keys, other_keys = own.keys(), other.keys()
        common = set(own_keys) & set(other_keys)
        unpadded = {
            _unpadded(other_keys[at]): at for at in alone[1] if other_keys[at] not in common
        }
        near = [
            (at, unpadded[_unpadded(own_keys[at])])
            for at in alone[0]
            if own_keys[at] and own_keys[at] not in common and _unpadded(own_keys[at]) in unpadded
        ]
        if not near:
            continue
        remedy = "Spell them alike."
        if all(map(str.isdecimal, filter(None, own_keys + other_keys))):
            numbers = _Column(f"{{{own.name}:d}}", []), _Column(f"{{{other.name}:d}}", [])
            as_numbers = [numbers if pair == (own, other) else pair for pair in key]
            remedy = f"Spell them alike, or match them as numbers with {_join_on(as_numbers)}"
        raise UserError(
            f"--join: in {counted(len(near), 'row')}, {own.name} differs only in its leading "
            f"zeros, as {own.cells[near[0][0]]!r} in {tables[0].title} and "
            f"{other.cells[near[0][1]]!r} in {tables[1].title}. {remedy}"
        )


def _merged(
    here: _Table, there: _Table, matches: list[tuple[int, int]], agreed: list[tuple[int, int]]
) -> Read:
    """Put the matched rows side by side. A column in which they agree is kept once."""
    width = len(here.header)
    added = [at for at in range(len(there.header)) if at not in {other for _, other in agreed}]
    # The underscore lets --column name either, and a role still fits both.
    names = [there.header[at] for at in added]
    names = [f"{name}_" if name and name in here.header else name for name in names]
    rows = [(here.header_row, [*here.header, *names])]
    for a, b in matches:
        (number, own), other = here.rows[a], there.rows[b][1]
        cells = own[:width]
        for place, other_place in agreed:
            if not _key(cells[place]):
                cells[place] = other[other_place]
        rows.append((number, [*cells, *(other[at] for at in added)]))
    return lambda: iter(rows)


def _row_keys(key: _Key, side: int) -> list[tuple[str, ...]]:
    return list(zip(*(pair[side].keys() for pair in key), strict=True))


def _key(cell: str) -> str:
    return "" if is_missing(cell, "part") else match_key(without_suffix(cell))


def _unpadded(key: str) -> str:
    return re.sub(r"(?<!\d)0+(?=\d)", "", key)


def _overlap(own: _Column, other: _Column) -> bool:
    return any(set(map(_unpadded, own.keys())) & set(map(_unpadded, other.keys())))


def _counts_rows(keys: list[str]) -> bool:
    return any(keys == [str(start + n) for n in range(len(keys))] for start in (0, 1))


def _key_name(key: _Key) -> str:
    return " and ".join(own.name for own, _ in key)


def _join_on(key: _Key) -> str:
    pairs = (a.name if a.name == b.name else f"{a.name}={b.name}" for a, b in key)
    return " ".join(f"--join-on {shlex.quote(pair)}" for pair in pairs)
