"""Working out the settings of runs whose records, of formats 1 and 2, do not hold them."""

from collections.abc import Sequence
from typing import Any

from histodg.analysis.compared import PROTOCOL_FIELDS
from histodg.config import Settings
from histodg.errors import UserError
from histodg.planning.recorded_settings import BY_KIND, settings_of_run
from histodg.runs.fold import Roles
from histodg.runs.record import RunRecord
from histodg.runs.spec import RunSpec
from histodg.sweep.plan import read_sweeps, saved_plans
from histodg.workspace import Workspace


def settings_of_old_runs(
    workspace: Workspace, settings: Settings, runs: Sequence[RunRecord]
) -> tuple[dict[str, Any], bool]:
    """Return what the records of one row would hold today, and whether that is certain.

    `settings` are those of params.yaml.
    """
    specs = [run.spec for run in runs]
    swept, exact = _of_saved_sweep(workspace, specs), True
    used = (swept or settings).changed(_in_the_spec(specs[0]))
    if swept is None:
        try:
            used = _with_inferred_values(workspace, used, specs)
            exact = _plans_the_same(workspace, used, specs)
        except (UserError, FileNotFoundError):  # the index, the weights or a plug-in is not here
            exact = False
    return settings_of_run(used, specs[0], runs[0].backbone), exact


def _of_saved_sweep(workspace: Workspace, specs: Sequence[RunSpec]) -> Settings | None:
    """Return the settings of the latest sweep that planned all these runs."""
    keys = {spec.key for spec in specs}
    for sweep in read_sweeps(saved_plans(workspace)):
        for experiment in sweep.experiments:
            if keys <= set(experiment.runs.values()):
                return sweep.settings_of(experiment)
    return None


def _in_the_spec(spec: RunSpec) -> dict[str, object]:
    """Return the settings that a run's specification holds just as they were given."""
    changes: dict[str, object] = {
        name: getattr(spec.protocol, PROTOCOL_FIELDS[name])
        for name in BY_KIND[spec.data.kind]
        if name in PROTOCOL_FIELDS and name != "train.eval_every"
    }
    if spec.protocol.views:
        changes["train.views"] = spec.protocol.views
    roles = spec.roles or Roles(train=[])
    return changes | {
        "dataset": spec.dataset,
        "domains": {"train": roles.train, "validate": roles.validation, "test": roles.test},
    }


def _with_inferred_values(
    workspace: Workspace, settings: Settings, specs: Sequence[RunSpec]
) -> Settings:
    """Set the checkpoints' interval and the hyper-parameters where these runs have others."""

    def differing() -> list[str]:
        drawn = _planned(workspace, settings, specs)
        return [
            name
            for name in specs[0].hparams
            if any(s.hparams.get(name) != drawn[s.draw, s.trial].hparams.get(name) for s in specs)
        ]

    interval = specs[0].protocol.eval_every
    for value in (None, interval):
        if _planned(workspace, settings, specs)[0, 0].protocol.eval_every != interval:
            settings = settings.changed({"train.eval_every": value})
    # A value that params.yaml fixes may have been left to the search, or set to another.
    settings = settings.changed({f"hparams.{name}": None for name in differing()})
    for name in differing():
        if len(values := {spec.hparams.get(name) for spec in specs}) == 1:
            settings = settings.changed({f"hparams.{name}": values.pop()})
    return settings


def _plans_the_same(workspace: Workspace, settings: Settings, specs: Sequence[RunSpec]) -> bool:
    planned = _planned(workspace, settings, specs)
    return all(planned[spec.draw, spec.trial].trains_like(spec) for spec in specs)


def _planned(
    workspace: Workspace, settings: Settings, specs: Sequence[RunSpec]
) -> dict[tuple[int, int], RunSpec]:
    """Return, by draw and trial, the runs that the settings give the method of `specs`."""
    # These import torch, which a report otherwise does without.
    from histodg.planning.resolved import ResolvedMethod
    from histodg.planning.specs import final_runs_of
    from histodg.shards.index import Location, read_description

    settings = settings.changed(
        {
            "sweep.draws": 1 + max(spec.draw for spec in specs),
            "sweep.trials": 1 + max(spec.trial for spec in specs),
        }
    )
    resolved = ResolvedMethod.of(specs[0].method, settings, workspace)
    description = read_description(Location.of(workspace, settings.dataset))
    return {(s.draw, s.trial): s for s in final_runs_of(resolved, description, settings)}
