"""The curves that a paper shows of a model's predictions, as numbers that any page can draw."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from histodg.targets.measures import Floats

MOST_POINTS = 250
"""A curve is thinned to about so many points, so that a page does not grow with the samples."""
NORMAL_QUANTILE = 1.959964
Range = tuple[float, float]


@dataclass(frozen=True)
class Series:
    x: Floats
    y: Floats
    shape: Literal["line", "steps", "points", "cloud"] = "line"
    """Steps hold each value until the next. Points are joined, and those of a cloud are not."""
    label: str = ""
    bounds: tuple[Floats, Floats] | None = None
    """The 95% interval of each `y`, which holds only if the samples are independent."""


@dataclass(frozen=True)
class Chart:
    """One panel of a figure."""

    title: str
    x_label: str
    y_label: str
    series: list[Series]
    caption: str
    reference: Series | None = None
    """A dashed line, such as that of chance or of perfect calibration."""
    x_range: Range | None = (0, 1)
    y_range: Range | None = (0, 1)
    at_risk: dict[float, list[int]] = field(default_factory=dict)
    """This counts, at each time, the samples of each series that are still followed."""


def diagonal(low: float = 0, high: float = 1) -> Series:
    return Series(np.array([low, high], float), np.array([low, high], float))


def thinned(count: int, most: int = MOST_POINTS) -> NDArray[np.int64]:
    """Picks evenly spaced places among `count`, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def equal_groups(values: NDArray[Any], count: int) -> list[NDArray[np.int64]]:
    """Cuts the samples into groups of about equal size by their value, and keeps ties together."""
    edges = np.quantile(values, np.arange(1, count) / count)
    groups = np.searchsorted(edges, values)
    return [np.flatnonzero(groups == group) for group in np.unique(groups)]


def risk_charts(outcomes: Sequence[tuple[str, NDArray[np.bool_], NDArray[Any]]]) -> list[Chart]:
    """Makes the ROC, precision-recall and calibration charts of outcomes that are yes or no.

    Each outcome has a name, whether each sample has it, and each sample's probability of it.
    """
    rocs, precisions, calibrations, shares = [], [], [], []
    for name, happened, risk in outcomes:
        if happened.all() or not happened.any():
            continue
        order = np.argsort(-risk, kind="stable")
        called = np.flatnonzero(np.r_[np.diff(risk[order]) != 0, True]) + 1
        hits = happened[order].cumsum()[called - 1]
        recall, false_alarms = hits / hits[-1], (called - hits) / (called[-1] - hits[-1])
        kept = thinned(len(called))
        rocs.append(Series(np.r_[0, false_alarms[kept]], np.r_[0, recall[kept]], label=name))
        precision = (hits / called)[kept]
        steps = np.r_[0, recall[kept]], np.r_[precision, precision[-1]]
        precisions.append(Series(*steps, "steps", name))
        calibrations.append(_calibration(name, happened, risk))
        shares.append(happened.mean())
    if not rocs:
        return []
    prevalence = Series(np.array([0.0, 1]), np.full(2, shares[0])) if len(shares) == 1 else None
    return [
        Chart("ROC", "1 − specificity", "sensitivity", rocs, "", diagonal()),
        Chart("Precision and recall", "sensitivity", "PPV", precisions, "", prevalence),
        Chart(
            "Calibration",
            "predicted risk",
            "observed risk",
            calibrations,
            "A point of a calibration curve is one of several equally large groups, by predicted "
            "risk. Dashed lines show chance, and perfect calibration.",
            diagonal(),
        ),
    ]


def _calibration(name: str, happened: NDArray[np.bool_], risk: NDArray[Any]) -> Series:
    groups = equal_groups(risk, int(np.clip(len(risk) // 30, 2, 10)))
    sizes = np.array([len(group) for group in groups])
    observed = np.array([happened[group].mean() for group in groups])
    predicted = np.array([risk[group].mean() for group in groups], float)
    # This is Wilson's interval.
    pull = NORMAL_QUANTILE**2 / sizes
    half = np.sqrt(pull * observed * (1 - observed) + pull**2 / 4)
    bounds = (observed + pull / 2 - half) / (1 + pull), (observed + pull / 2 + half) / (1 + pull)
    return Series(predicted, observed, "points", name, bounds)


def survival_curve(times: Floats, events: NDArray[np.bool_], at: Floats, label: str = "") -> Series:
    """Estimates the Kaplan-Meier curve at these times, with Greenwood's log-log interval."""
    moments, failed = np.unique(times[events], return_counts=True)
    followed = len(times) - np.sort(times).searchsorted(moments)
    places = moments.searchsorted(at, "right")
    share = np.r_[1, np.cumprod(1 - failed / followed)][places]
    with np.errstate(divide="ignore", invalid="ignore"):
        variance = np.r_[0, np.cumsum(failed / (followed * (followed - failed)))][places]
        stretch = np.exp(NORMAL_QUANTILE * np.sqrt(variance) / -np.log(share))
    # Before the first event and after the last sample's, the formula gives no interval.
    known = (share > 0) & (share < 1)
    bounds = (
        np.where(known, share**stretch, np.nan),
        np.where(known, share ** (1 / stretch), np.nan),
    )
    return Series(at, share, "steps", label, bounds)


def round_ticks(highest: float, most: int = 6) -> Floats:
    """Returns round numbers at equal steps from 0 up to `highest`."""
    if highest <= 0:
        return np.zeros(1)
    steps = 10 ** np.floor(np.log10(highest / most)) * np.array([1, 2, 5, 10])
    step = steps[steps >= highest / most][0]
    return np.asarray(step * np.arange(highest // step + 1))
