"""What `histodg add` checks and records where each sample is a slide: as features, or whole."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from histodg._util.progress import counted, say
from histodg.dataset import Bag, DatasetInfo, LabelledSlide, Tiling, same_scale
from histodg.errors import UserError
from histodg.sources import names
from histodg.sources.bags.feature_files import load_bag, prepare_readers
from histodg.sources.bags.slide_names import group_by_slide, name_slides, without_suffix
from histodg.sources.checks import (
    check_groups,
    check_slide_names,
    check_unreadable,
    conflicting_copies,
)
from histodg.sources.design import layout_of
from histodg.sources.entry import Entry, bullets
from histodg.sources.fingerprint import Source, content_digest, count_groups
from histodg.sources.folders import root_of
from histodg.sources.images import Unreadable
from histodg.sources.listing import Listing, origin
from histodg.sources.patch_files import tidied
from histodg.sources.request import Found, ReadRequest
from histodg.sources.workers import in_chunks


class _BagSummary(NamedTuple):
    sha256: str
    features: str
    """A hash of them alone."""
    width: int
    encoder: str | None
    tile_microns: float | None


def find_bags(request: ReadRequest, table: Path, entries: list[Entry]) -> Found:
    """Read every feature file once, and one at a time in each worker."""
    entries = _checked_table(request, entries)
    paths = [entry.path for entry in entries]
    prepare_readers(paths)
    results = in_chunks("Reading features", partial(_look, root_of(table)), paths, chunk=16)
    read, failed = [], []
    for entry, seen in zip(entries, results, strict=True):
        if isinstance(seen, str):
            failed.append((entry, seen))
        else:
            entry.sha256 = seen.sha256
            read.append((entry, seen))
    check_unreadable(request, str(table), [f"{e.where}: {why}" for e, why in failed], len(entries))
    encoder = _the_one(table, "encoders", [(e, s.encoder) for e, s in read if s.encoder])
    width = _the_one(table, "widths", [(entry, seen.width) for entry, seen in read])
    tile_microns = _common_scale(table, [(e, s.tile_microns) for e, s in read if s.tile_microns])
    if encoder and (unstated := [entry for entry, seen in read if not seen.encoder]):
        say(
            f"warning: No encoder is stated in {counted(len(unstated), 'file')}, such as "
            f"{unstated[0].where}. The others are by {encoder}; check that these are too."
        )
    entries, conflicts = _without_copies(request, table, [(e, s.features) for e, s in read])
    described = {"kind": "bags", "size": 0, "width": width, "encoder": encoder}
    described["tile_microns"] = tile_microns
    return _found(request, table, entries, failed + conflicts, described)


def find_labelled_slides(
    request: ReadRequest, table: Path, entries: list[Entry], tiling: Tiling
) -> Found:
    from histodg.sources.slides.survey import SIZE, open_slides

    entries = _checked_table(request, entries)
    pairs, failed = open_slides(
        request, table, entries, tiling, request.for_slides.get("slide_mpp")
    )
    described = {"kind": "slides", "size": request.size or min(SIZE, tiling.tile), "tiling": tiling}
    return _found(request, table, [entry for entry, _ in pairs], failed, described)


def labelled_slides(listing: Listing, domain: str) -> Iterator[LabelledSlide]:
    """Yields a domain's slides for the packer, which reads each bag only when its turn comes."""
    for e in listing.entries(domain):
        read = partial(_checked_bag, listing, e) if listing.source.kind == "bags" else None
        yield LabelledSlide(
            e.slide, e.label, e.group, origin(e.path), e.sha256, e.mpp, read, e.fold
        )


def _checked_table(request: ReadRequest, entries: list[Entry]) -> list[Entry]:
    """What needs no file is checked first, so that the user does not wait to be refused."""
    entries = tidied(request, entries)
    check_groups(entries, request.allowed)
    check_slide_names(entries, request.allowed)
    request.positive_among(layout_of(request, entries).fields["classes"])
    return entries


def _found(
    request: ReadRequest,
    table: Path,
    entries: list[Entry],
    skipped: list[tuple[Entry, str]],
    described: dict[str, Any],
) -> Found:
    name_slides(entries)
    if not request.scoring:
        group_by_slide(entries)
    layout = layout_of(request, entries)
    info = DatasetInfo(
        name=request.name,
        positive=request.positive_among(layout.fields["classes"]),
        **layout.fields,
        from_tcga=names.from_tcga(entries),
        **described,
    )
    source = Source(
        kind="bags" if info.kind == "bags" else "labelled_slides",
        info=info,
        digest=content_digest(entries),
        counts=layout.counts,
        groups=count_groups(entries),
        tiling=info.tiling,
        allowed=request.allowed,
        skipped=dict(sorted((origin(entry.path), why) for entry, why in skipped)),
    )
    return Found(source, root_of(table), entries)


def _look(root: Path, path: str) -> _BagSummary | str:
    try:
        return _describe(load_bag(root / path))
    except Unreadable as reason:
        return str(reason)


def _describe(bag: Bag) -> _BagSummary:
    """Describes a bag as it is stored, so that it is the same sample in any format."""
    features = hashlib.sha256(bag.features.data).hexdigest()
    about = [features, bag.features.shape, bag.tile, bag.unit, bag.slide_size]
    places = b"" if bag.coords is None else bag.coords.tobytes()
    sha256 = hashlib.sha256(json.dumps(about).encode() + places).hexdigest()
    return _BagSummary(sha256, features, bag.features.shape[1], bag.encoder, bag.tile_microns)


def _checked_bag(listing: Listing, entry: Entry) -> Bag:
    try:
        bag = load_bag(listing.root / entry.path)
    except Unreadable as reason:
        raise listing.changed(entry.path, f"cannot be read ({reason})") from None
    if _describe(bag).sha256 != entry.sha256:
        raise listing.changed(entry.path, "has changed")
    return bag


def _the_one(table: Path, what: str, values: list[tuple[Entry, Any]]) -> Any:
    """The value that all share, or None if there is none."""
    having = defaultdict(list)
    for entry, value in values:
        having[value].append(entry)
    if len(having) > 1:
        lines = [
            f"{value}: {counted(len(entries), 'file')}, as in {entries[0].where}"
            for value, entries in sorted(having.items(), key=lambda pair: len(pair[1]))
        ]
        raise UserError(
            f"{table} lists features of {len(having):,} {what}:{bullets(lines, 8)}A dataset holds "
            "one encoder's features, as (tiles, width). Add each encoder's as a dataset of its own."
        )
    return next(iter(having), None)


def _common_scale(table: Path, scales: list[tuple[Entry, float]]) -> float | None:
    """Returns the side in µm that the files state for their tiles, and refuses two sides."""
    if not scales:
        return None
    first, smallest = min(scales, key=lambda pair: pair[1])
    last, largest = max(scales, key=lambda pair: pair[1])
    if not same_scale(smallest, largest):
        raise UserError(
            f"{table} lists features of more than one scale: the tiles are {smallest:g} µm wide in "
            f"{first.where}, and {largest:g} µm in {last.where}. Extract them all at one "
            "magnification and tile size."
        )
    return smallest


def _without_copies(
    request: ReadRequest, table: Path, hashes: list[tuple[Entry, str]]
) -> tuple[list[Entry], list[tuple[Entry, str]]]:
    """Returns the entries to keep, and the conflicting copies that were left out."""
    alike: dict[str, dict[tuple[str, ...], Entry]] = defaultdict(dict)
    repeated = []
    for entry, features in hashes:
        name = without_suffix(entry.path).rpartition("/")[2]
        about = (name, entry.domain, entry.label, entry.group, entry.fold)
        if alike[features].setdefault(about, entry) is not entry:
            repeated.append(entry)
    if repeated:
        files = counted(len(repeated), "file")
        say(f"note: Left out {files} of a slide that is listed already, as {repeated[0].where}.")
    distinct = [(entry, features) for features, same in alike.items() for entry in same.values()]
    _require_listed_once(table, [entry for entry, _ in distinct])
    conflicts = conflicting_copies(request, table, distinct, "bag")
    left_out = {id(entry) for entry, _ in conflicts}
    kept = [entry for entry, _ in distinct if id(entry) not in left_out]
    if not kept:
        raise UserError(f"No bag of {table} is left. Mend the rows listed above.")
    return kept, conflicts


def _require_listed_once(table: Path, entries: list[Entry]) -> None:
    """Refuses a file with two owners, as when two sites have a slide 17 and one file is there."""
    rows: dict[str, dict[str, str]] = defaultdict(dict)
    for entry in entries:
        owner = f"{entry.domain} {entry.group}".strip()
        rows[entry.path].setdefault(owner, f"row {entry.row} ({owner})")
    repeated = {path: list(same.values())[:4] for path, same in rows.items() if len(same) > 1}
    if lines := [f"{path}: {' and '.join(same)}" for path, same in repeated.items()]:
        raise UserError(
            f"{table} gives {counted(len(lines), 'file')} two domains or patients:{bullets(lines)}"
            "Keep one row a slide. If two slides share a name, put their folders into --column "
            "path=..., as in 'path={site}/{slide_id}'."
        )
