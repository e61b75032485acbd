"""What a lab does with a model: the check on arrival, `evaluate` and `calibrate`."""

import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch
from generated_slides import write_slide
from scipy.special import expit
from sklearn import metrics
from small import settings_with, with_own_store
from typer.testing import CliRunner

from benchmarks import arrival
from histodg._util.images import decode
from histodg.cli import app
from histodg.deploy import fit, load_model
from histodg.deploy.card import FORMAT
from histodg.deploy.familiarity import DomainSample, ShiftDetector
from histodg.deploy.local.calibration import calibrate_on
from histodg.deploy.local.cases import Cases
from histodg.deploy.local.commands import calibrate, evaluate
from histodg.deploy.model import Scored
from histodg.deploy.prediction.command import predict
from histodg.errors import UserError
from histodg.sources.simulator import Simulator

OLD_MODEL = Path(__file__).parent / "stored" / "format-1" / "model.safetensors"


@pytest.fixture(scope="module", autouse=True)
def _no_worker_processes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("histodg._util.parallel.available_cores", lambda: 1)
        yield


@pytest.fixture(scope="module")
def workspace(_packed_once, tmp_path_factory):
    return with_own_store(_packed_once, tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def model_file(workspace, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    settings = settings_with(domains={"test": ["site_c"]}, train={"steps": 20, "eval_every": 20})
    fit("ERM", settings, workspace).save(folder / "model")
    return folder / "model"


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """<domain>/<class>/<slide>/N.png, with the domains' manifests beside them."""
    folder, simulator = tmp_path_factory.mktemp("sites"), Simulator(settings_with().simulator)
    for domain in ("site_a", "site_c"):
        rows = []
        for number, patch in enumerate(simulator.patches_of(domain)):
            path = folder / domain / patch.label / patch.group / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(patch.image)
            rows.append({"path": path, "label": patch.label, "group": patch.group})
        pd.DataFrame(rows).to_csv(folder / f"{domain}.csv", index=False)
    return folder


def run(*words):
    done = CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


@pytest.mark.slow
def test_evaluate_agrees_with_predict_and_scikit_learn(model_file, sites, tmp_path):
    output = run("evaluate", model_file, sites / "site_c", "--out", tmp_path)
    assert "Overlap" not in output and "site_c is unlike the training data" in output
    table = predict(None, model_file, sites / "site_c").table
    truth, called = table["path"].str.startswith("tumor"), table["prediction"] == "tumor"
    expected = {
        "accuracy": metrics.accuracy_score(truth, called),
        "f1": metrics.f1_score(truth, called),
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, called),
        "auroc": metrics.roc_auc_score(truth, table["p_tumor"]),
        "sensitivity": metrics.recall_score(truth, called),
        "specificity": metrics.recall_score(~truth, ~called),
        "loss": metrics.log_loss(truth, table["p_tumor"]),
    }
    (row,) = pd.read_csv(tmp_path / "scores.csv").to_dict("records")
    assert (row["domain"], row["samples"], row["patients"]) == ("site_c", 70, 5)
    assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert row["accuracy_low"] < row["accuracy"] < row["accuracy_high"]
    page = (tmp_path / "evaluation.html").read_text()
    predictions = pd.read_csv(tmp_path / "predictions.csv")
    assert page.count("data:image/jpeg") == min((truth != called).sum(), 8) > 0
    assert "research only" in page and "floor" in page
    assert not [text for text in ("site_c_slide", ".png", str(sites)) if text in page]
    keys = pd.read_csv(tmp_path / "keys.csv", index_col="key")
    assert set(re.findall(r"(?<=[> ])[SP]\d+(?=[<,])", page)) == set(keys.index)
    assert keys.loc["P1", "patient"].startswith("site_c_slide")
    wrong = predictions.loc[predictions["label"] != predictions["prediction"], "path"]
    assert set(keys["sample"].dropna()) <= set(wrong)


def test_without_patients_there_is_no_interval(model_file, sites, tmp_path):
    table = pd.read_csv(sites / "site_c.csv").drop(columns="group").assign(domain="<b>x</b>")
    found = evaluate(None, model_file, table, out=tmp_path)
    assert "on 70 patches; patients unknown." in str(found)
    row = pd.read_csv(tmp_path / "scores.csv").iloc[0]
    assert row.filter(regex="_low|_high|patients|floor").isna().all() and row["accuracy"] > 0
    page = (tmp_path / "evaluation.html").read_text()
    assert "<b>x</b>" not in page and "&lt;b&gt;x" in page and "calibration error" not in page
    assert calibrate(None, model_file, table).model.card.calibration.patients is None
    with pytest.raises(UserError, match="patients of these cases are unknown"):
        calibrate(None, model_file, table, sensitivity=0.5)


@pytest.mark.slow
def test_one_site_gives_the_same_scores_in_every_form(model_file, sites, tmp_path):
    table = pd.read_csv(sites / "site_c.csv")
    with zipfile.ZipFile(tmp_path / "site_c.zip", "w") as archive:
        for path in map(Path, table["path"]):
            archive.write(path, path.relative_to(sites / "site_c"))
    coded = table.assign(dx=table.pop("label").map({"normal": 0, "tumor": 1}), lab="site_c")
    expected = evaluate(None, model_file, sites / "site_c.csv").scores
    for source, options in [
        (tmp_path / "site_c.zip", {}),
        (coded, {"column": {"label": "dx"}, "map": {0: "normal", 1: "Tumour"}}),
    ]:
        assert evaluate(None, model_file, source, **options).scores.equals(expected)
    with pytest.raises(UserError, match=r"does not know: 0, 1\..*--map"):
        evaluate(None, model_file, coded, column={"label": "dx"})


@pytest.mark.slow
def test_one_class_leaves_some_measures_undefined(model_file, sites, tmp_path):
    table = pd.read_csv(sites / "site_c.csv").query("label == 'normal'")
    found = evaluate(None, model_file, table, out=tmp_path)
    row = pd.read_csv(tmp_path / "scores.csv").iloc[0]
    assert row[["auroc", "f1", "sensitivity"]].isna().all()
    assert row["specificity"] == row["accuracy"] and "local has no tumor" in str(found)
    with pytest.raises(UserError, match="All these cases are normal"):
        calibrate(None, model_file, table)


def test_a_model_that_is_no_better_than_chance_is_said_to_be(model_file, sites):
    table = pd.read_csv(sites / "site_c.csv")
    shuffled = table.assign(label=np.random.default_rng(0).permutation(table["label"]))
    assert "do not show that the model is better" in str(evaluate(None, model_file, shuffled))


@pytest.mark.slow
def test_annotated_slides_are_cut_at_the_model_s_scale(model_file, sites, tmp_path):
    patch = decode(next(sites.glob("site_c/tumor/*/*.png")).read_bytes())
    write_slide(tmp_path / "a.svs", np.tile(patch, (4, 4, 1)))
    square = {"type": "Polygon", "coordinates": [[[0, 0], [48, 0], [48, 48], [0, 48], [0, 0]]]}
    drawn = {
        "type": "Feature",
        "geometry": square,
        "properties": {"classification": {"name": "tumor"}},
    }
    (tmp_path / "a.geojson").write_text(json.dumps([drawn]))
    (tmp_path / "slides.csv").write_text("slide,annotation\na.svs,a.geojson\n")
    with pytest.raises(UserError, match="--patch-mpp"):
        evaluate(None, model_file, tmp_path / "slides.csv")
    found = evaluate(None, model_file, tmp_path / "slides.csv", patch_mpp=0.5, map="tumor=tumor")
    expected = load_model(model_file).predict([patch])[0, 1]
    assert found.predictions["p_tumor"].tolist() == pytest.approx([expected] * 4, abs=1e-5)


def test_overlap_is_found_in_the_workspace(workspace, model_file, sites, tmp_path):
    assert b"slide_0" not in model_file.read_bytes()
    known = pd.read_csv(sites / "site_a.csv").iloc[0]
    PIL.Image.open(known["path"]).rotate(90).save(tmp_path / "turned.tif")
    table = pd.read_csv(sites / "site_c.csv").head(4)
    table.loc[0, "group"] = "Site A slide 03"
    table.loc[1, "path"] = str(tmp_path / "turned.tif")
    found = evaluate(workspace, model_file, table)
    marked = found.predictions.dropna(subset="overlap").set_index("overlap")
    assert len(marked) == 2 and marked.loc["patient", "group"] == "Site A slide 03"
    assert marked.loc["sample", "path"].endswith("turned.tif")
    assert "has 1 patient named" in found.warnings[0] and "1 of these 4" in found.warnings[1]
    with pytest.raises(UserError, match="was trained on 1 of these 4 patches"):
        calibrate(workspace, model_file, table, sensitivity=0.5)


def test_predict_flags_a_new_site_and_not_a_known_one(model_file, sites):
    known, new = (predict(None, model_file, sites / site) for site in ("site_a", "site_c"))
    assert "resembles the training data" in str(known) and not known.table["unlike"].any()
    assert "as a whole is unlike" in str(new) and new.table["unlike"].all()


@pytest.mark.slow
def test_the_arrival_benchmark_holds_out_each_domain_of_a_study(workspace):
    flags = arrival.on_a_dataset(workspace, [])
    for site in ("site_a", "site_b", "site_c"):
        # In each trial a site is new to one check, and known to the two others.
        assert len(flags[site, True]) == arrival.TRIALS
        assert len(flags[site, False]) == 2 * arrival.TRIALS


def test_an_older_model_says_what_it_lacks_and_can_be_calibrated(sites, tmp_path):
    assert "lacks the check" in str(predict(None, OLD_MODEL, sites / "site_c", resize=True))
    done = calibrate(None, OLD_MODEL, sites / "site_c", resize=True, out=tmp_path / "new")
    assert "was not checked" in str(done) and load_model(tmp_path / "new").card.format == FORMAT


@pytest.mark.slow
@pytest.mark.parametrize(("seen", "arriving"), [(20, 20), (20, 1), (20, 400), (1, 1)])
def test_new_patients_of_known_domains_are_seldom_flagged(seen, arriving):
    random, alarms, hits = np.random.default_rng(0), [], []

    def patients(count, samples, centre):
        rows = random.normal(centre, 0.5, (count, 1, 8)) + random.normal(size=(count, samples, 8))
        return {"features": torch.tensor(rows).flatten(0, 1)}

    for _ in range(10):
        detector, limit = ShiftDetector.fit(
            [
                DomainSample(
                    patients(30, seen, centre),
                    patients(6, seen, centre),
                    np.arange(6).repeat(seen) + 6 * number,
                )
                for number, centre in enumerate([0, 10])
            ]
        )
        for centre, found in [(0, alarms), (5, hits)]:
            slides = detector.distances(patients(30, arriving, centre)).reshape(30, -1)
            found += [limit.judge([slide]).unlike for slide in slides]
    assert np.mean(alarms) <= 0.05 and np.mean(hits) > 0.9


def cases_of(odds, labels, groups):
    table = pd.DataFrame({"domain": "x", "group": groups, "origin": "", "label": labels, "hash": 0})
    return Cases(table, Scored(np.c_[0 * odds, odds].astype("f4"), None))


def test_the_gain_is_measured_on_patients_left_out(model_file):
    model = load_model(model_file)
    labels, groups = np.arange(20) % 2, [f"p{n}" for n in range(20)]

    def accuracies(odds, sensitivity=None):
        done = calibrate_on(model, cases_of(odds, labels, groups), sensitivity)
        return [scores.measures["accuracy"].value for scores in (done.before, done.after)]

    assert accuracies(labels + 3.0) == [0.5, 1]
    # The final threshold calls the one faint tumor rightly, but only since it has seen it.
    assert accuracies(np.where(np.arange(20) == 1, -2.0, 6.0 * labels - 3), 0.7) == [0.95, 0.95]


def test_the_card_states_what_a_target_rests_on(model_file, tmp_path):
    labels = np.arange(118) % 2
    cases = cases_of(6.0 * labels - 3, labels, [f"p{n}" for n in range(118)])
    calibrate_on(load_model(model_file), cases, 0.95).model.save(tmp_path / "new")
    card = load_model(tmp_path / "new").card
    assert card.calibration.sensitivity_interval == pytest.approx((0.05 ** (1 / 59), 1))
    assert (card.calibration.positive_patients, card.calibration.specificity) == (59, 1)
    assert "(90% interval 95.0 to 100.0, from 59 patients" in dict(card.facts())["Calibration"]


@pytest.mark.parametrize(
    ("groups", "labels", "sensitivity", "message"),
    [
        ("aabbccdd", "01010101", None, "of 4 patients"),
        ("aabcdefg", "11000000", None, "Only one patient has tumor"),
        ("abcdefgh", "01010101", 95, "such as 0.95"),
        ("abcdefgh" * 50, "01010101" * 50, 0.95, "takes 59 patients .* have 4.* at most 0.47"),
        ("abcdefghijklmnop", "10" * 8, 0.6, "do not show .* better than chance"),
    ],
    ids=["patients", "class", "percent", "positive patients", "chance"],
)
def test_calibrate_refuses_what_it_cannot_fit(model_file, groups, labels, sensitivity, message):
    cases = cases_of(np.linspace(0, 8, len(groups)), [*map(int, labels)], [*groups])
    with pytest.raises(UserError, match=message):
        calibrate_on(load_model(model_file), cases, sensitivity)


@pytest.mark.slow
def test_a_calibrated_model_is_a_new_file_that_predict_obeys(
    workspace, model_file, sites, tmp_path
):
    first, new, site = model_file.read_bytes(), tmp_path / "new", sites / "site_c"
    assert "cross-validation" in run("calibrate", model_file, site, "--out", new)
    with pytest.raises(UserError, match="itself"):
        calibrate(None, model_file, site, out=model_file, force=True)
    assert model_file.read_bytes() == first and b"slide_0" not in new.read_bytes()

    fitted = load_model(new).card.calibration
    before, after = (predict(None, model, site).table for model in (model_file, new))
    odds = np.log(before["p_tumor"] / before["p_normal"]) / fitted.temperature
    assert after["p_tumor"].tolist() == pytest.approx(expit(odds).tolist(), abs=1e-5)
    assert (after["prediction"] == "tumor").equals(after["p_tumor"] >= fitted.threshold)
    again = calibrate(workspace, new, site).model
    assert again.card.calibration.temperature == pytest.approx(fitted.temperature, rel=1e-3)
    assert "calibration data has 5 patients" in evaluate(workspace, again, site).warnings[0]


@pytest.mark.slow
def test_a_calibration_does_not_replace_that_of_other_cases(model_file, sites, tmp_path):
    table, out = pd.read_csv(sites / "site_c.csv"), tmp_path / "new"
    for name, rows in [("a", table[::2]), ("b", table[1::2])]:
        (tmp_path / name).mkdir()
        rows.to_csv(tmp_path / name / "cases.csv", index=False)
    for _ in range(2):
        calibrate(None, model_file, tmp_path / "a" / "cases.csv", out=out)
    first = out.read_bytes()
    with pytest.raises(UserError, match="is a different model"):
        calibrate(None, model_file, tmp_path / "b" / "cases.csv", out=out)
    assert out.read_bytes() == first
