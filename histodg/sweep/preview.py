"""`histodg sweep --dry-run`: the plan, with or without the data."""

from histodg._util.progress import counted, say
from histodg.analysis.screening import most_runs
from histodg.config import Settings
from histodg.dataset import SMALL_SUFFIX, DatasetInfo
from histodg.planning.applicability import inapplicable_reasons, resolve_methods
from histodg.planning.datasets import kind_of, known_info
from histodg.planning.folds import plan_folds
from histodg.planning.resolved import ResolvedMethod
from histodg.planning.specs import plan_runs, tuning_folds_of
from histodg.render.formats import text_table
from histodg.render.table import Table, TableEntry, words
from histodg.runs.finder import RunFinder
from histodg.runs.store import Needs
from histodg.shards.current import resharding_warning, why_stale
from histodg.sources.misread import require_read_correctly
from histodg.sweep.executor import warn_of_retraining
from histodg.sweep.experiments import require_hyperparameters_used
from histodg.sweep.request import SweepRequest
from histodg.targets import MEASURES
from histodg.workspace import Workspace
from histodg.workspace.catalog import dataset_names, require_dataset


def describe_plan(workspace: Workspace, request: SweepRequest, screen: bool = False) -> str:
    rows, experiments, runs, finished, screened = [], 0, 0, 0, 0
    names: dict[str, None] = {}
    notes: dict[str, None] = {}
    for dataset in request.datasets:
        data = _state_of_data(workspace, request.on(dataset))
        for changes in request.combinations:
            settings = request.on(dataset, changes)
            resolved = resolve_methods(settings, workspace)
            methods = [each.method.name for each in resolved]
            notes |= dict.fromkeys(_brought(each) for each in resolved if each.method.recipe)
            info, sweep = _info(workspace, settings), settings.sweep
            reported = len(plan_folds(settings, info))
            folds = [reported + len(tuning_folds_of(each, settings, info)) for each in resolved]
            planned = sum(folds) * sweep.draws * sweep.trials
            done = _count_finished(workspace, settings) if data == "packed" else 0
            label = " ".join([dataset, *(f"{name}={value}" for name, value in changes.items())])
            numbers = (len(info.domains), len(methods), planned, done)
            rows.append([words(label), *(TableEntry(str(n)) for n in numbers), words(data)])
            experiments, runs, finished = (
                experiments + len(methods),
                runs + planned,
                finished + done,
            )
            screened += max(folds) * most_runs(len(methods), sweep.draws, sweep.trials)
            names |= dict.fromkeys(methods)
            reasons = inapplicable_reasons(settings, workspace).items()
            notes |= dict.fromkeys(f"Not applicable: {name} {why}." for name, why in reasons)
    require_hyperparameters_used(workspace, request)
    designs = dict.fromkeys(_design(workspace, request.on(d)) for d in request.datasets)
    header = ["dataset", "domains", "methods", "runs", "finished", "data"]
    lines = [f"Algorithms: {', '.join(names)}.", *designs, *notes]
    totals = (
        f"{counted(experiments, 'experiment')}, {runs} runs: {finished} finished, "
        f"{runs - finished} to train."
    )
    if screen:
        totals += f" Screening needs at most {screened} of the {runs}."
    return f"{text_table(Table('plan', 'The plan', header, rows, lines))}\n{totals}"


def _design(workspace: Workspace, settings: Settings) -> str:
    sweep, measure = settings.sweep, MEASURES[settings.report.main_metric]
    return (
        f"Draws: {sweep.draws}. Trials: {sweep.trials}. Steps: {settings.train.steps}. "
        f"{_network(workspace, settings)} Measure: {measure.title}."
    )


def _network(workspace: Workspace, settings: Settings) -> str:
    train, kind = settings.train, kind_of(settings, workspace)
    if kind == "patches":
        size = f" at {train.input_size} px" if train.input_size else ""
        frozen = ", frozen" if train.frozen else ""
        return f"Backbone: {train.backbone}{size}{frozen}. Split: by {settings.split.by}."
    encoder = f"Backbone: {train.backbone}, frozen" if kind == "slides" else "Stored features"
    return f"{encoder}. Pooling: {train.pooling}. Split: by patient."


def _brought(resolved: ResolvedMethod) -> str:
    method, train = resolved.method, resolved.train
    return f"{method.name} takes {train.steps} steps on {method.backbone or train.backbone}."


def _state_of_data(workspace: Workspace, settings: Settings) -> str:
    if (dataset := settings.dataset) not in dataset_names(workspace):
        return "not added yet"
    require_read_correctly(workspace, dataset)
    if warning := resharding_warning(workspace, dataset, settings.shards):
        say(warning)
    if not (reason := why_stale(workspace, dataset)):
        return "packed"
    return (
        f"to be packed again: {reason}" if workspace.index(dataset).is_dir() else "not packed yet"
    )


def _count_finished(workspace: Workspace, settings: Settings) -> int:
    keys = [spec.key for spec in plan_runs(settings, workspace)]
    warn_of_retraining(workspace, keys, Needs.of(settings))
    return sum(map(Needs.of(settings).can_select, RunFinder(workspace).records(keys)))


def _info(workspace: Workspace, settings: Settings) -> DatasetInfo:
    if info := known_info(settings, workspace):
        return info
    from histodg.sources.paper.datasets import DATASETS

    if (full := settings.dataset.removesuffix(SMALL_SUFFIX)) not in DATASETS:
        require_dataset(workspace, settings.dataset)
    # Of a published dataset that is not added yet, only the number is known.
    domains = [name for names in settings.domains.by_role.values() for name in names]
    domains += [f"unnamed {n}" for n in range(len(domains), DATASETS[full].domains)]
    return DatasetInfo(name=full, domains=domains, classes=[], positive=None, size=0)
