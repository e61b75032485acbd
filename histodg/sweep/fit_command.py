"""The shortest `histodg fit` command that trains a method just as its runs were trained."""

import shlex
from collections.abc import Mapping

from histodg._util.private_paths import is_shortened
from histodg._util.yaml_text import yaml_value
from histodg.analysis.results import Results
from histodg.config import Settings
from histodg.migrations.records import settings_of_old_runs
from histodg.planning.recorded_settings import settings_of_run
from histodg.runs.record import RunRecord
from histodg.workspace import Workspace


def fit_command(
    workspace: Workspace, settings: Settings, results: Results, dataset: str, row: str
) -> tuple[str, list[str]]:
    """Return the command, and warnings if it may not train the same.

    `settings` are those of params.yaml, and the command names only what they do not give.
    """
    runs = results.runs(dataset, row)
    # A first draw serves sweeps with any search ranges, so the last tells most about them.
    run = max(runs, key=lambda run: (run.spec.draw, run.settings is not None))
    recorded, warnings = run.settings, []
    if recorded is None:
        recorded, exact = settings_of_old_runs(workspace, settings, runs)
        if not exact:
            warnings.append(
                f"The fit command for {dataset} may not train {row} just as it was judged: its "
                "runs have other data, code, weights, stain reference or search ranges than this "
                "workspace gives. `histodg report --current` keeps the runs that match."
            )
    words = ["histodg", "fit", run.spec.method]
    if dataset != settings.dataset:
        words += ["-d", dataset]
        settings = settings.changed({"dataset": dataset})
    changes = _fewest_changes(settings, run, recorded)
    fitted = settings.changed(changes)
    if (draws := len(results.draws(dataset))) != fitted.sweep.draws:
        changes["sweep.draws"] = draws
    if (metric := results.selector(results.main_metric).metric) != fitted.report.selection_metric:
        changes["report.select_by"] = metric
    for name, value in changes.items():
        words += ["-S", f"{name}={yaml_value(value)}"]
        if is_shortened(value):
            warnings.append(
                f"In the fit command for {dataset}, write the whole path in place of {value}. "
                "Records do not keep absolute paths."
            )
    return shlex.join(words), warnings


def _fewest_changes(
    settings: Settings, run: RunRecord, recorded: Mapping[str, object]
) -> dict[str, object]:
    """Start by setting everything, and drop each change that the run's settings do not need."""

    def outcome(changes: Mapping[str, object]) -> dict[str, object]:
        return settings_of_run(settings.changed(changes), run.spec, run.backbone)

    # params.yaml may fix a hyper-parameter that these runs drew.
    changes = dict.fromkeys(outcome(recorded)) | dict(recorded)
    wanted, dropped = outcome(changes), True
    # Nulls follow one another, so dropping one change can make another needless.
    while dropped:
        dropped = False
        for name in list(changes):
            fewer = {other: value for other, value in changes.items() if other != name}
            if outcome(fewer) == wanted:
                changes, dropped = fewer, True
    return changes
