"""Stages that are killed or run out of disk end, when run again, as undisturbed ones do."""

import os
import random
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import psutil
import pytest
from small import REPOSITORY
from sweep_support import commit, copy_of, is_alive, results, small_workspace, wait_for

from histodg._util.files import file_digest
from histodg._util.git import git
from histodg.config import SimulatorSettings, load_settings
from histodg.sources.simulator import Simulator
from histodg.workspace import Workspace
from histodg.workspace.catalog import write_catalog
from histodg.workspace.unbuilt import mark_unbuilt
from histodg.workspace.watched import write_digests

pytestmark = pytest.mark.slow

REPRO = ("dvc", "repro", "data/dvc.yaml:simulate", "report")
SEED = int(os.environ.get("HISTODG_HARM_SEED", "0"))
# DVC starts stages with $SHELL. Bash gives its process to the command; dash stays, and adds 128.
STAGE_WAS_KILLED = re.compile(r"exited with (-9|137)$", re.MULTILINE)
WRITING_STAGES = {"simulate", "pack", "subsample", "normalize", "embed", "train", "report"}


@pytest.fixture(scope="module")
def unbuilt(tmp_path_factory, shell):
    """A workspace in which REPRO has every kind of stage to run."""
    folder = tmp_path_factory.mktemp("unbuilt")
    simulator = Simulator(SimulatorSettings(sites=2, slides=4, patches=40, size=16))
    for domain in simulator.info.domains:
        for number, patch in enumerate(simulator.patches_of(domain)):
            file = folder / "raw" / domain / patch.label / f"{number}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(patch.image)
    changes = {"dataset": "mine_small", "algorithms": ["Macenko"], "shards.patches": 12}
    workspace = small_workspace(folder / "workspace", **changes)
    shell("histodg", "add", "mine", folder / "raw", cwd=workspace.root)
    write_catalog(workspace, ["mine"], with_demo=True)
    mark_unbuilt(workspace)
    write_digests(workspace, load_settings(workspace.params))
    commit(workspace)
    return workspace


def watched(folder):
    """The environment in which harm.py counts from zero."""
    folder.mkdir()
    shutil.copyfile(Path(__file__).with_name("harm.py"), folder / "sitecustomize.py")
    return {"PYTHONPATH": f"{folder}{os.pathsep}{REPOSITORY}", "CHANGES": str(folder / "changes")}


@pytest.fixture(scope="module")
def calm(unbuilt, tmp_path_factory, shell):
    """The outcome of an undisturbed REPRO, and how many changes each stage made, in their order."""
    folder = tmp_path_factory.mktemp("calm")
    workspace, env = copy_of(unbuilt, folder), watched(folder / "watch")
    shell(*REPRO, cwd=workspace.root, env=env)
    return outcome(workspace), Counter(Path(env["CHANGES"]).read_text().split())


def outcome(workspace):
    """The digests of the outputs, and the runs' results: their records' bytes hold timings."""
    outputs = ("data/shards/**/*", "data/index/**/*", "metrics/predictions/**/*", "metrics/[!.]*")
    files = {
        str(path.relative_to(workspace.root)): file_digest(path)
        for pattern in outputs
        for path in workspace.root.glob(pattern)
        if path.is_file()
    }
    assert "metrics/table.csv" in files
    untracked = git(workspace.root, "ls-files", "--others", "--exclude-standard")
    return {**files, **results(workspace), "untracked": untracked}


def session_of(pid):
    try:
        return os.getsid(pid)
    except ProcessLookupError:
        return None


def test_each_stage_is_killed_at_random_moments(unbuilt, calm, tmp_path, shell):
    workspace, (expected, changes) = copy_of(unbuilt, tmp_path), calm
    assert set(changes) == WRITING_STAGES
    draw = random.Random(SEED)
    for stage, total in changes.items():
        first = draw.randint(1, total - 1)
        # The stage alone dies as it does for lack of memory; with DVC, as when a node fails.
        for moment, whom in [(first, "process"), (draw.randint(1, total - first), "group")]:
            kill = f"{stage} {moment} {whom}"
            env = {**os.environ, **watched(tmp_path / kill), "HARM": kill}
            with (tmp_path / kill / "output").open("w+") as log:
                dvc = subprocess.Popen(
                    REPRO,
                    cwd=workspace.root,
                    env=env,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
                code = dvc.wait(600)
                log.seek(0)
                output = f"{kill}: {log.read()}"
            assert code == -9 if whom == "group" else STAGE_WAS_KILLED.search(output), output
            assert "Traceback" not in output, output
            wait_for(
                lambda dvc=dvc: (
                    not any(session_of(p) == dvc.pid and is_alive(p) for p in psutil.pids())
                ),
                f"the orphans of {kill} to end",
                60,
            )
    shell(*REPRO, cwd=workspace.root)
    assert outcome(workspace) == expected


@pytest.fixture
def disk(tmp_path):
    """A small tmpfs at tmp_path/disk: where this process sees it, and how a command gets there.

    It is in a mount namespace of its own, which needs no privilege and ends with the test.
    """
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        pytest.skip("a small disk needs Linux's unshare and nsenter")
    (folder := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=32m tmpfs "$0" && echo mounted && read end'
    command = ["unshare", "-rm", "sh", "-c", script, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this machine does not permit mounting a tmpfs")
        enter = ("nsenter", f"-t{holder.pid}", "-U", "-m", "--preserve-credentials")
        yield Path(f"/proc/{holder.pid}/root{folder}"), (*enter, "env", f"--chdir={folder}/work")


def test_the_disk_fills_during_each_stage(disk, unbuilt, calm, tmp_path, shell):
    (seen, there), (expected, changes), draw = disk, calm, random.Random(SEED)
    shutil.copytree(unbuilt.root, seen / "work")
    for stage, total in changes.items():
        # A stage's last changes only rename and remove, which takes no space.
        harm = f"{stage} {draw.randint(1, total // 2)} disk"
        env = {**watched(tmp_path / harm), "HARM": harm, "BALLAST": f"{tmp_path}/disk/ballast"}
        output = shell(*there, *REPRO, env=env, fails=True)
        assert re.search(f"The disk is full.*stages.{stage}", output, re.DOTALL), output
        assert "Traceback" not in output, output
        (seen / "ballast").unlink()
    shell(*there, *REPRO)
    saved = shutil.copytree(seen / "work", tmp_path / "saved", symlinks=True)
    assert outcome(Workspace.at(saved)) == expected
