"""Ordered grades as the target: cumulative logits, and quadratically weighted kappa."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from histodg.targets.base import Tensor, register_target
from histodg.targets.classes import Classes, ClassMeasure
from histodg.targets.measures import Floats


def _kappa(confusion: NDArray[Any], positive: int | None) -> Floats:
    """Gives Cohen's kappa with quadratic weights. It is undefined where all are of one grade."""
    grades = np.arange(confusion.shape[-1])
    weights = (grades[:, None] - grades) ** 2
    truths, answers = confusion.sum(-1), confusion.sum(-2)
    observed = (weights * confusion).sum((-2, -1)) * truths.sum(-1)
    by_chance = (weights * truths[..., :, None] * answers[..., None, :]).sum((-2, -1))
    return np.asarray(1 - observed / np.where((truths > 0).sum(-1) > 1, by_chance, np.nan))


KAPPA = ClassMeasure(name="kappa", title="kappa", lowest=-1, chance_level=0, from_counts=_kappa)


@register_target
@dataclass(frozen=True)
class Grades(Classes):
    """Classes that have an order, from the lowest. Output k is the logit of a grade above k."""

    kind: ClassVar[str] = "grades"
    measures: ClassVar[Sequence[ClassMeasure]] = (KAPPA, *Classes.measures)
    default_measures: ClassVar[Sequence[str]] = ("kappa", "accuracy")
    has_class_logits: ClassVar[bool] = False
    prior_variance: ClassVar[float] = 0.5
    loss_title: ClassVar[str] = "cross-entropy on cumulative logits"
    probe_title: ClassVar[str] = "class-weighted proportional-odds"

    @property
    def task(self) -> str:
        return f"to grade from {self.names[0]} to {self.names[-1]}"

    @property
    def description(self) -> str:
        return f"grades {' < '.join(self.names)}"

    @property
    def width(self) -> int:
        return len(self.names) - 1

    def losses(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """Returns the sum of each sample's cross-entropies at the borders between grades."""
        above = truth.unsqueeze(-1) > truth.new_tensor(range(self.width))
        return (outputs.logaddexp(outputs.new_zeros(())) - outputs * above).sum(-1)

    def predict(self, outputs: Tensor) -> Tensor:
        """Gives each grade's probability. Sorting keeps the borders from crossing."""
        at_least = outputs.new_zeros(len(outputs), self.width + 2)
        at_least[:, 0] = 1
        at_least[:, 1:-1] = outputs.sigmoid().sort(1, descending=True).values
        return at_least[:, :-1] - at_least[:, 1:]
