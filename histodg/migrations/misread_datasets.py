"""Finds what release 0.1.0 read wrongly in a dataset, as the dataset itself shows it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from histodg.sources.checks import shared_groups
from histodg.sources.entry import Entry
from histodg.sources.fingerprint import Source, Tiling
from histodg.sources.images import Unreadable, corrections, depth_of, open_image, read_file
from histodg.sources.labels import is_lone_dash
from histodg.sources.listing import Listing
from histodg.sources.names import (
    USUAL_POSITIVES,
    match_key,
    patients_of_slides,
    split_name,
    unify_groups,
)
from histodg.sources.samples import CORRECTIONS, Depth
from histodg.sources.slides.corrections import REASONS
from histodg.sources.slides.faults import label_corrections, slide_corrections
from histodg.sources.slides.labels import Drawing, annotation_digest, read_labels
from histodg.sources.slides.masks import is_mask
from histodg.sources.slides.regions import tile_side
from histodg.sources.slides.slide import describe_slide
from histodg.sources.workers import in_chunks

LOW = 12
"""No bright-field patch at 16 bits is so dark that it fits in this many, unless it is black."""
RARE = 0.05
"""Below this share of a domain's 16-bit patches, the low ones are taken to be black."""


_STAND_INS = {
    *("", "?", "??", "???", "n/a", "n.a.", "nan", "<na>", "nat", "null", "\\n", "(blank)"),
    *("#n/a", "#nv", "#na", "#null!", "#ref!", "#value!", "#name?", "#div/0!", "#num!"),
    *("--", "–", "—", "."),
}
"""The missing values that are looked for. More of them would refuse datasets that are in use."""
_CLASS_WORDS = {*map(match_key, USUAL_POSITIVES), "normal", "nontumor", "benign", "negative"} - {
    "1"
}
_NUMBERED = re.compile(
    r"(slide|wsi|scan|section|image|img|roi|s|patient|case|subject|sample|pt|p)\d+"
)


def faults_in_fingerprint(source: Source) -> list[str]:
    """List the faults that show without the raw files."""
    classes = source.info.classes if source.kind == "patches" else []
    faults = [
        f"{name!r} stands for a missing value, but became a class"
        for name in classes
        if name.lower() in {*_STAND_INS, "na"} or is_lone_dash(name, classes)
    ]
    faults += [
        f"{name!r} stands for a missing value, but became a domain"
        for name in source.info.domains
        if name.lower() in {*_STAND_INS, "-"} or name == "None"
    ]
    return faults + [
        f"{name!r} became a class, though QuPath ignores a class that ends in *"
        for name, target in (source.tiling.classes if source.tiling else {}).items()
        if name.endswith("*") and target.endswith("*")
    ]


def faults_in_files(listing: Listing) -> list[str]:
    """List the faults that the raw files show, of a dataset that records no correction."""
    entries = list(listing.entries())
    faults = list(_of_groups(listing.source, entries))
    if listing.source.kind == "patches":
        faults += [*_of_folders(listing.source, entries), *_of_pixels(listing.root, entries)]
    if listing.source.kind == "slides":
        tiling = listing.source.tiling or Tiling()
        faults += [line for entry in entries for line in _of_slide(listing.root, entry, tiling)]
    return faults


def _of_folders(source: Source, entries: list[Entry]) -> Iterator[str]:
    classes, groups = source.info.classes, {entry.group for entry in entries}
    swapped = source.allowed.shared_groups and _are_swapped(classes, groups)
    # Only a folder's entries have no row.
    if not entries[0].row and (swapped or all(map(split_name, classes))):
        yield f"{entries[0].path}: the folders {', '.join(classes)} became classes"


def _are_swapped(classes: list[str], groups: set[str]) -> bool:
    """Tell whether the names show that the slides became the classes, and the classes groups."""
    if not _CLASS_WORDS.isdisjoint(map(match_key, classes)):
        return False
    numbered = all(_NUMBERED.fullmatch(match_key(name)) for name in classes)
    return numbered or not _CLASS_WORDS.isdisjoint(map(match_key, groups))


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


def _of_slide(root: Path, entry: Entry, tiling: Tiling) -> Iterator[str]:
    assert entry.mpp
    path, side = root / entry.path, tile_side(tiling, entry.mpp)
    try:
        slide = describe_slide(path)
        yield from (f"{entry.path}: {REASONS[c]}" for c in sorted(slide_corrections(path, slide)))
    except Unreadable as reason:
        yield f"{entry.path}: {reason}"
        return
    if slide.described and slide.mpp and tile_side(tiling, slide.mpp) != side:
        yield f"{entry.path}: it states {slide.mpp:g} µm/px, and was cut as {entry.mpp:g}"
    file = root / entry.annotation
    try:
        # A file that was edited since cannot show how it was read.
        if not entry.annotation or is_mask(file):
            return
        if annotation_digest(file) == entry.annotation_sha256:
            labels = read_labels(file, slide, tiling, side)
            assert isinstance(labels, Drawing)
            if unread := sorted(labels.counts.keys() - tiling.classes.keys()):
                found = labels.annotations.corrections
                yield f"{entry.annotation}: no outline was taken to have the name {unread[0]!r}"
            else:
                found = label_corrections(labels, tiling, side)
            yield from (f"{entry.annotation}: {REASONS[c]}" for c in sorted(found))
    except Unreadable as reason:
        yield f"{entry.annotation}: {reason}"
