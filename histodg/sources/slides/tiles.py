"""A whole slide's tissue tiles, read ahead of the network that takes them.

Other processes do all the reading, since a damaged file can crash OpenSlide.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import PIL.Image
import shapely

from histodg._util.images import Image
from histodg._util.parallel import available_cores, worker_pool
from histodg._util.progress import Advance
from histodg.dataset import Tiling
from histodg.sources.entry import Entry
from histodg.sources.images import Unreadable
from histodg.sources.slides import slide as slides
from histodg.sources.slides.cutting import (
    OVERVIEW_SIDE,
    candidate_tiles,
    cut_tile,
    is_bare,
    tissue_share,
)
from histodg.sources.slides.labels import read_labels
from histodg.sources.slides.regions import Corners, tile_side, tiles_within

MOST_WORKERS = 12
TILES_A_JOB = 16
JOBS_AHEAD = 8
"""Beyond one for each worker: enough for the network's next two batches."""

Views = Callable[[Image], list[Image]]
"""From a tile to the images that are wanted of it. Picklable."""


@dataclass(frozen=True)
class Grid:
    """How one slide is cut."""

    path: Path
    slide: slides.Slide
    side: int
    """Of a tile, in pixels of the finest level."""
    tile: int
    """The fewest pixels a side at which a tile is read."""
    size: int
    """The side that it is resized to."""
    min_tissue: float
    icc: bool = False
    skip_damage: bool = False

    @classmethod
    def of(
        cls, reader: "TileReader", mpp: float, tiling: Tiling, size: int, skip_damage: bool
    ) -> "Grid":
        """Lay a dataset's tiling over a slide of this µm/px."""
        side, share = tile_side(tiling, mpp), tiling.min_tissue
        slide = reader.describe()
        return cls(reader.path, slide, side, tiling.tile, size, share, tiling.icc, skip_damage)

    def box(self, x: int, y: int) -> tuple[int, int, int, int]:
        return x, y, x + self.side, y + self.side

    def without_glass(self, overview: PIL.Image.Image, corners: Corners) -> Corners:
        """Drop the tiles in which the overview shows only glass, which saves reading them."""
        if not self.min_tissue:
            return corners
        bare = [is_bare(overview, self.slide.bounds, self.box(x, y)) for x, y in corners.tolist()]
        return np.asarray(corners[~np.array(bare, bool)])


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


_kept_open = ExitStack()


@cache
def _pixels(grid: Grid) -> slides.ReadRegion:
    """Open the slide for as long as the worker lives, which is for this slide alone."""
    return _kept_open.enter_context(slides.open_pixels(grid.path, grid.slide, grid.icc))


def _overview(grid: Grid) -> PIL.Image.Image:
    pixels = slides.marking_damage(_pixels(grid)) if grid.skip_damage else _pixels(grid)
    return slides.overview(pixels, grid.slide.bounds, OVERVIEW_SIDE)


def _survey(grid: Grid) -> tuple[PIL.Image.Image, Corners]:
    picture, bounds = _overview(grid), grid.slide.bounds
    corners = tiles_within(shapely.box(*bounds), bounds, grid.side, 1)
    return picture, grid.without_glass(picture, corners)


def _read(grid: Grid, corners: Corners, views: Views) -> tuple[list[Tile], int]:
    tiles, damaged = [], 0
    for x, y in corners.tolist():
        try:
            tile = cut_tile(_pixels(grid), grid.box(x, y), grid.tile, grid.size)
        except slides.DamagedRegion:
            if not grid.skip_damage:
                raise
            damaged += 1
            continue
        if tissue_share(tile) >= grid.min_tissue:
            tiles.append(Tile((x, y), views(np.array(tile))))
    return tiles, damaged
