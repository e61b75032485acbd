"""Sending experiments to DVC's queue, whose train stage calls the executor, and following them."""

import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from filelock import FileLock

from histodg._util.git import git
from histodg._util.progress import counted, say
from histodg._util.yaml_text import parse_yaml, read_yaml
from histodg.errors import UserError
from histodg.runs.experiments import experiment_names
from histodg.sweep.board import Board
from histodg.sweep.executor import execute
from histodg.sweep.leases import Devices
from histodg.sweep.ledger import WHOLE_EXPERIMENT, Backlog, Ledger
from histodg.sweep.plan import Sweep
from histodg.sweep.recording import Recorder
from histodg.sweep.supervisor import MOST_CRASHES
from histodg.sweep.work_list import Experiment
from histodg.workspace import Workspace, dvc

POLL_SECONDS = 1
START_SECONDS = 60
"""How long DVC may take to start a worker."""


@dataclass(frozen=True)
class Queue:
    """Runs a sweep through DVC's queue."""

    devices: Devices

    def launch(self, sweep: Sweep, backlog: Backlog) -> bool:
        workspace = backlog.workspace
        _track_pipeline(workspace)
        recorder = Recorder(sweep, backlog)
        recorder.record_all_finished()
        experiments = {name: job.experiment for name, job in recorder.unrecorded.items()}
        for experiment in sweep.experiments:
            Ledger(workspace, experiment).reset()
        waiting = list(experiments)
        for _ in range(MOST_CRASHES):
            if not waiting:
                break
            self._queue(workspace, sweep, {name: experiments[name] for name in waiting})
            with (board := Board(backlog.work_list, backlog.count())).shown():
                _follow(backlog, waiting, board)
            tasks = dvc.queue_tasks(workspace)
            waiting = [
                t.name for t in tasks if t.name in experiments and t.state in ("dead", "queued")
            ]
            if waiting:
                say(f"A worker of DVC's queue died, and left {', '.join(waiting)}.")
        for name in experiments.keys() - experiment_names(workspace.main):
            ledger = Ledger(workspace, experiments[name])
            message = f"Its task in DVC's queue failed. `dvc queue logs {name}` shows why."
            ledger.fail(WHOLE_EXPERIMENT, experiments[name].title, message)
        # DVC cannot run an experiment twice, and one that exists may lack weights or a sound file.
        recorded = sweep.only(
            [experiment for experiment in sweep.experiments if experiment.name not in experiments]
        )
        execute(Backlog(recorded.work_list(workspace)), self.devices)
        return True

    def _queue(
        self, workspace: Workspace, sweep: Sweep, experiments: dict[str, Experiment]
    ) -> None:
        with FileLock(workspace.local / "queue.lock"):
            tasks = [task for task in dvc.queue_tasks(workspace) if task.name in experiments]
            alive = {task.name for task in tasks if task.state in ("queued", "running")}
            dvc.clear_tasks(workspace, [t for t in tasks if t.state not in ("queued", "running")])
            new = [experiment for name, experiment in experiments.items() if name not in alive]
            say(
                f"Queueing {counted(len(new), 'experiment')}; in DVC's queue already: {len(alive)}."
            )
            own = read_yaml(workspace.params)
            for experiment in new:
                changes = list(overrides(own, parse_yaml(sweep.params_of(experiment))))
                dvc.enqueue(workspace, experiment.name, changes)
            dvc.start_queue(workspace, min(self.devices.most_workers, len(experiments)))
        say("Ctrl-C stops following, and `dvc queue stop --kill` stops the work.")


def require_queue(workspace: Workspace) -> None:
    if not str(cache := dvc.cache_folder(workspace.main)).isascii():
        raise UserError(
            f"DVC's queue fails where the cache's path has accents, as {cache} has. Leave out "
            "--queue, or run `dvc cache dir --local PLAIN_PATH`."
        )


def overrides(old: Mapping[str, object], new: Mapping[str, object], at: str = "") -> Iterator[str]:
    """Yields the values of DVC's -S that turn one params.yaml into another.

    A plain `name={...}` would merge mappings, and refuse a name that the file lacks.
    """
    for name in (name for name in old if name not in new):
        if old[name] is None:  # which DVC cannot delete
            yield f"{at}{name}=0"
        yield f"~{at}{name}"
    for name, value in new.items():
        before = old.get(name)
        if isinstance(value, Mapping) and isinstance(before, Mapping):
            yield from overrides(before, value, f"{at}{name}.")
        elif name not in old or repr(before) != repr(value):
            yield f"++{at}{name}={_literal(value)}"


def _literal(value: object) -> str:
    """Writes a value in Hydra's grammar, which DVC uses."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{_literal(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    if isinstance(value, str):
        escaped = re.sub(r"(\\*)('|\$\{|$)", _escape, value)
        return f"'{escaped}'"
    return "null" if value is None else str(value).lower()


def _escape(match: re.Match[str]) -> str:
    """Doubles the backslashes, which count only before a quote, an interpolation or the end."""
    return match[1] * 2 + (match[2] and f"\\{match[2]}")


def _track_pipeline(workspace: Workspace) -> None:
    # The queue's workers see only what git tracks.
    if files := dvc.untracked_pipeline_files(workspace):
        git(workspace.root, "add", "--", *files)
        say(f"Added to git, for the queue's workers: {', '.join(files)}.")


def _follow(backlog: Backlog, names: list[str], board: Board) -> None:
    """Waits until these experiments are recorded, or the queue has no worker left."""
    workspace, pending = backlog.workspace, set(names)
    total = board.runs_left
    patience = time.monotonic() + START_SECONDS
    while pending:
        if dvc.queue_workers(workspace):
            patience = 0
        elif time.monotonic() > patience:
            return
        time.sleep(POLL_SECONDS)
        if (now := backlog.count()) != board.runs_left:
            board.runs_left = now
            board.say_progress(f"[{total - now}/{total}] runs are finished.", last=not now)
        pending -= experiment_names(workspace.main)
