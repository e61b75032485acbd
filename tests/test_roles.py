"""`domains.train`, `domains.validate` and `domains.test`."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from small import packed_workspace, settings_with, train, with_own_store

from histodg._util.images import decode, encode
from histodg.algorithms import ALGORITHMS
from histodg.deploy import fit
from histodg.errors import UserError
from histodg.migrations.runs import RULES_OF_TWO_DOMAINS
from histodg.planning.applicability import inapplicable_reasons
from histodg.planning.checks import check_settings
from histodg.planning.folds import plan_folds, roles_of
from histodg.planning.specs import plan_features, plan_runs
from histodg.runs.predictions import score
from histodg.runs.store import StoredRun
from histodg.sources.simulator import Simulator
from histodg.targets.classes import CLASS_MEASURES

FIVE = {"sites": 5}
ROLES = {"train": ["site_b", "site_c"], "validate": ["site_d"], "test": ["site_a"]}
SIMULATOR = Simulator(settings_with(simulator=FIVE).simulator)


def patches_of(scrambled, domain):
    patches, random = list(SIMULATOR.patches_of(domain)), np.random.default_rng(0)
    if domain not in scrambled:
        return patches
    labels = random.permutation([patch.label for patch in patches]).tolist()
    return [
        replace(patch, label=label, image=encode(255 - random.permutation(decode(patch.image))))
        for patch, label in zip(patches, labels, strict=True)
    ]


def five_sites(folder, scrambled):
    return packed_workspace(folder / "workspace", partial(patches_of, scrambled), SIMULATOR.info)


@pytest.fixture(scope="module")
def _both(tmp_path_factory):
    return [five_sites(tmp_path_factory.mktemp("five"), s) for s in ((), ("site_a", "site_e"))]


@pytest.fixture
def five(_both, tmp_path):
    return with_own_store(_both[0], tmp_path / "plain")


@pytest.fixture
def scrambled(_both, tmp_path):
    """The same, but for the labels and pixels of site_a and site_e."""
    return with_own_store(_both[1], tmp_path / "scrambled")


@pytest.mark.parametrize(
    ("domains", "trains", "held_out"),
    [
        ({}, None, ["0", "1", "2", "3"]),
        ({"train": [3, 2, 1, 0], "test": None}, None, ["0", "1", "2", "3"]),
        ({"train": [3, 0]}, "03", ["0", "3"]),
        ({"validate": 1}, "023", ["0", "2", "3"]),
        ({"test": [3, 1, 3]}, "02", ["13"]),
        ({"train": [0, 2], "validate": [1]}, "02", ["0", "2"]),
        ({"train": 0, "test": [2]}, "0", ["2"]),
        ({"validate": [1], "test": [2]}, "03", ["2"]),
        ({"train": [0], "validate": [1], "test": [2]}, "0", ["2"]),
    ],
)
def test_every_combination_has_a_meaning(domains, trains, held_out):
    settings, names = settings_with(domains=domains), list("0123")
    roles = roles_of(settings, names)
    assert "".join(roles.train) == (trains or "0123")
    info = SIMULATOR.info.model_copy(update={"domains": names})
    assert ["".join(fold.held_out) for fold in plan_folds(settings, info)] == held_out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"domains": {"test": ["site_x"]}}, "in domains.test, 'site_x'. Did you mean"),
        ({"domains": {"test": "site_a,site_b"}}, r"in brackets: \[site_a,site_b\]"),
        ({"domains": {"validation": ["site_a"]}}, "Did you mean 'domains.validate'"),
        ({"domains": {"train": "site_a", "test": "site_a"}}, "both domains.train and domains.test"),
        ({"domains": {"validate": "site_a", "test": ["site_b", "site_c"]}}, "leave no domain"),
        ({"domains": {"train": "site_a"}}, "Name the domains to test on"),
        ({"domains": {"test": "site_a"}, "sweep": {"leave_one_domain_out": True}}, "cannot go"),
        ({"domains": {"test": ["site_a", "site_b"]}, "algorithms": "CORAL"}, "CORAL needs two"),
        ({"domains": {"test": "site_a"}, "report": {"selection": "oracle"}}, "choose by the test"),
        ({"report": {"metric": "auc"}}, "Did you mean 'auroc'"),
        ({"report": {"select_by": "balanced"}}, "Did you mean 'balanced_accuracy'"),
    ],
)
def test_a_design_that_cannot_work_is_refused(packed, changes, message):
    with pytest.raises(UserError, match=message):
        check_settings(settings_with(**changes), packed)


@pytest.mark.parametrize(
    "domains", [{"train": ["site_a", "site_b"]}, {"test": ["site_a", "site_b"]}]
)
def test_rules_that_compare_domains_are_not_applicable_with_one(packed, domains):
    settings = settings_with(algorithms=list(ALGORITHMS), domains=domains)
    left_out = list(inapplicable_reasons(settings, packed))
    assert set(left_out) == RULES_OF_TWO_DOMAINS
    assert "two training domains" in inapplicable_reasons(settings, packed)["CORAL"]
    assert {spec.method for spec in plan_runs(settings, packed)} == {*ALGORITHMS} - {*left_out}


@pytest.mark.slow
def test_one_training_serves_all_test_domains_and_unlisted_ones_are_not_embedded(five):
    roles = {"train": ["site_b"], "validate": ["site_d"], "test": ["site_e", "site_a"]}
    changes = {"domains": roles, "simulator": FIVE, "train": {"frozen": True}}
    settings = settings_with(**changes)
    (spec,) = plan_runs(settings, five)
    record, predictions = train(five, **changes)
    assert list(record.held_out) == list(predictions["domain"].unique()) == ["site_a", "site_e"]
    assert not any("site_c" in name for name in plan_features([spec], settings, five))
    best = record.best("auroc")
    assert {d: scores.patches for d, scores in best.validation.items()} == {"site_d": 70}
    assert list(best.in_domain) == ["site_b"]
    assert best.mean_in_domain("accuracy") == best.in_domain["site_b"].accuracy


@pytest.mark.slow
@pytest.mark.parametrize("validate", [["site_d"], []])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_test_domain_touches_neither_weights_nor_choice(five, scrambled, frozen, validate):
    changes = {
        "algorithms": ["CORAL+RandStainNA"],
        "domains": {**ROLES, "validate": validate},
        "train": {"frozen": frozen, "views": 1, "keep_weights": True},
    }
    ours, theirs = (train(workspace, **changes)[0] for workspace in (five, scrambled))
    assert ours.held_out != theirs.held_out
    assert [c.validation for c in ours.checkpoints] == [c.validation for c in theirs.checkpoints]
    for metric in CLASS_MEASURES:
        step = ours.best(metric).step
        assert step == theirs.best(metric).step
        weights = [
            load_file(StoredRun.of(workspace, record.spec.key).weights_at(record, step))
            for workspace, record in [(five, ours), (scrambled, theirs)]
        ]
        torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.slow
def test_fit_honours_the_roles_and_the_measure(five, scrambled):
    changes = {
        "domains": ROLES,
        "sweep": {"draws": 2},
        "train": {"frozen": True, "steps": 40, "eval_every": 2},
    }
    patches, choices = patches_of((), "site_d"), set()
    images = [decode(patch.image) for patch in patches]
    labels = np.array([SIMULATOR.info.classes.index(patch.label) for patch in patches])
    for metric in CLASS_MEASURES:
        settings = settings_with(**changes, report={"metric": metric, "select_by": "own"})
        ours, theirs = (fit("ERM", settings, workspace) for workspace in (five, scrambled))
        assert np.array_equal(ours.predict(images), theirs.predict(images))
        card = ours.card
        assert (card.spec.training_domains, list(card.validation)) == (ROLES["train"], ["site_d"])
        records = [StoredRun(folder).finished() for folder in (five.local / "runs").iterdir()]
        scores = [c.mean_validation(metric) for record in records for c in record.checkpoints]
        assert card.validation["site_d"].of(metric) == max(scores)
        found = score(labels, ours.predict(images), 1).loss
        assert found == pytest.approx(card.validation["site_d"].loss, abs=1e-4)
        choices.add((card.spec.draw, card.step))
    assert len(choices) > 1


def test_fit_warns_if_the_runs_are_of_other_settings(packed, capsys):
    train(packed, train={"steps": 4})
    fit("ERM", settings_with(train={"steps": 4}), packed)
    assert "warning" not in capsys.readouterr().err
    fit("ERM", settings_with(train={"steps": 2}), packed)
    said = capsys.readouterr().err
    assert "has train.steps=2, but the workspace's latest runs have train.steps=4" in said
