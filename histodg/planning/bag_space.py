"""Hyper-parameters for training a pooling network on a few hundred slides.

They were chosen on validation scores alone, with `python -m benchmarks.bags_defaults`.
"""

from histodg.hyperparameters import SHARED, Hyperparameter, Space, choice, pow10
from histodg.planning.frozen_space import frozen_space

BAG_CHECKPOINTS = 10
BAG_RATE_FACTOR = 60
"""A rule's other rates keep the ratio to `lr` that they have in fine-tuning."""
BAG_SPACE: Space = {
    "lr": Hyperparameter(3e-3, pow10(-3.3, -2.3)),
    "batch_size": Hyperparameter(8, choice(8, 16), least=2),
}


def bag_space(own: Space, steps: int) -> Space:
    """As for any frozen features, with smaller batches. A rule's `own` ranges come first."""
    shared = {name: parameter for name, parameter in BAG_SPACE.items() if name not in own}
    return {**frozen_space({**SHARED, **own}, steps, BAG_RATE_FACTOR), **shared}
