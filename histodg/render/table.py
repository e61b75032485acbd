"""A table that knows nothing of the format that it will be written in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from histodg.targets import PERCENT, Unit

NOTHING = "n/a"
INCOMPLETE = "*"
TEST_BATCHES = "†"
ONE_CLASS = "‡"
OWN_SETTINGS = "§"
UNDEFINED = "undefined"
SCREENED_OUT = " (screened out)"


@dataclass(frozen=True)
class TableEntry:
    text: str
    value: float | None = None
    """The number that sorts it and goes into CSV. A score is a fraction here, not a percentage."""
    error: float | None = None
    """The standard error over trials, which a single trial lacks."""
    interval: tuple[float, float] | None = None
    shade: float | None = None
    """It runs from 0 for the column's worst entry to 1 for its best."""
    complete: bool = True
    label: str | None = None
    """The text without footnote marks, if the entry is a name and not a number."""
    marks: tuple[str, ...] = ()
    """The marks in `text` that a footnote explains."""
    over_trials: bool = False
    """Whether it is a mean over trials, and so has a column for its error in CSV."""


@dataclass(frozen=True)
class Table:
    name: str
    """A file name without extension."""
    title: str
    header: list[str]
    rows: list[list[TableEntry]]
    notes: list[str] = field(default_factory=list)
    chance: list[TableEntry] | None = None
    """A last row that is printed, but is neither sorted nor written to CSV with the methods."""

    @property
    def printed_rows(self) -> list[list[TableEntry]]:
        return [*self.rows, self.chance] if self.chance else self.rows

    def is_text(self, column: int) -> bool:
        return all(row[column].label is not None for row in self.rows)


def words(text: str, *marks: str) -> TableEntry:
    return TableEntry("".join([text, *marks]), label=text, marks=marks)


def count(number: int) -> TableEntry:
    return TableEntry(f"{number:,}", int(number))


def score(
    value: float | None, unit: Unit, interval: tuple[float, float] | None = None
) -> TableEntry:
    """Shows a score in its measure's unit, followed by its interval if it has one."""
    if value is None or math.isnan(value):
        return TableEntry(UNDEFINED)
    text = unit.text(value)
    if interval:
        text += f" ({unit.text(interval[0])} to {unit.text(interval[1])})"
    return TableEntry(text, value, interval=interval)


def number(
    value: float | None, unit: Unit, *, signed: bool = False, complete: bool = True
) -> TableEntry:
    if value is None:
        return TableEntry(NOTHING, complete=complete)
    text = unit.signed(value) if signed else unit.text(value)
    return TableEntry(text + ("" if complete else INCOMPLETE), value, complete=complete)


def percent(value: float | None, *, signed: bool = False, complete: bool = True) -> TableEntry:
    return number(value, PERCENT, signed=signed, complete=complete)


def points(difference: float) -> str:
    return PERCENT.signed(difference)


def shaded(
    rows: Sequence[Sequence[TableEntry]], lower_is_better: Sequence[int] = ()
) -> list[list[TableEntry]]:
    """Shade by rank in each column, so that one failed method does not flatten the others."""
    columns = []
    for index, column in enumerate(zip(*rows, strict=True)):
        known = {round(entry.value, 3) for entry in column if entry.value is not None}
        order = sorted(known, reverse=index in lower_is_better)
        columns.append(
            [
                entry
                if entry.value is None or len(order) < 2
                else replace(entry, shade=order.index(round(entry.value, 3)) / (len(order) - 1))
                for entry in column
            ]
        )
    return [list(row) for row in zip(*columns, strict=True)]


def shade_colour(shade: float) -> str:
    """Returns six hexadecimal digits, from white to a blue that black text is still legible on."""
    return "".join(f"{round(255 + shade * (full - 255)):02X}" for full in (133, 186, 224))


def time_text(seconds: float, *, rough: bool = False) -> str:
    amount, unit = seconds, "s"
    if seconds >= 120:
        amount, unit = (seconds / 60, "min") if seconds < 7200 else (seconds / 3600, "h")
    return f"{max(amount, 1):,.0f} {unit}" if rough else f"{amount:,.1f} {unit}"
