"""Scores that come from averaged predictions, against scikit-learn on the same averages."""

import numpy as np
import pandas as pd
import pytest
from fake_runs import synthetic_sweep, together
from sklearn.metrics import f1_score, roc_auc_score

from histodg.analysis.cost import costs
from histodg.analysis.results import Results
from histodg.config import ReportSettings
from histodg.errors import UserError
from histodg.render.report import Report
from histodg.reporting.command import make_report
from histodg.runs.collection import Gathered

SLIDES = {"kind": "bags", "frozen": True, "pooling": "attention", "groups": 40, "patches": 3}


def a_label_a_patient(domain, index):
    return index // 3 % 3 == 0


def results_of(gathered, cache=None, **settings):
    return Results(gathered, ReportSettings(**{"metric": "auroc"} | settings), cache=cache)


def tables(gathered, **wanted):
    wanted = {"held_out": ["a"]} | wanted
    runs = [r for r in gathered.records if all(getattr(r.spec, n) == v for n, v in wanted.items())]
    return [gathered.predictions(run) for run in runs]


def auroc_of_mean(members, by="key"):
    mean = pd.concat(members).groupby(by)[["label", "p1"]].mean()
    return roc_auc_score(mean["label"], mean["p1"])


def test_a_patient_counts_once_with_the_mean_of_its_slides(tmp_path):
    sweep = synthetic_sweep({"ERM": 0.5}, label_of=a_label_a_patient, **SLIDES)
    by_slide = results_of(sweep, tmp_path).scores("toy", "ERM", "a", "auroc").mean
    for gathered in (sweep, Gathered(sweep.records)):  # the second from the cache alone
        results = results_of(gathered, tmp_path, by="group")
        found = results.scores("toy", "ERM", "a", "auroc")
        expected = [auroc_of_mean([table], "group") for table in tables(sweep)]
        assert list(found.by_trial.values()) == pytest.approx(expected)
    assert found.mean > by_slide
    patients = tables(sweep)[0].groupby("group")[["label", "p1"]].mean()
    f1 = f1_score(patients["label"], patients["p1"] > 0.5)
    assert results.scores("toy", "ERM", "a", "f1").by_trial[0] == pytest.approx(f1)
    assert results.sites.chance("toy", "a", "accuracy") == 26 / 40


def test_the_verdict_by_patient_keeps_the_gap_by_slide_as_validation_is(workspace):
    sweep = synthetic_sweep({"ERM": 0.5}, label_of=a_label_a_patient, **SLIDES)
    usual, report = (Report(results_of(sweep, by=by)) for by in ("sample", "group"))
    assert report.chapters[0].verdict.comparison.gap == usual.chapters[0].verdict.comparison.gap
    assert "chance in AUROC by patient" in report.verdict and "AUROC by slide is" in report.verdict
    assert set(report.scores["by"]) == {"group"} and "several classes" not in report.text()
    without = make_report(workspace, Gathered(sweep.records), by="patient")
    assert without.verdict.endswith("Until then, only --by sample has scores.")


def test_a_patient_with_two_labels_gets_one_answer_for_both():
    sweep = synthetic_sweep({"ERM": 3}, **SLIDES)
    results = results_of(sweep, by="group")
    assert results.scores("toy", "ERM", None, "auroc").mean == 0.5
    assert "120 patients with slides of several classes, in a, b, c" in Report(results).text()


def test_samples_of_unknown_group_stay_as_they_are():
    sweep = synthetic_sweep({"ERM": 1}, named_groups=False, trials=1)
    each = (results_of(sweep, by=by).scores("toy", "ERM", None, "f1") for by in ("sample", "group"))
    assert next(each).mean == pytest.approx(next(each).mean)


def test_an_ensemble_of_draws_is_scored_in_each_trial_and_costs_all_its_runs():
    sweep = together(*(synthetic_sweep({"ERM": 0.5}, draw=d, luck=d + 1) for d in range(3)))
    results, row = results_of(sweep, ensemble="draws"), "ERM [ensemble=draws]"
    expected = [auroc_of_mean(tables(sweep, trial=trial)) for trial in range(3)]
    found = results.scores("toy", row, "a", "auroc").by_trial
    assert list(found.values()) == pytest.approx(expected, abs=1e-4)
    assert results.scores("toy", "ERM", "a", "auroc") == results_of(sweep).scores(
        "toy", "ERM", "a", "auroc"
    )
    assert results.validation("toy", row, None, "auroc").mean is None
    assert [cost.training for cost in costs(results, "toy").values()] == [30, 10]
    assert "An ensemble averages 3 draws" in Report(results).text()


def test_an_ensemble_of_trials_has_the_jackknifes_error_and_not_none():
    sweep = synthetic_sweep({"ERM": 0.5}, trials=4)
    results, members = results_of(sweep, ensemble="trials"), tables(sweep)
    found = results.scores("toy", "ERM [ensemble=trials]", "a", "auroc")
    assert found.mean == pytest.approx(auroc_of_mean(members), abs=1e-4)
    without = [auroc_of_mean(members[:n] + members[n + 1 :]) for n in range(4)]
    error = np.std(list(found.by_trial.values()), ddof=1) / 2
    assert error == pytest.approx(np.sqrt(3 * np.var(without)), rel=0.02) and error > 0


def test_an_ensemble_of_trials_is_scored_on_each_trials_own_part():
    sweep = synthetic_sweep({"ERM": 0.5})
    members = tables(sweep)
    parts = [set(table["key"][table["part"] == "in"]) for table in members]
    expected = [auroc_of_mean([t[t["key"].isin(keys)] for t in members]) for keys in parts]
    results = results_of(sweep, ensemble="trials", part="in")
    found = results.scores("toy", "ERM [ensemble=trials]", "a", "auroc").mean
    assert found == pytest.approx(np.mean(expected), abs=1e-4)
    with pytest.raises(UserError, match="trials make no ensemble"):
        results_of(sweep, ensemble="trials", selection="oracle")


def test_the_command_fits_the_ensemble_and_a_lone_draw_makes_none(workspace):
    sweep = synthetic_sweep({"ERM": 0.5}, trials=4)
    verdict = make_report(workspace, sweep, ensemble="trials", metric="auroc").verdict
    assert (
        "histodg fit ERM " in verdict and " -S sweep.trials=4 --ensemble trials\n" in verdict + "\n"
    )
    report = make_report(workspace, sweep, ensemble="draws")
    assert report.results.methods("toy") == ["ERM"]
    assert "An ensemble needs several draws, and toy has one." in report.text()
