"""A slide's size, scale and pixels."""

import io
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import openslide
from PIL import Image, ImageCms

from histodg._util.program import import_tiatoolbox
from histodg.sources import limits
from histodg.sources.images import (
    Unreadable,
    corrections,
    depth_of,
    open_image,
    read_file,
    require_file,
    to_rgb,
)
from histodg.sources.slides.regions import Box
from histodg.sources.slides.slide_files import series_of
from histodg.sources.slides.tiff_tags import described_mpp, require_shown_rightly

BLOCK = 2048
"""The most pixels a side that are read at once for an overview."""
DAMAGE = "#ff0000"
"""The colour of what cannot be decoded, in an overview."""
UNKNOWN_DEPTH = (
    "its 16-bit values would fit in fewer bits, and it does not state how many it uses; save it "
    "as 8-bit RGB"
)

ReadRegion = Callable[[Box, float], Image.Image]
"""A box of the finest level as RGB, shrunk by no more than the given factor."""


class DamagedRegion(Unreadable):
    """A part of a slide cannot be decoded, though the rest may be."""


@dataclass(frozen=True)
class Slide:
    """What a slide's header says."""

    bounds: Box
    """The scanned region."""
    mpp: float | None
    plain: bool = False
    """An ordinary image, which OpenSlide does not open and Pillow reads whole."""
    size: tuple[int, int] | None = None
    """The size of the whole slide, which may be larger than the scanned region."""
    described: bool = False
    """Whether `mpp` is from an OME or ImageJ description."""
    has_profile: bool = False
    from_nanometres: tuple[float, ...] | None = None
    """The affine transform to pixels from Hamamatsu's nanometres."""
    series: str = ""
    """DICOM's identifier of the scan."""
    unknown_depth: bool = False
    """Whether it is a plain 16-bit image that may use fewer bits, and does not say so."""
    misread_before: bool = False
    """Whether release 0.1.0 decoded other pixels."""


def describe_slide(path: Path) -> Slide:
    """Read a slide's header. For DICOM, `path` is any of its files or their folder."""
    if (series := series_of(path)) and series.unsupported:
        raise Unreadable(
            f"OpenSlide does not decode its compression, {series.unsupported[0]}; convert it to "
            "JPEG, JPEG 2000 or uncompressed DICOM"
        )
    path = series.files[0] if series else path
    require_file(path)
    try:
        with openslide.OpenSlide(path) as slide:
            properties, (width, height) = dict(slide.properties), slide.dimensions
    except openslide.OpenSlideUnsupportedFormatError:
        return _describe_plain(path)
    except openslide.OpenSlideError as error:
        raise Unreadable(f"OpenSlide finds it damaged or unsupported ({error})") from None
    left, top = (int(properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
    right = left + int(properties.get("openslide.bounds-width", width - left))
    bottom = top + int(properties.get("openslide.bounds-height", height - top))
    across, down = (float(properties.get(f"openslide.mpp-{axis}", 0)) for axis in "xy")
    mpp, described = _scale((across, down)), None
    if properties["openslide.vendor"] in ("generic-tiff", "aperio", "philips", "trestle"):
        require_shown_rightly(path)
        described = _scale(described_mpp(path))
    if described and mpp and math.isclose(described, mpp, rel_tol=0.01):
        described = None
    return Slide(
        bounds=(left, top, right, bottom),
        mpp=described or mpp,
        size=(width, height),
        described=described is not None,
        has_profile="openslide.icc-size" in properties,
        from_nanometres=_from_nanometres(properties, (width, height), (across, down)),
        series=series.uid if series else "",
    )


def stated_mpp(path: Path) -> float | None:
    """Read the µm/px that a TIFF states, as `describe_slide` does, without decoding a pixel."""
    if described := _scale(described_mpp(path)):
        return described
    with suppress(openslide.OpenSlideError), openslide.OpenSlide(path) as slide:
        across, down = (float(slide.properties.get(f"openslide.mpp-{axis}", 0)) for axis in "xy")
        return _scale((across, down))
    return None


def _describe_plain(path: Path) -> Slide:
    image = _plain_image(path)
    mpp, depth = _scale(described_mpp(path)), depth_of(image)
    return Slide(
        bounds=(0, 0, *image.size),
        mpp=mpp,
        plain=True,
        described=mpp is not None,
        has_profile=bool(image.info.get("icc_profile")),
        unknown_depth=depth is not None and depth.is_ambiguous,
        misread_before=bool(corrections(image)),
    )


def _scale(stated: tuple[float, float] | None) -> float | None:
    across, down = stated or (0, 0)
    # A converter's default of 72 dots an inch is no scale.
    known = limits.FINEST_MPP <= across <= limits.COARSEST_MPP
    return (across + down) / 2 if known and math.isclose(across, down, rel_tol=0.05) else None


def _from_nanometres(
    properties: Mapping[str, str], size: tuple[int, int], mpp: tuple[float, float]
) -> tuple[float, ...] | None:
    """Find the transform to pixels. The offsets lead from the glass's centre to the scan's."""
    offsets = [properties.get(f"hamamatsu.{axis}OffsetFromSlideCentre", "") for axis in "XY"]
    if not all(offsets) or not all(mpp):
        return None
    across, down = (1 / (1000 * microns) for microns in mpp)
    left, top = size[0] / 2 - float(offsets[0]) * across, size[1] / 2 - float(offsets[1]) * down
    return across, 0, 0, down, left, top


def _plain_image(path: Path) -> Image.Image:
    try:
        opened = open_image(read_file(path, limits.REGION_BYTES), limits.REGION_PIXELS)
        image = to_rgb(opened)
    except Unreadable as reason:
        raise Unreadable(f"OpenSlide does not open it, and as a plain image: {reason}") from None
    image.info = opened.info | image.info
    return image


def needs_reader(path: Path) -> bool:
    return path.is_dir() or openslide.OpenSlide.detect_format(path) is not None


def reader_class() -> Any:
    """Import TIAToolbox's reader. That takes ten seconds, so it waits for a slide to cut."""
    base: Any = import_tiatoolbox("wsicore.wsireader").OpenSlideWSIReader

    class Reader(base):  # type: ignore[misc]
        @staticmethod
        def _estimate_mpp(properties: Any) -> None:
            """Not needed, and TIAToolbox's fails on a TIFF whose resolution has no unit."""

    return Reader


@contextmanager
def open_pixels(path: Path, slide: Slide, icc: bool = False) -> Iterator[ReadRegion]:
    """Open a slide's pixels. Transparent areas are white, and `icc` converts colours to sRGB."""
    if slide.plain:
        with _plain_image(path) as image:
            stored = image.info.get("icc_profile") if icc else None
            convert = _to_srgb(io.BytesIO(stored) if stored else None)
            yield lambda box, _: convert(image.crop(box))
        return
    if path.is_dir() and (series := series_of(path)):
        path = series.files[0]
    reader = _open(path)

    def read(box: Box, shrink: float) -> Image.Image:
        nonlocal reader
        try:
            # At a level's own scale: TIAToolbox resizes before it fills in transparent areas,
            # which darkens their rims.
            level = reader.openslide_wsi.get_best_level_for_downsample(shrink * 1.01)
            pixels = reader.read_bounds(box, resolution=level, units="level")
        except openslide.OpenSlideError as error:
            # After one error, an OpenSlide handle refuses every call.
            reader.openslide_wsi.close()
            reader = _open(path)
            raise DamagedRegion(f"damaged near {box[0]},{box[1]} ({error})") from None
        return convert(Image.fromarray(pixels))

    try:
        convert = _to_srgb(reader.openslide_wsi.color_profile if icc else None)
        yield read
    finally:
        reader.openslide_wsi.close()


def _open(path: Path) -> Any:
    try:
        return reader_class()(path)
    except openslide.OpenSlideError as error:
        raise Unreadable(f"damaged ({error})") from None


def _to_srgb(profile: Any) -> Callable[[Image.Image], Image.Image]:
    if profile is None:
        return lambda image: image
    try:
        source = ImageCms.getOpenProfile(profile) if isinstance(profile, io.BytesIO) else profile
        intent = ImageCms.Intent(ImageCms.getDefaultIntent(source))
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(source, srgb, "RGB", "RGB", intent).apply
    except ImageCms.PyCMSError as error:
        raise Unreadable(f"its ICC profile cannot be applied ({error}); leave out --icc") from None


def marking_damage(read: ReadRegion) -> ReadRegion:
    """Wrap a reader for an overview: it quarters a damaged box, and paints the damage red."""

    def tolerant(box: Box, shrink: float) -> Image.Image:
        with suppress(DamagedRegion):
            return read(box, shrink)
        left, top, right, bottom = box
        size = [max(1, round(extent / max(1, shrink))) for extent in (right - left, bottom - top)]
        picture = Image.new("RGB", (size[0], size[1]), DAMAGE)
        if min(size) > 32:
            xs, ys = (left, (left + right) // 2, right), (top, (top + bottom) // 2, bottom)
            half = (size[0] + 1) // 2, (size[1] + 1) // 2
            for i, j in product((0, 1), repeat=2):
                quarter = tolerant((xs[i], ys[j], xs[i + 1], ys[j + 1]), shrink)
                picture.paste(quarter.resize(half), (i * (size[0] // 2), j * (size[1] // 2)))
        return picture

    return tolerant


def overview(read: ReadRegion, bounds: Box, longest: int) -> Image.Image:
    """Shrink the scanned region block by block, since a slide may have no coarse level."""
    left, top, right, bottom = bounds
    shrink = max(right - left, bottom - top) / longest
    size = [max(1, round(extent / shrink)) for extent in (right - left, bottom - top)]
    picture = Image.new("RGB", (size[0], size[1]), "white")
    # A first small block shows how coarse the level is, and so how much can be read at once.
    probe = min(BLOCK // 4, right - left, bottom - top)
    coarseness = probe / read((left, top, left + probe, top + probe), shrink).width
    step = max(1, int(BLOCK * coarseness / shrink))
    for y in range(0, picture.height, step):
        for x in range(0, picture.width, step):
            width, height = min(step, picture.width - x), min(step, picture.height - y)
            box = (
                left + int(x * shrink),
                top + int(y * shrink),
                min(left + math.ceil((x + width) * shrink), right),
                min(top + math.ceil((y + height) * shrink), bottom),
            )
            picture.paste(read(box, shrink).resize((width, height), Image.Resampling.BOX), (x, y))
    return picture
