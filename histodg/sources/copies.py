"""Samples that a source lists more than once, with two labels, two domains or two patients."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from pathlib import Path

from histodg._util.progress import counted
from histodg.sources.checks import refuse_unless
from histodg.sources.entry import Entry, bullets
from histodg.sources.request import ReadRequest

_CONSEQUENCES = {
    "labels": "",
    "domains": ", so a held-out domain would not be unseen",
    "patients": ", so a model could be validated on what it was trained on",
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
    return {"labels": entry.label, "domains": entry.domain, "patients": entry.group}[kind]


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
