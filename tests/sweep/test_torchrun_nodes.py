"""The train stage on two nodes of torchrun, without Slurm."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from sweep_support import copy_of

from histodg.runs.collection import read_metrics_folder

pytestmark = pytest.mark.slow


def test_two_nodes_meet_at_a_rendezvous_and_train_each_run_together(prepared, tmp_path, shell):
    workspace = copy_of(prepared, tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = ("torchrun", "--nnodes=2", "--nproc-per-node=1", "--local-addr=127.0.0.1")
    command += ("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "-m", "stages.train")

    with ThreadPoolExecutor() as pool:
        outputs = list(pool.map(lambda _: shell(*command, cwd=workspace.root), range(2)))

    assert "".join(outputs).count("[3/3]") == 1
    records = read_metrics_folder(workspace.metrics).records
    assert [record.environment.processes for record in records] == [2, 2, 2]
