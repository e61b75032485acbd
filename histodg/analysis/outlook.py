"""Finds a larger study that could settle an open comparison, and how likely it is to do so.

A comparison is open while the interval of its difference holds zero.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import ndtr

from histodg.analysis.intervals import ROUNDING, Panel, margin
from histodg.analysis.variance import Variance
from histodg.targets import Floats

USUAL_TRIALS = 3
MOST_TRIALS = 30
PATIENT_FACTORS = np.array([1, 2, 3, 5, 10])
EVEN_ODDS = 0.5

Question = Literal["chance", "baseline", "best"]


@dataclass(frozen=True)
class LargerStudy:
    """Describes a study that keeps the present trials and patients, and adds more."""

    trials: int
    patient_factor: int
    """The study has this many times the present number of held-out patients."""
    probability: float
    """This is the probability that the study's interval excludes zero, on either side."""


@dataclass(frozen=True)
class Outlook:
    """Holds the open question of whether `method` beats `rival`, and a study that may settle it."""

    question: Question
    method: str
    rival: str | None
    """This is None if the method is compared with chance."""
    lead: float
    study: LargerStudy | None
    """This is None if there is no lead, or if a single trial gives nothing to project from."""


def larger_study(
    panel: Panel, ours: int, theirs: int, lead: float, comparisons: int, contenders: Floats
) -> LargerStudy | None:
    """Finds the smallest study with even odds of settling whether `ours` beats `theirs`.

    More trials are preferred to more patients. If no study has even odds, the largest is returned.
    `ours` and `theirs` are rows of `panel`, and `theirs` is `panel.constant` for chance. `lead` is
    the difference of their mean scores, and `comparisons` is the count for Bonferroni's correction.
    `contenders` has the mean scores of both sides, and of the methods that could have been in the
    lead instead.
    """
    trials = panel.scores.shape[1]
    if trials < 2 or lead <= ROUNDING:
        return None
    first, second = np.array([ours]), np.array([theirs])
    if theirs == panel.constant:
        of_trials = panel.trials.of_scores(first)
    else:
        of_trials = panel.trials.of_differences(first, second)
    of_patients = panel.groups.variance(first, second)

    # The interaction of run and patient is part of both variances, so it is set apart to be counted
    # once. It shrinks with more trials and with more patients.
    of_both = min(panel.groups.run_variance(ours, theirs), of_patients.value[0])
    only_trials = np.maximum(of_trials.value - of_both, 0)
    only_patients = of_patients.value - of_both

    trial_counts = np.arange(trials, max(MOST_TRIALS, 2 * trials) + 1)
    factor_choices = PATIENT_FACTORS if of_patients.dof[0] else PATIENT_FACTORS[:1]
    # The grid's first point is left out, because it is the present study.
    total_trials, factors = (grid.ravel()[1:] for grid in np.meshgrid(trial_counts, factor_choices))
    later_trials = only_trials * trials / total_trials
    later_patients = only_patients / factors
    later_both = of_both * trials / total_trials / factors
    margins = margin(
        Variance(later_trials + later_both, of_trials.dof * (total_trials - 1) / (trials - 1)),
        Variance(later_patients + later_both, of_patients.dof * factors),
        comparisons,
    )
    odds = _odds_of_settling(
        lead,
        float(only_trials[0] + only_patients[0] + of_both),
        later_trials + later_patients + later_both,
        margins,
        contenders,
    )

    likely = np.flatnonzero(odds >= EVEN_ODDS)
    best = min(likely, key=lambda n: (factors[n] > 1, total_trials[n] * factors[n]), default=-1)
    return LargerStudy(int(total_trials[best]), int(factors[best]), float(odds[best]))


def _odds_of_settling(
    lead: float, variance: float, later_variances: Floats, margins: Floats, contenders: Floats
) -> Floats:
    """Gives, for each larger study, the probability that its estimate lies beyond its margin."""
    if variance <= 0:
        return np.asarray(lead > margins, float)
    reliability, weights = _reliabilities(contenders, variance)
    # The larger study's estimate is a weighted mean of the present one and that of the new data.
    new_share = 1 - later_variances[:, None] / variance
    centre = lead * (1 - new_share * (1 - reliability))
    spread = np.sqrt(variance * new_share * (1 - new_share * (1 - reliability)))
    spread = np.maximum(spread, ROUNDING)
    edge = margins[:, None]
    return np.asarray((ndtr((centre - edge) / spread) + ndtr((-centre - edge) / spread)) @ weights)


def _reliabilities(contenders: Floats, variance: float) -> tuple[Floats, Floats]:
    """Returns a grid of the share of a lead that is real, and each share's posterior probability.

    The leader was picked for its score, so a part of its lead is luck (the winner's curse). That
    part is large if the contenders lie no further apart than noise would put them. Their true
    standard deviation gets a half-Cauchy prior, whose scale is the standard error of one method's
    score.
    """
    noise = variance / 2  # `variance` is that of a difference between two scores
    # These are evenly spaced quantiles of the prior, so the likelihood alone weighs them.
    true_variances = noise * np.tan(np.linspace(0.01, 0.99, 50) * np.pi / 2) ** 2
    observed = true_variances + noise
    sum_of_squares = len(contenders) * contenders.var()
    log_likelihood = -((len(contenders) - 1) * np.log(observed) + sum_of_squares / observed) / 2
    weights = np.exp(log_likelihood - log_likelihood.max())
    return true_variances / observed, weights / weights.sum()
