"""A worker under a supervisor: each run has a log, and a failure does not stop the others."""

import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from histodg._util.processes import PARENT_VARIABLE, exit_with_parent, under_torchrun
from histodg._util.program import program
from histodg._util.progress import say
from histodg.errors import UserError
from histodg.sweep.heartbeat import HeartbeatWriter
from histodg.sweep.ledger import WHOLE_EXPERIMENT, Ledger, is_disk_full, one_line
from histodg.sweep.work_list import Event, Job, WorkList

if TYPE_CHECKING:
    from histodg.algorithms.distributed import World
    from histodg.sweep.worker import Worker

TORCHRUN_SECONDS = 10
"""More than torchrun takes to notice that a rank has died."""


def main(file: Path) -> None:
    work_list = WorkList.model_validate_json(file.read_bytes())
    processes = work_list.jobs[0].settings.train.processes
    if (processes > 1 or work_list.nodes) and not under_torchrun():
        _torchrun(file, work_list, processes)
        return
    # Only now, since a process that starts the ranks trains nothing itself.
    from histodg.algorithms.distributed import join_world
    from histodg.sweep.worker import Worker

    events = os.dup(1)
    os.dup2(2, 1)
    with join_world() as world:
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        heartbeats = HeartbeatWriter(work_list.workspace, gpus, logs=True)
        worker = Worker(work_list, world, partial(_send, events), heartbeats)
        with worker.watched():
            for job, name in worker.runs():
                _attempt(worker, job, name)


def _attempt(worker: "Worker", job: Job, name: str) -> None:
    ledger, world = Ledger(worker.work_list.workspace, job.experiment), worker.world
    event = partial(Event, experiment=job.experiment.name, run=name)
    if world.rank == 0:
        worker.tell(event(kind="started"))
    with _output_to(log := ledger.log(name)):
        try:
            say(f"{datetime.now():%Y-%m-%d %H:%M:%S} {name} on {_place(world)}")
            worker.work(job, name)
        except Exception as error:
            if is_disk_full(error):
                worker.tell(event(kind="disk-full"))
                os._exit(1)
            # Missing data or weights would fail every run of the experiment, and some only slowly.
            expected = isinstance(error, UserError)
            say(f"error: {error}" if expected else traceback.format_exc())
            if world.size > 1 and not expected:
                # A killed rank makes the others fail. torchrun then ends them, and the run resumes.
                time.sleep(TORCHRUN_SECONDS)
            ledger.fail(
                WHOLE_EXPERIMENT if expected else job.experiment.runs[name],
                name,
                one_line(error),
                log,
            )
            worker.tell(event(kind="failed", text=one_line(error)))
            # Other ranks may be waiting for this one, and a CUDA error spoils the process.
            if world.size > 1 or (world.device.type != "cpu" and not expected):
                os._exit(1)


def _send(events: int, event: Event) -> None:
    # One write of under PIPE_BUF bytes, so that the lines of several ranks never mingle.
    short = event.model_copy(update={"text": event.text[:500]})
    os.write(events, f"{short.model_dump_json()}\n".encode())
    if event.kind == "finished":
        say(event.text)


def _place(world: "World") -> str:
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES") or "none"
    port = f", port {os.environ['MASTER_PORT']}" if world.size > 1 else ""
    return (
        f"{os.uname().nodename}: process {os.getpid()}, rank {world.rank} of {world.size}, "
        f"GPUs {gpus}{port}"
    )


@contextmanager
def _output_to(log: Path) -> Iterator[None]:
    """Redirects the file descriptors, so that the errors of native code reach the log too."""
    before = os.dup(2)
    try:
        with log.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        yield
    finally:
        sys.stdout.flush()
        os.dup2(before, 1)
        os.dup2(before, 2)
        os.close(before)


def _torchrun(file: Path, work_list: WorkList, processes: int) -> None:
    """Run this module again as each of this machine's ranks."""
    from torch.distributed import run as launcher
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ[PARENT_VARIABLE] = str(os.getpid())
    # Port 0 is any free port, so that workers on one machine never collide.
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    if nodes := work_list.nodes:
        rendezvous = [
            *(f"--nnodes={nodes.count}", f"--node-rank={nodes.rank}"),
            *(f"--master-addr={nodes.host}", f"--master-port={nodes.port}"),
        ]
    arguments = [f"--nproc-per-node={processes}", *rendezvous, f"--log-dir={file.parent}"]
    try:
        launcher.run(launcher.parse_args([*arguments, "--module", __spec__.name, str(file)]))
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        how = failure.signal_name() if failure.exitcode < 0 else "the error in its run's log"
        raise UserError(f"Process {rank} of the run ended with {how}.") from None
    except SignalException:
        raise KeyboardInterrupt from None


if __name__ == "__main__":
    exit_with_parent()
    with program():
        main(Path(sys.argv[1]))
