"""A run's specification, which holds all that decides its result and gives it its key."""

import re
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from histodg._util.files import digest, slug
from histodg._util.private_paths import is_absolute, shortened
from histodg.config import Borders, Standardize
from histodg.dataset import unset
from histodg.hyperparameters import Value
from histodg.runs.fold import Dealing, Fold, Purpose, Roles
from histodg.targets import Target, target_of

LONGEST_DOMAIN_LIST = 160
"""The most characters of domains in a run's name, which must fit a file system's 255 characters."""
NOT_OF_A_PROBE = (
    *("frozen", "steps", "eval_every", "balance_classes", "zero_head"),
    *("pooling", "bag_size"),
)


class Protocol(BaseModel):
    """The settings that runs must share to stand in one table."""

    backbone: str
    """`train.backbone`. A method that names its own, as SSL does, overrides it."""
    steps: int
    """This and `eval_every` are 0 for a probe, which is solved in one go."""
    eval_every: int
    split_by: Literal["group", "patch"]
    validation_fraction: float
    balance_classes: bool
    smallest_crop: float
    rotate: bool
    frozen: bool = False
    views: int = 0
    """A frozen backbone embeds this many augmented views of each patch, if a method augments."""
    precision: str = "auto"
    """`train.precision`. The record's environment tells what `auto` came to."""
    input_size: int | None = None
    standardize: Standardize = "backbone"
    borders: Borders = "black"
    zero_head: bool = False
    pooling: str | None = None
    """This and `bag_size` are set only where a sample is a bag."""
    bag_size: int | None = None

    @property
    def is_solved(self) -> bool:
        return self.steps == 0

    def ignores(self, field: str) -> bool:
        """Tells whether this is a probe's protocol, and the field has no bearing on a probe."""
        return self.is_solved and field in NOT_OF_A_PROBE


class DataStamp(BaseModel):
    fingerprint: str
    """The fingerprint of the original shards, whichever variant the method reads."""
    variant: str
    variant_version: str
    domains: list[str]
    classes: list[str]
    positive: str | None
    synthetic: bool
    from_tcga: bool
    kind: Literal["patches", "bags", "slides"] = "patches"
    """What a sample is: a patch, a bag of stored features, or a slide that histodg embeds."""
    target_kind: str = Field(default="classes", exclude_if=lambda kind: kind == "classes")
    samples: str | None = Field(default=None, exclude_if=unset)
    """The fingerprint of the shards alone, if they hold no labels."""

    @property
    def target(self) -> Target:
        return target_of(self)

    @property
    def positive_label(self) -> int | None:
        return None if self.positive is None else self.classes.index(self.positive)


class CodeStamp(BaseModel):
    training: int
    """The version of the training code."""
    method: str
    """A digest of the versions of the rule, stain treatments, backbone and weights."""
    splits: int = 1
    """The version of the validation splits. It is raised only for datasets whose splits changed."""


class RunSpec(BaseModel):
    """Everything that decides a run's result."""

    dataset: str
    method: str
    """The row in tables, such as `CORAL+StainAug`."""
    held_out: list[str]
    """This, `roles` and `dealing` are how a key names the run's `fold`."""
    roles: Roles | None = None
    """The `domains` settings. None where every domain is held out in turn."""
    dealing: Dealing | None = Field(default=None, exclude_if=lambda dealing: dealing is None)
    tunes_blend: bool = Field(default=False, exclude_if=unset)
    """Whether it holds out training sites of a study with test domains. No table shows it."""
    draw: int
    trial: int
    hparams: dict[str, Value]
    score_every_checkpoint: bool = False
    """Whether held-out domains are scored at all checkpoints, for leave-one-domain-out."""
    final_step: int | None = Field(default=None, exclude_if=lambda step: step is None)
    """If this is set, the validation samples train too, and the run stops at this step."""
    protocol: Protocol
    data: DataStamp
    code: CodeStamp
    planned_key: str | None = Field(default=None, exclude_if=lambda key: key is None)
    """The key, where `without_paths` has shortened a path that went into it."""

    @property
    def key(self) -> str:
        # Without defaults, so that a later optional field leaves stored runs their keys.
        return self.planned_key or digest(self.model_dump(mode="json", exclude_defaults=True))

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Copy the specification. A changed one is of another run, and so has a key of its own."""
        changes = {"planned_key": None, **update} if update else None
        return super().model_copy(update=changes, deep=deep)

    def without_paths(self) -> Self:
        """Return the specification as records hold it: with its key, and with no absolute path."""
        if not is_absolute(self.protocol.backbone):
            return self
        protocol = self.protocol.model_copy(update={"backbone": shortened(self.protocol.backbone)})
        return self.model_copy(update={"protocol": protocol, "planned_key": self.key})

    def trains_like(self, other: "RunSpec") -> bool:
        """Tell whether the two differ at most in what they hold out, and in when they score it."""
        alike = {"held_out": [], "score_every_checkpoint": False}
        ours, theirs = (spec.without_paths().model_copy(update=alike) for spec in (self, other))
        return ours.key == theirs.key

    @property
    def name(self) -> str:
        """A readable relative path, without extension, that is unique within one experiment."""
        domains = "+".join(map(slug, self.held_out)) or "none"
        for fold, sites in self.dealing.folds.items() if self.dealing else ():
            if self.held_out in (sites, [fold]):
                domains = slug(fold.replace(" ", "_"))
        if len(domains) > LONGEST_DOMAIN_LIST:
            domains = f"{len(self.held_out)}-domains-{digest(self.held_out)[:6]}"
        method = re.sub(r"[^\w.+-]", "_", self.method)
        return f"{self.dataset}/{method}/{domains}-draw{self.draw}-trial{self.trial}"

    @property
    def backbone(self) -> str:
        """The backbone that the method names, or else `train.backbone`.

        One that a plug-in registers is not known by its spelling: see `RunRecord.backbone`.
        """
        parts = self.method.split("+")
        own = (part for part in parts if part in ("SSL", "tiny") or "." in part or "/" in part)
        return next(own, self.protocol.backbone)

    @property
    def balances_classes(self) -> bool:
        """Whether every class weighs the same in training, by a setting or by the method."""
        protocol = self.protocol
        return (
            protocol.balance_classes or protocol.is_solved or "Balanced" in self.method.split("+")
        )

    @property
    def fold(self) -> Fold:
        roles = self.roles or Roles(train=self.data.domains)
        return Fold.from_stored(self.held_out, roles, self.dealing)

    @property
    def tests_new_sites(self) -> bool:
        """Whether what the study's runs hold out is whole sites."""
        return not (self.dealing and self.dealing.straddles)

    @property
    def scored_domains(self) -> list[str]:
        """What the study's runs hold out between them: domains, or else folds."""
        if self.dealing and self.dealing.straddles:
            return list(self.dealing.folds)
        return self.roles.reported if self.roles else self.data.domains

    @property
    def training_domains(self) -> list[str]:
        return self.fold.training

    @property
    def used_domains(self) -> list[str]:
        return list(filter(self.fold.uses, self.data.domains))

    @property
    def serves_selection_only(self) -> bool:
        """Whether it is an extra run of leave-one-domain-out selection, which no table shows."""
        return len(self.held_out) > 1 and self.fold.purpose is Purpose.SELECTION
