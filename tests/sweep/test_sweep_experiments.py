"""A sweep's experiments as ordinary DVC experiments, and runs that arrive in them."""

import json
import re
import shutil
import subprocess
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
from sweep_support import (
    EIGHT_CELLS,
    clone_of,
    commit,
    copy_of,
    queue_logs,
    results,
    stages_run,
    wait_for_queue,
    written,
)

from histodg import Study
from histodg._util.git import git
from histodg._util.yaml_text import edit_yaml
from histodg.errors import UserError
from histodg.runs.experiments import experiment_commits, experiment_names
from histodg.runs.restoring import adopt_runs
from histodg.runs.store import StoredRun
from histodg.sweep.history import gather_runs
from histodg.sweep.plan import Sweep, saved_plans
from histodg.sweep.recording import record_experiment, take_snapshot

pytestmark = pytest.mark.slow


def plan_of(workspace):
    return Sweep.read(saved_plans(workspace)[0])


def files_of(workspace, commit_id):
    return git(workspace.root, "ls-tree", "-r", commit_id).splitlines()


def test_dvc_shows_compares_and_applies_them(undisturbed, tmp_path, shell):
    workspace = copy_of(undisturbed, tmp_path)
    assert git(workspace.root, "diff", "HEAD", "--", "params.yaml", "data") == ""
    names = {experiment.title: experiment.name for experiment in plan_of(workspace).experiments}
    erm, macenko = names["demo/ERM"], names["demo_small/Macenko"]

    shown = json.loads(shell("dvc", "exp", "show", "--json", cwd=workspace.root))
    rows = {row["name"]: row["revs"][0]["data"] for row in shown[1]["experiments"]}
    assert rows.keys() == set(names.values())
    params = rows[macenko]["params"]["params.yaml"]["data"]
    assert (params["dataset"], params["algorithms"]) == ("demo_small", ["Macenko"])

    difference = shell(
        "dvc", "metrics", "diff", erm, macenko, "--json", "--all", cwd=workspace.root
    )
    summary = rows[macenko]["metrics"]["metrics/summary.json"]["data"]
    changes = json.loads(difference)["metrics/summary.json"]
    assert changes["f1"]["new"] == summary["f1"]

    shell("dvc", "exp", "apply", macenko, cwd=workspace.root)
    assert len(list(workspace.metrics.glob("predictions/demo_small/Macenko/*.parquet"))) == 3
    assert stages_run(shell("dvc", "repro", cwd=workspace.root)) == []


def test_experiments_that_finish_at_once_are_each_recorded_once(undisturbed, tmp_path, monkeypatch):
    monkeypatch.setenv("DVC_STUDIO_TOKEN", "dummy-token")
    monkeypatch.setenv("DVC_STUDIO_URL", "http://127.0.0.1:9")
    workspace = copy_of(undisturbed, tmp_path)
    sweep, trees = plan_of(workspace), {}
    for name, commit_id in experiment_commits(workspace.root):
        trees[name] = files_of(workspace, commit_id)
    shutil.rmtree(workspace.root / ".git" / "refs" / "exps")
    # As if the user were in the middle of a commit, and had gone on editing.
    (workspace.root / ".git" / "index.lock").touch()
    (workspace.root / "stages" / "report.py").write_text("half a thought")
    experiments = [sweep.experiments[0], *sweep.experiments[:3]]

    with ProcessPoolExecutor(len(experiments), get_context("spawn")) as pool:
        tasks = [pool.submit(record_experiment, workspace, sweep, c) for c in experiments]

    for task in tasks:
        task.result()
    assert len(experiment_commits(workspace.root)) == 3
    assert {
        name: files_of(workspace, commit_id)
        for name, commit_id in experiment_commits(workspace.root)
    } == {experiment.name: trees[experiment.name] for experiment in experiments}
    history = subprocess.check_output(["git", "log", "--all", "-p", "--text"], cwd=workspace.root)
    assert b"dummy-token" not in history and bytes(tmp_path.parent) not in history


def test_links_and_the_users_own_stages_are_part_of_an_experiment(undisturbed, tmp_path):
    workspace = copy_of(undisturbed, tmp_path)
    workspace.plugins.rename(tmp_path / "plugins")
    workspace.plugins.symlink_to(tmp_path / "plugins")
    with edit_yaml(workspace.root / "dvc.yaml") as pipeline:
        pipeline["stages"]["count"] = {
            "cmd": "ls metrics/runs/demo/*/ | wc -l > count.txt",
            "deps": ["metrics/runs"],
            "outs": [{"count.txt": {"cache": False}}],
        }
    commit(workspace)
    head = git(workspace.root, "rev-parse", "HEAD")
    sweep = plan_of(workspace).model_copy(
        update={"baseline": head, "snapshot": take_snapshot(workspace)}
    )
    experiment = sweep.experiments[0].model_copy(update={"name": "own"})
    record_experiment(workspace, sweep, experiment)
    saved = dict(experiment_commits(workspace.root))["own"]
    assert git(workspace.root, "show", f"{saved}:count.txt") == "3"
    assert git(workspace.root, "show", f"{saved}:plugins") == str(tmp_path / "plugins")


@pytest.fixture(scope="module")
def shared(undisturbed, tmp_path_factory, shell):
    """A git remote with the experiments, which are of an earlier commit, and a DVC remote."""
    folder = tmp_path_factory.mktemp("shared")
    workspace = copy_of(undisturbed, folder)
    add_remote = ("dvc", "remote", "add", "--local", "--default", "lab", folder / "storage")
    shell(*add_remote, cwd=workspace.root)
    commit(workspace, "Go on with other work")
    git(folder, "init", "--quiet", "--bare", "origin.git")
    git(workspace.root, "remote", "add", "origin", folder / "origin.git")
    shell("dvc", "exp", "push", "origin", "--all-commits", cwd=workspace.root)
    return workspace, folder / "origin.git"


def test_pulled_runs_are_reported_and_never_trained_again(shared, undisturbed, tmp_path, shell):
    clone = clone_of(shared[0], tmp_path)
    shutil.copy(shared[0].root / ".dvc" / "config.local", clone.root / ".dvc")
    git(clone.root, "remote", "set-url", "origin", shared[1])
    shell("dvc", "exp", "pull", "origin", "--all-commits", "--no-cache", cwd=clone.root)

    tables = [shell("histodg", "report", cwd=w.root) for w in (clone, undisturbed)]
    # The intervals need predictions, which have not come yet.
    assert "are not on this machine" in tables[0]
    recorded = [
        Study(w.root).report().scores.query("domain != 'pooled'") for w in (clone, undisturbed)
    ]
    assert len(recorded[0]) == 8 * 5 and recorded[0].equals(recorded[1])
    assert "8 of 8 experiments are recorded" in shell("histodg", "status", cwd=clone.root)
    gathered = gather_runs(clone)
    record = gathered.records[0]
    assert gathered.predictions(record) is None

    # Other report settings make other experiments of the same runs.
    output = shell("histodg", "sweep", *EIGHT_CELLS[:2], "-S", "report.part=in", cwd=clone.root)
    assert "2 experiments, 6 runs: 6 finished, 0 to train" in output
    assert len(experiment_names(clone.root)) == 10
    assert not list(clone.root.glob("data/shards/**/*.tar"))

    shell("dvc", "exp", "pull", "origin", "--all-commits", cwd=clone.root)
    assert (
        gather_runs(clone).predictions(record).equals(gather_runs(undisturbed).predictions(record))
    )
    assert shell("histodg", "report", "--part", "all", cwd=clone.root) == tables[1]
    erm = plan_of(clone).experiments[0].runs.values()
    adopt_runs(clone, erm)
    assert all(StoredRun.of(clone, key).predictions.is_file() for key in erm)


def test_dvcs_own_queue_trains_only_what_no_experiment_holds(undisturbed, tmp_path, shell):
    # DVC's queue cannot write an accented path into its own settings.
    workspace = copy_of(undisturbed, tmp_path, "work space")
    shutil.rmtree(workspace.local)
    change = ("-S", "algorithms=[CORAL,VREx]")
    shell("dvc", "exp", "run", "--queue", "--name", "queued", *change, cwd=workspace.root)
    shell("dvc", "queue", "start", cwd=workspace.root)
    wait_for_queue(workspace, "queued")

    (log,) = queue_logs(workspace)
    assert "6 runs: 3 finished, 3 to train" in log
    assert len(written(workspace)) == 6
    shutil.rmtree(workspace.local)
    found = results(workspace)
    assert len(found) == 27 and found.items() >= results(undisturbed).items()


def test_a_damaged_record_is_taken_from_its_experiment_and_a_newer_one_is_refused(
    undisturbed, tmp_path
):
    workspace = copy_of(undisturbed, tmp_path)
    key = next(iter(plan_of(workspace).experiments[0].runs.values()))
    stored = StoredRun.of(workspace, key)
    whole = stored.record.read_bytes()
    stored.record.write_bytes(whole[:100])
    stored.predictions.write_bytes(b"PAR1, cut short")

    assert results(workspace) == results(undisturbed)
    adopt_runs(workspace, [key])
    assert stored.record.read_bytes() == whole
    assert (
        stored.predictions.read_bytes() == StoredRun.of(undisturbed, key).predictions.read_bytes()
    )

    stored.record.write_bytes(re.sub(rb'"format": ?\d+', b'"format": 99', whole))
    with pytest.raises(UserError, match="Upgrade histodg"):
        gather_runs(workspace)


def test_status_and_report_start_neither_torch_nor_dvc(undisturbed, shell):
    for command in ("status", "report"):
        imports = shell(
            "python", "-X", "importtime", "-m", "histodg", command, cwd=undisturbed.root
        )
        modules = {line.rpartition("| ")[2].strip() for line in imports.splitlines()}
        assert "histodg.runs.finder" in modules and not modules & {"torch", "dvc"}
