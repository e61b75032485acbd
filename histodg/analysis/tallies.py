"""One checkpoint's predictions on one domain, reduced to what the statistics and figures need."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from histodg.analysis.jackknife import (
    Counts,
    auroc_without_each,
    constant_without_each,
    counted_without_each,
    known_mean,
    ratio,
)
from histodg.analysis.recalibration import with_common_shares
from histodg.config import Metric
from histodg.targets import Classes, Floats, Target
from histodg.targets.classes import CLASS_MEASURES
from histodg.targets.classes import recalls as class_recalls
from histodg.targets.grades import KAPPA

if TYPE_CHECKING:
    import pandas as pd

CALIBRATION_BINS = 15
ROC_GRID = np.linspace(0, 1, 101)
"""The false-positive rates at which a ROC curve is kept."""
STAND_IN_GROUPS = 200
"""Patches of unknown group are dealt into this many, which is as good as one group each."""

PROFILE_MEASURES = ("AUROC", "sensitivity", "specificity", "balanced accuracy", "calibration error")
_OF_CLASSES = {**CLASS_MEASURES, KAPPA.name: KAPPA}
_JACKKNIFED = sorted(_OF_CLASSES)


@dataclass(frozen=True)
class Tally(ABC):
    """A summary of predictions that grows only with the groups. What is undefined is NaN."""

    checksum: int
    """It tells which samples these are, with their labels, in whatever order."""
    ungrouped: int
    """The number of patches whose group is unknown."""
    mixed: int
    """The number of known groups that have samples of several classes."""
    groups: NDArray[np.uint64]
    """A hash of each group's name."""
    class_sizes: Counts
    """The number of samples, as groups × the target's strata."""

    @abstractmethod
    def score(self, metric: Metric) -> float: ...

    @abstractmethod
    def without_each(self, metric: Metric) -> Floats:
        """Gives the score with each group left out."""

    @abstractmethod
    def constant_without_each(self, metric: Metric, answer: int) -> Floats:
        """Gives a constant answer's score with each group left out. `answer` is its class."""

    @property
    def sizes(self) -> Counts:
        """The number of samples in each group."""
        return np.asarray(self.class_sizes.sum(1))

    def variance(self, metric: Metric) -> float:
        """Gives the jackknife's variance of the score, or NaN if a group cannot be left out."""
        return float(self.without_each(metric).var() * (len(self.groups) - 1))


@dataclass(frozen=True)
class ValueTally(Tally):
    """The tally of a target without classes. Each array has a row for each of its measures."""

    names: tuple[str, ...]
    scores: Floats
    jackknife: Floats
    constant_jackknife: Floats

    def score(self, metric: Metric) -> float:
        return float(self.scores[self.names.index(metric)])

    def without_each(self, metric: Metric) -> Floats:
        return np.asarray(self.jackknife[self.names.index(metric)])

    def constant_without_each(self, metric: Metric, answer: int) -> Floats:
        return np.asarray(self.constant_jackknife[self.names.index(metric)])


@dataclass(frozen=True)
class ClassTally(Tally):
    """The tally of classes or of grades."""

    positive: int | None
    jackknife: Floats
    """The score without each group, as measures × groups."""
    confusion: Counts
    """A row for each true class, and a column for each answer."""
    aurocs: Floats
    """The AUROC of each class against the rest."""
    roc: Floats
    """Classes × `ROC_GRID`: the sensitivity of each class against the rest."""
    calibration: Floats
    """Each bin of the top probability has its samples, their summed probability and their hits."""

    def score(self, metric: Metric) -> float:
        if metric == "auroc":
            return self._reported(self.aurocs)
        return float(_OF_CLASSES[metric].of_confusion(self.confusion, self.positive))

    def without_each(self, metric: Metric) -> Floats:
        return np.asarray(self.jackknife[_JACKKNIFED.index(metric)])

    def constant_without_each(self, metric: Metric, answer: int) -> Floats:
        return constant_without_each(_OF_CLASSES[metric], self.class_sizes, answer, self.positive)

    @property
    def recalls(self) -> Floats:
        return class_recalls(self.confusion)

    @property
    def calibration_error(self) -> float:
        patches, confidence, hits = self.calibration
        return float(np.abs(confidence - hits).sum() / patches.sum())

    @property
    def measures(self) -> dict[str, float]:
        """The value of each of `PROFILE_MEASURES`, by its name."""
        truths = self.confusion.sum(1)
        false_alarms = self.confusion.sum(0) - self.confusion.diagonal()
        specificities = 1 - ratio(false_alarms, truths.sum() - truths)
        if self.positive is None:
            specificities[truths == 0] = np.nan
        values = (
            self.score("auroc"),
            self._reported(self.recalls),
            self._reported(specificities),
            self.score("balanced_accuracy"),
            self.calibration_error,
        )
        return dict(zip(PROFILE_MEASURES, values, strict=True))

    def _reported(self, by_class: Floats) -> float:
        return float(known_mean(by_class) if self.positive is None else by_class[self.positive])


def tally_of(table: "pd.DataFrame", target: Target, *, by_group: bool = False) -> Tally:
    """Sums up rows of a predictions file. With `by_group`, a patient counts as one sample."""
    # A report whose tallies are all cached need not load pandas.
    from pandas.util import hash_array

    from histodg.analysis import pooled_predictions

    hashes = _hashes([table[name].astype(str).to_numpy(object) for name in ("domain", "key")])
    truth = target.truth(table)
    labelled = _hashes([hashes, *truth.reshape(len(truth), -1).T])
    # Hashed once more, or two samples that swapped their labels would give the same sum.
    checksum = np.bitwise_xor.reduce(hash_array(labelled))
    if by_group:
        table = pooled_predictions.by_group(table.assign(hash=hashes), target)
        hashes, truth = table["hash"].to_numpy(), target.truth(table)
    names = table["group"].astype(str).to_numpy(object, copy=True)
    if (unknown := names == "").any():
        # No real group starts with a tab, and stand-ins of two domains must not count as one.
        stand_ins = [f"\t{table['domain'].iloc[0]}/{number}" for number in range(STAND_IN_GROUPS)]
        names[unknown] = np.array(stand_ins, object)[hashes[unknown] % STAND_IN_GROUPS]
    groups, codes = np.unique(hash_array(names, categorize=False), return_inverse=True)

    sizes = np.zeros((len(groups), len(target.stratum_names)), np.int64)
    np.add.at(sizes, (codes, target.strata(truth)), 1)
    several = np.flatnonzero((sizes > 0).sum(1) > 1)
    shared: dict[str, Any] = {
        "checksum": int(checksum >> 1),
        "ungrouped": int(unknown.sum()),
        "mixed": int(np.isin(several, codes[~unknown]).sum()),
        "groups": groups,
        "class_sizes": sizes,
    }
    predictions, target = with_common_shares(table, target)
    if isinstance(target, Classes):
        shared["calibration"] = _calibration(truth, target.predictions(table))
        return _class_tally(truth, predictions, codes, target, shared)
    measures = tuple(measure.name for measure in target.measures)
    own, constant = (
        np.array([target.without_each(name, truth, answers, codes) for name in measures])
        for answers in (predictions, target.constant(len(truth)))
    )
    scores = np.array([target.measure(name, truth, predictions) for name in measures], float)
    return ValueTally(
        **shared, names=measures, scores=scores, jackknife=own, constant_jackknife=constant
    )


def _hashes(columns: list[NDArray[Any]]) -> NDArray[np.uint64]:
    """Hashes each row of these columns."""
    from pandas.util import hash_array

    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashes = hash_array(hashes) ^ hash_array(np.ascontiguousarray(column), categorize=False)
    return hashes


def tally(table: "pd.DataFrame", positive: int | None) -> ClassTally:
    """Sums up a classifier's rows, whatever its classes are called."""
    found = tally_of(table, Classes(list(table.filter(regex=r"^p\d+$")), positive))
    assert isinstance(found, ClassTally)
    return found


def _class_tally(
    labels: Counts,
    probabilities: NDArray[np.floating],
    codes: Counts,
    target: Classes,
    shared: dict[str, Any],
) -> ClassTally:
    groups, positive = shared["groups"], target.positive
    classes, predicted = probabilities.shape[1], target.called(probabilities)
    cells = (codes * classes + labels) * classes + predicted
    counts = np.bincount(cells, minlength=len(groups) * classes**2).reshape(-1, classes, classes)
    against_rest = [(labels == label, probabilities[:, label]) for label in range(classes)]
    aurocs, without = zip(
        *(auroc_without_each(*one, codes, len(groups)) for one in against_rest), strict=True
    )
    ranked = known_mean(np.array(without), 0) if positive is None else without[positive]
    each = [_OF_CLASSES[metric] for metric in _JACKKNIFED]
    own = [
        ranked if one.name == "auroc" else counted_without_each(one, counts, positive)
        for one in each
    ]
    return ClassTally(
        **shared,
        positive=positive,
        jackknife=np.array(own),
        confusion=counts.sum(0),
        aurocs=np.array(aurocs),
        roc=np.array([_roc(*one) for one in against_rest]),
    )


def _calibration(labels: Counts, probabilities: NDArray[np.floating]) -> Floats:
    right = probabilities.argmax(1) == labels
    confidence = probabilities.max(1).astype(np.float64)
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    sums = [np.bincount(bins, what, CALIBRATION_BINS) for what in (None, confidence, right)]
    return np.array(sums, float)


def _roc(truth: NDArray[np.bool_], values: NDArray[np.floating]) -> Floats:
    if truth.all() or not truth.any():
        return np.full(len(ROC_GRID), np.nan)
    distinct, ranks = np.unique(-values, return_inverse=True)
    false, true = (
        np.append(0, np.bincount(ranks[side], minlength=len(distinct)).cumsum()) / side.sum()
        for side in (~truth, truth)
    )
    # Where the curve rises straight up, this takes its top.
    return np.asarray(np.interp(ROC_GRID + 1e-12, false, true))
