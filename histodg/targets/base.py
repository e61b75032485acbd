"""Defines the interface of a target, which is what a model predicts, and registers its kinds."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from histodg.errors import UserError, unknown
from histodg.targets.curves import Chart
from histodg.targets.measures import Floats, Measure

if TYPE_CHECKING:
    import pandas as pd

Tensor: TypeAlias = Any
"""This stands for a torch tensor. A target only calls its methods, so reports need no torch."""
Truth = NDArray[Any]
"""This holds the ground truth, with a row for each sample."""
Predictions = NDArray[np.floating]
"""This holds a row for each sample, and a column for each of `prediction_columns`."""


class Described(Protocol):
    """Names a target. A dataset's description and a run's record both have these fields."""

    target_kind: str
    classes: list[str]
    positive: str | None


UNIT_RATIO = 5
"""Outcomes this many times larger or smaller may be in another unit. Weeks to days is 7, and no
site with five deaths in TCGA's glioma, liver or breast cohort is 4 times off its cohort."""


class UsualMagnitudes(NamedTuple):
    """The training samples' median outcome, and the range in which a site's is no surprise."""

    median: float
    least: float
    most: float


@dataclass(frozen=True)
class Target(ABC):
    """A Target says what is predicted of a sample, and how that is learnt and scored.

    Classes, grades, numbers and survival are its kinds.
    """

    kind: ClassVar[str]
    """Datasets' descriptions and runs' records refer to the target by this name."""
    measures: ClassVar[Sequence[Measure]]
    """Every run takes all of these at each validation."""
    default_measures: ClassVar[Sequence[str]]
    """The first of these that is defined selects a run's checkpoint, its record's `chosen_step`."""
    columns: ClassVar[Sequence[str]] = ("label",)
    """These columns hold the ground truth, in a dataset's index and in a run's predictions.

    The user maps their own table's columns to these names, as in `--column time=days`.
    """
    has_class_logits: ClassVar[bool] = False
    """This is true if the head has a logit for each class, which some update rules need."""
    further_measures: ClassVar[Sequence[Measure]] = ()
    """These measures are only reported. No run is selected by them."""
    needed_stratum: ClassVar[int | None] = None
    """A fold cannot be scored without samples of this stratum. For survival, it is the events."""
    loss_title: ClassVar[str] = "its loss"
    """A report's methods paragraph calls the loss by this name."""
    probe_title: ClassVar[str] = "linear"
    """That paragraph calls a probe this kind of model."""
    prior_variance: ClassVar[float] = 1
    """Before it sees any label, a probe takes each of its outputs to vary about this much."""

    @classmethod
    def of(cls, described: Described) -> Self:
        """Builds the target of a dataset or a run. A kind with classes overrides this."""
        return cls()

    # The samples.

    @classmethod
    def label_of(cls, cells: Mapping[str, str]) -> str:
        """Returns a row's `columns` as one string, which is the same for every spelling of them.

        A bad cell raises a `UserError` whose message is a clause, for the caller to complete.
        """
        return cells["label"]

    @abstractmethod
    def encode(self, label: str) -> tuple[float, ...]:
        """Turns a string from `label_of` into the numbers that the index holds in `columns`."""

    @abstractmethod
    def truth(self, samples: "pd.DataFrame") -> Truth:
        """Reads `columns` from an index or from predictions, in the type that `losses` takes."""

    @abstractmethod
    def strata(self, truth: Truth) -> NDArray[np.int64]:
        """Returns each sample's stratum, by which splits and, on request, batches are balanced."""

    @property
    @abstractmethod
    def stratum_names(self) -> list[str]:
        """Returns the name of each stratum, under which tables count the samples."""

    @property
    def description(self) -> str:
        """Returns a phrase that tells the user what is predicted."""
        return f"the target is {self.kind}"

    @property
    def task(self) -> str:
        """Returns what a model is for, in words that follow "The task is"."""
        return f"to predict a {self.kind}"

    # The network.

    def learn(self, truth: Truth) -> dict[str, Any]:
        """Returns the statistics of the training labels that the loss and the predictions need.

        They must be JSON values, because a run's record and a model's card store them.
        """
        return {}

    def with_statistics(self, learnt: Mapping[str, Any]) -> Self:
        """Returns a copy that holds the statistics from `learn`. Each key must name a field."""
        return replace(self, **learnt)

    def magnitudes(self, truth: Truth) -> Floats:
        """Returns those outcomes whose size tells their unit, which is the first column's."""
        return np.zeros(0)

    def usual_magnitudes(self) -> UsualMagnitudes | None:
        """Returns what the learnt statistics say of them, or None for a target without a unit."""
        return None

    @property
    @abstractmethod
    def width(self) -> int:
        """Returns the number of the head's outputs."""

    @abstractmethod
    def losses(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """Returns each sample's loss. The last axis of `outputs` is the head's, and is dropped."""

    def probe_loss(self, outputs: Tensor, truth: Tensor, weights: Tensor) -> Tensor:
        """Returns the negative log-likelihood that a probe minimizes, over all samples at once."""
        return (weights * self.losses(outputs, truth)).sum()

    def predict(self, outputs: Tensor) -> Tensor:
        """Turns rows of the head's outputs into predictions."""
        return outputs

    # The predictions.

    @property
    @abstractmethod
    def prediction_columns(self) -> list[str]:
        """Returns the names of the columns in which a run stores each sample's prediction."""

    def answers(self, predictions: Predictions) -> dict[str, Any]:
        """Returns the columns that `histodg predict` writes. The first is the answer itself."""
        return dict(zip(self.prediction_columns, predictions.T, strict=True))

    def truth_columns(self, truth: Truth) -> dict[str, Any]:
        """Returns the ground truth as the columns of a table that the user will read."""
        return dict(zip(self.columns, truth.reshape(len(truth), -1).T, strict=True))

    def predictions(self, table: "pd.DataFrame") -> Predictions:
        """Reads `prediction_columns` from rows of a run's stored predictions."""
        return np.asarray(table[self.prediction_columns], dtype=np.float32)

    @abstractmethod
    def measure(self, name: str, truth: Truth, predictions: Predictions) -> float | None:
        """Computes one of `measures`, or returns None where these samples leave it undefined."""

    @abstractmethod
    def mean_loss(self, truth: Truth, predictions: Predictions) -> float:
        """Returns the mean loss, computed from predictions and not from the head's outputs."""

    def without_each(
        self, name: str, truth: Truth, predictions: Predictions, groups: NDArray[np.integer]
    ) -> Floats:
        """Computes a measure with each group left out in turn, for the jackknife.

        `groups` gives each sample's group, numbered from 0.
        """
        masks = (groups != group for group in range(groups.max() + 1))
        return np.array(
            [self.measure(name, truth[kept], predictions[kept]) for kept in masks], float
        )

    def constant(self, count: int) -> Predictions:
        """Returns one prediction repeated for `count` samples. Its score is the chance level."""
        return np.zeros((count, len(self.prediction_columns)), np.float32)

    def effective_size(self, name: str, counts: NDArray[np.integer]) -> float:
        """Returns how many samples a measure rests on, given the number in each stratum.

        A score's variance is roughly inversely proportional to this, so it sets a site's weight.
        """
        return float(counts.sum())

    def further_scores(self, truth: Truth, predictions: Predictions) -> dict[str, float | None]:
        """Returns each of `further_measures` by its name."""
        return {}

    def charts(self, truth: Truth, predictions: Predictions) -> list[Chart]:
        """Returns the curves that papers usually plot for this kind of target."""
        return []

    def score(self, truth: Truth, predictions: Predictions) -> dict[str, Any]:
        """Returns the fields of a record's `Scores`: measures, loss, chance levels and counts."""
        names, constant = [measure.name for measure in self.measures], self.constant(len(truth))
        return {
            **{name: self.measure(name, truth, predictions) for name in names},
            "loss": self.mean_loss(truth, predictions),
            "chance": {name: self.measure(name, truth, constant) for name in names},
            "counts": np.bincount(self.strata(truth), minlength=len(self.stratum_names)).tolist(),
        }

    def score_each(self, predicted: Sequence[tuple[Truth, Predictions]]) -> list[dict[str, Any]]:
        """Scores several sets of samples. A kind overrides it if they can share work."""
        return [self.score(truth, predictions) for truth, predictions in predicted]

    def require_measure(self, name: str) -> None:
        """Refuses a measure that belongs to another kind of target."""
        own = [measure.name for measure in self.measures]
        if name not in MEASURES:
            raise unknown("measure", name, own)
        if name not in own:
            raise UserError(
                f"{name} is no measure of this dataset's target, which is {self.kind}. "
                f"Choose {' or '.join(own)}."
            )


TARGETS: dict[str, type[Target]] = {}
MEASURES: dict[str, Measure] = {}
"""This holds the measures of every kind of target, by name."""

Kind = TypeVar("Kind", bound=type[Target])


def register_target(kind: Kind) -> Kind:
    """Adds a kind of target and its measures. It is used as a class decorator."""
    if kind.kind in TARGETS:
        raise ValueError(f"Another kind of target is named {kind.kind}.")
    for measure in kind.measures:
        if MEASURES.setdefault(measure.name, measure) != measure:
            raise ValueError(f"Another target has a different measure named {measure.name}.")
    TARGETS[kind.kind] = kind
    return kind


def target_of(described: Described) -> Target:
    """Returns the target of a dataset or a run, and refuses a kind that is not registered."""
    if described.target_kind not in TARGETS:
        error = unknown("kind of target", described.target_kind, TARGETS)
        raise UserError(f"{error} A newer histodg may have written it.")
    return TARGETS[described.target_kind].of(described)
