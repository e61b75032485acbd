"""A number as the target: Huber's loss on a standardized value, and a regression's measures."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from histodg.errors import UserError
from histodg.targets.base import (
    UNIT_RATIO,
    Predictions,
    Target,
    Tensor,
    Truth,
    UsualMagnitudes,
    register_target,
)
from histodg.targets.curves import Chart, Series, diagonal, thinned
from histodg.targets.measures import Floats, Measure, Unit, unbounded

if TYPE_CHECKING:
    import pandas as pd

STRATA = ("lowest third", "middle third", "highest third")
MOST_RANKED_AGAIN = 200
"""With more groups than these, each one's part in a rank correlation is found by linearizing."""
MOST_DOTS = 2000


def parse_number(text: str, what: str) -> float:
    """Reads a number with a decimal point or comma. `what` names it in an error."""
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text.strip()):
        raise UserError(
            f"the comma in the {what} {text!r} may mark decimals or thousands. "
            "Save the column with decimal points, and without separators"
        )
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UserError(f"the {what} {text!r} is not a number")
    return number


@register_target
@dataclass(frozen=True)
class Number(Target):
    """Each sample has a value. Predictions are in its unit, and the head's output is not."""

    kind: ClassVar[str] = "number"
    columns: ClassVar[Sequence[str]] = ("value",)
    measures: ClassVar[Sequence[Measure]] = (
        Measure(name="spearman", title="Spearman correlation", lowest=-1, chance_level=0),
        Measure(
            name="mae",
            title="mean absolute error",
            unit=Unit("the value's unit", "", decimals=3),
            higher_is_better=False,
            highest=math.inf,
        ),
    )
    default_measures: ClassVar[Sequence[str]] = ("spearman", "mae")
    further_measures: ClassVar[Sequence[Measure]] = (
        Measure(name="pearson", title="Pearson correlation", lowest=-1),
        unbounded("r2", "R²"),
    )
    loss_title: ClassVar[str] = "Huber's loss on the standardized value"
    prior_variance: ClassVar[float] = 0.4

    mean: float = 0
    deviation: float = 1
    median: float = 0
    """No other constant has a smaller absolute error on the training samples."""

    @classmethod
    def label_of(cls, cells: Mapping[str, str]) -> str:
        return repr(parse_number(cells["value"], "value"))

    def encode(self, label: str) -> tuple[float, ...]:
        return (float(label),)

    def truth(self, samples: "pd.DataFrame") -> Floats:
        return np.asarray(samples["value"].to_numpy(np.float64))

    def strata(self, truth: Truth) -> NDArray[np.int64]:
        """Numbers the thirds of these samples' values."""
        edges = np.quantile(truth, np.arange(1, len(STRATA)) / len(STRATA)) if len(truth) else truth
        return np.searchsorted(edges, truth).astype(np.int64)

    @property
    def stratum_names(self) -> list[str]:
        return list(STRATA)

    @property
    def description(self) -> str:
        return "the target is a number"

    def learn(self, truth: Truth) -> dict[str, Any]:
        if np.ptp(truth) == 0:
            raise UserError(
                f"Every training sample has the value {truth[0]:g}. None can be learnt."
            )
        middle = {"mean": float(truth.mean()), "median": float(np.median(truth))}
        return {**middle, "deviation": float(truth.std())}

    def magnitudes(self, truth: Truth) -> Floats:
        return np.abs(truth, dtype=np.float64)

    def usual_magnitudes(self) -> UsualMagnitudes:
        """The upper limit counts the spread too, since the median of signed values may be 0."""
        most = UNIT_RATIO * math.hypot(self.mean, self.deviation)
        return UsualMagnitudes(self.median, abs(self.median) / UNIT_RATIO, most)

    @property
    def width(self) -> int:
        return 1

    def losses(self, outputs: Tensor, truth: Tensor) -> Tensor:
        standardized = ((truth - self.mean) / self.deviation).to(outputs.dtype)
        return _huber(abs(outputs[..., 0] - standardized))

    def probe_loss(self, outputs: Tensor, truth: Tensor, weights: Tensor) -> Tensor:
        """Returns half the sum of squared errors, as in ridge regression."""
        return (weights * (outputs[:, 0] - (truth - self.mean) / self.deviation) ** 2).sum() / 2

    def predict(self, outputs: Tensor) -> Tensor:
        return self.mean + self.deviation * outputs

    @property
    def prediction_columns(self) -> list[str]:
        return ["prediction"]

    def measure(self, name: str, truth: Truth, predictions: Predictions) -> float | None:
        if name == "spearman":
            return _spearman(truth, predictions[:, 0])
        return float(np.abs(truth - predictions[:, 0]).mean()) if len(truth) else None

    def mean_loss(self, truth: Truth, predictions: Predictions) -> float:
        return float(_huber(np.abs(truth - predictions[:, 0]) / self.deviation).mean())

    def constant(self, count: int) -> Predictions:
        return np.full((count, 1), self.median, np.float32)

    def effective_size(self, name: str, counts: NDArray[np.integer]) -> float:
        # A correlation of two samples says nothing.
        return max(float(counts.sum()) - (2 if name == "spearman" else 0), 0)

    def without_each(
        self, name: str, truth: Truth, predictions: Predictions, groups: NDArray[np.integer]
    ) -> Floats:
        whole, predicted = self.measure(name, truth, predictions), predictions[:, 0]
        if whole is None or np.ptp(groups) == 0:
            return np.full(groups.max() + 1, np.nan)
        if name == "mae":
            influence = np.abs(truth - predicted)
        elif np.ptp(predicted) == 0:
            influence = np.zeros(len(truth))
        elif groups.max() < MOST_RANKED_AGAIN:
            return super().without_each(name, truth, predictions, groups)
        else:
            influence = _rank_influence(truth, predicted)
        by_group = np.bincount(groups, influence - influence.mean())
        return np.asarray(whole - by_group / (len(truth) - np.bincount(groups)))

    def further_scores(self, truth: Truth, predictions: Predictions) -> dict[str, float | None]:
        predicted = predictions[:, 0].astype(np.float64)
        if len(truth) < 3 or np.ptp(truth) == 0:
            return {"pearson": None, "r2": None}
        pearson = float(np.corrcoef(truth, predicted)[0, 1]) if np.ptp(predicted) else 0.0
        return {
            "pearson": pearson,
            "r2": float(1 - np.mean((truth - predicted) ** 2) / truth.var()),
        }

    def charts(self, truth: Truth, predictions: Predictions) -> list[Chart]:
        shown = thinned(len(truth), MOST_DOTS)
        dots = Series(predictions[shown, 0].astype(np.float64), truth[shown], "cloud")
        line = diagonal(dots.x.min(), dots.x.max())
        caption = "On the dashed line, the prediction is right."
        return [Chart("Calibration", "predicted", "observed", [dots], caption, line, None, None)]


def _huber(errors: Tensor) -> Tensor:
    """Grows with the square of an error up to 1, and then in proportion to it."""
    within = errors.clip(max=1)
    return within * (errors - within / 2)


def _ranks(values: NDArray[Any]) -> Floats:
    """Ranks the values, and gives those that tie the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - (counts - 1) / 2)[places])


def _rank_influence(first: NDArray[Any], second: NDArray[Any]) -> Floats:
    """Gives each sample's influence on Spearman's correlation, apart from a constant.

    A sample adds its own product of ranks, and it raises the rank of every sample above it.
    """
    ranks = [_ranks(values) / len(values) for values in (first, second)]
    scores = [(each - each.mean()) / each.std() for each in ranks]
    influence = scores[0] * scores[1]
    for own, others in zip(ranks, scores[::-1], strict=True):
        places = np.unique(own, return_inverse=True)[1]
        tied = np.bincount(places, others)
        above = tied.sum() - tied.cumsum() + tied / 2
        influence += above[places] / len(own) / own.std()
    return np.asarray(influence)


def _spearman(truth: Truth, predicted: NDArray[Any]) -> float | None:
    if len(truth) < 3 or np.ptp(truth) == 0:
        return None
    if np.ptp(predicted) == 0:
        return 0.0
    return float(np.corrcoef(_ranks(truth), _ranks(predicted))[0, 1])
