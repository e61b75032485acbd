"""Defines the two kinds of stain treatment, normalizers and augmenters, and their registry."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar, TypeVar

import numpy as np

from histodg._util.images import Image
from histodg._util.registry import Registry
from histodg.stain.estimate import StainEstimate


class Normalizer(ABC):
    """Maps every patch of every domain to one reference, once, into a variant of the shards."""

    version: ClassVar[int] = 1

    @abstractmethod
    def __init__(self, reference: Image) -> None:
        """Learns the target stain from the reference image, which is 8-bit RGB."""

    @abstractmethod
    def __call__(self, image: Image) -> Image | None:
        """Returns the normalized patch, or None if it cannot be, which leaves it unchanged."""


class Augmenter(ABC):
    """Changes the stain of each training sample at random."""

    version: ClassVar[int] = 1
    fits_folds_apart: ClassVar[bool] = False
    """Set this if a fit to each fold's sites, drawn from in turn, serves as well as one to all.

    A frozen backbone then embeds each view once, for every run that trains on that fold.
    """

    def fit(self, images: Iterable[Image]) -> None:  # noqa: B027
        """Learns from a sample of the run's training patches, which is read only if iterated."""

    @abstractmethod
    def __call__(
        self, image: Image, random: np.random.Generator, stain: StainEstimate | None
    ) -> Image:
        """Returns the augmented patch.

        Take every random number from `random`, so that a run can be repeated and resumed. `stain`
        is the estimate of the patch's stains, or None if it does not show two.
        """


STAINS: Registry[type[Normalizer] | type[Augmenter]] = Registry("stain treatment")

Treatment = TypeVar("Treatment", bound=type[Normalizer] | type[Augmenter])


def stain_treatment(treatment: Treatment) -> Treatment:
    """Registers a Normalizer or an Augmenter under its class name."""
    STAINS.add(treatment.__name__, treatment)
    return treatment
