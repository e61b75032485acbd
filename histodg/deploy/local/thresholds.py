"""Fits a temperature, and a threshold between two classes."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq, minimize_scalar
from scipy.special import betainc, betaincinv, expit, log_softmax, logit, ndtr

from histodg.analysis.case_scores import Labels
from histodg.analysis.intervals import LEVEL, Interval
from histodg.targets import Floats

CUTS = 201
TEMPERATURES = (0.05, 100.0)

Mask = NDArray[np.bool_]


def fit_temperature(logits: Floats, labels: Labels) -> float:
    """Returns the temperature of least cross-entropy.

    As in Platt's method, the labels are softened by one doubtful case a class. Otherwise a few
    cases that are all answered rightly would make the model certain.
    """
    count, classes = logits.shape
    rows = np.arange(count)

    def loss(logarithm: float) -> float:
        logs = log_softmax(logits / math.exp(logarithm), 1)
        return float(-(count * logs[rows, labels].sum() + logs.sum()) / (count + classes))

    return math.exp(minimize_scalar(loss, bounds=np.log(TEMPERATURES), method="bounded").x)


def balanced_threshold(scores: Floats, is_positive: Mask) -> float:
    """Returns the probability that gives the best balanced accuracy.

    Both classes are smoothed by Silverman's rule, as the best cut of a few cases is mostly luck.
    """
    odds = logit(scores.clip(1e-15, 1 - 1e-15))
    cuts = np.linspace(odds.min(), odds.max(), CUTS)

    def share_below(side: Floats) -> Floats:
        width = max(1.06 * side.std() * len(side) ** -0.2, 1e-6)
        return np.array([ndtr((cut - side) / width).mean() for cut in cuts])

    gains = share_below(odds[~is_positive]) - share_below(odds[is_positive])
    best = cuts[gains >= gains.max() - 1e-9]
    return float(expit(best[len(best) // 2]))


def sensitive_threshold(
    scores: Floats, is_positive: Mask, patients: Labels, target: float
) -> float:
    """Returns the highest probability whose sensitivity reaches `target` with 95% confidence.

    Each patient counts once, since a model may miss all of a patient's patches together. With one
    sample a patient, this is Wilks's tolerance limit. With too few patients, it misses nothing.
    """
    weights, count = _equal_weights(patients[is_positive])
    order = np.argsort(scores[is_positive], kind="stable")
    missed = weights[order].cumsum().searchsorted(_allowed_misses(count, target), "right")
    lowest_found = scores[is_positive][order[missed]]
    return float((scores[scores < lowest_found].max(initial=0) + lowest_found) / 2)


def sensitivity_interval(found: Mask, patients: Labels) -> Interval:
    """Returns Clopper and Pearson's interval over patients, each end of which holds in 95%.

    `found` tells of each positive sample whether it was called positive.
    """
    weights, count = _equal_weights(patients)
    missed = float(weights[~found].sum())
    low = betaincinv(count - missed, missed + 1, 1 - LEVEL)
    high = betaincinv(count - missed + 1, missed, LEVEL) if missed else 1
    return float(low), float(high)


def patients_needed(sensitivity: float) -> int:
    """Returns how many positive patients show this sensitivity, if none of them is missed."""
    return math.ceil(math.log(1 - LEVEL) / math.log(sensitivity))


def best_sensitivity(patients: int) -> float:
    """Returns the highest sensitivity that so many positive patients can show."""
    return float((1 - LEVEL) ** (1 / patients))


def _equal_weights(patients: Labels) -> tuple[Floats, int]:
    """Returns weights that add up to 1 for each patient, and the number of patients."""
    sizes = np.bincount(patients)
    return 1 / sizes[patients], int(np.count_nonzero(sizes))


def _allowed_misses(patients: int, target: float) -> float:
    """Returns the misses, in patients, at which the interval's low end falls to the target."""

    def excess_risk(missed: float) -> float:
        return float(betainc(patients - missed, missed + 1, target)) - (1 - LEVEL)

    if excess_risk(0) >= 0:
        return 0
    return float(brentq(excess_risk, 0, patients - 1e-9))
