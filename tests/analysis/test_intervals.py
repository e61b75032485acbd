"""The intervals on plain arrays, against closed forms and in small seeded simulations."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from scipy import stats

from benchmarks.coverage import MANY, SCREENED, TRIALS, USUAL, measure, measure_screening
from histodg.analysis.group_noise import DomainGroups, GroupNoise
from histodg.analysis.intervals import Panel
from histodg.analysis.outlook import larger_study
from histodg.analysis.screening import Rung, most_runs, rungs, survivors
from histodg.analysis.trial_noise import TrialNoise, erratic
from histodg.analysis.variance import Variance

FIRST, SECOND = np.array([0]), np.array([1])


def panel_of(by_slide):
    """From accuracies as methods × trials × slides, on one domain of equal slides."""
    by_slide = np.asarray(by_slide, float)
    scores, slides = by_slide.mean(2, keepdims=True), by_slide.shape[2]
    changes = np.concatenate([(scores - by_slide) / (slides - 1), 0 * by_slide[:1]])
    return Panel(scores, [DomainGroups(np.arange(slides), np.ones(slides), changes)])


def test_with_equal_slides_the_intervals_are_t_intervals():
    ours, theirs = [0.9, 0.7, 0.85, 0.6, 0.99], [0.8, 0.72, 0.7, 0.55, 0.9]
    panel = panel_of([[ours] * 2, [theirs] * 2])
    (paired,) = panel.differences(FIRST, SECOND, 1)
    expected = stats.ttest_rel(ours, theirs).confidence_interval()
    assert paired.on_these_domains == pytest.approx(tuple(expected))
    (above,) = panel.over_chance(FIRST, np.array([0.5]), 2)
    expected = stats.ttest_1samp(np.subtract(ours, 0.5), 0).confidence_interval(0.975)
    assert above.on_these_domains == pytest.approx(tuple(expected))


def test_the_same_slides_scanned_twice_are_no_more_evidence_than_once():
    slides = DomainGroups(np.arange(5), np.ones(5), np.random.default_rng(0).random((2, 1, 5)))
    once, twice, others = (
        GroupNoise(domains, len(domains)).variance(FIRST, SECOND)
        for domains in ([slides], [slides] * 2, [slides, replace(slides, names=np.arange(5, 10))])
    )
    assert (*twice.value, *twice.dof) == pytest.approx((*once.value, 4))
    assert (*others.value, *others.dof) == pytest.approx((*once.value / 2, 8))


def test_two_spreads_add_up_to_welchs_interval():
    one, other = np.array([1.0, 4, 2]), np.array([3.0, 9, 4, 4, 7, 1])
    first, second = (Variance(stats.sem([x], 1) ** 2, np.array([len(x) - 1])) for x in (one, other))
    low, high = stats.ttest_ind(one, other, equal_var=False).confidence_interval()
    assert (first + second).margin(1) == pytest.approx((high - low) / 2)


@pytest.mark.parametrize("comparisons", [1, 33])
def test_more_comparisons_widen_the_interval_over_domains_by_bonferroni(comparisons):
    differences = np.array([0.01, 0.03, 0.02, 0.06])
    panel = Panel(np.array([[differences] * 2, [0 * differences] * 2]), [])
    (found,) = panel.differences(FIRST, SECOND, comparisons)
    expected = stats.ttest_1samp(differences, 0).confidence_interval(1 - 0.05 / comparisons)
    assert found.over_domains == pytest.approx(tuple(expected))


def test_one_trial_gives_no_interval_between_methods():
    panel = panel_of([[[0.9, 0.91, 0.92]], [[0.6, 0.6, 0.61]]])
    (found,) = panel.differences(FIRST, SECOND, 1)
    assert (found.on_these_domains, found.over_domains) == (None, None)
    assert panel.could_be_best(np.arange(2), 1).all()
    assert panel.over_chance(FIRST, np.array([0.5]), 1)[0].sign == 1


def noisy_scores(deviations, seed=0):
    noise = np.random.default_rng(seed).normal(size=(len(deviations), 3, 4))
    return 0.7 + noise * np.array(deviations)[:, None, None]


def test_the_data_decide_how_much_is_shared():
    alike = TrialNoise(noisy_scores([0.02] * 36))
    assert np.median(alike.weights) > 20
    assert np.median(TrialNoise(noisy_scores(np.geomspace(0.001, 0.1, 36))).weights) < 3
    scores = noisy_scores([0.2] + [0.02] * 35)
    one_apart = TrialNoise(scores)
    assert one_apart.weights[0] < 0.1 < 10 < np.median(one_apart.weights)
    assert np.flatnonzero(erratic(scores, one_apart)).tolist() == [0]


def test_luck_that_all_methods_share_cancels_in_differences_alone():
    scores = noisy_scores([0.01] * 12)
    plain, lucky = TrialNoise(scores), TrialNoise(scores + np.array([[-0.1], [0], [0.1]]))
    assert lucky.of_differences(FIRST, SECOND).value == pytest.approx(
        plain.of_differences(FIRST, SECOND).value
    )
    assert lucky.of_scores(FIRST).value == pytest.approx(0.1**2 / 3, rel=0.2)


def test_identical_methods_differ_by_nothing_and_are_all_on_the_shortlist():
    panel = panel_of([np.random.default_rng(0).random((3, 7))] * 5)
    (found,) = panel.differences(FIRST, SECOND, 4)
    assert found.on_these_domains == pytest.approx((0, 0), abs=1e-7)
    assert found.sign == 0
    assert panel.could_be_best(np.arange(5), 4).all()


def test_the_shortlist_drops_a_method_that_any_other_beats():
    # The leader is too unsteady to beat anything, but the second beats the third.
    scores = np.array([[0.99, 0.5, 0.95], [0.8, 0.801, 0.799], [0.7, 0.7, 0.701]])[..., None]
    assert Panel(scores, []).could_be_best(np.arange(3), 2).tolist() == [True, True, False]


FAR_APART = np.linspace(0, 1, 20)
"""Among contenders like these, all of a lead is taken to be real."""


def test_the_odds_of_more_trials_are_the_predictive_power_of_a_t_interval():
    leads = np.array([0.05, -0.01, 0.02])
    panel = Panel(np.array([leads, 0 * leads])[..., None], [])

    def power(trials):
        edge = stats.t.ppf(0.975, trials - 1) * 0.03 / trials**0.5
        later = stats.norm(0.02, 0.03 * (1 / 3 - 1 / trials) ** 0.5)
        return later.sf(edge) + later.cdf(-edge)

    needed = next(trials for trials in range(4, 31) if power(trials) >= 0.5)
    study = larger_study(panel, 0, 1, 0.02, 1, FAR_APART)
    assert (study.trials, study.patient_factor) == (needed, 1)
    assert study.probability == pytest.approx(power(needed), abs=0.01)
    # Among many equals, the same lead is mostly luck.
    assert larger_study(panel, 0, 1, 0.02, 1, np.linspace(0, 0.02, 20)).probability < 0.3


def test_more_patients_are_asked_for_together_with_the_trials_that_they_need():
    by_slide, none = np.array([0.12, -0.08] * 5), np.zeros((3, 10))

    def study(trials):
        return larger_study(panel_of([trials, none]), 0, 1, 0.02, 1, FAR_APART)

    steady = study([by_slide] * 3)
    assert steady.trials == 3 and steady.patient_factor > 1
    noisy = study(by_slide + np.array([[-0.02], [0], [0.02]]))
    assert noisy.trials > 3 and noisy.patient_factor >= steady.patient_factor
    # What differs in each trial is averaged out by trials alone.
    assert study([by_slide, by_slide[::-1], by_slide]).patient_factor == 1


def test_rungs_are_nested_and_end_in_the_full_design():
    assert rungs(3, 3) == [Rung(1, 1), Rung(1, 3), Rung(3, 3)]
    assert rungs(1, 1) == [Rung(1, 1)]
    for draws, trials in np.ndindex(25, 12):
        found = rungs(draws + 1, trials + 1)
        assert (found[0], found[-1]) == (Rung(1, 1), Rung(draws + 1, trials + 1))
        for one, later in pairwise(found):
            assert one != later
            assert one.draws <= later.draws
            assert one.trials <= later.trials
    assert most_runs(36, 3, 3) == 36 + 18 * 2 + 9 * 6 <= 0.4 * 36 * 9


def test_the_better_half_survives_with_the_baseline_and_without_the_unscored():
    scores = {"ERM": 0.1, "d": 0.7, "c": 0.7, "b": 0.9, "a": 0.7, "x": None, "y": np.nan, "z": 0.2}
    assert survivors(scores) == ["ERM", "c", "b", "a"]
    assert survivors({"ERM": None, "x": None, "a": 0.1}) == ["ERM", "a"]
    assert survivors({"a": 0.1, "b": 0.2, "c": 0.3, "d": 0.4}) == ["b", "c", "d"]


# The bounds are the targets less two standard errors of 150 studies.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "power"),
    [(USUAL, 0.8), (TRIALS, 0), (MANY, 0.68), (replace(MANY, odd_noise=3), 0.68)],
    ids=["usual", "whole trials", "many methods", "one noisy method"],
)
def test_the_intervals_cover_where_one_by_patch_does_not(scenario, power):
    found = measure(scenario, studies=150)
    covered = found.on_these_domains, found.over_domains, found.over_chance, found.gap
    assert min(*covered, found.best_on_shortlist) >= 0.914
    assert found.by_patch < 0.7
    assert found.gain_found >= power


@pytest.mark.slow
def test_a_lead_of_five_points_survives_screening_and_the_intervals_still_cover():
    found = measure_screening(SCREENED[0], studies=150)
    assert min(found.last_survives, found.on_these_domains, found.best_not_ruled_out) >= 0.914
