"""Gives each class, domain and group one spelling, and finds patients in file names.

A group is the slide or patient that a sample comes from, which a split must keep together.
"""

import re
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from histodg._util.progress import counted, say
from histodg.errors import UserError, unknown
from histodg.sources.entry import Entry, bullets

USUAL_POSITIVES = (
    *("tumor", "mitosis", "1", "mitotic_figure", "metastasis"),
    *("cancer", "malignant", "positive", "true", "yes"),
)

_INVISIBLE = re.compile("[\u200b-\u200d\u2060\ufeff]")
_SPLIT = re.compile(
    r"(?:(?:id|ood|internal|external)_?)?(train|test|val|dev|eval|holdout|tune|tuning)"
    r"(?:ing|id|idate|idation|uation)?(?:_?(?:set|data|split))?"
)
_GRADE = r"(?:[ivx]{1,4}[abc]?)"
# This matches the underscores that `match_key` drops, which are all but those between two digits.
# A range such as ii_iii or a_b is matched first and whole, so that it can be kept.
_SEPARATOR = re.compile(
    rf"(?P<range>(?<![^\W_])(?:stage|grade|g)?{_GRADE}(?:_{_GRADE})+(?![^\W_])|^[a-z]_[a-z]$)"
    r"|(?<!\d)_|_(?!\d)"
)
_TCGA_CASE = re.compile(r"TCGA-[0-9A-Z]{2}-[0-9A-Z]{4}(?![0-9A-Z])", re.IGNORECASE)
_CAMELYON17_PATIENT = re.compile(r"patient_(\d{3})_node_\d", re.IGNORECASE)
# Without coordinates after it, tumor_001 is more likely a patch's number than a slide's.
_CAMELYON16_SLIDE = re.compile(
    r"(?<![a-z])(?<!non[_-])((?:tumor|normal|test)_\d{3})(?:\.tif)?[_-](?:x_?)?\d+[_-](?:y_?)?\d+",
    re.IGNORECASE,
)


def tidy(text: str) -> str:
    """Return text with composed accents, single spaces and no invisible characters.

    Names that look the same then compare as equal.
    """
    if not text.isascii():
        # A file name that is not UTF-8 arrives with surrogates, which no file could store.
        raw = text.encode(errors="surrogateescape")
        try:
            text = raw.decode()
        except UnicodeDecodeError:
            text = raw.decode("cp1252", errors="replace")
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    return " ".join(text.split())


def class_name(label: str) -> str:
    """Return a label as it is stored: `Non-Tumour` is `non_tumor`, and `HER2-` keeps its sign."""
    name = tidy(label).lower().replace("tumour", "tumor")
    name = re.sub(r"(?<=[^\W_])[\s_\u2010-\u2014-]+(?=[^\W_])", "_", name)
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", name).replace("nontumor", "non_tumor")


def match_key(name: str) -> str:
    """Return a name without its case and spacing, for comparing spellings.

    A range keeps its separator, so that 1-2 is not 12, I-II not III, and A-B not AB.
    """
    return _SEPARATOR.sub(lambda found: found["range"] or "", class_name(name))


def class_names(labels: Iterable[str]) -> dict[str, str]:
    """Return each label's stored name.

    Of spellings that differ only in separators the longest is kept, so `lookalike` beside
    `look_alike` becomes `look_alike`.
    """
    spellings = set(labels)
    by_length = sorted({class_name(label) for label in spellings}, key=lambda n: (len(n), n))
    kept = {match_key(name): name for name in by_length}
    return {label: kept[match_key(label)] for label in spellings}


def unify_spelling(entries: Sequence[Entry], of_labels: bool = True) -> None:
    """Merge labels, and domains, that differ only in how they were typed."""
    labels = class_names(entry.label for entry in entries) if of_labels else {}
    commonest: dict[str, str] = {}
    counts = Counter(entry.domain for entry in entries)
    domains = {
        name: commonest.setdefault(tidy(name).casefold(), tidy(name))
        for name in sorted(counts, key=lambda name: (-counts[name], name))
    }
    for kind, renamed in (("class", labels), ("domain", domains)):
        merged = defaultdict(list)
        for spelling, name in sorted(renamed.items()):
            merged[name].append(repr(spelling))
        for name, spellings in merged.items():
            if len(spellings) > 1:
                say(f"note: Read {', '.join(spellings)} as one {kind}, {name}.")
    for entry in entries:
        entry.label, entry.domain = labels.get(entry.label, entry.label), domains[entry.domain]


def positive_class(classes: Sequence[str], named: str | None) -> str | None:
    """Return the positive class, which is `named` or else the one in `USUAL_POSITIVES`.

    With more than two classes there is none.
    """
    if len(classes) > 2:
        if named is not None:
            raise UserError(
                f"--positive is for two classes, and there are {len(classes)}: "
                f"{', '.join(classes)}. Leave it out, and F1 is the average over the classes."
            )
        return None
    if named is not None:
        for name in classes:
            if match_key(name) == match_key(named):
                return name
        raise unknown("positive class", named, classes)
    usual = [name for name in classes if name in USUAL_POSITIVES]
    if len(usual) != 1:
        raise UserError(
            f"F1 needs a positive class, and the names {' and '.join(classes)} do not show which "
            "it is. Name it with --positive CLASS."
        )
    return usual[0]


def split_name(name: str) -> str:
    """Return the split that a name such as `Training set` or `valid` means, or ""."""
    found = _SPLIT.fullmatch(class_name(name))
    return found[1] if found else ""


def tcga_case(name: str) -> str:
    """Return the TCGA patient barcode in a name, such as `TCGA-A1-A0SB`, or ""."""
    found = _TCGA_CASE.search(name)
    return found[0].upper() if found else ""


def recognized_group(path: str) -> str:
    """Return the patient in a TCGA or CAMELYON17 name, the slide in a CAMELYON16 name, or ""."""
    # Only the file and its own folder are read, since higher folders may be named after anything.
    for name in reversed(path.split("/")[-2:]):
        if case := tcga_case(name):
            return case
        if found := _CAMELYON17_PATIENT.search(name):
            return f"patient_{found[1]}"
        if found := _CAMELYON16_SLIDE.search(name):
            return found[1].lower()
    return ""


def from_tcga(entries: Iterable[Entry]) -> bool:
    """Return whether any name shows TCGA data, on which a backbone may have been pretrained."""
    return any(tcga_case(entry.group) or tcga_case(entry.name) for entry in entries)


def patients_of_slides(entries: Iterable[Entry]) -> dict[str, str]:
    """Return the patient of each group that is one of several slides of the same patient.

    The patient is read from the group's name, or else from its files' names if they all agree.
    """
    recognized: dict[str, set[str]] = defaultdict(set)
    for entry in entries:
        # One file that names no patient settles it, so the group's other files are not searched.
        if entry.group and "" not in recognized[entry.group]:
            recognized[entry.group].add(recognized_group(entry.name))
    patients = {}
    for group, in_files in recognized.items():
        if patient := recognized_group(group) or (len(in_files) == 1 and min(in_files)):
            patients[group] = patient
    slide_counts = Counter(patients.values())
    return {
        group: patient
        for group, patient in patients.items()
        if slide_counts[patient] > 1 and group != patient
    }


def group_slides_by_patient(entries: Sequence[Entry]) -> None:
    """Join the slides of a patient, who could otherwise be on both sides of a split."""
    _regroup(entries, patients_of_slides(entries))


def _regroup(entries: Sequence[Entry], patients: dict[str, str]) -> None:
    if patients:
        slide, patient = min(patients.items())
        say(f"note: Grouped slides by the patient that their names show, as {slide} in {patient}.")
        for entry in entries:
            entry.group = patients.get(entry.group, entry.group)


def unify_groups(entries: Sequence[Entry]) -> None:
    """Merge a domain's groups that differ only in case or separators, such as p17 and P-17.

    Leading zeros count, so p017 stays another patient.
    """
    first: dict[tuple[str, str], str] = {}
    spellings = {
        (domain, group): first.setdefault((domain, match_key(group)), group)
        for domain, group in sorted({(entry.domain, entry.group) for entry in entries})
    }
    for entry in entries:
        entry.group = spellings[entry.domain, entry.group]


def assign_groups(entries: Sequence[Entry], pattern: str | None) -> None:
    """Take every group from the pattern or, without one, fill the gaps from well-known names."""
    if pattern is None:
        for entry in entries:
            entry.group = sys.intern(entry.group or recognized_group(entry.name))
    else:
        _groups_from_pattern(entries, pattern)
    before = {entry.group for entry in entries}
    unify_groups(entries)
    if merged := before - {entry.group for entry in entries}:
        say(f"note: Merged groups that differ only in case or spacing, such as {min(merged)}.")
    # Any file may be called tumor_001_0_0.png, so such a name does not overrule a given group.
    patients = patients_of_slides(entries)
    _regroup(entries, {g: p for g, p in patients.items() if p.startswith(("TCGA-", "patient_"))})


def group_by_pattern(path: str, pattern: str) -> str:
    """Return the group that `--group-pattern` finds in a file's name, or ""."""
    try:
        expression = re.compile(tidy(pattern))
    except re.error as error:
        raise UserError(f"--group-pattern is not a regular expression: {error}.") from None
    found = expression.search(tidy(path.rpartition("/")[2]))
    if found is None:
        return ""
    return found[1 if expression.groups else 0] or ""


def _groups_from_pattern(entries: Sequence[Entry], pattern: str) -> None:
    unmatched = []
    for entry in entries:
        entry.group = sys.intern(group_by_pattern(entry.name, pattern))
        if not entry.group:
            unmatched.append(entry.where)
    if unmatched:
        raise UserError(
            f"--group-pattern {pattern} finds no group in {counted(len(unmatched), 'file name')}:"
            f"{bullets(unmatched, 10)}Give a regular expression whose first (...) is the slide or "
            "patient, such as '^([^_]+)_'."
        )
