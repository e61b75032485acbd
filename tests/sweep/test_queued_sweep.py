"""`histodg sweep --queue`."""

import re

import psutil
import pytest
from dvc.utils.hydra import apply_overrides
from small import packed_workspace
from sweep_support import copy_of, in_background, queue_logs, results, stop_queue, wait_for

from histodg._util.yaml_text import edit_params, parse_yaml, read_yaml
from histodg.config import load_settings
from histodg.planning.specs import plan_runs
from histodg.runs.experiments import experiment_names
from histodg.sweep.experiments import experiments_of
from histodg.sweep.plan import Sweep
from histodg.sweep.queue import overrides
from histodg.sweep.request import PRESETS, make_request
from histodg.workspace import Workspace, dvc
from histodg.workspace.dvc import queue_tasks, queue_workers

AWKWARD = {
    "hparams.lr": 0.01,
    "search": {"dropout": {"choice": [0.2, 0.3]}, "weight_decay": {"pow10": [-3, -2]}},
}


@pytest.mark.slow
@pytest.mark.parametrize("preset", [None, *PRESETS])
def test_the_queue_gets_the_runs_of_a_plain_sweep(preset, tmp_path):
    workspace = packed_workspace(tmp_path / "study")
    own = edit_params(workspace.params.read_text(), {**AWKWARD, "simulator.sites": 3})
    workspace.params.write_text(own)
    changes = {"search.dropout": {"uniform": [0, 1e-5]}, "hparams.discriminator_width": 16}
    if preset == "wilds":
        changes["domains"] = {"train": ["site_a", "site_b"], "test": ["site_c"]}
    methods = ["ERM+SWAD", "DANN", "CORAL+owner/model.v1"]
    request = make_request(workspace, preset, ["demo"], methods, changes)
    sweep = Sweep(params=request.params, baseline="", snapshot="", experiments=[])
    experiments = experiments_of(workspace, request)
    assert len(experiments) == 3
    for experiment in experiments:
        wanted = parse_yaml(sweep.params_of(experiment))
        workspace.params.write_text(own)
        apply_overrides(workspace.params, list(overrides(parse_yaml(own), wanted)))
        assert read_yaml(workspace.params) == wanted
        planned = plan_runs(load_settings(workspace.params), workspace)
        assert {spec.name: spec.key for spec in planned} == experiment.runs


def test_awkward_names_reach_params_as_they_are(tmp_path):
    wanted = {"domains": {"train": ["0", "St Mary's", "Zürich, west", "a\\b", "${x}", "true"]}}
    (file := tmp_path / "params.yaml").write_text("dataset: demo\n")
    apply_overrides(file, list(overrides({"dataset": "demo"}, wanted)))
    assert read_yaml(file) == wanted


@pytest.mark.parametrize(
    ("listings", "state"),
    [
        ([[], ["Running"]], "running"),
        ([["Queued"], []], "queued"),
        ([["Running"], ["Running", "Success"]], "success"),
    ],
)
def test_a_task_that_moves_while_dvc_lists_the_queue_is_found_once(
    listings, state, tmp_path, monkeypatch
):
    def answer(root, *commands, **variables):
        states = [shown for listing in listings[: len(commands)] for shown in listing]
        return "".join(f"5936705  try-2  09:40 PM  {shown}\n" for shown in states)

    (tmp_path / ".dvc" / "tmp" / "exps" / "celery").mkdir(parents=True)
    monkeypatch.setattr(dvc, "ask_dvc", answer)
    monkeypatch.setattr(dvc, "queue_workers", lambda workspace: [""])
    found = queue_tasks(Workspace(root=tmp_path, main=tmp_path))
    assert found == [dvc.Task("5936705", "try-2", state)]


@pytest.mark.slow
def test_after_a_kill_dead_tasks_are_cleared_and_only_what_is_missing_is_queued(
    prepared, undisturbed, steering, tmp_path, shell
):
    # DVC's queue cannot write an accented path into its own settings.
    workspace = copy_of(prepared, tmp_path, "work space")
    arguments = ("-a", "Gated,ERM", "--queue", "--workers", "2")
    steering.close_gate()
    try:
        with in_background(workspace, tmp_path / "output", *arguments, env=steering.env) as sweep:
            (stage,) = steering.wait_at_gate(1, lambda: sweep.poll() is None)
            wait_for(lambda: experiment_names(workspace.root), "the other experiment")
        ancestors = [psutil.Process(stage), *psutil.Process(stage).parents()]
        worker = next(process for process in ancestors if "queue-worker" in process.cmdline())
        for process in reversed(ancestors[: ancestors.index(worker) + 1]):
            process.kill()
        wait_for(lambda: not queue_workers(workspace), "the idle worker to end")
        status = shell("histodg", "status", cwd=workspace.root)
        assert re.search(r"demo-Gated-\w+\s+demo\s+Gated\s+dead\s+0 of 3", status)

        steering.open_gate()
        output = shell("histodg", "sweep", *arguments, cwd=workspace.root, env=steering.env)
    finally:
        stop_queue(workspace)

    assert "6 runs: 3 finished, 3 to train" in output and "Queueing 1 experiment" in output
    assert "resuming at step 2" in "".join(queue_logs(workspace))
    assert experiment_names(workspace.root) < experiment_names(undisturbed.root)
    found = results(workspace)
    assert len(found) == 6 and found.items() < results(undisturbed).items()
    assert "dead" not in [task.state for task in queue_tasks(workspace)]
