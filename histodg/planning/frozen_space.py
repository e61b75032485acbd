"""Hyper-parameters for training an adapter on a frozen backbone's features.

They were chosen on the simulator alone, with `python -m benchmarks.frozen_defaults`.
"""

from histodg.defaults import PAPER_STEPS
from histodg.hyperparameters import Hyperparameter, Space, pow2

FROZEN_CHECKPOINTS = 25
"""Scoring features is cheap, and an adapter can overfit within a few epochs."""

RATE_FACTOR = 20
"""A new layer needs higher rates than pretrained ones."""
RATES = ("lr", "discriminator_lr", "quantile_lr", "matching_lr")

REPLACED: Space = {"discriminator_width": Hyperparameter(64, pow2(5, 8), least=1)}


def frozen_space(space: Space, steps: int, rate_factor: float = RATE_FACTOR) -> Space:
    """Each warm-up takes the share of these `steps` that it has in the paper's runs."""

    def adapted(name: str, parameter: Hyperparameter) -> Hyperparameter:
        if name in RATES:
            return parameter.scaled(rate_factor)
        if name.endswith("warmup_steps"):
            return parameter.scaled(steps / PAPER_STEPS)
        return REPLACED.get(name, parameter)

    return {name: adapted(name, parameter) for name, parameter in space.items()}
