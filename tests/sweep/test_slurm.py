"""Sweeps on real Slurm daemons: two nodes on 127.0.0.1, each with two pretend GPUs."""

import getpass
import os
import re
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from sweep_support import copy_of, in_background, logs, results, wait_for

from histodg.runs.experiments import experiment_names

pytestmark = pytest.mark.slow

SEARCH_PATH = f"{os.environ['PATH']}{os.pathsep}/usr/sbin"
NODES = ("n1", "n2")
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=20
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=2
MessageTimeout=30
ReturnToService=2
GresTypes=gpu
NodeName=DEFAULT CPUs=16 Gres=gpu:2
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]}
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]}
PartitionName=cheap Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def ask(env, *command):
    done = subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True)
    return done.stdout.split()


@pytest.fixture(scope="module")
def cluster():
    """The environment in which Slurm's commands reach these daemons, and no others."""
    programs = {
        name: shutil.which(name, path=SEARCH_PATH) for name in ("munged", "slurmctld", "slurmd")
    }
    if not all(programs.values()):
        pytest.skip("Slurm is absent: install slurm-wlm and munge")
    if os.geteuid():
        pytest.skip("slurmd starts jobs only as root")
    with ExitStack() as stack:
        # Not pytest's folder: the path of a socket must be short.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        env = {"SLURM_CONF": str(folder / "slurm.conf")}
        host, user = socket.gethostname().partition(".")[0], getpass.getuser()
        text = CONFIGURATION.format(host=host, user=user, folder=folder, ports=free_ports(3))
        (folder / "slurm.conf").write_text(text)
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[94-95]\n")
        for name in ("gpu94", "gpu95"):
            (folder / name).touch()
        for name in ("state", *(f"spool-{node}" for node in NODES)):
            (folder / name).mkdir()
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)

        def start(program, *arguments):
            process = subprocess.Popen([programs[program], *arguments], env={**os.environ, **env})
            stack.callback(process.wait, 60)
            stack.callback(process.terminate)

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists, "munged", 60)
        start("slurmctld", "-D")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        wait_for(
            lambda: set(ask(env, "sinfo", "-h", "-N", "-o", "%t")) == {"idle"}, "the nodes", 90
        )
        yield env
        for job in ask(env, "squeue", "-h", "-r", "-o", "%i"):
            ask(env, "scancel", job)
        wait_for(lambda: not ask(env, "squeue", "-h"), "the jobs to end", 120)


def test_a_preempted_job_resumes_and_the_cells_arrive_as_the_same_experiments(
    cluster, prepared, undisturbed, steering, tmp_path, shell
):
    workspace = copy_of(prepared, tmp_path)
    env = {**cluster, **steering.env, "SBATCH_PARTITION": "urgent", "SBATCH_ACCOUNT": "lab"}
    command = ("histodg", "sweep", "-a", "Gated,ERM", "--slurm", "--partition", "cheap")
    command += ("--gpus", "1", "--time", "0:30:00")
    steering.close_gate()

    assert "Submitted 2 experiments" in shell(*command, cwd=workspace.root, env=env)
    wait_for(lambda: len(experiment_names(workspace.root)) == 1, "the first cell")
    (first,) = steering.wait_at_gate(1)
    assert ask(env, "squeue", "-h", "-o", "%P %l %a")[:3] == ["cheap", "30:00", "lab"]
    status = shell("histodg", "status", cwd=workspace.root, env=env)
    assert re.search(r"in Slurm: \d+_0", status) and "3 finished, 0 diverged, 1 running" in status

    urgent = ("--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null")
    shell("sbatch", *urgent, "--wrap=true", env=env)
    wait_for(lambda: first not in steering.at_gate(), "the pre-emption")
    printed = tmp_path / "again.txt"
    with in_background(workspace, printed, *command[2:], "--wait", env=env) as again:
        # The gate holds the requeued job until this command has found it.
        wait_for(lambda: "Slurm" in printed.read_text() or again.poll() is not None, "a look")
        steering.open_gate()
        assert again.wait(1200) == 0
    output = printed.read_text()

    assert "In Slurm's queue already: 1 experiment." in output and "Submitted" not in output
    assert "2 of 2 experiments are recorded" in output
    assert experiment_names(workspace.root) < experiment_names(undisturbed.root)
    found = results(workspace)
    assert len(found) == 6 and found.items() < results(undisturbed).items()
    assert "resuming at step 2" in "".join(logs(workspace, "demo-Gated-*"))


def test_a_cancelled_job_shows_as_failed_and_one_run_can_span_two_nodes(
    cluster, prepared, undisturbed, tmp_path, shell
):
    workspace = copy_of(prepared, tmp_path)
    command = ("histodg", "sweep", "-a", "CORAL", "--slurm", "--gpus", "0", "--nodes", "2")
    output = shell(*command, "--sbatch", "hold", cwd=workspace.root, env=cluster)
    job = re.search(r"Slurm job (\d+)", output)[1]
    shell("scancel", job, env=cluster)
    status = shell("histodg", "status", cwd=workspace.root, env=cluster)
    assert f"The Slurm job {job} ended before" in status and "3 failed" in status

    # As from within an interactive job, whose variables would have srun ask for what is not there.
    inherited = {"SLURM_JOB_ID": "999", "SLURM_NTASKS": "7", "SLURM_CPU_BIND": "mask_cpu:0xF0000"}
    shell(*command, "--wait", cwd=workspace.root, env={**cluster, **inherited})

    assert "rank 1 of 2" in logs(workspace)[-1]
    alone = results(undisturbed)
    together = results(workspace)
    assert len(together) == 3
    for name, run in together.items():
        for domain, scores in run["checkpoints"][-1]["validation"].items():
            expected = alone[name]["checkpoints"][-1]["validation"][domain]
            assert scores["loss"] == pytest.approx(expected["loss"], rel=1e-3)
