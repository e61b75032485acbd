"""A number as the target: Huber's loss on a standardized value, and a regression's measures."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from histodg.errors import UserError
from histodg.targets.base import Predictions, Target, Tensor, Truth, register_target
from histodg.targets.measures import Floats, Measure, Unit

if TYPE_CHECKING:
    import pandas as pd

STRATA = 3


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

    mean: float = 0
    deviation: float = 1

    @classmethod
    def label_of(cls, cells: Mapping[str, str]) -> str:
        return repr(parse_number(cells["value"], "value"))

    def encode(self, label: str) -> tuple[float, ...]:
        return (float(label),)

    def truth(self, samples: "pd.DataFrame") -> Floats:
        return np.asarray(samples["value"].to_numpy(np.float64))

    def strata(self, truth: Truth) -> NDArray[np.int64]:
        """Numbers the thirds of these samples' values."""
        edges = np.quantile(truth, np.arange(1, STRATA) / STRATA) if len(truth) else []
        return np.searchsorted(edges, truth).astype(np.int64)

    def learn(self, truth: Truth) -> dict[str, Any]:
        return {"mean": float(truth.mean()), "deviation": float(truth.std()) or 1.0}

    @property
    def width(self) -> int:
        return 1

    def losses(self, outputs: Tensor, truth: Tensor) -> Tensor:
        standardized = ((truth - self.mean) / self.deviation).to(outputs.dtype)
        return _huber(abs(outputs[..., 0] - standardized))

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


def _huber(errors: Tensor) -> Tensor:
    """Grows with the square of an error up to 1, and then in proportion to it."""
    within = errors.clip(max=1)
    return within * (errors - within / 2)


def _ranks(values: NDArray[Any]) -> Floats:
    """Ranks the values, and gives those that tie the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - (counts - 1) / 2)[places])


def _spearman(truth: Truth, predicted: NDArray[Any]) -> float | None:
    if len(truth) < 3 or np.ptp(truth) == 0:
        return None
    if np.ptp(predicted) == 0:
        return 0.0
    return float(np.corrcoef(_ranks(truth), _ranks(predicted))[0, 1])
