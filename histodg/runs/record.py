"""The JSON record of one run."""

from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from histodg._util.private_paths import is_absolute, shortened
from histodg._util.stored import Stored
from histodg.config import Metric
from histodg.dataset import unset
from histodg.runs.spec import RunSpec
from histodg.targets import MEASURES, Target, mean_defined

BACKBONE = "backbone"
"""Stands before a backbone's name, among the components' versions."""


class Components(BaseModel):
    """A component is an update rule, a backbone, a stain treatment, a pooling or another part.

    A run's key holds one digest of them all, which cannot show what two methods have in common.
    """

    versions: dict[str, str] = {}
    """This gives the version of each component's code, or the digest of its weights."""
    owners: dict[str, str] = {}
    """This names the component that gives a hyper-parameter its own default or range."""


Part = Literal["all", "in", "out"]
"""A part of a held-out domain: all of it, its 80%, or the 20% that the trial set aside."""


class Scores(BaseModel):
    """The scores on one set of samples. The measures of other targets are extra fields.

    A measure is None where it is undefined, or is not among the record's `measures`.
    """

    model_config = ConfigDict(extra="allow")

    accuracy: float | None = None
    f1: float | None = None
    balanced_accuracy: float | None = None
    auroc: float | None = None
    loss: float
    patches: int
    confusion: list[list[int]] | None = Field(default=None, exclude_if=lambda rows: rows is None)
    """A row for each true class and a column for each answer. Only held-out domains have it."""
    counts: list[int] | None = Field(default=None, exclude_if=unset)
    """A target without classes counts the samples in each stratum, in place of `confusion`."""
    chance: dict[Metric, float | None] = Field(default={}, exclude_if=unset)
    """Beside `counts`: the scores of a constant answer."""
    patients: int | None = Field(default=None, exclude_if=unset)
    """The number of a held-out domain's patients, if all are known. None before format 3."""

    @property
    def strata(self) -> list[int] | None:
        """The number of samples in each class or other stratum, if the record tells."""
        return [sum(row) for row in self.confusion] if self.confusion else self.counts

    def of(self, metric: Metric | Literal["loss"]) -> float | None:
        value: float | None = getattr(self, metric, None)
        return value


class Checkpoint(BaseModel):
    step: int
    """The number of finished steps."""
    losses: dict[str, float]
    """The rule's training terms, averaged since the last checkpoint."""
    validation: dict[str, Scores]
    """The scores on each of the fold's `validation` domains, or on all together if dealt."""
    in_domain: dict[str, Scores] = Field(default={}, exclude_if=lambda scores: not scores)
    """Where other domains validate: the training domains' parts set aside, beside `held_out`."""
    leave_fold_out: list[Scores] = Field(default=[], exclude_if=lambda scores: not scores)
    """These are a lone training domain's validation scores without each fifth of its patients.

    They let the domain gap be measured without the luck of selection.
    """
    held_out: dict[str, dict[Part, Scores]] = {}
    """The scores by held-out domain, only at checkpoints that a selection rule can pick."""

    def mean_validation(self, metric: Metric | Literal["loss"]) -> float | None:
        """Return the mean over the domains in which the measure is defined."""
        return mean_defined(scores.of(metric) for scores in self.validation.values())

    @property
    def validation_loss(self) -> float:
        return sum(scores.loss for scores in self.validation.values()) / len(self.validation)

    def mean_in_domain(self, metric: Metric) -> float | None:
        """Return the score on unseen samples of the training domains, where a gap starts."""
        return mean_defined(s.of(metric) for s in (self.in_domain or self.validation).values())


def best_checkpoint(checkpoints: Iterable[Checkpoint], metric: Metric) -> Checkpoint | None:
    """Return the first checkpoint with the best mean validation score, if any has one."""
    scored = [(c, value) for c in checkpoints if (value := c.mean_validation(metric)) is not None]
    measure = MEASURES[metric]
    return max(scored, key=lambda pair: measure.merit(pair[1]))[0] if scored else None


class Timings(BaseModel):
    """Seconds, summed over resumptions."""

    training: float = 0
    """Including `waiting_for_data`."""
    waiting_for_data: float = 0
    evaluation: float = 0


class Environment(BaseModel):
    """The software and the device of a run. They are no part of its key."""

    commit: str | None
    versions: dict[str, str]
    device: str
    processes: int
    threads: int
    precision: str = "float32"
    """What the backbone computed in. It is "unknown" for features embedded in another clone."""


class Averaging(BaseModel):
    """What SWAD saw and did. The record's one checkpoint is that of the averaged weights."""

    first_step: int
    last_step: int
    curve: list[Checkpoint]


class RunRecord(Stored):
    format: int = 3
    spec: RunSpec
    components: Components | None = None
    """This is None before format 3."""
    settings: dict[str, Any] | None = None
    """These resolved settings bear on the run, by dotted name. They are None before format 3."""
    measures: list[Metric] = ["accuracy", "f1"]
    """The measures that were taken at each validation, and so can select a checkpoint."""
    status: Literal["finished", "diverged"]
    """A diverged run keeps the checkpoints from before it diverged, which may be none."""
    checkpoints: list[Checkpoint]
    chosen_step: int | None
    """The best checkpoint by the target's default measure, such as F1. `best` serves any other."""
    held_out: dict[str, Scores]
    """The scores on the whole of each held-out domain, at `chosen_step`."""
    learnt: dict[str, Any] = Field(default={}, exclude_if=unset)
    """What the target took from the training samples, such as a number's mean."""
    averaging: Averaging | None = None
    uses_test_batches: bool = False
    """Whether a prediction depends on the unlabelled patches beside it, as in ARM and MTL."""
    warnings: list[str] = []
    timings: Timings
    environment: Environment
    resolved_backbone: str | None = None
    embedding_seconds: float | None = None
    """What a frozen run's features took, whichever run made them. Runs that read the same features
    share this cost. None if they were embedded in another clone or by release 0.1.0."""
    reused_from: str | None = None
    """The key under which this same training was done."""

    @model_validator(mode="after")
    def _shorten_the_backbones_path(self) -> Self:
        """Records go into git. Older ones are read alike, so that they compare with the newer."""
        if is_absolute(path := self.backbone):
            short = shortened(path)
            self.resolved_backbone = short
            self.warnings = [warning.replace(path, short) for warning in self.warnings]
            if self.components:
                self.components = Components(
                    versions={
                        name.replace(path, short): version
                        for name, version in self.components.versions.items()
                    },
                    owners={
                        name: owner.replace(path, short)
                        for name, owner in self.components.owners.items()
                    },
                )
        self.spec = self.spec.without_paths()
        return self

    @property
    def backbone(self) -> str:
        """The backbone that was really used."""
        return self.resolved_backbone or self.spec.backbone

    @property
    def target(self) -> Target:
        """The target as this run trained it."""
        return self.spec.data.target.with_statistics(self.learnt)

    @property
    def curve(self) -> list[Checkpoint]:
        """The checkpoints of training, also where SWAD's average has taken their place."""
        return self.averaging.curve if self.averaging else self.checkpoints

    def best(self, metric: Metric) -> Checkpoint | None:
        return best_checkpoint(self.checkpoints, metric)


class Plan(Stored):
    """The runs that one experiment is meant to hold: `metrics/runs/plan.json`."""

    format: int = 1
    runs: dict[str, str]
    """The key of each run, by its name."""
    not_applicable: list[str] = []
    """Methods that were asked for, and cannot work with these settings on this dataset."""
    reasons: dict[str, str] = Field(default={}, exclude_if=lambda reasons: not reasons)
    """Why each does not apply, in words that follow its name. Release 0.1.0 gave none."""
