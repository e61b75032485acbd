"""The interface of a target, and the registry of its kinds."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from histodg.errors import UserError, unknown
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

    def average(self, outputs: Tensor) -> Tensor:
        """Joins the outputs of an ensemble's members, which lie along the first axis."""
        return outputs.mean(0)

    # The predictions.

    @property
    @abstractmethod
    def prediction_columns(self) -> list[str]:
        """The columns that hold a prediction in a run's stored predictions."""

    def answers(self, predictions: Predictions) -> dict[str, Any]:
        """Returns the columns that `histodg predict` writes for these predictions."""
        return dict(zip(self.prediction_columns, predictions.T, strict=True))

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

    def further_scores(self, truth: Truth, predictions: Predictions) -> dict[str, float | None]:
        """Returns, by title, the scores that a paper reports and that no run is selected by."""
        return {}

    def score(self, truth: Truth, predictions: Predictions) -> dict[str, Any]:
        """Returns each of `measures` by its name, and the mean loss as "loss"."""
        scores = {each.name: self.measure(each.name, truth, predictions) for each in self.measures}
        return {**scores, "loss": self.mean_loss(truth, predictions)}

    def score_each(self, predicted: Sequence[tuple[Truth, Predictions]]) -> list[dict[str, Any]]:
        """Scores several sets of samples. A kind overrides it if they can share work."""
        return [self.score(truth, predictions) for truth, predictions in predicted]

    def require_measure(self, name: str) -> None:
        """Refuses a measure that belongs to another kind of target."""
        own = [measure.name for measure in self.measures]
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
