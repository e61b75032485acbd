"""Every measure of grades, numbers and survival against a reference library, on synthetic data."""

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import expit, logit
from sklearn import metrics

from histodg.targets import Classes, Grades, Number, Survival
from histodg.targets.base import Target
from histodg.targets.curves import survival_curve
from histodg.targets.survival import survival_at
from histodg.targets.survival_scores import BRIER_TIMES, horizon_of

GRADES = Grades(["g1", "g2", "g3", "g4"], None)


def survival_cases(count=300, seed=0):
    """Times and risks are rounded, so that both have ties."""
    random = np.random.default_rng(seed)
    risk = random.normal(size=count).round(1)
    lived, followed = random.exponential(20 * np.exp(-risk)), random.uniform(0, 60, count)
    truth = np.c_[np.minimum(lived, followed).round() + 1, lived < followed]
    target = Survival().with_statistics(Survival().learn(truth))
    return target, truth, target.predict(torch.tensor(risk, dtype=torch.float32)[:, None]).numpy()


def number_cases(count=300):
    random = np.random.default_rng(0)
    truth = random.normal(size=count).round(1)
    return Number(), truth, (truth + random.normal(size=count)).astype(np.float32)[:, None]


def grade_cases(count=300):
    random = np.random.default_rng(0)
    truth = random.integers(4, size=count)
    outputs = (truth + random.normal(size=count))[:, None] - [0.5, 1.5, 2.5]
    return GRADES, truth, GRADES.predict(3 * torch.tensor(outputs)).numpy()


@pytest.mark.slow
def test_survival_agrees_with_scikit_survival():
    from sksurv import metrics as reference
    from sksurv.nonparametric import kaplan_meier_estimator
    from sksurv.util import Surv

    target, truth, predictions = survival_cases()
    times, events, risk = truth[:, 0], truth[:, 1] == 1, predictions[:, 0]
    outcomes, horizon = Surv.from_arrays(events, times), horizon_of(truth)
    grid = np.linspace(times.min(), horizon, BRIER_TIMES, endpoint=False)
    curves = np.transpose([survival_at(predictions, time) for time in grid])

    harrell = reference.concordance_index_censored(events, times, risk)[0]
    assert target.measure("c_index", truth, predictions) == pytest.approx(harrell)
    assert target.further_scores(truth, predictions) == pytest.approx(
        {
            "uno_c_index": reference.concordance_index_ipcw(outcomes, outcomes, risk, horizon)[0],
            "integrated_brier": reference.integrated_brier_score(outcomes, outcomes, curves, grid),
        }
    )
    moments, shares, bounds = kaplan_meier_estimator(events, times, conf_type="log-log")
    ours = survival_curve(times, events, moments)
    assert ours.y == pytest.approx(shares)
    assert np.array(ours.bounds)[:, :-1] == pytest.approx(bounds[:, :-1], abs=1e-6)


def test_numbers_and_grades_agree_with_scipy_and_scikit_learn():
    target, truth, predictions = number_cases()
    predicted = predictions[:, 0].astype(float)
    found = target.score(truth, predictions) | target.further_scores(truth, predictions)
    assert found["spearman"] == pytest.approx(stats.spearmanr(truth, predicted).statistic)
    assert found["pearson"] == pytest.approx(stats.pearsonr(truth, predicted).statistic)
    assert found["mae"] == pytest.approx(metrics.mean_absolute_error(truth, predicted))
    assert found["r2"] == pytest.approx(metrics.r2_score(truth, predicted))

    target, truth, predictions = grade_cases()
    kappa = metrics.cohen_kappa_score(truth, predictions.argmax(1), weights="quadratic")
    assert target.measure("kappa", truth, predictions) == pytest.approx(kappa)
    assert predictions.min() >= 0 and predictions.sum(1) == pytest.approx(1)


@pytest.mark.slow
def test_a_classifiers_further_scores_agree_with_scikit_learn_and_statsmodels():
    from statsmodels.api import GLM, add_constant, families

    random = np.random.default_rng(0)
    odds = random.normal(-1, 1.5, 500)
    truth, risk = (
        (random.random(500) < expit(odds)).astype(int),
        expit(3 * odds + 2).clip(0.01, 0.99),
    )
    called, binomial = risk >= 0.3, families.Binomial()
    found = Classes(["no", "yes"], 1, 0.3).further_scores(truth, np.c_[1 - risk, risk])
    assert found == pytest.approx(
        {
            "auprc": metrics.average_precision_score(truth, risk),
            "ppv": metrics.precision_score(truth, called),
            "npv": metrics.precision_score(truth, called, pos_label=0),
            "brier": metrics.brier_score_loss(truth, risk),
            "calibration_slope": GLM(truth, add_constant(logit(risk)), binomial).fit().params[1],
            "calibration_intercept": GLM(truth, np.ones(500), binomial, logit(risk))
            .fit()
            .params[0],
        }
    )


@pytest.mark.parametrize(
    ("cases", "name"),
    [(survival_cases, "c_index"), (number_cases, "mae"), (grade_cases, "kappa")],
)
def test_leaving_out_each_group_gives_what_scoring_the_rest_does(cases, name):
    target, truth, predictions = cases()
    groups = np.arange(len(truth)) // 7
    slowly = Target.without_each(target, name, truth, predictions, groups)
    assert target.without_each(name, truth, predictions, groups) == pytest.approx(slowly)


def test_among_many_patients_a_rank_correlations_variance_is_nearly_the_jackknifes():
    target, truth, predictions = number_cases(400)
    arguments = "spearman", truth, predictions, np.arange(400)
    slowly = Target.without_each(target, *arguments)
    assert target.without_each(*arguments).var() == pytest.approx(slowly.var(), rel=0.03)


def test_the_survival_loss_is_least_at_the_true_risk_and_is_what_the_predictions_give():
    target, truth, predictions = survival_cases(2000)
    risk = torch.tensor(predictions[:, :1])
    losses = {k: target.losses(k * risk, torch.tensor(truth)).mean().item() for k in (-1, 0, 1, 3)}
    assert min(losses, key=losses.get) == 1
    assert target.mean_loss(truth, predictions) == pytest.approx(losses[1], rel=1e-4)


def test_predicted_survival_falls_from_one_through_each_intervals_end():
    target, _, predictions = survival_cases()
    assert survival_at(predictions, 0) == pytest.approx(1)
    assert survival_at(predictions, target.ends[3]) == pytest.approx(predictions[:, 4], abs=1e-6)
    assert survival_at(predictions, 1e6) == pytest.approx(predictions[:, 8], abs=1e-6)
