"""Opens a registered dataset's raw files, for the packer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from histodg.dataset import DatasetInfo, LabelledSlide, Patch
from histodg.errors import UserError
from histodg.sources import patch_files
from histodg.sources.bags.feature_files import prepare_readers
from histodg.sources.bags.survey import labelled_slides
from histodg.sources.fingerprint import Source
from histodg.sources.listing import Listing
from histodg.sources.misread import require_read_correctly
from histodg.sources.paper import midog
from histodg.workspace import Workspace


@dataclass(frozen=True)
class Packable:
    info: DatasetInfo
    patches_of: Callable[[str], Iterable[Patch | LabelledSlide]]
    """From a domain to its samples. Picklable."""
    total: int


def read_source(workspace: Workspace, name: str) -> Source:
    if not workspace.source(name).is_file():
        raise UserError(f"{workspace.source(name)} is missing. Run `histodg add {name} SOURCE`.")
    return Source.read(workspace.source(name))


def open_source(workspace: Workspace, name: str) -> Packable:
    """Open a dataset for packing. Slides are cut now, and other files are read when asked for."""
    require_read_correctly(workspace, name)
    source = read_source(workspace, name)
    # An index of whole slides needs only what `add` recorded.
    listing = Listing.open(workspace, source, complete=source.kind != "labelled_slides")
    if source.kind == "slides":
        from histodg.sources.slides.cutting import SlideCutter

        cutter = SlideCutter.of(workspace, listing)
        return Packable(source.info, cutter.patches, total=cutter.cut_all())
    total = sum(sum(row.values()) for row in source.counts.values())
    if source.info.kind != "patches":
        prepare_readers(entry.path for entry in listing.entries())
        return Packable(source.info, partial(labelled_slides, listing), total)
    patches = midog.patches if source.kind == "points" else patch_files.patches
    return Packable(source.info, partial(patches, listing), total)
