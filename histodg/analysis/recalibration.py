"""Adjusts class probabilities to new sites, from predictions at sites that were held out."""

from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from histodg.analysis.summaries import HALF_WEIGHT
from histodg.targets import Floats
from histodg.targets.base import Predictions

SLOPES = 0.02, 10
"""The slope stays positive, so that recalibration never reverses a ranking."""
SLOPE_DOUBT, OFFSET_DOUBT = 1.0, 0.15
"""These are the deviations of the priors. A few sites' offsets say little of the next one's."""


class Recalibration(BaseModel):
    """Scales and shifts the logarithms of the probabilities, and says which class is the answer."""

    model_config = ConfigDict(frozen=True)

    slope: float
    offsets: tuple[float, ...]
    """These include the logarithms of the `shares`."""
    shares: tuple[float, ...]
    """This is each class's share of the cohort. The answer is the class whose probability exceeds
    its share by the largest factor, which gives the best balanced accuracy."""

    @classmethod
    def fit(
        cls,
        probabilities: Predictions,
        labels: NDArray[np.integer],
        sites: NDArray[np.integer],
        shares: Floats,
    ) -> Self:
        """Fits held-out predictions by a logistic model that starts from the classes' shares.

        The samples of a site share its luck, so a site counts for a limited number of them.
        """
        from scipy.optimize import minimize  # slow, and most reports have no blend
        from scipy.special import log_softmax

        logs, classes = _logarithms(probabilities), probabilities.shape[1]
        weights = 1 / (1 + np.bincount(sites)[sites] / HALF_WEIGHT)
        # The methods take all classes to be equally common. Weighting the samples to match would
        # let the few of a rare class decide the slope, so their shares here are added instead.
        prior = np.log(np.bincount(labels, weights, classes) + 0.5)
        is_label = labels[:, None] == np.arange(classes)
        usual, doubt = np.r_[1, np.zeros(classes)], np.r_[SLOPE_DOUBT, [OFFSET_DOUBT] * classes]

        def surprise(values: Floats) -> tuple[float, Floats]:
            adjusted = log_softmax(values[0] * logs + values[1:] + prior, 1)
            errors = weights[:, None] * (np.exp(adjusted) - is_label)
            strain = (values - usual) / doubt
            gradient = np.r_[(errors * logs).sum(), errors.sum(0)] + strain / doubt
            return float(strain @ strain / 2 - weights @ adjusted[is_label]), gradient

        bounds = [SLOPES, *[(None, None)] * classes]
        slope, *offsets = minimize(surprise, usual, jac=True, bounds=bounds).x
        return cls(slope=slope, offsets=tuple(offsets + np.log(shares)), shares=tuple(shares))

    def apply(self, probabilities: Predictions) -> Floats:
        from scipy.special import softmax

        return np.asarray(softmax(self.slope * _logarithms(probabilities) + self.offsets, 1))


def _logarithms(probabilities: Predictions) -> Floats:
    return np.log(np.maximum(probabilities.astype(np.float64), 1e-30))
