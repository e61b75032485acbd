"""The one way that runs are trained: by the train stage, `fit`, a local sweep and a Slurm job."""

import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import groupby
from operator import attrgetter
from statistics import fmean

from histodg._util.processes import under_torchrun
from histodg._util.progress import counted, duration, say, say_once
from histodg.algorithms.distributed import join_world
from histodg.config import Settings
from histodg.embedding.store import are_features_intact
from histodg.errors import UserError
from histodg.planning.resolved import ResolvedMethod
from histodg.planning.specs import plan_features, plan_runs
from histodg.planning.twins import reuse_twins
from histodg.runs.finder import RunFinder
from histodg.runs.record import RunRecord
from histodg.runs.restoring import adopt_runs
from histodg.runs.spec import RunSpec
from histodg.runs.store import Needs
from histodg.sweep.board import Board
from histodg.sweep.heartbeat import HeartbeatWriter
from histodg.sweep.leases import Devices, devices_for
from histodg.sweep.ledger import Backlog, Ledger
from histodg.sweep.supervisor import WAITING_FOR_GPUS, Supervisor
from histodg.sweep.work_list import Event, Experiment, Job, WorkList
from histodg.sweep.worker import Worker
from histodg.workspace import Workspace

ROUTINE_PROGRESS = ("Embedded ", "[")
"""How the lines start that an embedder writes for each file of features, and for each slide."""


def train_runs(
    specs: Sequence[RunSpec], settings: Settings, workspace: Workspace, workers: int | None = None
) -> None:
    """Trains the runs that are missing, so that the run store holds every one of them."""
    backlog = Backlog(WorkList(workspace=workspace, jobs=_jobs_of(specs, settings, workspace)))
    # Under the user's torchrun, all ranks go on: the first alone knows what is missing.
    if not under_torchrun() or os.environ["RANK"] == "0":
        take_finished(workspace, specs, Needs.of(settings))
    if not under_torchrun():
        warn_of_retraining(workspace, (spec.key for spec in specs), Needs.of(settings))
        announce(backlog, counted(len(specs), "run"))
        if not backlog.count():
            return
        derive_variants(backlog)
    # `Robust` may fine-tune beside methods that are frozen.
    trains = [
        settings.train.model_copy(update={"frozen": frozen})
        for frozen in {spec.protocol.frozen for spec in specs}
    ]
    _execute_or_fail(backlog, embed_first(backlog, devices_for(trains, workers)))


def embed_first(backlog: Backlog, devices: Devices) -> Devices:
    """Embeds on the GPUs if frozen runs are then faster on the cores. Returns where they train."""
    if under_torchrun() or (cores := devices.after_embedding()) is None:
        return devices
    try:
        for job in filter(backlog.missing, backlog.work_list.jobs):
            specs = job.unplanned or plan_runs(job.settings, backlog.workspace)
            embed_for(specs, job.settings, backlog.workspace)
    except UserError:  # Each run that lacks its features fails again, and stops no other.
        return devices
    return cores


def embed_for(specs: Sequence[RunSpec], settings: Settings, workspace: Workspace) -> None:
    """Embeds and stores the features that these frozen runs read, where they are missing."""
    if are_features_intact(workspace, plan_features(specs, settings, workspace)):
        return  # without waiting for a GPU
    frozen = [spec for spec in specs if spec.protocol.frozen or spec.data.kind == "slides"]
    distinct = list({(spec.method, *spec.held_out): spec for spec in frozen}.values())
    work_list = WorkList(
        workspace=workspace, jobs=_jobs_of(distinct, settings, workspace), embed_only=True
    )
    # A backbone's pass fills a GPU by itself.
    devices = Devices(settings.train.model_copy(update={"runs_per_gpu": 1}))
    # One process can use all the cores for this, with one copy of the backbone.
    _execute_or_fail(Backlog(work_list), devices if devices.gpus else Devices(settings.train, 1))


def take_finished(workspace: Workspace, specs: Sequence[RunSpec], needs: Needs) -> None:
    """Copies into the store the runs that experiments hold, or that exist under another key."""
    adopt_runs(workspace, [spec.key for spec in specs], needs)
    reuse_twins(workspace, specs, needs)


def warn_of_retraining(workspace: Workspace, keys: Iterable[str], needs: Needs) -> None:
    if needs.metric in RunRecord.model_fields["measures"].default:
        return
    if old := sum(not needs.can_select(record) for record in RunFinder(workspace).records(keys)):
        say(
            f"note: {counted(old, 'finished run')} of an earlier release can be selected only by "
            "F1 or accuracy, and so must be trained again. To keep them, set report.select_by to "
            "f1 or accuracy."
        )


def announce(backlog: Backlog, what: str) -> None:
    runs, missing = sum(len(job.experiment.runs) for job in backlog.work_list.jobs), backlog.count()
    say(f"{what}: {runs - missing} finished, {missing} to train.")


def derive_variants(backlog: Backlog) -> None:
    """Normalizes the shards that DVC does not keep, now, while no GPU is waiting for them."""
    for job in filter(backlog.missing, backlog.work_list.jobs):
        resolved = ResolvedMethod.of(job.experiment.method, job.settings, backlog.workspace)
        try:
            # A frozen run may find its features stored, and then needs no shards.
            if not resolved.train.frozen:
                resolved.shards_of(job.experiment.dataset, backlog.workspace)
        except UserError as error:
            say(f"warning: {job.experiment.title} will fail: {error}")


def execute(
    backlog: Backlog,
    devices: Devices,
    after_run: Callable[[str], None] = lambda experiment: None,
    wait_for_others: bool = True,
) -> None:
    """Trains in worker processes. A failure goes to its experiment's ledger, and stops no other."""
    board = Board(backlog.work_list, backlog.count())
    supervisor = Supervisor(backlog, devices, _event_handler(backlog, devices, board, after_run))
    with board.shown():
        supervisor.run(wait_for_others)


def _execute_or_fail(backlog: Backlog, devices: Devices) -> None:
    ledgers = [Ledger(backlog.workspace, job.experiment) for job in backlog.work_list.jobs]
    for ledger in ledgers:
        ledger.forget_failures()
    if under_torchrun() or devices.most_workers == devices.processes == 1:
        _execute_here(backlog, devices)
    else:
        execute(backlog, devices)
    if failures := [failure for ledger in ledgers for failure in ledger.failures().values()]:
        raise UserError(
            f"{failures[0].what} failed: {failures[0].message}\nIts log is {failures[0].log}. "
            "The same command resumes from the last checkpoint."
        )


def _execute_here(backlog: Backlog, devices: Devices) -> None:
    """Trains in this process, where a lone worker sees the plug-ins that the caller registered."""
    gpu, leased, said = 0, "", set[str]()
    with ExitStack() as stack:
        if devices.gpus and not under_torchrun():
            while not (lease := devices.lease(first=True)):
                say_once(WAITING_FOR_GPUS, said)
                time.sleep(1)
            stack.callback(lease.release)
            gpu, leased = devices.gpus.index(lease.gpus[0]), lease.gpus[0]
        world = stack.enter_context(join_world(gpu))
        board = Board(backlog.work_list, backlog.count())
        on_event = _event_handler(backlog, devices, board, lambda _: None)
        heartbeats = HeartbeatWriter(backlog.workspace, leased, logs=False)
        worker = Worker(backlog.work_list, world, on_event, heartbeats)
        if world.rank == 0:
            stack.enter_context(board.shown())
        stack.enter_context(worker.watched())
        for job, name in worker.runs(wait_for_others=True):
            worker.work(job, name)


def _event_handler(
    backlog: Backlog, devices: Devices, board: Board, after_run: Callable[[str], None]
) -> Callable[[Event], None]:
    total, seconds = board.runs_left, list[float]()

    def on_event(event: Event) -> None:
        if event.kind in ("failed", "finished"):
            board.runs_left = max(board.runs_left - 1, 0)
        if event.kind == "failed":
            say(f"{event.run} failed: {event.text}")
        elif event.kind == "progress" and event.text.startswith(ROUTINE_PROGRESS):
            board.say_progress(event.text)
        elif event.kind == "progress":
            say(event.text)
        elif event.kind == "finished":
            seconds.append(event.seconds)
            line = f"[{len(seconds)}/{total}] {event.text}"
            if rounds := math.ceil(max(0, total - len(seconds)) / devices.most_workers):
                line += f"; {duration(rounds * fmean(seconds))} of training left"
            board.say_progress(line, last=not board.runs_left)
            after_run(event.experiment)

    return on_event


def _jobs_of(specs: Sequence[RunSpec], settings: Settings, workspace: Workspace) -> list[Job]:
    jobs, dataset_and_method = [], attrgetter("dataset", "method")
    for (dataset, method), group in groupby(
        sorted(specs, key=dataset_and_method), dataset_and_method
    ):
        own = settings.model_copy(update={"dataset": dataset, "algorithms": [method]})
        runs = list(group)
        planned = {spec.key for spec in plan_runs(own, workspace)} if runs[0].held_out else set()
        experiment = Experiment.of(dataset, method, {spec.name: spec.key for spec in runs}, own)
        unplanned = [] if planned.issuperset(experiment.runs.values()) else runs
        jobs.append(Job(experiment=experiment, settings=own, unplanned=unplanned))
    return jobs
