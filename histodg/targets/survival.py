"""The time to an event as the target: a discrete-time hazard, and Harrell's concordance.

Follow-up is cut into intervals at quantiles of the training events. The head gives one number, the
risk, which is added to the log odds of the training patients' hazard in every interval. The loss
is the likelihood of each sample by itself, so every rule that needs no classes can train it.

The truth has a row for each sample: its time, and 1 if the event happened then or 0 if follow-up
ended without it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from histodg.errors import UserError
from histodg.targets.base import Predictions, Target, Tensor, Truth, register_target
from histodg.targets.measures import Floats, Measure
from histodg.targets.numbers import parse_number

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

    def learn(self, truth: Truth) -> dict[str, Any]:
        times, events = truth[:, 0], truth[:, 1] == 1
        if not events.any():
            raise UserError("No training sample has an event, so there is no hazard to learn.")
        ends = np.quantile(times[events], np.arange(1, INTERVALS + 1) / INTERVALS)
        survived, failed = _outcomes(truth, np.r_[0, ends[:-1]], ends)
        # Half a sample on each side keeps the odds of an empty interval finite.
        odds = (failed.sum(0) + 0.5) / (survived.sum(0) + 0.5)
        return {"ends": ends.tolist(), "baseline": np.log(odds).tolist()}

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
        risk = predictions[:, 0]
        curve = {f"survival_at_{end:.4g}": predictions[:, 1 + k] for k, end in enumerate(self.ends)}
        return {"risk": risk, "risk_group": np.where(risk > 0, "high", "low"), **curve}

    def measure(self, name: str, truth: Truth, predictions: Predictions) -> float | None:
        right, pairs = concordant_pairs(truth, predictions[:, 0])
        return float(right.sum() / pairs.sum()) if pairs.any() else None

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


def concordant_pairs(truth: Truth, risk: NDArray[Any]) -> tuple[Floats, NDArray[np.int64]]:
    """Counts, for each event, the samples that outlived it with a lower risk, and all that did.

    A tie in risk counts half. A sample that is censored at the time of an event has outlived it.
    """
    times, events = truth[:, 0], truth[:, 1] == 1
    places = 2 * np.unique(times, return_inverse=True)[1] + ~events
    ranks = np.unique(risk, return_inverse=True)[1]
    latest_first = np.argsort(-places, kind="stable")
    later = np.searchsorted(-places[latest_first], -places[events])
    # The first `later` samples are a few blocks whose sizes are powers of two. Sorting within the
    # blocks of each size counts for all events at once, where all pairs would take n² steps.
    right, count = np.zeros(len(later)), len(times)
    for power in range(count.bit_length()):
        ordered = np.sort((np.arange(count) >> power) * count + ranks[latest_first])
        uses = (later >> power) % 2 == 1
        block = (later[uses] >> power) - 1
        asked = block * count + ranks[events][uses]
        below = (ordered.searchsorted(asked, "left") + ordered.searchsorted(asked, "right")) / 2
        right[uses] += below - (block << power)
    return right, later.astype(np.int64)
