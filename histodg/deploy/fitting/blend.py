"""Fits the blend: the methods that hold up at held-out sites, trained again on all samples."""

from collections import Counter
from statistics import median_high

from histodg._util.progress import say
from histodg.analysis.results import Results
from histodg.config import Settings
from histodg.defaults import BLEND
from histodg.deploy.fitting.assembly import Trained, assemble
from histodg.deploy.fitting.compared_runs import held_out_results, scores_for_the_card
from histodg.deploy.model import Model
from histodg.errors import UserError
from histodg.planning.checks import check_settings
from histodg.planning.parts import SWAD
from histodg.planning.resolved import ResolvedMethod
from histodg.planning.specs import final_runs_of, plan_runs
from histodg.runs.finder import RunFinder
from histodg.runs.spec import RunSpec
from histodg.runs.store import StoredRun
from histodg.shards.index import Location, read_description
from histodg.sweep.executor import train_runs
from histodg.workspace import Workspace


def fit_blend(settings: Settings, workspace: Workspace) -> Model:
    """Trains the held-out runs of `algorithms` that are missing, and then the blend's members."""
    results, dataset = _held_out(settings, workspace), settings.dataset
    mixture = results.blenders[dataset].final
    if left_out := [m for m in results.rows(dataset) if m not in (BLEND, *mixture.methods)]:
        say(f"The blend leaves out {', '.join(left_out)}.")
    final = settings.changed({"sweep.leave_one_domain_out": False, "train.keep_weights": True})
    methods = [ResolvedMethod.of(method, final, workspace) for method in mixture.methods]
    # The first member's features tell whether an input is unlike the training data.
    methods.sort(
        key=lambda own: (not own.train.frozen, bool(own.method.backbone or own.method.size))
    )
    planned = [_final_runs(resolved, results, final, workspace) for resolved in methods]
    specs = [spec for own in planned for spec in own]
    # Starting further workers takes longer than a few runs on stored features do.
    train_runs(
        specs, final, workspace, workers=1 if all(s.protocol.frozen for s in specs) else None
    )
    trained = [
        member
        for resolved, own in zip(methods, planned, strict=True)
        for member in _members(resolved, own, workspace)
    ]
    return assemble(
        trained,
        settings,
        workspace,
        ensemble="methods",
        held_out=scores_for_the_card(results, dataset, BLEND),
        recalibration=mixture.recalibration,
    )


def _held_out(settings: Settings, workspace: Workspace) -> Results:
    settings = settings.changed({"report.ensemble": "methods"})
    specs = plan_runs(settings, workspace)
    keys = [spec.key for spec in specs]
    if len(RunFinder(workspace).records(keys)) < len(keys):
        check_settings(settings, workspace)
        train_runs(specs, settings, workspace)
    results = held_out_results(RunFinder(workspace).records(keys), settings.report, workspace)
    if settings.dataset not in results.blenders:
        raise UserError(
            "No method can join a blend, which needs a score from every run and an answer for each "
            "sample alone. `histodg report` says what is missing. Add Probe to `algorithms`."
        )
    results.scores(settings.dataset, BLEND, None, results.main_metric)
    if results.tallies.absent or results.tallies.damaged:
        raise UserError(
            "A blend is made from held-out predictions, and some are missing or damaged on this "
            "machine. Fetch them with `dvc pull`, or for experiments with `dvc exp pull origin -A`."
        )
    return results


def _final_runs(
    resolved: ResolvedMethod, results: Results, settings: Settings, workspace: Workspace
) -> list[RunSpec]:
    """Plans a run for each trial, with the draw and the length that validation usually picked.

    A probe's trials would all be the same, and SWAD needs its validation samples to the end.
    """
    dataset, method = settings.dataset, resolved.method
    by_fold = [
        results.picks(dataset, method.name, domains[0], results.main_metric)
        for domains in results.folds(dataset).values()
    ]
    step = median_high(pick.checkpoint.step for picks in by_fold for pick in picks.values())
    draws = {
        trial: Counter(picks[trial].record.spec.draw for picks in by_fold).most_common(1)[0][0]
        for trial in results.trials(dataset)
    }
    description = read_description(Location.of(workspace, dataset))
    specs = [s for s in final_runs_of(resolved, description, settings) if s.draw == draws[s.trial]]
    if method.probe:
        return specs[:1]
    if method.averaging == SWAD:
        return specs
    return [spec.model_copy(update={"final_step": step}) for spec in specs]


def _members(resolved: ResolvedMethod, specs: list[RunSpec], workspace: Workspace) -> list[Trained]:
    """Gives a method's finished runs a weight of 1 between them."""
    records = (StoredRun.of(workspace, spec.key).finished() for spec in specs)
    usable = [r for r in records if r and r.status == "finished" and r.chosen_step is not None]
    if not usable:
        raise UserError(
            f"{resolved.method.name} diverged on all samples. Take it out of `algorithms`, or "
            "lower hparams.lr."
        )
    return [Trained(resolved, record, record.checkpoints[-1], 1 / len(usable)) for record in usable]
