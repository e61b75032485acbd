"""One model's scores on one set of cases, with intervals by the jackknife over patients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import stdtrit

from histodg.analysis.intervals import LEVEL, Interval
from histodg.analysis.jackknife import Counts, auroc_without_each, known_mean, ratio
from histodg.analysis.tallies import CALIBRATION_BINS, ClassTally, tally
from histodg.runs.predictions import score
from histodg.targets import Classes, Floats, Grades, Measure, Target
from histodg.targets.base import Predictions, Truth
from histodg.targets.classes import CLASS_MEASURES, recalls
from histodg.targets.grades import KAPPA

RATES = tuple(Measure(name=name, title=name) for name in ("sensitivity", "specificity"))
TITLES = {measure.name: measure.title for measure in (*CLASS_MEASURES.values(), *RATES)}
"""The titles of a classifier's measures, by their names."""
MOST_BLOCKS = 20
"""A measure that must be taken anew each time leaves patients out in this many blocks."""

CELLS_AT_ONCE = 250_000
"""How many cells of confusion matrices are held at a time, whatever the number of patients."""
FLOOR_DRAWS = 1000

Labels = NDArray[np.int64]
Probabilities = NDArray[np.floating]


def number_known_patients(groups: "pd.Series[str]") -> Labels:
    """Numbers each sample's patient from 0.

    All samples of unknown patients share one number, because they might all be one patient's.
    """
    return np.asarray(pd.factorize(groups, sort=True)[0], np.int64)


def effective_count(weights: Floats | Counts) -> float:
    """Returns Kish's count: one heavy patient among light ones is little more than one."""
    total = float(weights.sum())
    return total**2 / float(weights @ weights) if total else 0.0


def t_quantile(dof: float, level: float = (1 + LEVEL) / 2) -> float:
    return float(stdtrit(max(dof, 1), level))


def measures_of(target: Target) -> list[Measure]:
    """Lists what `score_cases` takes."""
    rates = RATES if isinstance(target, Classes) else ()
    return [*target.measures, *rates, *target.further_measures]


def link_interval(measure: Measure, value: float, variance: float, dof: float) -> Interval | None:
    """Returns Student's interval on the measure's link scale, or None if it would have no width."""
    if not (measure.lowest < value < measure.highest and variance > 0 and dof >= 1):
        return None
    half = t_quantile(dof) * variance**0.5 * measure.link_slope(value)
    return measure.unlink(measure.link(value) - half), measure.unlink(measure.link(value) + half)


class Support(NamedTuple):
    """How much evidence a measure rests on, in effective counts."""

    patients: float
    samples: float
    dof: float
    """The degrees of freedom of the jackknife's variance."""

    @classmethod
    def pooled(cls, patients: Labels) -> "Support":
        """Weighs all samples alike. `patients` has the patient of each."""
        count = effective_count(np.bincount(patients))
        return cls(count, len(patients), count - 1)

    @classmethod
    def by_class(cls, patients: Labels, labels: Labels) -> "Support":
        """Weighs all classes alike, so that the rarest class limits the evidence."""
        weights = 1 / np.bincount(labels)[labels]
        having = np.array(
            [effective_count(np.bincount(patients[labels == label])) for label in np.unique(labels)]
        )
        # Satterthwaite's rule, were each class's variance inverse to its number of patients. Below
        # 2, Student's quantile would far exceed what an exact interval needs for two patients.
        dof = (1 / having).sum() ** 2 / (1 / having**2 / np.maximum(having - 1, 1)).sum()
        count = effective_count(np.bincount(patients, weights))
        return cls(count, effective_count(weights), max(dof, 2))


class Jackknifed(NamedTuple):
    """A measure's value, and its value with each patient left out."""

    value: float
    """NaN where it is undefined."""
    without_each: Floats
    supports: tuple[Support, ...]
    """The ways to count its evidence. The interval is the widest that they give."""
    measure: Measure | None = None
    """It is given unless the value is a share of the samples, and has Wilson's interval."""

    @property
    def variance(self) -> float:
        return _variance(self.without_each)

    @property
    def dof(self) -> float:
        return min(support.dof for support in self.supports)

    @property
    def interval(self) -> Interval | None:
        """Wilson's interval, for as many independent samples as would have this variance.

        Unlike a symmetric interval, it has a width also at 100%, where each patient counts once.
        It is None where one patient holds all that the measure rests on.
        """
        if not self._has_variance():
            return None
        if self.measure:
            return link_interval(self.measure, self.value, self.variance, self.dof)
        value = self.value
        pull = max(map(self._pull, self.supports))
        centre = (value + pull / 2) / (1 + pull)
        half = float(np.sqrt(pull * value * (1 - value) + pull**2 / 4)) / (1 + pull)
        return max(centre - half, 0), min(centre + half, 1)

    def gain_over(self, other: "Jackknifed") -> tuple[float, Interval | None]:
        """Returns the difference from a measure of the same patients, and its interval."""
        gain = self.value - other.value
        if not (self._has_variance() and other._has_variance()):
            return gain, None
        # As in Agresti and Min's interval, a few cases that all change alike still leave doubt.
        doubt = 1 / (min(support.samples for support in self.supports) + 2) ** 2
        variance = _variance(self.without_each - other.without_each) + doubt
        half = t_quantile(self.dof) * variance**0.5
        return gain, (max(gain - half, -1), min(gain + half, 1))

    def _has_variance(self) -> bool:
        if np.isnan(self.value) or np.isnan(self.without_each).any():
            return False
        return all(support.patients > 1 for support in self.supports)

    def _pull(self, support: Support) -> float:
        """Returns z²/n of Wilson's formula."""
        spread, variance = self.value * (1 - self.value), self.variance
        count = support.patients
        if variance > 1e-12 and spread > 0:
            count = min(spread / variance, support.samples)
        if count > support.patients:
            # A few patients often lack the kind whose samples all fail together, so the variance
            # is pooled with one degree of freedom of such patients.
            weight = 1 / (1 + support.dof)
            count = 1 / ((1 - weight) / count + weight / support.patients)
        return t_quantile(support.dof) ** 2 / count


@dataclass(frozen=True)
class CaseScores:
    measures: dict[str, Jackknifed]
    """This maps each measure's name to its score."""
    confusion: Counts
    loss: float
    curves: ClassTally
    """The ROC and calibration curves, which no threshold changes."""
    calibration_floor: float | None
    """The calibration error that a perfectly calibrated model stays below, 19 times in 20, on
    so many cases. It is None with one patient, or where the patients are unknown."""

    @classmethod
    def of(
        cls,
        labels: Labels,
        probabilities: Probabilities,
        answers: Labels,
        patients: Labels,
        positive: int | None,
    ) -> "CaseScores":
        classes = probabilities.shape[1]
        cells = labels * classes + answers
        confusion = np.bincount(cells, minlength=classes**2).reshape(classes, classes)
        table = pd.DataFrame(probabilities).add_prefix("p")
        table = table.assign(domain="", key=table.index, group="all", label=labels)
        return cls(
            _class_measures(labels, probabilities, answers, patients, positive),
            confusion,
            score(labels, probabilities, positive).loss,
            tally(table, positive),
            _calibration_floor(labels, probabilities, patients),
        )


def score_cases(
    target: Target,
    truth: Truth,
    predictions: Predictions,
    patients: Labels,
    known: CaseScores | None = None,
) -> dict[str, Jackknifed]:
    """Takes each of `measures_of` any target, by its name. `patients` numbers them from 0.

    `known` is a classifier's scores on these cases, if the caller has taken them already.
    """
    if isinstance(target, Classes):
        if known:
            found = dict(known.measures)
        else:
            answers = target.called(predictions)
            found = _class_measures(truth, predictions, answers, patients, target.positive)
        support = Support.by_class(patients, truth)
        others: list[Measure] = [KAPPA] if isinstance(target, Grades) else []
    else:
        found, needed, others = {}, target.needed_stratum, list(target.measures)
        counted = patients if needed is None else patients[target.strata(truth) == needed]
        support = Support.pooled(counted)
    for measure in others:
        value = np.array(target.measure(measure.name, truth, predictions), float)
        without = target.without_each(measure.name, truth, predictions, patients)
        found[measure.name] = Jackknifed(float(value), without, (support,), measure)

    blocks = patients % MOST_BLOCKS
    rests = [blocks != block for block in np.unique(blocks)] if blocks.any() else []
    whole = target.further_scores(truth, predictions)
    each = [target.further_scores(truth[rest], predictions[rest]) for rest in rests]
    support = support._replace(dof=min(support.dof, len(rests) - 1))
    for measure in target.further_measures:
        values = np.array([scores[measure.name] for scores in (whole, *each)], float)
        found[measure.name] = Jackknifed(float(values[0]), values[1:], (support,), measure)
    return {measure.name: found[measure.name] for measure in measures_of(target)}


def mean_over_trials(trials: Sequence[Jackknifed]) -> Jackknifed:
    """Averages a measure over several models that were scored on the same cases."""
    without = np.mean([each.without_each for each in trials], 0)
    return trials[0]._replace(value=float(np.mean([t.value for t in trials])), without_each=without)


def _class_measures(
    labels: Labels,
    probabilities: Probabilities,
    answers: Labels,
    patients: Labels,
    positive: int | None,
) -> dict[str, Jackknifed]:
    classes = probabilities.shape[1]
    cells = labels * classes + answers
    confusion = np.bincount(cells, minlength=classes**2).reshape(classes, classes)
    values = _counted_measures(confusion, cells, patients, positive)
    values["auroc"] = _aurocs(labels, probabilities, patients, positive)
    supports = _supports(labels, answers, patients, positive)
    return {n: Jackknifed(float(values[n][0]), values[n][1:], supports[n]) for n in TITLES}


def _counted_measures(
    confusion: Counts, cells: Labels, patients: Labels, positive: int | None
) -> dict[str, Floats]:
    """Returns the measures of a confusion matrix: for all patients, and then without each."""
    count, step = patients.max() + 1, max(CELLS_AT_ONCE // confusion.size, 1)
    places = np.sort(patients * confusion.size + cells)
    parts = [_of_matrices(confusion[None], positive)]
    for first in range(0, count, step):
        start, stop = first * confusion.size, min(first + step, count) * confusion.size
        within = places[places.searchsorted(start) : places.searchsorted(stop)]
        own = np.bincount(within - start, minlength=stop - start).reshape(-1, *confusion.shape)
        parts.append(_of_matrices(confusion - own, positive))
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _of_matrices(matrices: Counts, positive: int | None) -> dict[str, Floats]:
    values = {
        str(name): measure.of_confusion(matrices, positive)
        for name, measure in CLASS_MEASURES.items()
        if not measure.needs_probabilities
    }
    values["sensitivity"], values["specificity"] = _rates(matrices, positive)
    return values


def _rates(matrices: Counts, positive: int | None) -> tuple[Floats, Floats]:
    """Returns sensitivity and specificity: the positive class's, or the classes' means."""
    found = recalls(matrices)
    if positive is not None:
        return found[:, positive], found[:, 1 - positive]
    truths = matrices.sum(2)
    false_alarms = matrices.sum(1) - np.diagonal(matrices, axis1=1, axis2=2)
    passed = 1 - ratio(false_alarms, truths.sum(1, keepdims=True) - truths)
    return known_mean(found), known_mean(np.where(truths > 0, passed, np.nan))


def _aurocs(
    labels: Labels, probabilities: Probabilities, patients: Labels, positive: int | None
) -> Floats:
    """Returns the AUROC of all patients, and then without each."""
    count = patients.max() + 1
    total, defined = np.zeros(count + 1), np.zeros(count + 1)
    for label in range(probabilities.shape[1]) if positive is None else [positive]:
        areas = np.append(
            *auroc_without_each(labels == label, probabilities[:, label], patients, count)
        )
        total += np.nan_to_num(areas)
        defined += ~np.isnan(areas)
    return ratio(total, defined)


def _supports(
    labels: Labels, answers: Labels, patients: Labels, positive: int | None
) -> dict[str, tuple[Support, ...]]:
    """Counts the evidence of each measure. With a rare class, most samples add little to it."""
    pooled, by_class = Support.pooled(patients), Support.by_class(patients, labels)
    supports: dict[str, tuple[Support, ...]] = dict.fromkeys(TITLES, (pooled, by_class))
    supports["accuracy"] = (pooled,)
    if positive is None:
        supports["specificity"] = (pooled,)
        return supports
    is_positive = labels == positive
    supports["sensitivity"] = (Support.pooled(patients[is_positive]),)
    supports["specificity"] = (Support.pooled(patients[~is_positive]),)
    # F1 ignores the true negatives.
    supports["f1"] += (Support.pooled(patients[is_positive | (answers == positive)]),)
    return supports


def _calibration_floor(
    labels: Labels, probabilities: Probabilities, patients: Labels
) -> float | None:
    """Simulates the calibration error that luck alone gives a perfectly calibrated model.

    It is done twice, and the larger counts: with every sample right by its own luck, which suits
    slides, and with a patient's samples erring together as much as they do here.
    """
    if not patients.any():
        return None
    random = np.random.default_rng(0)
    confidence = probabilities.max(1).astype(np.float64)
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    sizes, expected = np.bincount(bins), np.bincount(bins, confidence)
    chances = (expected / np.maximum(sizes, 1)).clip(0, 1)
    alone = random.binomial(sizes, chances, (FLOOR_DRAWS, len(sizes))) - expected

    gaps = np.zeros((patients.max() + 1, len(sizes)))
    np.add.at(gaps, (patients, bins), confidence - (probabilities.argmax(1) == labels))
    together = random.multivariate_normal(
        np.zeros(len(sizes)), gaps.T @ gaps, FLOOR_DRAWS, check_valid="ignore"
    )
    floor = max(np.quantile(np.abs(draws).sum(1), LEVEL) for draws in (alone, together))
    return min(float(floor) / len(labels), 1)


def _variance(without_each: Floats) -> float:
    return float(without_each.var() * (len(without_each) - 1)) if len(without_each) else np.nan
