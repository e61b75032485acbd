"""Where in a slide a slide-level model looked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from histodg.dataset import Bag
from histodg.deploy.model import Model, ScoredBag, answer_in_words
from histodg.deploy.prediction.heat_maps import COLOUR_MAP, Layer, TiledSlide, save_map
from histodg.errors import UserError
from histodg.sources.bags.feature_files import usual_step
from histodg.sources.images import Unreadable
from histodg.sources.slides.slide import Slide
from histodg.sources.slides.tiles import Grid, read_tiles

CLAM_TILE = 256
NARROWEST_SCALE = 2
"""Colours span at least half to twice the mean, so that even attention looks even."""


@dataclass(frozen=True)
class Scan:
    """The slide that a feature file was made from."""

    slide: Slide
    overview: PIL.Image.Image

    @classmethod
    def of(cls, path: Path, bag: Bag) -> "Scan":
        try:
            with read_tiles(path) as reader:
                slide = reader.describe()
                if bag.slide_size and slide.size and bag.slide_size != slide.size:
                    sizes = ["{:,}×{:,}".format(*size) for size in (slide.size, bag.slide_size)]
                    raise UserError(
                        f"The slide {path.name} is {sizes[0]} px, but its features are of one of "
                        f"{sizes[1]} px. Give the slide that they were made from."
                    )
                # No tile is cut, so the grid's sizes do not matter.
                grid = Grid(path, slide, side=1, tile=1, size=1, min_tissue=0, skip_damage=True)
                return cls(slide, reader.overview(grid))
        except Unreadable as reason:
            raise UserError(f"Cannot read the slide {path.name}: {reason}.") from None


@dataclass(frozen=True)
class AttentionMap:
    """The weight that a slide-level model gave each tile of a slide."""

    name: str
    slide: TiledSlide
    attention: np.ndarray
    """Each tile's weight, as a multiple of the slide's mean."""
    title: Sequence[str]
    in_microns: bool = False
    """Whether places are in µm. QuPath counts in pixels, so there is no GeoJSON then."""

    @classmethod
    def of(
        cls, name: str, model: Model, scored: ScoredBag, slide: TiledSlide, in_microns: bool = False
    ) -> "AttentionMap | None":
        """Map the attention on a slide's tiles. None if the model's pooling weighs no tiles."""
        if scored.attention is None:
            return None
        said = answer_in_words({name: values[0] for name, values in model.columns(scored).items()})
        judgement = model.judge(scored.distances)
        if judgement and judgement.unlike:
            said += "; unlike the training data"
        title = f"{name}: {said}", model.card.title, model.card.notice
        return cls(name, slide, scored.attention * len(scored.attention), title, in_microns)

    @classmethod
    def of_bag(
        cls,
        name: str,
        model: Model,
        scored: ScoredBag,
        bag: Bag,
        mpp: float | None = None,
        scan: Scan | None = None,
    ) -> "AttentionMap | None":
        """Map the attention on a feature file's tiles. None if it has no coordinates.

        Extractors count from the whole slide's corner, and QuPath from its scanned region. Only the
        slide itself, as `scan`, tells how far apart those are.
        """
        bag = bag.in_pixels(mpp) if mpp else bag
        if bag.coords is None:
            return None
        corners, in_microns = np.rint(bag.coords).astype(np.int64), bag.unit == "um"
        side = round(bag.tile or usual_step(bag.coords) or CLAM_TILE) or 1
        if scan and not in_microns:
            slide = TiledSlide(corners, side, scan.slide.bounds, mpp, scan.overview)
            return cls.of(name, model, scored, slide)
        size = (0, 0) if in_microns else bag.slide_size or (0, 0)
        right, bottom = np.maximum(corners.max(0) + side, size).tolist()
        slide = TiledSlide(corners, side, (0, 0, right, bottom), 1 if in_microns else mpp)
        return cls.of(name, model, scored, slide, in_microns)

    @property
    def tiles(self) -> pd.DataFrame:
        """A row a tile: its corner `x`, `y`, and its `attention`."""
        columns = ["x_um", "y_um"] if self.in_microns else ["x", "y"]
        return pd.DataFrame(self.slide.corners, columns=columns).assign(attention=self.attention)

    def save(self, folder: Path | str, *, force: bool = False) -> list[Path]:
        """Write NAME.csv, NAME.geojson and the heat map NAME.png."""
        return save_map(self, folder, force=force)

    def geojson(self) -> dict[str, object] | None:
        if self.in_microns:
            return None
        layer = self._layer()
        colours = colormaps[COLOUR_MAP](layer.scale(layer.values), bytes=True)[:, :3].tolist()
        return self.slide.geojson(
            {"color": colour, "measurements": {"attention": float(f"{weight:.4g}")}}
            for colour, weight in zip(colours, self.attention.tolist(), strict=True)
        )

    def heat_map(self) -> Figure:
        return self.slide.heat_map(self.title, [self._layer()])

    def _layer(self) -> Layer:
        most = max(NARROWEST_SCALE, 2 ** math.ceil(math.log2(self.attention.max())))
        label = "attention (1 is the slide's mean)"
        values = np.maximum(self.attention, 1 / most)
        return Layer(label, values, LogNorm(1 / most, most), [1 / most, 1, most])
