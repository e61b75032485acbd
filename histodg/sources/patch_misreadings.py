"""What release 0.1.0 read wrongly in datasets of patches, as the datasets themselves show it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from histodg.sources.checks import shared_groups
from histodg.sources.entry import Entry
from histodg.sources.fingerprint import Source
from histodg.sources.images import Unreadable, corrections, depth_of, open_image, read_file
from histodg.sources.labels import missing_among
from histodg.sources.layouts import classes_were_taken_for_slides
from histodg.sources.listing import Listing
from histodg.sources.names import patients_of_slides, split_name, unify_groups
from histodg.sources.samples import CORRECTIONS, Depth
from histodg.sources.workers import in_chunks

LOW = 12
"""No bright-field patch at 16 bits is so dark that it fits in this many, unless it is black."""
RARE = 0.05
"""Below this share of a domain's 16-bit patches, the low ones are taken to be black."""


def faults_in_fingerprint(source: Source) -> list[str]:
    classes = source.info.classes if source.kind == "patches" else []
    missing = missing_among(classes, source.info.domains)
    return [f"{name!r} stands for a missing value, but became a {kind}" for kind, name in missing]


def faults_in_files(listing: Listing) -> list[str]:
    entries = list(listing.entries())
    faults = list(_of_groups(listing.source, entries))
    if listing.source.kind == "patches":
        faults += [*_of_folders(listing.source, entries), *_of_pixels(listing.root, entries)]
    return faults


def _of_folders(source: Source, entries: list[Entry]) -> Iterator[str]:
    classes, groups = source.info.classes, {entry.group for entry in entries}
    swapped = source.allowed.shared_groups and classes_were_taken_for_slides(classes, groups)
    # Only a folder's entries have no row.
    if not entries[0].row and (swapped or all(map(split_name, classes))):
        yield f"{entries[0].path}: the folders {', '.join(classes)} became classes"


def _of_groups(source: Source, entries: list[Entry]) -> Iterator[str]:
    if not source.allowed.shared_groups:
        for line in shared_groups((entry.group, entry.domain) for entry in entries):
            yield f"the patient {line}, spelled in two ways"
    unified = [replace(entry) for entry in entries]
    unify_groups(unified)
    pairs = {(e.group, u.group) for e, u in zip(entries, unified, strict=True)}
    yield from (f"{a} and {b} were taken for two patients" for a, b in sorted(pairs) if a != b)
    for slide, patient in sorted(patients_of_slides(entries).items())[:1]:
        yield f"{slide} and other slides of {patient} could be on both sides of a split"


def _of_pixels(root: Path, entries: list[Entry]) -> Iterator[str]:
    suspects = [e for e in entries if not e.path.lower().endswith((".jpg", ".jpeg"))]
    seen = in_chunks("Checking patches", partial(_look, root), [e.path for e in suspects], 1000)
    deep = []
    for entry, (faults, depth) in zip(suspects, seen, strict=True):
        yield from (f"{entry.path}: {fault}" for fault in faults)
        deep += [(entry, depth)] if depth else []
    for (entry, _), bits in zip(deep, _guessed_bits(deep), strict=True):
        if bits < 16:
            yield f"{entry.path}: {CORRECTIONS['unused-bits']}"


def _guessed_bits(deep: Sequence[tuple[Entry, Depth]]) -> list[int]:
    """Take what a file states, or else the least depth that holds its domain's values."""
    low: dict[str, list[int]] = defaultdict(list)
    high: dict[str, list[int]] = defaultdict(list)
    for entry, depth in deep:
        if depth.guessed:
            (low if depth.bits <= LOW else high)[entry.domain].append(depth.bits)
    shared = {}
    for domain in {*low, *high}:
        shared[domain, False] = max(high[domain], default=16)
        black = len(low[domain]) < RARE * len(high[domain])
        shared[domain, True] = shared[domain, False] if black else max(low[domain], default=16)
    return [shared[e.domain, d.bits <= LOW] if d.guessed else d.bits for e, d in deep]


def _look(root: Path, path: str) -> tuple[list[str], Depth | None]:
    with suppress(Unreadable):
        content = read_file(root / path)
        try:
            image = open_image(content, bits=16)
        except Unreadable as reason:
            return [str(reason)], None
        return [CORRECTIONS[name] for name in corrections(image)], depth_of(image)
    return [], None
