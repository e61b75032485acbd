"""Which of the methods that were asked for can work, with these settings on this dataset."""

from collections.abc import Iterable
from dataclasses import replace

from histodg.algorithms import ALGORITHMS
from histodg.config import Settings
from histodg.dataset import Recipe
from histodg.errors import UserError, unknown
from histodg.hyperparameters import SHARED, Space
from histodg.models import LORA_SPACE
from histodg.planning.datasets import known_info
from histodg.planning.folds import count_training_domains, plan_folds
from histodg.planning.methods import Method
from histodg.planning.parts import PARTS
from histodg.planning.resolved import ResolvedMethod
from histodg.runs.obstacles import (
    NEEDS_CLASSES,
    NEEDS_FEATURES,
    NEEDS_FINE_TUNING,
    NEEDS_PIXELS,
    NEEDS_TWO_DOMAINS,
)
from histodg.workspace import Workspace


def check_hyperparameters(settings: Settings, spaces: Iterable[Space]) -> None:
    # Any rule's names pass, so that one params.yaml serves every cell of a sweep.
    known = {**SHARED, **LORA_SPACE}
    for rule in ALGORITHMS.items().values():
        known.update(rule.hyperparameters)
    for part in PARTS.values():
        known.update(part.hyperparameters)
    for name in [*settings.hparams, *settings.search]:
        if name not in known:
            raise unknown("hyper-parameter", name, known)
    for space in spaces:
        for name, parameter in space.items():
            if name in settings.fixed_hparams:
                parameter.checked(name, settings.fixed_hparams[name])
            if search := settings.search.get(name):
                stops = len(search.choice) if search.choice else 1
                for stop in range(stops + 1):
                    parameter.at(name, search, min(stop + 1e-9, stops) / stops)


def _known_training_domains(settings: Settings, workspace: Workspace) -> int | None:
    info = known_info(settings, workspace)
    return count_training_domains(plan_folds(settings, info)) if info else None


def _asked_for(settings: Settings, workspace: Workspace) -> list[ResolvedMethod]:
    """Return the methods without repeats: `ERM+X` is `ERM` where `train.backbone` is X."""
    distinct: dict[Method, ResolvedMethod] = {}
    for name in settings.algorithms:
        resolved = ResolvedMethod.of(name, settings, workspace)
        method = resolved.method
        training = replace(method, backbone=method.backbone or resolved.train.backbone)
        if training not in distinct or method.backbone is None:
            distinct[training] = resolved
    return list(distinct.values())


def _obstacles(methods: list[ResolvedMethod], training_domains: int | None) -> dict[str, str]:
    return {m.method.name: reason for m in methods if (reason := m.obstacle(training_domains))}


def inapplicable_reasons(settings: Settings, workspace: Workspace) -> dict[str, str]:
    """Return why each method is left out, by its name and in words that follow that name."""
    methods = _asked_for(settings, workspace)
    return dict(sorted(_obstacles(methods, _known_training_domains(settings, workspace)).items()))


def _remedy(reasons: set[str], kind: str) -> str:
    if NEEDS_CLASSES in reasons:
        return "Choose algorithms such as ERM and CORAL."
    if kind != "patches":
        more = "Train on more domains, or choose" if NEEDS_TWO_DOMAINS in reasons else "Choose"
        return f"{more} algorithms such as ERM and RSC."
    if reasons & {NEEDS_PIXELS, NEEDS_FINE_TUNING}:
        return "Set train.frozen to false, or choose other algorithms."
    if NEEDS_FEATURES in reasons:
        return "Set train.frozen to true, or choose other algorithms."
    return "Train on more domains, or choose algorithms such as ERM and StainAug."


def resolve_methods(
    settings: Settings, workspace: Workspace, training_domains: int | None = None
) -> list[ResolvedMethod]:
    """Return the applicable methods, and refuse wrong names and values. No shards are needed.

    By default, the number of training domains is that of a sweep on `settings.dataset`.
    """
    methods = _asked_for(settings, workspace)
    check_hyperparameters(settings, [method.space(Recipe()) for method in methods])
    reasons = _obstacles(methods, training_domains or _known_training_domains(settings, workspace))
    if len(reasons) == len(methods):
        remedy = _remedy({*reasons.values()}, methods[0].kind)
        raise UserError("".join(f"{name} {reason}. " for name, reason in reasons.items()) + remedy)
    return [method for method in methods if method.method.name not in reasons]
