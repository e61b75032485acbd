"""From a workspace's runs and the options of `histodg report` to a report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Unpack

from histodg._util.options import require_declared
from histodg._util.progress import say
from histodg._util.wording import listing
from histodg.analysis.comparability import (
    Latest,
    agreeing_with,
    check_comparable,
    latest_by_dataset,
)
from histodg.analysis.compared import SSL_WEIGHTS, for_comparing, settings_of
from histodg.analysis.domainbed import read_domainbed
from histodg.analysis.filters import narrow, without_repeats
from histodg.analysis.results import Results
from histodg.config import ReportSettings, Settings, load_settings
from histodg.errors import UserError
from histodg.migrations.weights import complete_components
from histodg.planning.recorded_settings import settings_by_name
from histodg.render.report import Report
from histodg.reporting.subgroups import keys_by_subgroup
from histodg.runs.collection import Gathered
from histodg.runs.spec import RunSpec
from histodg.sweep.fit_command import blend_command, fit_command
from histodg.sweep.history import backbone_paths
from histodg.sweep.reporting import ReportOptions
from histodg.workspace import Workspace

Plans = dict[tuple[int, int], RunSpec]
"""The runs of one dataset and method, by draw and trial."""


def matching(
    settings: Settings, workspace: Workspace, gathered: Gathered, compared: Sequence[str]
) -> Callable[[RunSpec], bool]:
    """Make a test of whether params.yaml gives a run, apart from the settings that are compared."""
    from histodg.shards.current import require_current

    widest = {
        "sweep.draws": 1 + max((run.spec.draw for run in gathered.records), default=0),
        "sweep.trials": 1 + max((run.spec.trial for run in gathered.records), default=0),
    }
    check_shards = cache(lambda dataset: require_current(workspace, dataset))
    paths = backbone_paths(workspace, settings)
    plans: dict[object, Plans] = {}

    def matches(spec: RunSpec) -> bool:
        check_shards(spec.dataset)
        own = settings_of(spec, (name for name in compared if name != SSL_WEIGHTS))
        if "train.backbone" in own:
            own["train.backbone"] = paths.get(spec.protocol.backbone, spec.protocol.backbone)
        if (key := (spec.dataset, spec.method, spec.tunes_blend, *own.items())) not in plans:
            try:
                plans[key] = _planned(settings, workspace, spec, {**own, **widest})
            except UserError as error:
                say(f"Leaving out {spec.method} on {spec.dataset}: {error}")
                plans[key] = {}
        plan = plans[key].get((spec.draw, spec.trial))
        return plan is not None and plan.trains_like(spec)

    return matches


def _planned(
    settings: Settings, workspace: Workspace, like: RunSpec, changes: Mapping[str, object]
) -> Plans:
    """Plan the runs of `like`'s dataset and method, for one fold of its kind."""
    # These import torch, which a report otherwise does without.
    from histodg.planning.resolved import ResolvedMethod
    from histodg.planning.specs import final_runs_of, tuning_runs_of
    from histodg.shards.index import Location, read_description

    settings = settings.changed(
        {**changes, "dataset": like.dataset, "sweep.leave_one_domain_out": False}
    )
    resolved = ResolvedMethod.of(like.method, settings, workspace)
    description = read_description(Location.of(workspace, like.dataset))
    if like.tunes_blend:
        runs = tuning_runs_of(
            resolved, description, settings.changed({"report.ensemble": "methods"})
        )
    else:
        runs = final_runs_of(resolved, description, settings)
    return {(spec.draw, spec.trial): spec for spec in runs}


Names = str | Sequence[str] | None

SYNONYMS = {("by", "patient"): "group", ("ensemble", "none"): None}


@dataclass
class ChosenRuns:
    """The runs of a report, and how they are to be judged."""

    gathered: Gathered
    settings: Settings
    """These are the leading dataset's settings, with the latest sweep's `report` section."""
    compared: list[str]
    notices: list[str] = field(default_factory=list)


def make_report(
    workspace: Workspace, gathered: Gathered, **options: Unpack[ReportOptions]
) -> Report:
    """`gathered` is from `histodg.sweep.history.gather_runs`."""
    require_declared(options, ReportOptions)
    settings = load_settings(workspace.params)
    selection = select_runs(workspace, settings, gathered, options)
    return _report(workspace, settings, selection, options)


def domainbed_report(folder: str | Path, **options: Unpack[ReportOptions]) -> Report:
    """Report on a DomainBed or HistoDomainBed sweep, which needs no workspace."""
    require_declared(options, ReportOptions)
    if options.get("current") or options.get("part") == "all":
        raise UserError(
            "DomainBed's runs have no params.yaml, and no score on a whole domain. "
            "With --domainbed, leave out --current and --part."
        )
    settings = Settings(report=ReportSettings(select_by="own", part="in"))
    gathered = narrow(read_domainbed(Path(folder)), *_filters(options))
    selection = ChosenRuns(gathered, settings, _names(options.get("compare")))
    return _report(None, settings, selection, options)


def _names(given: Names) -> list[str]:
    return [given] if isinstance(given, str) else list(dict.fromkeys(given or ()))


def as_filters(
    datasets: Names, methods: Names, where: Names
) -> tuple[list[str], list[str], list[str]]:
    """Make a list of each. As in `histodg sweep`, commas may separate datasets and methods."""

    def split(given: Names) -> list[str]:
        return [name.strip() for text in _names(given) for name in text.split(",")]

    return split(datasets), split(methods), _names(where)


def _filters(options: ReportOptions) -> tuple[list[str], list[str], list[str]]:
    return as_filters(options.get("datasets"), options.get("algorithms"), options.get("where"))


def prepared_runs(workspace: Workspace, gathered: Gathered) -> Gathered:
    """Keep the runs that have a score, and find out what older records leave unsaid."""
    # A final fit holds nothing out.
    records = [run for run in gathered.records if run.spec.held_out]
    complete_components(workspace, records)
    return replace(gathered, records=records)


def select_runs(
    workspace: Workspace, settings: Settings, gathered: Gathered, options: ReportOptions
) -> ChosenRuns:
    """Apply the filters. Of what passes them, take the latest runs and those that agree."""
    compared, current = _names(options.get("compare")), options.get("current", False)
    notices = []
    if gathered.batches and not _has_finished_runs(gathered):
        notices.append("The latest sweep has no finished run yet, so these runs are earlier ones.")
    gathered = prepared_runs(workspace, gathered)
    wanted = matching(settings, workspace, gathered, compared) if current else None
    gathered = narrow(gathered, *_filters(options), wanted)
    if not (latest := latest_by_dataset(gathered)):
        return ChosenRuns(gathered, settings, compared)

    def settings_for(dataset: str) -> Settings:
        changes = {} if current else latest[dataset].batch.report_changes()
        return settings.changed({"dataset": dataset, **changes})

    first = next(iter(latest))
    leading = settings_for(first)
    if options.get("mix"):
        return ChosenRuns(gathered, leading, compared, notices)
    if not (options.get("datasets") or current):
        apart = [
            name
            for name, found in latest.items()
            if found.batch is not latest[first].batch
            and not (
                _may_join(found, latest[first]) and settings_for(name).report == leading.report
            )
        ]
        if apart:
            notices.append(f"{listing(apart, 6)} also has runs: `-d {apart[0]}` reports on them.")
            latest = {name: found for name, found in latest.items() if name not in apart}
            gathered = narrow(gathered, list(latest))
    compared = _names([*compared, *(name for found in latest.values() for name in found.varied)])
    gathered, left_out = agreeing_with(gathered, latest, compared)
    return ChosenRuns(gathered, leading, compared, notices + left_out)


def _has_finished_runs(gathered: Gathered) -> bool:
    keys = set(gathered.batches[0].keys)
    return any(run.spec.key in keys for run in gathered.records)


def _may_join(earlier: Latest, latest: Latest) -> bool:
    """Whether another dataset's runs fit into the latest sweep's report without being asked for."""
    is_demo = earlier.runs[0].spec.data.synthetic and not latest.runs[0].spec.data.synthetic
    return not is_demo and set(earlier.varied) <= set(latest.varied)


def _report(
    workspace: Workspace | None, settings: Settings, selection: ChosenRuns, options: ReportOptions
) -> Report:
    given = {n: v for n, v in options.items() if n in ReportSettings.model_fields and v is not None}
    changes = {f"report.{n}": SYNONYMS.get((n, str(v)), v) for n, v in given.items()}
    chosen = selection.settings.changed(changes).report
    compared = selection.compared
    unblendable = compared or chosen.selection == "oracle"
    if chosen.ensemble == "methods" and "ensemble" not in given and unblendable:
        # `histodg auto` asked for the blend, and not this command.
        chosen = chosen.model_copy(update={"ensemble": None})
    try:
        gathered, notices = for_comparing(without_repeats(selection.gathered), compared)
    except UserError as error:
        # The runs that the user means to compare with may be among those that were left out.
        raise UserError("\n".join([str(error), *selection.notices])) from None
    mixed = check_comparable(gathered.records, mix=options.get("mix", False), compared=compared)
    gathered = replace(gathered, mixed=mixed)
    cache = workspace.local / "tallies" if workspace else None
    results = Results(gathered, chosen, imported=workspace is None, compared=compared, cache=cache)
    for column in _names(options.get("subgroup")):
        if workspace is None:
            raise UserError("DomainBed's runs have no predictions. Leave out --subgroup.")
        for dataset in results.specs:
            results.subgroups.setdefault(dataset, {}).update(
                keys_by_subgroup(workspace, dataset, column)
            )
    return Report(
        results,
        options.get("baseline"),
        selection.notices + notices,
        usual=settings_by_name(selection.settings),
        workspace=workspace,
        fit_command=partial(_fit_command, workspace, settings) if workspace else None,
    )


def _fit_command(
    workspace: Workspace, settings: Settings, results: Results, dataset: str, row: str
) -> tuple[str, list[str]]:
    if results.is_blend(row):
        return blend_command(workspace, settings, results, dataset)
    single = results.single(dataset, row)
    command, warnings = fit_command(workspace, settings, results, dataset, single)
    if results.spans_trials(row) and (trials := results.members(dataset)) != settings.sweep.trials:
        command += f" -S sweep.trials={trials}"
    if row in results.ensembles:
        command += f" --ensemble {results.settings.ensemble}"
    elif settings.report.ensemble in ("draws", "trials"):
        # `fit` follows params.yaml, which asks for ensembles although a single network won.
        command += " -S report.ensemble=null"
    return command, warnings
