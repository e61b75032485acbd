"""Writes documents for a terminal and as Markdown, and tables as CSV. Names stay plain text."""

import csv
import io
import json
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich.color import ColorSystem
from rich.console import Console
from rich.style import Style
from tabulate import tabulate

from histodg.render.document import Block, Command, Document, Drawing, Items, Paragraph, Section
from histodg.render.table import SCREENED_OUT, Table, TableEntry, shade_colour

if TYPE_CHECKING:
    import pandas as pd

USUAL_WIDTH = 100

Field = str | float | None


def printable(text: str) -> str:
    """Blanks control characters, which could break a row or steer a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)


def _laid_out(table: Table, header: list[str], rows: list[list[str]], style: str) -> str:
    sides = ["left" if table.is_text(column) else "right" for column in range(len(header))]
    return tabulate(rows, header, style, colalign=sides, disable_numparse=True)


def text_table(table: Table, *, colour: bool = False) -> str:
    """Lays a table out as wide as it needs to be, since a number must never be cut short."""
    header = [printable(name) for name in table.header]
    if sum(len(name) + 2 for name in header) > USUAL_WIDTH:
        header = ["\n".join(name.rsplit(" ", 1)) for name in header]
    rows = [
        [_coloured(e) if colour else printable(e.text) for e in row] for row in table.printed_rows
    ]
    title = Style(bold=True).render(printable(table.title)) if colour else printable(table.title)
    lines = title, _laid_out(table, header, rows, "simple"), *map(printable, table.notes)
    return "\n".join(lines) + "\n"


def plain_text(blocks: Iterable[Block], *, colour: bool = False, width: int | None = None) -> str:
    """Writes blocks for a terminal, without their images. `width` wraps the sentences."""

    def sentence(text: str) -> str:
        if width is None:
            return printable(text)
        return textwrap.fill(
            printable(text),
            width,
            subsequent_indent="   ",
            break_long_words=False,
            break_on_hyphens=False,
        )

    lines: list[str] = []
    for block in blocks:
        match block:
            case Paragraph():
                lines.append(sentence(block.text))
            case Items(numbered=True):
                lines += [sentence(f"{n}. {line}") for n, line in enumerate(block.lines, 1)]
            case Items():
                lines += map(sentence, block.lines)
            case Command():
                lines.append(f"   {printable(block.text)}")
            case Table():
                lines.append(text_table(block, colour=colour))
            case Section():
                if lines and not lines[-1].endswith("\n"):
                    lines.append("")
                lines.append(sentence(f"{block.title}:"))
                lines.append(plain_text(block.blocks, colour=colour, width=width))
    return "\n".join(lines)


def wants_colour() -> bool:
    console = Console()
    return console.color_system in ("256", "truecolor") and not console.no_color


def reading_width() -> int | None:
    """Returns the width of sentences in a terminal. In a file or a pipe they stay on one line."""
    console = Console()
    return min(console.width, USUAL_WIDTH) if console.is_terminal else None


def print_table(table: Table) -> None:
    print(text_table(table, colour=wants_colour()))


def _coloured(entry: TableEntry) -> str:
    if entry.shade is None:
        return printable(entry.text)
    style = Style(color="#000000", bgcolor=f"#{shade_colour(entry.shade)}")
    return style.render(printable(entry.text), color_system=ColorSystem.EIGHT_BIT)


def markdown_text(text: str) -> str:
    # An underscore within a word is no emphasis, and domain names are full of them.
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def markdown_list(lines: Iterable[str]) -> str:
    return "".join(f"- {markdown_text(line)}\n" for line in lines)


def markdown_table(table: Table, level: int = 3) -> str:
    rows = [[markdown_text(entry.text) for entry in row] for row in table.printed_rows]
    body = _laid_out(table, [*map(markdown_text, table.header)], rows, "pipe")
    notes = "".join(f"\n{markdown_text(note)}\n" for note in table.notes)
    return f"{'#' * level} {markdown_text(table.title)}\n\n{body}\n{notes}"


def markdown_document(document: Document, image_format: str) -> str:
    """Writes Markdown that expects its figures in the folder `figures` beside it."""
    return _markdown(Section(document.title, document.blocks), 1, image_format)


def _markdown(block: Block, level: int, image_format: str) -> str:
    match block:
        case Paragraph():
            return f"{markdown_text(block.text)}\n"
        case Items(numbered=True):
            return "".join(f"{n}. {markdown_text(line)}\n" for n, line in enumerate(block.lines, 1))
        case Items():
            return markdown_list(block.lines)
        case Command():
            return f"~~~sh\n{printable(block.text)}\n~~~\n"
        case Table():
            return markdown_table(block, level)
        case Drawing():
            image = f"![{markdown_text(block.title)}](figures/{block.name}.{image_format})\n"
            return f"{image}\n{markdown_text(block.caption)}\n" if block.caption else image
        case Section() if block.style != "appendix":
            parts = [_markdown(inner, level + 1, image_format) for inner in block.blocks]
            heading = f"{'#' * level} {markdown_text(block.title)}\n"
            return "\n".join([heading, *filter(None, parts)]) if any(parts) else ""
    return ""


def csv_text(header: Sequence[str], rows: Iterable[Sequence[Field]]) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerows([_field(value) for value in row] for row in (header, *rows))
    return buffer.getvalue()


def _field(value: Field) -> Field:
    if isinstance(value, str):
        # A spreadsheet would run these as formulas.
        formula = value.lstrip().startswith(("=", "+", "-", "@"))
        formula = formula and not re.fullmatch(r"[+-]\d+", value)  # a class called -1
        return f"'{printable(value)}" if formula else printable(value)
    return round(float(value), 6) if isinstance(value, float) else value


def csv_table(table: Table) -> str:
    """Writes one number in each field, so errors, intervals and marks get their own columns."""
    columns: list[tuple[str, list[Field]]] = []
    for index, name in enumerate(table.header):
        entries = [row[index] for row in table.rows]
        columns.append((name, [e.value if e.label is None else e.label for e in entries]))
        if any(entry.over_trials or entry.error is not None for entry in entries):
            columns.append((f"{name} se", [entry.error for entry in entries]))
        if any(entry.interval for entry in entries):
            for end, side in enumerate(("low", "high")):
                ends: list[Field] = [e.interval[end] if e.interval else None for e in entries]
                columns.append((f"{name} {side}", ends))
    complete = [all(entry.complete for entry in row) for row in table.rows]
    if not all(complete):
        columns.append(("complete", ["yes" if whole else "no" for whole in complete]))
    dropped = [SCREENED_OUT in row[0].marks for row in table.rows]
    if any(dropped):
        columns.append(("screened out", ["yes" if out else "no" for out in dropped]))
    rows = zip(*(fields for _, fields in columns), strict=True)
    return csv_text([name for name, _ in columns], rows)


def records(table: "pd.DataFrame") -> list[dict[str, Any]]:
    """Returns a table's rows as JSON values, with None for what is undefined."""
    rows: list[dict[str, Any]] = json.loads(table.to_json(orient="records", double_precision=15))
    return rows
