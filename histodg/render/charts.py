"""Draws the charts that a target makes of predictions, such as ROC and Kaplan-Meier curves."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from histodg.render.document import Drawing
from histodg.render.figures import BLUE, GREY, ORANGE, Picture, panels, style
from histodg.render.formats import printable
from histodg.targets.curves import Chart, Series

COLOURS = (BLUE, ORANGE, "#009E73", "#8E44AD", "#56B4E9", "#E6AB02", "#CC79A7", "#111827")
"""More series than these cannot be told apart, and are drawn alike without a legend."""
MOST_BOUNDED = 3
"""The intervals of more series would hide each other."""


@style()
def chart_drawing(
    name: str, title: str, trials: Sequence[Sequence[Chart]], *, bounded: bool
) -> Drawing | None:
    """Draws a panel for each chart of the first trial, with the other trials' lines faint.

    `bounded` says whether the samples are independent, so that the curves' intervals hold.
    """
    if not (charts := trials[0]):
        return None
    below = 0.2 * max(len(chart.series) + 1.5 if chart.at_risk else 0 for chart in charts)
    width = 3.3 if len(charts) > 2 else 4.4
    figure, grid = panels(title, len(charts), (width, 3.1 + below), 3)
    for axes, chart in zip(grid, charts, strict=True):
        repeats = [other for trial in trials[1:] for other in trial if other.title == chart.title]
        _draw_chart(axes, chart, repeats, bounded and len(chart.series) <= MOST_BOUNDED)
    captions = [chart.caption for chart in charts]
    if len(trials) > 1:
        captions.append("This is the first trial. Faint lines, if any, are the others.")
    return Picture(name, title, figure).drawing(" ".join(filter(None, captions)))


def _draw_chart(axes: Axes, chart: Chart, repeats: list[Chart], bounded: bool) -> None:
    named = len(chart.series) <= len(COLOURS)
    colours = {s.label: COLOURS[n] if named else BLUE for n, s in enumerate(chart.series)}
    if chart.reference:
        axes.plot(chart.reference.x, chart.reference.y, c=GREY, linewidth=0.8, linestyle="--")
    for series in (series for repeat in repeats for series in repeat.series):
        if named and series.shape in ("line", "steps") and series.label in colours:
            _draw_line(axes, series, colours[series.label], 0.7, alpha=0.35)
    handles = []
    for series in chart.series:
        colour = colours[series.label]
        handles.append(_draw_line(axes, series, colour, 1.6 if named else 0.6))
        if bounded and series.bounds and series.shape == "points":
            axes.vlines(series.x, *series.bounds, colors=colour, linewidth=0.8)
        elif bounded and series.bounds:
            axes.fill_between(series.x, *series.bounds, step="post", fc=colour, alpha=0.15)
    axes.set(title=chart.title, xlabel=chart.x_label, ylabel=chart.y_label)
    for limits, set_limits in ((chart.x_range, axes.set_xlim), (chart.y_range, axes.set_ylim)):
        if limits and (margin := (limits[1] - limits[0]) / 60):
            set_limits(limits[0] - margin, limits[1] + margin)
    if named and len(chart.series) > 1:
        axes.legend(handles, [printable(series.label) for series in chart.series], fontsize=8)
    if chart.at_risk:
        _write_at_risk(axes, chart, colours)


def _draw_line(axes: Axes, series: Series, colour: str, width: float, alpha: float = 1) -> Line2D:
    (line,) = axes.plot(series.x, series.y, c=colour, linewidth=width, alpha=alpha)
    if series.shape == "steps":
        line.set_drawstyle("steps-post")
    elif series.shape == "points":
        line.set(marker="o", markersize=3.5, linewidth=width / 2)
    elif series.shape == "cloud":
        line.set(marker="o", markersize=3, markeredgewidth=0, linestyle="none", alpha=0.4)
    return line


def _write_at_risk(axes: Axes, chart: Chart, colours: dict[str, str]) -> None:
    def write(x: float, line: float, text: str, colour: str, side: str = "center") -> None:
        units = ("data", "axes fraction"), "offset points"
        axes.annotate(text, (x, 0), (0, -46 - 12 * line), *units, c=colour, ha=side, size=8)

    axes.set_xticks(list(chart.at_risk))
    write(0, 0, "number at risk", "black", "left")
    for time, counts in chart.at_risk.items():
        for line, (series, count) in enumerate(zip(chart.series, counts, strict=True), 1):
            write(time, line, f"{count:,}", colours[series.label])
