"""Reads patches' bytes: first to check them all, and again to pack or to score them."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

from histodg._util.parallel import available_cores, map_in_parallel, tick
from histodg.sources import limits
from histodg.sources.bundles.contents import images_of
from histodg.sources.entry import Entry
from histodg.sources.images import (
    Unreadable,
    corrections,
    depth_of,
    open_image,
    read_file,
    require_storable,
    sha256,
    to_rgb,
)
from histodg.sources.listing import Listing
from histodg.sources.samples import Depth

FILES_A_JOB = 1000


class PatchSummary(NamedTuple):
    sha256: str
    pixels: bytes
    """A hash of the decoded pixels, which is the same in any lossless format."""
    width: int
    height: int
    depth: Depth | None
    corrections: tuple[str, ...]


def look_at_all(root: Path, entries: Sequence[Entry]) -> Iterator[PatchSummary | str]:
    """Describe each patch, or say why it cannot be read. The cores share the work."""
    done = map_in_parallel(partial(_look_at, root), _jobs(entries), "Reading patches", len(entries))
    return chain.from_iterable(done)


def _jobs(entries: Sequence[Entry]) -> list[Sequence[Entry]]:
    if not entries[0].column:
        return [entries[at : at + FILES_A_JOB] for at in range(0, len(entries), FILES_A_JOB)]
    bundles = [list(members) for _, members in groupby(entries, lambda entry: entry.path)]
    # A worker may have to read a bundle from its start, so it is shared only to fill the cores.
    shares = math.ceil(available_cores() / len(bundles))
    jobs: list[Sequence[Entry]] = []
    for members in bundles:
        size = math.ceil(len(members) / shares)
        jobs += [members[start : start + size] for start in range(0, len(members), size)]
    return jobs


def _look_at(root: Path, entries: Sequence[Entry]) -> list[PatchSummary | str]:
    results: list[PatchSummary | str] = []
    for _, content in contents_of(root, entries):
        try:
            results.append(str(content) if isinstance(content, Unreadable) else _look(content))
        except Unreadable as reason:
            results.append(str(reason))
        tick()
    return results


def _look(content: bytes) -> PatchSummary:
    opened = open_image(content)
    image = to_rgb(opened)
    require_storable(opened, content)
    pixels = hashlib.sha256(image.tobytes()).digest()[:12]
    # Whether bits are unused is decided later, with --bits, and goes into the digest.
    corrected = tuple(name for name in corrections(opened) if name != "unused-bits")
    return PatchSummary(sha256(content), pixels, *image.size, depth_of(opened), corrected)


def contents_of(root: Path, entries: Sequence[Entry]) -> Iterator[tuple[Entry, bytes | Unreadable]]:
    """Yield each patch with its bytes, or with the reason why they cannot be read."""
    for (path, column), group in groupby(entries, lambda entry: (entry.path, entry.column)):
        same = list(group)
        if column:
            yield from zip(same, map(_of_bundle, images_of(root, same)), strict=True)
            continue
        try:
            content: bytes | Unreadable = read_file(root / path)
        except Unreadable as reason:
            content = reason
        yield from ((entry, content) for entry in same)


def _of_bundle(content: bytes) -> bytes | Unreadable:
    if len(content) > limits.PATCH_BYTES:
        return Unreadable("larger than the limit of 128 MiB")
    return content or Unreadable("no image")


def checked_contents(listing: Listing, domain: str) -> Iterator[tuple[Entry, bytes]]:
    """Yield each patch of a domain with its bytes, and refuse any that changed since `add`."""
    for (path, column), same in groupby(listing.entries(domain), lambda e: (e.path, e.column)):
        if not column:
            yield from ((e, listing.read(path, e.sha256, limits.PATCH_BYTES)) for e in same)
            continue
        entries = list(same)
        for entry, content in zip(entries, images_of(listing.root, entries), strict=True):
            if sha256(content) != entry.sha256:
                raise listing.changed(path, f"has changed in row {entry.row}")
            yield entry, content
