"""Sources of ready-cut patches: a file each, or many in a bundle."""

from collections import Counter
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path

from histodg._util.progress import counted, say
from histodg.dataset import DatasetInfo, Patch
from histodg.errors import UserError
from histodg.sources import names
from histodg.sources.checks import check_groups, check_unreadable, conflicting_copies
from histodg.sources.design import layout_of
from histodg.sources.entry import Entry, bullets
from histodg.sources.fingerprint import Source, content_digest, count_groups
from histodg.sources.folders import root_of
from histodg.sources.images import as_patch, assign_bits
from histodg.sources.listing import Listing, origin
from histodg.sources.request import Found, ReadRequest
from histodg.sources.scanning import checked_contents, look_at_all

_roles = attrgetter("domain", "label", "group", "fold")

Shapes = Counter[tuple[int, int, float | None]]
"""How many images have each width, height and µm/px."""


def find_patches(
    request: ReadRequest, given: Path, entries: list[Entry], published: bool = False
) -> Found:
    """Read every file once, and describe the dataset that they make."""
    root = root_of(given)
    entries = tidied(request, entries)
    # What needs no image is checked first, so that the user does not wait to be refused.
    layout = layout_of(request, entries, published=published)
    request.positive_among(layout.fields["classes"])
    check_groups(entries, request.allowed)
    _check_scales(request, given, entries)

    entries, shapes, skipped, corrected = scan_patches(request, given, entries, published)
    if skipped:
        layout = layout_of(request, entries, published=published)
    size, mpp = _size_and_scale(request, shapes)
    info = DatasetInfo(
        name=request.name,
        positive=request.positive_among(layout.fields["classes"]),
        **layout.fields,
        size=size,
        from_tcga=names.from_tcga(entries),
    )
    source = Source(
        kind="patches",
        info=info,
        digest=content_digest(entries),
        counts=layout.counts,
        groups=count_groups(entries),
        mpp=mpp,
        allowed=request.allowed,
        skipped=dict(sorted(skipped.items())),
        corrections=sorted(corrected),
    )
    return Found(source, root, entries)


def patches(listing: Listing, domain: str) -> Iterator[Patch]:
    size, mpp = listing.source.info.size, listing.source.mpp
    for entry, content in checked_contents(listing, domain):
        field = size * mpp / entry.mpp if mpp and entry.mpp else None
        patch = as_patch(content, size, field, entry.bits or 16)
        yield Patch(*patch, entry.label, entry.group, patch_origin(entry), entry.fold)


def patch_origin(entry: Entry) -> str:
    # A decompressed bundle lies in a folder whose name differs from machine to machine.
    if entry.column and entry.path.startswith("/"):
        return origin(entry.name[entry.path.rfind("/") + 1 :])
    return origin(entry.name)


def tidied(request: ReadRequest, entries: list[Entry]) -> list[Entry]:
    """Give each label, domain and patient one spelling, and each sample one row."""
    names.unify_spelling(entries, of_labels=request.has_classes)
    names.assign_groups(entries, request.group_pattern)
    return without_repeated_rows(entries)


def without_repeated_rows(entries: list[Entry]) -> list[Entry]:
    first: dict[str, Entry] = {}
    kept, repeated = [], []
    for e in entries:
        seen = e if e.column else first.setdefault(e.path, e)
        if seen is not e and _roles(seen) == _roles(e):
            repeated.append(e)
        else:
            kept.append(e)
    if repeated:
        say(f"note: Left out {counted(len(repeated), 'repeated row')}, as {repeated[0].where}.")
    return kept


def _check_scales(request: ReadRequest, given: Path, entries: list[Entry]) -> None:
    without = [entry for entry in entries if entry.mpp is None]
    if without and len(without) < len(entries):
        raise UserError(
            f"{given} gives no mpp in {counted(len(without), 'row')}:"
            f"{bullets([entry.where for entry in without], 10)}"
            "Give every row its µm/px, or remove the column."
        )
    if without and request.mpp:
        raise UserError("--mpp needs each patch's own µm/px. Give a manifest with an mpp column.")


def scan_patches(
    request: ReadRequest, given: Path, entries: list[Entry], published: bool = False
) -> tuple[list[Entry], Shapes, dict[str, str], set[str]]:
    """Read every patch. Return those to use, their shapes, the others, and the corrections."""
    shapes: Shapes = Counter()
    pixels: list[tuple[Entry, bytes]] = []
    problems, skipped, deep, corrected = [], {}, [], set[str]()
    for entry, seen in zip(entries, look_at_all(root_of(given), entries), strict=True):
        if isinstance(seen, str):
            problems.append(f"{entry.where}: {seen}")
            skipped[patch_origin(entry)] = seen
            continue
        entry.sha256 = seen.sha256
        shapes[seen.width, seen.height, entry.mpp] += 1
        corrected.update(seen.corrections)
        if seen.depth:
            deep.append((entry, seen.depth))
        pixels.append((entry, seen.pixels))
    check_unreadable(request, str(given), problems, len(entries))
    assign_bits(deep, request.bits)

    for entry, reason in conflicting_copies(request, given, pixels, "patch", published):
        entry.sha256 = ""
        skipped[patch_origin(entry)] = reason
    kept = [entry for entry in entries if entry.sha256]
    if not kept:
        raise UserError(f"No patch of {given} is left. Mend the files listed above.")
    return kept, shapes, skipped, corrected


def _size_and_scale(request: ReadRequest, shapes: Shapes) -> tuple[int, float | None]:
    if oblong := sum(count for (width, height, _), count in shapes.items() if width != height):
        say(f"note: {counted(oblong, 'image')} not square: the central square is used.")
    scales = [(min(width, height) * mpp, mpp) for width, height, mpp in shapes if mpp]
    if scales:
        return _common_scale(request, min(scales)[0], max(mpp for _, mpp in scales))
    if request.size:
        return request.size, None
    if len({min(width, height) for width, height, _ in shapes}) > 1:
        sizes = [f"{w}×{h} px: {counted(n, 'image')}" for (w, h, _), n in shapes.most_common()]
        raise UserError(
            f"The images differ in size:{bullets(sizes, 8)}Choose one with --size PX. If their "
            "µm/px differ too, add an mpp column to a manifest."
        )
    return min(next(iter(shapes))[:2]), None


def _common_scale(request: ReadRequest, microns: float, coarsest: float) -> tuple[int, float]:
    """Chooses a size and scale: by default the widest field of every patch, at the coarsest."""
    mpp = request.mpp or (microns / request.size if request.size else coarsest)
    largest = int(microns / mpp + 1e-6)
    size = request.size or largest
    if not 0 < size <= largest:
        raise UserError(
            f"The smallest patch is {microns:.1f} µm wide, which is only {largest} px at {mpp:g} "
            "µm/px. Lower --size or --mpp."
        )
    return size, mpp
