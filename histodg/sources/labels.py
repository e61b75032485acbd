"""What a label can be: missing, a measurement, or a class that `--map` may rename."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Sequence

from histodg._util.progress import counted, say
from histodg.errors import UserError, unknown
from histodg.sources.entry import indented
from histodg.sources.names import class_name, match_key, tidy

_NOTHING = frozenset(
    {
        *("", "?", "??", "???", "n/a", "n.a.", "nan", "<na>", "nat", "null", "\\n", "(blank)"),
        *("#n/a", "#nv", "#na", "#null!", "#ref!", "#value!", "#name?", "#div/0!", "#num!"),
    }
)
_DASHES = frozenset({"-", "--", "–", "—", "."})
# NA can be North America, "none" a grade, and "-" the opposite of "+".
_MISSING = {
    "part": _NOTHING,
    "domain": _NOTHING | _DASHES,
    "label": _NOTHING | _DASHES - {"-"} | {"na"},
    "optional": _NOTHING | _DASHES | {"na", "none", "unknown"},
}
_UNRECORDED = re.compile(
    r"'--|\[(not[ _]\w+|unknown|discrepancy|pending|completed)\]"
    r"|not[ _](reported|available|recorded|allowed[ _]to[ _]collect)|missing"
)
"""What TCGA, the GDC and other registries write in place of a value."""
_UNDECIDED = re.compile(r"unknown|not[ _](applicable|evaluated|assessed|done|tested)")
"""These are no diagnosis, though a site may be called so."""
_NUMBER = re.compile(r"[-+]?(\d+|\d*[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_MEASURE_WORDS = frozenset({"age", "time", "day", "days", "month", "months", "year", "years"})
_CLASS_WORDS = frozenset({"group", "class", "category", "bin", "band", "label", "point"})

MOST_GRADES = 10
"""The most values that a scale of numbered grades is taken to have."""
LABELS_SHOWN = 50
EXCLUDE, IGNORE = "exclude", "ignore"
OTHERS = "*"
"""In `--map`, it stands for every label that is not named."""


def is_missing(value: str, role: str = "optional") -> bool:
    """Tell whether a cell stands for a missing value in a column of this role."""
    text = value.lower()
    if text in _MISSING[role] or _UNRECORDED.fullmatch(text):
        return True
    if role == "domain":
        return value == "None"
    return role != "part" and _UNDECIDED.fullmatch(text) is not None


def column_words(column: str) -> set[str]:
    """Split a column's name, such as OS.time or ageAtDiagnosis, into its words."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column)
    return set(re.findall(r"[^\W\d_]+", spaced.lower()))


def is_measurement(column: str, values: Collection[str]) -> bool:
    """Tell whether a column's different values are amounts, such as ages, and not classes."""
    if len(values) <= 2:
        return False
    # Registries cap ages and sizes, as in 90+ or >89.
    amounts = [value.strip("<>=≤≥+% ") for value in values]
    if not all(map(_NUMBER.fullmatch, amounts)):
        return False
    words = column_words(column)
    if words & _MEASURE_WORDS and not words & _CLASS_WORDS:
        return True
    numbers = [float(amount.replace(",", ".")) for amount in amounts]
    whole = all(number.is_integer() for number in numbers)
    # Classes are numbered from 0 or 1, though a table need not have them all.
    numbered = whole and min(numbers) <= 1 and max(numbers) < 2 * len(numbers)
    return len(numbers) > MOST_GRADES and not numbered


def is_lone_dash(label: str, labels: Sequence[str]) -> bool:
    return label == "-" and not any(other.startswith("+") for other in labels)


def map_option(name: str, target: str) -> str:
    """Spell a `--map` so that a shell passes it on unchanged."""
    if not name:
        return f"--map '={target}'"  # zsh expands a word that starts with =
    return f"--map {shlex.quote(f'{name}={target}')}"


def parse_map(assignments: Sequence[str]) -> dict[str, str]:
    """Return the class of each name, as the name was typed."""
    targets: dict[str, str] = {}
    mapping = {}
    for assignment in assignments:
        name, equals, target = (part.strip() for part in assignment.rpartition("="))
        if not equals or not target:
            raise UserError(f"--map {assignment!r} is not NAME=CLASS, as in --map 1=tumor.")
        mapping[name] = EXCLUDE if class_name(target) == "drop" else class_name(target)
        if targets.setdefault(match_key(name), mapping[name]) != mapping[name]:
            raise UserError(f"--map gives {name!r} two classes. Keep one.")
    return mapping


class LabelMap:
    """Renames, merges and drops labels. A label that it does not name stays as it is."""

    def __init__(
        self, assignments: Sequence[str] = (), left_out: dict[str, str] | None = None
    ) -> None:
        given = parse_map(assignments)
        self.others = given.pop(OTHERS, None)
        self.targets = {match_key(name): target for name, target in given.items()}
        self.typed = {match_key(name): name for name in given}
        self.uses: Counter[str] = Counter()
        self.left_out = {} if left_out is None else left_out
        """The place of each sample that was dropped, and why."""
        self._known: dict[str, str | None] = {}

    def __call__(self, label: str, where: str) -> str | None:
        """Return the class of a sample's label, or None if the sample is left out."""
        self.uses[label] += 1
        if label not in self._known:
            target = self._target(label)
            self._known[label] = None if target in (EXCLUDE, IGNORE) else target or label
        if self._known[label] is None:
            self.left_out[tidy(where)] = f"--map leaves out the label {label!r}"
        return self._known[label]

    def unmapped(self) -> list[str]:
        """List the labels that were seen, and that `--map` says nothing of."""
        return [label for label in self.uses if self._target(label) is None]

    def is_missing(self, name: str) -> bool:
        """Tell whether a class is a stand-in. One that the user asked for is not."""
        return is_missing(name, "label") and name not in (*self.targets.values(), self.others)

    def _target(self, label: str) -> str | None:
        key = match_key(label)
        if key in self.targets:
            return self.targets[key]
        # Under dcis=tumor and *=exclude, what is already called tumor stays.
        if key in map(match_key, self.targets.values()):
            return None
        # A sample without a label is not known to belong with the others.
        if is_missing(label, "label") and self.others not in (EXCLUDE, IGNORE):
            return None
        return self.others

    def report(self, noun: str = "patch") -> None:
        """Show what became of each label, once all are seen, and refuse a mistyped name."""
        seen = set(map(match_key, self.uses))
        for key, name in self.typed.items():
            if key not in seen:
                raise UserError(f"--map: {unknown('label', name, sorted(self.uses))}")
        if not any(target is not None for target in self._known.values()):
            raise UserError("--map leaves out every label. Keep two or more.")
        if self.targets or self.others:
            lines = [
                f"{label!r} ({counted(count, noun)}): {self._known[label] or 'left out'}"
                for label, count in sorted(self.uses.items())
                if len(self.uses) <= LABELS_SHOWN or self._known[label] != label
            ]
            say(f"Labels, and their classes:{indented(lines, LABELS_SHOWN).rstrip()}")
