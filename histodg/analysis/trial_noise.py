"""How much scores would change with other trials.

A method's own few trials say little about that, so its variance is moved towards that of all the
methods, as limma does for genes. The data decide how far: not at all if the methods' variances
differ widely, and not for a method that is far noisier than the rest.

Every table here is trials × domains, with a row of NaN for a trial that a method lacks. Domains
that one trained model was scored on come as one column.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import fdtrc, fdtri

from histodg.analysis.variance import LEVEL, Rows, Variance
from histodg.targets import Floats

OWN_SHARE = 1 / 6
"""A method's own trials count for at least this much, since few of them can hide an outlier."""
PRIOR_WEIGHTS = np.geomspace(0.5, 512, 21)
NO_VARIANCE = 1e-14
NOTABLE_RANGE = 0.03
LARGE_RANGE = 0.08
GROSS_RANGE = 0.2
TIMES_THE_USUAL_RANGE = 4


class TrialNoise:
    """The noise of trials in a table of methods × trials × domains.

    Methods share their variances only if at least four of them have every trial.
    """

    def __init__(self, scores: Floats) -> None:
        self._scores = scores
        methods, trials, _ = scores.shape
        whole = _pool(scores)
        pooled = int(whole.sum())
        self.weights = np.zeros(methods)
        """The degrees of freedom that each method borrows from the others."""
        self.outliers = np.zeros(methods, bool)
        """The methods that are noisier than the rest by more than chance explains."""
        self._correlation, self._variance = 0.0, 0.0
        self._pooled_dof = max(pooled - 1, 1) * (trials - 1)
        self._of_one_method = Variance(np.zeros(1), np.zeros(1))
        if pooled < 3 or trials < 2:
            return

        # Luck that all methods share in a trial, such as its split, cancels in a difference.
        shared = scores[whole].mean(0, keepdims=True)
        own_part = (pooled - 1) / pooled
        residuals = (scores - shared) / np.sqrt(own_part)
        self._correlation = _correlation(residuals[whole])
        by_run, by_trial = _from_runs(residuals, self._correlation), _from_trials(residuals)
        dof = float(np.median(by_run.dof[whole]))
        weight, scale = _fit_prior(by_run.value[whole], dof)
        tails = np.minimum(*(_tail(each, weight, scale) for each in (by_run, by_trial)))
        self.outliers = tails < (1 - LEVEL) / pooled
        # By chance alone, the noisiest of n methods has a tail of about 1 / 2n.
        ordinary = np.minimum(tails * 2 * pooled, 1)
        # Among few methods an outlier does not stand out, so they lend little, and three nothing.
        others = (pooled - 3) * (trials - 1) / 2
        self.weights = ordinary * min(weight, others, dof * (1 / OWN_SHARE - 1))
        self._variance = float(np.average(by_run.value[whole], weights=ordinary[whole]))
        self._of_one_method = Variance(
            _larger(shared, 0).value, np.array([trials - 1.0])
        ) + Variance(np.array([self._variance * own_part]), np.array([float(self._pooled_dof)]))

    def of_differences(self, ours: Rows, theirs: Rows) -> Variance:
        """Gives the variance of each pair's mean difference over the trials that both have."""
        tables = self._scores[ours] - self._scores[theirs]
        weights = np.minimum(self.weights[ours], self.weights[theirs])
        return self._moderated(tables, weights, 2 * self._variance, self._pooled_dof)

    def of_scores(self, ours: Rows) -> Variance:
        """Gives the variance of each method's own mean, in which shared luck does not cancel."""
        variance, dof = self._of_one_method.value[0], self._of_one_method.dof[0]
        most = max(dof, self._scores.shape[1] - 1)
        return self._moderated(self._scores[ours], self.weights[ours], variance, most)

    def _moderated(self, tables: Floats, weights: Floats, prior: float, most: float) -> Variance:
        own = _larger(tables, self._correlation)
        dof = own.dof + weights
        variance = (own.dof * own.value + weights * prior) / np.where(dof, dof, 1)
        return Variance(variance / np.maximum(_trials(tables), 1), np.minimum(dof, most))


def erratic(scores: Floats, noise: TrialNoise) -> NDArray[np.bool_]:
    """Flags the methods whose trials lie very far apart, or much further than the others' do.

    `scores` are on a scale where 0.01 is one point.
    """
    means = scores.mean(2)
    ranges = np.fmax.reduce(means, 1) - np.fmin.reduce(means, 1)
    # Among few methods, no variance is an outlier beyond doubt.
    repeated = ranges[_trials(scores) > 1]
    usual = np.quantile(repeated, 0.5, method="lower") if len(repeated) else 0
    large = np.clip(TIMES_THE_USUAL_RANGE * usual, LARGE_RANGE, GROSS_RANGE)
    return np.asarray(ranges >= np.where(noise.outliers, NOTABLE_RANGE, large))


def _pool(scores: Floats) -> NDArray[np.bool_]:
    """Picks the methods that have every trial, less the noisiest if it is far from the rest.

    Among few methods its noise would pass for shared luck, and make all of them look noisy.
    """
    whole = np.asarray(~np.isnan(scores).any((1, 2)))
    count, dof = int(whole.sum()), scores.shape[1] - 1
    if count < 3 or dof < 1:
        return whole
    variances = _from_trials(scores - scores[whole].mean(0)).value
    noisiest = np.where(whole, variances, -1).argmax()
    others = whole & (np.arange(len(scores)) != noisiest)
    variances = _from_trials(scores - scores[others].mean(0)).value
    own = variances[noisiest] * (count - 1) / count
    usual = max(variances[others].sum() / (count - 2), NO_VARIANCE)
    far = fdtrc(dof, (count - 2) * dof, own / usual) < (1 - LEVEL) / count
    return others if far else whole


def _trials(tables: Floats) -> Floats:
    return np.asarray((~np.isnan(tables[:, :, 0])).sum(1), float)


def _deviations(tables: Floats) -> Floats:
    """Subtracts the mean over trials, and scales the rest so that squares sum to the variance."""
    trials = _trials(tables)[:, None, None]
    centred = tables - np.nansum(tables, 1, keepdims=True) / np.maximum(trials, 1)
    return np.asarray(np.nan_to_num(centred) / np.sqrt(np.maximum(trials - 1, 1)))


def _from_trials(tables: Floats) -> Variance:
    """Estimates the variance of one trial's mean over domains, from those means."""
    variance = (_deviations(tables).mean(2) ** 2).sum(1)
    return Variance(variance, np.maximum(_trials(tables) - 1, 0))


def _from_runs(tables: Floats, correlation: float) -> Variance:
    """Estimates the same from each domain's variance, which has more degrees of freedom."""
    variances = (_deviations(tables) ** 2).sum(1)
    total, squares = variances.sum(1), (variances**2).sum(1)
    summed = total + correlation * (np.sqrt(variances).sum(1) ** 2 - total)
    overlap = squares + correlation**2 * (total**2 - squares)
    independent_domains = np.divide(total**2, overlap, out=np.ones(len(total)), where=overlap > 0)
    dof = np.maximum(_trials(tables) - 1, 0) * independent_domains
    return Variance(summed / tables.shape[2] ** 2, dof)


def _larger(tables: Floats, correlation: float) -> Variance:
    """Takes the larger estimate, so that a method whose runs move together is not hidden."""
    by_run = _from_runs(tables, correlation)
    return Variance(np.maximum(by_run.value, _from_trials(tables).value), by_run.dof)


def _correlation(tables: Floats) -> float:
    """Estimates how alike a trial's luck is in two domains, whose runs share a seed and draws."""
    independent = _from_runs(tables, 0).value
    found = _from_trials(tables).value - independent
    possible = _from_runs(tables, 1).value - independent
    if not (varying := possible > NO_VARIANCE).any():
        return 1.0
    # Few trials bias a mean of ratios towards zero, and one erratic method rules a ratio of sums.
    pooled = np.mean(found[varying] / possible[varying]), found.sum() / possible.sum()
    return float(np.clip(max(pooled), 0, 1))


def _fit_prior(variances: Floats, dof: float) -> tuple[float, float]:
    """Finds the weight and scale under which the variances would differ as much as they do.

    They then follow an F distribution. The extremes are clipped first, in it and in them alike,
    so that a few outliers do not stop the other methods from sharing.
    """
    count = len(variances)
    ranks = np.clip(np.arange(count), count // 20, count - 1 - count // 10)
    found = np.log(np.maximum(np.sort(variances), NO_VARIANCE))[ranks]
    expected = np.log(fdtri(dof, PRIOR_WEIGHTS[:, None], (ranks + 0.5) / count))
    best = np.abs(expected.std(1) - found.std()).argmin()
    return float(PRIOR_WEIGHTS[best]), float(np.exp(found.mean() - expected[best].mean()))


def _tail(own: Variance, weight: float, scale: float) -> Floats:
    """Gives the probability of a variance this large in a method that is like the others."""
    return np.asarray(fdtrc(np.maximum(own.dof, 1), weight, own.value / scale))
