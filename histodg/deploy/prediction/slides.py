"""Scores a whole slide: tile by tile, or as one bag."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import PIL.Image
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import ImageColor

from histodg._util.images import Image
from histodg._util.progress import progress, say
from histodg.dataset import Bag, Tiling
from histodg.deploy.card import NOTICE
from histodg.deploy.model import Model
from histodg.deploy.prediction.attention import AttentionMap
from histodg.deploy.prediction.heat_maps import Layer, TiledSlide, save_map
from histodg.deploy.prediction.reading import require_takes_slides
from histodg.deploy.prediction.slide_results import slide_name
from histodg.errors import UserError
from histodg.shards.bags import as_stored
from histodg.sources import limits
from histodg.sources.images import Unreadable
from histodg.sources.slides.first_look import grid_fits, grid_size
from histodg.sources.slides.regions import Box
from histodg.sources.slides.slide import UNKNOWN_DEPTH, Slide
from histodg.sources.slides.thumbnail import COLOURS
from histodg.sources.slides.tiles import Grid, read_tiles, workers_for

MOST_PANELS = 6


@dataclass(frozen=True)
class SlidePrediction:
    """What a model of patches says of each tile."""

    name: str
    tiles: pd.DataFrame
    """A row a tile: its corner `x`, `y` on the finest level, and the columns of `Model.columns`."""
    side: int
    bounds: Box
    overview: PIL.Image.Image
    classes: list[str]
    positive: str | None
    mpp: float | None = None
    caption: Sequence[str] = (NOTICE,)

    def save(self, folder: Path | str, *, force: bool = False) -> list[Path]:
        """Write NAME.csv, NAME.geojson and the heat map NAME.png."""
        return save_map(self, folder, force=force)

    def summary(self) -> dict[str, Any]:
        """Return the share of the tiles that each class gets, and its mean probability."""
        if not self.classes:
            return {
                "tiles": len(self.tiles),
                f"mean_{self._value}": float(self.tiles[self._value].mean()),
            }
        answers = self.tiles["prediction"]
        return {
            "tiles": len(answers),
            **{f"share_{name}": float((answers == name).mean()) for name in self.classes},
            **{f"mean_p_{name}": float(self.tiles[f"p_{name}"].mean()) for name in self.classes},
        }

    def geojson(self) -> dict[str, object]:
        if not self.classes:
            values = self.tiles[self._value].tolist()
            return self._slide().geojson({"measurements": {self._value: value}} for value in values)
        colours = {
            name: ImageColor.getrgb(COLOURS[number % len(COLOURS)])
            for number, name in enumerate(self.classes)
        }
        return self._slide().geojson(
            {
                "classification": {
                    "name": tile["prediction"],
                    "color": colours[tile["prediction"]],
                },
                "measurements": {f"p_{c}": round(tile[f"p_{c}"], 4) for c in self.classes},
            }
            for tile in self.tiles.to_dict("records")
        )

    def heat_map(self) -> Figure:
        """Draw the slide beside the positive class's probability, or beside each class's."""
        scale = Normalize(0, 1), np.linspace(0, 1, 5).tolist()
        layers = [
            Layer(f"probability of {name}", self.tiles[f"p_{name}"].to_numpy(), *scale)
            for name in ([self.positive] if self.positive else self.classes[:MOST_PANELS])
        ]
        if not self.classes:
            values = self.tiles[self._value].to_numpy()
            ticks = list(MaxNLocator(4).tick_values(values.min(), values.max()))
            layers = [Layer(self._value, values, Normalize(ticks[0], ticks[-1]), ticks)]
        return self._slide().heat_map([self.name, *self.caption], layers)

    @property
    def _value(self) -> str:
        """The column of the answer, where the target has no classes."""
        return "risk" if "risk" in self.tiles else "prediction"

    def _slide(self) -> TiledSlide:
        corners = self.tiles[["x", "y"]].to_numpy()
        return TiledSlide(corners, self.side, self.bounds, self.mpp, self.overview)


@dataclass(frozen=True)
class SlideAnswer:
    """What a slide-level model says of a slide."""

    name: str
    answer: dict[str, Any]
    """One row of `Model.columns`."""
    bag: Bag
    attention: AttentionMap | None

    def save(self, folder: Path | str, *, force: bool = False) -> list[Path]:
        """Write the attention, if the model has any, as NAME.csv, NAME.geojson and NAME.png."""
        return self.attention.save(folder, force=force) if self.attention else []

    def summary(self) -> dict[str, Any]:
        return {"tiles": len(self.bag.features), **self.answer}


@dataclass(frozen=True)
class _Reading:
    """How one slide is read. The fields are the options of `predict_slide`."""

    mpp: float | None = None
    corrected_mpp: float | None = None
    patch_mpp: float | None = None
    min_tissue: float | None = None


def predict_slide(
    model: Model,
    path: Path | str,
    *,
    mpp: float | None = None,
    corrected_mpp: float | None = None,
    patch_mpp: float | None = None,
    min_tissue: float | None = None,
) -> SlidePrediction | SlideAnswer:
    """Score one slide: each of its tiles or, with a slide-level model, the whole.

    `mpp` is the slide's µm/px if it states none. `corrected_mpp` replaces what it states, as a
    table's `mpp` column does. `patch_mpp` is that of the training patches, if the model lacks it.
    """
    card, name = model.card, slide_name(Path(path))
    reading = _Reading(mpp, corrected_mpp, patch_mpp, min_tissue)
    if card.bags:
        bag, slide = _embedded(model, Path(path), reading)
        scored = model.score_bag(bag.features)
        answer = pd.DataFrame(model.columns(scored)).to_dict("records")[0]
        return SlideAnswer(name, answer, bag, AttentionMap.of(name, model, scored, slide))
    with _tissue(model, Path(path), reading) as tissue:
        columns = model.columns(model.score(map(model.as_stored, tissue.images)))
    tiles = pd.DataFrame(tissue.taken, columns=["x", "y"]).assign(**columns)
    judgement = model.judge(columns.get("distance"))
    title = card.title
    if judgement and judgement.unlike:
        title += "; the slide is unlike its training data"
    return SlidePrediction(
        name,
        tiles.sort_values(["y", "x"], ignore_index=True),
        tissue.grid.side,
        tissue.grid.slide.bounds,
        tissue.overview,
        model.classes,
        card.spec.data.positive,
        tissue.mpp,
        (title, card.notice),
    )


def bag_of_slide(
    model: Model, path: Path | str, mpp: float | None = None, min_tissue: float | None = None
) -> Bag:
    """Embed a slide of this µm/px with the model's encoder, as the embed stage would."""
    return _embedded(model, Path(path), _Reading(corrected_mpp=mpp, min_tissue=min_tissue))[0]


def least_tissue(model: Model, asked: float | None) -> float:
    """Choose the least share of tissue. A slide-level model brings its training's."""
    own = model.card.min_tissue if model.card.bags else None
    return next(share for share in (asked, own, Tiling().min_tissue) if share is not None)


@dataclass(frozen=True)
class _Tissue:
    grid: Grid
    mpp: float
    overview: PIL.Image.Image
    images: Iterator[Image]
    taken: list[tuple[int, int]]
    """The corners of the images that have come so far."""


def _embedded(model: Model, path: Path, reading: _Reading) -> tuple[Bag, TiledSlide]:
    require_takes_slides(model.card)
    with _tissue(model, path, reading) as tissue:
        features = as_stored(model.embed(tissue.images))
    corners, side, slide = np.array(tissue.taken), tissue.grid.side, tissue.grid.slide
    bag = Bag(features, corners.astype(np.float32), side, "px", slide.size or slide.bounds[2:])
    return bag, TiledSlide(corners, side, slide.bounds, tissue.mpp, tissue.overview)


@contextmanager
def _tissue(model: Model, path: Path, reading: _Reading) -> Iterator[_Tissue]:
    card, share = model.card, least_tissue(model, reading.min_tissue)
    taken: list[tuple[int, int]] = []
    try:
        with read_tiles(path, workers_for(model.device.type)) as reader:
            slide = reader.describe()
            if slide.unknown_depth:
                raise Unreadable(UNKNOWN_DEPTH)
            mpp = _scale(path, slide, reading)
            side = _side(path, slide, mpp, model.field_of_view(mpp, reading.patch_mpp))
            grid = Grid(path, slide, side, card.tile, card.size, share, card.icc)
            picture, corners = reader.survey(grid)

            def images() -> Iterator[Image]:
                for tile in reader.tiles(grid, corners, advance=advance):
                    taken.append(tile.corner)
                    yield tile.views[0]

            with progress(f"Scoring {path.name}", len(corners)) as advance:
                yield _Tissue(grid, mpp, picture, images(), taken)
    except Unreadable as reason:
        raise UserError(f"Cannot read the slide {path}: {reason}.") from None
    if not taken:
        raise UserError(f"No tile of {path} is {share:.0%} tissue. Try a lower --min-tissue.")


def _scale(path: Path, slide: Slide, reading: _Reading) -> float:
    corrected = reading.corrected_mpp
    if (mpp := corrected or slide.mpp or reading.mpp) is None:
        raise UserError(f"{path} does not tell its µm/px. Give it with --mpp, or in the manifest.")
    if corrected and slide.mpp and not math.isclose(corrected, slide.mpp, rel_tol=0.05):
        say(f"warning: {path} tells {slide.mpp:g} µm/px, but is read at the {corrected:g} given.")
    return mpp


def _side(path: Path, slide: Slide, mpp: float, field_of_view: float) -> int:
    side = max(1, round(field_of_view))
    grid = grid_size(slide, side)
    if not grid_fits(slide, side):
        raise UserError(
            f"{path}: {grid:,} tiles of {side:,} px are past the limits of {limits.SLIDE_TILES:,} "
            f"tiles a slide and {limits.REGION_PIXELS:,} pixels a tile. Check --mpp ({mpp:g}) and "
            "--patch-mpp."
        )
    if not grid:
        raise UserError(f"{path} is smaller than one tile of {side:,} px. Check --mpp ({mpp:g}).")
    return side
