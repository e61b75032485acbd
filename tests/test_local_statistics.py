"""The numbers behind `evaluate` and `calibrate`, on seeded synthetic scores."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, logit, softmax
from sklearn import metrics

from histodg.analysis import case_scores
from histodg.analysis.case_scores import CaseScores
from histodg.deploy.local import thresholds
from histodg.deploy.local.calibration import fit_calibration


def scores_of(odds, labels, patients=None):
    patients = np.arange(len(labels)) if patients is None else patients
    return CaseScores.of(labels, expit(np.c_[-odds, odds]), (odds > 0).astype(int), patients, 1)


def test_each_patient_is_left_out_in_turn(monkeypatch):
    monkeypatch.setattr(case_scores, "CELLS_AT_ONCE", 27)
    random = np.random.default_rng(0)
    labels, patients = random.integers(3, size=90), random.permutation(90) % 7
    probabilities = softmax(random.normal(np.eye(3)[labels]), 1)
    answers = probabilities.argmax(1)
    found = CaseScores.of(labels, probabilities, answers, patients, None).measures
    for patient in range(7):
        rest = patients != patient
        f1 = metrics.f1_score(labels[rest], answers[rest], average="macro")
        auroc = metrics.roc_auc_score(labels[rest], probabilities[rest], multi_class="ovr")
        assert found["f1"].without_each[patient] == pytest.approx(f1)
        assert found["auroc"].without_each[patient] == pytest.approx(auroc)


@pytest.mark.slow
@pytest.mark.parametrize("patients", [6, 25])
def test_intervals_hold_the_truth_although_patients_differ(patients):
    random, held = np.random.default_rng(0), []
    owners = np.arange(patients).repeat(30)
    for _ in range(120):
        labels = random.integers(2, size=len(owners))
        right = random.random(len(owners)) < random.beta(8, 2, patients)[owners]
        odds = np.where(right, labels, 1 - labels) - 0.5
        low, high = scores_of(odds, labels, owners).measures["balanced_accuracy"].interval
        held.append(low < 0.8 < high)
    assert np.mean(held) >= 0.93 and high - low < 1.2 / patients**0.5


@pytest.mark.slow
def test_intervals_hold_the_truth_with_a_rare_class():
    random, labels = np.random.default_rng(0), (np.arange(60) < 3).astype(int)
    truth = {"auroc": stats.norm.cdf(2 / 2**0.5), "balanced_accuracy": stats.norm.cdf(1)}
    found = [scores_of(random.normal(2 * labels - 1), labels).measures for _ in range(150)]
    for name, value in truth.items():
        lows, highs = np.transpose([measures[name].interval for measures in found])
        assert np.mean((lows < value) & (value < highs)) >= 0.98


def test_a_perfect_score_has_an_interval_too():
    labels = np.arange(20) % 2
    sensitivity = scores_of(labels - 0.5, labels).measures["sensitivity"]
    assert sensitivity.interval == pytest.approx((0.66, 1), abs=0.01)
    assert sensitivity.gain_over(sensitivity)[1] == pytest.approx((-0.19, 0.19), abs=0.01)


def test_two_positives_show_little_however_many_negatives_there_are():
    labels = (np.arange(400) < 2).astype(int)
    measures = scores_of(labels - 0.5, labels).measures
    for name in ("auroc", "balanced_accuracy", "f1", "sensitivity"):
        assert measures[name].value == 1 and measures[name].interval[0] < 0.5
    assert measures["specificity"].interval[0] > 0.98


@pytest.mark.slow
@pytest.mark.parametrize(("patients", "samples"), [(20, 1), (20, 50)])
def test_a_perfect_model_stays_below_the_calibration_floor(patients, samples):
    random, owners = np.random.default_rng(0), np.arange(patients).repeat(samples)
    ratios = []
    for _ in range(80):
        odds = random.normal(0, 2, len(owners))
        labels = (random.random(patients)[owners] < expit(odds)).astype(int)
        found = scores_of(odds, labels, owners)
        ratios.append(found.curves.calibration_error / found.calibration_floor)
    assert np.quantile(ratios, 0.92) < 1 and np.median(ratios) > 0.3


@pytest.mark.slow
def test_memory_does_not_grow_with_patients_times_classes_squared():
    random = np.random.default_rng(0)
    probabilities = softmax(random.normal(size=(20_000, 30)), 1).astype("f4")
    labels = random.integers(30, size=20_000)
    tracemalloc.start()
    CaseScores.of(labels, probabilities, probabilities.argmax(1), np.arange(20_000), None)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * probabilities.nbytes


def test_the_temperature_undoes_overconfidence():
    random = np.random.default_rng(0)
    odds = random.normal(0, 2, 20_000)
    labels = (random.random(len(odds)) < expit(odds)).astype(int)
    found = thresholds.fit_temperature(np.c_[0 * odds, 3 * odds], labels)
    assert found == pytest.approx(3, rel=0.05)


def test_a_threshold_from_few_cases_is_near_the_best_one():
    random, is_positive = np.random.default_rng(0), np.arange(40) < 20
    odds = random.normal(2 * is_positive + 3, 1, (100, 40))
    found = logit([thresholds.balanced_threshold(expit(each), is_positive) for each in odds])
    assert np.mean(found) == pytest.approx(4, abs=0.1) and np.std(found) < 0.3


@pytest.mark.parametrize(("patients", "samples"), [(29, 1), (130, 1), (61, 20)])
def test_a_target_sensitivity_is_missed_in_one_calibration_of_twenty(patients, samples):
    """A patient's samples share one uniform score, so the true sensitivity is 1 - threshold."""
    random, owners = np.random.default_rng(0), np.arange(patients).repeat(samples)
    is_positive = np.arange(len(owners) + 2000) < len(owners)
    everyone, negatives = np.append(owners, np.zeros(2000, int)), np.linspace(0, 1, 2000)
    reached = []
    for _ in range(1000):
        scores = np.append(random.random(patients)[owners], negatives)
        reached.append(1 - thresholds.sensitive_threshold(scores, is_positive, everyone, 0.9))
    assert 0.02 < np.mean(np.array(reached) < 0.9) < 0.065


def test_the_interval_of_a_sensitivity_counts_each_patient_once():
    exact = stats.binomtest(97, 100).proportion_ci(0.9)
    patients = np.arange(100).repeat(np.arange(100) + 1)
    assert thresholds.sensitivity_interval(patients >= 3, patients) == pytest.approx(exact)
    assert [thresholds.patients_needed(target) for target in (0.9, 0.95, 0.99)] == [29, 59, 299]


@pytest.mark.parametrize(
    ("odds", "reason"),
    [([-9, 0.1] * 5 + [-0.1, 0.2], "did worse"), (np.arange(12) + 1.0, "chance|did worse")],
)
def test_a_threshold_that_does_not_help_is_not_set(odds, reason):
    table = pd.DataFrame({"domain": "x", "group": list("abcdefghijkl"), "label": [0, 1] * 6})
    fitted = fit_calibration(np.c_[np.zeros(12), odds], table, ["normal", "tumor"], 1)
    assert fitted.calibration.threshold is None
    assert pd.Series(fitted.warnings).str.contains(reason).any()
