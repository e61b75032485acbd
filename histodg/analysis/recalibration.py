"""Adjusts class probabilities to new sites, from predictions at sites that were held out."""

from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from histodg.analysis.summaries import HALF_WEIGHT
from histodg.targets import Classes, Floats, Target
from histodg.targets.base import Predictions

if TYPE_CHECKING:
    import pandas as pd

SLOPES = 0.02, 10
"""The slope stays positive, so that recalibration never reverses a ranking."""
SLOPE_DEVIATION, OFFSET_DEVIATION = 1.0, 0.15
"""These are the deviations of the priors. A few sites' offsets say little of the next one's."""


class Recalibration(BaseModel):
    """Scales and shifts the logarithms of the probabilities, and says which class is the answer."""

    model_config = ConfigDict(frozen=True)

    slope: float
    offsets: tuple[float, ...]
    """These include the logarithms of the `shares`."""
    shares: tuple[float, ...]
    """This is each class's share of the samples that were fitted. The answer is the class whose
    probability exceeds its share by the largest factor, which gives the best balanced accuracy."""

    @classmethod
    def fit(
        cls,
        probabilities: Predictions,
        labels: NDArray[np.integer],
        sites: NDArray[np.integer],
        unbalanced: float = 0,
    ) -> Self:
        """Fits held-out predictions by a logistic model that starts from the classes' shares.

        The samples of a site share its luck, so a site counts for a limited number of them.
        `unbalanced` is the part of the methods whose probabilities hold those shares already.
        """
        from scipy.optimize import minimize  # slow, and most reports have no blend
        from scipy.special import log_softmax

        classes = probabilities.shape[1]
        counts = np.bincount(labels, minlength=classes) + 0.5
        shares = counts / counts.sum()
        logs = _logarithms(probabilities) - unbalanced * np.log(shares)
        weights = 1 / (1 + np.bincount(sites)[sites] / HALF_WEIGHT)
        # These logs take all classes to be equally common. Weighting the samples to match would
        # let the few of a rare class decide the slope, so their shares here are added instead.
        prior = np.log(np.bincount(labels, weights, classes) + 0.5)
        is_label = labels[:, None] == np.arange(classes)
        usual, deviations = (
            np.r_[1, np.zeros(classes)],
            np.r_[SLOPE_DEVIATION, [OFFSET_DEVIATION] * classes],
        )

        def objective(values: Floats) -> tuple[float, Floats]:
            adjusted = log_softmax(values[0] * logs + values[1:] + prior, 1)
            errors = weights[:, None] * (np.exp(adjusted) - is_label)
            z_scores = (values - usual) / deviations
            gradient = np.r_[(errors * logs).sum(), errors.sum(0)] + z_scores / deviations
            return float(z_scores @ z_scores / 2 - weights @ adjusted[is_label]), gradient

        bounds = [SLOPES, *[(None, None)] * classes]
        fitted = minimize(objective, usual, jac=True, bounds=bounds).x
        slope, offsets = fitted[0], fitted[1:]
        offsets += (1 - slope * unbalanced) * np.log(shares)
        return cls(slope=slope, offsets=tuple(offsets), shares=tuple(shares))

    def apply(self, probabilities: Predictions) -> Floats:
        from scipy.special import softmax

        return np.asarray(softmax(self.slope * _logarithms(probabilities) + self.offsets, 1))


def share_columns(target: Target) -> list[str]:
    """Names the columns in which a blend's predictions have the `shares` that were used."""
    return [f"share{label}" for label in range(len(target.stratum_names))]


def with_common_shares(rows: "pd.DataFrame", target: Target) -> tuple[Predictions, Target]:
    """Returns the predictions by which rows are ranked, and the target that gives their answers.

    A fold's probabilities start from the other folds' shares of the classes, which are lowest where
    its own are highest. That would rank the folds in reverse, as no saved model does. So they are
    all moved to their mean shares, which changes no answer. Other rows than a blend's stay.
    """
    predictions, columns = target.predictions(rows), share_columns(target)
    if not (isinstance(target, Classes) and columns[0] in rows):
        return predictions, target
    own = rows[columns].to_numpy(np.float64)
    common = own.mean(0)
    moved = predictions / own * common
    return moved / moved.sum(1, keepdims=True), replace(target, shares=tuple(common))


def _logarithms(probabilities: Predictions) -> Floats:
    return np.log(np.maximum(probabilities.astype(np.float64), 1e-30))
