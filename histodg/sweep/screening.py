"""Successive halving: a series of sweeps, each of which gives the better methods more runs."""

from collections.abc import Iterator

from histodg._util.progress import counted, say
from histodg._util.wording import listing
from histodg.analysis.results import Results
from histodg.analysis.screening import Rung, rungs, survivors
from histodg.errors import UserError
from histodg.runs.collection import Gathered
from histodg.runs.finder import RunFinder
from histodg.sweep.cells import cells_with
from histodg.sweep.orders import Cell
from histodg.sweep.plan import Sweep
from histodg.workspace import Workspace


def screened_sweeps(workspace: Workspace, whole: Sweep) -> Iterator[Sweep]:
    """Yields the rounds, each of which must be finished before the next is asked for.

    A method that is dropped keeps the experiment of its last round.
    """
    design = whole.settings.sweep
    ladder = rungs(design.draws, design.trials)
    alive, dropped = whole.cells, list[Cell]()
    for number, rung in enumerate(ladder, 1):
        say(
            f"Screening, round {number} of {len(ladder)}: {counted(len(alive), 'experiment')} with "
            f"{counted(rung.draws, 'draw')} and {counted(rung.trials, 'trial')}."
        )
        alive = [_at(rung, cell, whole, workspace) for cell in alive]
        out = {d: [c.method for c in dropped if c.dataset == d] for d in _datasets(dropped)}
        yield whole.model_copy(
            update={"cells": alive + dropped, "screened_out": out, "screening": whole.name}
        )
        if number < len(ladder):
            kept = [c for d in _datasets(alive) for c in _survivors(alive, d, whole, workspace)]
            if losers := [cell for cell in alive if cell not in kept]:
                say(f"Screened out: {listing([cell.title for cell in losers], 40)}.")
            alive, dropped = kept, losers + dropped


def _datasets(cells: list[Cell]) -> list[str]:
    return list(dict.fromkeys(cell.dataset for cell in cells))


def _at(rung: Rung, cell: Cell, whole: Sweep, workspace: Workspace) -> Cell:
    changes = {"sweep.draws": rung.draws, "sweep.trials": rung.trials}
    settings = whole.settings_of(cell.model_copy(update={"changes": changes}))
    (narrowed,) = cells_with(workspace, settings, changes)
    return narrowed


def _survivors(cells: list[Cell], dataset: str, whole: Sweep, workspace: Workspace) -> list[Cell]:
    """Ranks by this round's runs alone, so that a resumed sweep decides as the first did."""
    cells, finder = [cell for cell in cells if cell.dataset == dataset], RunFinder(workspace)
    records = finder.records(key for cell in cells for key in cell.runs.values())
    settings = whole.settings_of(cells[0])
    report, has_test = settings.report, bool(settings.domains.test)
    if has_test:  # test domains must not choose among the methods that they will judge
        report = report.model_copy(update={"selection": "training-domain"})
    results = Results(Gathered(records, [], finder.predictions), report)
    score = results.validation if has_test else results.scores
    scores = {c.method: score(dataset, c.method, None, results.main_metric).mean for c in cells}
    if all(value is None for value in scores.values()):
        raise UserError(
            f"No method has a score on {dataset}, so none can be screened out. `histodg report` "
            "says why. Choose another report.metric, or leave out --screen."
        )
    kept = survivors(scores)
    return [cell for cell in cells if cell.method in kept]
