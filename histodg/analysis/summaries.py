"""The ways to sum up the scores of several sites, and the scale on which methods are compared."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from histodg.targets import Floats, Measure, Target

HALF_WEIGHT = 64
"""A site of this effective size weighs half as much as an endless one.

Its sampling error is then as large as the usual difference between sites, which is about 5 points.
That figure is fixed, so that the weights are the same for every method and in every report.
"""
LIKENESS = 0.25
"""The correlation that is assumed between two samples of one patient."""


class Summary(Enum):
    AVERAGE = "average"
    """The plain mean over sites."""
    OVERALL = "overall"
    """The mean over sites, each weighted by its precision."""
    POOLED = "pooled"
    """The score of all sites' predictions taken together."""


@dataclass(frozen=True)
class Subgroup:
    """The samples, of all sites, that have one value in a column of the source's table."""

    column: str
    value: str

    def __str__(self) -> str:
        return f"{self.column}={self.value}"


Column = str | Summary | Subgroup | None
"""What a score is of. A text names a domain, and None is the summary that methods are judged by."""


def column_name(column: str | Summary | Subgroup) -> str:
    if isinstance(column, Summary):
        return column.value
    return f"{column} (domain)" if column in {each.value for each in Summary} else str(column)


def effective_sizes(
    target: Target,
    metric: str,
    counts: Sequence[Sequence[int]],
    patients: Sequence[int | None],
    by_patient: bool = False,
) -> Floats:
    """Returns how many independent samples each site's score rests on. `counts` are by stratum.

    Patients count only if they are known at every site, or the others would seem the larger.
    """
    sizes = np.array([target.effective_size(metric, np.array(own)) for own in counts])
    if not all(patients):
        return sizes
    per_patient = np.array([sum(own) for own in counts]) / np.array(patients)
    return np.asarray(sizes / (1 + (1 if by_patient else LIKENESS) * (per_patient - 1)))


def precision_weights(sizes: Floats) -> Floats:
    """Returns weights that sum to 1, as a random-effects meta-analysis gives them."""
    weights = sizes / (sizes + HALF_WEIGHT) if sizes.any() else np.ones(len(sizes))
    return np.asarray(weights / max(weights.sum(), 1e-300))


@dataclass(frozen=True)
class Scale:
    """Turns scores into merits, of which more is better and 0.01 is one point, and back again.

    Most scores are their own merits. An error is negated, and divided by a constant answer's.
    """

    measure: Measure
    span: float = 1

    def merit(self, score: float) -> float:
        return self.measure.direction * score / self.span

    def score(self, merit: float) -> float:
        return self.measure.direction * merit * self.span

    def text(self, merit: float) -> str:
        return self.measure.unit.text(self.score(merit))

    def lead(self, difference: float) -> str:
        """Writes a difference of merits as a number in the measure's unit. More is better."""
        return self.measure.unit.text(difference * self.span)

    def signed(self, difference: float) -> str:
        return self.measure.unit.signed(difference * self.span)

    def amount(self, difference: float) -> str:
        return self.measure.unit.amount(difference * self.span)
