"""A sweep's plan against what has become of it. Imports neither torch nor DVC."""

import os
import shutil
import subprocess
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from histodg._util.git import git
from histodg._util.progress import say
from histodg._util.yaml_text import parse_yaml
from histodg.errors import DamagedFile, UserError, require_format
from histodg.render.formats import printable, text_table
from histodg.render.table import Table, TableEntry, words
from histodg.runs.experiments import experiment_names
from histodg.runs.finder import RunFinder
from histodg.runs.record import Plan, RunRecord
from histodg.runs.store import RECORD_FORMAT, Needs, StoredRun
from histodg.sweep.board import worker_table
from histodg.sweep.heartbeat import Heartbeat, read_heartbeats
from histodg.sweep.ledger import WHOLE_EXPERIMENT, Failure, Ledger
from histodg.sweep.plan import read_sweeps, saved_plans
from histodg.sweep.work_list import Experiment
from histodg.workspace import Workspace
from histodg.workspace.dvc import queue_tasks


def require_slurm() -> None:
    for command in ("sbatch", "srun", "squeue"):
        if shutil.which(command) is None:
            raise UserError(f"--slurm needs {command}, which is not here. Use a login node.")


def active_jobs() -> set[str]:
    """Returns the ids of this user's waiting and running jobs."""
    require_slurm()
    command = ["squeue", "--noheader", "--array", "--all", f"--user={os.getuid()}", "--format=%i"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"Slurm does not answer: {done.stderr.strip()}")
    return set(done.stdout.split())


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


STATES = ("finished", "diverged", "running", "failed", "waiting")


class _Outcome(BaseModel):
    """The part of a record that status needs. Building the rest would take ten times as long."""

    format: int
    status: Literal["finished", "diverged"]
    measures: list[str] = RunRecord.model_fields["measures"].default


def _outcome(key: str, content: bytes, origin: str) -> _Outcome | None:
    try:
        outcome = _Outcome.model_validate_json(content)
    except ValidationError:
        return None
    require_format(origin, outcome.format, RECORD_FORMAT)
    return outcome


def _serves(outcome: _Outcome, stored: StoredRun, needs: Needs) -> bool:
    if needs.weights:
        return stored.is_done(needs)
    return needs.metric in outcome.measures or outcome.status == "diverged"


@dataclass(frozen=True)
class ExperimentStatus:
    experiment: Experiment
    states: dict[str, str]
    """The state of each run by its name, which is one of STATES."""
    failures: list[Failure]
    recorded: bool
    jobs: list[str]
    """The ids of the jobs that Slurm still has."""


@dataclass(frozen=True)
class Status:
    """What has become of a sweep's experiments, and of those in DVC's queue."""

    title: str
    experiments: list[ExperimentStatus]
    queue: list[QueuedExperiment] = field(default_factory=list)
    hint: str = ""
    workers: list[Heartbeat] = field(default_factory=list)
    """Every worker in this workspace, whatever started them."""

    @property
    def summary(self) -> str:
        return "\n".join([*failure_lines(self.experiments), totals(self.experiments), self.hint])

    def __str__(self) -> str:
        lines = [text_table(queue_table(self.queue))] if self.queue else []
        if self.experiments:
            header = ["dataset", "algorithm", "runs", *STATES, "experiment"]
            lines.append(
                text_table(Table("status", self.title, header, [*map(_row, self.experiments)]))
            )
            states = (item for status in self.experiments for item in status.states.items())
            lines += [printable(f"Diverged: {n}") for n, state in states if state == "diverged"]
            lines += [*failure_lines(self.experiments), totals(self.experiments)]
        if self.workers:
            table = text_table(worker_table(self.workers, self._runs_left()))
            lines.append(f"\n{table.rstrip()}" if lines else table.rstrip())
        return "\n".join(filter(None, [*lines, self.hint]))

    __repr__ = __str__

    def to_dict(self) -> dict[str, Any]:
        """Returns what `histodg status --json` prints."""
        experiments = [
            {
                "dataset": status.experiment.dataset,
                "algorithm": status.experiment.label,
                "experiment": status.experiment.name,
                "recorded": status.recorded,
                "runs": status.states,
                "failures": [failure.model_dump(mode="json") for failure in status.failures],
                "jobs": status.jobs,
            }
            for status in self.experiments
        ]
        return {
            "experiments": experiments,
            "queue": [asdict(each) for each in self.queue],
            "workers": [worker.model_dump(mode="json") for worker in self.workers],
        }

    def _runs_left(self) -> int:
        """Counts the unfinished runs, or gives 0 for unknown if a worker has other runs."""
        states = {
            s.experiment.runs[name]: state
            for s in self.experiments
            for name, state in s.states.items()
        }
        if any(worker.key not in states for worker in self.workers):
            return 0
        return sum(state in ("running", "waiting") for state in states.values())


def experiment_statuses(
    finder: RunFinder, wanted: list[tuple[Experiment, Needs]]
) -> list[ExperimentStatus]:
    workspace, experiments = finder.workspace, [experiment for experiment, _ in wanted]
    ledgers = [Ledger(workspace, experiment) for experiment in experiments]
    jobs = [ledger.jobs() for ledger in ledgers]
    # Before the runs are looked at, or a job that ends in between would seem to have failed.
    active = _active_jobs() if any(jobs) else set()
    recorded = experiment_names(workspace.main)
    found = finder.load(
        (key for experiment in experiments for key in experiment.runs.values()), _outcome
    )
    statuses = []
    for (experiment, needs), ledger, logs in zip(wanted, ledgers, jobs, strict=True):
        outcomes = {
            key: found[key].status
            for key in experiment.runs.values()
            if key in found and _serves(found[key], StoredRun.of(workspace, key), needs)
        }
        is_recorded = experiment.name in recorded
        failures = {k: f for k, f in ledger.failures().items() if k not in outcomes}
        if is_recorded and len(outcomes) == len(experiment.runs):
            failures.pop(WHOLE_EXPERIMENT, None)
        elif logs and active is not None and not active & logs.keys() and not failures:
            job, log = next(iter(logs.items()))
            message = f"The Slurm job {job} ended before its runs were finished."
            failures[WHOLE_EXPERIMENT] = Failure(what=experiment.title, message=message, log=log)
        states: dict[str, str] = {}
        for name, key in experiment.runs.items():
            if key in outcomes:
                states[name] = outcomes[key]
            elif StoredRun.of(workspace, key).is_claimed():
                states[name] = "running"
            else:
                states[name] = "failed" if failures.keys() & {key, WHOLE_EXPERIMENT} else "waiting"
        alive = sorted(logs.keys() & (active or set()))
        statuses.append(
            ExperimentStatus(experiment, states, list(failures.values()), is_recorded, alive)
        )
    return statuses


def _active_jobs() -> set[str] | None:
    try:
        return active_jobs()
    except UserError:
        say("warning: Slurm cannot be asked from here, so jobs that died show as waiting.")
        return None


def read_status(workspace: Workspace, every_sweep: bool = False) -> Status:
    finder, plans = RunFinder(workspace), saved_plans(workspace)
    queue, hint = queued_experiments(workspace), ""
    if sweeps := list(read_sweeps(plans if every_sweep else plans[:1])):
        title = "Every sweep" if every_sweep else "The latest sweep"
        experiments = list({c.name: (c, n) for sweep in sweeps for c, n in sweep.needs()}.values())
    else:
        title, experiments = (
            "The experiments",
            [(experiment, Needs()) for experiment in _recorded_experiments(finder)],
        )
    workers = read_heartbeats(workspace)
    if not (experiments or queue or workers):
        hint = "There is no sweep and no experiment here yet. `histodg sweep` starts one."
    elif len(plans) > 1 and not every_sweep:
        hint = f"--all adds the earlier sweeps, of which there are {len(plans) - 1}."
    return Status(title, experiment_statuses(finder, experiments), queue, hint, workers)


def failure_lines(statuses: list[ExperimentStatus]) -> list[str]:
    return [
        printable(line)
        for status in statuses
        for failure in status.failures
        for line in (f"Failed: {failure.what}: {failure.message}", f"  log: {failure.log}")
        if line != "  log: "
    ]


def totals(statuses: list[ExperimentStatus]) -> str:
    states = {s.experiment.runs[name]: state for s in statuses for name, state in s.states.items()}
    counts = Counter(states.values())
    return (
        f"{sum(status.recorded for status in statuses)} of {len(statuses)} experiments are "
        f"recorded. {len(states)} runs: "
        f"{', '.join(f'{counts[state]} {state}' for state in STATES)}."
    )


def _row(status: ExperimentStatus) -> list[TableEntry]:
    experiment, counts = status.experiment, Counter(status.states.values())
    numbers = [len(experiment.runs), *(counts[state] for state in STATES)]
    jobs = f"in Slurm: {', '.join(status.jobs)}" if status.jobs else ""
    return [
        *(words(experiment.dataset), words(experiment.label)),
        *(TableEntry(str(number or "")) for number in numbers),
        words(experiment.name if status.recorded else jobs),
    ]


def _recorded_experiments(finder: RunFinder) -> list[Experiment]:
    """Returns DVC's experiments, split by dataset and method, for a clone that has no sweep."""
    found: dict[tuple[str, str, str], dict[str, str]] = defaultdict(dict)
    for name, plan in finder.experiments.plans:
        if name == "HEAD":
            continue
        for run, key in plan.runs.items():
            dataset, method, _ = run.split("/")
            found[dataset, method, name][run] = key
    return [
        Experiment(dataset=dataset, method=method, name=name, runs=runs)
        for (dataset, method, name), runs in sorted(found.items())
    ]
