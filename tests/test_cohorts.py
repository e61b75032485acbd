"""Uneven sites and every kind of target, from `add` to a verdict, a model and its evaluation."""

import re
from functools import partial

import numpy as np
import pandas as pd
import pytest
from cohorts import SIZES, SURVIVAL, write_cohort

from histodg import Study, UserError, load_model
from histodg.algorithms import ALGORITHMS
from histodg.algorithms.distributed import World, on_cpu_ranks
from histodg.audit.findings import findings
from histodg.config import load_settings
from histodg.planning.applicability import inapplicable_reasons
from histodg.planning.specs import plan_runs
from histodg.runs.finder import RunFinder
from histodg.shards.index import Location, read_index
from histodg.shards.pack import pack_dataset
from histodg.sources.reading import open_source
from histodg.sweep.executor import train_runs
from histodg.training.fold_samples import FoldSamples
from histodg.training.order import FEWEST_ALIGNED
from histodg.training.runner import Runner
from histodg.workspace import ORIGINAL
from histodg.workspace.cache import Cache
from histodg.workspace.dvc import build_shards

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_worker")]

QUICK = {"train.steps": 20, "train.eval_every": 10, "hparams.lr": 0.02, "sweep.trials": 2}
TARGETS = {
    "classes": {},
    "survival": {"column": SURVIVAL},
    "number": {"column": {"value": "purity"}},
    "grades": {"column": {"label": "grade"}, "order": "low,mid,high"},
}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("cohort"))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return Study.create(tmp_path_factory.mktemp("cohorts") / "study")


def packed(study, name, table, **options):
    """Adds a dataset and packs it without DVC. Returns its settings."""
    study.add(name, table, synthetic=True, **options)
    workspace, source = study.workspace, open_source(study.workspace, name)
    settings = load_settings(workspace.params).changed({"dataset": name, **QUICK})
    pack_dataset(source.info, source.patches_of, Location.of(workspace, name), settings.shards)
    return settings


def trained(study, settings, **changes):
    """Trains the runs here, as a sweep would, and reports on them."""
    settings = settings.changed(changes)
    train_runs(plan_runs(settings, study.workspace), settings, study.workspace, workers=1)
    return study.report(datasets=settings.dataset)


def scores_of(report, method="ERM"):
    return report.scores.query("algorithm == @method").set_index("domain")["score"]


def test_a_survival_study_runs_from_its_table_to_a_page_and_a_model(study, cohort, tmp_path):
    study.add("lives", cohort, column=SURVIVAL, synthetic=True)
    assert "censored  event" in study.inspect("lives")
    settings = QUICK | {"domains.folds": 3}
    study.sweep(datasets=["lives"], algorithms=["ERM", "SD"], settings=settings, workers=1)
    report = study.report(out=tmp_path, datasets="lives", subgroup=["sex", "age"])

    scores, forecast = scores_of(report), report.chapters[0].verdict.forecast
    assert {"average", "overall", "pooled", "sex=female", *SIZES} <= set(scores.index)
    assert min(scores["overall"], scores["pooled"], scores["sex=male"]) > 0.7
    assert forecast.low < forecast.score == pytest.approx(scores["overall"], abs=1e-6)
    assert "SD: not applicable, as it needs unordered classes" in report.text()
    assert report.text().count("expect") == 1 and forecast.sentences("ERM") in report.verdict
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "143 synthetic slides of 143 patients from 10 sites" in page
    assert "Kaplan-Meier" in (tmp_path / "figures/lives-pooled-curves.svg").read_text("utf-8")
    patients = pd.read_csv(tmp_path / "tables/lives-predictions.csv")
    assert sorted(patients["time"]) == sorted(cohort["days"])
    assert not [f for f in tmp_path.rglob("*.*") if f.is_file() and b"patient-" in f.read_bytes()]

    # The fit takes the sweep's settings, or it would find no forecast.
    study.fit("ERM", dataset="lives", out=tmp_path / "model.safetensors")
    model = load_model(tmp_path / "model.safetensors")
    assert model.card.held_out.forecast == forecast and "At one new site" in model.card.summary()
    answers = study.predict(model, cohort[["path"]].head(20), out=tmp_path / "answers").table
    curves = answers.filter(like="survival_at_").to_numpy()
    assert (np.diff(curves) <= 0).all() and curves[answers["risk"].argmax(), -1] == curves.min()
    found = model.evaluate(cohort, column=SURVIVAL, subgroup="sex", out=tmp_path / "evaluation")
    rows = found.scores.set_index("domain")
    assert list(rows.index[-5:]) == ["average", "overall", "pooled", "sex=female", "sex=male"]
    assert 0.7 < rows.at["pooled", "c_index_low"] < rows.at["pooled", "c_index"]
    in_months = cohort.assign(days=cohort["days"] / 32)
    with pytest.raises(UserError, match=r"The times of .* seem to be in another unit"):
        model.evaluate(in_months, column=SURVIVAL)
    with pytest.raises(UserError, match=r"multiplied by 0\.03125, seem to be in another unit"):
        model.evaluate(in_months, column=SURVIVAL, unit_factor=1 / 32)
    converted = model.evaluate(in_months, column=SURVIVAL, subgroup="sex", unit_factor=32)
    pd.testing.assert_frame_equal(converted.scores, found.scores)
    as_given = model.evaluate(in_months, column=SURVIVAL, unit_factor=1).predictions
    assert as_given["time"].max() == in_months["days"].max()
    with pytest.raises(UserError, match="cannot be calibrated"):
        model.calibrate(cohort, column=SURVIVAL)
    with pytest.raises(UserError, match="has no classes"):
        model.export(to="onnx", out=tmp_path / "model.onnx")


def test_an_error_is_judged_in_its_own_unit_and_lower_is_better(study, cohort, tmp_path):
    settings = packed(study, "purity", cohort, **TARGETS["number"])
    trained(study, settings, algorithms=["ERM", "CORAL"], **{"domains.folds": 3})
    report = study.report(datasets="purity", metric="mae", out=tmp_path)
    errors = report.scores.query("domain == 'overall'")["score"]
    assert errors.is_monotonic_increasing and errors.iloc[0] < 5
    reached, constant = re.search(
        r"reaches (\S+) and a constant answer (\S+)\. ", report.verdict
    ).groups()
    assert float(reached) == pytest.approx(errors.iloc[0], abs=1e-3) and 6 < float(constant) < 10
    assert "shown to beat chance" in report.verdict and "better than chance" in report.verdict

    model = study.fit("ERM", dataset="purity", settings=QUICK | {"report.ensemble": "trials"})
    answers = study.predict(model, cohort[["path"]]).table["prediction"]
    assert np.abs(answers - cohort["purity"]).mean() < 4

    shares, column = cohort.assign(purity=cohort["purity"] / 100), TARGETS["number"]["column"]
    with pytest.raises(UserError, match=r"The values of .* seem to be in another unit"):
        model.evaluate(shares, column=column)
    with pytest.raises(UserError, match="--unit-factor must be above 0"):
        model.evaluate(shares, column=column, unit_factor=0)
    scores = model.evaluate(shares, column=column, unit_factor=100).scores.set_index("domain")
    assert scores.at["pooled", "mae"] == pytest.approx(np.abs(answers - cohort["purity"]).mean())


@pytest.mark.parametrize(("target", "column"), [("survival", "days"), ("number", "purity")])
def test_the_audit_names_a_site_whose_outcomes_are_in_another_unit(study, cohort, target, column):
    def warnings(name, table):
        settings = packed(study, name, table, **TARGETS[target])
        found = findings(read_index(Location.of(study.workspace, name)), [], settings.split)
        return [warning for warning in found if "another unit" in warning]

    assert warnings(f"one_unit_{target}", cohort) == []
    mixed = cohort[column].where(cohort["site"] != "third", cohort[column] / 365)
    (warning,) = warnings(f"two_units_{target}", cohort.assign(**{column: mixed}))
    assert re.findall(r"(\w+): [\d.]+, against", warning) == ["third"]


@pytest.mark.parametrize("target", ["grades", "survival"])
def test_patches_of_one_site_get_folds_of_patients_and_no_forecast(study, tmp_path, target):
    table = write_cohort(tmp_path / "patches", "patches", {"only": 90})
    name, options = f"patches_{target}", TARGETS[target]
    network = {"train.backbone": "tiny", "train.frozen": True, "sweep.draws": 1, "sweep.trials": 1}
    report = trained(study, packed(study, name, table, **options), algorithms=["ERM"], **network)
    scores = scores_of(report)
    assert list(scores.index[:5]) == [f"fold {n}" for n in range(1, 6)] and scores["pooled"] > 0.6
    assert "No new site was tested" in report.verdict and "expect" not in report.verdict

    model = study.fit("ERM", dataset=name, settings=QUICK | network)
    assert "no forecast for a new site, as the study tested none" in model.card.summary()
    options = {name: value for name, value in options.items() if name != "order"}
    found = model.evaluate(table, by="patient", out=tmp_path / "evaluation", **options).scores
    assert found[report.results.main_metric].item() > 0.6


def test_a_tiny_site_weighs_little_and_tiny_test_sites_are_only_scored(study, cohort):
    settings = packed(study, "external", cohort)
    sites = ["fifth", "few", "one", "second", "two"]
    report = trained(study, settings, algorithms=["ERM"], **{"domains.test": sites})
    scores, weights = scores_of(report), report.results.sites.weights("external", "auroc")
    assert set(scores.index) == {*sites, "average", "overall", "pooled"} and np.isnan(scores["one"])
    assert weights["second"] > 4 * weights["few"]
    assert scores["overall"] == pytest.approx(
        sum(w * scores[s] for s, w in weights.items()), abs=1e-5
    )
    (record, *_) = RunFinder(study.workspace).records(s.key for s in report.results.specs.values())
    assert list(record.checkpoints[0].validation) == ["all sites"]
    assert study.report(datasets="external", part="in").results.summary.value == "average"


@pytest.mark.parametrize("in_turn", [False, True])
def test_a_second_target_on_the_same_slides_has_the_same_shards(study, cohort, in_turn):
    descriptions = []
    if in_turn:
        cohort = cohort[cohort["site"].isin(["large", "second"])]
    for name, options in TARGETS.items():
        packed(study, name := f"{name}_{in_turn}", cohort, **options)
        descriptions.append(read_index(Location.of(study.workspace, name)).description)
    assert descriptions[0].info.classes_in_turn == in_turn
    assert len({description.samples_fingerprint for description in descriptions}) == 1
    assert len({description.fingerprint for description in descriptions}) == len(TARGETS)


def test_two_targets_and_the_cache_hold_each_shard_once(workspace, cohort):
    study, names = Study(workspace.root), ["classes", "survival"]
    for name in names:
        study.add(name, cohort, synthetic=True, **TARGETS[name])
    build_shards(workspace, [(name, ORIGINAL) for name in names])
    for shard in read_index(Location.of(workspace, "classes")).description.shards:
        cached = Cache(workspace.root).path(shard.md5)
        for name in names:
            assert cached.samefile(Location.of(workspace, name).shards / shard.path)


@pytest.mark.parametrize("column", [{}, {"domain": "none"}, {"fold": "sex"}])
def test_each_patient_is_held_out_once_and_then_neither_trains_nor_validates(study, cohort, column):
    twice = cohort.assign(patient=cohort["site"] + (cohort.index // 4).astype(str) + cohort["sex"])
    settings = packed(study, "leaks", twice, column=column).changed(
        {"algorithms": ["ERM"], "sweep.trials": 1}
    )
    held_out = []
    for spec in plan_runs(settings, study.workspace):
        trainer, index = Runner(settings, study.workspace, World()).prepare(spec)
        samples, groups = FoldSamples.of(spec, index.patches), index.patches["group"].to_numpy()
        held_out += (rows := [row for name in spec.held_out for row in samples.rows[name]])
        drawn = np.concatenate([trainer.data.batch_rows(step) for step in range(60)], None)
        parts = [set(groups[part]) for part in (rows, drawn, np.flatnonzero(samples.aside))]
        assert sum(map(len, parts)) == len(set().union(*parts)) == len(set(groups))
    assert sorted(held_out) == list(range(len(cohort)))


def test_each_slice_of_a_batch_is_one_site_unless_its_sites_are_too_small(study, cohort):
    settings = packed(study, "slices", cohort)
    trainer, index = Runner(settings, study.workspace, World()).prepare(
        plan_runs(settings, study.workspace)[0]
    )
    data, sites = trainer.data, index.patches["domain"].to_numpy()
    batches = np.stack([data.batch_rows(step) for step in range(400)])
    assert batches.shape[1] == 4
    for rows in batches.reshape(-1, batches.shape[2]):
        assert (
            sum(len(data.training_rows(site)) >= FEWEST_ALIGNED for site in set(sites[rows])) <= 1
        )
    draws = np.unique(batches, return_counts=True)[1]
    assert draws.max() < 1.15 * draws.min()


@pytest.mark.parametrize("target", ["survival", "number", "grades"])
def test_every_rule_that_needs_no_classes_trains_the_target(study, cohort, target):
    rules = [*ALGORITHMS, "ERM+ComBat", "ERM+T3A"]
    settings = packed(study, target, cohort, **TARGETS[target]).changed({"algorithms": rules})
    reasons = inapplicable_reasons(settings, study.workspace)
    assert {"IRM", "CDANN", "ERM+T3A"} <= reasons.keys() and len(rules) - len(reasons) >= 20
    runner = Runner(settings, study.workspace, World())
    for spec in {spec.method: spec for spec in plan_runs(settings, study.workspace)}.values():
        trainer, _ = runner.prepare(spec)
        losses = [trainer.step(*trainer.data.batch(step))["loss"].item() for step in range(2)]
        assert np.isfinite([*losses, trainer.evaluator.validation()[0]["all sites"].loss]).all()


def risks_after_training(workspace, settings, world):
    trainer, _ = Runner(settings, workspace, world).prepare(plan_runs(settings, workspace)[0])
    for step in range(3):
        trainer.step(*trainer.data.batch(step))
    return np.concatenate(list(trainer.evaluator.held_out().values()))


def test_two_processes_train_survival_as_one_does(study, cohort):
    settings = packed(study, "ranks", cohort, column=SURVIVAL).changed(
        {"algorithms": ["CORAL"], "hparams.lr": 1e-3}
    )
    alone = risks_after_training(study.workspace, settings, World())
    for together in on_cpu_ranks(2, partial(risks_after_training, study.workspace, settings)):
        assert together == pytest.approx(alone, abs=1e-3)
