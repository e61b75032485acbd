"""A random-effects meta-analysis of the sites' scores, and its forecast for one new site.

Few or small sites say little of how much sites differ, and an estimate of zero must not be
believed. So that deviation gets a prior, and every interval averages over the values that it may
have. Intervals are made on the measure's link scale, which keeps them within its range.
benchmarks/forecast.py measures how often they hold.
"""

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr, ndtri

from histodg.analysis.intervals import LEVEL, Interval
from histodg.analysis.summaries import precision_weights
from histodg.targets import Floats, Measure

USUAL_DEVIATION, LOG_DEVIATION = 0.35, 0.8
"""The median of the log-normal prior on the link scale, and the deviation of its logarithm.

Van Leeuwen et al. (arXiv 2406.08628) found about 5 points of AUROC between the sites of 469 models.
This median is that much at an AUROC of 83. A smaller one held too seldom in simulated studies.
"""
_GRID = np.linspace(-4, 4, 81)


class MetaAnalysis:
    """`scores` and their sampling `variances` are trials × sites. An unknown variance is NaN.

    `sizes` are the sites' effective sizes. A small site's own variance is mostly luck, and is 0 if
    its score is perfect, so each site's is taken from its size and from all the sites' variances.
    """

    def __init__(self, measure: Measure, scores: Floats, variances: Floats, sizes: Floats) -> None:
        self.measure, self.sizes, self.weights = measure, sizes, precision_weights(sizes)
        self.site_scores: Floats = scores.mean(0)
        self.overall = float(self.site_scores @ self.weights)
        known = ~np.isnan(variances) * sizes
        measured = float(np.nansum(known * sizes * variances) / max(known.sum(), 1e-300))
        self._noise = max(measured, _least_noise(measure, float(sizes.sum())))
        """The sampling variance of a site of size 1."""
        self._within = np.maximum(self._noise / sizes, 1e-12)
        self._centre = measure.inside(self.overall, float(sizes.sum()))
        slope = measure.link_slope(self._centre)

        # Each of these has a value for each deviation that the sites may have.
        self._between = (USUAL_DEVIATION * np.exp(LOG_DEVIATION * _GRID) / slope) ** 2
        totals = self._between[:, None] + self._within
        log_posterior = _restricted_likelihood(scores, totals) - _GRID**2 / 2
        self._posterior = np.exp(log_posterior - log_posterior.max())
        self._posterior /= self._posterior.sum()
        self._of_mean = totals @ self.weights**2
        by_trial = scores @ self.weights
        self._of_training = float(by_trial.var(ddof=1)) if len(by_trial) > 1 else 0.0

    @property
    def interval(self) -> Interval:
        """The interval of the overall score, at sites like these."""
        return self._interval(self._of_mean + self._of_training, LEVEL)

    def prediction(self, level: float, size: float | None = None) -> Interval:
        """Gives the interval for one newly trained model at one new site.

        It is for that site's score on very many patients or, with `size`, on that effective number.
        """
        low, high = self._interval(self._between + self._of_mean + self._of_training, level)
        if size is None:
            return low, high
        sampling = ndtri((1 + level) / 2) * np.sqrt(self._noise / size)
        below, above = (np.hypot(end - self.overall, sampling) for end in (low, high))
        clip = self.measure.clip_score
        return clip(float(self.overall - below)), clip(float(self.overall + above))

    @property
    def site_intervals(self) -> list[Interval]:
        """Each site's interval, which has a width also where its score is perfect."""
        each = zip(self.site_scores.tolist(), np.sqrt(self._within).tolist(), strict=True)
        reach, clip = float(ndtri((1 + LEVEL) / 2)), self.measure.clip_score
        return [(clip(score - reach * error), clip(score + reach * error)) for score, error in each]

    @property
    def shrunken(self) -> Floats:
        """Each site's likely true score. A small site's lies near the overall score."""
        trust = self._posterior @ (self._between[:, None] / (self._between[:, None] + self._within))
        return np.asarray(self.overall + trust * (self.site_scores - self.overall))

    def _interval(self, variances: Floats, level: float) -> Interval:
        measure = self.measure
        deviations = np.sqrt(variances) * measure.link_slope(self._centre)

        def excess(half: float) -> float:
            return float(self._posterior @ ndtr(half / deviations)) - (1 + level) / 2

        half, centre = brentq(excess, 0, 10 * deviations.max()), measure.link(self._centre)
        low, high = measure.unlink(centre - half), measure.unlink(centre + half)
        return min(low, self.overall), max(high, self.overall)


def _least_noise(measure: Measure, size: float) -> float:
    """Gives the variance of one sample's score, had half a sample of this many gone wrong.

    Perfect scores vary with no patient, but a few patients cannot show that all will be right.
    """
    if np.isinf(measure.highest - measure.lowest):
        return 0
    nearly = measure.inside(measure.highest, size)
    return (nearly - measure.lowest) * (measure.highest - nearly)


def _restricted_likelihood(scores: Floats, totals: Floats) -> Floats:
    """Gives the log-likelihood of each row of variances. Trials share patients, so count once."""
    precisions = 1 / totals
    means = precisions @ scores.T / precisions.sum(1, keepdims=True)
    squares = ((scores - means[..., None]) ** 2 * precisions[:, None]).sum(2).mean(1)
    return np.asarray(-(squares + np.log(totals).sum(1) + np.log(precisions.sum(1))) / 2)
