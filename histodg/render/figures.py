"""The style of all figures, and those that compare methods, in which each method gets a row."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from histodg.analysis.intervals import LEVEL
from histodg.render.document import Drawing
from histodg.render.formats import printable
from histodg.render.table import INCOMPLETE, Table, TableEntry, time_text
from histodg.targets import PERCENT, Measure, Unit

BLUE, PALE, ORANGE, GREY = "#2166AC", "#A6CBE3", "#C75B12", "#6B7280"
ROW_INCHES = 0.21
MOST_PANELS = 5
WHISKERS = "Whiskers: standard error over trials alone"


@dataclass(frozen=True)
class Picture:
    name: str
    title: str
    figure: Figure

    def render(self, image_format: str) -> bytes:
        buffer = io.BytesIO()
        with style(), warnings.catch_warnings():
            if image_format == "svg":
                # The viewer's fonts draw an SVG's text, not matplotlib's.
                warnings.filterwarnings("ignore", "Glyph .* missing from")
            metadata = {"Date": None} if image_format == "svg" else None
            self.figure.savefig(buffer, format=image_format, dpi=150, metadata=metadata)
        return buffer.getvalue()

    def drawing(self, caption: str = "") -> Drawing:
        """Makes a block of a document, which draws the figure once for each format."""
        return Drawing(self.name, self.title, cache(self.render), caption)


@contextmanager
def style() -> Iterator[None]:
    with matplotlib.rc_context(
        {
            "text.parse_math": False,  # a dollar sign in a name is a dollar sign
            "svg.fonttype": "none",
            "svg.hashsalt": "histodg",
            "font.size": 9,
            "axes.titlesize": 9,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.axisbelow": True,
            "grid.color": "#E5E7EB",
            "legend.frameon": False,
        }
    ):
        yield


def titled_figure(title: str, width: float, height: float) -> Figure:
    figure = Figure(figsize=(width, height), layout="constrained")
    figure.suptitle(textwrap.fill(printable(title), int(11 * width)), fontweight="bold", size=10)
    return figure


def panels(
    title: str, count: int, size: tuple[float, float], most_across: int
) -> tuple[Figure, list[Axes]]:
    across = min(count, most_across)
    lines = math.ceil(count / across)
    figure = titled_figure(title, max(0.4 + across * size[0], 4.5), 0.7 + lines * size[1])
    return figure, [figure.add_subplot(lines, across, place + 1) for place in range(count)]


def _names(table: Table) -> list[str]:
    names = []
    for row in table.rows:
        mark = "" if all(entry.complete for entry in row) else INCOMPLETE
        names.append(printable(row[0].text) + mark)
    return names


def _scaled(entry: TableEntry, unit: Unit) -> float:
    return math.nan if entry.value is None else unit.scaled(entry.value)


def _difference_label(unit: Unit) -> str:
    return unit.of_differences or unit.name


def _label_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)


@style()
def domain_bars(
    name: str, title: str, tables: dict[Measure, Table], panel_count: int, baseline: str
) -> Picture:
    """Draws the paper's Figure 4, with a panel for each of the tables' first columns of scores.

    The last table is that of the main measure.
    """
    measure, main = list(tables.items())[-1]
    domains, names, unit = main.header[1 : 1 + panel_count], _names(main), measure.unit
    scores = [_scaled(entry, unit) for row in main.rows for entry in row[1 : 1 + panel_count]]
    known = [value for value in scores if not math.isnan(value)]
    right = unit.scaled(measure.highest)
    if math.isinf(right):
        right = 1.1 * max(known, default=0) or 1
    left = 1.1 * min([0, *known])
    lines = math.ceil(len(domains) / MOST_PANELS)
    across = math.ceil(len(domains) / lines)
    figure = titled_figure(title, 1.6 + 1.7 * across, 1 + lines * (0.6 + 0.26 * len(names)))
    grid = figure.subplots(lines, across, squeeze=False)
    for unused in grid.flat[len(domains) :]:
        unused.remove()
    thickness = 0.8 / len(tables)
    for column, (axes, domain) in enumerate(zip(grid.flat, domains, strict=False), start=1):
        for order, (shown, table) in enumerate(tables.items()):
            entries = [row[column] for row in table.rows]
            axes.barh(
                np.arange(len(names)) - 0.4 + thickness * (order + 0.5),
                [_scaled(entry, unit) for entry in entries],
                thickness,
                xerr=[unit.scaled(entry.error) if entry.error else math.nan for entry in entries],
                color=BLUE if table is main and len(tables) > 1 else PALE,
                error_kw={"linewidth": 0.9},
                label=shown.title,
            )
        for position, row in enumerate(main.rows):
            if row[column].value is None:
                axes.text(right / 50, position, row[column].text, va="center", color=GREY)
            elif row[0].label == baseline:
                label = f"{baseline}'s {measure.title}"
                axes.axvline(_scaled(row[column], unit), color=ORANGE, linewidth=1, label=label)
        if main.chance:
            axes.axvline(
                _scaled(main.chance[column], unit), c="black", lw=1, ls=":", label="chance"
            )
        axes.set(title=textwrap.fill(printable(domain), 22), xlim=(left, right))
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
        axes.grid(axis="x")
        _label_rows(axes, names)
        if (column - 1) % across:
            axes.set_yticks([])
    legend = figure.legend(
        *grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4
    )
    if any(entry.error for row in main.rows for entry in row):
        legend.set_title(WHISKERS)
    return Picture(name, title, figure)


@style()
def verdict_plot(name: str, table: Table, unit: Unit = PERCENT) -> Picture:
    """Draws each method's difference from the baseline, with its interval."""
    names = _names(table)
    width = min(5.2 + 0.07 * max(map(len, names)), 9)
    figure = titled_figure(table.title, width, 1.45 + 0.165 * max(len(names), 3))
    axes = figure.subplots()
    axes.axvline(0, color="black", linewidth=0.8)
    kinds = {
        "better": (BLUE, "o", BLUE),
        "cannot be told apart": (GREY, "o", GREY),
        "worse": (ORANGE, "s", ORANGE),
        "not judged": (GREY, "o", "white"),
    }
    for kind, (colour, marker, fill) in kinds.items():
        if chosen := {y: row for y, row in enumerate(table.rows) if _kind(row) == kind}:
            for y, row in chosen.items():
                # An unfinished method's interval can span everything, and squeeze the rest.
                if row[1].complete and (ends := row[2].interval):
                    axes.hlines(y, unit.scaled(ends[0]), unit.scaled(ends[1]), colour, lw=1.6)
            means = [_scaled(row[1], unit) for row in chosen.values()]
            axes.plot(means, list(chosen), marker, c=colour, mfc=fill, ms=4.5, label=kind)
    # Far from the rest, chance would squeeze them into a line.
    left, right = axes.get_xlim()
    chance = _scaled(table.chance[1], unit) if table.chance else math.nan
    if 2 * left - right < chance < 2 * right - left:
        axes.axvline(chance, c="black", lw=1, ls=":", label="chance")
    label = _difference_label(unit)
    if any(row[2].interval for row in table.rows):
        label += f", with {LEVEL:.0%} intervals"
    axes.set_xlabel(f"{label}; right is better")
    axes.grid()
    _label_rows(axes, names)
    values = axes.secondary_yaxis("right")
    values.set_yticks(range(len(names)), [row[1].text for row in table.rows])
    values.tick_params(length=0)
    values.spines["right"].set_visible(False)
    figure.legend(loc="outside lower center", ncols=5, columnspacing=1, handletextpad=0.3)
    return Picture(name, table.title, figure)


def _kind(row: list[TableEntry]) -> str:
    if row[2].interval is None or not row[1].complete:
        return "not judged"
    low, high = row[2].interval
    return "better" if low > 0 else "worse" if high < 0 else "cannot be told apart"


@style()
def difference_plot(table: Table, unit: Unit) -> Picture:
    """Draws both intervals of each difference, and its value on each domain that has a column."""
    names = _names(table)
    figure = titled_figure(table.title, 8, 1.6 + 1.2 * ROW_INCHES * len(names))
    axes = figure.subplots()
    axes.axvline(0, color="black", linewidth=0.8)
    for column, colour, width, label in (
        (3, PALE, 6, "interval over domains"),
        (2, BLUE, 1.8, "interval on these domains"),
    ):
        spans = [(y, *span) for y, row in enumerate(table.rows) if (span := row[column].interval)]
        if spans:
            rows, lows, highs = np.array(spans).T * [[1], [unit.scale], [unit.scale]]
            axes.hlines(rows, lows, highs, colour, linewidth=width, label=label)
    each = [(_scaled(e, unit), y) for y, row in enumerate(table.rows) for e in row[4:]]
    if each:
        values, rows = np.transpose(each)
        axes.scatter(values, rows, 60, ORANGE, marker="|", lw=1, label="one domain", zorder=3)
    means = [_scaled(row[1], unit) for row in table.rows]
    axes.scatter(means, range(len(names)), 22, BLUE, label="mean", zorder=4)
    # With few domains one interval can span everything, and would squeeze the rest into a line.
    ends = (end for row in table.rows if row[1].complete for end in row[2].interval or ())
    inner = [*map(unit.scaled, ends), *means, *(value for value, _ in each)]
    reach = 1.5 * np.nanmax([10.0 ** (1 - unit.decimals), *np.abs(inner)])
    left, right = axes.get_xlim()
    axes.set_xlim(max(left, -reach), min(right, reach))
    axes.set_xlabel(f"{_difference_label(unit)}; right is better")
    axes.grid(axis="x")
    _label_rows(axes, names)
    figure.legend(loc="outside lower center", ncols=4)
    return Picture(table.name, table.title, figure)


@style()
def cost_plot(table: Table, measure: Measure) -> Picture:
    """Lists the cheapest first. A scatter plot could not label methods that lie close."""
    unit = measure.unit

    def seconds(row: list[TableEntry]) -> float:
        return sum(entry.value or 0 for entry in (row[2], *row[4:]))

    order = sorted(zip(table.rows, _names(table), strict=True), key=lambda pair: seconds(pair[0]))
    embedded = any(entry.value for row in table.rows for entry in row[4:])
    scores = np.array([_scaled(row[1], unit) for row, _ in order])
    errors = np.array([unit.scaled(row[1].error or 0) for row, _ in order])
    merits = measure.direction * scores
    rows, leads = np.arange(len(order)), merits >= np.fmax.accumulate(merits)
    figure = titled_figure(table.title, 8, 1.5 + ROW_INCHES * len(order))
    cost, score = figure.subplots(1, 2, sharey=True, width_ratios=(2, 3))
    bars = cost.barh(rows, [seconds(row) for row, _ in order], 0.6, color=PALE)
    cost.bar_label(bars, [time_text(seconds(row)) for row, _ in order], padding=3, size=8)
    cost.margins(x=0.22)
    cost.set_xlabel("seconds a run, with embedding" if embedded else "seconds of training a run")
    for chosen, colour, label in (
        (leads, ORANGE, "no cheaper algorithm scores better"),
        (~leads, BLUE, "a cheaper one scores better"),
    ):
        if chosen.any():
            score.errorbar(
                scores[chosen],
                rows[chosen],
                xerr=errors[chosen],
                fmt="o",
                c=colour,
                ms=5,
                label=label,
            )
    if table.chance:
        score.axvline(_scaled(table.chance[1], unit), c="black", lw=1, ls=":", label="chance")
    score.set_xlabel(f"held-out {measure.title} in {unit.name}")
    score.tick_params(axis="y", length=0)
    score.grid()
    _label_rows(cost, [name for _, name in order])
    figure.legend(loc="outside lower center", ncols=3, title=WHISKERS if errors.any() else None)
    return Picture(table.name, table.title, figure)


@style()
def rank_plot(table: Table) -> Picture:
    """Draws the paper's Figure 5."""
    size = len(table.rows)
    side = max(3.6, 1.2 + ROW_INCHES * size)
    figure = titled_figure(table.title, side + 1.6, side)
    axes = figure.subplots()
    points = [
        (row[2].value or 0, row[1].value or 0, name)
        for row, name in zip(table.rows, _names(table), strict=True)
    ]
    axes.plot([0.5, size + 0.5], [0.5, size + 0.5], color=GREY, linewidth=0.8, linestyle="--")
    axes.scatter([p[0] for p in points], [p[1] for p in points], 26, BLUE, zorder=3)
    # In a column at the side, since ranks may tie and names beside the points would overlap.
    leader = {"arrowstyle": "-", "color": "#C4C8CF", "lw": 0.6, "relpos": (0, 0.5)}
    for place, (small, full, name) in enumerate(points, start=1):
        axes.annotate(
            name,
            (small, full),
            (1.04, place),
            textcoords=("axes fraction", "data"),
            va="center",
            arrowprops=leader,
            zorder=1,
        )
    axes.set(xlim=(0.5, size + 0.5), ylim=(size + 0.5, 0.5))
    axes.set(xlabel="rank on small data (1 is best)", ylabel="rank on full data")
    axes.set_title(table.notes[0])
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    return Picture(table.name, table.title, figure)
