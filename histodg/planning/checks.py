"""Refusing wrong settings before any work."""

from collections.abc import Iterable

from histodg._util.private_paths import is_absolute
from histodg._util.progress import say
from histodg.config import Settings
from histodg.dataset import Recipe
from histodg.errors import UserError
from histodg.hyperparameters import draw_values
from histodg.planning.applicability import inapplicable_reasons, resolve_methods
from histodg.planning.datasets import known_info, known_target, registered_source
from histodg.planning.folds import dealing_of, roles_of
from histodg.planning.resolved import ResolvedMethod
from histodg.planning.robust import describe_recipe
from histodg.runs.fold import NO_ORACLE_IN_FOLDS
from histodg.shards.normalization import Normalization
from histodg.targets import Classes
from histodg.workspace import Workspace
from histodg.workspace.catalog import require_dataset


def check_settings(settings: Settings, workspace: Workspace) -> None:
    """Refuse everything that can be refused before there are shards."""
    require_dataset(workspace, settings.dataset)
    _refuse_paths_in_names(settings.algorithms)
    methods = resolve_methods(settings, workspace)
    for name, reason in inapplicable_reasons(settings, workspace).items():
        say(f"note: {name} {reason}, so it is not applicable and left out.")
    if unused := unused_hyperparameters(settings, workspace):
        say(f"note: None of these methods has {' or '.join(unused)}, which is for other methods.")
    if (
        settings.report.selection == "leave-one-domain-out"
        and not settings.sweep.leave_one_domain_out
    ):
        raise UserError(
            "report.selection leave-one-domain-out needs extra runs. "
            "Set sweep.leave_one_domain_out to true as well."
        )
    if settings.report.selection == "oracle" and settings.domains.test:
        raise UserError(
            "report.selection oracle would choose by the test domains, so it cannot go with "
            "domains.test. Set it to training-domain, and select on domains.validate."
        )
    info = known_info(settings, workspace)
    if settings.report.selection == "oracle" and info and dealing_of(settings, info):
        raise UserError(NO_ORACLE_IN_FOLDS)
    check_selectable(settings, workspace)
    for variant in settings.shards.variants:
        if variant != (folder := Normalization.of(variant, settings.shards, workspace).variant):
            raise UserError(f"shards.variants are folder names: write {folder}, not {variant}.")
    for method in methods:
        if method.method.recipe:
            say(f"note: {describe_recipe(method.method.name, settings.train, method.train)}")
        _warn_of_endless_warm_up(method, settings)
    for backbone in {method.backbone.version: method.backbone for method in methods}.values():
        backbone.check()


def _warn_of_endless_warm_up(method: ResolvedMethod, settings: Settings) -> None:
    """Default warm-ups are shortened to fit, so this concerns only values that the user set."""
    values = draw_values(method.space(Recipe()), 0, 0, settings.fixed_hparams, settings.search)
    for name, steps in values.items():
        if name.endswith("warmup_steps") and int(steps) >= method.train.steps:
            say(
                f"warning: {method.method.name} never leaves its warm-up of {steps} steps. "
                f"Lower hparams.{name}, or raise train.steps."
            )


def _refuse_paths_in_names(methods: Iterable[str]) -> None:
    for method in methods:
        if any(is_absolute(part.strip()) for part in method.split("+")):
            raise UserError(
                f"The method {method} holds an absolute path, and its name goes into tables and "
                "git. Give the path from the workspace, as through a link, or put it in "
                "train.backbone."
            )


def unused_hyperparameters(settings: Settings, workspace: Workspace) -> list[str]:
    """Return the dotted names in `hparams` and `search` that none of the methods has."""
    methods = [ResolvedMethod.of(name, settings, workspace) for name in settings.algorithms]
    used = {name for method in methods for name in method.space(Recipe())}
    given = {"hparams": list(settings.fixed_hparams), "search": list(settings.search)}
    return [f"{group}.{n}" for group, names in given.items() for n in names if n not in used]


def require_hyperparameters(
    changes: Iterable[str], settings: Settings, workspace: Workspace
) -> None:
    """Refuse a hyper-parameter that a command's `changes` set, and that none of its methods has."""
    resolve_methods(settings, workspace, training_domains=2)  # a misspelt name has its own message
    refuse_unused(changes, unused_hyperparameters(settings, workspace))


def refuse_unused(changes: Iterable[str], unused: Iterable[str]) -> None:
    """Refuse those of the `unused` hyper-parameters that `changes` set.

    One that stands in params.yaml passes, since that file also serves sweeps of other methods.
    """
    changed = {".".join(change.split(".")[:2]) for change in changes}
    if names := [n for n in unused if n in changed or n.partition(".")[0] in changed]:
        raise UserError(
            f"{', '.join(names)} would change nothing, as none of the chosen methods has such a "
            "hyper-parameter. `histodg algorithms` lists those of each method."
        )


def check_selectable(settings: Settings, workspace: Workspace) -> None:
    """Refuse a measure that the target lacks, or that no validation domain could give."""
    if (target := known_target(settings, workspace)) is None:
        return
    target.require_measure(settings.report.main_metric)
    target.require_measure(settings.report.selection_metric)
    source = registered_source(settings, workspace)
    if source is None or not isinstance(target, Classes):
        return
    measure = target.class_measure(settings.report.selection_metric)
    roles = roles_of(settings, source.info.domains)
    domains = roles.validation or roles.train
    counts = [[source.counts[d].get(name, 0) for name in target.names] for d in domains]
    if dealing_of(settings, source.info):  # Such sites validate together.
        counts = [list(map(sum, zip(*counts, strict=True)))]
    if all(measure.chance(sizes, target.positive) is None for sizes in counts):
        raise UserError(
            f"{measure.title} cannot select a checkpoint: it is undefined on {', '.join(domains)}, "
            "for lack of a class. Validate on other domains, or set report.select_by to accuracy."
        )
