"""Scores and charts of predicted survival, for times that may be censored.

The truth has a row for each sample: its time, and 1 if the event happened then. A sample that is
censored at the time of an event has outlived it, and a tie in risk counts half.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from histodg.targets.curves import (
    MOST_POINTS,
    Chart,
    Series,
    diagonal,
    equal_groups,
    round_ticks,
    survival_curve,
)
from histodg.targets.measures import Floats

FOLLOWED_SHARE = 0.9
"""Weights for censoring grow wild at the end of follow-up, so scores stop at this quantile."""
BRIER_TIMES = 50

Counts = NDArray[np.int64]
SurvivalAt = Callable[[float], Floats]
"""It gives each sample's predicted probability of outliving a time."""


def concordance(truth: Floats, risk: NDArray[Any]) -> float | None:
    """Returns Harrell's C: the share of comparable pairs whose risks are in the right order."""
    right, pairs = _pairs_of_events(truth, risk)
    return float(right.sum() / pairs.sum()) if pairs.any() else None


def concordance_without_each(
    truth: Floats, risk: NDArray[Any], groups: NDArray[np.integer]
) -> Floats:
    """Returns Harrell's C with each group left out. `groups` numbers them from 0.

    A group takes with it the pairs of its events, and those in which it outlives an event. The
    pairs that lie within it are of both kinds.
    """
    count, events = groups.max() + 1, truth[:, 1] == 1
    places, ranks = _places(truth), np.unique(risk, return_inverse=True)[1]
    right, pairs = _pairs_of_events(truth, risk)
    earliest_first = np.argsort(places[events], kind="stable")
    earlier = places[events][earliest_first].searchsorted(places)
    riskier = earlier - _lower_among_first(ranks[events][earliest_first], earlier, ranks)

    lost = np.array(
        [
            np.bincount(groups[events], of_events, count) + np.bincount(groups, of_others, count)
            for of_events, of_others in ((right, riskier), (pairs, earlier))
        ],
        float,
    )
    outcomes = np.bincount(np.unique(np.c_[groups, places], axis=0)[:, 0], minlength=count)
    for group in np.flatnonzero(outcomes > 1):
        own = groups == group
        lost[:, group] -= [each.sum() for each in _pairs_of_events(truth[own], risk[own])]
    left = pairs.sum() - lost[1]
    return np.asarray((right.sum() - lost[0]) / np.where(left > 0, left, np.nan))


def horizon_of(truth: Floats) -> float:
    return float(np.quantile(truth[:, 0], FOLLOWED_SHARE))


def unos_concordance(truth: Floats, risk: NDArray[Any]) -> float | None:
    """Returns Uno's C, which weighs each event so that censoring does not bias the result."""
    right, pairs = _pairs_of_events(truth, risk)
    times = truth[truth[:, 1] == 1, 0]
    early = times < horizon_of(truth)
    weights = _still_followed(truth, times[early]) ** -2
    total = weights @ pairs[early]
    return float(weights @ right[early] / total) if total else None


def integrated_brier_score(truth: Floats, survival_at: SurvivalAt) -> float | None:
    """Returns the mean squared error of predicted survival, weighted for censoring (Graf 1999)."""
    times, events = truth[:, 0], truth[:, 1] == 1
    grid = np.linspace(times.min(), horizon_of(truth), BRIER_TIMES, endpoint=False)
    if not events.any() or grid[0] == grid[-1]:
        return None
    at_own_time, errors = _still_followed(truth, times), []
    for time, followed in zip(grid, _still_followed(truth, grid), strict=True):
        predicted, failed = survival_at(time), events & (times <= time)
        of_failed = (predicted[failed] ** 2 / at_own_time[failed]).sum()
        errors.append(of_failed + ((1 - predicted[times > time]) ** 2).sum() / followed)
    return float(np.trapezoid(errors, grid) / (grid[-1] - grid[0]) / len(times))


def survival_charts(truth: Floats, high: NDArray[np.bool_], survival_at: SurvivalAt) -> list[Chart]:
    """Makes Kaplan-Meier curves by risk group, and compares predicted with observed survival."""
    times, events = truth[:, 0], truth[:, 1] == 1
    if not events.any():
        return []
    groups = {name: own for name, own in (("low risk", ~high), ("high risk", high)) if own.any()}
    curves = [
        survival_curve(times[own], events[own], np.linspace(0, times[own].max(), MOST_POINTS), name)
        for name, own in groups.items()
    ]
    at_risk = {
        float(tick): [int((times[own] >= tick).sum()) for own in groups.values()]
        for tick in round_ticks(times.max())
    }
    moment = float(np.median(times[events]))
    predicted = survival_at(moment)
    alike = equal_groups(predicted, int(np.clip(events.sum() // 20, 2, 8)))
    seen = [survival_curve(times[own], events[own], np.array([moment])) for own in alike]
    lows, highs = np.hstack([curve.bounds for curve in seen if curve.bounds])
    means = np.array([predicted[own].mean() for own in alike])
    points = Series(means, np.hstack([curve.y for curve in seen]), "points", "", (lows, highs))
    return [
        Chart(
            "Kaplan-Meier curves",
            "time",
            "share without the event",
            curves,
            "A risk is high if it is above that of the training patients as a whole.",
            x_range=(0, times.max()),
            at_risk=at_risk,
        ),
        Chart(
            f"Calibration at time {moment:,.4g}",
            "predicted share without the event",
            "observed share",
            [points],
            "A point is one of several equally large groups, by predicted survival.",
            diagonal(),
        ),
    ]


def _places(truth: Floats) -> Counts:
    """Orders the samples by time. At one time, the events come before the censored."""
    return np.asarray(2 * np.unique(truth[:, 0], return_inverse=True)[1] + (truth[:, 1] != 1))


def _pairs_of_events(truth: Floats, risk: NDArray[Any]) -> tuple[Floats, Counts]:
    """Counts, for each event, the samples that outlived it with a lower risk, and all that did."""
    places, events = _places(truth), truth[:, 1] == 1
    ranks, latest_first = (
        np.unique(risk, return_inverse=True)[1],
        np.argsort(-places, kind="stable"),
    )
    later = np.searchsorted(-places[latest_first], -places[events])
    return _lower_among_first(ranks[latest_first], later, ranks[events]), later


def _lower_among_first(ranks: Counts, lengths: Counts, asked: Counts) -> Floats:
    """Counts, for each `asked`, how many of the first `lengths` of the `ranks` are lower.

    Those are a few blocks whose sizes are powers of two. Sorting within the blocks of each size
    answers for all at once, where all pairs would take n² steps.
    """
    lower, span = np.zeros(len(asked)), max(ranks.max(initial=0), asked.max(initial=0)) + 1
    for power in range(len(ranks).bit_length()):
        ordered = np.sort((np.arange(len(ranks)) >> power) * span + ranks)
        uses = (lengths >> power) % 2 == 1
        block = (lengths[uses] >> power) - 1
        sought = block * span + asked[uses]
        below = (ordered.searchsorted(sought, "left") + ordered.searchsorted(sought, "right")) / 2
        lower[uses] += below - (block << power)
    return lower


def _still_followed(truth: Floats, at: Floats) -> Floats:
    """Estimates the probability of not being censored up to these times, as Kaplan and Meier do."""
    moments, censored = np.unique(truth[truth[:, 1] != 1, 0], return_counts=True)
    later = len(truth) - np.sort(truth[:, 0]).searchsorted(moments, "right")
    shares = np.r_[1, np.cumprod(later / (later + censored))]
    return np.asarray(shares[moments.searchsorted(at, "right")])
