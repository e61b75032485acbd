"""Decodes the images that Pillow misreads: more than 8 bits a sample, or a page for each colour."""

import io
import math
import re
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

CORRECTIONS = {
    "tiff-planes": "its 16-bit colour planes were scrambled",
    "tiff-min-is-white": "it was inverted",
    "tiff-channel-pages": "only its first channel was kept, as grey",
    "unused-bits": "it uses fewer than its 16 bits, and came out dark",
}
"""What release 0.1.0 made of such a file."""

_USUAL_DEPTHS = (8, 10, 12, 14, 16)
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB = 0, 1, 2
_UNSPECIFIED, _PREMULTIPLIED = (0,), (1,)
_OME_COLOURS = {0xFF0000: "r", 0x00FF00: "g", 0x0000FF: "b"}


class Unusable(Exception):
    """A sound file that is no picture of a patch."""


@dataclass(frozen=True)
class Depth:
    """How many of a 16-bit image's bits are in use."""

    bits: int
    """What the file states, or else the least usual depth that holds its values."""
    guessed: bool
    largest: int
    """Its largest value."""

    @property
    def is_ambiguous(self) -> bool:
        """Whether it could be a dark image as well as one from a camera of fewer bits."""
        return self.guessed and self.bits < 16 and self.largest > 0

    @property
    def bits_alone(self) -> int:
        """How the image is read when no depth is given, as in slides that were added earlier."""
        return {10: 12, 14: 16}.get(self.bits, self.bits) if self.guessed else self.bits


@dataclass
class Samples:
    """An image's values as they are stored, and how to turn them into colours."""

    values: NDArray[Any]
    """Height × width × colours, and then alpha if there are 2 or 4."""
    stated_bits: int = 16
    inverted: bool = False
    premultiplied: bool = False
    orientation: int = 1
    corrections: list[str] = field(default_factory=list)

    @property
    def _colours(self) -> int:
        return 1 if self.values.shape[2] < 3 else 3

    def depth(self) -> Depth | None:
        if self.values.itemsize == 1:
            return None
        largest = int(self.values[..., : self._colours].max())
        needed = largest.bit_length()
        if needed <= self.stated_bits < 16:
            return Depth(self.stated_bits, False, largest)
        # Where white is zero, low values are what bare glass looks like.
        if self.inverted:
            return Depth(16, False, largest)
        return Depth(next(bits for bits in _USUAL_DEPTHS if needed <= bits), True, largest)

    def image(self, bits: int) -> Image.Image:
        """Make an upright image of the highest 8 of the `bits` in use."""
        colours, alpha = self.values[..., : self._colours], self.values[..., self._colours :]
        colours = np.minimum(colours >> (bits - 8), 255).astype(np.uint8)
        if self.inverted:
            colours = 255 - colours
        alpha = alpha >> (8 if int(alpha.max(initial=0)).bit_length() > bits else bits - 8)
        pixels = np.dstack([colours, alpha.astype(np.uint8)])
        mode = ["L", "LA", "RGB", "RGBa" if self.premultiplied else "RGBA"][pixels.shape[2] - 1]
        image = Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes())
        image = image.convert("RGBA") if mode == "RGBa" else image
        image.getexif()[ExifTags.Base.Orientation] = self.orientation
        return ImageOps.exif_transpose(image)


def png_samples(content: bytes) -> Samples:
    values = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ValueError("its 16-bit pixels cannot be decoded")
    values = np.atleast_3d(values)
    return Samples(values if values.shape[2] < 3 else values[..., [2, 1, 0, 3][: values.shape[2]]])


def tiff_samples(content: bytes, most_pixels: int) -> Samples | None:
    """Decode a TIFF, unless Pillow reads it rightly or refuses it in its own words."""
    import tifffile

    try:
        tiff = tifffile.TiffFile(io.BytesIO(content), _multifile=False)
    except tifffile.TiffFileError:
        return None
    with tiff:
        page = tiff.pages.first
        width, height, colours = page.imagewidth, page.imagelength, page.samplesperpixel
        plain = page.photometric in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB)
        if not plain or page.dtype not in (np.uint8, np.uint16) or page.bitspersample < 8:
            return None
        grey = page.photometric != _RGB
        pages = _colour_pages(tiff) if colours == 1 and tiff.pages.is_multipage else []
        if page.bitspersample == 8 and not pages and not (grey and colours > 2):
            return None
        if max(width * height, math.prod(page.chunks) // 4) > most_pixels:
            raise Unusable(f"{width}×{height} is more than the limit of {most_pixels:,} pixels")
        if colours > (3 if grey else 4) or page.imagedepth > 1:
            raise Unusable(_not_rgb(colours * page.imagedepth))
        values = np.dstack([_interleaved(one) for one in pages or [page]])
        if colours == 4 and page.extrasamples == _UNSPECIFIED:
            values = values[..., :3]
        inverted = page.photometric == _MIN_IS_WHITE
        deep, planes = page.bitspersample > 8, colours > 1 and page.planarconfig == 2
        faults = {
            "tiff-planes": deep and planes and page.compression == 1,
            "tiff-min-is-white": deep and inverted,
            "tiff-channel-pages": bool(pages),
        }
        return Samples(
            values,
            _stated_bits(page),
            inverted,
            premultiplied=page.extrasamples == _PREMULTIPLIED,
            orientation=int(page.tags.valueof("Orientation", 1)),
            corrections=[name for name, applies in faults.items() if applies],
        )


def _interleaved(page: Any) -> NDArray[Any]:
    planes = page.asarray(squeeze=False, maxworkers=1)  # planes, depth, height, width, samples
    return np.dstack(list(planes[:, 0]))


def _stated_bits(page: Any) -> int:
    if found := re.search(r'SignificantBits="(\d+)"', page.description):
        stated = int(found[1])
    else:
        # Some writers put the image's own largest value here.
        largest = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
        stated = 16 if largest & (largest + 1) else largest.bit_length()
    return min(page.bitspersample, stated if stated >= 8 else 16)


def _not_rgb(channels: int, names: str = "") -> str:
    return f"it has {channels} channels{names}, and not red, green and blue; save it as RGB"


def _colour_pages(tiff: Any) -> list[Any]:
    """Find the red, green and blue pages of the first focal plane. A plain stack has none."""
    series = tiff.series[0]
    sizes = dict(zip(series.axes[:-2], series.shape[:-2], strict=True))
    # Without OME's or ImageJ's description, three grey pages can only be taken as colours.
    # ImageJ may also keep them as slices that are labelled Red, Green and Blue.
    axes = "QISZ" if "red" in _channels(tiff, 3)[0] else "QIS"
    axis = "C" if "C" in sizes else next((a for a in axes if sizes == {a: 3}), None)
    if axis is None:
        return []
    names, colours = _channels(tiff, sizes[axis])
    for letters in ([re.sub("^red$|^green$|^blue$", lambda m: m[0][0], n) for n in names], colours):
        if all(letters.count(letter) == 1 for letter in "rgb"):
            order = [letters.index(letter) for letter in "rgb"]
            break
    else:
        if sizes[axis] != 3:
            listed = f" ({', '.join(names)})" if any(names) else ""
            raise Unusable(_not_rgb(sizes[axis], listed))
        order = [0, 1, 2]
    step = math.prod(series.shape[series.axes.index(axis) + 1 : -2])
    return [series.pages[channel * step] for channel in order]


def _channels(tiff: Any, count: int) -> tuple[list[str], list[str]]:
    """Read each channel's name, and the first letter of the colour that it is shown in."""
    names, colours = [], []
    for element in re.findall(r"<(?:\w+:)?Channel\s[^>]*>", tiff.pages.first.description)[:count]:
        fields = dict(re.findall(r'(\w+)="([^"]*)"', element))
        names.append(fields.get("Name", "").strip().lower())
        colours.append(_OME_COLOURS.get(int(fields.get("Color", 0)) >> 8 & 0xFFFFFF, ""))
    imagej = tiff.imagej_metadata or {}
    names += [label.strip().lower() for label in imagej.get("Labels", [])[:count]]
    for table in imagej.get("LUTs", [])[:count]:
        colours.append("".join(c for c, ramp in zip("rgb", table, strict=True) if ramp.any()))
    return names, colours
