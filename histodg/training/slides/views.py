"""The tiles of a dataset's slide, and what a method's treatments make of each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import numpy as np

from histodg._util.images import Image
from histodg._util.progress import Advance
from histodg.dataset import DatasetInfo
from histodg.shards.slides import SlideFile
from histodg.sources.images import Unreadable
from histodg.sources.slides.cutting import shuffled
from histodg.sources.slides.regions import Corners, tile_side
from histodg.sources.slides.slide_files import slide_digest
from histodg.sources.slides.tiles import Grid, Tile, TileReader, read_tiles
from histodg.stain import Augmenter, Normalizer, StainEstimate
from histodg.stain.estimate import estimate_stains
from histodg.stain.scanner import ScannerAug


@dataclass(frozen=True)
class TileAugmentation:
    stain: Augmenter | None = None
    scanner: ScannerAug | None = None

    def __call__(self, image: Image, seed: int, estimate: StainEstimate | None) -> Image:
        if self.stain:
            # A copy, since a plug-in may change what it gets.
            image = self.stain(image.copy(), np.random.default_rng(seed), estimate)
        return self.scanner(image, np.random.default_rng([seed, 1])) if self.scanner else image


@dataclass(frozen=True)
class TileViews:
    """From one decoded tile to all its views."""

    normalizer: Normalizer | None
    views: Sequence[tuple[TileAugmentation, int]] = ((TileAugmentation(), 0),)
    """With the seed of each. A slide's tiles share it, as they share their staining: draws of
    their own would cancel out when the bag is pooled."""

    def __call__(self, image: Image) -> list[Image]:
        if self.normalizer and (normalized := self.normalizer(image)) is not None:
            image = normalized
        estimate = estimate_stains(image) if any(view.stain for view, _ in self.views) else None
        return [view(image, seed, estimate) for view, seed in self.views]


@dataclass(frozen=True)
class SurveyedSlide:
    reader: TileReader
    grid: Grid
    corners: Corners
    most: int | None

    def tiles(self, views: TileViews, advance: Advance = lambda count: None) -> Iterator[Tile]:
        tiles = islice(self.reader.tiles(self.grid, self.corners, views, advance), self.most)
        if (first := next(tiles, None)) is None:
            raise Unreadable(f"no tile is {self.grid.min_tissue:.0%} tissue")
        yield first
        yield from tiles


@contextmanager
def surveyed(
    file: SlideFile, info: DatasetInfo, workers: int, skip_damage: bool, most: int | None = None
) -> Iterator[SurveyedSlide]:
    """With `most`, or the dataset's own cap, the tiles are a seeded sample. Raises `Unreadable`."""
    tiling = info.tiling
    assert tiling
    if slide_digest(file.path) != file.sha256:
        raise Unreadable("it has changed since `histodg add`")
    most = min(filter(None, (most, tiling.max_per_slide)), default=None)
    with read_tiles(file.path, workers) as reader:
        sizes = tile_side(tiling, file.mpp), tiling.tile, info.size
        grid = Grid(
            file.path, reader.describe(), *sizes, tiling.min_tissue, tiling.icc, skip_damage
        )
        _, corners = reader.survey(grid)
        yield SurveyedSlide(reader, grid, shuffled(corners, file.sha256) if most else corners, most)
