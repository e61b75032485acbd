"""Runs of the first release: selected by a measure that they lack, or without a sound plan."""

import shutil

import pytest
from released import unpack_release

from histodg import Study
from histodg.config import load_settings
from histodg.planning.specs import plan_runs
from histodg.runs.finder import RunFinder
from histodg.runs.predictions import read_predictions
from histodg.runs.store import Needs, StoredRun, export_runs
from histodg.sweep.executor import train_runs
from histodg.sweep.experiments import experiments_with
from histodg.sweep.ledger import Ledger
from histodg.sweep.plan import saved_plans
from histodg.sweep.status import experiment_statuses


@pytest.fixture
def study(tmp_path):
    study = Study(unpack_release(tmp_path, "0.1.0"))
    study.upgrade()
    return study


def by_auroc(workspace):
    return load_settings(workspace.params, ["report.select_by=auroc"])


@pytest.mark.slow
def test_a_plan_says_first_that_pulled_runs_are_trained_again(study, capsys):
    shutil.rmtree(study.workspace.local / "runs")
    assert "3 finished, 0 to train" in study.plan()
    assert "trained again" not in capsys.readouterr().err
    assert "0 finished, 3 to train" in study.plan(settings={"report.select_by": "auroc"})
    assert "3 finished runs of an earlier release" in capsys.readouterr().err


def test_status_shows_them_as_waiting_or_failed(study):
    workspace = study.workspace
    (experiment,) = experiments_with(workspace, by_auroc(workspace), {})
    name, key = next(iter(experiment.runs.items()))
    Ledger(workspace, experiment).fail(key, name, "a slip")
    (status,) = experiment_statuses(RunFinder(workspace), [(experiment, Needs(metric="auroc"))])
    assert list(status.states.values()) == ["failed", "waiting", "waiting"]
    assert [failure.message for failure in status.failures] == ["a slip"]


def test_the_new_copy_is_found_with_its_own_predictions_wherever_it_lies(study, tmp_path):
    workspace, settings = study.workspace, by_auroc(study.workspace)
    specs = plan_runs(settings, workspace)[:1]
    stored = StoredRun.of(workspace, specs[0].key)
    shutil.copytree(stored.folder, tmp_path / "released")
    train_runs(specs, settings, workspace)
    new = read_predictions(stored.predictions)
    export_runs(workspace, specs)
    shutil.copytree(tmp_path / "released", stored.folder, dirs_exist_ok=True)
    stored.predictions.unlink()
    stored.adopted.touch()

    finder = RunFinder(workspace)
    (record,) = finder.records([specs[0].key])
    assert "auroc" in record.measures and finder.predictions(record).equals(new)


def test_status_lists_the_experiments_of_a_damaged_plan(study, capsys):
    for plan in saved_plans(study.workspace):
        plan.write_text("{")
    experiments = study.status().experiments
    assert len(experiments) == 5 and all(experiment.recorded for experiment in experiments)
    assert "is damaged" in capsys.readouterr().err
