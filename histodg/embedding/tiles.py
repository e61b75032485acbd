"""Reads the tiles of a dataset's slide, and makes the views that a method wants of each."""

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
from histodg.sources.slides.regions import Corners
from histodg.sources.slides.slide_files import slide_digest
from histodg.sources.slides.tiles import Grid, Tile, TileReader, read_tiles, shuffled
from histodg.stain import Augmenter, Normalizer, StainEstimate
from histodg.stain.estimate import estimate_stains
from histodg.stain.scanner import ScannerAug


@dataclass(frozen=True)
class TileAugmentation:
    """Restains a tile, and then imitates another scanner. Either step may be absent."""

    stain: Augmenter | None = None
    scanner: ScannerAug | None = None

    def __call__(self, image: Image, seed: int, estimate: StainEstimate | None) -> Image:
        if self.stain:
            # A copy, since a plug-in may change what it gets.
            image = self.stain(image.copy(), np.random.default_rng(seed), estimate)
        return self.scanner(image, np.random.default_rng([seed, 1])) if self.scanner else image


@dataclass(frozen=True)
class TileViews:
    """Turns one decoded tile into all its views."""

    normalizer: Normalizer | None
    views: Sequence[tuple[TileAugmentation, int]] = ((TileAugmentation(), 0),)
    """Each view has one seed for all of a slide's tiles, as they share their staining. Draws of
    their own would cancel out when the bag is pooled."""

    def __call__(self, image: Image) -> list[Image]:
        if self.normalizer and (normalized := self.normalizer(image)) is not None:
            image = normalized
        estimate = estimate_stains(image) if any(view.stain for view, _ in self.views) else None
        return [view(image, seed, estimate) for view, seed in self.views]


@dataclass(frozen=True)
class SurveyedSlide:
    """An open slide, with the corners of the tiles that may hold tissue."""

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
    """Opens a slide and finds its tissue, or raises `Unreadable`.

    With `most`, or the dataset's own cap, the tiles are a seeded sample.
    """
    tiling = info.tiling
    assert tiling
    if slide_digest(file.path) != file.sha256:
        raise Unreadable("it has changed since `histodg add`")
    most = min(filter(None, (most, tiling.max_per_slide)), default=None)
    with read_tiles(file.path, workers) as reader:
        grid = Grid.of(reader.path, reader.describe(), file.mpp, tiling, info.size, skip_damage)
        _, corners = reader.survey(grid)
        yield SurveyedSlide(reader, grid, shuffled(corners, file.sha256) if most else corners, most)
