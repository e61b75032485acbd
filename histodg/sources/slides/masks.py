"""Label masks: images whose pixel values name what the slide shows there, read block by block."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE

from histodg.sources import limits
from histodg.sources.fingerprint import Tiling
from histodg.sources.images import Unreadable, open_image, read_file
from histodg.sources.labels import IGNORE
from histodg.sources.names import match_key
from histodg.sources.samples import TIFF_STARTS
from histodg.sources.slides.annotations.outlines import Points
from histodg.sources.slides.regions import NO_CLASS, UNMAPPED, Box, Corners, Tile
from histodg.sources.slides.slide import BLOCK, Slide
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
    """Yields the finest level's blocks, since a pyramid's others may have averaged the values."""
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
    """Names a value by its colour alone, so all masks agree. PANDA's numbers are in red."""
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


SKETCH_SIDE = 1024
"""A thumbnail's borders are traced from a copy of the mask with this side."""
MOST_VALUES = 256
MOST_SHARES = 100_000_000
"""Values times tiles, at four bytes each."""


class Mask:
    """The share that each value has of each tile of a slide's grid."""

    def __init__(self, path: Path, slide: Slide, origin: str, side: int | None) -> None:
        """Without a `side`, only the values' areas are measured."""
        self._bounds, self._side = slide.bounds, side or 0
        blocks = blocks_of(path)
        width, height = size_of(path)
        self._box = left, top, right, bottom = _covered(width, height, slide, origin)
        self._scale = (bottom - top) / height, (right - left) / width
        self._edges = [
            np.arange(slide.bounds[i], slide.bounds[i + 2] + 1, side) if side else np.zeros(1)
            for i in (1, 0)
        ]
        self._step = -(-max(width, height) // SKETCH_SIDE)
        self._sketch = np.zeros((-(-height // self._step), -(-width // self._step)), np.int64)
        self._pixels: Counter[int] = Counter()
        self._shares: dict[int, NDArray[np.float32]] = {}
        for y, x, block in blocks:
            for down in range(0, min(block.shape[0], height - y), BLOCK):
                for across in range(0, min(block.shape[1], width - x), BLOCK):
                    piece = block[: height - y, : width - x][down:, across:][:BLOCK, :BLOCK]
                    self._count(y + down, x + across, piece)
        colours = palette_of(path)
        self._colours = {key: colours[key] for key in self._pixels if 0 <= key < len(colours)}
        self._names = {key: value_name(key) for key in self._pixels} | grey_levels(self._colours)

    def name_within(self, domain: str, tiling: Tiling) -> None:
        """A value that --map gives a meaning in this domain alone is called DOMAIN:VALUE."""
        mapped = set(map(match_key, tiling.classes))
        for key, name in self._names.items():
            if match_key(own := f"{domain}:{name}") in mapped:
                self._names[key] = own

    @property
    def palette(self) -> dict[str, int]:
        """The colour in which each value is shown, if the mask has a palette."""
        return {self._names[key]: rgb for key, rgb in self._colours.items()}

    @property
    def areas(self) -> dict[str, float]:
        """Returns each value's area in pixels of the slide."""
        pixel = self._scale[0] * self._scale[1]
        return {self._names[key]: count * pixel for key, count in sorted(self._pixels.items())}

    def corners(self, tiling: Tiling) -> dict[str, Corners]:
        shares: dict[str, NDArray[np.float32]] = {}
        for key, share in self._shares.items():
            if label := self._class(key, tiling):
                shares[label] = shares.get(label, 0) + share
        return {
            label: np.argwhere(shares[label] >= tiling.min_annotated - 1e-5)[:, ::-1] * self._side
            + self._bounds[:2]
            for label in sorted(shares)
        }

    def sources(self, tiles: Sequence[Tile], tiling: Tiling) -> list[str]:
        """The value that covers most of each tile, among those of its class."""
        classes = {key: self._class(key, tiling) for key in self._shares}
        found = []
        for label, x, y in tiles:
            at = (y - self._bounds[1]) // self._side, (x - self._bounds[0]) // self._side
            _, key = max((self._shares[key][at], key) for key in classes if classes[key] == label)
            found.append(self._names[key])
        return found

    def borders(self, tiling: Tiling) -> dict[str, list[Points]]:
        scale = self._step * np.array(self._scale[::-1])
        borders: dict[str, list[Points]] = {}
        for key, name in self._names.items():
            if (target := tiling.classes[name]) != IGNORE:
                shown = (self._sketch == key).astype(np.uint8)
                rings, _ = cv2.findContours(shown, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
                borders.setdefault(UNMAPPED if target in NO_CLASS else target, []).extend(
                    (np.concatenate([ring[:, 0], ring[0]]) + 0.5) * scale + self._box[:2]
                    for ring in rings
                )
        return borders

    def _class(self, key: int, tiling: Tiling) -> str | None:
        target = tiling.classes[self._names[key]]
        if target == IGNORE:
            return tiling.outside
        return None if target in NO_CLASS else target

    def _count(self, top: int, left: int, block: NDArray[np.generic]) -> None:
        # Most of a mask is plain, and that takes no sorting.
        plain = np.array_equal(block[1:], block[:-1]) and (block[0] == block[0, 0]).all()
        keys = np.broadcast_to(keys_of(block[:1, :1] if plain else block), block.shape[:2])
        changes = keys[:1, :1] if plain else keys[:, 1:][keys[:, 1:] != keys[:, :-1]]
        present = np.union1d(changes, keys[:, 0]).tolist()
        if len({*present, *self._pixels}) > MOST_VALUES:
            raise Unreadable(
                f"it has more than {MOST_VALUES} pixel values, so it is no label mask, or it was "
                "resized with smoothing"
            )
        (y, skip_y), (x, skip_x) = (divmod(-at, self._step) for at in (top, left))
        sketch = keys[skip_y :: self._step, skip_x :: self._step]
        self._sketch[-y : len(sketch) - y, -x : sketch.shape[1] - x] = sketch
        rows, down = self._overlaps(0, top, keys.shape[0])
        columns, across = self._overlaps(1, left, keys.shape[1])
        if plain:
            self._pixels[present[0]] += keys.size
            if self._side:
                self._share(present[0])[rows, columns] += np.outer(down.sum(1), across.sum(1))
            return
        for key in present:
            within = keys == key
            self._pixels[key] += int(np.count_nonzero(within))
            if self._side:
                self._share(key)[rows, columns] += down @ within.astype(np.float32) @ across.T

    def _share(self, key: int) -> NDArray[np.float32]:
        if key not in self._shares:
            shape = len(self._edges[0]) - 1, len(self._edges[1]) - 1
            if (len(self._shares) + 1) * shape[0] * shape[1] > MOST_SHARES:
                raise Unreadable("its mask has too many values for so many tiles; raise --tile")
            self._shares[key] = np.zeros(shape, np.float32)
        return self._shares[key]

    def _overlaps(self, axis: int, start: int, count: int) -> tuple[slice, NDArray[np.float32]]:
        """The tiles that some rows or columns touch, and the share of each tile that each fills."""
        pixels = self._box[1 - axis] + np.arange(start, start + count + 1) * self._scale[axis]
        first = max(0, int(np.searchsorted(self._edges[axis], pixels[0], "right")) - 1)
        edges = self._edges[axis][first : np.searchsorted(self._edges[axis], pixels[-1]) + 1, None]
        lengths = np.minimum(edges[1:], pixels[1:]) - np.maximum(edges[:-1], pixels[:-1])
        shares = lengths.clip(0) / (self._side or 1)
        return slice(first, first + len(shares)), shares.astype(np.float32)


def _covered(width: int, height: int, slide: Slide, origin: str) -> Box:
    """What the mask is stretched over: it may be smaller, but must have the same proportions."""
    boxes = {"slide": (0, 0, *(slide.size or slide.bounds[2:])), "bounds": slide.bounds}
    tried = list(boxes.values()) if origin == "auto" else [boxes[origin]]
    # The nearer proportions first, and of equal ones a region of the mask's very size.
    tried.sort(
        key=lambda box: (
            abs((box[2] - box[0]) / (box[3] - box[1]) - width / height),
            box[2] - box[0] != width,
        )
    )
    for left, top, right, bottom in tried:
        across, down = (right - left) / width, (bottom - top) / height
        if abs(across - down) <= across / width + down / height and across >= 0.5:
            return left, top, right, bottom
    left, top, right, bottom = tried[0]
    raise Unreadable(
        f"the mask is {width:,}×{height:,} px and its slide {right - left:,}×{bottom - top:,}; "
        "give a mask of the whole slide, at its size or evenly shrunk"
    )
