"""Finds the columns by which the rows of two tables belong together."""

import re
import shlex
from collections.abc import Sequence
from itertools import product

from histodg._util.wording import listing
from histodg.errors import UserError, unknown
from histodg.sources.columns import (
    PATIENT_NAMES,
    column_key,
    find_header,
)
from histodg.sources.entry import indented
from histodg.sources.join_tables import (
    AMBIGUOUS_ID_NAMES,
    FILE_NAMES,
    ID_NAMES,
    JoinColumn,
    JoinOptions,
    JoinTable,
)
from histodg.sources.names import group_by_pattern, recognized_group

JoinKey = list[tuple[JoinColumn, JoinColumn]]
"""The pairs of columns, one of each table, in which two rows must agree to belong together."""


def choose_tables(
    pairs: list[tuple[JoinTable, JoinTable]], options: JoinOptions
) -> tuple[JoinTable, JoinTable, JoinKey]:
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


def _has_roles(here: JoinTable, there: JoinTable, options: JoinOptions) -> bool:
    names = list({column_key(name): name for name in (*there.header, *here.header)}.values())
    columns = {role: value for role, value in options.columns.items() if role != "slide"}
    header = find_header(iter([(0, names)]), columns, options.labelled)
    return bool(header and not header.absent and not {"label", "annotation"} & {*header.missing})


def _find_key(here: JoinTable, there: JoinTable, options: JoinOptions) -> JoinKey:
    if options.on:
        return _named_key(here, there, options.on)
    shared = [(here.column(a), there.column(b)) for a, b in shared_columns(here, there)]
    sure = [pair for pair in shared if column_key(pair[0].name) in (*FILE_NAMES, *PATIENT_NAMES)]
    doubtful = [pair for pair in shared if column_key(pair[0].name) in AMBIGUOUS_ID_NAMES]
    if key := _identifying_columns(here, there) or sure[:1] or _patients(here, there, options):
        return key
    return doubtful[:1] or (shared if len(shared) == 1 else [])


def _named_key(here: JoinTable, there: JoinTable, on: Sequence[str]) -> JoinKey:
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


def _identifying_columns(here: JoinTable, there: JoinTable) -> JoinKey:
    """Pair the columns that name the same slides, samples or patients, the finest first.

    All of them count, so that a slide never gets the label of its patient's other sample.
    """
    key: JoinKey = []
    for names in (FILE_NAMES, *ID_NAMES):
        pairs = list(product(here.columns_among(names), there.columns_among(names)))
        pairs = [pair for pair in pairs if _overlap(*pair)]
        alike = [(a, b) for a, b in pairs if column_key(a.name) == column_key(b.name)]
        if not alike and len(pairs) == 1 and names is not FILE_NAMES:
            alike = pairs
        for pair in alike:
            # A gap in a coarser column must not part rows that a finer one matches.
            if pair not in key and (not key or all(pair[0].keys() + pair[1].keys())):
                key.append(pair)
    return key


def _patients(here: JoinTable, there: JoinTable, options: JoinOptions) -> JoinKey:
    """Pair one table's patients with those that the other's file names show."""
    pattern = options.group_pattern

    def patient(path: str) -> str:
        path = path.replace("\\", "/")
        return group_by_pattern(path, pattern) if pattern else recognized_group(path)

    for slides, patients in ((here, there), (there, here)):
        if files := slides.files(options.columns):
            shown = JoinColumn(f"the patient in {files.name}", list(map(patient, files.cells)))
            for column in patients.columns_among(PATIENT_NAMES):
                if _overlap(shown, column):
                    return [(shown, column) if slides is here else (column, shown)]
    return []


def _no_key(pairs: list[tuple[JoinTable, JoinTable]], options: JoinOptions) -> UserError:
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


def require_identifying(here: JoinTable, there: JoinTable, key: JoinKey) -> None:
    """Refuse a key of row numbers or of categories, which would give slides others' labels."""
    names = [column_key(column.name) for pair in key for column in pair]
    if any(name in (*FILE_NAMES, *PATIENT_NAMES) for name in names):
        return
    columns = [column.keys() for column in key[0]]
    if all(map(counts_rows, columns)):
        fault = "only numbers the rows"
    elif all(len(set(keys) - {""}) < len(keys) - keys.count("") for keys in columns):
        fault = "repeats its values in both"
    else:
        return
    raise UserError(
        f"--join: {here.title} and {there.title} share the column {key[0][0].name!r}, but it "
        f"{fault}. Name the patient's or the slide's column with --join-on COLUMN."
    )


def shared_columns(here: JoinTable, there: JoinTable) -> list[tuple[int, int]]:
    places = {column_key(name): at for at, name in enumerate(there.header) if column_key(name)}
    keys = enumerate(map(column_key, here.header))
    return [(at, places[key]) for at, key in keys if key in places]


def without_padding(key: str) -> str:
    return re.sub(r"(?<!\d)0+(?=\d)", "", key)


def _overlap(own: JoinColumn, other: JoinColumn) -> bool:
    return any(set(map(without_padding, own.keys())) & set(map(without_padding, other.keys())))


def counts_rows(keys: list[str]) -> bool:
    return any(keys == [str(start + n) for n in range(len(keys))] for start in (0, 1))


def key_name(key: JoinKey) -> str:
    return " and ".join(own.name for own, _ in key)


def join_on_options(key: JoinKey) -> str:
    pairs = (a.name if a.name == b.name else f"{a.name}={b.name}" for a, b in key)
    return " ".join(f"--join-on {shlex.quote(pair)}" for pair in pairs)
