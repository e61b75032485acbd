"""`histodg algorithms` and `histodg check-algorithm`: the methods on offer."""

from collections.abc import Callable, Iterator

from histodg.algorithms import ALGORITHMS
from histodg.errors import UserError
from histodg.hyperparameters import SHARED, Space
from histodg.models import BACKBONES, ENCODERS, LORA_SPACE, SSL
from histodg.planning.frozen_space import RATE_FACTOR
from histodg.planning.parts import LORA, PARTS
from histodg.planning.robust import ROBUST, ROBUST_PARTS, ROBUST_SETTINGS, ROBUST_SPACE
from histodg.plugins import reload_plugins
from histodg.stain import STAINS, Normalizer
from histodg.workspace import Workspace


def list_algorithms(workspace: Workspace | None, name: str | None = None) -> str:
    """Describe every method, or one update rule. A workspace adds its plug-ins."""
    reload_plugins(workspace)
    return "\n".join(_rule(ALGORITHMS.spelling(name)) if name else _catalogue())


def check_algorithm(
    workspace: Workspace | None, name: str, *, on_line: Callable[[str], object] = lambda line: None
) -> str:
    """Raise unless the rule meets the contract. `on_line` gets each check's outcome as it ends."""
    from histodg.algorithms.contract import check

    reload_plugins(workspace)
    name, failures = ALGORITHMS.spelling(name), []
    for clause, problem in check(name, workspace):
        on_line(f"FAILED  {clause}\n        {problem}" if problem else f"ok      {clause}")
        if problem:
            failures.append(f"{clause}: {problem}")
    if failures:
        raise UserError(
            f"{name} fails {len(failures)} of the contract's checks. The first is {failures[0]}"
        )
    return f"{name} meets the contract."


def _catalogue() -> Iterator[str]:
    yield "Hyper-parameters read `default ~ search distribution`. Every rule has:"
    yield from _hyperparameters(SHARED)
    yield f"With train.frozen, rates are {RATE_FACTOR} times these; warm-ups follow train.steps."
    # The order of registration depends on imports, so it is no order to list them in.
    rules = ALGORITHMS.items()
    for name in sorted(rules, key=lambda n: (n != "ERM", rules[n].family, n.lower())):
        yield ""
        yield from _rule(name)

    yield "\nJoin these to any rule with +, as in CORAL+StainAug+SWAD. Alone, they join ERM."
    for name, treatment in STAINS.items().items():
        kind = "normalization" if issubclass(treatment, Normalizer) else "augmentation"
        yield f"\n{name}  (stain {kind})"
        yield from _summary(treatment)
    yield f"\n{SSL}  (backbone; Kang 2023)\n  A ResNet-50 pretrained on TCGA with Barlow Twins."
    for name, part in PARTS.items():
        mark = "†" if part.uses_new_site else ""
        yield f"\n{name}{mark}  ({part.kind})\n  {part.summary}"
        yield from _hyperparameters(LORA_SPACE if name == LORA else part.hyperparameters)
    yield f"\n{ROBUST}  (the recommended recipe)\n  {'+'.join(ROBUST_PARTS.values())}, with"
    for name, value in ROBUST_SETTINGS.items():
        yield f"    {'train.' + name:<28}{str(value).lower()}"
    yield from _hyperparameters(ROBUST_SPACE)
    yield "\n† Uses the unlabelled samples of the domain that it is scored on."
    backbones = ", ".join([*BACKBONES, *ENCODERS])
    yield f"\nBackbones: {backbones}, or any timm or Hugging Face model by its name."
    yield "A method may name its own backbone and input size, as Probe+uni+224px does."


def _rule(name: str) -> Iterator[str]:
    rule = ALGORITHMS[name]
    yield f"{name}  ({'; '.join(filter(None, [rule.family, rule.paper]))})"
    yield from _summary(rule)
    yield from _hyperparameters(rule.hyperparameters)


def _summary(component: type) -> Iterator[str]:
    for line in (component.__doc__ or "").strip().splitlines()[:1]:
        yield f"  {line}"


def _hyperparameters(space: Space) -> Iterator[str]:
    for name, parameter in space.items():
        yield f"    {name:<28}{parameter}"
