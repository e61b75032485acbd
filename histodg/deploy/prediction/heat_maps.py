"""Shows a value for each tile of a slide, as a picture and as objects for QuPath."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import pandas as pd
import PIL.Image
import shapely
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar  # type: ignore[import-untyped]
from numpy.typing import NDArray

from histodg._util.outputs import require_writable, write_output
from histodg.deploy.tables import write_csv
from histodg.render.figures import Picture, style
from histodg.render.formats import printable
from histodg.sources.slides.regions import Box, Corners
from histodg.sources.slides.tiles import OVERVIEW_SIDE

COLOUR_MAP = "viridis"
"""None of its colours is near grey, in which the tissue is drawn below it."""
OPACITY = 0.75


@dataclass(frozen=True)
class Layer:
    """One panel of a heat map."""

    label: str
    values: NDArray[np.floating]
    scale: Normalize
    ticks: Sequence[float]


@dataclass(frozen=True)
class TiledSlide:
    """Where tiles lie, in pixels of a slide's finest level."""

    corners: Corners
    side: float
    bounds: Box
    mpp: float | None = None
    overview: PIL.Image.Image | None = None

    def geojson(self, properties: Iterable[dict[str, object]]) -> dict[str, object]:
        """Describe the tiles as QuPath does, which counts from the corner of the scanned region."""
        corners = (self.corners - self.bounds[:2]).tolist()
        features = [
            {
                "type": "Feature",
                "geometry": shapely.geometry.mapping(
                    shapely.box(x, y, x + self.side, y + self.side)
                ),
                "properties": {"objectType": "tile", **own},
            }
            for (x, y), own in zip(corners, properties, strict=True)
        ]
        return {"type": "FeatureCollection", "features": features}

    @style()
    def heat_map(self, title: Sequence[str], layers: Sequence[Layer]) -> Figure:
        """Draw the slide, if its pixels are known, beside a panel for each layer."""
        left, top, right, bottom = self.bounds
        extent, count = (left, right, bottom, top), len(layers) + (self.overview is not None)
        height = 5 * np.clip((bottom - top) / (right - left), 0.3, 2) + 1.2
        figure = Figure(figsize=(5 * count + len(layers) + 0.5, height), layout="constrained")
        figure.suptitle("\n".join(map(printable, title)))
        panels = list(figure.subplots(1, count, squeeze=False)[0])
        for axes in panels:
            if self.overview is not None:
                picture = self.overview if axes is panels[0] else self.overview.convert("L")
                axes.imshow(picture, "gray", vmin=0, vmax=255, extent=extent)
            axes.set_axis_off()
            self._add_scale_bar(axes)
        for axes, layer in zip(panels[count - len(layers) :], layers, strict=True):
            heat = axes.imshow(
                self.painted(layer.values),
                COLOUR_MAP,
                layer.scale,
                alpha=OPACITY if self.overview else 1,
                extent=extent,
                interpolation="nearest",
            )
            bar = figure.colorbar(heat, ax=axes, shrink=0.6, label=printable(layer.label))
            bar.set_ticks(layer.ticks, labels=[f"{tick:.3g}" for tick in layer.ticks])
            bar.ax.yaxis.set_minor_locator(NullLocator())
        return figure

    def painted(self, values: NDArray[np.floating]) -> NDArray[np.floating]:
        """Paint the scanned region, shrunk: NaN where no tile lies, the mean where several do."""
        size = np.subtract(self.bounds[2:], self.bounds[:2])
        scale = OVERVIEW_SIDE / size.max()
        total, count = np.zeros((2, *np.maximum(1, np.rint(scale * size[::-1])).astype(int)))
        starts = self.corners - self.bounds[:2]
        boxes = np.rint(scale * np.hstack([starts, starts + self.side])).astype(int).clip(0)
        for (x0, y0, x1, y1), value in zip(boxes.tolist(), values.tolist(), strict=True):
            place = np.s_[y0 : max(y1, y0 + 1), x0 : max(x1, x0 + 1)]
            total[place] += value
            count[place] += 1
        return np.asarray(total / np.where(count, count, np.nan))

    def _add_scale_bar(self, axes: Axes) -> None:
        """Draw a scale bar below the picture, where it hides no tissue."""
        length, label = scale_bar(self.bounds[2] - self.bounds[0], self.mpp)
        share = length / (self.bounds[2] - self.bounds[0])
        below = {"bbox_to_anchor": (0, 0), "bbox_transform": axes.transAxes}
        bar = AnchoredSizeBar(
            axes.transAxes, share, label, "upper left", 0.4, frameon=False, **below
        )
        bar.size_bar.get_children()[0].set_linewidth(3)
        axes.add_artist(bar)


def slide_outputs(folder: Path, name: str) -> list[Path]:
    return [folder / f"{name}.{kind}" for kind in ("csv", "geojson", "png")]


class TileMap(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def tiles(self) -> pd.DataFrame: ...
    def geojson(self) -> dict[str, object] | None: ...
    def heat_map(self) -> Figure: ...


def save_map(shown: TileMap, folder: Path | str, *, force: bool) -> list[Path]:
    files = slide_outputs(Path(folder), shown.name)
    require_writable(files, force=force)
    write_csv(shown.tiles, files[0], force=force)
    if geojson := shown.geojson():
        write_output(files[1], json.dumps(geojson), force=force)
    picture = Picture(shown.name, shown.name, shown.heat_map())
    write_output(files[2], picture.render("png"), force=force)
    return files if geojson else [files[0], files[2]]


def scale_bar(width: float, mpp: float | None) -> tuple[float, str]:
    """Choose a round length of at most a quarter of `width`, and give it in pixels and words."""
    most = width * (mpp or 1) / 4
    power = 10.0 ** math.floor(math.log10(most))
    length = power * max(step for step in (1, 2, 5) if step == 1 or step * power <= most)
    if mpp is None:
        return length, f"{length:,g} px"
    return length / mpp, f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} µm"
