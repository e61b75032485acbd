"""What a score is: a measure has a direction, a unit, a range and a chance level.

A score that is undefined, as F1 is without a positive sample, is None. In arrays it is NaN.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Unit:
    """How scores are shown. Records and CSV files hold them unscaled."""

    name: str
    """What follows "in" in a table's title."""
    of_differences: str
    """What follows the difference of two scores."""
    scale: float = 1
    decimals: int = 2

    def scaled(self, value: float) -> float:
        return self.scale * value

    def text(self, value: float) -> str:
        return f"{self.scaled(value):z.{self.decimals}f}"

    def signed(self, difference: float) -> str:
        return f"{self.scaled(difference):+z.{self.decimals}f}"

    def amount(self, difference: float) -> str:
        """Writes a difference for a sentence, as in "1.5 points"."""
        return f"{self.text(difference)} {self.of_differences}".rstrip()


PERCENT = Unit("%", "points", scale=100, decimals=1)
PLAIN = Unit("plain numbers", "")


@dataclass(frozen=True, kw_only=True)
class Measure:
    """A way to score predictions. Its target computes it."""

    name: str
    """Its name in settings, records and CSV files."""
    title: str
    """Its name within a sentence."""
    unit: Unit = PERCENT
    higher_is_better: bool = True
    lowest: float = 0
    highest: float = 1
    chance_level: float | None = None
    """The score of an answer that knows nothing, or None if that depends on the samples."""

    @property
    def direction(self) -> int:
        return 1 if self.higher_is_better else -1

    def merit(self, score: float | None) -> float:
        """Returns a number that is higher for a better score, and lowest for an undefined one."""
        return -math.inf if score is None else self.direction * score

    def clip_score(self, score: float) -> float:
        return min(max(score, self.lowest), self.highest)

    # Intervals are made on a link scale, which has no ends: the logit, or an error's logarithm.

    def link(self, score: float) -> float:
        if math.isinf(self.lowest):
            return score
        room = 1 if math.isinf(self.highest) else self.highest - score
        return math.log((score - self.lowest) / room)

    def link_slope(self, score: float) -> float:
        return (
            1 if math.isinf(self.lowest) else 1 / (score - self.lowest) + 1 / (self.highest - score)
        )

    def unlink(self, value: float) -> float:
        if math.isinf(self.lowest):
            return value
        if math.isinf(self.highest):
            return self.lowest + math.exp(min(value, 700))
        return self.lowest + (self.highest - self.lowest) * (1 + math.tanh(value / 2)) / 2

    def inside(self, score: float, samples: float) -> float:
        """Moves a score off the ends of its range, by as much as half a sample would."""
        span = self.highest - self.lowest
        margin = 1e-12 if math.isinf(span) else span / (2 * samples + 2)
        return min(max(score, self.lowest + margin), self.highest - margin)


def unbounded(name: str, title: str) -> Measure:
    """Describes a score that is a plain number of any size, such as a slope."""
    return Measure(name=name, title=title, unit=PLAIN, lowest=-math.inf, highest=math.inf)


def defined(value: Floats) -> float | None:
    return None if np.isnan(value) else float(value)


def mean_defined(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
