"""The probe against reference libraries, and as an ordinary method."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from small import settings_with, train
from small_bags import bag_settings, bag_workspace, samples

from histodg import UserError, load_model
from histodg.algorithms.distributed import World
from histodg.deploy import fit
from histodg.planning.methods import Method
from histodg.planning.specs import plan_runs
from histodg.targets import Classes
from histodg.targets.base import TARGETS
from histodg.training.probe import solve
from histodg.training.runner import Runner
from histodg.workspace.catalog import write_catalog

COUNT, WIDTH = 150, 6
RANDOM = np.random.default_rng(0)
FEATURES = RANDOM.normal(size=(COUNT, WIDTH)).astype(np.float32)
FEATURES -= FEATURES.mean(0)
TRAIT = FEATURES[:, 0] + RANDOM.normal(size=COUNT)


def solved(target, truth, weights=None, sites=None):
    weights = np.ones(COUNT) if weights is None else weights
    sites = None if sites is None else torch.from_numpy(sites)
    found = solve(target, *map(torch.from_numpy, (FEATURES, truth, weights)), sites)
    return [part.numpy() for part in found]


def test_classes_get_scikit_learns_logistic_regression():
    labels, weights = np.searchsorted([-1, 0.3], TRAIT), RANDOM.uniform(0.5, 2, COUNT)
    slopes, intercepts = solved(Classes(list("abc"), None), labels, weights)
    reference = LogisticRegression(C=1 / WIDTH, tol=1e-8).fit(FEATURES, labels, weights)
    assert slopes == pytest.approx(reference.coef_, abs=2e-3)
    assert intercepts - intercepts.mean() == pytest.approx(reference.intercept_, abs=5e-3)


def test_a_number_gets_ridge_regression():
    slopes, intercepts = solved(target := TARGETS["number"](), TRAIT)
    reference = Ridge(WIDTH / target.prior_variance).fit(FEATURES, TRAIT)
    assert [*slopes[0], *intercepts] == pytest.approx([*reference.coef_, TRAIT.mean()], abs=2e-3)


@pytest.mark.slow
def test_survival_gets_a_cox_model_also_with_tied_times():
    from sksurv.linear_model import CoxPHSurvivalAnalysis
    from sksurv.util import Surv

    times, events = np.ceil(3 * np.exp(-TRAIT)), RANDOM.random(COUNT) < 0.7
    slopes, intercepts = solved(target := TARGETS["survival"](), np.c_[times, events])
    reference = CoxPHSurvivalAnalysis(WIDTH / target.prior_variance, ties="breslow")
    reference.fit(FEATURES, Surv.from_arrays(events, times))
    assert [*slopes[0], *intercepts] == pytest.approx([*reference.coef_, 0], abs=3e-3)


def test_site_intercepts_keep_a_sites_prevalence_out_of_the_coefficients():
    sites = (FEATURES[:, 1] > 0).astype(np.int64)
    labels = (RANDOM.random(COUNT) < np.where(sites, 0.9, 0.1)).astype(np.int64)
    plain, with_sites = (solved(Classes(["a", "b"], 1), labels, sites=s)[0] for s in (None, sites))
    assert plain[1, 1] > 0.5 and abs(with_sites[1, 1]) < plain[1, 1] / 2


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("siteintercepts+PROBE+spread", "Probe+Spread+SiteIntercepts"),
        ("224PX+Probe+phikon", "Probe+phikon+224px"),
        ("Balanced", "ERM+Balanced"),
        ("CORAL+Probe", "takes no training steps"),
        ("ERM+Spread", "Write Probe\\+Spread"),
    ],
)
def test_a_probe_joins_only_the_parts_that_it_can_use(text, outcome):
    if " " not in outcome:
        assert Method.parse(text).name == outcome
        return
    with pytest.raises(UserError, match=outcome):
        Method.parse(text)


def test_a_probe_is_frozen_and_keeps_its_runs_whatever_the_schedule(packed):
    def keys(**train):
        return [s.key for s in plan_runs(settings_with(algorithms=["Probe"], train=train), packed)]

    assert keys() == keys(frozen=True, steps=9, balance_classes=True) != keys(input_size=16)


@pytest.mark.slow
def test_validation_does_not_see_its_samples_and_the_tested_model_does(packed):
    (first, one), (second, other) = (
        train(packed, number, algorithms=["Probe+HEDJitter"], sweep={"trials": 2})
        for number in (0, 3)
    )
    assert first.checkpoints[0].validation != second.checkpoints[0].validation
    assert one["p1"].to_numpy() == pytest.approx(other["p1"].to_numpy(), abs=1e-5)


@pytest.mark.slow
def test_a_saved_probe_of_bags_answers_as_its_run_does(tmp_path):
    workspace, method = bag_workspace(tmp_path / "study"), "Probe+Spread+SiteIntercepts"
    settings = bag_settings(method)
    write_catalog(workspace, [settings.dataset])
    fit(method, settings, workspace).save(tmp_path / "model")
    model = load_model(tmp_path / "model")
    trainer, index = Runner(settings, workspace, World()).prepare(model.card.spec)
    trainer.run(tmp_path / "no checkpoint")
    expected = trainer.evaluator.predict(trainer.data.vectors(np.arange(60), 0)).numpy()
    bags = {sample.key: sample.bag.features for sample in samples()}
    found = np.concatenate([model.score_bag(bags[key]).logits for key in index.patches["key"]])
    assert found == pytest.approx(expected, abs=1e-4)
    assert (found.argmax(1) == index.patches["label"]).mean() > 0.9
