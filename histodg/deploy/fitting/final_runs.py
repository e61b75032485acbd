"""Trains one method on every domain that may train."""

from histodg._util.progress import say
from histodg.config import Metric, Settings, describe_defaults, load_settings
from histodg.deploy.fitting.assembly import Trained, assemble
from histodg.deploy.fitting.blend import fit_blend
from histodg.deploy.fitting.compared_runs import held_out_scores, unlike_the_runs
from histodg.deploy.model import Model
from histodg.errors import UserError
from histodg.planning.applicability import resolve_methods
from histodg.planning.blend_name import is_blend
from histodg.planning.checks import check_selectable
from histodg.planning.folds import final_fold
from histodg.planning.resolved import ResolvedMethod
from histodg.planning.robust import describe_recipe
from histodg.planning.specs import final_runs_of
from histodg.plugins import reload_plugins
from histodg.runs.record import Checkpoint, RunRecord
from histodg.runs.spec import RunSpec
from histodg.runs.store import StoredRun
from histodg.shards.index import Location, read_description
from histodg.sweep.executor import train_runs
from histodg.targets import MEASURES
from histodg.workspace import Workspace
from histodg.workspace.catalog import require_dataset
from histodg.workspace.template import require_upgraded


def fit(method: str, settings: Settings | None = None, workspace: Workspace | None = None) -> Model:
    """Train each of `sweep.draws` with nothing held out, and keep the best draw and step.

    The `domains` settings say what trains and what validates, and `report.select_by` what is best.
    With `report.ensemble`, the model holds every draw, or the best draw of every trial.
    `Blend` averages those of `algorithms` that hold up at held-out sites, trained on all samples.
    By default the settings are those of params.yaml in the workspace around the current folder.
    """
    workspace = workspace or Workspace.find()
    require_upgraded(workspace)
    reload_plugins(workspace)
    settings = settings or load_settings(workspace.params)
    require_dataset(workspace, settings.dataset)
    if is_blend(method):
        return fit_blend(settings, workspace)
    settings = final_settings(method, settings)
    description = read_description(Location.of(workspace, settings.dataset))
    training = final_fold(settings, description.info).training
    (resolved,) = resolve_methods(settings, workspace, len(training))
    require_savable(resolved)
    _say_what_was_chosen(settings, resolved)
    resolved.backbone.check()
    check_selectable(settings, workspace)
    specs = list(final_runs_of(resolved, description, settings))
    held_out = held_out_scores(resolved, description, settings, workspace)
    if held_out is None and (warning := unlike_the_runs(specs[0], settings, workspace)):
        say(f"warning: {warning}")
    train_runs(specs, settings, workspace, workers=1)
    chosen = [Trained(resolved, *pair) for pair in _members(specs, settings, workspace)]
    ensemble = settings.report.ensemble if chosen[1:] else None
    return assemble(chosen, settings, workspace, ensemble=ensemble, held_out=held_out)


def final_settings(method: str, settings: Settings) -> Settings:
    """Returns the settings of a fit's own runs."""
    if settings.report.ensemble == "methods":  # That is for `Blend` alone.
        report = settings.report.model_copy(update={"ensemble": None})
        settings = settings.model_copy(update={"report": report})
    ensemble, sweep = settings.report.ensemble, settings.sweep
    if ensemble and getattr(sweep, ensemble) < 2:
        raise UserError(
            f"An ensemble of {ensemble} needs two or more, and sweep.{ensemble} is 1. "
            f"Add -S sweep.{ensemble}=3."
        )
    # Draws can only be compared on one validation split.
    trials = sweep.trials if ensemble == "trials" else 1
    return settings.model_copy(
        update={
            "algorithms": [method],
            "sweep": sweep.model_copy(update={"trials": trials, "leave_one_domain_out": False}),
            "train": settings.train.model_copy(update={"keep_weights": True}),
        }
    )


def require_savable(resolved: ResolvedMethod) -> None:
    """Refuses a method whose saved model could not answer as its runs were scored."""
    method = resolved.method
    if part := method.harmonizer or method.adaptation:
        raise UserError(
            f"{method.name} cannot be saved as a model: {part} adapts to all the unlabelled "
            "samples of a site at once, and a model answers for each as it comes. Fit the method "
            f"without {part}, and use `histodg calibrate` at the new site."
        )
    if method.uses_test_batches:
        raise UserError(
            f"{method.name} cannot be saved as a model: {method.rule} takes its context from the "
            "other samples of a batch, so a file's answer would change with the files beside it. "
            "Fit another method, and use `histodg calibrate` at the new site."
        )


def _say_what_was_chosen(settings: Settings, resolved: ResolvedMethod) -> None:
    """Prints the settings that were left null, as this method uses them."""
    unused = ["algorithms"]
    if settings.report.ensemble != "trials":
        unused.append("sweep.trials")
    if resolved.method.probe:
        unused += ["train.steps", "sweep.draws"]
    if resolved.method.backbone:
        unused.append("train.backbone")
    # A recipe brings values of its own, which its note gives.
    unused += [
        f"train.{name}" for name, value in resolved.train if value != getattr(settings.train, name)
    ]
    if line := describe_defaults(settings, without=unused):
        say(line)
    if resolved.method.recipe:
        say(f"note: {describe_recipe(resolved.method.name, settings.train, resolved.train)}")


def _members(
    specs: list[RunSpec], settings: Settings, workspace: Workspace
) -> list[tuple[RunRecord, Checkpoint]]:
    """Picks the best run of all, or of each draw or trial of an ensemble."""
    metric, ensemble = settings.report.selection_metric, settings.report.ensemble
    best = _best(specs, metric, workspace)
    if ensemble is None:
        return [best]
    rivals: dict[int, list[RunSpec]] = {}
    for spec in specs:
        rivals.setdefault(spec.draw if ensemble == "draws" else spec.trial, []).append(spec)
    members = []
    for number, among in rivals.items():
        try:
            members.append(_best(among, metric, workspace))
        except UserError:
            say(f"warning: The ensemble lacks {ensemble[:-1]} {number}, which has no usable step.")
    return members


def _best(
    specs: list[RunSpec], metric: Metric, workspace: Workspace
) -> tuple[RunRecord, Checkpoint]:
    records = [run for spec in specs if (run := StoredRun.of(workspace, spec.key).finished())]
    if not any(record.checkpoints for record in records):
        raise UserError(
            f"Every draw of {specs[0].method} diverged. Try more draws or a lower hparams.lr."
        )
    candidates = [(record, best) for record in records if (best := record.best(metric))]
    if not candidates:
        raise UserError(
            f"{MEASURES[metric].title} is undefined on every validation domain, as each lacks a "
            "class or an event. Set another report.select_by, or validate on other domains."
        )
    return max(candidates, key=lambda pair: MEASURES[metric].merit(pair[1].mean_validation(metric)))
