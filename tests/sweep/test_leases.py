"""Leases of pretend GPUs, and of cores."""

import os
import re
import subprocess
import sys

import pytest
from small import settings_with
from sweep_support import copy_of, logs, results, wait_for

from histodg._util.processes import Nodes
from histodg.config import TrainSettings
from histodg.errors import UserError
from histodg.planning.specs import plan_runs
from histodg.sweep import slurm
from histodg.sweep.executor import embed_for, train_runs
from histodg.sweep.leases import Devices
from histodg.sweep.work_list import Event, Experiment

HOLDER = """
from histodg.config import TrainSettings
from histodg.sweep.leases import Devices
lease = Devices(TrainSettings(processes=2)).lease(first=True)
print(*lease.gpus, flush=True)
input()
"""


@pytest.fixture(autouse=True)
def own_locks(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)


def leases_of(devices):
    held = []
    while len(held) < devices.most_workers and (lease := devices.lease(first=not held)):
        held.append(lease)
    return held


@pytest.mark.parametrize(
    ("processes", "workers", "expected"),
    [(1, None, list("76543210")), (3, None, ["7,6,5", "4,3,2"]), (2, 1, ["7,6"])],
)
def test_each_worker_gets_gpus_of_its_own(monkeypatch, processes, workers, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,6,5,4,3,2,1,0")
    leases = leases_of(Devices(TrainSettings(processes=processes), workers))
    assert [lease.environment(processes)["CUDA_VISIBLE_DEVICES"] for lease in leases] == expected
    with pytest.raises(UserError, match="needs 12 GPUs, and 8 are visible"):
        Devices(TrainSettings(processes=4), 3)


def test_a_lease_is_whole_or_none_and_a_kill_releases_it(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "94,95,96")
    one, two = (Devices(TrainSettings(processes=processes)) for processes in (1, 2))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], text=True, **pipes) as holder:
        assert holder.stdout.readline() == "94 95\n"
        assert two.lease(first=True) is None
        assert [lease.gpus for lease in leases_of(one)] == [["96"]]
        holder.kill()
    assert two.lease(first=True).gpus == ["94", "95"]


def test_small_runs_share_a_gpu_and_fill_the_emptiest_first(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,10")
    monkeypatch.setattr("histodg.sweep.leases.available_cores", lambda: 12)
    devices = Devices(TrainSettings(runs_per_gpu=3))
    leases = leases_of(devices)
    assert [(*lease.gpus, lease.cores) for lease in leases] == [("1", 2), ("10", 2)] * 3
    assert devices.lease(first=True) is None
    leases[3].release()
    assert devices.lease(first=True).gpus == ["10"]
    with pytest.raises(UserError, match="runs_per_gpu 3 needs 3 GPUs, and 2 are visible"):
        Devices(TrainSettings(runs_per_gpu=3), 7)


@pytest.mark.parametrize(("first", "second"), [(1, 2), (2, 1), (2, 4), (4, 2)])
def test_no_run_gets_a_neighbour_that_it_did_not_allow(monkeypatch, first, second):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "94")
    held = Devices(TrainSettings(runs_per_gpu=first)).lease(first=True)
    other = Devices(TrainSettings(runs_per_gpu=second))
    assert other.lease(first=True) is None
    held.release()
    assert len(leases_of(other)) == second


def test_runs_on_several_gpus_or_none_do_not_share(monkeypatch):
    assert Devices(TrainSettings(runs_per_gpu=4)).most_workers == 1
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "94,95")
    held = leases_of(Devices(TrainSettings(processes=2, runs_per_gpu=4)))
    assert [lease.gpus for lease in held] == [["94", "95"]]
    assert Devices(TrainSettings(runs_per_gpu=4)).lease(first=True) is None


def test_a_slurm_job_fills_its_one_gpu_unless_its_run_spans_nodes(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    train, nodes = TrainSettings(runs_per_gpu=3), Nodes(count=2, rank=0, host="127.0.0.1", port=1)
    assert [slurm._devices(train, each).most_workers for each in (None, nodes)] == [3, 1]


def test_slurm_jobs_that_both_call_their_gpu_0_do_not_wait_for_each_other(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    held = []
    for job in ("11", "12"):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        held += leases_of(Devices(TrainSettings()))
    assert [lease.gpus for lease in held] == [["0"], ["0"]]


def test_frozen_runs_spread_over_the_cores_that_others_leave(monkeypatch):
    monkeypatch.setattr("histodg.sweep.leases.available_cores", lambda: 4)
    assert Devices(TrainSettings()).most_workers == 1
    first = leases_of(Devices(TrainSettings(frozen=True)))
    assert [lease.cores for lease in first] == [1] * 4
    assert len(leases_of(Devices(TrainSettings(frozen=True)))) == 1


def test_workers_without_gpus_divide_the_cores(monkeypatch):
    monkeypatch.setattr("histodg.sweep.leases.available_cores", lambda: 12)
    lease = Devices(TrainSettings(processes=2), 3).lease(first=True)
    assert lease.environment(2)["OMP_NUM_THREADS"] == os.environ["OMP_NUM_THREADS"]
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert lease.environment(2)["OMP_NUM_THREADS"] == "2"


def test_the_executor_starts_a_gpus_workers_side_by_side(packed, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "94")
    settings, arrivals = settings_with(train={"runs_per_gpu": 3}), packed.main / "arrivals"
    # Each stand-in for a worker ends, with 7, only once three are there together.
    (worker := packed.main / "worker").write_text(
        f"#!/bin/sh\necho $CUDA_VISIBLE_DEVICES >> '{arrivals}'\nfor _ in $(seq 600); do\n"
        f"[ $(wc -l < '{arrivals}') -ge 3 ] && exit 7; sleep 0.1; done\n"
        f"touch '{arrivals}-alone'; exit 1\n"
    )
    worker.chmod(0o755)
    monkeypatch.setattr("sys.executable", str(worker))
    with pytest.raises(UserError, match="exit code 7"):
        train_runs(plan_runs(settings, packed), settings, packed)
    assert set(arrivals.read_text().split()) == {"94"}
    assert not (packed.main / "arrivals-alone").exists()


def test_an_embedder_that_keeps_dying_is_given_up(packed, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "94,95")
    settings = settings_with(train={"frozen": True})
    specs = plan_runs(settings, packed)[:1]
    experiment = Experiment.of("demo", "ERM", {specs[0].name: specs[0].key}, settings)
    event = Event(kind="started", experiment=experiment.name, run=specs[0].name).model_dump_json()
    (dying := packed.main / "dying").write_text(f"#!/bin/sh\necho '{event}'\nkill -9 $$\n")
    dying.chmod(0o755)
    monkeypatch.setattr("sys.executable", str(dying))
    with pytest.raises(UserError, match="perhaps for lack of memory"):
        embed_for(specs, settings, packed)


@pytest.mark.slow
def test_the_train_stage_spreads_over_the_free_gpus_and_takes_one_that_is_released(
    prepared, undisturbed, steering, tmp_path, monkeypatch
):
    workspace = copy_of(prepared, tmp_path)
    workspace.params.write_text(workspace.params.read_text().replace("[ERM", "[Gated", 1))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "94,95")
    taken = Devices(TrainSettings()).lease(first=True)

    def used():
        return [gpu for log in logs(workspace) for gpu in re.findall(r"GPUs (\S+)", log)]

    steering.close_gate()
    command, env = [sys.executable, "-m", "stages.train"], {**os.environ, **steering.env}
    with subprocess.Popen(command, cwd=workspace.root, env=env) as stage:
        try:
            steering.wait_at_gate(1, lambda: stage.poll() is None)
            assert used() == ["95"]
            taken.release()
            wait_for(lambda: used() == ["95", "94"], "a second worker", 300)
        finally:
            steering.open_gate()
    assert stage.returncode == 0
    found = results(workspace)
    assert len(found) == 3 and found.items() < results(undisturbed).items()
