"""Divides a method's augmentation between the host and the device.

A sample is restained, passes ScannerAug, and then gets the protocol's crop and jitter. All draws
are made on the host, so they are the same wherever they are applied.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from histodg._util.images import Image
from histodg.shards.index import STAIN_COLUMNS, Index
from histodg.shards.reader import Rows
from histodg.stain import Augmenter, ScannerAug, StainEstimate
from histodg.stain.scanner import ScannerDraws
from histodg.training.augmentation.device import DeviceScanner, augment_batch, device_stain_of
from histodg.training.augmentation.protocol import Draws
from histodg.training.patches.feed import PixelsAndDraws


@dataclass(frozen=True)
class RandomParams:
    """Holds the random parameters of some samples, for each augmentation that the method has."""

    rows: Rows
    stain_generators: Sequence[np.random.Generator]
    scans: NDArray[np.float32] | None
    crops: Sequence[Draws] | None = None


class Augmentation:
    """Does the loaders' part: it augments pixels on the host, or draws for the device."""

    def __init__(
        self,
        index: Index,
        augmenter: Augmenter | None,
        scanner: ScannerAug | None,
        on_device: bool,
        mirror: bool = False,
    ) -> None:
        self.augmenter, self.scanner, self.on_device = augmenter, scanner, on_device
        self.side, self.mirror = index.description.info.size, mirror
        self.device_stain = device_stain_of(augmenter) if on_device else None
        self._stains = index.patches[STAIN_COLUMNS if augmenter else []].to_numpy(np.float32)

    @property
    def all_on_device(self) -> bool:
        """Returns whether the device does everything, in which case loaders need no pixels."""
        if self.augmenter and not self.device_stain:
            return False
        return self.on_device

    def __call__(self, images: list[Image] | None, params: RandomParams) -> PixelsAndDraws:
        draws = self._draws(params) if self.on_device else None
        if images is None:
            return None, draws
        pixels = np.empty((len(images), self.side, self.side, 3), np.uint8)
        for number, image in enumerate(images):
            pixels[number] = self._on_host(image, number, params)
        return pixels, draws

    def _on_host(self, image: Image, number: int, params: RandomParams) -> Image:
        if self.augmenter and not self.device_stain:
            stain = StainEstimate.from_row(self._stains[params.rows[number]])
            image = self.augmenter(image, params.stain_generators[number], stain)
        if self.on_device:
            return image
        if self.scanner and params.scans is not None:
            image = self.scanner.apply(image, ScannerDraws(*params.scans[number].tolist()))
        return params.crops[number].apply(image, self.mirror) if params.crops else image

    def _draws(self, params: RandomParams) -> NDArray[np.float32]:
        """Packs what the device needs into one row a sample: stain, then scanner, then crop."""
        columns: list[NDArray[np.floating]] = [np.empty((len(params.rows), 0))]
        if self.device_stain:
            stains = self._stains[params.rows]
            columns.append(self.device_stain.draw(self.augmenter, params.stain_generators, stains))
        if params.scans is not None:
            columns.append(params.scans)
        if params.crops is not None:
            columns.append(np.array(params.crops).reshape(-1, len(Draws._fields)))
        return np.concatenate(columns, 1, dtype=np.float32)


class DeviceAugmentation(nn.Module):
    """Applies what `augmentation` leaves to the device. It never waits, so a graph can hold it."""

    def __init__(self, augmentation: Augmentation, device: torch.device) -> None:
        super().__init__()
        stain, scanner = augmentation.device_stain, augmentation.scanner
        self.stain = stain() if stain else None
        self.scanner = DeviceScanner(scanner, augmentation.side) if scanner else None
        self.mirror = augmentation.mirror
        self.to(device)

    def forward(self, pixels: Tensor, draws: Tensor) -> Tensor:
        """Augments N × H × W × 3 bytes, and returns grey levels in the same layout."""
        if not len(pixels):
            return pixels
        images = pixels.permute(0, 3, 1, 2)
        if self.stain is not None:
            own, draws = draws[:, : self.stain.width], draws[:, self.stain.width :]
            images = self.stain(images, own)
        if self.scanner is not None:
            own, draws = draws[:, : self.scanner.width], draws[:, self.scanner.width :]
            images = self.scanner(images.float(), own)
        pixels = images.permute(0, 2, 3, 1)
        return augment_batch(pixels, draws, self.mirror) if draws.shape[1] else pixels
