"""Tables of labels (`path,domain,label`) or outlines (`slide,annotation,domain`), as entries."""

import re
import sys
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from histodg._util.progress import counted, say
from histodg._util.wording import listing
from histodg.errors import UserError
from histodg.sources import limits, outcomes
from histodg.sources.bags.slide_names import may_be_whole_slide
from histodg.sources.column_advice import OTHER_TARGETS, missing_roles, settle_roles
from histodg.sources.columns import (
    SLIDE_NAMES,
    TARGET_ROLES,
    Header,
    Template,
    as_header,
    column_key,
    find_header,
    target_kind_of,
)
from histodg.sources.entry import Entry, bullets, indented
from histodg.sources.folders import is_image
from histodg.sources.join import joined
from histodg.sources.join_tables import JoinOptions
from histodg.sources.labels import (
    EXCLUDE,
    LabelMap,
    is_lone_dash,
    is_measurement,
    is_missing,
    map_option,
)
from histodg.sources.named_files import NamedFiles
from histodg.sources.names import class_name, group_slides_by_patient, tidy
from histodg.sources.patient_tables import with_slides
from histodg.sources.request import Scoring
from histodg.sources.table import Read, Rows, is_filler, readings, sheet_name, sheet_option

_PROBED_ROWS = 1000


def slides_as_paths(
    ways: Sequence[Read], columns: Mapping[str, str], files: NamedFiles
) -> Mapping[str, str]:
    """Return the roles, with the column of slides as the path if it names features or slides."""
    others = {role: value for role, value in columns.items() if role != "slide"}
    if others.keys() & {"path", "annotation", "mask"}:
        return columns
    for read in ways:
        header = find_header(read(), others)
        if header is None or header.of_slides:
            continue
        for column in _slide_columns(header, columns):
            slides = _first_values(header, read, column)
            # Where most rows repeat a slide, they are the patches that were cut from it.
            of_patches = "slide" not in columns and 2 * len(set(slides)) < len(slides)
            if not of_patches and any(files.knows(slide, may_be_whole_slide) for slide in slides):
                return {**others, "path": column}
    return columns


def _slide_columns(header: Header, columns: Mapping[str, str]) -> list[str]:
    """Return the columns that could stand for the path."""
    if "slide" not in columns:
        if "path" not in header.missing:
            return []
        return [cell for cell in header.cells if column_key(cell) in SLIDE_NAMES]
    annotated = "annotation" in as_header(header.row, header.cells, {}, of_slides=True).matches
    named = as_header(
        header.row, header.cells, {r: columns[r] for r in TARGET_ROLES if r in columns}, False
    )
    if "label" in named.missing or (annotated and not named.given):
        return []
    return [columns["slide"]]


def _first_values(header: Header, read: Read, column: str) -> list[str]:
    template = as_header(header.row, header.cells, {"path": column}, False).given.get("path")
    if template is None:
        return []
    values = []
    for cells in islice((cells for number, cells in read() if number > header.row), _PROBED_ROWS):
        # A bad row is reported when the table is read.
        with suppress(ValueError, IndexError):
            values.append(template.fill(cells))
    return values


_NEEDED = ("path", "slide", "domain", "label", "fold")
"""Every row must have these. A slide may have no annotation."""

Locate = Callable[[str, str], str]
"""Finds a file's path from a cell and its role."""


@dataclass(frozen=True)
class Choices:
    """What the user said of a table or a folder."""

    columns: Mapping[str, str] = field(default_factory=dict)
    files: Sequence[Path] = ()
    map: Sequence[str] = ()
    command: str = "histodg add NAME SOURCE"
    """The start of the command that a message suggests."""
    join: Path | None = None
    scoring: Scoring | None = None
    sheet: str | None = None
    join_sheet: str | None = None
    join_on: Sequence[str] = ()
    skip_unmatched: bool = False
    group_pattern: str | None = None
    positive: str | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    """The readers add each row or file that they leave out on purpose, with the reason."""

    @property
    def labelled(self) -> bool:
        return self.scoring is None or self.scoring.labelled


@dataclass(frozen=True)
class Manifest:
    entries: list[Entry]
    of_slides: bool


def read_manifest(
    path: Path, choices: Choices | None = None, ways: Sequence[Read] = ()
) -> Manifest:
    """Read a table. The entries' paths are relative to its folder, or absolute.

    `ways` stand in for the file, as for a DataFrame.
    """
    choices = choices or Choices()
    ways = _with_joined_table(path, ways or readings(path, choices.sheet), choices)
    files = NamedFiles(path.parent, choices.files)
    if choices.labelled:
        choices = replace(choices, columns=slides_as_paths(ways, choices.columns, files))
        ways, columns = with_slides(str(path), ways, choices.columns, files, choices.left_out)
        choices = replace(choices, columns=columns)
    header, read = choose_header(str(path), ways, choices)
    if len(ways) > 1 and sheet_name(read):
        say(f"note: Read the sheet {sheet_name(read)!r}.")
    for note in header.notes():
        say(f"note: {note}")
    labels = LabelMap(() if header.of_slides else choices.map, choices.left_out)
    entries = read_entries(str(path), header, read(), labels, files.locate)
    finish(str(path), entries, header, labels)
    return Manifest(entries, header.of_slides)


def _with_joined_table(path: Path, ways: Sequence[Read], choices: Choices) -> Sequence[Read]:
    other = choices.join
    if other is None:
        if choices.join_on or choices.join_sheet or choices.skip_unmatched:
            raise UserError("--join-on, --join-sheet and --skip-unmatched need --join TABLE.")
        return ways
    if not other.exists() and (path.parent / other).exists():
        other = path.parent / other
    options = JoinOptions(
        on=choices.join_on,
        columns=choices.columns,
        group_pattern=choices.group_pattern,
        skip_unmatched=choices.skip_unmatched,
        labelled=choices.labelled,
    )
    second = other, readings(other, choices.join_sheet)
    return [joined((path, ways), second, options, choices.left_out)]


def choose_header(title: str, ways: Sequence[Read], choices: Choices) -> tuple[Header, Read]:
    """Find the one reading that has every role, and its header with one column for each."""
    found = [(find_header(read(), choices.columns, choices.labelled), read) for read in ways]
    if choices.scoring and not any(header and header.complete for header, _ in found):
        found = [(h and h.with_domain(choices.scoring.domain), read) for h, read in found]
    complete = [(header, read) for header, read in found if header and header.complete]
    if not complete:
        raise missing_roles(title, found, choices.columns, choices.command, choices.labelled)
    if len(complete) > 1 and sheet_name(complete[0][1]):
        lines = [f"{sheet_option(read)}  ({listing(h.cells, 8)})" for h, read in complete]
        raise UserError(
            f"{title} has {len(complete)} sheets that could be meant. Choose one:"
            + indented(lines).rstrip()
        )
    # A wrong delimiter leaves the whole header in one cell.
    header, read = max(complete, key=lambda pair: len(pair[0].cells))
    if choices.scoring and not header.labelled:
        header = replace(header, default_domain=choices.scoring.domain)
    return settle_roles(title, header, read), read


class _NoLabel(ValueError):
    """A row's label is empty or a stand-in, so that `--map` could leave the row out."""

    def __init__(self, problem: str, label: str) -> None:
        super().__init__(problem)
        self.label = label


def read_entries(
    title: str, header: Header, rows: Rows, labels: LabelMap, locate: Locate
) -> list[Entry]:
    """Make an entry of each row that `--map` keeps, or refuse all the bad rows at once."""
    roles, unused = header.roles(), header.unused() if header.labelled else []
    kind = target_kind_of(roles)
    entries, problems, stand_ins = [], [], []
    for number, cells in rows:
        if number <= header.row or cells == header.cells or is_filler(cells):
            continue
        try:
            values = _values(cells, roles, header)
            cell = (
                values.get("label", "") if kind == "classes" else outcomes.cell_to_map(kind, values)
            )
            if (label := labels(cell, f"{title}, row {number}")) is None:
                continue
            if kind != "classes":
                if is_missing(cell, "label"):
                    role = next(role for role in TARGET_ROLES if values.get(role) == cell)
                    raise _NoLabel(_missing(role, cell), cell)
                values["label"] = label = outcomes.label_of(kind, values, label)
                gap = outcomes.missing_time_of_death(header.cells, cells, roles.get("time"), label)
                if gap is not None:
                    if labels(gap, f"{title}, row {number}") is None:
                        continue
                    raise _NoLabel(f"the patient died, and {_missing('time', gap)}", gap)
            elif "label" in values:
                values["label"] = label
            _require_present(values, cells, labels)
            entries.append(_entry(number, values, locate))
            other = {header.cells[at]: sys.intern(cells[at]) for at in unused if at < len(cells)}
            entries[-1].other = other or None
        except ValueError as problem:
            problems.append(f"row {number}: {problem}")
            if isinstance(problem, _NoLabel):
                stand_ins.append(problem.label)
    if problems:
        # A column of ages is refused as such, and not for its gaps.
        _require_classes(title, header, entries)
        advice = outcomes.advice_on_events(labels) if "event" in roles else ""
        if "time" in roles and stand_ins:
            advice += outcomes.advice_on_times(header.cells, roles["time"])
        raise _unusable(title, problems, stand_ins, advice)
    return entries


def finish(title: str, entries: list[Entry], header: Header, labels: LabelMap) -> None:
    """Check what only all the rows together can show, and group slides by their patients."""
    if not labels.uses:
        raise UserError(f"{title} has a header and no rows. Add a row for each file.")
    names = list({entry.label for entry in entries})
    _require_classes(title, header, entries)
    if event := header.given.get("event"):
        outcomes.require_plain_events(title, header.cells[event.fields[0][0]], labels)
    labels.report("patch" if all(e.column or is_image(e.path) for e in entries[:1]) else "row")
    if dashes := [entry for entry in entries if is_lone_dash(entry.label, names)]:
        raise _unusable(title, [f"{e.where}: {_missing('label', '-')}" for e in dashes], ["-"])
    if header.groups_are_slides:
        group_slides_by_patient(entries)


def _require_classes(title: str, header: Header, entries: Sequence[Entry]) -> None:
    template = header.roles().get("label")
    if template is None:
        return
    column = header.cells[template.fields[0][0]]
    values = sorted(set(map(class_name, {entry.label for entry in entries})))
    if is_measurement(column, values):
        raise UserError(
            f"{title}: {column} holds {len(values):,} different numbers ({listing(values, 4)}), "
            f"so it is a measurement or an id, and not a class. {OTHER_TARGETS} Or name a column "
            "of classes with --column label=COLUMN. If these are codes, name them with --map "
            "CODE=CLASS."
        )


def _unusable(
    title: str, problems: list[str], stand_ins: Sequence[str], advice: str = ""
) -> UserError:
    remedy = f"Mend or delete them.{advice}"
    if stand_ins:
        options = " ".join(map_option(label, EXCLUDE) for label in dict.fromkeys(stand_ins))
        remedy += f" To leave out the rows without a label, add:\n  {options}"
    return UserError(
        f"{title} has {counted(len(problems), 'row')} that cannot be used:"
        f"{bullets(problems)}{remedy}"
    )


def _values(cells: list[str], roles: dict[str, Template], header: Header) -> dict[str, str]:
    """Return each role's value in a row."""
    width = len(header.cells)
    if any(cells[width:]):
        raise ValueError(
            f"{len(cells)} cells under a header of {width}; quote a value that holds the delimiter"
        )
    padded = cells + [""] * (width - len(cells))
    values = {role: template.fill(padded) for role, template in roles.items()}
    if any("\n" in value or "\r" in value for value in values.values()):
        raise ValueError("a cell holds a line break; is a quote left open?")
    if odd := [value for value in values.values() if "\0" in value or "\x1b" in value]:
        raise ValueError(f"{odd[0]!r} holds a control character")
    if header.default_domain and is_missing(values.get("domain", ""), "domain"):
        values["domain"] = header.default_domain
    return values


def _require_present(values: dict[str, str], cells: list[str], labels: LabelMap) -> None:
    if empty := [role for role in _NEEDED if values.get(role) == ""]:
        problem = f"no {' or '.join(empty)} in {', '.join(filter(None, cells))[:200]!r}"
        raise _NoLabel(problem, "") if "label" in empty else ValueError(problem)
    if "label" in values and labels.is_missing(values["label"]):
        raise _NoLabel(_missing("label", values["label"]), values["label"])
    if is_missing(values["domain"], "domain"):
        raise ValueError(_missing("domain", values["domain"]))
    if "fold" in values and is_missing(values["fold"], "label"):
        raise ValueError(_missing("fold", values["fold"]))


def _missing(role: str, cell: str) -> str:
    return f"the {role} {cell!r} stands for a missing value" if cell else f"the {role} is empty"


def _entry(row: int, values: dict[str, str], locate: Locate) -> Entry:
    group, annotation = tidy(values.get("group", "")), values.get("annotation", "")
    role = "path" if "path" in values else "slide"
    entry = Entry(
        path=locate(values[role], role),
        domain=sys.intern(values["domain"]),
        label=sys.intern(values.get("label", "")),
        group="" if is_missing(group) else sys.intern(group),
        mpp=_mpp(values.get("mpp", "")),
        row=row,
        annotation=locate(annotation, "annotation") if annotation else "",
    )
    if "fold" in values:
        name = re.sub(r"^fold_?(?=.)", "", class_name(values["fold"]))
        entry.fold = sys.intern(f"fold {name}")
    if entry.annotation == entry.path and is_image(entry.path):
        raise ValueError(f"the annotation {annotation!r} leads to the slide itself")
    return entry


def _mpp(cell: str) -> float | None:
    typed = unicodedata.normalize("NFKC", cell).lower()
    if is_missing(typed):
        return None
    # No scan has 1,008 µm/px, so a comma can only be the decimal mark.
    found = re.fullmatch(r"\+?(\d*[.,]?\d+(?:e[-+]?\d+)?)\s*(?:[uµμ]m(?:/px|/pixel)?)?", typed)
    least, most = limits.FINEST_MPP, limits.COARSEST_MPP
    if not found or not least <= (value := float(found[1].replace(",", "."))) <= most:
        raise ValueError(f"mpp {cell!r} is not a number of µm/px between {least} and {most}")
    return value
