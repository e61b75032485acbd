"""Defines the built-in augmenters, which change the stain of training samples at random."""

from collections.abc import Iterable

import cv2
import numpy as np
from numpy.typing import NDArray

from histodg._util.images import Image
from histodg.stain.base import Augmenter, stain_treatment
from histodg.stain.estimate import (
    StainEstimate,
    concentrations,
    optical_density,
    render,
    restain,
    tissue_mask,
)

_RUIFROK = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]], np.float32)
HED_VECTORS = _RUIFROK / np.linalg.norm(_RUIFROK, axis=1, keepdims=True)
"""These are haematoxylin, eosin and DAB in optical density (Ruifrok and Johnston 2001)."""


Jitter = tuple[NDArray[np.float64], NDArray[np.float64]]
"""This holds each stain's α and β in c ← αc + β."""


def _jitter(random: np.random.Generator, stains: int, gain: float, shift: float) -> Jitter:
    return random.uniform(1 - gain, 1 + gain, stains), random.uniform(-shift, shift, stains)


@stain_treatment
class StainAug(Augmenter):
    """Scales and shifts the patch's own two stains in tissue, as TIAToolbox's StainAugmentor.

    Each stain's strength `c` becomes `αc + β`, with `α ~ U(0.6,1.4)` and `β ~ U(-0.2,0.2)`.
    """

    STAINS, LIGHTNESS = 2, 0.85

    def draw(self, random: np.random.Generator) -> Jitter:
        return _jitter(random, self.STAINS, gain=0.4, shift=0.2)

    def __call__(
        self, image: Image, random: np.random.Generator, stain: StainEstimate | None
    ) -> Image:
        if stain is None:
            return image
        density = optical_density(image)
        result = restain(density, stain.vectors, stain.vectors)
        changed = restain(density, stain.vectors, stain.vectors, *self.draw(random))
        tissue = tissue_mask(image, stain.contrast, self.LIGHTNESS)
        cv2.copyTo(changed, tissue.view(np.uint8), result)
        return render(result)


@stain_treatment
class HEDJitter(Augmenter):
    """Scales and shifts three fixed stains by up to 0.05: "HED-light" of Tellez 2019."""

    STAINS = 3

    def draw(self, random: np.random.Generator) -> Jitter:
        return _jitter(random, self.STAINS, gain=0.05, shift=0.05)

    def __call__(
        self, image: Image, random: np.random.Generator, stain: StainEstimate | None
    ) -> Image:
        return render(restain(optical_density(image), HED_VECTORS, HED_VECTORS, *self.draw(random)))


@stain_treatment
class RandStainNA(Augmenter):
    """Matches each sample to a random template of the training domains' colours (Shen 2022).

    A template is a mean and a spread for each channel of LAB, HSV or HED. The colour space is drawn
    for each sample, and the template from Gaussians fitted to training patches.
    """

    fits_folds_apart = True
    SPACES = ("lab", "hsv", "hed")

    def fit(self, images: Iterable[Image]) -> None:
        statistics = np.array(
            [[self._statistics(self._into(s, image)) for s in self.SPACES] for image in images]
        )
        self.centre, self.spread = statistics.mean(axis=0), statistics.std(axis=0)

    def draw(self, random: np.random.Generator) -> tuple[int, np.ndarray, np.ndarray]:
        """Draws a colour space, and the template's means and spreads in it."""
        chosen = int(random.integers(len(self.SPACES)))
        mean, spread = random.normal(self.centre[chosen], self.spread[chosen])
        return chosen, mean, spread

    def __call__(
        self, image: Image, random: np.random.Generator, stain: StainEstimate | None
    ) -> Image:
        chosen, mean, spread = self.draw(random)
        channels = self._into(self.SPACES[chosen], image)
        own_mean, own_spread = self._statistics(channels)
        gain = np.abs(spread) / np.maximum(own_spread, 1e-4)
        matched = cv2.transform(channels, np.column_stack([np.diag(gain), mean - gain * own_mean]))
        return self._out_of(self.SPACES[chosen], matched)

    @staticmethod
    def _statistics(channels: np.ndarray) -> np.ndarray:
        return np.array(cv2.meanStdDev(channels))[..., 0]

    @staticmethod
    def _into(space: str, image: Image) -> np.ndarray:
        if space == "hed":
            return concentrations(optical_density(image), HED_VECTORS)
        return cv2.cvtColor(image, cv2.COLOR_RGB2LAB if space == "lab" else cv2.COLOR_RGB2HSV)

    @staticmethod
    def _out_of(space: str, channels: np.ndarray) -> Image:
        if space == "hed":
            return render(np.asarray(cv2.transform(channels, HED_VECTORS.T), np.float32))
        code = cv2.COLOR_LAB2RGB if space == "lab" else cv2.COLOR_HSV2RGB
        return np.asarray(cv2.cvtColor(channels, code), np.uint8)
