"""Dividing samples into subgroups by a column of their table, such as sex or age."""

from collections.abc import Mapping, Sequence

import numpy as np

from histodg.errors import UserError, unknown
from histodg.sources.columns import column_key
from histodg.sources.labels import MOST_GRADES, is_missing
from histodg.sources.names import match_key, tidy
from histodg.targets.numbers import parse_number

MOST_SUBGROUPS = 20
UNKNOWN = "unknown"


def subgroups_of(rows: Sequence[Mapping[str, str] | None], column: str) -> list[str]:
    """Names each row's subgroup. A column of many numbers is cut into thirds."""
    names = {column_key(name): name for row in rows for name in row or ()}
    if column_key(column) not in names:
        if not names:
            raise UserError(
                f"--subgroup {column}: these samples have no further columns. Give a table that "
                "has it, or join one with --join. A dataset must then be added again."
            )
        raise UserError(f"--subgroup: {unknown('column', column, names.values())}")
    cells = [tidy((row or {}).get(names[column_key(column)], "")) for row in rows]
    known = {cell for cell in cells if not is_missing(cell, "label")}
    spellings = {match_key(cell): cell for cell in sorted(known)}
    named = _thirds(cells, known) if len(spellings) > MOST_GRADES else None
    if named is None:
        if len(spellings) > MOST_SUBGROUPS:
            raise UserError(
                f"--subgroup {column}: it has {len(spellings):,} different values, and at most "
                f"{MOST_SUBGROUPS} make subgroups. Name a column of a few kinds, or of numbers."
            )
        named = {cell: spellings[match_key(cell)] for cell in known}
    return [named.get(cell, UNKNOWN) for cell in cells]


def _thirds(cells: list[str], known: set[str]) -> dict[str, str] | None:
    """Names the third that each number falls in. Returns None if some cell is no number."""
    try:
        # Registries cap ages and sizes, as in 90+ or >89.
        numbers = {cell: parse_number(cell.strip("<>=≤≥+% "), "cell") for cell in known}
    except UserError:
        return None
    values = [numbers[cell] for cell in cells if cell in numbers]
    low, high = np.quantile(values, [1 / 3, 2 / 3], method="lower")
    names = f"{low:g} or less", f"over {low:g}, up to {high:g}", f"over {high:g}"
    return {cell: names[int(number > low) + int(number > high)] for cell, number in numbers.items()}
