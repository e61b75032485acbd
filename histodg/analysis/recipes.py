"""Methods that bring their own backbone and schedule, and how they differ from their neighbours."""

from histodg.analysis.compared import recipe_of
from histodg.analysis.roster import Roster
from histodg.hyperparameters import Value
from histodg.runs.record import RunRecord

PLAIN = "ERM"


def _settings(run: RunRecord) -> dict[str, Value | None]:
    return run.spec.protocol.model_dump() | {"backbone": run.backbone}


def own_settings(roster: Roster, dataset: str, row: str) -> dict[str, Value | None]:
    """List the settings of a recipe's row that some row without a recipe does not share."""
    if not recipe_of(roster.rows(dataset).get(row, "")) or not (runs := roster.runs(dataset, row)):
        return {}
    neighbours = [
        _settings(run)
        for other, method in roster.rows(dataset).items()
        if not recipe_of(method)
        for run in roster.runs(dataset, other)[:1]
        if not run.spec.protocol.is_solved
    ]
    own = _settings(runs[0]).items()
    return {name: value for name, value in own if any(n[name] != value for n in neighbours)}


def plain_counterpart(roster: Roster, dataset: str, row: str) -> str | None:
    """Find the row of ERM on the same backbone that shares the most settings with this row."""
    own = _settings(roster.runs(dataset, row)[0])
    shared = {
        other: sum(value == own[name] for name, value in _settings(run).items())
        for other, method in sorted(roster.rows(dataset).items())
        if method == PLAIN and other not in roster.ensembles
        for run in roster.runs(dataset, other)[:1]
        if run.backbone == own["backbone"]
    }
    return max(shared, key=shared.__getitem__, default=None)
