"""`--join`: a table's rows with those of a second table, such as the patients'."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from histodg._util.progress import counted, say
from histodg._util.wording import listing
from histodg.errors import UserError
from histodg.sources.entry import bullets
from histodg.sources.join_keys import (
    JoinKey,
    choose_tables,
    counts_rows,
    join_on_options,
    key_name,
    require_identifying,
    shared_columns,
    without_padding,
)
from histodg.sources.join_tables import (
    JoinColumn,
    JoinOptions,
    JoinTable,
    cell_key,
    named_columns,
    read_tables,
    require_regular,
)
from histodg.sources.table import Read


def joined(
    first: tuple[Path, Sequence[Read]],
    second: tuple[Path, Sequence[Read]],
    options: JoinOptions,
    left_out: dict[str, str],
) -> Read:
    """Give each row of the first table the cells of its rows in the second. It keeps its number.

    Each table is a file and its readings. Rows without a partner are recorded in `left_out`.
    """
    named = named_columns(options)
    pairs = list(product(read_tables(*first, named), read_tables(*second, named)))
    if first[0].resolve() == second[0].resolve():
        pairs = [(a, b) for a, b in pairs if a.sheet != b.sheet] or pairs
    here, there, key = choose_tables(pairs, options)
    require_regular(here)
    require_regular(there)
    if not options.on:
        require_identifying(here, there, key)

    partners = defaultdict(list)
    for place, values in enumerate(_row_keys(key, 1)):
        if all(values):
            partners[values].append(place)
    matches = [(a, b) for a, values in enumerate(_row_keys(key, 0)) for b in partners[values]]
    shared = shared_columns(here, there)
    disputed = [pair for pair in shared if _disputes(here, there, pair, matches)]
    if disputed and not options.on:
        raise _disagreement(here, there, key, disputed[0], matches)
    _account_for_rows((here, there), key, matches, options, left_out)
    say(f"note: Joined {there.title} to {here.title} by {key_name(key)}.")
    return _merged(here, there, matches, [pair for pair in shared if pair not in disputed])


def _disputes(
    here: JoinTable, there: JoinTable, places: tuple[int, int], matches: list[tuple[int, int]]
) -> list[tuple[int, int]]:
    """Return the matched rows that hold different values in a column of both tables."""
    own, other = here.column(places[0]).keys(), there.column(places[1]).keys()
    if counts_rows(own) and counts_rows(other):
        return []
    return [(a, b) for a, b in matches if own[a] and other[b] and own[a] != other[b]]


def _disagreement(
    here: JoinTable,
    there: JoinTable,
    key: JoinKey,
    places: tuple[int, int],
    matches: list[tuple[int, int]],
) -> UserError:
    own, other = here.column(places[0]), there.column(places[1])
    lines = [
        f"row {here.rows[a][0]}: {own.cells[a]!r}, but {other.cells[b]!r} in row {there.rows[b][0]}"
        for a, b in _disputes(here, there, places, matches)
    ]
    on = join_on_options(key)
    return UserError(
        f"--join: rows of {here.title} and {there.title} that have the same {key_name(key)} "
        f"differ in {own.name!r}:{bullets(lines)}If it tells samples apart, match by it too. "
        f"Otherwise match without it:\n  {on} {join_on_options([(own, other)])}\n  {on}"
    )


def _account_for_rows(
    tables: tuple[JoinTable, JoinTable],
    key: JoinKey,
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
            f"No {key_name(key)} of {tables[0].title} ({own}) is in {tables[1].title} ({other}). "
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


def _require_same_padding(
    tables: tuple[JoinTable, JoinTable], key: JoinKey, alone: list[list[int]]
) -> None:
    """Refuse ids such as 001 against 1, which is what a spreadsheet makes of them."""
    for own, other in key:
        # Where a table has both spellings, they are two patients.
        own_keys, other_keys = own.keys(), other.keys()
        common = set(own_keys) & set(other_keys)
        unpadded = {
            without_padding(other_keys[at]): at for at in alone[1] if other_keys[at] not in common
        }
        near = [
            (at, unpadded[without_padding(own_keys[at])])
            for at in alone[0]
            if own_keys[at]
            and own_keys[at] not in common
            and without_padding(own_keys[at]) in unpadded
        ]
        if not near:
            continue
        remedy = "Spell them alike."
        if all(map(str.isdecimal, filter(None, own_keys + other_keys))):
            numbers = JoinColumn(f"{{{own.name}:d}}", []), JoinColumn(f"{{{other.name}:d}}", [])
            as_numbers = [numbers if pair == (own, other) else pair for pair in key]
            remedy = (
                f"Spell them alike, or match them as numbers with {join_on_options(as_numbers)}"
            )
        raise UserError(
            f"--join: in {counted(len(near), 'row')}, {own.name} differs only in its leading "
            f"zeros, as {own.cells[near[0][0]]!r} in {tables[0].title} and "
            f"{other.cells[near[0][1]]!r} in {tables[1].title}. {remedy}"
        )


def _merged(
    here: JoinTable, there: JoinTable, matches: list[tuple[int, int]], agreed: list[tuple[int, int]]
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
            if not cell_key(cells[place]):
                cells[place] = other[other_place]
        rows.append((number, [*cells, *(other[at] for at in added)]))
    return lambda: iter(rows)


def _row_keys(key: JoinKey, side: int) -> list[tuple[str, ...]]:
    return list(zip(*(pair[side].keys() for pair in key), strict=True))
