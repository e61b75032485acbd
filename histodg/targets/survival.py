"""The time to an event as the target: a discrete-time hazard, and Harrell's concordance.

Follow-up is cut into intervals at quantiles of the training events. The head gives one number, the
risk, which is added to the log odds of the training patients' hazard in every interval. The loss
is the likelihood of each sample by itself, so every rule that needs no classes can train it.

The truth has a row for each sample: its time, and 1 if the event happened then or 0 if follow-up
ended without it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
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
from histodg.targets.curves import Chart
from histodg.targets.measures import Floats, Measure
from histodg.targets.numbers import parse_number
from histodg.targets.survival_scores import (
    concordance,
    concordance_without_each,
    integrated_brier_score,
    survival_charts,
    unos_concordance,
)

if TYPE_CHECKING:
    import pandas as pd

INTERVALS = 8
EVENT_WORDS = {"1", "event", "true", "yes", "dead", "deceased", "died", "1:deceased"}
CENSORED_WORDS = {"0", "censored", "false", "no", "alive", "living", "0:living"}


@register_target
@dataclass(frozen=True)
class Survival(Target):
    """Each sample has a time of follow-up, which ends with the event or is censored."""

    kind: ClassVar[str] = "survival"
    columns: ClassVar[Sequence[str]] = ("time", "event")
    measures: ClassVar[Sequence[Measure]] = (
        Measure(name="c_index", title="C-index", chance_level=0.5),
    )
    default_measures: ClassVar[Sequence[str]] = ("c_index",)
    further_measures: ClassVar[Sequence[Measure]] = (
        Measure(name="uno_c_index", title="Uno's C-index", chance_level=0.5),
        Measure(name="integrated_brier", title="integrated Brier score", higher_is_better=False),
    )
    loss_title: ClassVar[str] = "the likelihood of a discrete-time proportional-odds hazard"
    probe_title: ClassVar[str] = "Cox"
    needed_stratum: ClassVar[int] = 1
    prior_variance: ClassVar[float] = 0.6

    ends: Sequence[float] = ()
    """The time at which each interval ends."""
    baseline: Sequence[float] = ()
    """The log odds of the event in each interval, among the training samples that reach it."""

    @classmethod
    def label_of(cls, cells: Mapping[str, str]) -> str:
        time, event = parse_number(cells["time"], "time"), cells["event"].strip().lower()
        if time < 0:
            raise UserError(f"the time {cells['time']!r} is negative")
        if event not in EVENT_WORDS | CENSORED_WORDS:
            raise UserError(f"the event {cells['event']!r} is neither 1 (it happened) nor 0")
        return f"{time!r}:{int(event in EVENT_WORDS)}"

    def encode(self, label: str) -> tuple[float, ...]:
        time, event = label.split(":")
        return float(time), int(event)

    def truth(self, samples: "pd.DataFrame") -> Floats:
        return np.asarray(samples[["time", "event"]].to_numpy(np.float64))

    def strata(self, truth: Truth) -> NDArray[np.int64]:
        return truth[:, 1].astype(np.int64)

    @property
    def task(self) -> str:
        return "to rank patients by their risk"

    @property
    def stratum_names(self) -> list[str]:
        return ["censored", "event"]

    def learn(self, truth: Truth) -> dict[str, Any]:
        times, events = truth[:, 0], truth[:, 1] == 1
        if not events.any():
            raise UserError("No training sample has an event, so there is no hazard to learn.")
        ends = np.quantile(times[events], np.arange(1, INTERVALS + 1) / INTERVALS)
        survived, failed = _outcomes(truth, np.r_[0, ends[:-1]], ends)
        # Half a sample on each side keeps the odds of an empty interval finite.
        odds = (failed.sum(0) + 0.5) / (survived.sum(0) + 0.5)
        return {"ends": ends.tolist(), "baseline": np.log(odds).tolist()}

    def magnitudes(self, truth: Truth) -> Floats:
        """Returns the times of the events. Follow-up can be of any length."""
        return np.asarray(truth[truth[:, 1] == 1, 0])

    def usual_magnitudes(self) -> UsualMagnitudes:
        early, median, late = self.ends[0], self.ends[INTERVALS // 2 - 1], self.ends[-2]
        return UsualMagnitudes(
            median, min(early, median / UNIT_RATIO), max(late, median * UNIT_RATIO)
        )

    @property
    def width(self) -> int:
        return 1

    def losses(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """Returns each sample's negative log-likelihood."""
        logits = outputs + outputs.new_tensor(self.baseline)
        starts, ends = truth.new_tensor([0, *self.ends[:-1]]), truth.new_tensor(self.ends)
        survived, failed = _outcomes(truth, starts, ends)
        surprise_of_surviving = logits.logaddexp(logits.new_zeros(()))
        return (surprise_of_surviving * (survived | failed) - logits * failed).sum(-1)

    def probe_loss(self, outputs: Tensor, truth: Tensor, weights: Tensor) -> Tensor:
        """Returns Cox's negative partial log-likelihood, with Breslow's rule for tied times."""
        order = truth[:, 0].argsort(descending=True, stable=True)
        risks, weights, (times, events) = outputs[order, 0], weights[order], truth[order].T
        last_of_tie = times.unique_consecutive(return_counts=True)[1]
        last_of_tie = (last_of_tie.cumsum(0) - 1).repeat_interleave(last_of_tie)
        at_risk = (risks + weights.log()).logcumsumexp(0)[last_of_tie]
        # The likelihood ignores a shift of all risks. The last term keeps their mean at zero.
        return (weights * events * (at_risk - risks)).sum() + len(risks) * risks.mean() ** 2 / 8

    def predict(self, outputs: Tensor) -> Tensor:
        """Gives the risk, the probability of outliving each interval, and the intervals' ends.

        The ends differ between runs, and a row that holds them can be read without its run.
        """
        predictions = outputs.new_empty(len(outputs), 1 + 2 * INTERVALS)
        logits = outputs + outputs.new_tensor(self.baseline)
        predictions[:, :1] = outputs
        predictions[:, 1:-INTERVALS] = (-logits).sigmoid().cumprod(1)
        predictions[:, -INTERVALS:] = outputs.new_tensor(self.ends)
        return predictions

    @property
    def prediction_columns(self) -> list[str]:
        return ["risk", *(f"{kind}{k}" for kind in ("survival", "end") for k in range(INTERVALS))]

    def answers(self, predictions: Predictions) -> dict[str, Any]:
        """Returns the risk, whether it is above the training samples', and the survival curve."""
        risk, ends = predictions[:, 0], predictions[:1, -INTERVALS:].ravel()
        curve = {f"survival_at_{end:.4g}": predictions[:, 1 + k] for k, end in enumerate(ends)}
        return {"risk": risk, "risk_group": np.where(risk > 0, "high", "low").tolist(), **curve}

    def truth_columns(self, truth: Truth) -> dict[str, Any]:
        return {"time": truth[:, 0], "event": truth[:, 1].astype(np.int64)}

    def measure(self, name: str, truth: Truth, predictions: Predictions) -> float | None:
        return concordance(truth, predictions[:, 0])

    def without_each(
        self, name: str, truth: Truth, predictions: Predictions, groups: NDArray[np.integer]
    ) -> Floats:
        return concordance_without_each(truth, predictions[:, 0], groups)

    def effective_size(self, name: str, counts: NDArray[np.integer]) -> float:
        """Counts each event twice, for itself and for one sample that outlives it."""
        return float(2 * min(counts[1], counts.sum() - 1))

    def further_scores(self, truth: Truth, predictions: Predictions) -> dict[str, float | None]:
        return {
            "uno_c_index": unos_concordance(truth, predictions[:, 0]),
            "integrated_brier": integrated_brier_score(truth, partial(survival_at, predictions)),
        }

    def charts(self, truth: Truth, predictions: Predictions) -> list[Chart]:
        return survival_charts(truth, predictions[:, 0] > 0, partial(survival_at, predictions))

    def mean_loss(self, truth: Truth, predictions: Predictions) -> float:
        ends = predictions[:, -INTERVALS:].astype(np.float64)
        starts = np.c_[np.zeros(len(ends)), ends[:, :-1]]
        curve = np.maximum(predictions[:, 1:-INTERVALS].astype(np.float64), 1e-30)
        outlives = np.clip(curve / np.c_[np.ones(len(curve)), curve[:, :-1]], 1e-12, 1 - 1e-12)
        survived, failed = _outcomes(truth, starts, ends)
        return float(-(survived * np.log(outlives) + failed * np.log1p(-outlives)).sum(1).mean())


def _outcomes(truth: Tensor, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Tells, for each sample and interval, whether it survived it and whether it failed in it.

    A sample that is censored in an interval's second half counts as having survived it.
    """
    time, event = truth[..., :1], truth[..., 1:] == 1
    outlived = time > ends
    failed = event & ~outlived & ((~outlived).cumsum(-1) == 1)
    return outlived | (~event & (time >= (starts + ends) / 2)), failed


def survival_at(predictions: Predictions, time: float) -> Floats:
    """Gives each sample's probability of outliving `time`, which falls evenly in an interval."""
    curve, ends = predictions[:, 1:-INTERVALS], predictions[:, -INTERVALS:].astype(np.float64)
    falls = -np.diff(curve.astype(np.float64), prepend=1)
    lengths = np.diff(ends, prepend=0)
    left = np.divide(ends - time, lengths, out=(ends > time).astype(float), where=lengths > 0)
    return np.asarray(1 - (falls * (1 - left.clip(0, 1))).sum(1))
