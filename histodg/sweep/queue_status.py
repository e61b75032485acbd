"""The experiments in DVC's queue that are not finished, whoever queued them."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from histodg._util.git import git
from histodg._util.yaml_text import parse_yaml
from histodg.errors import DamagedFile
from histodg.render.table import Table, TableEntry, words
from histodg.runs.experiments import experiment_names
from histodg.runs.record import Plan
from histodg.runs.store import StoredRun
from histodg.workspace import Workspace
from histodg.workspace.dvc import queue_tasks


@dataclass(frozen=True)
class QueuedExperiment:
    name: str
    state: str
    """queued, running, failed or dead."""
    dataset: str
    algorithms: str
    runs: int | None
    """The number of its runs, which is known once its train stage has started."""
    finished: int | None


def started_plan(workspace: Workspace, experiment: str) -> Path:
    """Returns the file in which an experiment's train stage says which runs it wants."""
    return workspace.local / "started" / f"{experiment}.json"


def queued_experiments(workspace: Workspace) -> list[QueuedExperiment]:
    recorded, found = experiment_names(workspace.main), []
    for task in queue_tasks(workspace):
        if task.state == "success" or (task.state == "failed" and task.name in recorded):
            continue
        params = parse_yaml(git(workspace.main, "show", f"{task.commit}:params.yaml"))
        methods = params.get("algorithms") or "the default ones"
        methods = ", ".join(map(str, methods)) if isinstance(methods, list) else str(methods)
        runs = finished = None
        with suppress(FileNotFoundError, DamagedFile):
            keys = Plan.read(started_plan(workspace, task.name)).runs.values()
            runs = len(keys)
            finished = sum(StoredRun.of(workspace, key).content() is not None for key in keys)
        dataset = str(params.get("dataset"))
        found.append(QueuedExperiment(task.name, task.state, dataset, methods, runs, finished))
    return found


def queue_table(queue: list[QueuedExperiment]) -> Table:
    rows = [
        [
            *map(words, (each.name, each.dataset, each.algorithms, each.state)),
            TableEntry("" if each.runs is None else f"{each.finished} of {each.runs}"),
        ]
        for each in queue
    ]
    remedies = {
        "failed": "`dvc queue logs NAME` shows why one failed.",
        "dead": "A dead experiment's worker was killed. Clear it with `dvc queue kill NAME` and "
        "queue it again, or run its `histodg sweep --queue` again. Its runs resume.",
    }
    notes = [text for state, text in remedies.items() if any(q.state == state for q in queue)]
    header = ["experiment", "dataset", "algorithms", "state", "runs finished"]
    return Table("queue", "DVC's queue", header, rows, notes)
