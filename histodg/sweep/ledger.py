"""What became of an experiment beside its finished runs: logs, failures and Slurm jobs."""

import errno
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from histodg._util.stored import Stored
from histodg.errors import DamagedFile, UserError
from histodg.runs.store import Needs, StoredRun
from histodg.sweep.work_list import Experiment, Job, WorkList
from histodg.workspace import Workspace

WHOLE_EXPERIMENT = "cell"
"""Stands for a run's key in a failure that the experiment's other runs would meet too."""


class Failure(Stored):
    format: int = 1
    what: str
    message: str
    log: str
    """The log's path, relative to the workspace."""


class SlurmJobs(Stored):
    format: int = 1
    logs: dict[str, str]
    """The path of each job's log, by Slurm's job id."""


@dataclass(frozen=True)
class Ledger:
    """The folder of one experiment's logs, failures and Slurm jobs."""

    workspace: Workspace
    experiment: Experiment

    @property
    def folder(self) -> Path:
        return self.workspace.local / "cells" / self.experiment.name

    def log(self, run: str) -> Path:
        self.folder.mkdir(parents=True, exist_ok=True)
        return self.folder / f"{run.rpartition('/')[2]}.log"

    def fail(self, key: str, what: str, message: str, log: Path | None = None) -> None:
        """Records a failure. The first cause stands, as other ranks fail only because one did."""
        if not self._failure(key).exists():
            relative = str(log.relative_to(self.workspace.main)) if log else ""
            Failure(what=what, message=message, log=relative).write(self._failure(key))

    def has_failed(self, key: str) -> bool:
        return self._failure(key).exists() or self._failure(WHOLE_EXPERIMENT).exists()

    def failures(self) -> dict[str, Failure]:
        """Returns the failures by their run's key, or by WHOLE_EXPERIMENT."""
        found = {}
        for path in sorted(self.folder.glob("*.failed.json")):
            try:
                found[path.name.partition(".")[0]] = Failure.read(path)
            except (DamagedFile, FileNotFoundError):
                continue
        return found

    def jobs(self) -> dict[str, str]:
        try:
            return SlurmJobs.read(self.folder / "jobs.json").logs
        except (DamagedFile, FileNotFoundError):
            return {}

    def set_jobs(self, logs: dict[str, str]) -> None:
        SlurmJobs(logs=logs).write(self.folder / "jobs.json")

    def forget_failures(self) -> None:
        """Clears the failures before another attempt. The logs stay."""
        for path in self.folder.glob("*.failed.json"):
            path.unlink(missing_ok=True)

    def reset(self) -> None:
        self.forget_failures()
        (self.folder / "jobs.json").unlink(missing_ok=True)

    def _failure(self, key: str) -> Path:
        return self.folder / f"{key}.failed.json"


def one_line(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0]
    return text if isinstance(error, UserError) else f"{type(error).__name__}: {text}"


def is_disk_full(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return True
        error = error.__cause__
    return False


class Backlog:
    def __init__(self, work_list: WorkList) -> None:
        self.work_list, self.workspace = work_list, work_list.workspace
        self._missing = {job.experiment.name: list(job.experiment.runs) for job in work_list.jobs}

    def stored(self, job: Job, name: str) -> StoredRun:
        return StoredRun.of(self.workspace, job.experiment.runs[name])

    def is_done(self, job: Job, name: str) -> bool:
        return self.stored(job, name).is_done(Needs.of(job.settings))

    def missing(self, job: Job) -> list[str]:
        """Returns the names of the job's unfinished runs."""
        names = self._missing[job.experiment.name]
        names[:] = [name for name in names if not self.is_done(job, name)]
        return list(names)

    def count(self) -> int:
        return sum(len(self.missing(job)) for job in self.work_list.jobs)

    def is_open(self, job: Job, name: str) -> bool:
        """Whether the run is unfinished, and has not failed in this attempt."""
        failed = Ledger(self.workspace, job.experiment).has_failed(job.experiment.runs[name])
        return not failed and not self.is_done(job, name)

    def open_runs(self) -> Iterator[tuple[Job, str]]:
        for job in self.work_list.jobs:
            yield from ((job, name) for name in self.missing(job) if self.is_open(job, name))
