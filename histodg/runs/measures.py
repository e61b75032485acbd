"""What a score is: each measure, its title and its chance level.

`positive` is the label of the positive class, or None where a measure averages over the classes.
A confusion matrix has a row for each true class and a column for each answer. A measure that is
undefined, as F1 is without a positive sample, is None; in arrays it is NaN.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from histodg.config import Metric

Floats = NDArray[np.float64]
Labels = NDArray[np.integer]
Probabilities = NDArray[np.floating]


def confusion_of(labels: Labels, probabilities: Probabilities) -> NDArray[np.int64]:
    classes = probabilities.shape[1]
    cells = labels.astype(np.int64) * classes + probabilities.argmax(1)
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def recalls(confusion: ArrayLike) -> Floats:
    """Gives the recall of each class, in the last axis."""
    counts = np.asarray(confusion)
    return _ratio(_hits(counts), counts.sum(-1))


def mean_defined(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def _hits(confusion: NDArray[Any]) -> NDArray[Any]:
    return np.diagonal(confusion, axis1=-2, axis2=-1)


def _ratio(part: ArrayLike, whole: ArrayLike) -> Floats:
    with np.errstate(invalid="ignore"):
        return np.asarray(np.divide(part, whole))


def _class_mean(values: Floats) -> Floats:
    return _ratio(np.nansum(values, -1), np.isfinite(values).sum(-1))


def _accuracy(confusion: NDArray[Any], positive: int | None) -> Floats:
    return _ratio(_hits(confusion).sum(-1), confusion.sum((-2, -1)))


def _balanced_accuracy(confusion: NDArray[Any], positive: int | None) -> Floats:
    """Gives the mean recall of the classes present."""
    return _class_mean(recalls(confusion))


def _f1(confusion: NDArray[Any], positive: int | None) -> Floats:
    """Gives the positive class's F1, or else the mean over the classes present or predicted."""
    present = confusion.sum(-1)
    by_class = _ratio(2 * _hits(confusion), present + confusion.sum(-2))
    if positive is None:
        return _class_mean(by_class)
    return np.where(present[..., positive] > 0, by_class[..., positive], np.nan)


def _auroc_of_answers(confusion: NDArray[Any], positive: int | None) -> Floats:
    """Gives the AUROC of answers without probabilities, whose curve has one corner."""
    present = confusion.sum(-1)
    false_alarms = confusion.sum(-2) - _hits(confusion)
    others = present.sum(-1, keepdims=True) - present
    by_class = (recalls(confusion) + 1 - _ratio(false_alarms, others)) / 2
    return _class_mean(by_class) if positive is None else by_class[..., positive]


def _auroc(labels: Labels, probabilities: Probabilities, positive: int | None) -> float | None:
    """Gives the positive class's AUROC, or else the mean of each present class against the rest."""
    classes = range(probabilities.shape[1]) if positive is None else [positive]
    return mean_defined(_area(labels == label, probabilities[:, label]) for label in classes)


def _area(is_positive: NDArray[np.bool_], scores: Probabilities) -> float | None:
    """Gives the share of (positive, negative) pairs in the right order. A tie counts half."""
    positives, negatives = np.sort(scores[is_positive]), np.sort(scores[~is_positive])
    if not (pairs := len(positives) * len(negatives)):
        return None
    below, not_above = (negatives.searchsorted(positives, side).sum() for side in ("left", "right"))
    return float((below + not_above) / (2 * pairs))


def defined(value: Floats) -> float | None:
    return None if np.isnan(value) else float(value)


@dataclass(frozen=True)
class Measure:
    """A way to score predictions."""

    name: Metric
    title: str
    """Its name within a sentence."""
    _of_counts: Callable[[NDArray[Any], int | None], Floats]
    _of_ranking: Callable[[Labels, Probabilities, int | None], float | None] | None = None

    @property
    def needs_probabilities(self) -> bool:
        """Whether a confusion matrix is not enough to give a model's score."""
        return self._of_ranking is not None

    def of(
        self, labels: Labels, probabilities: Probabilities, positive: int | None
    ) -> float | None:
        if self._of_ranking:
            return self._of_ranking(labels, probabilities, positive)
        return defined(self._of_counts(confusion_of(labels, probabilities), positive))

    def of_confusion(self, confusion: ArrayLike, positive: int | None) -> Floats:
        """Scores the matrices in the last two axes. See `needs_probabilities`."""
        return self._of_counts(np.asarray(confusion), positive)

    def of_constants(self, counts: ArrayLike, positive: int | None) -> Floats:
        """Scores always answering each class, from the number of samples in each."""
        sizes = np.asarray(counts)
        return self._of_counts(sizes[None, :, None] * np.eye(len(sizes))[:, None, :], positive)

    def chance(self, counts: ArrayLike, positive: int | None) -> float | None:
        """Gives the score of the best constant answer on one domain."""
        return defined(self.of_constants(counts, positive).max())


MEASURES: Mapping[Metric, Measure] = {
    measure.name: measure
    for measure in (
        Measure("accuracy", "accuracy", _accuracy),
        Measure("f1", "F1", _f1),
        Measure("balanced_accuracy", "balanced accuracy", _balanced_accuracy),
        Measure("auroc", "AUROC", _auroc_of_answers, _auroc),
    )
}
