"""Samples in folders: which level names the domain, the class and the slide.

Classes recur from domain to domain, and slides do not. Where that leaves the levels open, the
classes that the user or the model names decide, and otherwise the user is asked.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from histodg._util.progress import counted, say
from histodg._util.wording import listing
from histodg.errors import UserError
from histodg.sources.bags.namesakes import without_tool_folders
from histodg.sources.columns import column_option
from histodg.sources.entry import Entry, bullets
from histodg.sources.folders import is_image
from histodg.sources.labels import EXCLUDE, LabelMap, is_lone_dash, is_missing, map_option
from histodg.sources.manifest import Choices, choose_header, finish, read_entries
from histodg.sources.names import (
    USUAL_POSITIVES,
    group_slides_by_patient,
    match_key,
    recognized_group,
    split_name,
    tidy,
)
from histodg.sources.table import Rows

Levels = tuple[str, ...]
"""The names of the folders above a file, from the top."""

_TABLES = (".csv", ".tsv", ".xlsx")
_NUMBERED_SLIDE = re.compile(r"(slide|wsi|scan|section|image|img|roi|s)\d+")
_NUMBERED_PATIENT = re.compile(r"(patient|case|subject|sample|pt|p)\d+")


@dataclass(frozen=True)
class _Meaning:
    domain: str
    label: str
    group: str


def read_folders(
    root: Path, paths: Iterable[str], choices: Choices, slides: Collection[str] = ()
) -> list[Entry]:
    """Make entries of `slides`, or else of the images, among all the files under `root`."""
    samples = _samples(root, list(paths), choices, slides)
    labels = LabelMap(choices.map, choices.left_out)
    if choices.columns:
        return _as_named(root, samples, choices, labels)
    classes = _named_classes(choices, labels)
    above = _unnamed_domain(samples, choices, classes)

    def levels(path: str) -> Levels:
        folder = path.rpartition("/")[0]
        return (*above, *(without_tool_folders(folder) if slides else folder).split("/"))

    if stray := [path for path in samples if len(levels(path)) < 2]:
        remedy = "Move them, or give the folder that holds one folder a domain."
        if slides:
            remedy += " Or give the table of labels, and this folder with --files."
        raise UserError(
            f"{root} has {counted(len(stray), 'file' if slides else 'image')} outside "
            f"<domain>/<class>/ folders:{bullets(stray)}{remedy}"
        )
    meanings = _meanings(root, set(map(levels, samples)), classes, choices.command)
    entries = []
    for path in samples:
        meaning = meanings[levels(path)]
        if (label := labels(meaning.label, path)) is not None:
            group = sys.intern(recognized_group(path) or meaning.group)
            entries.append(Entry(path, meaning.domain, label, group))
    labels.report("file" if slides else "patch")
    _refuse_missing(root, entries, labels)
    group_slides_by_patient(entries)
    return entries


def candidates(paths: Iterable[str], choices: Choices) -> list[str]:
    """Pass over what lies beside the domains' folders, such as notes, manifests and figures."""
    return [path for path in paths if "/" in path or choices.columns]


def _samples(root: Path, paths: list[str], choices: Choices, slides: Collection[str]) -> list[str]:
    """Pick out the samples, and record every other file as left out."""
    samples = [p for p in candidates(paths, choices) if (p in slides if slides else is_image(p))]
    if not samples:
        raise UserError(
            f"{root} has no images, feature files or slides in <domain>/<class>/ folders, and no "
            "Parquet, HDF5 or tar files of patches. Arrange them so, or give a manifest: "
            "path,domain,label, or slide,annotation,domain for annotated slides. --files FOLDER "
            "finds the files that it names."
        )
    taken = set(samples)
    if others := [path for path in candidates(paths, choices) if path not in taken]:
        say(f"note: Ignored {counted(len(others), 'file')} of other types, such as {others[0]}.")
        choices.left_out.update(dict.fromkeys(map(tidy, others), "it is another type of file"))
    beside = [path for path in paths if "/" not in path and path not in taken]
    for path in filter(is_image, beside):
        choices.left_out[tidy(path)] = "it lies in no domain's folder"
    if tables := [path for path in beside if path.lower().endswith(_TABLES)]:
        say(
            f"note: Read the folders, and not {listing(tables, 3)}. If a table names the patients, "
            "give it as the source."
        )
    return samples


def _named_classes(choices: Choices, labels: LabelMap) -> set[str]:
    """Return the names that `--positive`, `--map` and the model show to be labels."""
    names = [*labels.targets, *(choices.scoring.classes if choices.scoring else ())]
    if choices.positive is not None:
        names.append(choices.positive)
    return set(map(match_key, names))


def _unnamed_domain(paths: list[str], choices: Choices, classes: set[str]) -> Levels:
    """Return the one domain of a folder that is only scored, if its top folders are the classes."""
    if choices.scoring is None:
        return ()
    named = {match_key(path.partition("/")[0]) for path in paths} <= classes
    if named or all(path.count("/") == 1 for path in paths):
        return (choices.scoring.domain,)
    return ()


def _refuse_missing(root: Path, entries: list[Entry], labels: LabelMap) -> None:
    """Refuse folders such as nan, which a script makes that sorts files by a table's cells."""
    classes = sorted({entry.label for entry in entries})
    for name in classes:
        if labels.is_missing(name) or is_lone_dash(name, classes):
            raise UserError(
                f"{root} has the class folder {name!r}, which stands for a missing value. Rename "
                f"or remove it, or leave it out with {map_option(name, EXCLUDE)}"
            )
    for name in sorted({entry.domain for entry in entries}):
        if is_missing(name, "domain"):
            raise UserError(
                f"{root} has the domain folder {name!r}, which stands for a missing value. Rename "
                "or remove it."
            )


def _as_named(root: Path, paths: list[str], choices: Choices, labels: LabelMap) -> list[Entry]:
    """Read the folders as a table, whose columns are the levels 1, 2, ... and the file's name."""
    depth = max(path.count("/") for path in paths)

    def rows() -> Rows:
        yield 0, ["path", *(str(level + 1) for level in range(depth)), "name"]
        for number, path in enumerate(paths, 1):
            *folders, name = path.split("/")
            yield number, [path, *folders, *[""] * (depth - len(folders)), name.rpartition(".")[0]]

    header, _ = choose_header(str(root), [rows], choices)
    entries = read_entries(str(root), header, rows(), labels, lambda path, _: path)
    finish(str(root), entries, header, labels)
    # The rows of this table mean nothing to the user.
    for entry in entries:
        entry.row = 0
    for number, path in enumerate(paths, 1):
        if reason := choices.left_out.pop(f"{root}, row {number}", None):
            choices.left_out[tidy(path)] = reason
    return entries


def _meanings(
    root: Path, folders: set[Levels], classes: set[str], command: str
) -> dict[Levels, _Meaning]:
    places = _levels_without_splits(folders, classes)
    if places is None:
        raise _split_or_domain(root, min(folders), command)
    kept = {folder: tuple(folder[level] for level in at) for folder, at in places.items()}
    layout = list(kept.values())
    if any(len(levels) < len(folder) for folder, levels in kept.items()):
        say("note: Pooled the train, val and test folders, as histodg makes its own splits.")
    elif all(split_name(folder[0]) for folder in folders):
        say("note: The folders are named like splits, and are read as the domains.")
    slide_first = _slides_above_classes(layout, classes)
    if slide_first is None:
        raise _class_or_slide(root, min(folders), places[min(folders)], command)
    own_numbers = slide_first and _recurs(layout, 1) and _all_like(layout, 1, _NUMBERED_SLIDE)
    if slide_first:
        say("note: Read the folders as <domain>/<slide>/<class>/.")
    if own_numbers:
        say(
            f"warning: Took {min(layout)[1]} of each domain for another slide. If one slide was "
            "scanned for several domains, a held-out domain is not unseen."
        )
    meanings = {}
    for folder, (domain, label, *below) in kept.items():
        slide = below[0] if below else ""
        if slide_first:
            label, slide = slide, label
        group = tidy(f"{domain}_{slide}" if own_numbers else slide)
        meanings[folder] = _Meaning(sys.intern(domain), sys.intern(label), group)
    return meanings


def _split_or_domain(root: Path, example: Levels, command: str) -> UserError:
    return UserError(
        f"In {root}, {'/'.join(example[:2])}/ could be a domain, a slide or a class. Give the "
        "levels by number, with the command for a domain, a slide or a class, in that order:\n"
        f"  {_with_levels(command, domain=2, label=3)}\n"
        f"  {_with_levels(command, domain=1, label=3, group=2)}\n"
        f"  {_with_levels(command, domain=1, label=2, group=3)}"
    )


def _class_or_slide(root: Path, example: Levels, places: list[int], command: str) -> UserError:
    top, first, second = (level + 1 for level in places[:3])
    commands = [
        _with_levels(command, domain=top, label=label, group=f"{{{top}}}_{{{slide}}}")
        for label, slide in ((first, second), (second, first))
    ]
    return UserError(
        f"In {root}, the class of {'/'.join(example)}/ could be {example[first - 1]} or "
        f"{example[second - 1]}, as both names recur between domains. Name a class with "
        "--positive CLASS or, if each domain numbers its own slides, give the levels by number. "
        f"For the first and for the second, that is:\n  {commands[0]}\n  {commands[1]}"
    )


def _with_levels(command: str, **levels: int | str) -> str:
    return " ".join([command, *(column_option(role, str(at)) for role, at in levels.items())])


def _levels_without_splits(
    folders: set[Levels], classes: set[str]
) -> dict[Levels, list[int]] | None:
    """Return each folder's levels, without one at which it and all beside it are named as splits.

    It returns None if the splits at the top could as well be the domains.
    """
    beside = defaultdict(set)
    for folder in folders:
        for level, name in enumerate(folder):
            beside[folder[:level]].add(name)
    of_splits = {above for above, names in beside.items() if all(map(split_name, names))}
    if () in of_splits:
        holds_domains = _splits_hold_domains(list(folders), classes)
        if holds_domains is None:
            return None
        if not holds_domains:
            of_splits.remove(())
    places = {}
    for folder in folders:
        levels = [level for level in range(len(folder)) if folder[:level] not in of_splits]
        places[folder] = levels if len(levels) >= 2 else list(range(len(folder)))
    return places


def _splits_hold_domains(folders: Sequence[Levels], classes: set[str]) -> bool | None:
    """Tell whether splits hold <domain>/<class>/, and not <class>/<slide>/ or <slide>/<class>/.

    Classes recur from split to split, slides do not, and domains may. None leaves it open.
    """
    below = [folder[1:] for folder in folders]
    if any(len(levels) < 2 for levels in below):
        return False
    if _has_any(below, 0, classes) or _are_slides(below, 0):
        return False
    several = len({folder[0] for folder in folders}) > 1
    depth = min(3, *map(len, below))
    class_levels = [
        level
        for level in range(1, depth)
        if _recurs(below, level) and (_recurs(folders, level + 1) or not several)
        if not _are_slides(below, level)
    ]
    if not class_levels:
        return False
    # A domain that is called tumor would be a grave misreading, so it is asked about.
    if _has_any(below, 0, set(map(match_key, USUAL_POSITIVES)) - {"1"}):
        return None
    if not several or depth > 2 or _recurs(folders, 1):
        return True
    return None


def _slides_above_classes(layout: Sequence[Levels], classes: set[str]) -> bool | None:
    """Tell <domain>/<slide>/<class>/ from <domain>/<class>/<slide>/. None leaves it open."""
    if any(len(levels) < 3 for levels in layout):
        return False
    upper, lower = (_has_any(layout, level, classes) for level in (1, 2))
    if not _recurs(layout, 2):
        # With one domain nothing can recur.
        return lower and not upper and not _recurs(layout, 1)
    if not _recurs(layout, 1):
        return True
    if upper != lower:
        return lower
    upper, lower = (_are_slides(layout, level) for level in (1, 2))
    return upper if upper != lower else None


def _recurs(layout: Sequence[Levels], level: int) -> bool:
    """Tell whether a name at this level is found under more than one top folder."""
    tops = defaultdict(set)
    for levels in layout:
        tops[match_key(levels[level])].add(levels[0])
    return any(len(found) > 1 for found in tops.values())


def _has_any(layout: Sequence[Levels], level: int, names: set[str]) -> bool:
    return any(match_key(levels[level]) in names for levels in layout)


def _are_slides(layout: Sequence[Levels], level: int) -> bool:
    """Tell whether every name at this level says that it is a slide or a patient."""
    if _all_like(layout, level, _NUMBERED_SLIDE, _NUMBERED_PATIENT):
        return True
    return all(recognized_group(levels[level]) for levels in layout)


def _all_like(layout: Sequence[Levels], level: int, *forms: re.Pattern[str]) -> bool:
    return all(any(form.fullmatch(match_key(one[level])) for form in forms) for one in layout)
