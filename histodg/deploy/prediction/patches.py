"""Brings patches to a model's size and scale, and scores them."""

import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pandas as pd

from histodg._util.images import Image
from histodg._util.parallel import available_cores
from histodg._util.progress import progress, say
from histodg.deploy.model import Model
from histodg.deploy.prediction.reading import samples_for
from histodg.errors import UserError
from histodg.sources.entry import Entry, bullets
from histodg.sources.images import (
    Unreadable,
    ask_for_bits,
    bits_of,
    depth_of,
    open_image,
    patch_pixels,
)
from histodg.sources.options import Assignments
from histodg.sources.patch_files import patch_origin, without_repeated_rows
from histodg.sources.reader import SampleTable
from histodg.sources.request import ReadRequest
from histodg.sources.samples import TIFF_STARTS, Depth
from histodg.sources.scanning import contents_of
from histodg.sources.slides.slide import stated_mpp

LEAST_FIELD = 0.95
"""The share of a training patch's side that an image must span. Scanners of one nominal
magnification differ by a few percent."""
REGION_FIELDS = 2
"""An image that spans this many training patches a side is more likely a region than a patch."""
THREADS, FILES_A_THREAD = 12, 32


@dataclass
class PatchReader:
    """Reads patches as the model's training patches were stored. No file affects another."""

    model: Model
    request: ReadRequest
    samples: SampleTable
    patch_mpp: float | None = None
    resize: bool = False
    """Whether an image of unknown scale shows as much tissue as a training patch, at any size."""

    def __post_init__(self) -> None:
        self._microns = self.model.card.with_scale(self.patch_mpp).microns
        self._told_of_width = False

    def images(self, entries: Sequence[Entry]) -> Iterator[Image]:
        """Yield each entry's image. Those that cannot be read are all named at the end."""
        unreadable: list[str] = []
        of_unknown_depth: list[tuple[Entry, Depth]] = []
        contents, threads = contents_of(self.samples.root, entries), min(available_cores(), THREADS)
        with ThreadPoolExecutor(threads) as pool:
            while group := list(islice(contents, FILES_A_THREAD * threads)):
                # Decoders change the filters of warnings, which threads would leave in disorder.
                with warnings.catch_warnings():
                    results = list(pool.map(lambda pair: self._read(*pair), group))
                for (entry, _), result in zip(group, results, strict=True):
                    if isinstance(result, Unreadable):
                        unreadable.append(f"{entry.where}: {result}")
                    elif isinstance(result, Depth):
                        of_unknown_depth.append((entry, result))
                    # After a fault nothing is scored, and the rest is read only for the message.
                    elif not (unreadable or of_unknown_depth):
                        yield result
        if unreadable:
            raise UserError(
                f"Cannot read in {self.samples.given}:{bullets(unreadable)}Mend or remove them."
            )
        if of_unknown_depth:
            raise ask_for_bits(of_unknown_depth)

    def _read(self, entry: Entry, content: bytes | Unreadable) -> Image | Unreadable | Depth:
        """Returns the patch, or why it cannot be read, or its depth if that needs `--bits`."""
        if isinstance(content, Unreadable):
            return content
        try:
            opened = open_image(content)
            depth = depth_of(opened)
            bits = bits_of(entry, depth, self.request.bits) if depth else None
            field = self._field(entry, min(opened.size), self._stated_mpp(entry, content))
            if depth and bits is None:
                return depth
            pixels, extension = patch_pixels(content, self.model.card.size, field, bits)
        except Unreadable as reason:
            return reason
        return pixels if extension == "jpg" else self.model.as_stored(pixels)

    def _stated_mpp(self, entry: Entry, content: bytes) -> float | None:
        if entry.column or not content.startswith(TIFF_STARTS):
            return None
        return stated_mpp(self.samples.root / entry.path)

    def _field(self, entry: Entry, side: int, stated: float | None) -> float | None:
        """Find how many of an image's pixels span one training patch. None means all of them."""
        given = entry.mpp or self.request.mpp
        mpp = entry.mpp or stated or self.request.mpp
        if mpp is None or self._microns is None:
            self._require_whole_image_will_do(entry, side, has_given_scale=given is not None)
            return None
        field = self._microns / mpp
        if side < LEAST_FIELD * field:
            raise UserError(
                f"{entry.where} is {side} px at {mpp:g} µm/px, and so smaller than the {field:.0f} "
                f"px ({self._microns:g} µm) that a training patch spans. Cut wider patches, or "
                "check their µm/px."
            )
        if side >= REGION_FIELDS * field and given is None:
            raise UserError(
                f"{entry.where} states {mpp:g} µm/px, so it is {side * mpp:g} µm wide, and a "
                f"training patch is {self._microns:g} µm. With --min-tissue 0.5, `histodg predict` "
                f"tiles such images as slides. With --mpp {mpp:g}, only their centres are scored."
            )
        if side >= REGION_FIELDS * field:
            self._tell_of_width(f"Only the central {self._microns:g} µm of wider images is scored.")
        return field

    def _require_whole_image_will_do(self, entry: Entry, side: int, has_given_scale: bool) -> None:
        """Where a scale is unknown, only an image of the training size passes without asking."""
        card = self.model.card
        if self.resize:
            return
        resizing = "If each image shows as much tissue as a training patch, give --resize instead."
        if has_given_scale:
            raise UserError(
                f"The model does not know the scale of its {card.size} px training patches. Give "
                f"their µm/px with --patch-mpp. {resizing}"
            )
        if side not in (card.size, card.tile):
            remedy = "Give the images' µm/px with --mpp"
            if self._microns is None:
                remedy += ", and that of the training patches with --patch-mpp"
            raise UserError(
                f"{entry.where} is {side} px, the model's patches are {card.size} px, and their "
                f"scales cannot be compared. {remedy}. {resizing}"
            )
        if self._microns:
            self._tell_of_width(
                f"Each image is taken to be {self._microns:g} µm wide. If not, give --mpp."
            )

    def _tell_of_width(self, note: str) -> None:
        if not self._told_of_width:
            self._told_of_width = True
            say(f"note: {note}")


def predict_patches(reader: PatchReader) -> tuple[pd.DataFrame, list[str]]:
    """Score a source's patches. Return a row for each, and each one's group if it is known."""
    entries = without_repeated_rows(reader.samples.entries)
    with progress("Scoring patches", len(entries)) as advance:
        scored = reader.model.score(reader.images(entries), advance)
    # A decompressed bundle lies in a temporary folder, whose name says nothing.
    paths = [patch_origin(entry) if entry.column else entry.path for entry in entries]
    table = pd.DataFrame({"path": paths, **reader.model.columns(scored)})
    return table, [entry.group for entry in entries]


def predict_folder(
    model: Model,
    folder: Path | str,
    *,
    mpp: float | None = None,
    patch_mpp: float | None = None,
    bits: int | Assignments | None = None,
    resize: bool = False,
) -> pd.DataFrame:
    """Score every image below a folder: `path`, `prediction`, each `p_CLASS`, and `distance`.

    With `mpp`, the µm/px of the images that state none, their centres are scored at the training
    patches' scale. Without it they must have the training size, unless `resize` says that each
    shows as much tissue as a training patch. `bits` are those that 16-bit images use.
    """
    command, options = ("histodg", "predict", "MODEL"), {"mpp": mpp, "bits": bits}
    with samples_for(model.card, folder, command, options, labelled=False) as (request, samples):
        if samples.kind != "patches":
            raise UserError(f"{folder} holds slides, and no patches. Use `histodg predict`.")
        return predict_patches(PatchReader(model, request, samples, patch_mpp, resize))[0]
