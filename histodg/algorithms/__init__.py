"""Holds the update rules, one module for each family. Importing it registers them all."""

from histodg.algorithms import (  # noqa: F401
    adaptive,
    adversarial,
    features,
    gradients,
    meta,
    regularizing,
    risks,
)
from histodg.algorithms.base import (
    ALGORITHMS,
    Algorithm,
    Outputs,
    Terms,
    register,
    sample_losses,
    space,
)
from histodg.algorithms.engine import Adam, Gradients
from histodg.algorithms.learner import Learner

__all__ = [
    "ALGORITHMS",
    "Adam",
    "Algorithm",
    "Gradients",
    "Learner",
    "Outputs",
    "Terms",
    "register",
    "sample_losses",
    "space",
]
