"""An estimated variance, with the degrees of freedom that say how well it is known."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from histodg.targets import Floats

LEVEL = 0.95

Rows = NDArray[np.intp]


@dataclass(frozen=True)
class Variance:
    """Holds the variances of several estimates. Noise that was not measured has 0 in both."""

    value: Floats
    dof: Floats

    def __add__(self, other: "Variance") -> "Variance":
        """Adds independent parts, with the degrees of freedom of Satterthwaite's rule."""
        variance = self.value + other.value
        doubt = sum(part.value**2 / np.maximum(part.dof, 1) for part in (self, other))
        most = self.dof + other.dof
        dof = np.divide(variance**2, doubt, out=np.array(most, float), where=doubt > 0)
        return Variance(variance, np.minimum(dof, most))

    def margin(self, comparisons: int) -> Floats:
        """Gives half an interval's width, with Bonferroni's correction for `comparisons`."""
        quantile = stdtrit(np.maximum(self.dof, 1), 1 - (1 - LEVEL) / (2 * comparisons))
        return np.where(self.dof > 0, quantile * np.sqrt(self.value), np.nan)


def between_sites(values: Floats, weights: Floats) -> Variance:
    """Estimates the variance of each row's weighted mean from the spread of its values.

    This is the sandwich estimator HC2. With equal weights it is the usual squared standard error.
    """
    deviations = values - (values @ weights)[:, None]
    dof = max(1 / float(weights @ weights) - 1, 1)
    return Variance(deviations**2 @ (weights**2 / (1 - weights)), np.full(len(values), dof))
