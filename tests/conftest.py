import gc
import multiprocessing
import os
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from histodg._util.program import collect_garbage_less_often

REPOSITORY = Path(__file__).parent.parent
STARTUP = str(REPOSITORY / "tests" / "startup")

# Set before any test imports DVC, botocore or torch, and inherited by every subprocess.
os.environ.update(
    DVC_NO_ANALYTICS="1",
    DVC_TEST="true",  # also turns off the update check
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="dummy-key",
    AWS_SECRET_ACCESS_KEY="dummy-secret",
    AWS_DEFAULT_REGION="us-east-1",
    HISTODG_SAVE_SECONDS="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
    OMP_NUM_THREADS="1",
    CUDA_VISIBLE_DEVICES="",  # exact comparisons hold on the CPU
    PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    PYTHONPATH=os.pathsep.join(filter(None, [STARTUP, os.environ.get("PYTHONPATH")])),
)
os.environ.pop("DVC_ROOT", None)
collect_garbage_less_often()


def pytest_collection_modifyitems(items):
    """Files that run commands or have many slow tests go first, so that workers end together."""
    long = {item.path for item in items if "shell" in item.fixturenames}
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: (0, 0) if item.path in long else (1, -slow[item.path]))
    gc.freeze()  # what the tests imported stays, and need not be searched for garbage again


@pytest.fixture(scope="session", autouse=True)
def _ranks_import_once():
    """Ranks that a test starts are forked from one process. Those of a command start afresh."""
    from torch.multiprocessing import start_processes

    multiprocessing.set_forkserver_preload(["torch._dynamo", "histodg.training.runner", "pytest"])
    with pytest.MonkeyPatch.context() as patch:
        forked = partial(start_processes, start_method="forkserver")
        patch.setattr("histodg.algorithms.distributed.spawn", forked)
        yield


@pytest.fixture
def one_worker(monkeypatch):
    """Frozen runs have one worker, for tests of what is trained and not of who trains it."""
    monkeypatch.setattr("histodg.sweep.leases.MOST_CPU_WORKERS", 1)


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("HISTODG_REAL_DATA", REPOSITORY.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no public test data: set HISTODG_REAL_DATA")
    return folder.resolve()


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A new workspace, which is also the current folder."""
    from histodg.workspace.template import create_workspace

    created = create_workspace(tmp_path / "wörk space")
    monkeypatch.chdir(created.root)
    return created


@pytest.fixture(scope="session")
def shell():
    """Run a command as a user would, and return everything that it printed."""

    def run(*command, cwd=None, fails=False, env=None):
        done = subprocess.run(
            [str(word) for word in command],
            cwd=cwd,
            env={**os.environ, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=1200,
        )
        assert bool(done.returncode) == fails, done.stdout
        return done.stdout

    return run


@pytest.fixture(scope="session")
def _packed_once(tmp_path_factory):
    from small import packed_workspace

    return packed_workspace(tmp_path_factory.mktemp("packed") / "workspace")


@pytest.fixture
def packed(_packed_once, tmp_path):
    """A workspace with a few synthetic shards, not to be changed, and an empty run store."""
    from small import with_own_store

    return with_own_store(_packed_once, tmp_path)
