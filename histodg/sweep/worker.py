"""One process, or group of ranks, that takes whichever runs nobody else has claimed."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

from histodg._util.parallel import available_cores
from histodg.algorithms.distributed import World
from histodg.errors import UserError
from histodg.planning.specs import plan_runs
from histodg.runs.spec import RunSpec
from histodg.sweep.heartbeat import HeartbeatWriter
from histodg.sweep.ledger import Backlog
from histodg.sweep.work_list import Event, Job, WorkList
from histodg.training.memory import advising, embedding_advice, training_advice
from histodg.training.runner import Runner, summary


class Worker:
    """Claims and trains the runs of a work list, one at a time."""

    def __init__(
        self,
        work_list: WorkList,
        world: World,
        tell: Callable[[Event], None],
        heartbeats: HeartbeatWriter,
    ) -> None:
        self.work_list, self.world, self.tell, self._heartbeats = work_list, world, tell, heartbeats
        self._backlog = Backlog(work_list)
        self._jobs = {job.experiment.name: job for job in work_list.jobs}
        self._runner: Runner | None = None
        self._specs: dict[str, RunSpec] = {}

    def watched(self) -> AbstractContextManager[None]:
        """Writes heartbeats during the block. Only the first rank does."""
        return self._heartbeats.beating() if self.world.rank == 0 else nullcontext()

    def runs(self, wait_for_others: bool = False) -> Iterator[tuple[Job, str]]:
        """Yields the same runs on every rank. Each stays claimed until the next is asked for."""
        claims = self._claims(wait_for_others) if self.world.rank == 0 else iter(())
        while (task := self.world.broadcast(next(claims, None))) is not None:
            if task:
                yield self._jobs[task[0]], task[1]

    def work(self, job: Job, name: str) -> None:
        """Train the run, from its checkpoint if it has one, and store it."""
        with self._heartbeats.at_work(
            name, job.experiment.runs[name], job.settings.report.selection_metric
        ):
            self._work(job, name)

    def _work(self, job: Job, name: str) -> None:
        spec, runner = self._spec(job, name), self._runner_for(job)
        event = Event(kind="progress", experiment=job.experiment.name, run=name)
        train = job.settings.train
        if spec.protocol.frozen:
            with advising("embedding", embedding_advice(train)):
                runner.embed(spec, lambda text: self.tell(event.model_copy(update={"text": text})))
        if self.work_list.embed_only:
            return
        started = time.monotonic()
        advice = training_advice(train, on_bags=spec.data.kind != "patches")
        with advising("training or scoring", advice):
            record = runner.train(spec)
        if record:
            if self._backlog.stored(job, name).finished() is None:
                raise RuntimeError("The run's record cannot be read back.")
            seconds = time.monotonic() - started
            self._heartbeats.finished(seconds)
            news = {
                "kind": "finished",
                "text": summary(record, job.settings.report.selection_metric),
                "seconds": seconds,
            }
            self.tell(event.model_copy(update=news))

    def _claims(self, wait_for_others: bool) -> Iterator[tuple[str, ...]]:
        if self.work_list.embed_only:  # each file of features has a lock of its own
            yield from (
                (j.experiment.name, name) for j in self.work_list.jobs for name in j.experiment.runs
            )
            return
        while True:
            taken_by_others = False
            for job, name in self._backlog.open_runs():
                with self._backlog.stored(job, name).claim() as claimed:
                    taken_by_others |= not claimed
                    if claimed and self._backlog.is_open(job, name):
                        yield job.experiment.name, name
            if not (taken_by_others and wait_for_others):
                return
            time.sleep(1)
            yield ()  # or the other ranks would time out in their broadcast

    def _runner_for(self, job: Job) -> Runner:
        """Returns a runner. It is kept from one method to the next, to read the index once."""
        settings = job.settings.model_copy(update={"algorithms": ["ERM"]})
        if self._runner is None or self._runner.settings != settings:
            workspace, cores = self.work_list.workspace, self.work_list.cores
            workers = available_cores() // cores if cores else 1
            runs = -(-self._backlog.count() // max(workers, 1))
            self._runner = Runner(settings, workspace, self.world, cores, runs)
        return self._runner

    def _spec(self, job: Job, name: str) -> RunSpec:
        """Plans the run again, so that it is never stored under the key of other code or data."""
        if (key := job.experiment.runs[name]) not in self._specs:
            specs = job.unplanned or plan_runs(job.settings, self.work_list.workspace)
            self._specs = {spec.key: spec for spec in specs}
        if key not in self._specs:
            raise UserError(
                f"The data, weights or code of {job.experiment.title} changed after its runs were "
                "planned. Run the same command again to plan them anew."
            )
        return self._specs[key]
