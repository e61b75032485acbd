"""Reads the TIFF metadata that OpenSlide ignores: the scale, the channels and the orientation."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
import tifffile

from histodg.sources import limits
from histodg.sources.documents import parse_xml
from histodg.sources.images import Unreadable
from histodg.sources.samples import TIFF_STARTS

_MICRONS_PER_UNIT = {
    **dict.fromkeys(("µm", "μm", "um", "micron", "microns", "\\u00B5m"), 1.0),
    **{"pm": 1e-6, "Å": 1e-4, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "dm": 1e5, "m": 1e6, "in": 25400},
}
_ORIENTATIONS = {
    2: "mirrored",
    3: "turned by 180°",
    4: "upside down",
    5: "mirrored and turned",
    6: "turned by 90°",
    7: "mirrored and turned",
    8: "turned by 270°",
}
_SAMPLED_TILES = 64


def is_tiff(path: Path) -> bool:
    """Returns whether the file starts as a TIFF does, whatever its extension."""
    with path.open("rb") as file:
        return file.read(4) in TIFF_STARTS


@contextmanager
def open_tiff(path: Path) -> Iterator[tifffile.TiffFile]:
    """Opens a TIFF, and turns any error within the block into `Unreadable`."""
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    try:
        with tifffile.TiffFile(path) as tiff:
            yield tiff
    except Unreadable:
        raise
    except Exception as error:  # tifffile and its codecs raise many kinds
        raise Unreadable(f"damaged ({error})") from None


def described_mpp(path: Path) -> tuple[float, float] | None:
    """Returns the µm/px in x and y that an OME or ImageJ TIFF states, or else None."""
    if not is_tiff(path):
        return None
    with open_tiff(path) as tiff:
        page = tiff.pages.first
        if page.is_ome:
            return _ome_mpp(page.description)
        unit = re.search(r"^unit=(.+)$", page.description, re.MULTILINE)
        if page.is_imagej and unit and unit[1] in _MICRONS_PER_UNIT and all(page.resolution):
            microns = _MICRONS_PER_UNIT[unit[1]]
            return microns / page.resolution[0], microns / page.resolution[1]
    return None


def _ome_mpp(description: str) -> tuple[float, float] | None:
    try:
        pixels = parse_xml(description).findall(".//{*}Pixels")[0]
        sizes = [
            float(pixels.attrib[size]) * _MICRONS_PER_UNIT[pixels.get(f"{size}Unit", "µm")]
            for size in ("PhysicalSizeX", "PhysicalSizeY")
            if size in pixels.attrib
        ]
        return sizes[0], sizes[-1]
    except (Unreadable, LookupError, ValueError):  # Without a usable scale, the user is asked.
        return None


def require_shown_rightly(path: Path) -> None:
    """Refuses a tiled TIFF from which OpenSlide would silently return wrong pixels."""
    with open_tiff(path) as tiff:
        page = tiff.pages.first
        if (orientation := int(page.tags.valueof("Orientation", 1))) in _ORIENTATIONS:
            raise Unreadable(
                f"its orientation is {orientation} ({_ORIENTATIONS[orientation]}), and OpenSlide "
                "would turn each stored tile by itself; save it upright, as `vips autorot` does"
            )
        if page.samplesperpixel == 1 and (channels := _channel_count(tiff)) > 1:
            raise Unreadable(
                f"its {channels} channels are separate pages, of which OpenSlide would read the "
                "first as grey; save it as RGB, as QuPath's export of rendered RGB does"
            )
        if page.bitspersample == 16 and _is_dim(page):
            raise Unreadable(
                "its 16-bit pixels use 12 bits or fewer, and OpenSlide would read them as nearly "
                "black; save it as 8-bit RGB"
            )


def _channel_count(tiff: tifffile.TiffFile) -> int:
    """Returns the length of the longest axis that may hold channels.

    tifffile calls channels C and samples S. Q and I count too, because they are its letters for
    axes that the file does not name.
    """
    sizes = dict(zip(tiff.series[0].axes, tiff.series[0].shape, strict=True))
    return max(int(sizes.get(axis, 1)) for axis in "CSQI")


def _is_dim(page: tifffile.TiffPage) -> bool:
    """Returns whether an evenly spaced sample of tiles is not all black, yet fits in 12 bits."""
    step = max(1, len(page.dataoffsets) // _SAMPLED_TILES)
    if np.prod(page.chunks) > limits.REGION_PIXELS:  # One tile would take too much memory.
        return False
    file, brightest = page.parent.filehandle, 0
    places = enumerate(zip(page.dataoffsets, page.databytecounts, strict=True))
    for index, (offset, size) in islice(places, 0, None, step):
        file.seek(offset)
        if size and (tile := page.decode(file.read(size), index)[0]) is not None:
            brightest = max(brightest, int(tile.max()))
    return 0 < brightest < 1 << 12
