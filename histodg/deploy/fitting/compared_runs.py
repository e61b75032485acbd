"""Finds a fit's held-out scores, and warns if its settings differ from those runs'."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from histodg._util.yaml_text import yaml_value
from histodg.analysis.comparison import compare
from histodg.analysis.evidence import read_evidence
from histodg.analysis.forecast import forecast_for
from histodg.analysis.results import Results
from histodg.analysis.verdict import beating_chance
from histodg.config import ReportSettings, Settings
from histodg.deploy.card import HeldOut
from histodg.errors import UserError
from histodg.migrations.records import settings_of_old_runs
from histodg.planning.folds import plan_folds
from histodg.planning.recorded_settings import settings_of_run
from histodg.planning.resolved import ResolvedMethod
from histodg.planning.specs import runs_of
from histodg.runs.collection import Gathered
from histodg.runs.finder import RunFinder
from histodg.runs.record import RunRecord
from histodg.runs.spec import RunSpec
from histodg.runs.store import StoredRun, stored_keys
from histodg.shards.index import Description
from histodg.workspace import Workspace

MOST_TRIALS = 20
"""A sweep may have had more trials than the fit's settings name."""


def held_out_results(
    records: list[RunRecord], report: ReportSettings, workspace: Workspace
) -> Results:
    """Selects and scores these runs. Their tallies are shared with the workspace's reports."""
    gathered = Gathered(records, [], RunFinder(workspace).predictions)
    return Results(gathered, report, cache=workspace.local / "tallies")


def held_out_scores(
    resolved: ResolvedMethod, description: Description, settings: Settings, workspace: Workspace
) -> HeldOut | None:
    """Returns the scores of the runs that differ from the fit's only in holding a domain out.

    They are selected as the fit is, from the trials that have every draw and domain. Runs are
    found by their keys, so that their data, weights and code are the fit's too.
    """
    try:
        folds = plan_folds(settings, description.info)
    except UserError:  # one domain, and none to test on
        return None
    keys = []
    for extra_runs in (False, True):
        sweep = {"trials": MOST_TRIALS, "leave_one_domain_out": extra_runs}
        longer = settings.model_copy(update={"sweep": settings.sweep.model_copy(update=sweep)})
        keys += [spec.key for spec in runs_of(resolved, description, longer, folds)]

    finder = RunFinder(workspace)
    trials: dict[int, dict[str, RunRecord]] = defaultdict(dict)
    for record in finder.records(keys):
        trials[record.spec.trial][record.spec.name] = record
    whole = [runs for runs in trials.values() if len(runs) == len(folds) * settings.sweep.draws]
    if not whole:
        return None
    records = [record for runs in whole for record in runs.values()]
    report = ReportSettings(
        metric=settings.report.main_metric,
        select_by=settings.report.selection_metric,
        by=settings.report.by,
    )
    results = held_out_results(records, report, workspace)
    (method,) = results.rows(settings.dataset)
    return scores_for_the_card(results, settings.dataset, method)


def scores_for_the_card(results: Results, dataset: str, method: str) -> HeldOut | None:
    """Returns a row's scores and its forecast, or None if it has no whole trial."""
    metric = results.main_metric
    overall = results.scores(dataset, method, None, metric)
    if not overall.by_trial:
        return None
    scores = {
        domain: {
            name: results.scores(dataset, method, domain, name).mean for name in results.measures
        }
        for domain in results.domains[dataset]
    }
    evidence, beats_chance = read_evidence(results, dataset), None
    if results.is_blend(method):
        comparison = compare(results, dataset, evidence, method)
        beats_chance = method in beating_chance(results, dataset, evidence, comparison, method)[0]
    return HeldOut(
        trials=len(overall.by_trial),
        scores=scores,
        overall=overall.mean,
        forecast=forecast_for(results, dataset, evidence, method),
        beats_chance=beats_chance,
    )


def unlike_the_runs(spec: RunSpec, settings: Settings, workspace: Workspace) -> str | None:
    """Returns a warning if the latest run of the dataset had other settings than this fit.

    That is the latest of the fit's own method, if it has any.
    """
    latest = None
    for record in _latest_first(workspace):
        if record.spec.dataset != spec.dataset:
            continue
        if record.spec.method == spec.method:
            latest = record
            break
        latest = latest or record
    if latest is None:
        return None
    theirs = latest.settings or settings_of_old_runs(workspace, settings, [latest])[0]
    ours = settings_of_run(settings, latest.spec, latest.backbone)
    names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    if not names:
        return None
    fitted, compared = (
        ", ".join(f"{name}={yaml_value(values.get(name))}" for name in names)
        for values in (ours, theirs)
    )
    return (
        f"This fit has {fitted}, but the workspace's latest runs have {compared}. To train what "
        "they compared, use the `histodg fit` command that `histodg report` prints."
    )


def _latest_first(workspace: Workspace) -> Iterator[RunRecord]:
    """Yields the stored runs that held a domain out."""
    written: dict[StoredRun, int] = {}
    for key in stored_keys(workspace):
        with suppress(OSError):
            run = StoredRun.of(workspace, key)
            written[run] = run.record.stat().st_mtime_ns
    for run in sorted(written, key=written.__getitem__, reverse=True):
        if (record := run.finished()) and record.spec.held_out:
            yield record
