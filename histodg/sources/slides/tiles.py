"""Reads a slide's tissue tiles, for cutting datasets, for embedding and for prediction.

`OpenedSlide` decides what a tile holds and whether it is tissue. `TileReader` runs it in other
processes, which keeps them ahead of a network, and survives a damaged file that crashes OpenSlide.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import islice, zip_longest
from pathlib import Path

import numpy as np
import PIL.Image
import shapely
from numpy.typing import NDArray

from histodg._util.images import Image
from histodg._util.parallel import available_cores, worker_pool
from histodg._util.progress import Advance
from histodg.dataset import Tiling
from histodg.sources.entry import Entry
from histodg.sources.images import Unreadable
from histodg.sources.slides import slide as slides
from histodg.sources.slides.labels import read_labels
from histodg.sources.slides.regions import Corners, tile_side, tiles_within

OVERVIEW_SIDE = 1536
MOST_WORKERS = 12
TILES_A_JOB = 16
JOBS_AHEAD = 8
"""So many jobs wait beyond one for each worker, which covers a network's next two batches."""

Views = Callable[[Image], list[Image]]
"""This turns a tile into the images that are wanted of it. It must be picklable."""


@dataclass(frozen=True)
class Grid:
    """How one slide is cut."""

    path: Path
    slide: slides.Slide
    side: int
    """The side of a tile, in pixels of the finest level."""
    tile: int
    """The fewest pixels a side at which a tile is read."""
    size: int
    """The side that it is resized to."""
    min_tissue: float
    icc: bool = False
    skip_damage: bool = False

    @classmethod
    def of(
        cls,
        path: Path,
        slide: slides.Slide,
        mpp: float,
        tiling: Tiling,
        size: int,
        skip_damage: bool,
    ) -> "Grid":
        """Lay a dataset's tiling over a slide of this µm/px."""
        side, share = tile_side(tiling, mpp), tiling.min_tissue
        return cls(path, slide, side, tiling.tile, size, share, tiling.icc, skip_damage)

    def box(self, x: int, y: int) -> tuple[int, int, int, int]:
        return x, y, x + self.side, y + self.side

    def is_glass(self, overview: PIL.Image.Image, x: int, y: int) -> bool:
        """Tell whether a tile can be left unread, as the overview shows no colour around it."""
        if not self.min_tissue:
            return False
        bounds = self.slide.bounds
        scale = overview.width / (bounds[2] - bounds[0])
        left, top, right, bottom = (
            int((at - bounds[i % 2]) * scale) for i, at in enumerate(self.box(x, y))
        )
        around = overview.crop((left - 1, top - 1, right + 2, bottom + 2))
        return not is_tissue(around, brightest=240, least_colour=4).any()

    def without_glass(self, overview: PIL.Image.Image, corners: Corners) -> Corners:
        """Drop the tiles in which the overview shows only glass, which saves reading them."""
        glass = [self.is_glass(overview, x, y) for x, y in corners.tolist()]
        return np.asarray(corners[~np.array(glass, bool)])


def is_tissue(
    image: PIL.Image.Image, brightest: int = 215, least_colour: int = 10
) -> NDArray[np.bool_]:
    """Mark the pixels that are darker than glass in some channel, and not grey as dust is."""
    red, green, blue = np.moveaxis(np.asarray(image), 2, 0)
    darkest = np.minimum(np.minimum(red, green), blue)
    colour = np.maximum(np.maximum(red, green), blue) - darkest
    return np.asarray((darkest < brightest) & (colour >= least_colour))


class OpenedSlide:
    """Reads one slide in this process."""

    def __init__(self, grid: Grid, pixels: slides.ReadRegion) -> None:
        self._grid, self._pixels = grid, pixels
        self.damaged = 0
        """This counts the tiles that were left out, as `Grid.skip_damage` allows."""

    def overview(self) -> PIL.Image.Image:
        pixels = slides.marking_damage(self._pixels) if self._grid.skip_damage else self._pixels
        return slides.overview(pixels, self._grid.slide.bounds, OVERVIEW_SIDE)

    def tissue_tile(self, x: int, y: int) -> PIL.Image.Image | None:
        """Return the tile at this corner in its final size, or None if it is left out."""
        grid = self._grid
        try:
            tile = self._pixels(grid.box(x, y), grid.side / grid.tile)
        except slides.DamagedRegion:
            if not grid.skip_damage:
                raise
            self.damaged += 1
            return None
        tile = tile.resize((grid.size, grid.size), PIL.Image.Resampling.BILINEAR)
        return tile if float(is_tissue(tile).mean()) >= grid.min_tissue else None


@contextmanager
def open_slide(grid: Grid) -> Iterator[OpenedSlide]:
    with slides.open_pixels(grid.path, grid.slide, grid.icc) as pixels:
        yield OpenedSlide(grid, pixels)


@dataclass(frozen=True)
class Tile:
    corner: tuple[int, int]
    views: list[Image]


def _as_it_is(image: Image) -> list[Image]:
    return [image]


class TileReader:
    """Reads one slide in other processes. Every method may raise `Unreadable`."""

    def __init__(self, path: Path, pool: Executor, workers: int) -> None:
        self.path, self._pool, self._workers = path, pool, workers
        self.damaged = 0
        """The tiles that were left out, as `Grid.skip_damage` allows."""

    def describe(self) -> slides.Slide:
        return self._pool.submit(slides.describe_slide, self.path).result()

    def overview(self, grid: Grid) -> PIL.Image.Image:
        return self._pool.submit(_overview, grid).result()

    def survey(self, grid: Grid) -> tuple[PIL.Image.Image, Corners]:
        """Return the overview, and the tiles in which it shows more than glass, row by row."""
        return self._pool.submit(_survey, grid).result()

    def tiles(
        self,
        grid: Grid,
        corners: Corners,
        views: Views = _as_it_is,
        advance: Advance = lambda count: None,
    ) -> Iterator[Tile]:
        """Yield the tiles that hold enough tissue, in order. `advance` counts the others too."""
        parts = (corners[at : at + TILES_A_JOB] for at in range(0, len(corners), TILES_A_JOB))
        jobs = ((len(part), self._pool.submit(_read, grid, part, views)) for part in parts)
        coming: deque[tuple[int, Future[tuple[list[Tile], int]]]] = deque(
            islice(jobs, self._workers + JOBS_AHEAD)
        )
        while coming:
            count, job = coming.popleft()
            tiles, damaged = job.result()
            coming.extend(islice(jobs, 1))
            self.damaged += damaged
            yield from tiles
            advance(count)


@contextmanager
def read_tiles(path: Path, workers: int = 1) -> Iterator[TileReader]:
    if slides.needs_reader(path):
        slides.reader_class()  # once, before the workers are forked
    pool = worker_pool(workers)
    try:
        yield TileReader(path, pool, workers)
    except BrokenProcessPool:
        raise Unreadable(
            "reading it crashed the process; it is damaged, or memory ran out"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def workers_for(device: str) -> int:
    """Choose how many processes read a slide. A network on the CPU needs the cores itself."""
    return max(1, min(MOST_WORKERS, available_cores() - 1)) if device == "cuda" else 1


def read_tile(grid: Grid, corner: tuple[int, int]) -> Image:
    """Read one tile again, which was taken before."""
    with read_tiles(grid.path) as reader:
        (tile,) = reader.tiles(grid, np.array([corner]))
    return tile.views[0]


def annotated_tiles(
    reader: TileReader, grid: Grid, root: Path, entry: Entry, tiling: Tiling
) -> Iterator[tuple[str, Tile]]:
    """Yield the tiles that a dataset takes from an annotated slide, each with its class."""
    file = root / entry.annotation if entry.annotation else None
    labels = read_labels(file, grid.slide, tiling, grid.side, entry.domain)
    candidates = candidate_tiles(labels.corners(tiling), tiling, entry.sha256)
    classes = {(x, y): label for label, x, y in candidates}
    corners = grid.without_glass(reader.overview(grid), np.array(list(classes)).reshape(-1, 2))
    for tile in islice(reader.tiles(grid, corners), tiling.max_per_slide):
        yield classes[tile.corner], tile


def candidate_tiles(
    corners: dict[str, Corners], tiling: Tiling, seed: str
) -> Iterator[tuple[str, int, int]]:
    """Yield the classes' tiles in turn, so that a cap does not lose a small region."""
    queues = [shuffled(own, seed) if tiling.max_per_slide else own for own in corners.values()]
    for turn in zip_longest(*queues):
        for label, corner in zip(corners, turn, strict=True):
            if corner is not None:
                yield label, int(corner[0]), int(corner[1])


def shuffled(corners: Corners, seed: str) -> Corners:
    """Shuffle by a hash, since NumPy does not promise the same permutation in every release."""
    keys = [hashlib.sha256(f"{seed} {x} {y}".encode()).digest()[:8] for x, y in corners]
    return corners[np.argsort(np.frombuffer(b"".join(keys), ">u8"), kind="stable")]


_kept_open = ExitStack()


@cache
def _opened(grid: Grid) -> OpenedSlide:
    """Open the slide for as long as the worker lives, which is for this slide alone."""
    return _kept_open.enter_context(open_slide(grid))


def _overview(grid: Grid) -> PIL.Image.Image:
    return _opened(grid).overview()


def _survey(grid: Grid) -> tuple[PIL.Image.Image, Corners]:
    picture, bounds = _overview(grid), grid.slide.bounds
    corners = tiles_within(shapely.box(*bounds), bounds, grid.side, 1)
    return picture, grid.without_glass(picture, corners)


def _read(grid: Grid, corners: Corners, views: Views) -> tuple[list[Tile], int]:
    """Return the tissue tiles among these, and the number of damaged ones."""
    slide, tiles = _opened(grid), []
    damaged_before = slide.damaged
    for x, y in corners.tolist():
        if (tile := slide.tissue_tile(x, y)) is not None:
            tiles.append(Tile((x, y), views(np.array(tile))))
    return tiles, slide.damaged - damaged_before
