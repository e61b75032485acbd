"""Listing a method's components for the record of a run."""

from histodg._util.private_paths import shortened
from histodg.algorithms import ALGORITHMS
from histodg.hyperparameters import SHARED, Space
from histodg.models.lora import LORA_SPACE
from histodg.models.pooling import POOLINGS
from histodg.planning.parts import LORA, PARTS
from histodg.planning.resolved import ResolvedMethod
from histodg.planning.robust import ROBUST_SPACE
from histodg.plugins import version_of
from histodg.runs.components import BACKBONE, Components
from histodg.runs.record import RunSpec
from histodg.stain import STAINS


def components_of(resolved: ResolvedMethod, spec: RunSpec) -> Components:
    method, source = resolved.method, resolved.backbone
    backbone = shortened(method.backbone or spec.protocol.backbone)
    rule = ALGORITHMS[method.rule]
    parts = {name: part for name, part in PARTS.items() if part in method.parts}

    versions = {
        method.rule: version_of(rule),
        f"{BACKBONE} {backbone}": source.version_without_options or source.version,
        **{name: str(part.version) for name, part in parts.items()},
    }
    if method.augmenter:
        versions[method.augmenter] = version_of(STAINS[method.augmenter])
    if pooling := spec.protocol.pooling:
        versions[f"pooling {pooling}"] = version_of(POOLINGS[pooling])

    # In the order of `ResolvedMethod.space`, where a later component overrides an earlier one.
    spaces: dict[str, Space] = {}
    if method.recipe:
        spaces[method.recipe] = ROBUST_SPACE
    if not spec.protocol.frozen:
        spaces[backbone] = source.hyperparameters
    spaces |= {name: part.hyperparameters for name, part in parts.items()}
    if source.lora:
        spaces[LORA] = LORA_SPACE
    spaces[method.rule] = rule.hyperparameters
    owners = {}
    for component, space in spaces.items():
        for name, parameter in space.items():
            # SSL has its own range of learning rates, but draw 0 takes the usual default.
            usual = spec.draw == 0 and name == "lr" and parameter.default == SHARED["lr"].default
            if name in spec.hparams and not usual:
                owners[name] = component
    return Components(versions=versions, owners=owners)
