"""What to ask someone whose table has no column for a role, or several."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice

from histodg._util.progress import counted
from histodg._util.wording import listing
from histodg.errors import UserError, unknown
from histodg.sources.columns import (
    PATIENT_NAMES,
    SLIDE_NAMES,
    Header,
    as_header,
    column_key,
    column_option,
    is_derived,
    table_kinds,
    unlabelled_header,
)
from histodg.sources.entry import indented
from histodg.sources.folders import is_image
from histodg.sources.labels import column_words, is_measurement, is_missing
from histodg.sources.names import match_key
from histodg.sources.table import (
    HEADER_ROWS,
    Read,
    Rows,
    is_comment,
    is_filler,
    possible_headers,
    sheet_name,
)

ROWS_SAMPLED = 5000
COLUMNS_SHOWN = 50
MOST_CATEGORIES = 50

OTHER_TARGETS = (
    "To predict a number in place of a label, give --column value=COLUMN. For survival, give "
    "--column time=COLUMN --column event=COLUMN."
)
_HINTS = {
    "label": "label|class|diagnos|grade|type|target|tumou?r|majority|truth",
    "domain": "site|cent|hospital|scanner|lab(?!el)|source|provider|cohort|organ|__split__",
}
_NO_LABEL = re.compile(
    r"censor\w*|events?|died|dead|death|vital|survival|os|dss|dfs|dfi|pfs|pfi|rfs"
    r"|time|days?|months?|years?|date|age|u?u?id|index|unnamed|fold|split"
)
"""Words in the names of columns that are never advised as the label."""
_SUFFIXES = {"slide": ".svs", "annotation": ".xml", "path": ".png"}
_CATEGORIES = ("domain", "label", "group")

Values = dict[str, Counter[str]]
"""How often each column holds each value."""


def settle_roles(title: str, header: Header, read: Read) -> Header:
    """Leave each role one column, or ask which is meant if the choice would change the dataset."""
    matches = {}
    for role, places in header.matches.items():
        first, *others = [*places, *header.rivals.get(role, [])]
        rivals = [at for at in others if _differ(role, _cell_pairs(header, read(), first, at))]
        if not rivals:
            matches[role] = [first]
        elif header.labelled or role not in _CATEGORIES:
            raise _ambiguous(title, role, [first, *rivals], header, read)
    return replace(header, matches=matches)


def _cell_pairs(header: Header, rows: Rows, first: int, second: int) -> set[tuple[str, str]]:
    pairs = set()
    for number, cells in rows:
        if number > header.row and cells != header.cells and not is_filler(cells):
            padded = cells + [""] * (len(header.cells) - len(cells))
            pairs.add((padded[first], padded[second]))
    return pairs


def _differ(role: str, pairs: set[tuple[str, str]]) -> bool:
    """Tell whether the second of two columns would give a role other values than the first."""
    if role not in _CATEGORIES:
        return any(second and first != second for first, second in pairs)
    pairs = {(_category(first), _category(second)) for first, second in pairs}
    firsts, seconds = {pair[0] for pair in pairs}, {pair[1] for pair in pairs}
    # An old and a corrected label can divide the rows alike, and still be each other's opposite.
    if role == "label" and any(b and b != a and b in firsts for a, b in pairs):
        return True
    if not any(seconds) or (len(seconds) == 1 and role != "group"):
        return False
    fills_gaps = any(second and not first for first, second in pairs)
    # A site's name and its number divide the rows alike.
    return fills_gaps or not len(pairs) == len(firsts) == len(seconds)


def _category(cell: str) -> str:
    return "" if is_missing(cell, "part") else match_key(cell)


def _ambiguous(title: str, role: str, places: list[int], header: Header, read: Read) -> UserError:
    names = [header.cells[at] for at in places]
    if len(set(names)) < len(names):
        return UserError(f"{title}: more than one column is called {names[0]}. Rename all but one.")
    values = _values(header, read())
    lines = [
        f"{column_option(role, name)}  ({counted(len(values[name]), 'value')}: "
        f"{_examples(values[name])})"
        for name in names
    ]
    message = (
        f"{title}: the {role} could be in {' or in '.join(names)}, and they differ. Choose one:"
        f"{indented(lines)}"
    )
    if role == "group":
        message += "The group is the patient, and not the arm of a study."
    return UserError(message.rstrip())


def missing_roles(
    title: str,
    found: Sequence[tuple[Header | None, Read]],
    columns: Mapping[str, str],
    command: str,
    labelled: bool = True,
) -> UserError:
    """Show a table's columns, and a command to try.

    `found` has each reading of the table with its nearest header, if any role was in it.
    """
    if near := [(header, read) for header, read in found if header]:
        header, read = max(near, key=lambda pair: pair[0].found)
    else:
        number, cells, read = first_full_row([read for _, read in found])
        if not any(cells) or any(map(is_image, cells)):
            return UserError(
                f"{title} has no header in its first {HEADER_ROWS} rows. Add a first row that "
                "names the columns, such as path,domain,label."
            )
        if labelled:
            header = as_header(number, cells, columns, table_kinds(columns)[0])
        else:
            header = unlabelled_header(number, cells, columns)
    values = _values(header, read())
    lines = [f"{name}: {_examples(seen)}" for name, seen in values.items()]
    contents = f"Its columns hold:{indented(lines, COLUMNS_SHOWN)}"
    place = title
    if sheet := sheet_name(read):
        place += f", sheet {sheet!r}"
    if header.row:
        place += f", row {header.row}"
    if others := [sheet_name(other) for _, other in found if sheet and other is not read]:
        contents += f"--sheet NAME reads another sheet: {listing(others, 12)}.\n"
    if "label" in header.missing and "group" in header.matches and "--join" not in command:
        contents += "--join TABLE adds the columns of a second table, such as the patients'.\n"
    if header.absent:
        name = header.absent[0]
        cause = f"--column: {unknown('column', name, values)}"
        if header.cells.count(name) > 1:
            cause = f"more than one column is called {name}. Rename all but one."
        return UserError(f"{place}: {cause} {contents.rstrip()}")
    return UserError(
        f"{place}: no column for {' or '.join(header.missing)}. {contents}"
        + _advice(header, values, columns, command)
    )


def _advice(header: Header, values: Values, columns: Mapping[str, str], command: str) -> str:
    used = {header.cells[at] for places in header.matches.values() for at in places}
    used |= {header.cells[t.fields[0][0]] for t in header.given.values() if t.is_column}
    named, lines = dict(columns), []
    for role in header.missing:
        free = {name: seen for name, seen in values.items() if seen and name not in used}
        if role in _SUFFIXES:
            fitting = _file_columns(values, free, role)
        else:
            fitting = _category_columns(values, free, role)
        hinted = [name for name in fitting if role in _SUFFIXES or _is_hinted(name, role)]
        if len(hinted) == 1:
            named[role] = hinted[0]
            used.add(hinted[0].split("}")[0].lstrip("{"))
            continue
        named[role] = "COLUMN"
        if fitting:
            lines.append(f"The {role} could be in: {listing([*hinted, *fitting], 12)}.")
        elif role == "label":
            lines.append("No column holds classes.")
    if "label" in header.missing:
        lines.append(OTHER_TARGETS)
    if "domain" in header.missing:
        lines.append("If all samples are of one site, give --column domain=none.")
    options = [column_option(role, value) for role, value in named.items()]
    if set(header.missing) & set(_SUFFIXES) and "--files" not in command:
        options.append("--files FOLDER")
    lines += [
        "Name each role's column, or a template such as 'path={site}_{id}.png'. Check and "
        "complete this command:",
        f"  {command} {' '.join(options)}",
    ]
    if header.labelled:
        lines.append(
            "Patches, feature files and slides with one label need path, domain and label; "
            "annotated slides need slide, annotation and domain."
        )
    return "\n".join(lines)


def first_full_row(ways: Sequence[Read]) -> tuple[int, list[str], Read]:
    """Find what looks like the header of a table whose columns have no known name.

    It is the first mostly filled row of the commonest width, in the first sheet that has one or by
    the delimiter that gives most columns.
    """
    candidates: list[tuple[int, list[str], Read]] = []
    for read in ways:
        rows = possible_headers(read())
        rows = [row for row in rows if not is_comment(row[1])] or rows
        for width, _ in Counter(len(cells) for _, cells in reversed(rows)).most_common(1):
            full = ((n, c, read) for n, c in rows if len(c) == width and c.count("") <= width / 2)
            candidates += islice(full, 1)
    if candidates and sheet_name(ways[0]):
        return next((row for row in candidates if len(row[1]) > 1), candidates[0])
    return max(candidates, key=lambda row: len(row[1]), default=(0, [""], ways[0]))


def _values(header: Header, rows: Rows) -> Values:
    values: Values = {name: Counter() for name in header.cells if name}
    for number, cells in islice(rows, ROWS_SAMPLED):
        for name, cell in zip(header.cells, cells, strict=False):
            if name and cell and number > header.row:
                values[name][cell] += 1
    return values


def _examples(seen: Counter[str]) -> str:
    shown = [repr(value[:40]) for value in islice(seen, 3)]
    if len(seen) > len(shown):
        shown.append("...")
    return ", ".join(shown) or "nothing"


def _file_columns(values: Values, free: Values, role: str) -> list[str]:
    """Return the column or template that most likely names each row's file, if there is one."""

    def is_unique(name: str) -> bool:
        return len(values[name]) == values[name].total()

    def has_suffix(name: str) -> bool:
        return all(re.search(r"\.[A-Za-z]\w{1,6}$", value) for value in values[name])

    def fit(name: str) -> tuple[bool, bool, int]:
        return has_suffix(name) and is_unique(name), name.lower().endswith("id"), len(values[name])

    # No table of patches names another slide in each row.
    slides = [n for n in values if column_key(n) in SLIDE_NAMES and len(values[n]) > 1]
    if role == "path" and (unique := list(filter(is_unique, slides))):
        return unique[:1]
    if not free:
        return []
    name = max(free, key=fit)
    return [name if has_suffix(name) else f"{{{name}}}{_SUFFIXES[role]}"]


def _category_columns(values: Values, free: Values, role: str) -> list[str]:
    """Return the columns that could hold classes or domains, which are a few recurring names."""
    fitting = []
    for name, seen in free.items():
        present = [value for value in seen if not is_missing(value, role)]
        if len(present) > MOST_CATEGORIES or is_measurement(name, present):
            continue
        if column_key(name) in (*PATIENT_NAMES, *SLIDE_NAMES) or len(seen) == seen.total() > 2:
            continue
        if role == "label" and (is_derived(name) or _is_never_label(name)):
            continue
        fitting.append(name)
    if role == "domain" and not any(_is_hinted(name, role) for name in fitting):
        # TCGA's names start with the site that gave the tissue.
        tcga = [n for n, seen in values.items() if seen and all(v[:5] == "TCGA-" for v in seen)]
        fitting += [f"{{{name}:.7}}" for name in tcga[:1]]
    return fitting


def _is_never_label(name: str) -> bool:
    return any(map(_NO_LABEL.fullmatch, column_words(name)))


def _is_hinted(name: str, role: str) -> bool:
    """Tell whether a column's name suggests the role, as tumor_site does not for the domain."""
    if role == "domain" and name.endswith(":.7}"):
        return True
    if role == "domain" and re.search(_HINTS["label"], name, re.IGNORECASE):
        return False
    return re.search(_HINTS[role], name, re.IGNORECASE) is not None
