"""What the workspace's held-out runs say about a fit: its scores, and any other settings."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from histodg._util.yaml_text import yaml_value
from histodg.config import Settings
from histodg.defaults import DEMO
from histodg.deploy.card import HeldOut
from histodg.errors import UserError
from histodg.migrations.records import settings_of_old_runs
from histodg.planning.folds import plan_folds
from histodg.planning.recorded_settings import settings_of_run
from histodg.planning.specs import ResolvedMethod, runs_of
from histodg.runs.finder import RunFinder
from histodg.runs.record import Checkpoint, RunRecord, RunSpec, Scores
from histodg.runs.store import StoredRun, stored_keys
from histodg.shards.index import Description
from histodg.targets import MEASURES, mean_defined
from histodg.workspace import Workspace

MOST_TRIALS = 20
"""A sweep may have had more trials than the fit's settings name."""


def held_out_scores(
    resolved: ResolvedMethod, description: Description, settings: Settings, workspace: Workspace
) -> HeldOut | None:
    """Returns the scores of the runs that differ from the fit's only in holding a domain out.

    They are selected as the fit is, from the trials that have every draw and domain. Runs are
    found by their keys, so that their data, weights and code are the fit's too.
    """
    try:
        folds = plan_folds(settings, description.info.domains)
    except UserError:  # one domain, and none to test on
        return None
    keys = []
    for extra_runs in (False, True):
        sweep = {"trials": MOST_TRIALS, "leave_one_domain_out": extra_runs}
        longer = settings.model_copy(update={"sweep": settings.sweep.model_copy(update=sweep)})
        keys += [spec.key for spec in runs_of(resolved, description, longer, folds)]

    draws: dict[tuple[int, str], dict[int, Checkpoint | None]] = defaultdict(dict)
    for record in RunFinder(workspace).records(keys):
        for domain in record.spec.held_out:
            best = record.best(settings.report.selection_metric)
            draws[record.spec.trial, domain][record.spec.draw] = best
    trials: dict[int, dict[str, Scores]] = defaultdict(dict)
    for (trial, domain), checkpoints in draws.items():
        if selected := _selected(checkpoints, domain, settings):
            trials[trial][domain] = selected

    domains = [domain for fold in folds for domain in fold.held_out]
    whole = [trial for trial in trials.values() if len(trial) == len(domains)]
    if not whole:
        return None
    scores = {
        domain: {name: mean_defined(trial[domain].of(name) for trial in whole) for name in MEASURES}
        for domain in domains
    }
    return HeldOut(trials=len(whole), scores=scores)


def unlike_the_runs(spec: RunSpec, settings: Settings, workspace: Workspace) -> str | None:
    """Returns a warning if the latest run of the dataset had other settings than this fit.

    That is the latest of the fit's own method, if it has any.
    """
    latest, of_another_dataset = None, None
    for record in _latest_first(workspace):
        if record.spec.dataset != spec.dataset:
            of_another_dataset = of_another_dataset or record
        elif record.spec.method == spec.method:
            latest = record
            break
        else:
            latest = latest or record
    # An upgraded workspace's dataset may still be the demo.
    if spec.dataset == DEMO and of_another_dataset:
        other = of_another_dataset.spec.dataset
        return f"This fit is of the synthetic demo. To fit {other}, add -d {other}."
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


def _selected(
    draws: dict[int, Checkpoint | None], domain: str, settings: Settings
) -> Scores | None:
    """Returns the domain's scores in the draw that validates best, unless a draw is missing."""
    scored = [best for _, best in sorted(draws.items()) if best and domain in best.held_out]
    if not scored or len(draws) < settings.sweep.draws:
        return None
    metric = settings.report.selection_metric
    return max(scored, key=lambda best: best.mean_validation(metric) or 0).held_out[domain]["all"]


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
