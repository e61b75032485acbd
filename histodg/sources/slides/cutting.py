"""Cuts each slide once, into a folder that an interrupted job finds again."""

import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from filelock import FileLock

from histodg._util.files import atomic_directory, digest, file_digest, slug, write_bytes
from histodg._util.progress import counted, say
from histodg._util.stored import Stored
from histodg.dataset import Patch
from histodg.errors import DamagedFile, UserError
from histodg.sources.checks import check_counts
from histodg.sources.entry import Entry, bullets
from histodg.sources.fingerprint import Source, Tiling, format_counts
from histodg.sources.images import Unreadable, encode_png
from histodg.sources.listing import Listing, origin
from histodg.sources.slides import slide as slides
from histodg.sources.slides.accounts import (
    ADVICE,
    Account,
    CutSlide,
    account_of,
    account_warnings,
    format_accounts,
)
from histodg.sources.slides.labels import Labels, annotation_digest, read_labels
from histodg.sources.slides.regions import Tile, tile_side
from histodg.sources.slides.slide import describe_slide
from histodg.sources.slides.slide_files import slide_digest
from histodg.sources.slides.thumbnail import draw_thumbnail
from histodg.sources.slides.tiles import Grid, candidate_tiles, open_slide
from histodg.sources.workers import in_chunks
from histodg.workspace import Workspace

CUT_FILES = ("tiles.bin", "thumbnail.jpg")


class Cut(Stored):
    """tiles.json, beside the tiles' PNGs joined into tiles.bin."""

    format: int = 2
    """It is in the folder's name: raise it when a slide would be cut or accounted otherwise."""
    tiles: list[Tile] = []
    sizes: list[int] = []
    sha256: dict[str, str] = {}
    """The hash of each of the CUT_FILES."""
    account: Account = {}
    unreadable: int = 0


@dataclass(frozen=True)
class SlideCutter:
    listing: Listing
    tiling: Tiling
    store: Path
    thumbnails: Path

    @classmethod
    def of(cls, workspace: Workspace, listing: Listing) -> "SlideCutter":
        name, tiling = listing.source.info.name, listing.source.tiling
        if tiling is None:
            raise UserError(f"{workspace.source(name)} is damaged. Run `histodg add {name}` again.")
        local = workspace.local
        return cls(listing, tiling, local / "tiles" / name, local / "thumbnails" / name)

    def folder(self, entry: Entry) -> Path:
        """Return the folder of a slide's tiles, which is named by all that decides them."""
        files = [entry.sha256, entry.annotation_sha256, entry.mpp]
        settings = [self.tiling.model_dump(), self.listing.source.info.size, entry.domain]
        return self.store / digest([Cut.model_fields["format"].default, files, settings])

    def is_cut(self, entry: Entry) -> bool:
        """Whether its tiles are there, whole, and left out only where that is allowed."""
        try:
            cut = Cut.read(self.folder(entry) / "tiles.json")
            whole = cut.sha256 == _digests(self.folder(entry))
        except (FileNotFoundError, DamagedFile):
            return False
        return whole and (not cut.unreadable or self.listing.source.allowed.skip_unreadable)

    def thumbnail(self, entry: Entry) -> Path:
        stem = PurePosixPath(origin(entry.path)).stem[:150]
        return self.thumbnails / slug(entry.domain) / f"{stem}-{entry.sha256[:6]}.jpg"

    def shown(self, entry: Entry) -> CutSlide:
        """Return a cut slide's account, and put its thumbnail where people look for it."""
        folder, file = self.folder(entry), self.thumbnail(entry)
        cut = Cut.read(folder / "tiles.json")
        write_bytes(file, (folder / "thumbnail.jpg").read_bytes())
        return CutSlide(entry, cut.account, file, cut.unreadable)

    def summary(self, cut: list[CutSlide]) -> str:
        text = format_accounts(((s.entry, s.account) for s in cut), self.tiling, cut=True)
        if any(slide.thumbnail for slide in cut):
            text += f"\nSlide thumbnails, with each class's outlines and tiles: {self.thumbnails}"
        return text

    def labels(self, entry: Entry, slide: slides.Slide) -> Labels:
        assert entry.mpp
        file = self.listing.root / entry.annotation if entry.annotation else None
        if file and annotation_digest(file) != entry.annotation_sha256:
            raise Unreadable(f"{entry.annotation} has changed since `histodg add`")
        side = tile_side(self.tiling, entry.mpp)
        return read_labels(file, slide, self.tiling, side, entry.domain)

    def cut_all(self) -> int:
        """Cut the slides that are not cut yet, and return the number of tiles of all."""
        entries = list(self.listing.entries())
        self._remove_outdated(entries)
        waiting = [entry for entry in entries if not self.is_cut(entry)]
        say(f"Cutting {counted(len(waiting), 'slide')}; {len(entries) - len(waiting)} already cut.")
        if any(slides.needs_reader(self.listing.root / entry.path) for entry in waiting):
            slides.reader_class()  # once, before the workers are forked
        if problems := list(filter(None, in_chunks("Cutting slides", self._try, waiting, 1))):
            raise UserError(
                f"Cannot cut {counted(len(problems), 'slide')}:{bullets(problems)}Restore them, or "
                f"mend the manifest and run `histodg add {self.listing.source.info.name}` again. "
                "The other slides' tiles are kept."
            )
        return self._report(entries)

    def patches(self, domain: str) -> Iterator[Patch]:
        for entry in self.listing.entries(domain):
            cut = Cut.read(self.folder(entry) / "tiles.json")
            with (self.folder(entry) / "tiles.bin").open("rb") as file:
                for (label, x, y), size in zip(cut.tiles, cut.sizes, strict=True):
                    place = f"{origin(entry.path)}@{x},{y}"
                    yield Patch(file.read(size), "png", label, entry.group, place, entry.fold)

    def _remove_outdated(self, entries: list[Entry]) -> None:
        """Delete the cuts of an earlier format. Any others may be another experiment's."""
        for folder in set(self.store.glob("[!.]*/")) - set(map(self.folder, entries)):
            with suppress(OSError, UserError):
                if Cut.read(folder / "tiles.json").format < Cut().format:
                    shutil.rmtree(folder)
                    folder.with_suffix(".lock").unlink()

    def _try(self, entry: Entry) -> str | None:
        self.store.mkdir(parents=True, exist_ok=True)
        folder = self.folder(entry)
        try:
            with FileLock(folder.with_suffix(".lock")):
                if not self.is_cut(entry):
                    with atomic_directory(folder) as temporary:
                        self._cut(entry, temporary)
        except slides.DamagedRegion as reason:
            return f"{entry.where}: {reason}; `add --skip-unreadable` leaves out such tiles"
        except Unreadable as reason:
            return f"{entry.where}: {reason}"
        return None

    def _cut(self, entry: Entry, folder: Path) -> None:
        path, info = self.listing.root / entry.path, self.listing.source.info
        if slide_digest(path) != entry.sha256:
            raise Unreadable("it has changed since `histodg add`")
        slide = slides.describe_slide(path)
        assert entry.mpp
        skip_damage = self.listing.source.allowed.skip_unreadable
        grid = Grid.of(path, slide, entry.mpp, self.tiling, info.size, skip_damage)
        side, labels, cut = grid.side, self.labels(entry, slide), Cut()
        with open_slide(grid) as opened, (folder / "tiles.bin").open("wb") as file:
            picture = opened.overview()
            corners = labels.corners(self.tiling)
            for label, x, y in candidate_tiles(corners, self.tiling, entry.sha256):
                if grid.is_glass(picture, x, y) or (tile := opened.tissue_tile(x, y)) is None:
                    continue
                cut.tiles.append((label, x, y))
                cut.sizes.append(file.write(encode_png(tile)))
                if len(cut.tiles) == self.tiling.max_per_slide:
                    break
            cut.unreadable = opened.damaged
        borders = labels.borders(self.tiling)
        thumbnail = draw_thumbnail(picture, slide.bounds, side, info.classes, borders, cut.tiles)
        thumbnail.save(folder / "thumbnail.jpg", quality=90)
        cut.account = account_of(labels, self.tiling, cut.tiles)
        cut.sha256 = _digests(folder)
        cut.write(folder / "tiles.json")

    def _report(self, entries: list[Entry]) -> int:
        source = self.listing.source
        counts = {domain: dict.fromkeys(source.info.classes, 0) for domain in source.info.domains}
        for entry in entries:
            for label, _, _ in Cut.read(self.folder(entry) / "tiles.json").tiles:
                counts[entry.domain][label] += 1
        cut = [self.shown(entry) for entry in entries]
        for stale in set(self.thumbnails.glob("*/*.jpg")) - {slide.thumbnail for slide in cut}:
            stale.unlink(missing_ok=True)
        say(f"{format_counts(counts, source.groups)}\n{self.summary(cut)}")
        for warning in account_warnings(cut, self.tiling):
            say(f"warning: {warning}")
        totals = {domain: sum(row.values()) for domain, row in counts.items()}
        empty = [domain for domain, total in totals.items() if not total]
        unseen = [c for c in source.info.classes if not any(row[c] for row in counts.values())]
        if empty or unseen:
            advice = ADVICE
            if unseen:
                advice += " If a name is no class, add the dataset again with --map NAME=exclude."
            raise UserError(
                f"No tile was taken for {', '.join(empty + unseen)}. See the thumbnails in "
                f"{self.thumbnails}. {advice}"
            )
        check_counts(counts, source.allowed, source.info.design)
        return sum(totals.values())


def _digests(folder: Path) -> dict[str, str]:
    return {name: file_digest(folder / name) for name in CUT_FILES}


def inspect_slides(
    workspace: Workspace, name: str, tiles: Iterable[tuple[str, str]]
) -> tuple[str, list[str]]:
    """Each annotation name's account, and warnings. `tiles` has each one's origin and class."""
    try:
        listing = Listing.open(workspace, Source.read(workspace.source(name)))
    except UserError:
        return "The slides are not on this machine, so their annotations are not listed.", []
    cutter, taken = SlideCutter.of(workspace, listing), defaultdict(list)
    for place, label in tiles:
        slide, _, corner = place.rpartition("@")
        x, y = map(int, corner.split(","))
        taken[slide].append((label, x, y))
    slides = []
    for entry in listing.entries():
        try:
            slides.append(
                cutter.shown(entry)
                if cutter.is_cut(entry)
                else _recounted(cutter, entry, taken[origin(entry.path)])
            )
        except Unreadable as reason:
            return "", [f"{entry.where}: {reason}. Restore it, or run `histodg add {name}` again."]
    return cutter.summary(slides), account_warnings(slides, cutter.tiling)


def _recounted(cutter: SlideCutter, entry: Entry, tiles: list[Tile]) -> CutSlide:
    """Describes a slide again, for shards that were pulled or whose cuts were deleted."""
    labels = cutter.labels(entry, describe_slide(cutter.listing.root / entry.path))
    thumbnail = cutter.thumbnail(entry)
    account = account_of(labels, cutter.tiling, tiles)
    return CutSlide(entry, account, thumbnail if thumbnail.is_file() else None)
