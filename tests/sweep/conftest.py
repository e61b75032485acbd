import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from sweep_support import EIGHT_CELLS, Steering, commit, copy_of, small_workspace

from histodg.workspace import Workspace


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """A copy of the workspace that `make` returns. One of pytest's workers makes it for all."""
    shared = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        shared = shared.parent

    def workspace(name, make):
        with FileLock(shared / f"{name}.lock"):
            if not (link := shared / f"{name}.link").is_symlink():
                link.symlink_to(make(tmp_path_factory.mktemp(name)).root)
        return copy_of(Workspace.at(link.resolve()), tmp_path_factory.mktemp(name))

    return workspace


@pytest.fixture(scope="session")
def prepared(made_once, shell):
    """A workspace with its shards built and committed, and no runs. To be copied, not changed."""

    def make(folder):
        workspace = small_workspace(folder / "workspace")
        plugin = Path(__file__).with_name("sweep_plugin.py")
        shutil.copyfile(plugin, workspace.plugins / "steered.py")
        stages = [f"data/dvc.yaml:normalize@{name}-macenko" for name in ("demo", "demo_small")]
        shell("dvc", "repro", *stages, cwd=workspace.root)
        commit(workspace)
        return workspace

    return made_once("prepared", make)


@pytest.fixture(scope="session")
def undisturbed(prepared, made_once, shell):
    """A finished sweep of eight cells. To be copied, not changed."""

    def make(folder):
        workspace = copy_of(prepared, folder)
        output = shell("histodg", "sweep", *EIGHT_CELLS, cwd=workspace.root)
        assert "8 of 8 experiments are recorded. 24 runs: 24 finished" in output
        return workspace

    return made_once("undisturbed", make)


@pytest.fixture
def steering(tmp_path):
    steering = Steering(tmp_path / "steering")
    yield steering
    steering.open_gate()
