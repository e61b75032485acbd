"""From a request to the experiments of its sweep."""

from collections.abc import Mapping
from itertools import product

from histodg._util.progress import say
from histodg.config import Settings, describe_defaults
from histodg.planning.applicability import inapplicable_reasons, resolve_methods
from histodg.planning.checks import check_settings, refuse_unused, unused_hyperparameters
from histodg.planning.specs import plan_features, plan_runs
from histodg.plugins import untracked_plugins
from histodg.runs.spec import RunSpec
from histodg.shards.current import resharding_warning
from histodg.sources.misread import require_read_correctly
from histodg.sweep.request import SweepRequest
from histodg.sweep.work_list import Experiment
from histodg.workspace import Workspace
from histodg.workspace.catalog import require_dataset


def check_request(workspace: Workspace, request: SweepRequest) -> None:
    """Refuse what is wrong, and print the defaults and warnings, before any work is done."""
    for dataset in request.datasets:
        require_dataset(workspace, dataset)
        require_read_correctly(workspace, dataset)
    require_hyperparameters_used(workspace, request)
    for dataset in request.datasets:
        if defaults := describe_defaults(request.on(dataset)):
            say(defaults)
        for changes in request.combinations:
            check_settings(request.on(dataset, changes), workspace)
        if warning := resharding_warning(workspace, dataset, request.settings.shards):
            say(warning)
    if untracked := untracked_plugins(workspace):
        say(
            f"warning: git does not track {', '.join(map(str, untracked))}. The sweep's "
            "experiments get a copy, but `dvc exp run --queue` would not: run `git add plugins`."
        )


def require_hyperparameters_used(workspace: Workspace, request: SweepRequest) -> None:
    """Refuse a hyper-parameter that the command sets, and that no experiment of its sweep has."""
    unused = []
    for dataset, changes in product(request.datasets, request.combinations):
        settings = request.on(dataset, changes)
        resolve_methods(settings, workspace)  # a misspelt name has its own message
        unused.append(set(unused_hyperparameters(settings, workspace)))
    refuse_unused(request.changed, sorted(set.intersection(*unused)))


def experiments_of(workspace: Workspace, request: SweepRequest) -> list[Experiment]:
    """Plan the sweep. Settings that make no difference to a method give it one experiment."""
    experiments: dict[str, Experiment] = {}
    for dataset in request.datasets:
        for changes in request.combinations:
            for experiment in experiments_with(workspace, request.on(dataset, changes), changes):
                experiments.setdefault(experiment.name, experiment)
    return list(experiments.values())


def experiments_with(
    workspace: Workspace, settings: Settings, changes: Mapping[str, object]
) -> list[Experiment]:
    """Plan each method's experiment. `changes` is how these settings differ from the sweep's."""
    runs: dict[str, list[RunSpec]] = {}
    for spec in plan_runs(settings, workspace):
        runs.setdefault(spec.method, []).append(spec)
    experiments = []
    for method, specs in runs.items():
        experiment = Experiment.of(
            settings.dataset, method, {s.name: s.key for s in specs}, settings
        )
        experiment.specs = specs
        experiment.features = plan_features(specs, settings, workspace)
        experiment.changes = {
            name: value for name, value in changes.items() if name != "algorithms"
        }
        experiments.append(experiment)
    return experiments


def not_applicable(workspace: Workspace, request: SweepRequest) -> dict[str, dict[str, str]]:
    """Return why each method that is left out does not apply, by dataset and method."""
    return {
        dataset: {
            method: reason
            for changes in request.combinations
            for method, reason in inapplicable_reasons(
                request.on(dataset, changes), workspace
            ).items()
        }
        for dataset in request.datasets
    }
