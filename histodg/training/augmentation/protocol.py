"""Applies the protocol's augmentation: crop, flip, rotation, brightness, saturation and hue."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from histodg._util.images import Image

LUMA = (0.299, 0.587, 0.114)
_GREY = np.tile(LUMA, (3, 1))
_LEVELS = np.arange(256, dtype=np.uint8)


class Draws(NamedTuple):
    """Holds one sample's random choices. They are made on the host, wherever they are applied."""

    top: int
    left: int
    height: int
    width: int
    flip: bool
    degrees: float
    brightness: float
    saturation: float
    hue: float

    @classmethod
    def make(
        cls, random: np.random.Generator, side: int, smallest_crop: float, rotate: bool
    ) -> "Draws":
        box = _crop_box(side, random, smallest_crop)
        flip, degrees = random.random() < 0.5, random.uniform(-90, 90) if rotate else 0
        colour = random.uniform(0.5, 1.3), random.uniform(0.2, 1.5), random.uniform(-0.2, 0.2)
        return cls(*box, flip, degrees, *colour)

    def apply(self, image: Image, mirror: bool = False) -> Image:
        """Augments a patch. With `mirror`, the corners that the rotation uncovers reflect it."""
        side = len(image)
        crop = image[self.top : self.top + self.height, self.left : self.left + self.width]
        result = cv2.resize(crop, (side, side))
        if self.flip:
            result = cv2.flip(result, 1)
        if self.degrees:
            # Nearest pixels and black corners, as in torchvision, which the paper used.
            turn = cv2.getRotationMatrix2D(((side - 1) / 2,) * 2, self.degrees, 1)
            border = cv2.BORDER_REFLECT if mirror else cv2.BORDER_CONSTANT
            result = cv2.warpAffine(
                result, turn, (side, side), flags=cv2.INTER_NEAREST, borderMode=border
            )
        result = np.asarray(result, np.uint8)
        return jitter_colour(result, self.brightness, self.saturation, self.hue)


def _crop_box(side: int, random: np.random.Generator, smallest: float) -> tuple[int, int, int, int]:
    """Draws a crop's top, left, height and width. After ten that do not fit, it is the patch."""
    for _ in range(10):
        area = random.uniform(smallest, 1) * side * side
        aspect = (4 / 3) ** random.uniform(-1, 1)
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if max(width, height) <= side:
            top = int(random.random() * (side - height + 1))
            left = int(random.random() * (side - width + 1))
            return top, left, height, width
    return 0, 0, side, side


def jitter_colour(image: Image, brightness: float, saturation: float, hue: float) -> Image:
    mix = brightness * (saturation * np.eye(3) + (1 - saturation) * _GREY)
    hsv = cv2.cvtColor(cv2.transform(image, mix), cv2.COLOR_RGB2HSV_FULL)
    hsv[..., 0] += _LEVELS[round(hue * 256) % 256]  # wraps around, as hue does
    return np.asarray(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL), np.uint8)
