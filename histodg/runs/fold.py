"""What a run does with each domain, and why the run is made."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from pydantic import BaseModel

SLICES = 4
"""Where sites are dealt into folds, a batch has this many slices, however many the sites are."""
ALL_SITES = "all sites"
"""Dealt sites validate together, and a record has their scores under this name."""
NO_ORACLE_IN_FOLDS = (
    "Oracle selection needs a part of each held-out site, and sites that are dealt into folds are "
    "scored whole. Select by training-domain."
)


class Purpose(Enum):
    TEST = "test"
    """Its scores on the held-out domains are reported."""
    SELECTION = "selection only"
    """Its held-out scores only select among other runs, as in leave-one-domain-out selection."""
    FINAL_FIT = "final fit"
    """It holds nothing out, and its weights become a model."""


class Roles(BaseModel):
    """The `domains` settings, in the dataset's order. A domain without a role is unused."""

    train: list[str]
    """Without test domains, each of these is held out in turn."""
    validation: list[str] = []
    """These are scored whole, for selection. Without any, a part of each training domain serves."""
    test: list[str] = []

    @property
    def reported(self) -> list[str]:
        """The domains that some fold tests on."""
        return self.test or self.train


class Dealing(BaseModel):
    """The folds of a study whose sites are too many, too small or too few to hold out in turn."""

    folds: dict[str, list[str]] = {}
    """The sites that have samples in each fold. There are none where `domains.test` is set."""
    given: bool = False
    """Whether the folds are those of the dataset's own table."""
    straddles: bool = False
    """Whether a site lies in several folds. Then folds are scored, and no new site is tested."""


@dataclass(frozen=True)
class Fold:
    """The domains of one run. `histodg.training.fold_samples` finds their samples."""

    purpose: Purpose
    training: list[str]
    validation_only: list[str]
    """These domains validate with all their samples, and never train."""
    held_out: list[str]
    """These are scored, and have no say in training or in picking a checkpoint.

    They are domains, or the name of a fold if sites straddle the folds.
    """
    roles: Roles
    """The roles that all folds of the study share."""
    dealing: Dealing | None = None

    @classmethod
    def holding_out(
        cls, held_out: Sequence[str], roles: Roles, purpose: Purpose, dealing: Dealing | None = None
    ) -> "Fold":
        training = [domain for domain in roles.train if domain not in held_out]
        return cls(purpose, training, roles.validation, list(held_out), roles, dealing)

    @classmethod
    def from_stored(cls, held_out: Sequence[str], roles: Roles, dealing: Dealing | None) -> "Fold":
        """Reads the fields by which a run's key names its fold.

        Keys may not change, so they do not spell the purpose out, and only this method derives it.
        """
        if not held_out:
            purpose = Purpose.FINAL_FIT
        elif roles.test or dealing or len(held_out) == 1:
            purpose = Purpose.TEST
        else:
            purpose = Purpose.SELECTION
        return cls.holding_out(held_out, roles, purpose, dealing)

    @property
    def slices(self) -> int:
        """The number of slices in a batch. Each holds samples of one site, and rules align them."""
        return SLICES if self.dealing else len(self.training)

    @property
    def validation(self) -> list[str]:
        """The domains whose validation samples pick the checkpoint and the draw."""
        return self.validation_only or self.training

    @property
    def is_test(self) -> bool:
        return self.purpose is Purpose.TEST

    @property
    def is_final_fit(self) -> bool:
        return self.purpose is Purpose.FINAL_FIT

    def uses(self, domain: str) -> bool:
        return domain in self.training or domain in self.validation_only or domain in self.held_out
