"""The interface of a target, and the registry of its kinds."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from histodg.errors import UserError, unknown
from histodg.targets.curves import Chart
from histodg.targets.measures import Floats, Measure

if TYPE_CHECKING:
    import pandas as pd

Tensor: TypeAlias = Any
"""A torch tensor. A target only calls its methods, so that reports need not import torch."""
Truth = NDArray[Any]
"""The true answers, with a row for each sample."""
Predictions = NDArray[np.floating]
"""A model's answers, with a row for each sample and a column for each of `prediction_columns`."""


class Described(Protocol):
    """What a dataset's description and a run's record both say of their target."""

    target_kind: str
    classes: list[str]
    positive: str | None


@dataclass(frozen=True)
class Target(ABC):
    """What is predicted of a sample, and how that is learnt and scored."""

    kind: ClassVar[str]
    """The name under which descriptions and records refer to it."""
    measures: ClassVar[Sequence[Measure]]
    """Every run takes all of these at each validation."""
    default_measures: ClassVar[Sequence[str]]
    """The first of these that is defined picks a record's `chosen_step`."""
    columns: ClassVar[Sequence[str]] = ("label",)
    """The columns that hold the truth, in the index and in a run's predictions.

    They are also the roles of a table's columns, as in `--column time=days`.
    """
    has_class_logits: ClassVar[bool] = False
    """Whether the head has an output for each class, which some rules need."""
    further_measures: ClassVar[Sequence[Measure]] = ()
    """A paper reports these too. No run is selected by them."""
    needed_stratum: ClassVar[int | None] = None
    """A fold cannot be scored without samples of this stratum, as survival's needs events."""

    @classmethod
    def of(cls, described: Described) -> Self:
        return cls()

    # The samples.

    @classmethod
    def label_of(cls, cells: Mapping[str, str]) -> str:
        """Writes a row's `columns` as one text, which is the same for every spelling of them.

        A `UserError` says in a clause what is wrong with a cell.
        """
        return cells["label"]

    @abstractmethod
    def encode(self, label: str) -> tuple[float, ...]:
        """Returns what the index holds in `columns` for a text that `label_of` wrote."""

    @abstractmethod
    def truth(self, samples: "pd.DataFrame") -> Truth:
        """Reads `columns` from an index or from predictions, in the type that `losses` takes."""

    @abstractmethod
    def strata(self, truth: Truth) -> NDArray[np.int64]:
        """Numbers the groups of samples that splits, and batches if asked, keep in balance."""

    @property
    @abstractmethod
    def stratum_names(self) -> list[str]:
        """The name of each of `strata`, under which tables count the samples."""

    @property
    def description(self) -> str:
        """What is predicted, as a phrase."""
        return f"the target is {self.kind}"

    # The network.

    def learn(self, truth: Truth) -> dict[str, Any]:
        """Returns what the loss and the predictions must know of the training samples, as JSON."""
        return {}

    def knowing(self, learnt: Mapping[str, Any]) -> Self:
        """Returns this target with what `learn` gave. A kind is a dataclass with those fields."""
        return replace(self, **learnt)

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of the head's outputs."""

    @abstractmethod
    def losses(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """Returns each sample's loss. The last axis of `outputs` is the head's, and is dropped."""

    def predict(self, outputs: Tensor) -> Tensor:
        """Turns rows of the head's outputs into predictions."""
        return outputs

    # The predictions.

    @property
    @abstractmethod
    def prediction_columns(self) -> list[str]:
        """The columns that hold a prediction in a run's stored predictions."""

    def answers(self, predictions: Predictions) -> dict[str, Any]:
        """Returns the columns that `histodg predict` writes. The first is the answer itself."""
        return dict(zip(self.prediction_columns, predictions.T, strict=True))

    def truth_columns(self, truth: Truth) -> dict[str, Any]:
        """Returns the columns in which a table for people shows the truth."""
        return dict(zip(self.columns, truth.reshape(len(truth), -1).T, strict=True))

    def predictions(self, table: "pd.DataFrame") -> Predictions:
        """Reads `prediction_columns` from rows of a run's stored predictions."""
        return np.asarray(table[self.prediction_columns], dtype=np.float32)

    @abstractmethod
    def measure(self, name: str, truth: Truth, predictions: Predictions) -> float | None:
        """Takes one of `measures`, or returns None where these samples leave it undefined."""

    @abstractmethod
    def mean_loss(self, truth: Truth, predictions: Predictions) -> float:
        """Returns the mean loss of predictions that have been made."""

    def without_each(
        self, name: str, truth: Truth, predictions: Predictions, groups: NDArray[np.integer]
    ) -> Floats:
        """Takes a measure with each group left out in turn. `groups` numbers them from 0."""
        rests = (groups != group for group in range(groups.max() + 1))
        return np.array(
            [self.measure(name, truth[rest], predictions[rest]) for rest in rests], float
        )

    def constant(self, count: int) -> Predictions:
        """Returns the predictions of a model that knows nothing of `count` samples."""
        return np.zeros((count, len(self.prediction_columns)), np.float32)

    def effective_size(self, name: str, counts: NDArray[np.integer]) -> float:
        """Returns how many samples a measure rests on, given the number in each stratum.

        A score's variance is about inverse to it. A site's weight follows from it.
        """
        return float(counts.sum())

    def further_scores(self, truth: Truth, predictions: Predictions) -> dict[str, float | None]:
        """Returns each of `further_measures` by its name."""
        return {}

    def charts(self, truth: Truth, predictions: Predictions) -> list[Chart]:
        """Returns the curves that a paper shows of these predictions."""
        return []

    def score(self, truth: Truth, predictions: Predictions) -> dict[str, Any]:
        """Returns the fields of a record's `Scores`: each of `measures`, and what goes with it."""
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
"""The measures of every kind of target, by name."""

Kind = TypeVar("Kind", bound=type[Target])


def register_target(kind: Kind) -> Kind:
    """Adds a kind of target and its measures. It is used as a class decorator."""
    for measure in kind.measures:
        if MEASURES.setdefault(measure.name, measure) != measure:
            raise ValueError(f"Another target has a different measure named {measure.name}.")
    TARGETS[kind.kind] = kind
    return kind


def target_of(described: Described) -> Target:
    if described.target_kind not in TARGETS:
        error = unknown("kind of target", described.target_kind, TARGETS)
        raise UserError(f"{error} A newer histodg may have written it.")
    return TARGETS[described.target_kind].of(described)
