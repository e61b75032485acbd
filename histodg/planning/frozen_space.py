"""How the rules' hyper-parameters change on stored features, and in short runs.

The values for patches were chosen on the simulator alone, and those for bags on validation scores
alone. docs/figures.md says how.
"""

from histodg.defaults import PAPER_STEPS
from histodg.hyperparameters import SHARED, Hyperparameter, Space, choice, pow2, pow10

FROZEN_CHECKPOINTS = 25
"""Scoring features is cheap, and an adapter can overfit within a few epochs."""
RATE_FACTOR = 20
"""A new layer needs higher rates than pretrained ones."""
RATES = ("lr", "discriminator_lr", "quantile_lr", "matching_lr")
REPLACED: Space = {"discriminator_width": Hyperparameter(64, pow2(5, 8), least=1)}

BAG_CHECKPOINTS = 10
BAG_RATE_FACTOR = 60
"""A rule's other rates keep the ratio to `lr` that they have in fine-tuning."""
BAG_SPACE: Space = {
    "lr": Hyperparameter(3e-3, pow10(-3.3, -2.3)),
    "batch_size": Hyperparameter(8, choice(8, 16), least=2),
}
WITHOUT_CLASSES: Space = {"weight_decay": Hyperparameter(0.1, pow10(-2, -0.5))}
"""A number or a time is noisier than a class, and the pooling would soon learn it by heart."""


def frozen_space(space: Space, steps: int, rate_factor: float = RATE_FACTOR) -> Space:
    """Adapt a space to a frozen backbone. Each warm-up keeps its share of the paper's runs."""

    def adapted(name: str, parameter: Hyperparameter) -> Hyperparameter:
        if name in RATES:
            return parameter.scaled(rate_factor)
        if name.endswith("warmup_steps"):
            return parameter.scaled(steps / PAPER_STEPS)
        return REPLACED.get(name, parameter)

    return {name: adapted(name, parameter) for name, parameter in space.items()}


def bag_space(own: Space, steps: int, has_classes: bool) -> Space:
    """Adapt a space to bags, which take smaller batches. A rule's `own` ranges come first."""
    usual = BAG_SPACE if has_classes else {**BAG_SPACE, **WITHOUT_CLASSES}
    shared = {name: parameter for name, parameter in usual.items() if name not in own}
    return {**frozen_space({**SHARED, **own}, steps, BAG_RATE_FACTOR), **shared}


def with_warm_ups_that_end(space: Space, steps: int) -> Space:
    """Give each warm-up that would outlast a run of `steps` its share of the paper's runs.

    A rule that never leaves its warm-up would be scored without having been applied.
    """
    adapted = dict(space)
    for name, parameter in space.items():
        if name.endswith("warmup_steps") and int(parameter.default) >= steps:
            adapted[name] = parameter.scaled(steps / PAPER_STEPS)
    return adapted
