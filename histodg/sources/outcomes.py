"""A table's cells as the label of a target without classes: a value, or a time and an event."""

import re
from collections.abc import Collection, Mapping, Sequence

from histodg.errors import UserError
from histodg.sources.columns import Template, column_option
from histodg.sources.labels import LabelMap, column_words, is_missing, map_option
from histodg.targets.base import TARGETS
from histodg.targets.survival import CENSORED_WORDS, EVENT_WORDS, Survival

_CODES = {"0": "1", "1": "0", "true": "false", "false": "true", "yes": "no", "no": "yes"}
"""These say nothing without their column's name. Each is given with its opposite."""
_OF_AN_EVENT = re.compile(
    r"events?|died|dead|deaths?|deceased|recur\w*|relapse\w*|progress\w*|failure|failed"
    r"|os|dss|dfs|dfi|pfs|pfi|rfs"
)
_OF_ITS_OPPOSITE = re.compile(
    r"\w*(?:cens|cnsr)\w*|c|cen|cns|lost|alive|living|surviv(?:ed|or|ing)|free|no|not|non"
)


def cell_to_map(kind: str, values: Mapping[str, str]) -> str:
    """Returns the cell that `--map` applies to: a missing one, or else the event or the value."""
    cells = [values[role] for role in TARGETS[kind].columns]
    return next((cell for cell in cells if is_missing(cell, "label")), cells[-1])


def label_of(kind: str, values: Mapping[str, str], mapped: str) -> str:
    """Writes a row's label. `mapped` is what `--map` made of its `cell_to_map`."""
    target = TARGETS[kind]
    try:
        return target.label_of({**values, target.columns[-1]: mapped})
    except UserError as error:
        raise ValueError(str(error)) from None


def require_plain_events(title: str, column: str, labels: LabelMap) -> None:
    """Refuses codes such as 0 and 1, unless the column's name or `--map` explains them."""
    words = column_words(column)
    is_plain = any(map(_OF_AN_EVENT.fullmatch, words)) and not any(
        map(_OF_ITS_OPPOSITE.fullmatch, words)
    )
    codes = sorted({cell.lower() for cell in labels.unmapped()} & _CODES.keys())
    if codes and not is_plain:
        yes = next(code for code in (codes[0], _CODES[codes[0]]) if code in EVENT_WORDS)
        raise UserError(
            f"{title}: in the column {column}, {yes} could mean that the event happened, or that "
            "follow-up ended without it, as in CLAM's `censorship`. Say which:\n"
            f"  {_options([yes], [_CODES[yes]], codes)}  ({yes} is the event)\n"
            f"  {_options([_CODES[yes]], [yes], codes)}  ({yes} is censored)"
        )


def advice_on_events(labels: LabelMap) -> str:
    """Says how to name the event codes that are not known, if there are any."""
    cells = [cell for cell in labels.unmapped() if not is_missing(cell, "label")]
    if not (odd := sorted(c for c in cells if c.lower() not in EVENT_WORDS | CENSORED_WORDS)):
        return ""
    example = f"{map_option(odd[0], 'event')} or {map_option(odd[0], 'censored')}"
    return f" Say what each of the event column's codes means, as with {example}."


def missing_time_of_death(
    columns: Sequence[str], cells: Sequence[str], time: Template | None, label: str
) -> str | None:
    """Returns the empty cell of a patient who died, where a later column would stand in for it."""
    if time is None or time.around:
        return None
    place = time.fields[0][0]
    if "death" not in columns[place].lower() or not is_missing(cells[place]):
        return None
    return cells[place] if Survival().encode(label)[1] else None


def advice_on_times(columns: Sequence[str], time: Template) -> str:
    """Warns against leaving out the living, whose time a registry may keep in another column."""
    place = time.fields[0][0]
    others = [c for c in columns if c != columns[place] and re.search("follow|contact", c.lower())]
    if not (others and time.is_column) or "death" not in columns[place].lower():
        return ""
    both = column_option("time", f"{columns[place]}|{others[0]}")
    return f" Do not leave out the living for want of a time of death. Give {both}."


def _options(events: list[str], censored: list[str], present: Collection[str]) -> str:
    meanings = {**dict.fromkeys(events, "event"), **dict.fromkeys(censored, "censored")}
    return " ".join(
        map_option(code, to) for code, to in sorted(meanings.items()) if code in present
    )
