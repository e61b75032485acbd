"""What a bare `histodg fit` takes over from a sweep, and the command that trains a report's row."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from histodg._util.private_paths import is_shortened
from histodg._util.yaml_text import yaml_value
from histodg.analysis.results import Results
from histodg.config import Settings
from histodg.defaults import BLEND, DEMO
from histodg.migrations.records import settings_of_old_runs
from histodg.planning.blend_name import is_blend
from histodg.planning.recorded_settings import settings_of_run
from histodg.planning.robust import ROBUST
from histodg.runs.record import RunRecord
from histodg.sweep.history import latest_batch
from histodg.sweep.request import MACHINE_SETTINGS
from histodg.workspace import Workspace

OF_A_FIT = (
    *("domains.", "split.", "train.", "hparams.", "search.", "defaults."),
    *("sweep.draws", "sweep.trials", "report.metric", "report.select_by"),
)
"""The names of the settings that decide a model start with one of these."""


@dataclass(frozen=True)
class SweptSettings:
    """How a dataset's latest sweep differed from params.yaml, in what decides a model."""

    changes: dict[str, object]
    """What a preset or `-S` gave it. A setting that params.yaml has changed since is left out."""
    choices: dict[str, list[object]]
    """The settings of which it compared several values."""

    @classmethod
    def of(cls, workspace: Workspace, dataset: str, method: str) -> "SweptSettings":
        """A recipe that the sweep did not compare keeps its own settings, but not its own sites."""
        batch, runs = latest_batch(workspace, dataset)
        is_recipe = ROBUST.lower() in method.lower().split("+")
        was_compared = any(ROBUST in run.spec.method.split("+") for run in runs)
        starts: tuple[str, ...] = ("domains.",) if is_recipe and not was_compared else OF_A_FIT
        if is_blend(method):
            starts = (*OF_A_FIT, "algorithms", "report.summary", "report.by")

        def decides(name: str) -> bool:
            return name.startswith(starts) and name not in MACHINE_SETTINGS

        choices = {name: values for name, values in batch.choices.items() if decides(name)}
        changes = {n: value for n, value in batch.changes().items() if decides(n)}
        return cls({n: value for n, value in changes.items() if n not in choices}, choices)


def swept_instead_of_demo(workspace: Workspace, settings: Settings) -> str | None:
    """Return the dataset of the latest sweep, if it is another and params.yaml names the demo."""
    if settings.dataset != DEMO:
        return None
    datasets = [run.spec.dataset for run in latest_batch(workspace)[1]]
    return datasets[0] if datasets and DEMO not in datasets else None


def fit_command(
    workspace: Workspace, settings: Settings, results: Results, dataset: str, row: str
) -> tuple[str, list[str]]:
    """Return the command, and warnings if it may not train the same.

    `settings` are those of params.yaml. The command names what they do not give, and what the
    latest sweep would change, so it trains the same with or without that sweep.
    """
    changes, warnings = _changes_for(workspace, settings, results, dataset, row)
    return _command(results.runs(dataset, row)[0].spec.method, changes), warnings


def _changes_for(
    workspace: Workspace, settings: Settings, results: Results, dataset: str, row: str
) -> tuple[dict[str, object], list[str]]:
    """Return the settings that a fit of this row must be given, and any warnings."""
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
    named: dict[str, object] = {}
    if dataset != settings.dataset or swept_instead_of_demo(workspace, settings):
        settings = settings.changed(named := {"dataset": dataset})
    swept = SweptSettings.of(workspace, dataset, run.spec.method)
    changes = _fewest_changes(settings, swept, run, recorded)
    fitted = settings.changed(changes), settings.changed(swept.changes | changes)
    draws, metric = len(results.draws(dataset)), results.selector(results.main_metric).metric
    if any(each.sweep.draws != draws for each in fitted):
        changes["sweep.draws"] = draws
    if any(each.report.selection_metric != metric for each in fitted):
        changes["report.select_by"] = metric
    for value in changes.values():
        if is_shortened(value):
            warnings.append(
                f"In the fit command for {dataset}, write the whole path in place of {value}. "
                "Records do not keep absolute paths."
            )
    return named | changes, warnings


def blend_command(
    workspace: Workspace, settings: Settings, results: Results, dataset: str
) -> tuple[str, list[str]]:
    """Returns the command that fits the report's blend, with the settings of all its candidates."""
    methods, warnings = results.blenders[dataset].candidates, []
    changes: dict[str, object] = {}
    for method in methods:
        own, doubts = _changes_for(workspace, settings, results, dataset, method)
        changes |= own
        warnings += doubts
    usual = settings.changed({"dataset": dataset})
    swept = SweptSettings.of(workspace, dataset, BLEND).changes
    if {*methods} != {*usual.algorithms} or {*methods} != {*usual.changed(swept).algorithms}:
        changes["algorithms"] = methods
    if (trials := results.members(dataset)) != usual.changed(swept).sweep.trials:
        changes["sweep.trials"] = trials
    return _command(BLEND, changes), warnings


def _command(method: str, changes: Mapping[str, object]) -> str:
    words = ["histodg", "fit", method]
    for name, value in changes.items():
        words += ["-d", str(value)] if name == "dataset" else ["-S", f"{name}={yaml_value(value)}"]
    return shlex.join(words)


def _fewest_changes(
    settings: Settings, swept: SweptSettings, run: RunRecord, recorded: Mapping[str, object]
) -> dict[str, object]:
    """Start by setting everything, and drop each change that the run's settings do not need."""

    def outcome(changes: Mapping[str, object]) -> list[dict[str, object]]:
        both = changes, {**swept.changes, **changes}
        return [settings_of_run(settings.changed(each), run.spec, run.backbone) for each in both]

    # params.yaml or the latest sweep may fix a hyper-parameter that these runs drew.
    changes = dict.fromkeys(name for each in outcome(recorded) for name in each) | dict(recorded)
    wanted, dropped = outcome(changes), True
    # Nulls follow one another, so dropping one change can make another needless.
    while dropped:
        dropped = False
        for name in list(changes):
            fewer = {other: value for other, value in changes.items() if other != name}
            if name not in swept.choices and outcome(fewer) == wanted:
                changes, dropped = fewer, True
    return changes
