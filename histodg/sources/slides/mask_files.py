"""The pixels of a label mask's file, a block at a time, and the names of their values."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE

from histodg.sources import limits
from histodg.sources.images import Unreadable, open_image, read_file
from histodg.sources.samples import TIFF_STARTS
from histodg.sources.slides.slide import BLOCK
from histodg.sources.slides.tiff_tags import is_tiff, open_tiff

NEARLY_BLACK = 64
"""Nobody draws in a darker colour than this, so it holds a number."""
_LOSSLESS = (*TIFF_STARTS, b"\x89PNG", b"BM", b"GIF8")
_JPEG = b"\xff\xd8\xff"
_LOSSY = "JPEG has blurred the mask's values; save it from the original as PNG or a lossless TIFF"
_TRANSPARENT = 1 << 40
_COLOUR = 1 << 32
"""Added to a colour's three bytes, to tell them from a plain value."""

Block = tuple[int, int, NDArray[np.generic]]
"""Its top and left in the mask, and its rows × columns × channels."""


def is_mask(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4).startswith((*_LOSSLESS, _JPEG))


def blocks_of(path: Path) -> Iterator[Block]:
    return _tiff_blocks(path) if is_tiff(path) else _image_blocks(path)


def size_of(path: Path) -> tuple[int, int]:
    if is_tiff(path):
        with open_tiff(path) as tiff:
            return tiff.pages.first.imagewidth, tiff.pages.first.imagelength
    return open_image(read_file(path, limits.REGION_BYTES), limits.REGION_PIXELS).size


def _tiff_blocks(path: Path) -> Iterator[Block]:
    """Of the finest level, since a pyramid's others may have averaged the values."""
    with open_tiff(path) as tiff:
        page = tiff.pages.first
        if page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG):
            raise Unreadable(_LOSSY)
        if tiff.series[0].size != page.size or page.imagedepth > 1:
            raise Unreadable("the mask has several planes; save one, with a value for each class")
        if page.tags.valueof("Orientation", 1) != 1:
            raise Unreadable("the mask's orientation is not 1; save it upright")
        if EXTRASAMPLE.UNSPECIFIED in page.extrasamples:
            raise Unreadable(
                f"the mask has {page.samplesperpixel} channels that are no colours, such as one "
                "for each class; save one channel, with a value for each class"
            )
        planar = page.shaped[0] > 1
        shape = page.shaped[2:4] if planar else page.chunks
        if shape[0] * shape[1] > limits.REGION_PIXELS:
            raise Unreadable(
                f"the mask would be decoded in pieces of more than {limits.REGION_PIXELS:,} "
                "pixels; save it as a tiled TIFF with one channel"
            )
        if planar:
            yield 0, 0, np.moveaxis(page.asarray(), 0, -1)
            return
        for segment, place, size in page.segments(maxworkers=1, buffersize=16 * limits.MIB):
            # A writer may leave out the tiles that are all 0.
            yield (
                place[2],
                place[3],
                np.zeros(size[1:], page.dtype) if segment is None else segment[0],
            )


def _image_blocks(path: Path) -> Iterator[Block]:
    image = open_image(read_file(path, limits.REGION_BYTES), limits.REGION_PIXELS)
    if image.format == "JPEG":
        raise Unreadable(_LOSSY)
    try:
        image.load()
    except Exception as error:  # Pillow's decoders raise many kinds
        raise Unreadable(f"damaged ({error})") from None
    for top in range(0, image.height, BLOCK):
        band = image.crop((0, top, image.width, min(top + BLOCK, image.height)))
        yield top, 0, np.atleast_3d(np.asarray(band))


def keys_of(block: NDArray[np.generic]) -> NDArray[np.int64]:
    """One number for each pixel. A palette's is its index."""
    with np.errstate(invalid="ignore"):
        values = block.astype(np.int64)
    channels = block.shape[2]
    if block.dtype.kind == "f" and (values != block).any():
        raise Unreadable("the mask's values are not whole numbers; save a class's number in each")
    if channels > 4 or (channels > 2 and values.max() > 255):
        raise Unreadable("the mask has neither one channel nor 8-bit colours; save it with one")
    keys = values[..., 0]
    if channels > 2:
        keys = _COLOUR + (keys << 16) + (values[..., 1] << 8) + values[..., 2]
    return np.where(values[..., -1] == 0, _TRANSPARENT, keys) if channels % 2 == 0 else keys


def value_name(key: int) -> str:
    """By the colour alone, so that it has one name in every mask. PANDA's numbers are in red."""
    if not _COLOUR <= key < _TRANSPARENT:
        return "transparent" if key == _TRANSPARENT else str(key)
    red, green, blue = (rgb := key - _COLOUR).to_bytes(3)
    numbered = red == green == blue or (red < NEARLY_BLACK and green == blue == 0)
    return str(red) if numbered else f"#{rgb:06x}"


def palette_of(path: Path) -> list[int]:
    """The colour of each index, as 0xRRGGBB."""
    if is_tiff(path):
        with open_tiff(path) as tiff:
            table = tiff.pages.first.colormap
        colours = np.zeros((0, 3), int) if table is None else table[:3].T.astype(int) >> 8
    else:
        image = open_image(read_file(path, limits.REGION_BYTES), limits.REGION_PIXELS)
        colours = np.array((image.mode == "P" and image.getpalette()) or [], int).reshape(-1, 3)
    return [int(rgb) for rgb in colours @ (1 << 16, 1 << 8, 1)]


def grey_levels(colours: dict[int, int]) -> dict[int, str]:
    """A program that shrinks a grey mask lists its few levels in a palette, in any order."""
    dark = all(rgb % 0x010101 == 0 and rgb >> 16 < NEARLY_BLACK for rgb in colours.values())
    if not dark or len(set(colours.values())) < len(colours):
        return {}
    return {key: str(rgb >> 16) for key, rgb in colours.items()}
