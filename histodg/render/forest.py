"""A forest plot: each site's score and interval, the summaries over sites, and the forecast."""

import math
import textwrap
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from histodg._util.progress import counted
from histodg.render.figures import BLUE, GREY, ORANGE, Picture, style
from histodg.render.formats import printable
from histodg.render.table import score
from histodg.targets import Measure

MOST_ROWS = 40
"""Further sites are the smallest, and share one row."""
LONGEST_NAME = 40
ROW_INCHES, LETTER_INCHES, PLOT_INCHES = 0.2, 0.07, 3.8


@dataclass(frozen=True)
class ForestRow:
    name: str
    value: float | None
    interval: tuple[float, float] | None = None
    size: int | None = None
    weight: float | None = None
    """A site's share of the overall score."""


@dataclass(frozen=True)
class Forest:
    measure: Measure
    size_noun: str
    """What a row's `size` counts, in the plural."""
    sites: list[ForestRow]
    summaries: list[ForestRow]
    """A line through all rows marks the first."""
    forecast: ForestRow | None
    chance: float | None


@style()
def forest_plot(name: str, title: str, forest: Forest) -> Picture:
    """Draws the sites from the largest to the smallest, where a score says the least."""
    by_size = sorted(forest.sites, key=lambda site: (-(site.size or 0), site.name))
    scored = [site for site in by_size if site.value is not None]
    shown, others = scored[:MOST_ROWS], scored[MOST_ROWS:]
    unscored = [site for site in by_size if site.value is None]
    rows = list(shown)
    for sites, which in ((others, "smaller"), (unscored, "unscored")):
        if sites:
            size = sum(site.size or 0 for site in sites)
            rows.append(ForestRow(counted(len(sites), f"{which} site"), None, size=size))
    closing = [*forest.summaries, *filter(None, [forest.forecast])]
    places = [*range(len(rows)), *(len(rows) + 0.6 + n for n in range(len(closing)))]

    figure, axes = _frame(title, [*rows, *closing], places[-1])
    _write_columns(axes, forest, dict(zip(places, [*rows, *closing], strict=True)), len(rows))
    _draw_sites(axes, forest.measure, shown, others)
    _draw_summaries(axes, forest, places[len(rows) :])
    _label_scores(axes, forest)
    return Picture(name, title, figure)


def _frame(title: str, rows: list[ForestRow], last_place: float) -> tuple[Figure, Axes]:
    """Places the plot between columns of text. An automatic layout would be slow with so many."""
    left = 1 + LETTER_INCHES * min(max(len(row.name) for row in rows), LONGEST_NAME)
    width, plot_height = left + PLOT_INCHES + 2.4, ROW_INCHES * (last_place + 1.5)
    heading = textwrap.wrap(printable(title), int(10 * width))
    height = 0.55 + plot_height + 0.4 + 0.18 * len(heading)
    figure = Figure(figsize=(width, height))
    figure.suptitle("\n".join(heading), y=1 - 0.08 / height, fontweight="bold", size=10)
    axes = figure.add_axes((left / width, 0.55 / height, PLOT_INCHES / width, plot_height / height))
    axes.set(yticks=[], ylim=(last_place + 0.8, -0.7))
    axes.spines["left"].set_visible(False)
    return figure, axes


def _write_columns(
    axes: Axes, forest: Forest, rows: dict[float, ForestRow], first_summary: int
) -> None:
    figure_left = -axes.get_position().x0 / axes.get_position().width
    columns = (figure_left + 0.02, "left"), (-0.04, "right"), (1.04, "left"), (1.61, "right")

    def write(place: float, texts: list[str], weight: str, colour: str = "black") -> None:
        for (x, side), text in zip(columns, texts, strict=True):
            if text:
                font = {"size": 8.5, "weight": weight, "color": colour, "ha": side, "va": "center"}
                axes.text(x, place, text, font, transform=axes.get_yaxis_transform())

    weighted = any(site.weight for site in forest.sites)
    write(-1.3, ["site", forest.size_noun, "score", "weight" if weighted else ""], "bold")
    for place, row in rows.items():
        texts = [
            _shortened(row.name),
            f"{row.size:,}" if row.size else "",
            "" if row.value is None else score(row.value, forest.measure.unit, row.interval).text,
            "" if row.weight is None else f"{row.weight:.1%}",
        ]
        weight = "bold" if place >= first_summary else "normal"
        write(place, texts, weight, GREY if row.value is None else "black")
    axes.axhline(first_summary - 0.2, color=GREY, linewidth=0.6)


def _shortened(name: str) -> str:
    """Cuts the middle out of a long name, since sites often differ only at one end."""
    name, half = printable(name), LONGEST_NAME // 2
    return name if len(name) <= LONGEST_NAME else f"{name[:half]}…{name[1 - half :]}"


def _draw_sites(
    axes: Axes, measure: Measure, shown: list[ForestRow], others: list[ForestRow]
) -> None:
    scaled = measure.unit.scaled
    for place, site in enumerate(shown):
        if site.interval:
            axes.plot([*map(scaled, site.interval)], [place, place], c=BLUE, linewidth=1)
    heaviest = max((site.weight or 0 for site in shown), default=0) or 1
    areas = [8 + 55 * (site.weight or 0) / heaviest for site in shown]
    values = [scaled(site.value or 0) for site in shown]
    axes.scatter(values, range(len(shown)), areas, BLUE, marker="s", linewidths=0, zorder=3)
    values = [scaled(site.value or 0) for site in others]
    axes.scatter(values, [len(shown)] * len(others), 40, GREY, marker="|", linewidths=0.6)


def _draw_summaries(axes: Axes, forest: Forest, places: list[float]) -> None:
    scaled = forest.measure.unit.scaled
    for place, row in zip(places, forest.summaries, strict=False):
        if row.value is None:
            continue
        centre = scaled(row.value)
        if place == places[0]:
            axes.axvline(centre, color=GREY, linewidth=0.8, linestyle="--", zorder=1)
        if row.interval:
            low, high = map(scaled, row.interval)
            heights = [place, place - 0.36, place, place + 0.36]
            axes.fill([low, centre, high, centre], heights, color="black", linewidth=0.5)
        else:
            axes.plot(centre, place, "D", c="black", markersize=4)
    if forest.forecast and (ends := forest.forecast.interval):
        line = [*map(scaled, ends)], [places[-1]] * 2
        axes.plot(*line, c=ORANGE, linewidth=6, solid_capstyle="butt")


def _label_scores(axes: Axes, forest: Forest) -> None:
    measure, unit = forest.measure, forest.measure.unit
    label = f"{measure.title} in {unit.name}"
    if not measure.higher_is_better:
        label += "; lower is better"
    if forest.chance is not None and math.isfinite(forest.chance):
        axes.axvline(unit.scaled(forest.chance), color="black", linewidth=1, linestyle=":")
        label += "; the dotted line is chance"
    left, right = axes.get_xlim()
    margin = (right - left) / 50
    lowest, highest = unit.scaled(measure.lowest) - margin, unit.scaled(measure.highest) + margin
    axes.set(xlabel=label, xlim=(max(left, lowest), min(right, highest)))
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
    axes.grid(axis="x")
