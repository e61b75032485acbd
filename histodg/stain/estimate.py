"""Estimates a patch's two stain vectors by Macenko's method, with TIAToolbox's thresholds.

TIAToolbox is the reference that tests compare with. Look-up tables and float32 make this several
times faster, and training does not have to import it.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from histodg._util.images import Image

Floats = NDArray[np.float32]
PerStain = float | NDArray[np.floating]

_LEVELS = np.arange(256)
DENSITY = np.maximum(-np.log(np.maximum(_LEVELS, 1) / 255), 1e-6).astype(np.float32)
LINEAR_LIGHT = np.where(
    _LEVELS <= 10, _LEVELS / 255 / 12.92, ((_LEVELS / 255 + 0.055) / 1.055) ** 2.4
).astype(np.float32)
LUMINANCE = np.array([[0.212671, 0.715160, 0.072169]], np.float32)

FLAT_SPREAD = 2.0
"""Below this standard deviation, in grey levels, all that varies in a patch is noise."""
FEWEST_TISSUE_PIXELS = 8
LEAST_STAIN_ANGLE = 0.01


@dataclass(frozen=True)
class StainEstimate:
    vectors: Floats
    """These are haematoxylin's and eosin's unit vectors in optical density, 2 × 3."""
    contrast: tuple[float, float]
    """These grey levels are stretched to black and white before tissue is told from glass."""

    WIDTH = 8

    def to_row(self) -> Floats:
        return np.array([*self.vectors.ravel(), *self.contrast], np.float32)

    @classmethod
    def from_row(cls, row: Floats) -> "StainEstimate | None":
        if math.isnan(row[0]):
            return None
        return cls(row[:6].reshape(2, 3), (float(row[6]), float(row[7])))


def optical_density(image: Image) -> Floats:
    return np.asarray(cv2.LUT(image, DENSITY), np.float32)


def unmixing(vectors: NDArray[np.floating]) -> NDArray[np.float64]:
    """Returns the matrix from a pixel's density to the least-squares amount of each stain."""
    exact = vectors.astype(np.float64)
    return np.asarray(np.linalg.solve(exact @ exact.swapaxes(-1, -2), exact), np.float64)


def concentrations(density: Floats, vectors: Floats) -> Floats:
    return np.asarray(cv2.transform(density, unmixing(vectors)), np.float32)


def restain(
    density: Floats, own: Floats, new: Floats, gain: PerStain = 1, shift: PerStain = 0
) -> Floats:
    """Returns the density once each amount c of `own` stains is gain · c + shift of `new` ones."""
    # As one map from three channels to three, for which OpenCV has vector code.
    matrix = np.column_stack([(new.T * gain) @ unmixing(own), (new.T * shift).sum(axis=1)])
    return np.asarray(cv2.transform(density, matrix), np.float32)


def render(density: Floats) -> Image:
    """Returns the light that this optical density lets through, by Beer–Lambert's law."""
    white = math.log(255)
    exponent = np.float32(white) - density
    np.minimum(exponent, np.float32(white + 1e-3), out=exponent)
    # Rounds down, as TIAToolbox does.
    return np.asarray(cv2.convertScaleAbs(cv2.exp(exponent), beta=-0.4999), np.uint8)


def tissue_mask(image: Image, contrast: tuple[float, float], lightness: float) -> NDArray[np.bool_]:
    """Marks the pixels whose CIE lightness, from 0 to 1, is below `lightness` once stretched."""
    low, high = contrast
    stretched = np.clip((_LEVELS - low) / (high - low) * 255, 0, 255).astype(np.uint8)
    luminance = cv2.transform(cv2.LUT(image, LINEAR_LIGHT[stretched]), LUMINANCE)
    return np.asarray(luminance < luminance_below(lightness))


def luminance_below(lightness: float) -> float:
    # TIAToolbox compares a lightness that was rounded to 8 bits.
    limit = (math.ceil(lightness * 255 - 1e-9) - 0.5) / 2.55
    return ((limit + 16) / 116) ** 3


def percentiles(values: Floats, *percents: float) -> list[float]:
    """Returns what numpy.percentile would, at a fraction of its cost for one patch."""
    found = []
    for percent in percents:
        position = percent / 100 * (values.size - 1)
        # NumPy has vector code for one place at a time.
        parted = np.partition(values, math.floor(position), axis=None)
        below = float(parted[math.floor(position)])
        above = float(parted[math.ceil(position) :].min())
        found.append(below + (above - below) * (position % 1))
    return found


def _extreme_angles(along: Floats, across: Floats) -> NDArray[np.float64]:
    """Returns the 1st and 99th percentile of the points' angles."""
    # The way around a diamond has the angles' order, at a tenth of the cost of arctan2.
    radius = np.abs(along) + np.abs(across) + np.float32(1e-30)
    way = np.array(percentiles(np.copysign(1 - along / radius, across), 1, 99))
    x = 1 - np.abs(way)
    return np.asarray(np.arctan2(np.copysign(1 - np.abs(x), way), x))


def _contrast(image: Image) -> tuple[float, float]:
    """Returns the 2nd and 98th percentile of the grey levels, or their range if those are equal."""
    counts = cv2.calcHist([image.reshape(len(image), -1)], [0], None, [256], [0, 256])
    at_most = np.cumsum(counts.ravel(), dtype=np.float64)
    positions = np.array([0.02, 0.98, 0, 1]) * (image.size - 1)
    below = np.searchsorted(at_most, np.floor(positions), side="right")
    above = np.searchsorted(at_most, np.ceil(positions), side="right")
    low, high, darkest, brightest = map(float, below + (above - below) * (positions % 1))
    return (low, high) if low < high else (darkest, brightest)


def is_flat(image: Image) -> bool:
    return bool(cv2.meanStdDev(image)[1].max() < FLAT_SPREAD)


def estimate_stains(image: Image, density: Floats | None = None) -> StainEstimate | None:
    """Estimates a patch's stains, or returns None if it is blank or has shades of one colour."""
    if is_flat(image):
        return None
    contrast = _contrast(image)
    density = optical_density(image) if density is None else density
    mask = tissue_mask(image, contrast, 0.8)
    tissue = np.compress(mask.ravel(), density.reshape(-1, 3), axis=0)
    if len(tissue) < FEWEST_TISSUE_PIXELS:
        return None
    channels = np.ascontiguousarray(tissue.T)
    centred = channels - channels.mean(axis=1, keepdims=True)
    covariance = np.array([centred @ channel for channel in centred], np.float64) / len(tissue)
    spread, axes = np.linalg.eigh(covariance)
    if spread[1] < 1e-7:
        return None
    plane = axes[:, [2, 1]].T
    plane[plane[:, 0] < 0] *= -1
    angles = _extreme_angles(*(plane.astype(np.float32) @ channels))
    if abs(math.sin(angles[1] - angles[0])) < LEAST_STAIN_ANGLE:
        return None
    vectors = np.column_stack([np.cos(angles), np.sin(angles)]) @ plane
    # Haematoxylin absorbs more red.
    ordered = vectors if vectors[0, 0] > vectors[1, 0] else vectors[::-1]
    return StainEstimate(ordered.astype(np.float32), contrast)
