"""Sending experiments to Slurm as a job array. Each job calls the executor."""

import os
import re
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from filelock import FileLock

from histodg._util.processes import Nodes
from histodg._util.program import program
from histodg._util.progress import counted, say
from histodg.config import TrainSettings
from histodg.errors import UserError
from histodg.sweep.board import Board
from histodg.sweep.executor import execute
from histodg.sweep.leases import Devices
from histodg.sweep.ledger import Backlog, Ledger
from histodg.sweep.options import Slurm
from histodg.sweep.plan import Sweep
from histodg.sweep.recording import Recorder
from histodg.sweep.status import active_jobs, require_slurm
from histodg.sweep.work_list import Job
from histodg.workspace import Workspace

if TYPE_CHECKING:
    from submitit.helpers import DelayedSubmission

MOST_TIMEOUTS = 50
"""How often a job that reaches its time limit is queued again."""
LEAST_MINUTES = 5
POLL_SECONDS = 5
INHERITED_OPTIONS = ("account", "qos", "partition", "reservation", "constraint")
"""The options of sbatch that are taken from the environment, as from SBATCH_ACCOUNT."""


@dataclass(frozen=True)
class SlurmLauncher:
    resources: Slurm
    at_once: int | None
    wait: bool

    def __post_init__(self) -> None:
        parse_minutes(self.resources.time)
        require_slurm()

    def launch(self, sweep: Sweep, backlog: Backlog) -> bool:
        jobs = self._send(sweep, backlog)
        if self.wait:
            with (board := Board(backlog.work_list, backlog.count())).shown():
                while jobs & active_jobs():
                    time.sleep(POLL_SECONDS)
                    board.runs_left = backlog.count()
        return self.wait or not jobs

    def _send(self, sweep: Sweep, backlog: Backlog) -> set[str]:
        """Submits what is missing. Returns the jobs' ids, with those of an earlier command."""
        workspace = backlog.workspace
        with FileLock(workspace.local / "slurm.lock"):
            active, recorder, idle, ids = active_jobs(), Recorder(sweep, backlog), [], set()
            for job in backlog.work_list.jobs:
                ledger = Ledger(workspace, job.experiment)
                if alive := active & ledger.jobs().keys():
                    ids |= alive
                else:
                    idle.append(job)
                    ledger.reset()
                    recorder.record_if_finished(job.experiment.name)
            if queued := len(sweep.experiments) - len(idle):
                say(f"In Slurm's queue already: {counted(queued, 'experiment')}.")
            if todo := list(filter(backlog.missing, idle)):
                new = _submit(sweep, backlog, todo, self.resources, self.at_once)
                array = min(new).partition("_")[0]
                say(f"Submitted {counted(len(todo), 'experiment')} as Slurm job {array}.")
                ids |= new
        return ids


def parse_minutes(text: str) -> int:
    if text.isdecimal():
        minutes = int(text)
    elif parts := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):\d\d", text):
        minutes = 1440 * int(parts[1] or 0) + 60 * int(parts[2]) + int(parts[3])
    else:
        raise UserError(f"--time takes minutes, H:MM:SS or D-H:MM:SS, not {text!r}.")
    if minutes < LEAST_MINUTES:
        raise UserError(f"--time must be at least {LEAST_MINUTES} minutes, to leave time to train.")
    return minutes


@dataclass
class ExperimentJob:
    workspace: Workspace
    sweep: str
    """The sweep as JSON, with this job's experiment alone."""

    def __call__(self) -> None:
        with program():
            sweep = Sweep.parse(self.sweep, "The job's plan")
            backlog = Backlog(sweep.work_list(self.workspace, _nodes()))
            execute(
                backlog,
                _devices(sweep.settings.train, backlog.work_list.nodes),
                wait_for_others=False,
            )
            Recorder(sweep, backlog).record_all_finished()
            if any(
                Ledger(self.workspace, experiment).failures() for experiment in sweep.experiments
            ):
                raise UserError("Some runs failed. `histodg status` names their logs.")

    def checkpoint(self) -> "DelayedSubmission":
        """submitit asks this before it requeues. The run store holds all that there is to save."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def _devices(train: TrainSettings, nodes: Nodes | None) -> Devices:
    """Returns devices for one worker, or for as many as share the job's one GPU."""
    if nodes:
        train = train.model_copy(update={"runs_per_gpu": 1})
    return Devices(train, Devices(train, 1).runs_per_gpu)


def _nodes() -> Nodes | None:
    if (count := int(os.environ["SLURM_JOB_NUM_NODES"])) == 1:
        return None
    return Nodes(
        count=count,
        rank=int(os.environ["SLURM_NODEID"]),
        # srun is called by the batch script, which runs on the job's first node.
        host=os.environ["SLURM_LAUNCH_NODE_IPADDR"],
        # Jobs that share a node differ in their ids. Below the ports that Linux hands out itself.
        port=20_000 + int(os.environ["SLURM_JOB_ID"]) % 10_000,
    )


def _options(resources: Slurm) -> dict[str, str | bool]:
    """Returns the environment's options of sbatch, overridden by the user's.

    They go into the job's script. Left in the environment, they would override that script.
    """
    options: dict[str, str | bool] = {}
    for name in INHERITED_OPTIONS:
        if value := os.environ.get(f"SBATCH_{name.upper()}"):
            options[name] = value
    if resources.partition:
        options["partition"] = resources.partition
    return {**options, **resources.options}


def _submit(
    sweep: Sweep, backlog: Backlog, todo: list[Job], resources: Slurm, at_once: int | None
) -> set[str]:
    """Submits a job for each experiment, or several where `at_once` exceeds their number."""
    from submitit import SlurmExecutor
    from submitit.core.utils import FailedJobError
    from submitit.helpers import clean_env

    workspace, each = backlog.workspace, -(-(at_once or 1) // len(todo))
    turns = [j.experiment for turn in range(each) for j in todo if turn < len(backlog.missing(j))]
    gpus = sweep.settings.train.processes if resources.gpus is None else resources.gpus
    cpus = resources.cpus or 8 * gpus or None
    options = _options(resources)
    executor = SlurmExecutor(workspace.local / "slurm", max_num_timeout=MOST_TIMEOUTS)
    executor.update_parameters(
        job_name="histodg",
        time=parse_minutes(resources.time),
        nodes=resources.nodes,
        ntasks_per_node=1,
        gpus_per_node=gpus or None,
        cpus_per_task=cpus,
        mem=resources.memory,
        array_parallelism=at_once or len(turns),
        stderr_to_stdout=True,
        wckey=None,
        srun_args=[
            "--kill-on-bad-exit=1",
            # Since Slurm 22.05, srun does not inherit it.
            *([f"--cpus-per-task={cpus}"] if cpus else []),
        ],
        additional_parameters={
            "requeue": True,
            "chdir": str(workspace.root),
            **options,
        },
    )
    tasks = [
        ExperimentJob(workspace, sweep.only([experiment]).model_dump_json()) for experiment in turns
    ]
    try:
        # A job that inherits the SLURM_* of an interactive job dies, but it needs SLURM_CONF.
        kept = {name: os.environ[name] for name in ("SLURM_CONF",) if name in os.environ}
        with clean_env():
            os.environ.update(kept)
            jobs = executor.submit_array(tasks)
    except FailedJobError as error:
        raise UserError(f"Slurm refused the jobs: {str(error).strip()}") from None
    for experiment in (job.experiment for job in todo):
        Ledger(workspace, experiment).set_jobs(
            {
                job.job_id: f"{workspace.local.name}/slurm/{job.job_id}_0_log.out"
                for job, its_experiment in zip(jobs, turns, strict=True)
                if its_experiment is experiment
            }
        )
    return {job.job_id for job in jobs}
