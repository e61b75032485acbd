"""Finds every run that a workspace knows of, and which runs were asked for together."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from histodg._util.git import git
from histodg._util.private_paths import is_absolute, shortened
from histodg._util.yaml_text import dotted, parse_yaml
from histodg.analysis.compared import can_be_compared
from histodg.config import Settings
from histodg.errors import UserError
from histodg.runs.collection import Batch, Gathered, read_forgotten
from histodg.runs.finder import RunFinder
from histodg.runs.record import RunRecord
from histodg.runs.store import StoredRun
from histodg.sweep.plan import Sweep, read_sweeps, saved_plans
from histodg.workspace import Workspace

METRICS_PLAN = "metrics/runs/plan.json"
HEAD = "HEAD"


def read_history(
    finder: RunFinder, sweeps: Mapping[Path, Sweep], records: Sequence[RunRecord]
) -> list[Batch]:
    """Every batch, the latest first. Each of the records is in at least one."""
    workspace = finder.workspace
    batches = [_of_sweep(workspace, path, sweep) for path, sweep in sweeps.items()]
    of_sweeps = {experiment.name for sweep in sweeps.values() for experiment in sweep.experiments}
    batches += _of_git_and_metrics(finder, of_sweeps)
    batches.sort(key=lambda batch: -batch.time)
    known = {key for batch in batches for key in batch.keys}
    unplanned = _of_unplanned(workspace, (run for run in records if run.spec.key not in known))
    return batches + sorted(unplanned, key=lambda batch: -batch.time)


def backbone_paths(workspace: Workspace, settings: Settings) -> dict[str, str]:
    """Map the shortened backbones of records to the paths that params.yaml and sweeps name."""
    names = {settings.train.backbone}
    for sweep in read_sweeps(saved_plans(workspace)):
        names.add(sweep.settings.train.backbone)
        names.update(
            str(experiment.changes.get("train.backbone", "")) for experiment in sweep.experiments
        )
    return {shortened(name): name for name in names if is_absolute(name)}


def _of_sweep(workspace: Workspace, plan: Path, sweep: Sweep) -> Batch:
    def changes() -> dict[str, object]:
        snapshot = workspace.local / "snapshots" / sweep.snapshot / "params.yaml"
        before = snapshot.read_text("utf-8") if snapshot.is_file() else ""
        return _changes(workspace, sweep.params, before)

    choices: dict[str, list[object]] = defaultdict(list)
    for experiment in sweep.experiments:
        for name, value in experiment.changes.items():
            if value not in choices[name]:
                choices[name].append(value)
    return Batch(
        plan.stat().st_mtime,
        [experiment.runs for experiment in sweep.experiments],
        [name for name in choices if can_be_compared(name)],
        changes,
        {name: values for name, values in choices.items() if len(values) > 1},
    )


def _of_git_and_metrics(finder: RunFinder, of_sweeps: set[str]) -> Iterator[Batch]:
    """The experiments that no local sweep accounts for, the last commit, and metrics/."""
    workspace = finder.workspace
    held: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for key, sources in finder.experiments.sources.items():
        for source in sources:
            if source.experiment not in of_sweeps:
                held[source.experiment, source.commit][source.name] = key
    times = _commit_times(workspace.main) if held else {}

    exported, in_metrics = finder.plan.runs, workspace.root / METRICS_PLAN
    for (experiment, commit), runs in sorted(held.items()):
        if experiment != HEAD:
            changes = partial(_changes_of_experiment, finder, commit)
            yield Batch(times.get(commit, 0), _by_method(runs), changes=changes)
            continue
        time = float(git(workspace.main, "log", "-1", "--format=%ct", "--", METRICS_PLAN) or 0)
        if runs == exported:
            # A checkout makes the file later than its runs, and so does committing it.
            time, exported = min(time + 1, in_metrics.stat().st_mtime), {}
        yield Batch(time, _by_method(runs))
    if exported:
        yield Batch(in_metrics.stat().st_mtime, _by_method(exported))


def _commit_times(root: Path) -> dict[str, float]:
    listed = git(root, "for-each-ref", "--format=%(objectname) %(committerdate:unix)", "refs/exps")
    return {commit: float(time) for commit, time in map(str.split, listed.splitlines())}


def _by_method(runs: Mapping[str, str]) -> list[dict[str, str]]:
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for name, key in runs.items():
        cells[name.rpartition("/")[0]][name] = key
    return list(cells.values())


def _of_unplanned(workspace: Workspace, records: Iterable[RunRecord]) -> Iterator[Batch]:
    """A later `dvc repro` replaces the plan of an earlier one, whose runs stay in the store."""
    groups: dict[tuple[str, object], dict[str, str]] = defaultdict(dict)
    for run in records:
        spec = run.spec
        shared = spec.model_dump_json(include={"dataset", "method", "protocol", "data", "code"})
        # Older records lack the settings, so nothing tells which draws had the same ranges.
        groups[shared, str([spec.roles, run.settings or spec.hparams])][spec.name] = spec.key
    for runs in groups.values():
        time = 0.0
        with suppress(OSError):
            time = max(StoredRun.of(workspace, k).record.stat().st_mtime for k in runs.values())
        yield Batch(time, [runs])


def _changes_of_experiment(finder: RunFinder, commit: str) -> dict[str, object]:
    used, before = finder.experiments.read([f"{commit}:params.yaml", f"{commit}^:params.yaml"])
    return _changes(finder.workspace, (used or b"").decode(), (before or b"").decode())


def _changes(workspace: Workspace, used: str, before: str) -> dict[str, object]:
    """Return the settings that a batch changed, unless params.yaml was edited there since.

    `used` is the text of the batch's settings, and `before` that of params.yaml at the time.
    """
    today = _by_name(workspace.params.read_text("utf-8"))
    then = _by_name(before) if before else today
    # A preset may replace these sections whole, and so drop a name.
    values = {name: None for name in then if name.startswith(("hparams.", "search."))}
    return {
        name: value
        for name, value in (values | _by_name(used)).items()
        if value != then.get(name) and then.get(name) == today.get(name)
    }


def _by_name(params: str) -> dict[str, object]:
    with suppress(UserError):
        if isinstance(fields := parse_yaml(params), dict):
            return dotted(fields)
    return {}


def latest_batch(workspace: Workspace, dataset: str | None = None) -> tuple[Batch, list[RunRecord]]:
    """Return the latest batch that has scored a run of the dataset, or of any, and those runs.

    Runs that were forgotten do not count. If there is no such batch, both are empty.
    """
    finder = RunFinder(workspace)
    plans = {path: sweep for path in saved_plans(workspace) for sweep in read_sweeps([path])}
    batches = read_history(finder, plans, [])
    forgotten = read_forgotten(workspace).in_force(batches)
    for batch in batches:
        # A run's name starts with its dataset, so a large sweep's other records need no reading.
        keys = [
            key
            for cell in batch.cells
            for name, key in cell.items()
            if key not in forgotten and dataset in (None, name.partition("/")[0])
        ]
        records = finder.records(keys)
        if scored := [r for r in records if r.spec.held_out and dataset in (None, r.spec.dataset)]:
            return batch, scored
    return Batch(0, []), []


def gather_runs(workspace: Workspace, *, with_forgotten: bool = False) -> Gathered:
    """Find the runs. What is missing is judged by the plans of the latest sweep and of metrics/."""
    finder = RunFinder(workspace)
    records = finder.records(finder.keys())
    plans = {path: sweep for path in saved_plans(workspace) for sweep in read_sweeps([path])}
    sweeps, batches = list(plans.values()), read_history(finder, plans, records)
    forgotten = set() if with_forgotten else read_forgotten(workspace).in_force(batches)
    if forgotten:
        records = [run for run in records if run.spec.key not in forgotten]
        batches = [rest for batch in batches if (rest := _without(batch, forgotten)).keys]

    planned, left_out = dict(finder.exported), set(finder.plan.not_applicable)
    for sweep in sweeps[:1]:
        planned.update(
            {key: name for experiment in sweep.experiments for name, key in experiment.runs.items()}
        )
        left_out.update(sweep.not_applicable)
    # Of each dataset, the latest sweep knows what is not applicable.
    latest = {
        experiment.dataset: sweep for sweep in reversed(sweeps) for experiment in sweep.experiments
    }
    accounted_for = {record.spec.key for record in records} | forgotten
    return Gathered(
        records,
        sorted({name for key, name in planned.items() if key not in accounted_for}),
        finder.predictions,
        sorted(left_out),
        reasons={name: sweep.reasons.get(name, {}) for name, sweep in latest.items()},
        screened_out={
            name: sorted({m for sweep in sweeps for m in sweep.screened_out.get(name, ())})
            for name in latest
        },
        batches=batches,
    )


def _without(batch: Batch, keys: set[str]) -> Batch:
    cells = [{name: k for name, k in cell.items() if k not in keys} for cell in batch.cells]
    return replace(batch, cells=cells)
