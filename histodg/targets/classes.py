"""A class as the target: cross-entropy, probabilities, and the measures of a classifier.

`positive` is the label of the positive class, or None where a measure averages over the classes.
A confusion matrix has a row for each true class and a column for each answer.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from histodg._util.wording import listing
from histodg.errors import unknown
from histodg.targets.base import Described, Target, Tensor, register_target
from histodg.targets.curves import Chart, risk_charts
from histodg.targets.measures import Floats, Measure, defined, mean_defined
from histodg.targets.risk_scores import RISK_MEASURES, risk_scores

if TYPE_CHECKING:
    import pandas as pd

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


@dataclass(frozen=True, kw_only=True)
class ClassMeasure(Measure):
    """A measure of a classifier, which a confusion matrix or the probabilities give."""

    from_counts: Callable[[NDArray[Any], int | None], Floats]
    from_ranking: Callable[[Labels, Probabilities, int | None], float | None] | None = None

    @property
    def needs_probabilities(self) -> bool:
        """Whether a confusion matrix is not enough to give a model's score."""
        return self.from_ranking is not None

    def of(
        self, labels: Labels, probabilities: Probabilities, positive: int | None
    ) -> float | None:
        if self.from_ranking:
            return self.from_ranking(labels, probabilities, positive)
        return defined(self.from_counts(confusion_of(labels, probabilities), positive))

    def of_confusion(self, confusion: ArrayLike, positive: int | None) -> Floats:
        """Scores the matrices in the last two axes. See `needs_probabilities`."""
        return self.from_counts(np.asarray(confusion), positive)

    def of_constants(self, counts: ArrayLike, positive: int | None) -> Floats:
        """Scores always answering each class, from the number of samples in each."""
        sizes = np.asarray(counts)
        return self.from_counts(sizes[None, :, None] * np.eye(len(sizes))[:, None, :], positive)

    def chance(self, counts: ArrayLike, positive: int | None) -> float | None:
        """Gives the score of the best constant answer on one domain."""
        return defined(self.of_constants(counts, positive).max())


CLASS_MEASURES: Mapping[str, ClassMeasure] = {
    measure.name: measure
    for measure in (
        ClassMeasure(name="accuracy", title="accuracy", from_counts=_accuracy),
        ClassMeasure(name="f1", title="F1", from_counts=_f1),
        ClassMeasure(
            name="balanced_accuracy", title="balanced accuracy", from_counts=_balanced_accuracy
        ),
        ClassMeasure(
            name="auroc",
            title="AUROC",
            chance_level=0.5,
            from_counts=_auroc_of_answers,
            from_ranking=_auroc,
        ),
    )
}


@register_target
@dataclass(frozen=True)
class Classes(Target):
    """Each sample is of one class. The index holds the class's place among `names`."""

    kind: ClassVar[str] = "classes"
    measures: ClassVar[Sequence[ClassMeasure]] = tuple(CLASS_MEASURES.values())
    default_measures: ClassVar[Sequence[str]] = ("f1", "accuracy")
    has_class_logits: ClassVar[bool] = True
    loss_title: ClassVar[str] = "cross-entropy"
    probe_title: ClassVar[str] = "class-weighted logistic"
    further_measures: ClassVar[Sequence[Measure]] = RISK_MEASURES

    names: Sequence[str]
    positive: int | None
    threshold: float | None = None
    """The least probability that a calibrated model calls positive."""
    shares: Sequence[float] | None = None
    """Without a threshold, the answer is the class whose probability most exceeds its share."""

    @classmethod
    def of(cls, described: Described) -> Self:
        names, positive = described.classes, described.positive
        return cls(names, None if positive is None else names.index(positive))

    def encode(self, label: str) -> tuple[float, ...]:
        if label not in self.names:
            raise unknown("class", label, self.names)
        return (self.names.index(label),)

    def truth(self, samples: "pd.DataFrame") -> NDArray[np.int64]:
        return np.asarray(samples["label"].to_numpy(np.int64))

    def strata(self, truth: Labels) -> NDArray[np.int64]:
        return np.asarray(truth, np.int64)

    @property
    def stratum_names(self) -> list[str]:
        return list(self.names)

    @property
    def description(self) -> str:
        if self.positive is None:
            return "scores are averaged over the classes"
        return f"positive class {self.names[self.positive]}"

    @property
    def task(self) -> str:
        if self.positive is None:
            return f"to tell {listing(self.names, 6)} apart"
        return f"to tell {self.names[self.positive]} from {self.names[1 - self.positive]}"

    @property
    def width(self) -> int:
        return len(self.names)

    def losses(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """Returns each sample's cross-entropy."""
        return -outputs.log_softmax(-1).gather(-1, truth.unsqueeze(-1)).squeeze(-1)

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    @property
    def prediction_columns(self) -> list[str]:
        return [f"p{label}" for label in range(len(self.names))]

    def called(self, predictions: Probabilities) -> NDArray[np.int64]:
        """Returns each row's class: by the threshold or the shares, or else the most probable."""
        if self.threshold is None or self.positive is None:
            return np.asarray((predictions / self.shares if self.shares else predictions).argmax(1))
        is_positive = predictions[:, self.positive] >= self.threshold
        return np.where(is_positive, self.positive, 1 - self.positive)

    def answers(self, predictions: Probabilities) -> dict[str, Any]:
        """Returns the class that is called, and each class's probability."""
        each = {f"p_{name}": predictions[:, label] for label, name in enumerate(self.names)}
        return {"prediction": [self.names[label] for label in self.called(predictions)], **each}

    def truth_columns(self, truth: Labels) -> dict[str, Any]:
        return {"label": np.array(self.names)[truth]}

    def effective_size(self, name: str, counts: NDArray[np.integer]) -> float:
        """Counts as many samples as would say as much if the classes were equally common."""
        if name == "accuracy":
            return float(counts.sum())
        present = counts[counts > 0]
        return float(len(present) ** 2 / (1 / present).sum()) if len(present) > 1 else 0.0

    def further_scores(self, truth: Labels, predictions: Probabilities) -> dict[str, float | None]:
        """Scores the positive class, or else averages over the classes that are present."""
        called = self.called(predictions)
        each = [
            risk_scores(truth == label, predictions[:, label], called == label)
            for label in self._reported(truth)
        ]
        return {m.name: mean_defined(scores[m.name] for scores in each) for m in RISK_MEASURES}

    def charts(self, truth: Labels, predictions: Probabilities) -> list[Chart]:
        return risk_charts(
            [(self.names[n], truth == n, predictions[:, n]) for n in self._reported(truth)]
        )

    def _reported(self, truth: Labels) -> list[int]:
        return np.unique(truth).tolist() if self.positive is None else [self.positive]

    def measure(self, name: str, truth: Labels, predictions: Probabilities) -> float | None:
        if not (measure := self.class_measure(name)).needs_probabilities:
            predictions = np.eye(len(self.names))[self.called(predictions)]
        return measure.of(truth, predictions, self.positive)

    def without_each(
        self, name: str, truth: Labels, predictions: Probabilities, groups: NDArray[np.integer]
    ) -> Floats:
        if (measure := self.class_measure(name)).needs_probabilities:
            return super().without_each(name, truth, predictions, groups)
        by_group = np.zeros((groups.max() + 1, len(self.names), len(self.names)), np.int64)
        np.add.at(by_group, (groups, truth, self.called(predictions)), 1)
        return measure.of_confusion(by_group.sum(0) - by_group, self.positive)

    def class_measure(self, name: str) -> ClassMeasure:
        (measure,) = (measure for measure in self.measures if measure.name == name)
        return measure

    def mean_loss(self, truth: Labels, predictions: Probabilities) -> float:
        return _cross_entropy(truth, predictions)

    def score(self, truth: Labels, predictions: Probabilities) -> dict[str, Any]:
        return self.score_each([(truth, predictions)])[0]

    def score_each(self, predicted: Sequence[tuple[Labels, Probabilities]]) -> list[dict[str, Any]]:
        """Scores all confusion matrices at once, at little more than the cost of one."""
        matrices = np.array([confusion_of(*pair) for pair in predicted])
        scores: list[dict[str, Any]] = [
            {"loss": _cross_entropy(*pair), "confusion": matrix.tolist()}
            for pair, matrix in zip(predicted, matrices, strict=True)
        ]
        for measure in self.measures:
            if measure.needs_probabilities:
                values = [measure.of(*pair, self.positive) for pair in predicted]
            else:
                values = [defined(value) for value in measure.of_confusion(matrices, self.positive)]
            for fields, value in zip(scores, values, strict=True):
                fields[measure.name] = value
        return scores


def _cross_entropy(labels: Labels, probabilities: Probabilities) -> float:
    likelihood = probabilities[np.arange(len(labels)), labels].astype(np.float64)
    return float(-np.log(np.maximum(likelihood, 1e-30)).mean())
