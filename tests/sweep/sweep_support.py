"""Small workspaces for sweeps, and ways to watch and disturb them."""

import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
from small import use_tiny

from histodg._util.git import git
from histodg.runs.experiments import experiment_names
from histodg.sweep.history import gather_runs
from histodg.workspace import Workspace
from histodg.workspace.dvc import queue_workers
from histodg.workspace.template import create_workspace

SMALL = {
    "algorithms": ["ERM"],
    "train.steps": 4,
    "train.eval_every": 2,
    "hparams.batch_size": 4,
    **{"simulator.sites": 3, "simulator.slides": 4, "simulator.patches": 8, "simulator.size": 16},
}
EIGHT_CELLS = ("--datasets", "demo,demo_small", "--algorithms", "ERM,Gated,CORAL,Macenko")


def small_workspace(folder, **changes):
    workspace = create_workspace(folder)
    use_tiny(workspace.root, **{**SMALL, **changes})
    return workspace


def commit(workspace, message="Set the study up"):
    git(workspace.root, "add", "--all")
    git(workspace.root, "commit", "--quiet", "--allow-empty", "--message", message)


def copy_of(workspace, folder, name="wörk space"):
    return Workspace.at(shutil.copytree(workspace.root, folder / name, symlinks=True))


def clone_of(workspace, folder):
    git(folder, "clone", "--quiet", workspace.root, "clöne")
    clone = Workspace.at(folder / "clöne")
    git(clone.root, "config", "user.name", "test")
    git(clone.root, "config", "user.email", "test@localhost")
    return clone


def results(workspace):
    """Every run's result, without what depends on when and where it ran."""
    return {
        record.spec.name: record.model_dump(exclude={"timings", "environment"})
        for record in gather_runs(workspace).records
    }


def written(workspace):
    """When each record in the run store was written."""
    return {p.parent.name: p.stat().st_mtime_ns for p in workspace.local.glob("runs/*/record.json")}


def logs(workspace, pattern="*"):
    return [path.read_text() for path in sorted(workspace.local.glob(f"cells/{pattern}/*.log"))]


def wait_for(condition, what, seconds=600):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return outcome


def stages_run(output):
    """Beside `watch`, which always runs."""
    return [stage for stage in re.findall("Running stage '(.*)'", output) if stage != "watch"]


def queue_logs(workspace):
    return [path.read_text() for path in workspace.root.glob(".dvc/tmp/exps/run/*/*.out")]


def stop_queue(workspace):
    subprocess.run(["dvc", "queue", "stop", "--kill"], cwd=workspace.root, check=True)


def wait_for_queue(workspace, *names):
    def finished():
        working = queue_workers(workspace)
        if experiment_names(workspace.root) >= set(names):
            return not any(working)
        assert working or not queue_logs(workspace), queue_logs(workspace)
        return False

    try:
        wait_for(finished, "the queued experiments")
    finally:
        stop_queue(workspace)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Steering:
    """The other end of sweep_plugin.py."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.env = {"STEERING": str(folder)}

    def close_gate(self):
        (self.folder / "closed").touch()

    def open_gate(self):
        (self.folder / "closed").unlink(missing_ok=True)

    def faults(self, *faults):
        (self.folder / "faults").write_text(" ".join(faults))

    def at_gate(self):
        return sorted(filter(is_alive, (int(path.stem) for path in self.folder.glob("*.pid"))))

    def wait_at_gate(self, count, going=lambda: True, but=()):
        def arrived():
            assert going(), "the sweep ended before it came to the gate"
            pids = [pid for pid in self.at_gate() if pid not in but]
            return len(pids) == count and pids

        return wait_for(arrived, f"{count} processes at the gate")


@contextmanager
def in_background(workspace, output, *arguments, env):
    with output.open("wb") as file:
        process = subprocess.Popen(
            ["histodg", "sweep", *arguments],
            cwd=workspace.root,
            env={**os.environ, **env},
            stdout=file,
            stderr=file,
            preexec_fn=_hear_interrupts,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        process.wait()
        print(output.read_text())


def _hear_interrupts():
    # A shell starts background jobs, and so perhaps these tests, with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
