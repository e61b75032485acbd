"""A domain's scores with each of its groups (slides or patients) left out in turn.

No score is computed again from the patches. Each is found from what the group added to the total,
so many groups cost no more than few. A score that is undefined is NaN.
"""

import numpy as np
from numpy.typing import NDArray

from histodg.targets import Floats
from histodg.targets.classes import ClassMeasure

Counts = NDArray[np.int64]


def ratio(above: Floats | Counts, below: Floats | Counts) -> Floats:
    return np.asarray(above / np.where(below > 0, below, np.nan))


def known_mean(values: Floats, axis: int = -1) -> Floats:
    """Averages the values that are not NaN. Unlike `np.nanmean`, it is silent if there is none."""
    return ratio(np.nansum(values, axis), (~np.isnan(values)).sum(axis))


def counted_without_each(measure: ClassMeasure, by_group: Counts, positive: int | None) -> Floats:
    """Scores without each group, from the groups' confusion matrices in the last three axes."""
    return measure.of_confusion(by_group.sum(-3, keepdims=True) - by_group, positive)


def constant_without_each(
    measure: ClassMeasure, class_sizes: Counts, answer: int, positive: int | None
) -> Floats:
    """Scores a constant answer without each group, from a table of groups × classes."""
    confusions = class_sizes[:, :, None] * (np.arange(class_sizes.shape[1]) == answer)
    return counted_without_each(measure, confusions, positive)


def auroc_without_each(
    truth: NDArray[np.bool_], values: NDArray[np.floating], groups: Counts, group_count: int
) -> tuple[float, Floats]:
    """Computes AUROC, and its value without each group. `groups` numbers the groups from 0.

    AUROC is the share of pairs of a positive and a negative patch that are in the right order. A
    group takes with it the pairs of its positives and those of its negatives, which overlap in the
    pairs that lie within it.
    """
    distinct, ranks = np.unique(values, return_inverse=True)
    of_positives, of_negatives = groups[truth], groups[~truth]

    def lower(among: Counts, asked: Counts) -> Floats:
        tied = np.bincount(among, minlength=len(distinct))
        return np.asarray((tied.cumsum() - tied / 2)[asked])

    by_positive = lower(ranks[~truth], ranks[truth])
    by_negative = len(of_positives) - lower(ranks[truth], ranks[~truth])
    positives = np.bincount(of_positives, minlength=group_count)
    negatives = np.bincount(of_negatives, minlength=group_count)

    # In the order of group and then value, a group's negatives lie together.
    places = groups * len(distinct) + ranks
    ordered, asked = np.sort(places[~truth]), np.sort(places[truth])
    before = (ordered.searchsorted(asked, "left") + ordered.searchsorted(asked, "right")) / 2
    within = np.bincount(asked // len(distinct), before, group_count)
    within = within - positives * (negatives.cumsum() - negatives)

    right = by_positive.sum()
    lost = np.bincount(of_positives, by_positive, group_count) - within
    lost = lost + np.bincount(of_negatives, by_negative, group_count)
    pairs_left = (positives.sum() - positives) * (negatives.sum() - negatives)
    return float(ratio(right, positives.sum() * negatives.sum())), ratio(right - lost, pairs_left)
