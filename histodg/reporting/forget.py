"""`histodg forget`."""

import time

from histodg._util.progress import counted
from histodg._util.wording import listing
from histodg.analysis.filters import narrow
from histodg.errors import UserError
from histodg.reporting.command import Names, as_filters, prepared_runs
from histodg.runs.collection import Gathered, editing_forgotten
from histodg.sweep.history import gather_runs
from histodg.workspace import Workspace


def forget_runs(
    workspace: Workspace,
    *,
    datasets: Names = None,
    algorithms: Names = None,
    where: Names = None,
    latest: bool = False,
    undo: bool = False,
) -> str:
    """Keep the runs that pass every filter out of reports, or with `undo` let them back in."""
    filters = as_filters(datasets, algorithms, where)
    if not (any(filters) or latest or undo):
        raise UserError("Say which runs to forget: --latest, --dataset, --algorithm or --where.")
    gathered = prepared_runs(workspace, gather_runs(workspace, with_forgotten=undo))
    chosen = narrow(gathered, *filters)
    names = {run.spec.key: run.spec.name for run in chosen.records} | _unfinished(gathered, chosen)
    if latest and gathered.batches:
        newest, *earlier = gathered.batches
        own = set(newest.keys).difference(*(batch.keys for batch in earlier))
        names = {key: name for key, name in names.items() if key in own}

    with editing_forgotten(workspace) as forgotten:
        if undo:
            names = {key: name for key, name in names.items() if key in forgotten.times}
            forgotten.times = {k: when for k, when in forgotten.times.items() if k not in names}
        else:
            forgotten.times |= dict.fromkeys(names, time.time())
    if not names:
        return f"There is no such run to {'bring back' if undo else 'forget'}."
    cells = listing(sorted(name.rpartition("/")[0] for name in names.values()), 6)
    runs = f"{counted(len(names), 'run')} of {cells}"
    if undo:
        return f"Brought back {runs}."
    return (
        f"Forgot {runs}. Nothing was deleted: `histodg forget --undo`, or sweeping them again, "
        "brings them back."
    )


def _unfinished(gathered: Gathered, chosen: Gathered) -> dict[str, str]:
    """Returns the names, by key, of the chosen runs that were planned and have no record."""
    finished, missing = {run.spec.key for run in gathered.records}, set(chosen.missing)
    return {
        key: name
        for batch in gathered.batches
        for cell in batch.cells
        for name, key in cell.items()
        if name in missing and key not in finished
    }
