"""Every run that this workspace knows of. Imports neither torch nor DVC."""

from dataclasses import replace

from histodg.runs.collection import Batch, Gathered
from histodg.runs.finder import RunFinder
from histodg.runs.forgotten import read_forgotten
from histodg.sweep.history import read_history
from histodg.sweep.plan import read_sweeps, saved_plans
from histodg.workspace import Workspace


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
