"""Which runs a report shows without options, and forgetting them. The runs are synthetic."""

import itertools
import os
import time

import pytest
from fake_runs import synthetic_sweep, together, write_metrics

from histodg import Study
from histodg._util.git import git
from histodg._util.yaml_text import edit_params
from histodg.errors import UserError
from histodg.runs.predictions import write_predictions
from histodg.runs.store import StoredRun
from histodg.sweep.plan import Sweep, saved_plans
from histodg.sweep.work_list import Experiment

CLOCK = itertools.count(int(time.time()) - 10_000, 10)


def runs(*methods, trials=1, **changes):
    skills = dict.fromkeys(methods, 1.0)
    return synthetic_sweep(skills, trials=trials, groups=5, patches=4, **changes)


def sweep(study, gathered, *, settings=(), finished=True, varied=(), now=False):
    """Leave what `histodg sweep` does, but for the experiments."""
    workspace, experiments = study.workspace, {}
    for run in gathered.records:
        spec = run.spec
        if finished:
            write_predictions(
                StoredRun.of(workspace, spec.key).predictions, gathered.predictions(run)
            )
            run.write(StoredRun.of(workspace, spec.key).record)
        changes = {f"train.{name}": getattr(spec.protocol, name) for name in varied}
        experiment = Experiment(
            dataset=spec.dataset, method=spec.method, name=spec.key, runs={}, changes=changes
        )
        experiments.setdefault((spec.method, str(changes)), experiment).runs[spec.name] = spec.key
    snapshot = workspace.local / "snapshots" / "first" / "params.yaml"
    snapshot.parent.mkdir(parents=True, exist_ok=True)
    snapshot.write_text(workspace.params.read_text())
    params = edit_params(workspace.params.read_text(), dict(settings))
    Sweep(params=params, baseline="", snapshot="first", experiments=[*experiments.values()]).save(
        workspace
    )
    if not now:
        os.utime(saved_plans(workspace)[0], (next(CLOCK),) * 2)


def shown(study, **options):
    records = study.report(**options).results.records
    return sorted({(run.spec.method, run.spec.protocol.steps) for run in records})


@pytest.fixture
def study(workspace):
    return Study(workspace.root)


def test_the_latest_sweep_is_joined_by_the_earlier_runs_that_agree(study):
    sweep(study, runs("ERM", trials=2))
    sweep(study, runs("ERM", "IRM", steps=50))
    assert shown(study) == [("ERM", 50), ("IRM", 50)]
    assert "6 earlier runs of ERM on toy, with other steps" in study.report().warnings()[0]
    sweep(study, runs("CORAL", trials=2))
    assert shown(study) == [("CORAL", 200), ("ERM", 200)]
    assert shown(study, where="steps=50") == [("ERM", 50), ("IRM", 50)]
    assert len(shown(study, compare="train.steps")) == 4


def test_no_trial_with_other_settings_slips_in_for_lack_of_a_counterpart(study):
    sweep(study, runs("ERM", trials=3, hparams={"lr": 5e-5, "head_lr": 0.1}))
    sweep(study, runs("CORAL"))
    assert shown(study) == [("CORAL", 200)]
    rows = study.report(compare="hparams.head_lr").results.rows("toy")
    assert set(rows) == {"CORAL", "ERM [head_lr=0.1]"}


def test_mixed_runs_get_scores_but_no_interval_winner_or_advice(study):
    sweep(study, synthetic_sweep({"ERM": 0.2}, patches=4))
    sweep(study, synthetic_sweep({"CORAL": 2}, patches=4, steps=50))
    report = study.report(mix=True)
    assert set(report.scores["algorithm"]) == {"ERM", "CORAL"}
    verdict = report.chapters[0].verdict
    assert (verdict.winners, verdict.choice) == ([], None)
    assert not any(d.estimate.on_these_domains for d in verdict.comparison.differences.values())
    assert "mixed on request" in report.verdict


def test_the_sweeps_measure_holds_until_the_user_sets_another(study):
    sweep(study, runs("ERM"), settings={"report.metric": "auroc"})
    assert study.report().results.settings.selection_metric == "auroc"
    assert study.report(metric="accuracy").results.main_metric == "accuracy"
    params = study.workspace.params
    params.write_text(edit_params(params.read_text(), {"report.metric": "f1"}))
    assert study.report().results.main_metric == "f1"


def test_a_sweep_over_a_setting_is_compared_without_being_asked(study):
    both = together(runs("ERM", frozen=True, steps=50), runs("ERM"))
    sweep(study, both, varied=["frozen"])
    rows = set(study.report().results.rows("toy"))
    assert rows == {"ERM [frozen=true, steps=50]", "ERM [frozen=false, steps=200]"}


def test_another_dataset_joins_if_it_has_the_same_measure(study):
    sweep(study, runs("ERM", dataset="first"), settings={"report.metric": "auroc"})
    sweep(study, runs("ERM", dataset="second", steps=50))
    sweep(study, runs("ERM", dataset="third"))
    report = study.report()
    assert report.results.datasets == ["second", "third"]
    assert "`-d first`" in report.warnings()[0]
    assert study.report(datasets="first").results.main_metric == "auroc"


def test_a_sweep_without_a_finished_run_is_told_of(study):
    sweep(study, runs("ERM"))
    sweep(study, runs("ERM", steps=50), finished=False)
    assert "no finished run yet" in study.report().warnings()[0]


def test_in_a_clone_the_latest_experiment_leads(study, monkeypatch):
    root, baseline = study.workspace.root, git(study.workspace.root, "rev-parse", "HEAD")
    for name, gathered in [("c", runs("ERM", steps=50)), ("b", runs("ERM")), ("a", runs("IRM"))]:
        monkeypatch.setenv("GIT_COMMITTER_DATE", f"{next(CLOCK)} +0000")
        write_metrics(study.workspace.metrics, gathered)
        params = study.workspace.params
        params.write_text(edit_params(params.read_text(), {"report.metric": "auroc"}))
        git(root, "add", "--all")
        git(root, "commit", "--message", name)
        git(root, "update-ref", f"refs/exps/{baseline[:2]}/{baseline[2:]}/{name}", "HEAD")
        git(root, "reset", "--hard", baseline)
    assert shown(study) == [("ERM", 200), ("IRM", 200)]
    assert study.report().results.main_metric == "auroc"
    study.forget(where="steps=200")
    assert shown(study) == [("ERM", 50)]

    write_metrics(study.workspace.metrics, runs("CORAL", steps=9))  # as `dvc repro` does
    assert shown(study) == [("CORAL", 9)]


def test_forgetting_deletes_nothing_and_a_sweep_or_undo_brings_runs_back(study):
    sweep(study, runs("ERM"))
    sweep(study, runs("ERM", "IRM", steps=50))
    stored = sorted(study.workspace.local.glob("runs/*/*"))
    with pytest.raises(UserError, match="which runs"):
        study.forget()
    assert study.forget(latest=True).startswith("Forgot 6 runs of toy/ERM, toy/IRM.")
    assert shown(study, mix=True) == [("ERM", 200)]
    assert not study.report().results.gathered.missing
    assert sorted(study.workspace.local.glob("runs/*/*")) == stored
    assert study.forget(algorithms="IRM", undo=True) == "Brought back 3 runs of toy/IRM."
    assert shown(study) == [("IRM", 50)]
    sweep(study, runs("ERM", steps=50), now=True)
    assert shown(study) == [("ERM", 50), ("IRM", 50)]


def test_the_paper_s_preset_is_reported_by_the_paper_s_measure(study):
    study.workspace.params.write_text(
        edit_params(study.workspace.params.read_text(), {"report.select_by": "f1"})
    )
    sweep(study, runs("ERM"), settings={"defaults.report.metric": None})
    assert study.report().results.main_metric == "f1"
