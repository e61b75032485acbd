"""Simulates another scanner's scale, focus, noise and compression on a patch."""

import math
from collections.abc import Mapping
from functools import cache
from typing import ClassVar, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from histodg._util.images import Image, decode, encode
from histodg.hyperparameters import Hyperparameter, Space, Value, uniform

BEST_QUALITY = 95
NOISE_STARTS = 2**18


class ScannerDraws(NamedTuple):
    """Holds one sample's random choices. The defaults change nothing."""

    magnification: float = 1
    sigma: float = 1
    """This is the width of the Gaussian blur, in pixels."""
    sharpening: float = 0
    """This much of what the blur removes is added. At -1, the result is the blurred patch."""
    noise: float = 0
    """This is the noise's standard deviation, in grey levels."""
    noise_start: float = 0
    quality: float = 0
    """This is the JPEG quality, or 0 for no compression."""


@cache
def noise_table(values: int) -> NDArray[np.float32]:
    """Returns fixed noise. A sample takes a stretch of it, so one draw gives it on any device."""
    return np.random.default_rng(0).standard_normal(values + NOISE_STARTS, np.float32)


class ScannerAug:
    """Rescales, blurs or sharpens, adds noise and compresses, each by a chance of its own."""

    version: ClassVar[int] = 1
    hyperparameters: ClassVar[Space] = {
        "scanner_chance": Hyperparameter(0.5, uniform(0.3, 0.9), most=1),
        "scanner_zoom_out": Hyperparameter(0.6, uniform(0.5, 0.9), least=0.1, most=1),
        "scanner_zoom_in": Hyperparameter(2.5, uniform(1.2, 3), least=1, most=10),
        "scanner_blur": Hyperparameter(1.5, uniform(0.5, 2), most=5),
        "scanner_noise": Hyperparameter(10.0, uniform(2, 16), most=255),
        "scanner_quality": Hyperparameter(30, uniform(20, 70), least=1, most=BEST_QUALITY),
    }

    def __init__(self, hparams: Mapping[str, Value] | None = None, mirror: bool = False) -> None:
        """Takes the ranges from `hparams`. What zooming out uncovers is black, unless `mirror`."""
        self.chance, self.zoom_out, self.zoom_in, self.blur, self.noise, self.quality = (
            float((hparams or {}).get(name, parameter.default))
            for name, parameter in self.hyperparameters.items()
        )
        self.mirror = mirror
        self.radius = max(1, math.ceil(3 * self.blur))

    def draw(self, random: np.random.Generator, samples: int) -> NDArray[np.float32]:
        """Draws a row of `ScannerDraws` for each sample."""
        chances, amounts = np.split(random.random((samples, 11)).T, [4])
        zoomed, filtered, noisy, compressed = chances < self.chance
        scale, width, direction, strength, noise, start, quality = amounts
        columns = (
            np.where(zoomed, self.zoom_out * (self.zoom_in / self.zoom_out) ** scale, 1),
            np.maximum(self.blur * width, 0.1),
            filtered * np.where(direction < 0.5, -1, strength),
            noisy * self.noise * noise,
            np.floor(start * NOISE_STARTS),
            compressed * np.floor(self.quality + quality * (BEST_QUALITY + 1 - self.quality)),
        )
        return np.stack(columns, 1, dtype=np.float32)

    def __call__(self, image: Image, random: np.random.Generator) -> Image:
        return self.apply(image, ScannerDraws(*self.draw(random, 1)[0].tolist()))

    def apply(self, image: Image, draws: ScannerDraws) -> Image:
        side = len(image)
        values: np.ndarray = image.astype(np.float32)
        if draws.magnification != 1:
            # About the centre, where some datasets have what the label is about.
            zoom = cv2.getRotationMatrix2D(((side - 1) / 2,) * 2, 0, draws.magnification)
            border = cv2.BORDER_REFLECT if self.mirror else cv2.BORDER_CONSTANT
            values = cv2.warpAffine(values, zoom, (side, side), borderMode=border)
        if draws.sharpening:
            size = (2 * self.radius + 1,) * 2
            blurred = cv2.GaussianBlur(values, size, draws.sigma, borderType=cv2.BORDER_REPLICATE)
            values = cv2.addWeighted(values, 1 + draws.sharpening, blurred, -draws.sharpening, 0)
        if draws.noise:
            noise = noise_table(image.size)[int(draws.noise_start) :][: image.size]
            values = cv2.scaleAdd(noise.reshape(image.shape), draws.noise, values)
        result = np.asarray(cv2.convertScaleAbs(np.maximum(values, 0)), np.uint8)
        return decode(encode(result, int(draws.quality))) if draws.quality else result
