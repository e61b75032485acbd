"""Faults that would waste a benchmark, explained before any training."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

from histodg._util.files import write_text
from histodg._util.progress import counted, say
from histodg._util.wording import listing
from histodg.dataset import Design
from histodg.errors import UserError
from histodg.sources.bags.slide_names import without_suffix
from histodg.sources.entry import LISTED, Entry, bullets, indented
from histodg.sources.fingerprint import Allowed, Counts
from histodg.sources.labels import MOST_GRADES
from histodg.sources.names import match_key, recognized_group
from histodg.sources.request import ReadRequest


def refuse_unless(allowed: bool, problem: str, remedy: str) -> None:
    if not allowed:
        raise UserError(problem + remedy)
    say(f"warning: {problem.rstrip()}")


def check_counts(counts: Counts, allowed: Allowed, design: Design = "in turn") -> None:
    """Refuse domains and classes with which a study of this design would measure nothing."""
    if allowed.any_design:
        return
    classes = list(next(iter(counts.values()), {}))
    if len(counts) < 2 and design == "in turn":
        raise UserError(
            "The benchmark holds out one domain and trains on the others, so it needs two or "
            f"more, and there is only {', '.join(counts)}."
        )
    if len(classes) < 2:
        raise UserError(
            f"A classifier needs two or more classes, and there is only {', '.join(classes)}. "
            "Add samples of another class."
        )
    if len(counts) == 1:
        _require_classes_of_several(next(iter(counts.values())))
        return
    _require_recurring_classes(counts, classes)
    if design != "in turn":
        _require_one_spelling(counts, classes, allowed)
        return
    lacking = [
        f"{domain} has no {listing(absent, 8)}"
        for domain, row in counts.items()
        if (absent := [label for label, count in row.items() if not count])
    ]
    if lacking:
        refuse_unless(
            allowed.missing_class,
            "Not every domain has every class, so their scores cannot be compared, and a network "
            f"can guess the class from the domain:{indented(lacking)}",
            f"{_likely_cause(counts)} If these domains really lack the classes, go on with "
            "--allow-missing-class, or leave a rare class out with --map CLASS=exclude.",
        )


def _require_classes_of_several(sizes: dict[str, int]) -> None:
    if 2 * len(lone := [name for name, size in sizes.items() if size < 2]) > len(sizes):
        raise UserError(
            f"{len(lone):,} of the {len(sizes):,} labels have one sample each "
            f"({listing(lone, 6)}), so no model could learn them and be tested on them. An id or "
            "free text is no class. --column label=COLUMN names another column."
        )


def _require_one_spelling(counts: Counts, classes: list[str], allowed: Allowed) -> None:
    """A small site may lack a class. But not every site, and none may have its own name for one."""
    having = {name: [domain for domain, row in counts.items() if row[name]] for name in classes}
    renamed = [
        f"{domain} has no {listing(absent, 8)}, and no other domain has its {listing(own, 8)}"
        for domain, row in counts.items()
        if (own := [name for name in classes if having[name] == [domain]])
        and (absent := [name for name in classes if not row[name]])
    ]
    if renamed:
        refuse_unless(
            allowed.missing_class,
            f"A class may have another name in some domain:{bullets(renamed)}",
            f"{_likely_cause(counts)} --map NAME=CLASS merges two labels. If they really are other "
            "classes, go on with --allow-missing-class.",
        )
    if all(sum(map(bool, row.values())) == 1 for row in counts.values()):
        refuse_unless(
            allowed.missing_class,
            "Every domain has only one class, so a model could score by recognizing the domain.\n",
            f"{_likely_cause(counts)} To go on all the same, add --allow-missing-class.",
        )


def _require_recurring_classes(counts: Counts, classes: list[str]) -> None:
    """Refuse labels that mostly do not recur between domains, as ids and free text do not."""
    lone = [name for name in classes if sum(row[name] > 0 for row in counts.values()) < 2]
    many = len(classes) > MOST_GRADES and 2 * len(lone) > len(classes)
    if many or lone == classes:
        raise UserError(
            f"{len(lone):,} of the {len(classes):,} labels are in only one domain "
            f"({listing(lone, 6)}), so no model could learn them and be tested on them. An id, "
            f"free text or the site itself is no class. {_likely_cause(counts)} --column "
            "label=COLUMN names another column, and --map NAME=CLASS merges labels."
        )


def _likely_cause(counts: Counts) -> str:
    if all(re.fullmatch(r"TCGA-\w\w", domain) for domain in counts):
        return (
            "TCGA gives an institution another site code for each cancer type. If the classes are "
            "cancer types, take the domain from a table of each patient's institution, with --join."
        )
    return "Check the spelling of the labels."


def shared_groups(pairs: Iterable[tuple[str, str]]) -> list[str]:
    """Describe each group that the (group, domain) pairs put in several domains."""
    domains, spellings = defaultdict(set), defaultdict(set)
    for group, domain in set(pairs):
        if group:
            domains[match_key(group)].add(domain)
            spellings[match_key(group)].add(group)
    return [
        f"{' or '.join(sorted(spellings[key]))} is in {' and '.join(sorted(found))}"
        for key, found in sorted(domains.items())
        if len(found) > 1
    ]


def check_groups(entries: Iterable[Entry], allowed: Allowed) -> None:
    """Refuse a patient who is in several domains."""
    # Where the groups are slides, a file's name can still show the patient.
    pairs = {(g, e.domain) for e in entries for g in (e.group, recognized_group(e.name))}
    pairs |= {(recognized_group(group), domain) for group, domain in pairs}
    if not allowed.any_design and (shared := shared_groups(pairs)):
        refuse_unless(
            allowed.shared_groups,
            f"{counted(len(shared), 'patient')} or group in more than one domain, so a held-out "
            f"domain would not be unseen:{bullets(shared)}",
            "Keep each in one domain. If these are no patients but, say, the arms of a study, give "
            "the patients with --column group=COLUMN, or --column group=none. If each domain "
            "numbers its own patients, go on with --allow-shared-groups.",
        )


def check_slide_names(entries: Sequence[Entry], allowed: Allowed) -> None:
    """Refuse slides of one name in several domains, if no patient tells them apart.

    They may be one slide that went through several scanners.
    """
    # One file in two rows has a message of its own, and a DICOM file is only a part of its slide.
    by_file = {entry.path: entry for entry in entries if not entry.path.lower().endswith(".dcm")}
    uses = Counter(
        (without_suffix(entry.path).rpartition("/")[2], entry.domain)
        for entry in by_file.values()
        if not entry.group
    )
    # A name that one domain has twice, as in slide7/features.h5, is not the slide's.
    common = {name for (name, _), count in uses.items() if count > 1}
    shared = shared_groups(pair for pair in uses if pair[0] not in common)
    if shared and not allowed.any_design:
        refuse_unless(
            allowed.shared_groups,
            f"{counted(len(shared), 'slide name')} in more than one domain. If one slide was "
            f"scanned for several, a held-out domain would not be unseen:{bullets(shared)}",
            "Keep each slide in one domain, or name the patients with --column group=COLUMN. If "
            "each domain numbers its own slides, go on with --allow-shared-groups.",
        )


def check_unreadable(request: ReadRequest, source: str, problems: list[str], total: int) -> None:
    """Refuse files that cannot be read, unless the user chose to leave them out."""
    if not problems:
        return
    listed = bullets(problems)
    report = request.unreadable_list
    if report and len(problems) > LISTED:
        write_text(report, "\n".join(problems).encode(errors="replace").decode() + "\n")
        listed += f"All are listed in {report}.\n"
    problem = f"{source}: cannot read {len(problems):,} of {counted(total, 'file')}:{listed}"
    if len(problems) == total:
        raise UserError(
            problem + "Check that they are there. A table's paths start at its folder, and "
            "--files FOLDER finds files by name. --column path=... takes them from other columns."
        )
    refuse_unless(
        request.allowed.skip_unreadable,
        problem,
        "Mend or remove them, or leave them out with --skip-unreadable.",
    )


_CONSEQUENCES = {
    "labels": "",
    "domains": ", so a held-out domain would not be unseen",
    "patients": ", so a model could be validated on what it was trained on",
    "folds": ", so a model would be tested on what it was trained on",
}


def conflicting_copies(
    request: ReadRequest,
    given: Path,
    contents: Iterable[tuple[Entry, Hashable]],
    noun: str,
    published: bool = False,
) -> list[tuple[Entry, str]]:
    """Returns the entries to leave out, each with the reason, or refuses the source.

    `contents` pairs each entry with a hash of its pixels or features. A published dataset keeps its
    copies, so that it stays what others have used.
    """
    copies = defaultdict(list)
    for entry, content in contents:
        copies[content].append(entry)
    conflicts = defaultdict(list)
    for same in copies.values():
        if len(same) > 1 and (kind := _conflict(same, request)):
            conflicts[kind].append(same)
    for kind, sets in conflicts.items():
        lines = [_describe(same, kind) for same in sets]
        refuse_unless(
            request.allowed.skip_conflicts or published,
            f"{given} has {counted(len(sets), noun)} with two {kind}{_CONSEQUENCES[kind]}:"
            f"{bullets(lines, 5)}",
            "Keep the right one of each, or leave out every copy with --skip-conflicts.",
        )
    if not request.allowed.skip_conflicts:
        return []
    return [
        (entry, f"the same {noun} has two {kind}")
        for kind, sets in conflicts.items()
        for same in sets
        for entry in same
    ]


def _value(entry: Entry, kind: str) -> str:
    values = entry.label, entry.domain, entry.group, entry.fold
    return dict(zip(_CONSEQUENCES, values, strict=True))[kind]


def _conflict(same: list[Entry], request: ReadRequest) -> str | None:
    # Samples that are only scored cannot leak into training.
    kinds = ["labels"] if request.allowed.any_design else list(_CONSEQUENCES)
    for kind in kinds:
        if len({_value(entry, kind) for entry in same} - {""}) > 1:
            return kind
    return None


def _describe(same: list[Entry], kind: str) -> str:
    examples = {_value(entry, kind): entry for entry in same if _value(entry, kind)}
    return " and ".join(f"{entry.where} ({value})" for value, entry in list(examples.items())[:4])
