"""`histodg auto`, and the blend that it fits."""

import json
import time

import numpy as np
import pandas as pd
import pytest
from cohorts import write_cohort
from generated_slides import add_slides, generate_slides
from scipy.special import softmax
from small import packed_workspace, settings_with

from benchmarks import auto_bias
from histodg import Study, UserError, load_model
from histodg.analysis.blend import not_clearly_worse
from histodg.analysis.recalibration import Recalibration
from histodg.analysis.tallies import tally_of
from histodg.auto.budget import Budget
from histodg.auto.command import why_skipped
from histodg.auto.outcome import seeming_contradiction
from histodg.auto.portfolio import Candidate, portfolio
from histodg.config import load_settings, parse_settings
from histodg.dataset import DatasetInfo
from histodg.deploy import fit
from histodg.deploy.card import Calibration
from histodg.render.for_a_paper import score_out_of_fold
from histodg.shards.index import Location, read_index
from histodg.shards.pack import pack_dataset
from histodg.shards.reader import open_reader
from histodg.sources.reading import open_source
from histodg.sources.simulator import Simulator
from histodg.targets import Classes

pytestmark = pytest.mark.usefixtures("one_worker")

QUICK = {"train.steps": 10, "train.eval_every": 5, "sweep.trials": 2, "domains.folds": 3}


def test_only_a_method_that_is_clearly_behind_is_left_out():
    merits = np.array([[0.8] * 4, [0.79] * 4, [0.7] * 4, [0.5, 0.6, 0.9, 0.9]])
    assert not_clearly_worse(merits, np.ones(4)).tolist() == [True, True, False, True]
    assert not_clearly_worse(merits[:, :1], np.ones(1)).all()


@pytest.mark.parametrize("unbalanced", [0, 1])
def test_recalibration_undoes_overconfidence_and_answers_for_balanced_accuracy(unbalanced):
    random = np.random.default_rng(0)
    labels = (random.random(20_000) < 0.2).astype(int)
    evidence = random.normal(labels - 0.5)  # These are the true log odds, were the classes even.
    too_sure = softmax(np.c_[0 * evidence, 3 * evidence + 1 + unbalanced * np.log(0.25)], 1)
    found = Recalibration.fit(too_sure, labels, np.arange(len(labels)) % 500, unbalanced)
    adjusted = found.apply(too_sure)[:, 1]
    assert found.slope == pytest.approx(1 / 3, abs=0.02)
    assert adjusted.mean() == pytest.approx(0.2, abs=0.01)
    assert ((adjusted > found.shares[1]) == (evidence > 0)).mean() > 0.97


def test_a_rare_class_that_no_model_knows_does_not_flatten_the_others():
    random = np.random.default_rng(0)
    labels = np.r_[np.arange(400) % 2, [2] * 8]
    evidence = random.normal(np.minimum(labels, 1) - 0.5)
    probabilities = softmax(np.c_[-evidence / 2, evidence / 2, 0 * evidence - 7], 1)
    assert Recalibration.fit(probabilities, labels, np.arange(408) % 20).slope > 0.2


def test_a_method_that_knows_how_rare_a_class_is_does_not_count_that_twice():
    random = np.random.default_rng(0)
    labels = (random.random(600) < 0.1).astype(int)
    true = softmax(np.c_[0 * labels, random.normal(labels - 0.5) + np.log(1 / 9)], 1)
    found = Recalibration.fit(true, labels, np.arange(600) % 3, unbalanced=1)
    assert found.apply(true)[:, 1].mean() == pytest.approx(labels.mean(), abs=0.01)


def test_folds_are_ranked_together_as_one_model_would_rank_them():
    """Each fold starts from the other's shares, which alone would rank them in reverse."""
    rows = pd.DataFrame({"domain": np.repeat(["a", "b"], 10), "key": range(20), "group": ""})
    rows["label"] = [1] * 2 + [0] * 8 + [1] * 8 + [0] * 2
    rows["share1"] = np.repeat([0.75, 0.25], 10)
    odds = rows["share1"] / (1 - rows["share1"]) * np.where(rows["label"], 2, 0.5)
    rows = rows.assign(share0=1 - rows["share1"], p0=1 / (1 + odds), p1=odds / (1 + odds))
    target = Classes(["no", "yes"], 1)
    assert tally_of(rows, target).score("auroc") == 1 == tally_of(rows, target).score("accuracy")
    scores = score_out_of_fold(rows, target, np.arange(20))
    assert scores["auroc"].value == scores["ppv"].value == 1
    assert scores["brier"].value == pytest.approx(((rows["p1"] - rows["label"]) ** 2).mean())


@pytest.mark.slow
def test_on_random_labels_the_best_row_flatters_and_the_blend_hardly_does():
    scenario, random = auto_bias.Scenario((0,) * 6, alike=0), np.random.default_rng(0)
    blend, best, _ = np.mean([auto_bias.study(scenario, random) for _ in range(100)], 0)
    assert abs(blend) < 0.015 and best > 0.04


def test_an_interval_that_disagrees_with_the_result_is_explained():
    assert seeming_contradiction(True, usable=True) == seeming_contradiction(False, False) == ""
    assert "several methods were tried" in seeming_contradiction(True, usable=False)
    assert "may not at others" in seeming_contradiction(False, usable=True)


def test_the_portfolio_follows_the_data_and_a_backbone_that_the_user_names():
    def usual(settings=None, **fields):
        info = DatasetInfo(name="x", domains=["a", "b"], positive=None, size=8, **fields)
        candidates = portfolio(info, parse_settings(settings or {}))
        return [method for each in candidates if each.usual for method in each.methods]

    assert usual(kind="bags", classes=[], target_kind="survival") == ["Probe", "ERM"]
    assert "Probe+Spread+SiteIntercepts" in usual(kind="bags", classes=["a", "b"])
    assert "Probe+kaiko-s16+224px" in usual(classes=["a", "b"])
    own = usual({"train": {"backbone": "uni"}}, classes=["a", "b"])
    assert own == ["Probe", "ERM+Balanced", "Probe+PerPatch"]


@pytest.mark.slow
def test_a_candidate_is_skipped_for_want_of_time_or_of_its_weights(packed, monkeypatch):
    settings, network = settings_with(), Candidate(("ERM+Balanced",))
    assert why_skipped(network, settings, packed, Budget(packed, 60, time.monotonic())) is None
    late = Budget(packed, 1, time.monotonic())
    assert why_skipped(network, settings, packed, late) == "needs at least 1 more minute"

    def unreachable(*arguments):
        raise OSError("no connection")

    monkeypatch.setattr("histodg.models.hub.hf_hub_download", unreachable)
    encoder = Candidate(("Probe+kaiko-s16",))
    assert why_skipped(encoder, settings, packed, None) == "cannot be downloaded"


def test_an_encoder_that_has_seen_tcga_is_not_tried_on_tcga(tmp_path):
    simulator = Simulator(settings_with().simulator)
    info = simulator.info.model_copy(update={"from_tcga": True})
    workspace = packed_workspace(tmp_path / "study", info=info)
    late = Budget(workspace, 0.1, time.monotonic())  # More minutes would not help.
    reason = why_skipped(Candidate(("Probe+kaiko-s16",)), settings_with(), workspace, late)
    assert reason.startswith("was pretrained on TCGA")


@pytest.mark.slow
def test_one_command_leads_from_a_table_to_a_model_that_dvc_reproduces(
    tmp_path, shell, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    cohort = write_cohort(tmp_path / "features")
    cohort.to_csv(tmp_path / "my cohort.csv", index=False)
    changes = [f"-S{name}={value}" for name, value in QUICK.items()]
    changes.append("-Salgorithms=[Probe,HEDJitter]")  # The second does not apply to features.
    printed = shell("histodg", "auto", "my cohort.csv", "--synthetic", *changes, cwd=tmp_path)
    lines, root = (
        dict(line.split(":", 1) for line in printed.splitlines()[-10:]),
        tmp_path / "study",
    )
    assert "143 slides of 143 patients from 10 sites" in lines["Cohort"]
    assert "shown to do better" in lines["Result"] and "synthetic" in lines["Use"]
    assert "Blend" in (root / "report" / "report.html").read_text("utf-8")
    assert "path: model.safetensors" in (root / "dvc.lock").read_text()
    assert "\nalgorithms: [Probe, " in (root / "params.yaml").read_text("utf-8")
    assert not (root / "model.safetensors.dvc").exists()

    model, report = load_model(root / "model.safetensors"), Study(root).report()
    (verdict,) = report.to_dict()["verdicts"]
    applicable = "ERM+Balanced,Probe,Probe+Spread+SiteIntercepts"
    assert verdict["command"] == f"histodg fit Blend -S 'algorithms=[{applicable}]'"
    assert model.card.held_out.forecast.model_dump(mode="json") == verdict["forecast"]
    assert f"AUROC is {100 * model.card.held_out.overall:.1f}" in lines["Score"]
    summary = json.loads((root / "metrics" / "summary.json").read_text())
    assert summary["score"] == pytest.approx(model.card.held_out.overall, abs=1e-6)
    assert all(m.method.probe or m.spec.final_step for m in model.card.members)
    assert model.card.threshold == pytest.approx((cohort["label"] == "tumor").mean(), abs=0.01)
    evaluation = json.loads(json.dumps(model.evaluate(cohort).to_dict(), allow_nan=False))
    assert (model.evaluate(cohort).predictions["overlap"] == "sample").all()
    assert next(row for row in evaluation["scores"] if row["domain"] == "pooled")["auroc"] > 0.9

    # Neither another cohort nor another command replaces the model.
    with pytest.raises(UserError, match="is the model of my_cohort"):
        Study.auto(cohort, out=root, name="other")
    with pytest.raises(UserError, match="would replace any other model"):
        model.calibrate(cohort).model.save(root / "model.safetensors", force=True)

    # A temperature alone changes no answer.
    local = Calibration(temperature=3, threshold=None, sensitivity=None, patients=9, domains=[])
    tempered = type(model)(
        model.card.model_copy(update={"calibration": local}), model.tensors(), None
    )
    answers = [own.evaluate(cohort).predictions["prediction"] for own in (model, tempered)]
    assert answers[0].equals(answers[1])

    # No fold has a say in the blend that scores it.
    results = report.results
    blender, folds = results.blenders["my_cohort"], list(results.folds("my_cohort").values())
    pick = results.picks("my_cohort", "Blend", folds[0][0], "auroc")[0]
    others = [*folds[1], *folds[2]]
    assert pick.recalibration == blender.mixture(blender.candidates, others).recalibration
    share = (cohort["label"][cohort["site"].isin(others)] == "tumor").mean()
    assert pick.recalibration.shares[1] == pytest.approx(share, abs=0.003)
    page = root / "report" / "report.html"
    assert shell("git", "check-ignore", str(page), cwd=root).strip() == str(page)
    # All three balance their classes, so none of them holds the classes' shares already.
    assert all(results.runs("my_cohort", m)[0].spec.balances_classes for m in blender.candidates)
    found = blender.final.recalibration
    with monkeypatch.context() as patch:
        patch.setattr("histodg.runs.spec.RunSpec.balances_classes", True)
        assert (
            blender.mixture(blender.candidates, results.domains["my_cohort"]).recalibration == found
        )
    assert pick.recalibration != blender.final.recalibration == model.card.recalibration

    # A lost model comes back, and nothing is trained for it.
    content = (root / "model.safetensors").read_bytes()
    (root / "model.safetensors").unlink()
    again = shell("dvc", "repro", "--single-item", "--no-run-cache", "--force", "fit", cwd=root)
    assert "0 to train" in again and (root / "model.safetensors").read_bytes() == content


def test_an_earlier_model_and_a_folder_that_is_no_workspace_are_left_alone(workspace, tmp_path):
    (workspace.root / "model.safetensors").write_text("mine")
    with pytest.raises(UserError, match="from an earlier fit"):
        Study.auto("cohort.csv", out=workspace.root)
    with pytest.raises(UserError, match="not an empty folder"):
        Study.auto("cohort.csv", out=tmp_path)
    with pytest.raises(UserError, match="no workspace to continue"):
        Study.auto(None, out=tmp_path / "new")
    with pytest.raises(UserError, match="ensemble must be methods"):
        Study.auto("cohort.csv", out=tmp_path / "new", settings={"report.ensemble": "trials"})
    with pytest.raises(UserError, match="from --name"):
        Study.auto("cohort.csv", out=tmp_path / "new", settings={"dataset": "other"})
    with pytest.raises(UserError, match="above 0"):
        Study.auto("cohort.csv", out=tmp_path / "new", minutes=0)


@pytest.mark.slow
def test_labels_dealt_at_random_give_no_usable_model(tmp_path):
    study, cohort = Study.create(tmp_path / "study"), write_cohort(tmp_path / "features")
    study.add("luck", cohort.assign(label=np.random.default_rng(0).permutation(cohort["label"])))
    workspace, source = study.workspace, open_source(study.workspace, "luck")
    settings = load_settings(workspace.params).changed({**QUICK, "algorithms": ["Probe"]})
    pack_dataset(source.info, source.patches_of, Location.of(workspace, "luck"), settings.shards)
    card = fit("Blend", settings.changed({"sweep.trials": 1}), workspace).card
    assert card.held_out.overall == pytest.approx(0.5, abs=0.13)
    assert "no usable model" in card.notice


@pytest.mark.slow
@pytest.mark.parametrize("training", [[], ["large"]])
def test_with_test_sites_a_blend_is_tuned_on_folds_of_the_others(tmp_path, training):
    study, cohort = Study.create(tmp_path / "study"), write_cohort(tmp_path / "features")
    roles = {"domains.test": ["second"], "domains.train": training, "sweep.trials": 1}
    cards, workspace = [], study.workspace
    flipped = cohort["label"].map({"tumor": "normal", "normal": "tumor"})
    for labels in (cohort["label"], flipped.where(cohort["site"] == "second", cohort["label"])):
        study.add("mine", cohort.assign(label=labels))
        source = open_source(workspace, "mine")
        settings = load_settings(workspace.params).changed({**QUICK, **roles})
        pack_dataset(
            source.info, source.patches_of, Location.of(workspace, "mine"), settings.shards
        )
        cards.append(fit("Blend", settings.changed({"algorithms": ["Probe"]}), workspace).card)
    assert cards[0].recalibration is not None
    assert cards[0].recalibration == cards[1].recalibration
    assert [list(card.held_out.scores) for card in cards] == [["second"]] * 2
    assert cards[0].held_out.overall == pytest.approx(1 - cards[1].held_out.overall)


@pytest.fixture
def keeping_all(monkeypatch):
    monkeypatch.setattr("histodg.analysis.blend.LEAST_LAG", 1)


@pytest.mark.slow
def test_a_blend_of_frozen_and_fine_tuned_backbones_is_the_mean_of_its_members(
    packed, tmp_path, keeping_all
):
    methods = ["Probe", "Probe+16px+PerPatch", "ERM+Balanced", "Probe+Reinhard"]
    settings = settings_with(algorithms=methods)
    fit("Blend", settings, packed).save(tmp_path / "model")
    model = load_model(tmp_path / "model")
    assert [member.spec.method for member in model.card.members] == methods[:3]
    assert model.card.frozen_numbers == [0, 1, None]
    images = [*map(open_reader(read_index(Location.of(packed, "demo"))).image, range(8))]
    card, each = model.card, []
    for number in range(3):
        weights = np.eye(3)[number] + 1e-9
        others = [
            m.model_copy(update={"weight": w})
            for m, w in zip(card.others, weights[1:], strict=True)
        ]
        alone = card.model_copy(
            update={"weight": weights[0], "others": others, "recalibration": None}
        )
        each.append(type(model)(alone, model.tensors(), None).predict(images))
    assert each[1] == pytest.approx(fit(methods[1], settings, packed).predict(images), abs=1e-4)
    expected = card.recalibration.apply(np.mean(each, 0))
    assert model.predict(images) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_a_blend_on_whole_slides_embeds_with_each_backbone_and_knows_its_slides(
    tmp_path, keeping_all
):
    generate_slides(tmp_path / "slides")
    add_slides(workspace := Study.create(tmp_path / "study").workspace, tmp_path / "slides")
    methods, size = ["Probe", "ERM+16px"], {"steps": 4, "frozen": True}
    settings = settings_with(dataset="mine", algorithms=methods, train=size)
    model = fit("Blend", settings, workspace)
    assert model.card.bags.width == 2 * model.networks.first_width
    found = model.evaluate(tmp_path / "slides" / "manifest.csv")
    assert (found.predictions["overlap"] == "sample").all()
