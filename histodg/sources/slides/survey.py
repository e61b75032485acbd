"""What `histodg add` checks and records of slides, without cutting them."""

from collections import Counter
from functools import partial
from pathlib import Path, PurePosixPath

from histodg._util.progress import counted, say
from histodg.dataset import DatasetInfo
from histodg.errors import UserError
from histodg.sources import limits, names
from histodg.sources.checks import check_groups, check_slide_names, check_unreadable
from histodg.sources.design import layout_of
from histodg.sources.entry import Entry, bullets
from histodg.sources.fingerprint import Source, Tiling, content_digest, count_groups, tabulate
from histodg.sources.folders import root_of
from histodg.sources.labels import EXCLUDE, IGNORE, OTHERS
from histodg.sources.listing import origin
from histodg.sources.request import Found, ReadRequest
from histodg.sources.slides.accounts import format_accounts
from histodg.sources.slides.first_look import Seen, grid_fits, grid_size, look, look_at_all
from histodg.sources.slides.regions import NO_CLASS, UNMAPPED, resolve_names, tile_side
from histodg.sources.slides.slide import UNKNOWN_DEPTH

SIZE = 224


def find_slides(
    request: ReadRequest,
    manifest: Path,
    entries: list[Entry],
    tiling: Tiling,
    slide_mpp: float | None,
) -> Found:
    names.unify_spelling(entries)
    names.assign_groups(entries, request.group_pattern)
    check_groups(entries, request.allowed)
    check_slide_names(entries, request.allowed)
    if not tiling.outside and (bare := [entry.where for entry in entries if not entry.annotation]):
        raise UserError(
            f"{manifest} gives no annotation for {counted(len(bare), 'slide')}:{bullets(bare)}"
            "Add them, or give all unannotated tissue a class with --outside CLASS."
        )
    pairs, failed = open_slides(request, manifest, entries, tiling, slide_mpp)
    entries = [entry for entry, _ in pairs]
    if not request.scoring:
        _group_by_slide(entries)
    if astray := [f"{entry.where}: {seen.beyond:,}" for entry, seen in pairs if seen.beyond]:
        say(
            f"warning: Outlines that lie outside their slide:{bullets(astray)}Check that each "
            "annotation file is its slide's, and see --origin."
        )

    tiling = tiling.model_copy(update={"classes": _map_names(pairs, tiling)})
    say(format_accounts(((entry, seen.account) for entry, seen in pairs), tiling, cut=False))
    _report_leftovers(pairs, tiling)
    annotated = (
        (entry.domain, label)
        for entry, seen in pairs
        for label in {tiling.outside, *(tiling.classes[name] for name in seen.account)}
        if label and label not in NO_CLASS
    )
    counts = tabulate(annotated, (entry.domain for entry in entries))
    classes = list(next(iter(counts.values())))
    if len(classes) < (1 if request.scoring else 2):
        raise UserError(
            f"A classifier needs two or more classes, and the annotations give "
            f"{classes[0] if classes else 'none'}. Name them with --map NAME=CLASS, or give "
            "unannotated tissue a class with --outside CLASS."
        )
    layout = layout_of(request, entries, counts)
    has_positive = request.target_kind == "classes" and not request.scoring
    info = DatasetInfo(
        name=request.name,
        positive=_positive(classes, request.positive) if has_positive else None,
        **layout.fields,
        size=request.size or min(SIZE, tiling.tile),
        from_tcga=names.from_tcga(entries),
    )
    source = Source(
        kind="slides",
        info=info,
        digest=content_digest(entries),
        counts=layout.counts,
        groups=count_groups(entries),
        tiling=tiling,
        allowed=request.allowed,
        skipped={
            origin(e.path): why.replace(e.annotation, origin(e.annotation)) for e, why in failed
        },
        corrections=sorted({c.value for _, seen in pairs for c in seen.corrections}),
    )
    return Found(source, manifest.parent, entries)


def open_slides(
    request: ReadRequest,
    manifest: Path,
    entries: list[Entry],
    tiling: Tiling,
    slide_mpp: float | None,
) -> tuple[list[tuple[Entry, Seen]], list[tuple[Entry, str]]]:
    """Open each slide, and note its hash and scale. Return those that opened, and the others."""
    results = look_at_all(partial(look, root_of(manifest), tiling, slide_mpp), entries)
    results = [
        UNKNOWN_DEPTH if isinstance(seen, Seen) and seen.slide.unknown_depth else seen
        for seen in results
    ]
    failed = [(e, seen) for e, seen in zip(entries, results, strict=True) if isinstance(seen, str)]
    problems = [f"{entry.where}: {reason}" for entry, reason in failed]
    check_unreadable(request, str(manifest), problems, len(entries))
    pairs = [(e, seen) for e, seen in zip(entries, results, strict=True) if isinstance(seen, Seen)]
    for entry, seen in pairs:
        entry.sha256, entry.annotation_sha256 = seen.sha256, seen.annotation_sha256
        entry.mpp = seen.mpp
    _check_scales(manifest, pairs, tiling)
    _check_repeats(manifest, pairs)
    _check_palettes(manifest, pairs)
    _note_profiles(pairs, tiling)
    return pairs, failed


def _positive(classes: list[str], named: str | None) -> str | None:
    """Choose the positive class. Only the files show the classes, so a needless one is no error."""
    if len(classes) > 2 and named and names.match_key(named) in map(names.match_key, classes):
        say(f"warning: --positive is not used: F1 is the average over the {len(classes)} classes.")
        return None
    return names.positive_class(classes, named)


def _check_scales(manifest: Path, pairs: list[tuple[Entry, Seen]], tiling: Tiling) -> None:
    unknown = [
        entry.where + (f" (its annotation file says {seen.stated_mpp})" if seen.stated_mpp else "")
        for entry, seen in pairs
        if entry.mpp is None
    ]
    if unknown:
        raise UserError(
            f"{manifest}: no µm/px is stored in {counted(len(unknown), 'slide')}:{bullets(unknown)}"
            "Give it in an mpp column, or with --slide-mpp for all that lack it. It is near 0.25 "
            "at 40× and 0.5 at 20×."
        )
    enlarged = []
    for entry, seen in pairs:
        assert entry.mpp
        if not grid_fits(seen.slide, side := tile_side(tiling, entry.mpp)):
            tiles = grid_size(seen.slide, side)
            raise UserError(
                f"{manifest}, {entry.where}: {tiles:,} tiles of {side:,} px are past the limits of "
                f"{limits.SLIDE_TILES:,} tiles a slide and {limits.REGION_PIXELS:,} pixels a tile. "
                "Check --tile, --mpp and the slide's µm/px."
            )
        if entry.mpp > 1.2 * tiling.mpp:
            enlarged.append(f"{entry.where}: {entry.mpp:g} µm/px")
    if enlarged:
        say(f"warning: Scanned coarser than {tiling.mpp:g} µm/px:{bullets(enlarged, 10).rstrip()}")


def _check_repeats(manifest: Path, pairs: list[tuple[Entry, Seen]]) -> None:
    first: dict[str, Entry] = {}
    repeats = [
        f"{entry.where} is the same as {other.where}"
        + (f" (one SeriesInstanceUID, {seen.slide.series})" if seen.slide.series else "")
        for entry, seen in pairs
        if (other := first.setdefault(seen.slide.series or entry.sha256, entry)) is not entry
    ]
    if repeats:
        remedy = "Keep one row a slide"
        if any(entry.annotation for entry, _ in pairs):
            remedy += ", with all its annotations in one file"
        raise UserError(f"{manifest} lists a slide more than once:{bullets(repeats)}{remedy}.")


def _check_palettes(manifest: Path, pairs: list[tuple[Entry, Seen]]) -> None:
    """Some programs number each file's colours anew, which would swap classes between slides."""
    first: dict[str, tuple[int, str]] = {}
    for entry, seen in pairs:
        for name, colour in seen.palette.items():
            earlier, file = first.setdefault(name, (colour, entry.annotation))
            if earlier != colour:
                raise UserError(
                    f"{manifest}: the value {name} is #{earlier:06x} in {file}, but #{colour:06x} "
                    f"in {entry.annotation}. Save the masks without a palette: as RGB if the "
                    "colours name the classes, or as grey if the numbers do."
                )


def _note_profiles(pairs: list[tuple[Entry, Seen]], tiling: Tiling) -> None:
    having = sum(seen.slide.has_profile for _, seen in pairs)
    if having and not tiling.icc:
        say(f"note: An ICC profile is in {counted(having, 'slide')}, and only --icc applies it.")
    if tiling.icc and (lacking := len(pairs) - having):
        say(
            f"note: No ICC profile is in {counted(lacking, 'slide')}, whose colours stay as stored."
        )


def _group_by_slide(entries: list[Entry]) -> None:
    """Make the slide the group, where the patient is not known."""
    stems = [PurePosixPath(origin(entry.path)).stem for entry in entries]
    uses = Counter(stems)
    for entry, stem in zip(entries, stems, strict=True):
        entry.group = entry.group or (stem if uses[stem] == 1 else f"{stem}-{entry.sha256[:6]}")


def _map_names(pairs: list[tuple[Entry, Seen]], tiling: Tiling) -> dict[str, str]:
    values = {name for _, seen in pairs if seen.of_mask for name in seen.account}
    drawn = {name for _, seen in pairs if not seen.of_mask for name in seen.account}
    classes = resolve_names(values | drawn, tiling, values - drawn)
    known = [*classes, OTHERS]
    if absent := set(map(names.match_key, tiling.classes)) - set(map(names.match_key, known)):
        typed = [name for name in tiling.classes if names.match_key(name) in absent]
        say(f"warning: --map names {', '.join(typed)}, which no annotation file has.")
    return classes


def _report_leftovers(pairs: list[tuple[Entry, Seen]], tiling: Tiling) -> None:
    """Name all that was drawn and gives no class, so that nothing is dropped without a word."""
    unmapped = []
    for name in (name for name, target in tiling.classes.items() if target == UNMAPPED):
        having = [(entry, seen.account[name]) for entry, seen in pairs if name in seen.account]
        outlines = sum(tally.outlines for _, tally in having)
        count = f" ({outlines:,})" if outlines else ""
        unmapped.append(f"{name!r}{count}, as in {having[0][0].annotation}")
    if unmapped:
        say(
            f"warning: Unmapped annotation names, whose outlines give no tiles:{bullets(unmapped)}"
            f"Add --map NAME=CLASS, NAME={EXCLUDE} or NAME={IGNORE} for each."
        )
    if blank := [
        entry.annotation for entry, seen in pairs if entry.annotation and not seen.account
    ]:
        say(f"warning: These files have no outline with an area:{bullets(blank, 10).rstrip()}")
    totals: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for entry, seen in pairs:
        totals.update(seen.notes)
        examples = dict.fromkeys(seen.notes, entry.annotation) | examples
    if notes := [f"{what}: {count:,}, as in {examples[what]}" for what, count in totals.items()]:
        say(f"note: Also in the annotation files:{bullets(notes, 20).rstrip()}")
