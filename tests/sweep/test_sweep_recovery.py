"""Sweeps that are killed, fail, run out of disk or grow."""

import os
import re
import signal

import pytest
from sweep_support import (
    EIGHT_CELLS,
    copy_of,
    in_background,
    is_alive,
    logs,
    results,
    wait_for,
    written,
)

from histodg.runs.experiments import experiment_commits

pytestmark = pytest.mark.slow


def test_a_sweep_that_is_killed_twice_ends_in_the_table_of_an_undisturbed_one(
    prepared, undisturbed, steering, tmp_path, shell
):
    workspace, arguments = copy_of(prepared, tmp_path), (*EIGHT_CELLS, "--workers", "2")
    steering.close_gate()
    with in_background(workspace, tmp_path / "output", *arguments, env=steering.env) as sweep:
        victim, survivor = steering.wait_at_gate(2, lambda: sweep.poll() is None)
        os.kill(victim, signal.SIGKILL)
        (replacement,) = steering.wait_at_gate(1, lambda: sweep.poll() is None, (victim, survivor))
        status = shell("histodg", "status", cwd=workspace.root)
        assert "24 runs: 3 finished, 0 diverged, 2 running, 0 failed, 19 waiting" in status
        report = shell("histodg", "report", cwd=workspace.root)
        assert re.search(r"^CORAL\s+n/a", report, re.MULTILINE)
        sweep.send_signal(signal.SIGINT)
        assert sweep.wait(120) == 130
    assert not is_alive(survivor) and not is_alive(replacement)
    assert "Traceback" not in (tmp_path / "output").read_text()
    before = written(workspace)

    steering.open_gate()
    output = shell("histodg", "sweep", *arguments, cwd=workspace.root, env=steering.env)

    assert "8 experiments, 24 runs: 3 finished, 21 to train" in output
    assert written(workspace).items() > before.items()
    assert sum("resuming at step 2" in log for log in logs(workspace, "demo-Gated-*")) == 2
    assert results(workspace) == results(undisturbed)
    tables = [shell("histodg", "report", cwd=w.root) for w in (workspace, undisturbed)]
    # Two of the verdict's answers tell how long the runs took.
    assert len({re.sub(r"(?m)^[46]\. .*", "", table) for table in tables}) == 1
    assert len(experiment_commits(workspace.root)) == 8
    assert {path.name for path in workspace.local.glob("runs/*/*")} - {
        "lock",
        "predictions.verified",
    } == {
        "record.json",
        "predictions.parquet",
    }


def test_failures_stop_nothing_else_and_only_what_is_missing_is_done_again(
    undisturbed, steering, tmp_path, shell
):
    workspace = copy_of(undisturbed, tmp_path)
    before = written(workspace)
    command = ("histodg", "sweep", "-a", "Faulty", "-a", "Diverging", "-a", "erm", "--trials", "2")
    steering.faults("die", "die", "raise")

    output = shell(*command, cwd=workspace.root, env=steering.env, fails=True)

    assert "3 experiments, 18 runs: 3 finished, 15 to train" in output
    assert "1 of 3 experiments failed" in output and "Traceback" not in output
    status = shell("histodg", "status", cwd=workspace.root)
    assert (
        "2 of 3 experiments are recorded. 18 runs: 10 finished, 6 diverged, 0 running, 2 failed"
        in (status)
    )
    failures = dict(re.findall(r"Failed: \S+ (.*)\n  log: (.*)", status))
    slip = "ZeroDivisionError: a slip in the plug-in"
    assert "steered.py" in (workspace.root / failures.pop(slip)).read_text()
    ((death, log),) = failures.items()
    assert "signal 9" in death and (workspace.root / log).is_file()
    assert "10 of 11 experiments" in shell("histodg", "status", "--all", cwd=workspace.root)

    steering.faults("full")
    output = shell(*command, cwd=workspace.root, env=steering.env, fails=True)
    assert output.endswith("The disk is full. Free some space and run the same command again.\n")

    # A half-written record, of a cell that is no experiment yet, must not count.
    torn = next(
        p for p in workspace.local.glob("runs/*/record.json") if b"Faulty" in p.read_bytes()
    )
    torn.write_bytes(torn.read_bytes()[:200])
    output = shell(*command, cwd=workspace.root, env=steering.env)
    assert "3 experiments, 18 runs: 15 finished, 3 to train" in output
    assert "3 of 3 experiments are recorded. 18 runs: 12 finished, 6 diverged" in output
    assert written(workspace).items() > before.items()


def test_workers_of_two_ranks_share_one_cell_and_end_with_a_killed_sweep(
    prepared, steering, tmp_path
):
    workspace = copy_of(prepared, tmp_path)
    # Pretend ids. On a machine that has GPUs, these are not among them.
    env = {**steering.env, "CUDA_VISIBLE_DEVICES": "94,95,96,97"}
    arguments = ("-a", "Gated", "-S", "train.processes=2")
    steering.close_gate()
    with in_background(workspace, tmp_path / "output", *arguments, env=env) as sweep:
        ranks = steering.wait_at_gate(4, lambda: sweep.poll() is None)
        sweep.kill()
        wait_for(lambda: not any(map(is_alive, ranks)), "the ranks to end", 60)

    places = [set(re.findall(r"of 2, GPUs (\S+), port (\d+)", log)) for log in logs(workspace)]
    ((gpus, port),), ((other_gpus, other_port),) = places
    assert {gpus, other_gpus} == {"94,95", "96,97"} and port != other_port
