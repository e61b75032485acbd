"""Slides as points, near each other where they are alike, coloured by site and by class."""

from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter
from numpy.typing import NDArray
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from histodg.audit.slide_summaries import Summaries
from histodg.render.figures import Picture, style
from histodg.render.pages import dataset_title
from histodg.shards.index import Index

FEWEST_FOR_TSNE = 40
AXES_KEPT = 50
MARKERS = "o^sDvP"


def draw_feature_map(index: Index, summaries: Summaries) -> bytes:
    """Draw the map as a PNG, with the bags' sizes in a third panel."""
    info, slides = index.description.info, index.patches
    sites = slides["domain"].map(info.domains.index).to_numpy()
    labels, mapped = slides["label"].to_numpy(), list(summaries.vectors)
    points, method = _projected(np.array(list(summaries.vectors.values())))
    with style():
        figure = Figure((13, 5.2 + 0.17 * max(len(info.domains) / 2, 2)), layout="constrained")
        by_site, by_class, sizes = figure.subplots(1, 3, width_ratios=[3, 3, 1.8])
        _scatter(by_site, points, sites[mapped], info.domains, "tab10", "By site")
        _scatter(by_class, points, labels[mapped], info.strata, "Dark2", "By class")
        _sizes(sizes, summaries, sites, info.domains)
        shown = f"{len(slides):,} slides"
        if len(mapped) < len(slides):
            shown = f"{len(mapped):,} of {shown}"
        figure.suptitle(f"{dataset_title(info)}: {shown}, each by {summaries.meaning} ({method})")
    return Picture("map", info.name, figure).render("png")


def _projected(vectors: NDArray[np.floating]) -> tuple[NDArray[np.floating], str]:
    if not np.ptp(vectors, axis=0).any():
        return np.zeros((len(vectors), 2)), "all alike"
    axes = PCA(min(AXES_KEPT, *vectors.shape), random_state=0).fit_transform(vectors)
    if len(vectors) < FEWEST_FOR_TSNE or axes.shape[1] < 2:
        return np.pad(axes, ((0, 0), (0, 1)))[:, :2], "principal components"
    tsne = TSNE(perplexity=min(30, len(vectors) / 4), max_iter=500, random_state=0)
    return tsne.fit_transform(axes), "t-SNE"


def _colour(palette: str, number: int) -> tuple[float, float, float, float]:
    colours = matplotlib.colormaps[palette]
    return colours(number % colours.N)


def _scatter(
    panel: Axes,
    points: NDArray[np.floating],
    numbers: NDArray[np.integer],
    names: Sequence[str],
    palette: str,
    title: str,
) -> None:
    area = np.clip(8000 / len(points), 8, 50)
    looks = [
        panel.scatter(
            points[numbers == number, 0],
            points[numbers == number, 1],
            s=area,
            color=_colour(palette, number),
            marker=MARKERS[number % len(MARKERS)],
            alpha=0.8,
            linewidths=0,
        )
        for number in range(len(names))
    ]
    panel.set(title=title, xticks=[], yticks=[])
    panel.spines[:].set(visible=True, color="#D1D5DB")
    panel.legend(
        looks, names, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, markerscale=1.4
    )


def _sizes(
    panel: Axes, summaries: Summaries, sites: NDArray[np.integer], names: Sequence[str]
) -> None:
    sizes, sites = np.array(list(summaries.sizes.values())), sites[list(summaries.sizes)]
    spread = np.random.default_rng(0).uniform(-0.25, 0.25, len(sizes))
    colours = [_colour("tab10", site) for site in sites]
    panel.scatter(sizes, sites + spread, s=9, c=colours, alpha=0.7, linewidths=0)
    title = "Tiles a slide, estimated" if summaries.estimated else "Tiles a slide"
    panel.set(title=title, xscale="log")
    panel.set_xlim(sizes.min() / 1.5, sizes.max() * 1.5)
    # The usual labels are formulas, which the style does not typeset.
    panel.xaxis.set_major_formatter("{x:,g}")
    panel.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1, 0.4)))
    panel.set_yticks(range(len(names)), [n if len(n) < 24 else f"{n[:22]}…" for n in names])
    panel.invert_yaxis()
    panel.grid(axis="x")
