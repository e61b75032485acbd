"""The runs of a work list that are not finished, whichever processes work on it."""

from collections.abc import Iterator

from histodg.runs.store import Needs, StoredRun
from histodg.sweep.ledger import Ledger
from histodg.sweep.work_list import Job, WorkList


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
